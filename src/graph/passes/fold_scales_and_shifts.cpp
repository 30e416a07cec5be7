// Each output channel of a weighted layer is linear in that channel's weights and bias, so
// scale * (W x + b) + shift = (scale * W) x + (scale * b + shift), provided that nothing else reads W x + b.

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/passes/passes.h"

namespace octile {
namespace {

using Channels = std::vector<double>;

/// scale * x + shift, per channel.
struct Affine {
  Channels scale;
  Channels shift;

  explicit Affine(std::int64_t channels) : scale(channels, 1.0), shift(channels, 0.0) {}
};

/// A weighted layer. Its weights are read as [groups, outer, channels / groups, inner].
struct Layer {
  Tensor weights;
  std::int64_t channels = 0;
  std::int64_t groups = 1;
  std::int64_t inner = 1;
  std::int64_t rank = 2;  ///< Of the output.
  std::int64_t axis = 1;  ///< Of the output's channels.
  bool takes_bias = true;
};

/// One value for each channel, if `tensor` is a float constant that broadcasts along the channels alone.
std::optional<Channels> per_channel(const Tensor* tensor, std::int64_t channels, std::int64_t rank, std::int64_t axis) {
  if (!tensor || !is_float(tensor->type()) || std::ssize(tensor->shape()) > rank) return std::nullopt;
  const std::int64_t own_axis = axis - (rank - std::ssize(tensor->shape()));
  const bool along_channels = tensor->size() == channels && own_axis >= 0 && tensor->shape()[own_axis] == channels;
  if (tensor->size() != 1 && !along_channels) return std::nullopt;
  const Tensor numbers = cast(*tensor, DataType::Float64);
  const auto values = numbers.values<double>();
  return along_channels ? Channels(values.begin(), values.end()) : Channels(channels, values[0]);
}

std::optional<Layer> describe_layer(const Graph& graph, const Node& node) {
  if (!is_one_of(node, {"Conv", "ConvTranspose", "Gemm", "MatMul"})) return std::nullopt;
  const Tensor* weights = constant_input(graph, node, 1);
  if (!weights || !is_float(weights->type()) || weights->shape().size() < 2 || weights->size() == 0)
    return std::nullopt;
  const Shape& shape = weights->shape();
  const bool channels_first = node.op == "Conv" || (node.op == "Gemm" && node.integer("transB", 0) != 0);
  Layer layer{.weights = *weights, .rank = std::ssize(shape)};
  if (node.op == "ConvTranspose") layer.groups = node.integer("group", 1);
  if (layer.groups < 1 || shape[0] % layer.groups != 0) return std::nullopt;
  layer.channels = channels_first ? shape[0] : shape[1] * layer.groups;
  layer.inner = weights->size() / (channels_first ? shape[0] : shape[0] * shape[1]);
  if (node.op == "MatMul") {
    const TensorSpec* input = graph.spec(node.inputs[0]);
    if (shape.size() != 2 || !input || input->shape.empty()) return std::nullopt;
    layer.rank = std::ssize(input->shape);
    layer.axis = layer.rank - 1;
    layer.takes_bias = layer.rank == 2;  // As a Gemm.
  }
  return layer;
}

std::optional<Affine> batch_norm_affine(const Graph& graph, const Node& node, const Layer& layer) {
  if (layer.axis != 1 || node.outputs.size() != 1 || node.integer("training_mode", 0) != 0) return std::nullopt;
  const auto read = [&](std::size_t index) {
    return per_channel(constant_input(graph, node, index), layer.channels, 1, 0);
  };
  const auto gain = read(1);
  const auto bias = read(2);
  const auto mean = read(3);
  const auto variance = read(4);
  if (!gain || !bias || !mean || !variance) return std::nullopt;
  Affine affine(layer.channels);
  for (std::int64_t c = 0; c < layer.channels; ++c) {
    affine.scale[c] = (*gain)[c] / std::sqrt((*variance)[c] + node.attribute("epsilon", 1e-5F));
    affine.shift[c] = (*bias)[c] - (*mean)[c] * affine.scale[c];
  }
  return affine;
}

/// What `node` does to the layer's output `tensor`.
std::optional<Affine> arithmetic_affine(const Graph& graph, const Node& node, const std::string& tensor,
                                        const Layer& layer) {
  if (!is_one_of(node, {"Add", "Sub", "Mul", "Div"})) return std::nullopt;
  const bool tensor_first = node.inputs[0] == tensor;
  const auto operand =
      per_channel(constant_input(graph, node, tensor_first ? 1 : 0), layer.channels, layer.rank, layer.axis);
  if (!operand || (node.op == "Div" && !tensor_first)) return std::nullopt;
  Affine affine(layer.channels);
  for (std::int64_t c = 0; c < layer.channels; ++c) {
    const double value = (*operand)[c];
    if (node.op == "Mul" || node.op == "Div") {
      affine.scale[c] = node.op == "Mul" ? value : 1 / value;
    } else {
      affine.shift[c] = node.op == "Sub" && tensor_first ? -value : value;
      if (node.op == "Sub" && !tensor_first) affine.scale[c] = -1;
    }
  }
  return affine;
}

bool all_are(const Channels& values, double wanted) {
  return std::ranges::all_of(values, [&](double value) { return value == wanted; });
}

template <typename Number>
Tensor scaled_as(const Layer& layer, const Channels& scale) {
  const Tensor source = cast(layer.weights, data_type_of<Number>());
  Tensor result(source.type(), source.shape());
  const auto from = source.values<Number>();
  const auto to = result.values<Number>();
  const std::int64_t rows = std::ssize(from) / layer.inner;
  const std::int64_t per_group = layer.channels / layer.groups;
  for (std::int64_t row = 0; row < rows; ++row) {
    const double factor = scale[row / (rows / layer.groups) * per_group + row % per_group];
    for (std::int64_t i = row * layer.inner; i < (row + 1) * layer.inner; ++i) {
      to[i] = static_cast<Number>(from[i] * factor);
    }
  }
  return cast(result, layer.weights.type());
}

Tensor scaled_weights(const Layer& layer, const Channels& scale) {
  return layer.weights.type() == DataType::Float64 ? scaled_as<double>(layer, scale) : scaled_as<float>(layer, scale);
}

bool is_finite(const Tensor& tensor) {
  const Tensor numbers = cast(tensor, DataType::Float32);
  return std::ranges::all_of(numbers.values<float>(), [](float value) { return std::isfinite(value); });
}

class AffineFolder {
 public:
  AffineFolder(Graph& graph, bool fold_batch_norm)
      : graph_(graph), index_(graph), names_(graph), fold_batch_norm_(fold_batch_norm) {}

  bool fold_into(Node& node) {
    const std::optional<Layer> layer = node.outputs.empty() ? std::nullopt : describe_layer(graph_, node);
    if (!layer) return false;
    Affine total(layer->channels);
    if (node.has_input(2)) {
      const std::int64_t rank = node.op == "Gemm" ? 2 : 1;
      const auto bias = per_channel(constant_input(graph_, node, 2), layer->channels, rank, rank - 1);
      if (!bias) return false;
      for (std::int64_t c = 0; c < layer->channels; ++c) total.shift[c] = (*bias)[c] * node.attribute("beta", 1.0F);
    }
    const std::vector<int> chain = follow(node.outputs[0], *layer, total);
    if (chain.empty() || !rewrite(node, *layer, total)) return false;
    for (const int position : chain) {
      absorb(node, graph_.nodes[position]);
      node.outputs = std::exchange(graph_.nodes[position].outputs, {});
    }
    return true;
  }

 private:
  /// The nodes after `tensor` that can be folded. Composes their effect onto `total`.
  std::vector<int> follow(std::string tensor, const Layer& layer, Affine& total) const {
    std::vector<int> chain;
    for (int position = 0; (position = index_.sole_consumer(tensor)) >= 0;) {
      const Node& next = graph_.nodes[position];
      const auto step = fold_batch_norm_ && next.is("BatchNormalization")
                            ? batch_norm_affine(graph_, next, layer)
                            : arithmetic_affine(graph_, next, tensor, layer);
      if (!step || (!layer.takes_bias && !all_are(step->shift, 0))) break;
      for (std::int64_t c = 0; c < layer.channels; ++c) {
        total.scale[c] *= step->scale[c];
        total.shift[c] = total.shift[c] * step->scale[c] + step->shift[c];
      }
      chain.push_back(position);
      tensor = next.outputs[0];
    }
    return chain;
  }

  /// Fails if the new values do not fit the weights' type, as can happen in FP16.
  bool rewrite(Node& node, const Layer& layer, const Affine& total) {
    const Tensor bias = cast(Tensor::from({layer.channels}, total.shift), layer.weights.type());
    if (!is_finite(bias)) return false;
    if (!all_are(total.scale, 1)) {
      const Tensor weights = scaled_weights(layer, total.scale);
      if (!is_finite(weights)) return false;
      replace_constant(node, 1, weights, "_weights");
    }
    if (!node.has_input(2) && all_are(total.shift, 0)) return true;
    if (node.op == "MatMul") node.op = "Gemm";
    node.attributes.erase("beta");
    replace_constant(node, 2, bias, "_bias");
    return true;
  }

  /// Keeps the constant's name unless something else reads it.
  void replace_constant(Node& node, std::size_t index, const Tensor& value, const std::string& suffix) {
    const bool own = node.has_input(index) && index_.sole_consumer(node.inputs[index]) >= 0 &&
                     std::ranges::count(node.inputs, node.inputs[index]) == 1;
    if (own) {
      graph_.constants[node.inputs[index]] = value;
    } else {
      set_input(node, index, add_constant(graph_, names_, node.name + suffix, value));
    }
  }

  Graph& graph_;
  GraphIndex index_;
  NameSource names_;
  bool fold_batch_norm_;
};

}  // namespace

bool fold_scales_and_shifts(Graph& graph, bool fold_batch_norm) {
  AffineFolder folder(graph, fold_batch_norm);
  for (Node& node : graph.nodes) folder.fold_into(node);
  return std::erase_if(graph.nodes, [](const Node& node) { return node.outputs.empty(); }) > 0;
}

}  // namespace octile
