#pragma once

#include "graph/graph.h"

namespace octile {

/// Whether `node` quantizes, dequantizes or computes on quantized values, by ONNX's operators or ONNX Runtime's.
bool is_quantized(const Node& node);
/// Whether any node of `graph` or of its sub-graphs does.
bool is_quantized(const Graph& graph);

}  // namespace octile
