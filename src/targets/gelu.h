#pragma once

#include "graph/graph.h"

namespace octile {

/// Makes one Gelu of each x * 0.5 * (1 + erf(x / sqrt 2)), as exporters spell it before opset 20.
void join_gelus(Model& model);

}  // namespace octile
