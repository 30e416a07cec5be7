#pragma once

#include "graph/graph.h"

namespace octile {

/// Spells ONNX Runtime's fused transformer operators, float and dynamic INT8, with standard ones. A node stays as it is
/// if it computes in another type than FP32, or has a cache, a rotation or a causal mask. Returns whether any changed.
bool expand_fused_operators(Model& model);

}  // namespace octile
