#pragma once

#include <string>

#include "graph/graph.h"
#include "quant/plan/grids.h"

namespace octile {

/// The values of `tensor` that its readers tell apart, and zero. Before a HardSwish, for one, all under -3 are alike.
/// Either end may be infinite.
Range distinct_range(const Graph& graph, const GraphIndex& index, const std::string& tensor);

}  // namespace octile
