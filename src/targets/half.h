#pragma once

// Typing the float parts of a Q/DQ model as FP16, for runtimes that take each layer's precision from the model.

#include <vector>

#include "graph/graph.h"
#include "quant/statistics/statistics.h"

namespace octile {

/// FP16 holds a scale this small to within 0.8%, which is one step at the end of an INT8 range.
constexpr float kSmallestHalfScale = 0x1p-18F;

/// For each node of an FP32 graph, whether it is shown to be safe in FP16: every float that it reads or writes was
/// observed, or is bounded by what was, well inside FP16's range. Powers, roots and long sums are never safe.
/// `graph.specs` must be filled.
std::vector<bool> safe_in_half(const Graph& graph, const Statistics& statistics);

/// Retypes those nodes, except INT8 convolutions, with Casts where they meet the others. Inputs and outputs keep their
/// types, and scales are rounded to FP16. Raises the opset to 19, the first with FP16 scales.
void convert_to_half(Model& model, const Statistics& statistics);

}  // namespace octile
