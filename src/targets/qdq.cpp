#include "targets/qdq.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/tensors.h"
#include "quant/model/layers.h"
#include "quant/model/operator_traits.h"

namespace octile {
namespace {

DataType integer_type(const Graph& graph, const Node& node) {
  if (const TensorSpec* integers = graph.spec(is_quantize(node) ? node.outputs[0] : node.inputs[0])) {
    return integers->type;
  }
  const Tensor* zero_point = node.has_input(2) ? graph.constant(node.inputs[2]) : nullptr;
  return zero_point ? zero_point->type() : DataType::UInt8;
}

/// The node's axis, counted from the front, or -1 if its input has no such axis of `length` elements.
int checked_axis(const Graph& graph, const Node& node, std::int64_t length) {
  std::int64_t axis = node.integer("axis", 1);
  const TensorSpec* input = graph.spec(node.inputs[0]);
  if (!input || !input->has_rank) return axis < 0 ? -1 : static_cast<int>(axis);
  if (axis < 0) axis += std::ssize(input->shape);
  if (axis < 0 || axis >= std::ssize(input->shape)) return -1;
  return input->shape[axis] == length || input->shape[axis] < 0 ? static_cast<int>(axis) : -1;
}

/// Replaces each element by `change(element, scale, zero point)`.
template <typename Change>
void apply_grids(std::vector<float>& values, const Shape& shape, const Grids& grids, Change change) {
  for_each_run(shape, grids.axis, [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
    for (float& value : std::span(values).subspan(first, count)) {
      value = change(value, grids.scales[channel], static_cast<float>(grids.zero_points[channel]));
    }
  });
}

}  // namespace

std::optional<Grids> grids_of(const Graph& graph, const Node& node) {
  const Tensor* scales = node.has_input(1) ? graph.constant(node.inputs[1]) : nullptr;
  if (!scales || scales->size() == 0 || !is_float(scales->type()) || node.integer("block_size", 0) != 0) {
    return std::nullopt;
  }
  Grids grids{.type = integer_type(graph, node), .scales = to_floats(*scales)};
  if (!is_8bit(grids.type) && grids.type != DataType::Int32) return std::nullopt;
  grids.zero_points.resize(grids.scales.size());
  if (node.has_input(2)) {
    const Tensor* zero_points = graph.constant(node.inputs[2]);
    if (!zero_points || zero_points->size() != scales->size()) return std::nullopt;
    std::ranges::copy(to_integers(*zero_points), grids.zero_points.begin());
  }
  if (scales->size() == 1) return grids;
  grids.axis = checked_axis(graph, node, scales->size());
  return grids.axis < 0 ? std::nullopt : std::optional(std::move(grids));
}

const Node* made_by(const Graph& graph, const GraphIndex& index, const std::string& tensor, std::string_view op) {
  const int producer = index.producer(tensor);
  return producer >= 0 && graph.nodes[producer].is(op) ? &graph.nodes[producer] : nullptr;
}

bool is_int8_convolution(const Graph& graph, const GraphIndex& index, const Node& node) {
  return has_trait(node, Trait::Convolves) && made_by(graph, index, node.inputs[0], "DequantizeLinear") &&
         made_by(graph, index, node.inputs[1], "DequantizeLinear");
}

const Tensor* constant_behind(const Graph& graph, const GraphIndex& index, const Node& dequantize) {
  const Node* quantize = made_by(graph, index, dequantize.inputs[0], "QuantizeLinear");
  return graph.constant((quantize ? *quantize : dequantize).inputs[0]);
}

std::optional<Tensor> dequantized_constant(const Graph& graph, const GraphIndex& index, const Node& dequantize) {
  const Tensor* stored = constant_behind(graph, index, dequantize);
  const std::optional<Grids> grids = grids_of(graph, dequantize);
  if (!stored || !grids) return std::nullopt;
  std::vector<float> values = to_floats(*stored);
  if (const Node* quantize = made_by(graph, index, dequantize.inputs[0], "QuantizeLinear")) {
    const std::optional<Grids> rounding = grids_of(graph, *quantize);
    if (!rounding) return std::nullopt;
    const auto lowest = static_cast<float>(rounding->first().format.lowest());
    apply_grids(values, stored->shape(), *rounding, [&](float value, float scale, float zero) {
      return std::clamp(std::nearbyint(value / scale) + zero, lowest, lowest + 255);
    });
  }
  apply_grids(values, stored->shape(), *grids,
              [](float value, float scale, float zero) { return (value - zero) * scale; });
  return Tensor::from(stored->shape(), values);
}

int output_channel_axis(const Node& layer, int rank) {
  if (layer.is("MatMul")) return rank - 1;
  return layer.is("Conv") || layer.integer("transB", 0) != 0 ? 0 : 1;
}

bool commutes_with_quantize(const Node& node) {
  static const std::set<std::string, std::less<>> kOperators{
      "Concat",  "DepthToSpace", "Expand",       "Flatten", "Gather",  "GlobalMaxPool", "Identity",  "MaxPool",
      "Reshape", "Slice",        "SpaceToDepth", "Split",   "Squeeze", "Tile",          "Transpose", "Unsqueeze"};
  if (node.is("Resize")) {
    return node.attribute<std::string>("mode", "nearest") == "nearest" &&
           node.attribute<std::string>("coordinate_transformation_mode", "") != "tf_crop_and_resize";
  }
  return node.domain.empty() && kOperators.contains(node.op);
}

}  // namespace octile
