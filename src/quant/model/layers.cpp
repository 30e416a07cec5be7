#include "quant/model/layers.h"

#include <algorithm>

#include "graph/edit.h"
#include "graph/recurrent.h"
#include "quant/model/operator_traits.h"

namespace octile {

bool is_weighted(const Node& node) { return has_trait(node, Trait::Weighted) && node.has_input(1); }

bool is_layer(const Node& node) { return is_weighted(node) || is_recurrent(node); }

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

bool pads_densely(const Graph& graph, const Node& node) {
  const Tensor* weights = node.is("Conv") ? graph.constant(node.inputs[1]) : nullptr;
  if (!weights) return node.is("ConvTranspose");
  const auto exceeds = [&](const char* attribute, std::int64_t limit) {
    return std::ranges::any_of(node.integers(attribute, {}), [&](std::int64_t value) { return value > limit; });
  };
  const Shape& shape = weights->shape();
  const std::int64_t side = std::ranges::max(std::span(shape).subspan(2));
  const bool pads = exceeds("pads", 0) || (side > 1 && node.attribute<std::string>("auto_pad", "").starts_with("SAME"));
  const bool is_depthwise = shape.size() <= 4 && shape[1] == 1 && shape[0] == node.integer("group", 1);
  return pads && (!is_depthwise || side > 5 || exceeds("dilations", 1) || exceeds("strides", 2));
}

std::optional<BiasSlot> bias_slot(const Graph& graph, const GraphIndex& index, int position) {
  const Node& node = graph.nodes[position];
  const auto layout = weight_layout(graph, node);
  if (!layout || layout->axis < 0 || layout->input != 1 || node.attribute("beta", 1.0F) != 1.0F) return std::nullopt;
  BiasSlot slot{position, 2, graph.constant(node.inputs[1])->shape()[layout->axis]};
  if (node.is("ConvTranspose")) slot.channels *= node.integer("group", 1);
  if (node.is("MatMul")) {
    slot.node = index.sole_consumer(node.outputs[0]);
    if (slot.node < 0 || !graph.nodes[slot.node].is("Add")) return std::nullopt;
    slot.input = graph.nodes[slot.node].inputs[0] == node.outputs[0] ? 1 : 0;
  }
  const Node& holder = graph.nodes[slot.node];
  if (!holder.has_input(slot.input)) return slot;
  const Tensor* bias = graph.constant(holder.inputs[slot.input]);
  const bool fits =
      bias && bias->size() == slot.channels && (slot.channels == 1 || bias->shape().back() == slot.channels);
  return fits ? std::optional(slot) : std::nullopt;
}

bool reads_tokens(const Graph& graph, const Node& node) {
  constexpr std::int64_t kLeastDepth = 16;
  if (!is_one_of(node, {"MatMul", "Gemm"}) || node.integer("transA", 0) != 0) return false;
  const Tensor* weights = constant_input(graph, node, 1);
  return weights && weights->type() == DataType::Float32 && weights->shape().size() == 2 &&
         weights->shape()[node.integer("transB", 0) != 0 ? 1 : 0] >= kLeastDepth;
}

}  // namespace octile
