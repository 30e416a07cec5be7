#pragma once

// What the quantizer knows about the operators that have weights.

#include <optional>
#include <string>

#include "graph/graph.h"

namespace octile {

/// Whether it is a Conv, ConvTranspose, Gemm or MatMul.
bool is_weighted(const Node& node);

struct WeightLayout {
  int input = 1;        ///< The position of the constant weights; the data is the other of the first two inputs.
  int axis = -1;        ///< Their axis of output channels; -1 if they have none (a vector, or a stack of matrices).
  int result_axis = 1;  ///< The axis of output channels in the result. Negative: counted from the end.

  [[nodiscard]] int data_input() const { return 1 - input; }
};

/// Nothing unless `node` is weighted and exactly one of its first two inputs is a constant (for a convolution, the
/// second).
std::optional<WeightLayout> weight_layout(const Graph& graph, const Node& node);

}  // namespace octile
