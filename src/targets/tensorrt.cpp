// NVIDIA TensorRT, with explicit quantization. Versions 10 and 11 take each layer's precision from the model, so the
// float parts are typed FP16. Version 8.6 cannot, and is told by flags.

#include "targets/tensorrt.h"

#include <algorithm>
#include <cctype>

#include "core/error.h"
#include "core/files.h"
#include "graph/onnx_io.h"
#include "quant/model/layers.h"
#include "targets/half.h"
#include "targets/qdq.h"
#include "targets/rows.h"

namespace octile {
namespace {

constexpr int kFirstTypedVersion = 10;

/// A model whose layers are all slow is quantized all the same, since that is what was asked for.
bool has_fast_layer(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return weight_layout(graph, node) && tensorrt::why_slow(graph, node).empty();
  });
}

std::string declines(const Graph& graph, const Node& node, int version) {
  if (std::string reason = tensorrt::why_rejected(graph, node, version); !reason.empty()) return reason;
  const std::string reason = tensorrt::why_slow(graph, node);
  return !reason.empty() && has_fast_layer(graph) ? reason : "";
}

void finish(Model& model, const Statistics& statistics, int version) {
  if (version >= kFirstTypedVersion) {
    convert_to_half(model, statistics);
  } else {
    infer_shapes(model);
  }
  for (const Finding& finding : tensorrt::check_acceptance(model, version)) {
    if (finding.severity != Severity::Error) continue;
    fail_input("TensorRT would reject the quantized '{}' at node '{}'. {}", model.source, finding.node,
               finding.message);
  }
}

std::string shell_word(const std::string& word) {
  const auto is_plain = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 ||
           std::string_view("_-+=.,:/").find(c) != std::string::npos;
  };
  if (std::ranges::all_of(word, is_plain)) return word;
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + "'";
}

/// trtexec's "name:value,name:value" lists need quotes around a name that has a colon.
void add_entry(std::string& list, const std::string& name, const std::string& value) {
  list += formatted("{0}{1}{2}{1}:{3}", list.empty() ? "" : ",", name.find(':') == std::string::npos ? "" : "'", name,
                    value);
}

/// The inputs that have dynamic dimensions, as in a sample. Without one: 1 for the first dimension, and a capital
/// letter to fill in for each other.
std::string dynamic_shapes(const Graph& graph, const std::map<std::string, Shape>& sample) {
  std::string list;
  for (const TensorSpec& input : graph.inputs) {
    if (std::ranges::find(input.shape, -1) == input.shape.end()) continue;
    std::string shape;
    for (const std::int64_t size : sample.contains(input.name) ? sample.at(input.name) : input.shape) {
      shape += shape.empty() ? std::to_string(std::abs(size)) : "x" + (size < 0 ? "N" : std::to_string(size));
    }
    add_entry(list, input.name, shape);
  }
  return list;
}

/// The arithmetic that --fp16 could make overflow.
std::string layers_needing_fp32(Model model, const Statistics& statistics) {
  infer_shapes(model);
  const std::vector<bool> safe = safe_in_half(model.graph, statistics);
  std::string list;
  for (std::size_t i = 0; const Node& node : model.graph.nodes) {
    if (safe[i++] || is_quantize(node) || is_dequantize(node) || node.is("Cast") || commutes_with_quantize(node))
      continue;
    const TensorSpec* result = model.graph.spec(node.outputs[0]);
    if (result && result->type == DataType::Float32) add_entry(list, node.name, "fp32");
  }
  return list;
}

TargetFiles next_steps(const TargetExport& exported, int version) {
  std::vector<std::string> arguments{"--onnx=" + exported.output.string()};
  if (version == kFirstTypedVersion) arguments.emplace_back("--stronglyTyped");
  if (version < kFirstTypedVersion) {
    arguments.insert(arguments.end(), {"--int8", "--fp16"});
    if (const std::string layers = layers_needing_fp32(exported.quantized_model, exported.statistics);
        !layers.empty()) {
      arguments.insert(arguments.end(), {"--precisionConstraints=prefer", "--layerPrecisions=" + layers});
    }
  }
  const std::string shapes = dynamic_shapes(exported.quantized_model.graph, exported.sample_shapes);
  if (!shapes.empty()) arguments.push_back("--shapes=" + shapes);
  arguments.push_back("--saveEngine=" + beside(exported.output, ".trt").string());

  TargetFiles result{.notes = {"Build the TensorRT engine with: trtexec"}};
  for (const std::string& argument : arguments) result.notes[0] += " " + shell_word(argument);
  if (!shapes.empty()) {
    result.notes.emplace_back(
        "Put your sizes in --shapes, or give a range with --minShapes, --optShapes and --maxShapes.");
  }
  if (!has_fast_layer(exported.float_model.graph)) {
    result.warnings.emplace_back(
        "Every layer is too thin for TensorRT's tensor cores, so INT8 is likely to be slower "
        "than FP16 there. Time both.");
  }
  for (const Finding& finding : tensorrt::check_acceptance(exported.quantized_model, version)) {
    result.warnings.push_back(finding.message);
  }
  return result;
}

}  // namespace

Target tensorrt_target(const std::string& variant) {
  if (variant_words("tensorrt", variant, {"8.6", "10", "11"}).size() > 1) {
    fail_input("The target 'tensorrt:{}' names several versions. Give one.", variant);
  }
  const std::string release = variant.empty() ? "11" : variant;
  const int version = std::stoi(release);
  Target target{
      .name = "tensorrt:" + release,
      .activations = {.kind = ActivationFormat::Kind::Signed},
      .weights = {.stored_as_float = version < kFirstTypedVersion},
      .smallest_scale = kSmallestHalfScale,
      .fused_functions = pointwise_functions(),
      .fuses_residual = true,
      .types_by_magnitude = true,
      .declines = [version](const Graph& graph, const Node& node) { return declines(graph, node, version); },
      .finish = [version](Model& model, const Statistics& statistics) { finish(model, statistics, version); },
      .write = [version](const TargetExport& exported) { return next_steps(exported, version); },
  };
  using Role = OperatorRule::Role;
  list_operators(target, {Role::Weighted}, {"Conv", "ConvTranspose", "Gemm", "MatMul"});
  list_operators(target, {Role::Arithmetic}, {"Add", "AveragePool", "GlobalAveragePool", "Mul", "ReduceMean"});
  list_operators(target, {Role::Movement},
                 {"Concat", "Flatten", "MaxPool", "Relu", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Transpose",
                  "Unsqueeze"});
  return target;
}

std::vector<Finding> check_for_tensorrt(const Model& model, const std::string& variant) {
  return tensorrt::check_acceptance(model, std::stoi(variant));
}

}  // namespace octile
