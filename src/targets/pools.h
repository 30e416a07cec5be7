#pragma once

// Rewrites of a float model for tools that would put an average on the grid of its input, where a mean of many values
// has few levels left. Tensors and nodes keep their names.

#include "graph/graph.h"

namespace octile {

/// An AveragePool whose window is its whole input becomes a GlobalAveragePool.
void make_pools_global(Model& model);

/// Each average over a fixed, square window of at most `largest_side` pixels a side becomes a depthwise Conv.
void make_pools_convolutions(Model& model, std::int64_t largest_side);

}  // namespace octile
