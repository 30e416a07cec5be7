#include "quant/layers.h"

namespace octile {

bool is_weighted(const Node& node) {
  return (node.is("Conv") || node.is("ConvTranspose") || node.is("Gemm") || node.is("MatMul")) && node.has_input(1);
}

std::optional<WeightLayout> weight_layout(const Graph& graph, const Node& node) {
  if (!is_weighted(node)) return std::nullopt;
  const Tensor* left = graph.constant(node.inputs[0]);
  const Tensor* right = graph.constant(node.inputs[1]);
  if ((left == nullptr) == (right == nullptr)) return std::nullopt;

  if (node.is("Gemm")) {
    if (right) return WeightLayout{.input = 1, .axis = node.integer("transB", 0) != 0 ? 0 : 1, .result_axis = 1};
    return WeightLayout{.input = 0, .axis = node.integer("transA", 0) != 0 ? 1 : 0, .result_axis = 0};
  }
  if (node.is("MatMul")) {
    if (right) return WeightLayout{.input = 1, .axis = right->shape().size() == 2 ? 1 : -1, .result_axis = -1};
    return WeightLayout{.input = 0, .axis = left->shape().size() == 2 ? 0 : -1, .result_axis = -2};
  }
  if (left) return std::nullopt;
  // ConvTranspose weights are input x (output / groups), so with groups each scale serves one channel of every group.
  return WeightLayout{.input = 1, .axis = node.is("Conv") ? 0 : 1, .result_axis = 1};
}

}  // namespace octile
