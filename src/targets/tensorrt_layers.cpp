// The layers that TensorRT cannot run in INT8, or runs slower than in FP16.

#include <algorithm>

#include "core/error.h"
#include "quant/model/layers.h"
#include "targets/tensorrt.h"

namespace octile::tensorrt {
namespace {

constexpr std::int64_t kTensorCoreChannels = 16;
constexpr std::int64_t kChannelMultiple = 8;

/// Empty if it is unknown.
Shape shape_of(const Graph& graph, const std::string& tensor) {
  return graph.spec(tensor) ? graph.spec(tensor)->shape : Shape{};
}

bool feeds(const Graph& graph, const Node& node, std::string_view op) {
  return std::ranges::any_of(graph.nodes, [&](const Node& reader) {
    return reader.is(op) && std::ranges::find(reader.inputs, node.outputs[0]) != reader.inputs.end();
  });
}

bool is_depthwise(const Graph& graph, const Node& node) {
  const Shape weights = shape_of(graph, node.inputs[1]);
  return node.is("Conv") && node.integer("group", 1) > 1 && weights.size() > 2 && weights[1] == 1;
}

bool is_first_convolution(const Graph& graph, const Node& node) {
  return std::ranges::find_if(graph.nodes, [](const Node& other) { return other.is("Conv"); })->name == node.name;
}

std::string why_convolution_is_slow(const Graph& graph, const Node& node) {
  const Shape weights = shape_of(graph, node.inputs[1]);
  if (weights.size() < 3) return "";
  const std::int64_t outputs = weights[0];
  const std::int64_t inputs = weights[1];
  if (std::min(inputs, outputs) >= kTensorCoreChannels) return "";
  const auto [narrowest, widest] = std::ranges::minmax(std::span(weights).subspan(2));
  if (node.integer("group", 1) > 1) {
    if (outputs % kChannelMultiple == 0 && widest >= 3) return "";
    return "TensorRT's grouped INT8 convolutions need a multiple of 8 filters and a kernel of 3 to beat FP16";
  }
  if (narrowest == widest && (inputs % kChannelMultiple == 0 || outputs % kChannelMultiple == 0) &&
      (std::max(inputs, outputs) >= kTensorCoreChannels || is_first_convolution(graph, node))) {
    return "";
  }
  return formatted("with {} input and {} output channels it is slower in TensorRT's INT8 than in FP16", inputs,
                   outputs);
}

}  // namespace

std::string why_rejected(const Graph& graph, const Node& layer, int version) {
  if (layer.is("ConvTranspose")) {
    if (layer.integer("group", 1) > 1) return "TensorRT rejects a grouped ConvTranspose in INT8";
    if (feeds(graph, layer, "BatchNormalization")) {
      return "TensorRT has no kernel for an INT8 ConvTranspose before a BatchNormalization";
    }
  }
  if (version < 10 && is_weighted(layer) && is_depthwise(graph, layer) &&
      (feeds(graph, layer, "Add") || (feeds(graph, layer, "Sigmoid") && feeds(graph, layer, "Mul")))) {
    return "TensorRT 8 has no kernel for an INT8 depthwise Conv before a Swish or an Add";
  }
  return "";
}

std::string why_slow(const Graph& graph, const Node& layer) {
  if (!is_weighted(layer) || layer.is("ConvTranspose")) return "";
  if (layer.is("Conv")) return why_convolution_is_slow(graph, layer);
  const Shape result = shape_of(graph, layer.outputs[0]);
  if (result.size() < 2) return "";
  // With constant weights, all the leading dimensions are rows of one product.
  const bool one_row = std::all_of(result.begin(), result.end() - 1, [](std::int64_t size) { return size == 1; });
  return one_row || result.back() == 1 ? "a product with one row or column does not use TensorRT's tensor cores" : "";
}

}  // namespace octile::tensorrt
