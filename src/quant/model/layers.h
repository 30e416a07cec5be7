#pragma once

// What the quantizer knows about the operators that have weights.

#include <optional>
#include <string>

#include "core/tensors.h"
#include "graph/graph.h"

namespace octile {

/// Whether it is a Conv, ConvTranspose, Gemm or MatMul.
bool is_weighted(const Node& node);

/// Whether it is weighted or recurrent: one of the nodes that quantizing is for.
bool is_layer(const Node& node);

struct WeightLayout {
  int input = 1;        ///< The position of the constant weights; the data is the other of the first two inputs.
  int axis = -1;        ///< Their axis of output channels; -1 if they have none (a vector, or a stack of matrices).
  int result_axis = 1;  ///< The axis of output channels in the result. Negative: counted from the end.

  [[nodiscard]] int data_input() const { return 1 - input; }
};

/// Nothing unless `node` is weighted and exactly one of its first two inputs is a constant (for a convolution, the
/// second).
std::optional<WeightLayout> weight_layout(const Graph& graph, const Node& node);

/// Whether it is a convolution that may read padding, other than a small depthwise one.
bool pads_densely(const Graph& graph, const Node& node);

/// Where a constant can be added to each of a layer's output channels.
struct BiasSlot {
  int node = 0;   ///< The layer itself, or the Add after a MatMul.
  int input = 2;  ///< Omitted so far, or a constant with one element for each channel.
  std::int64_t channels = 0;
};

/// Nothing if the layer at `position` has no constant weights, or a bias that is computed, scaled or broadcast.
std::optional<BiasSlot> bias_slot(const Graph& graph, const GraphIndex& index, int position);

/// Calls `visit(index along axis, first element, count)` for each run of elements that share that index, in order. An
/// axis of -1 gives one run.
template <typename Visit>
void for_each_run(const Shape& shape, int axis, const Visit& visit) {
  const std::int64_t size = element_count(shape);
  const std::int64_t length = axis < 0 ? 1 : shape[axis];
  const std::int64_t run = axis < 0 ? size : dense_strides(shape)[axis];
  for (std::int64_t first = 0; first < size;) {
    for (std::int64_t index = 0; index < length; ++index, first += run) visit(index, first, run);
  }
}

/// Whether it multiplies each row of its first input, of more than a few values, by a matrix of FP32 weights.
bool reads_tokens(const Graph& graph, const Node& node);

}  // namespace octile
