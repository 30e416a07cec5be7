#include "analysis/roofline.h"

#include <algorithm>

#include "core/machine.h"
#include "core/tensors.h"
#include "graph/onnx_io.h"

namespace octile {
namespace {

constexpr std::int64_t kGpuBatch = 128;

Tensor ones(DataType type, const Shape& shape) {
  return cast(Tensor::from(shape, std::vector<float>(element_count(shape), 1)), type);
}

Model model_of(std::vector<Node> nodes, TensorMap constants, const Shape& input, DataType output) {
  for (Node& node : nodes) node.name = node.outputs[0];
  const TensorSpec result{.name = nodes.back().outputs[0], .type = output};
  return {.graph = {.name = "roofline",
                    .nodes = std::move(nodes),
                    .inputs = {{"x", DataType::Float32, true, input}},
                    .outputs = {result},
                    .constants = std::move(constants)},
          .opsets = {{"", kMinimumOpset}},
          .ir_version = 8,
          .source = "the roofline's probe"};
}

Model addition(const Shape& shape) {
  return model_of({{.op = "Add", .inputs = {"x", "one"}, .outputs = {"y"}}}, {{"one", ones(DataType::Float32, {})}},
                  shape, DataType::Float32);
}

/// Two in a row, so that one of them reads and writes the engine's own format.
Model convolutions(const Shape& shape, bool int8) {
  std::vector<Node> nodes;
  const auto add = [&](const char* op, std::vector<std::string> inputs) {
    nodes.push_back({.op = op, .inputs = std::move(inputs), .outputs = {"t" + std::to_string(nodes.size())}});
    return nodes.back().outputs[0];
  };
  const std::string weights = int8 ? add("DequantizeLinear", {"w", "scale"}) : "w";
  std::string x = "x";
  for (int layer = 0; layer < 2; ++layer) {
    if (int8) x = add("DequantizeLinear", {add("QuantizeLinear", {x, "scale"}), "scale"});
    x = add("Conv", {x, weights});
    nodes.back().attributes["pads"] = std::vector<std::int64_t>{1, 1, 1, 1};
  }
  TensorMap constants{{"w", ones(int8 ? DataType::Int8 : DataType::Float32, {shape[1], shape[1], 3, 3})}};
  if (int8) constants["scale"] = ones(DataType::Float32, {});
  return model_of(std::move(nodes), std::move(constants), shape, DataType::Float32);
}

/// The highest rate of `work` among the model's kernels.
double best_rate(Model model, EngineOptions options, FloatPrecision precision, std::int64_t LayerReport::* work) {
  options.allow_fallback = false;
  options.float_precision = precision;
  const TensorMap feed{{"x", Tensor(DataType::Float32, model.graph.inputs[0].shape)}};
  double best = 0;
  for (const LayerReport& layer : Session(std::move(model), options).inspect(feed)) {
    if (layer.ms > 0) best = std::max(best, static_cast<double>(layer.*work) / layer.ms);
  }
  return best;
}

}  // namespace

Roofline measure_roofline(const Session& session, const std::vector<LayerReport>& layers) {
  Roofline roofline;
  if (std::ranges::all_of(layers, &LayerReport::fallback)) return roofline;
  const EngineOptions& options = session.options();
  // A GPU is at its best on wide layers, and a CPU on those whose weights stay in its caches.
  const Shape shape =
      session.on_gpu() ? Shape{kGpuBatch, 256, 28, 28} : Shape{resolve_threads(options.threads), 64, 56, 56};
  roofline.bytes = best_rate(addition(shape), options, FloatPrecision::Fp32, &LayerReport::bytes);
  for (const LayerReport& layer : layers) {
    if (layer.fallback || layer.multiply_adds == 0 || roofline.multiply_adds.contains(layer.precision)) continue;
    roofline.multiply_adds[layer.precision] =
        best_rate(convolutions(shape, layer.precision == "int8"), options,
                  layer.precision == "fp32" ? FloatPrecision::Fp32 : FloatPrecision::Fp16, &LayerReport::multiply_adds);
  }
  return roofline;
}

std::optional<RooflinePlace> place_under(const Roofline& roofline, const LayerReport& layer) {
  if (layer.fallback || layer.ms <= 0 || roofline.bytes <= 0) return std::nullopt;
  const auto rate = roofline.multiply_adds.find(layer.precision);
  const double computing =
      rate == roofline.multiply_adds.end() ? 0 : static_cast<double>(layer.multiply_adds) / rate->second;
  const double moving = static_cast<double>(layer.bytes) / roofline.bytes;
  return RooflinePlace{std::min(std::max(computing, moving) / layer.ms, 1.0), computing > moving};
}

}  // namespace octile
