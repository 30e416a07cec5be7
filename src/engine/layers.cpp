#include "engine/layers.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/tensors.h"
#include "core/text.h"
#include "engine/runner.h"
#include "graph/edit.h"
#include "graph/einsum.h"
#include "graph/recurrent.h"
#include "graph/simplify.h"

namespace octile {
namespace {

/// A CPU does about this many float multiply-adds in the time that it takes to move a byte.
constexpr double kMultiplyAddsPerByte = 4;
/// Some tens of microseconds, in the units of `cost_of`.
constexpr double kCostOfWakingThreads = 5e5;

std::int64_t operand_bytes(const Operand& operand) { return distinct_elements(operand) * element_size(operand.type); }

/// What passes between the steps of one kernel need not touch memory.
std::int64_t kernel_bytes(const Program& program, const std::vector<int>& steps) {
  std::map<int, std::int64_t> written;
  std::int64_t bytes = 0;
  for (const int position : steps) {
    const Step& step = program.steps[position];
    if (const auto* convolution = std::get_if<Convolution>(&step.operation)) {
      bytes += static_cast<std::int64_t>(convolution->weights.byte_size());
    }
    if (const auto* product = std::get_if<PackedProduct>(&step.operation)) {
      for (const PackedMatrix& part : product->parts) bytes += part.levels.size() + 2 * part.scales.size();
    }
    for (const Operand& input : step.inputs) {
      bytes += written.contains(input.buffer) ? -std::exchange(written[input.buffer], 0) : operand_bytes(input);
    }
    for (const Operand& output : step.outputs) bytes += written[output.buffer] = operand_bytes(output);
  }
  return bytes;
}

std::string precision_of(DataType type) {
  if (type == DataType::Float32) return "fp32";
  if (type == DataType::Float8E4M3) return "fp8";
  return type == DataType::Float16 ? "fp16" : type_name(type);
}

std::string precisions_of(const Program& program, const std::vector<Operand>& operands) {
  std::vector<std::string> types;
  for (const Operand& operand : operands) {
    if (program.buffers[operand.buffer].kind != Buffer::Kind::Constant) types.push_back(precision_of(operand.type));
  }
  return precisions_text(types);
}

std::string layout_of(const Step& step, const Operand& operand) {
  const Shape& shape = operand.shape;
  Shape strides;  // Of the axes along which it moves.
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && operand.strides[axis] != 0) strides.push_back(operand.strides[axis]);
  }
  const bool in_order = std::ranges::is_sorted(strides, std::greater{});
  const bool has_heads =
      std::holds_alternative<Attention>(step.operation) || std::holds_alternative<MatrixProduct>(step.operation);
  const bool is_image = shape.size() == 4 && shape[1] > 1 && shape[2] * shape[3] > 1 && !has_heads;
  if (in_order) return is_image ? "NCHW" : "row-major";
  return is_image && operand.strides[1] == 1 ? "NHWC" : "strided";
}

LayerReport describe_kernel(const SizedProgram& sized, const KernelInfo& kernel) {
  const Program& program = sized.program();
  const auto work = [&](int step) {
    const auto* convolution = std::get_if<Convolution>(&program.steps[step].operation);
    const std::int64_t all = multiply_adds(program.steps[step]);
    return convolution ? all / convolution->weights.size() * sized.notes()[step].weights : all;
  };
  const int main = std::ranges::max(kernel.steps, {}, work);
  const Step& first = program.steps[kernel.steps.front()];
  const Step& last = program.steps[kernel.steps.back()];
  LayerReport layer{.name = program.steps[main].name,
                    .kernel = kernel.name,
                    .precision = precision_name(program.steps[main]),
                    .bytes = kernel_bytes(program, kernel.steps),
                    .reason = sized.notes()[main].reason,
                    .input_precision = precisions_of(program, first.inputs),
                    .output_precision = precisions_of(program, last.outputs),
                    .layout = layouts_text(layout_of(first, first.inputs[0]), layout_of(last, last.outputs[0])),
                    .converts = is_plain_copy(program.steps[main])};
  std::set<std::string> listed;
  for (const int step : kernel.steps) {
    layer.multiply_adds += work(step);
    for (const std::string& node : program.steps[step].nodes) {
      if (listed.insert(node).second) layer.nodes.push_back(node);
    }
  }
  return layer;
}

/// Empty unless it is static.
Shape known_shape(const Graph& graph, const std::vector<std::string>& tensors, std::size_t index) {
  const TensorSpec* spec = index < tensors.size() ? graph.spec(tensors[index]) : nullptr;
  return spec && is_static(*spec) && element_count(spec->shape) > 0 ? spec->shape : Shape();
}

/// One for each combination of the labels' indices.
std::int64_t einsum_multiply_adds(const EinsumLabels& labels, const Shape& left, const Shape& right) {
  std::int64_t count = element_count(left);
  for (std::size_t axis = 0; axis < right.size(); ++axis) {
    if (labels.left.find(labels.right[axis]) != std::string::npos) continue;
    if (__builtin_mul_overflow(count, right[axis], &count)) return 0;
  }
  return count;
}

/// 0 if the node multiplies no matrices, or if its shapes are not known.
std::int64_t node_multiply_adds(const Graph& graph, const Node& node) {
  const Shape input = known_shape(graph, node.inputs, 0);
  const Shape weights = known_shape(graph, node.inputs, node.is("QLinearConv") || node.is("QLinearMatMul") ? 3 : 1);
  const Shape output = known_shape(graph, node.outputs, 0);
  if (input.empty() || weights.empty()) return 0;
  if (is_recurrent(node)) {
    const Shape recurrent = known_shape(graph, node.inputs, 2);
    return element_count(input) / input.back() * (element_count(weights) + element_count(recurrent));
  }
  if (const std::optional<EinsumLabels> labels = einsum_labels(graph, node))
    return einsum_multiply_adds(*labels, input, weights);
  if (node.is("ConvTranspose")) return element_count(input) * (element_count(weights) / weights[0]);
  if (output.empty()) return 0;
  if (is_one_of(node, {"Conv", "ConvInteger", "QLinearConv"}))
    return element_count(output) * (element_count(weights) / weights[0]);
  if (is_one_of(node, {"MatMul", "MatMulInteger", "QLinearMatMul"})) return element_count(output) * input.back();
  return node.is("Gemm") ? element_count(output) * (element_count(input) / output[0]) : 0;
}

std::string precisions_of(const Graph& graph, const std::vector<std::string>& tensors) {
  std::vector<std::string> types;
  for (const std::string& tensor : tensors) {
    if (const TensorSpec* spec = graph.spec(tensor); spec && !graph.constant(tensor))
      types.push_back(precision_of(spec->type));
  }
  return precisions_text(types);
}

LayerReport describe_node(const Graph& graph, const Node& node) {
  const bool integer = is_one_of(node, {"ConvInteger", "QLinearConv", "MatMulInteger", "QLinearMatMul"});
  LayerReport layer{.name = node.name,
                    .nodes = {node.name},
                    .kernel = "onnxruntime " + node.op,
                    .precision = integer ? "int8" : "fp32",
                    .multiply_adds = node_multiply_adds(graph, node),
                    .fallback = true,
                    .input_precision = precisions_of(graph, node.inputs),
                    .output_precision = precisions_of(graph, node.outputs),
                    .converts = is_one_of(node, {"Cast", "QuantizeLinear", "DequantizeLinear"})};
  layer.nodes.insert(layer.nodes.end(), node.absorbed.begin(), node.absorbed.end());
  for (const auto* tensors : {&node.inputs, &node.outputs}) {
    for (const std::string& tensor : *tensors) {
      if (const TensorSpec* spec = graph.spec(tensor); spec && is_static(*spec)) layer.bytes += spec_bytes(*spec);
    }
  }
  return layer;
}

/// Runs the model for the shapes that depend on the data. Without them, layers would count as no work at all.
void measure_unknown_shapes(Model& model, const TensorMap& feed, const OrtOptions& options) {
  if (!model.opsets.contains("")) return;
  Model probe = model;
  probe.graph.outputs.clear();
  NameSource names(model.graph);
  std::map<std::string, std::string> tensors;  // By the name of their shape.
  for (const Node& node : model.graph.nodes) {
    for (const std::string& tensor : node.outputs) {
      if (const TensorSpec* spec = model.graph.spec(tensor); !spec || is_static(*spec)) continue;
      const std::string shape = names.take(tensor + "/shape");
      probe.graph.nodes.push_back({.name = shape, .op = "Shape", .inputs = {tensor}, .outputs = {shape}});
      probe.graph.outputs.push_back({.name = shape, .type = DataType::Int64});
      tensors[shape] = tensor;
    }
  }
  if (tensors.empty()) return;
  for (const auto& [name, shape] : OrtSession(probe, options).run(feed)) {
    TensorSpec& spec = model.graph.specs[tensors.at(name)];
    spec = {.name = spec.name, .type = spec.type, .has_rank = true, .shape = to_integers(shape)};
  }
}

/// In the time that a CPU takes to move a byte.
double cost_of(const LayerReport& layer) {
  return static_cast<double>(layer.multiply_adds) / kMultiplyAddsPerByte + static_cast<double>(layer.bytes) + 1;
}

}  // namespace

std::string precisions_text(const std::vector<std::string>& types) {
  std::vector<std::string> distinct;
  for (const std::string& type : types) {
    if (!type.empty() && std::ranges::count(distinct, type) == 0) distinct.push_back(type);
  }
  return joined(distinct, "+");
}

std::string layouts_text(const std::string& from, const std::string& to) {
  if (from.empty() || to.empty()) return from + to;
  return from == to ? from : from + ">" + to;
}

bool is_little_work(const Graph& graph) {
  double cost = 0;
  for (const Node& node : graph.nodes) {
    if (has_body(node) || known_shape(graph, node.outputs, 0).empty()) return false;
    cost += cost_of(describe_node(graph, node));
  }
  return cost < kCostOfWakingThreads;
}

double int8_mac_share(const std::vector<LayerReport>& layers) {
  double all = 0;
  double int8 = 0;
  for (const LayerReport& layer : layers) {
    all += static_cast<double>(layer.multiply_adds);
    if (has_8_bits(layer.precision) || layer.precision == "int4") int8 += static_cast<double>(layer.multiply_adds);
  }
  return all > 0 ? int8 / all : 0;
}

std::vector<LayerReport> describe_kernels(const SizedProgram& sized, const Executable& executable) {
  std::vector<LayerReport> layers;
  for (const KernelInfo& kernel : executable.kernels()) layers.push_back(describe_kernel(sized, kernel));
  return layers;
}

std::vector<LayerReport> describe_fallback(Model model, const TensorMap& feed, const compiler::Fallbacks& fallbacks,
                                           const OrtOptions& options, double ms) {
  std::map<std::string, Shape> shapes;
  for (const TensorSpec& input : model.graph.inputs) shapes[input.name] = feed.at(input.name).shape();
  specialize(model, shapes, evaluate_constants);
  measure_unknown_shapes(model, feed, options);

  std::vector<LayerReport> layers;
  std::vector<std::string> dequantizers;  // They go with the row that follows them.
  double total = 0;
  for (const Node& node : model.graph.nodes) {
    const auto reason = fallbacks.find(node.name);
    if (node.is("DequantizeLinear") && reason == fallbacks.end()) {
      dequantizers.push_back(node.name);
      continue;
    }
    LayerReport& layer = layers.emplace_back(describe_node(model.graph, node));
    std::ranges::move(std::exchange(dequantizers, {}), std::back_inserter(layer.nodes));
    layer.reason = reason != fallbacks.end() ? reason->second
                   : fallbacks.empty() ? "the model has no Q/DQ pairs, so on the CPU all of it goes to ONNX Runtime"
                                       : "it is in a branch of a node that falls back";
    layer.ms = cost_of(layer);
    total += layer.ms;
  }
  for (LayerReport& layer : layers) layer.ms *= ms / total;
  return layers;
}

}  // namespace octile
