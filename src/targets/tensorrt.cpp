// NVIDIA TensorRT, with explicit quantization. Versions 10 and 11 take each layer's precision from the model, so the
// float parts are typed FP16. Version 8.6 cannot, and is told by flags.

#include "targets/tensorrt.h"

#include <algorithm>

#include "core/error.h"
#include "core/files.h"
#include "graph/edit.h"
#include "graph/onnx_io.h"
#include "quant/model/layers.h"
#include "targets/half.h"
#include "targets/next_steps.h"
#include "targets/qdq.h"
#include "targets/rows.h"

namespace octile {
namespace {

constexpr int kFirstTypedVersion = 10;

/// TensorRT-RTX has the parser and the typing of 11.
int version_of(const std::string& release) { return release == "rtx" ? 11 : std::stoi(release); }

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
  drop_empty_inputs(model.graph);
  // The opsets after it only add types and operators, which are found below.
  model.opsets.at("") = std::min(model.opsets.at(""), tensorrt::kNewestOpset);
  if (version >= kFirstTypedVersion) {
    convert_to_half(model, statistics);
  } else {
    infer_shapes(model);
  }
  for (const Finding& finding : tensorrt::check_acceptance(model, version)) {
    // The user may have a plug-in for an operator, so that is only warned of.
    if (finding.severity != Severity::Error || finding.rule == "operator") continue;
    fail_input("TensorRT would reject the quantized '{}' at node '{}'. {}", model.source, finding.node,
               finding.message);
  }
}

/// trtexec's "name:value,name:value" lists need quotes around a name that has a colon.
void add_entry(std::string& list, const std::string& name, const std::string& value) {
  list += formatted("{0}{1}{2}{1}:{3}", list.empty() ? "" : ",", name.find(':') == std::string::npos ? "" : "'", name,
                    value);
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

std::string trtexec_command(const TargetExport& exported, int version) {
  std::vector<std::string> words{"trtexec", "--onnx=" + exported.output.string()};
  if (version == kFirstTypedVersion) words.emplace_back("--stronglyTyped");
  if (version < kFirstTypedVersion) {
    words.insert(words.end(), {"--int8", "--fp16"});
    if (const std::string layers = layers_needing_fp32(exported.quantized_model, exported.statistics);
        !layers.empty()) {
      words.insert(words.end(), {"--precisionConstraints=prefer", "--layerPrecisions=" + layers});
    }
  }
  return tensorrt::engine_command(std::move(words), exported);
}

TargetFiles next_steps(const TargetExport& exported, int version, bool is_rtx) {
  TargetFiles result;
  if (is_rtx) {
    add_script(kRtxScript, {exported.output, {}, "trt", "builds the engine"}, exported, result);
  } else {
    result.next_steps = {trtexec_command(exported, version)};
  }
  if (!has_fast_layer(exported.float_model.graph)) {
    result.warnings.emplace_back(
        "Every layer is too thin for TensorRT's tensor cores, so INT8 is likely to be slower "
        "than FP16 there. Time both.");
  }
  for (const Finding& finding : tensorrt::check_acceptance(exported.quantized_model, version)) {
    result.warnings.push_back(finding.node.empty() ? finding.message
                                                   : formatted("'{}': {}", finding.node, finding.message));
  }
  return result;
}

}  // namespace

std::string tensorrt::engine_command(std::vector<std::string> words, const TargetExport& exported) {
  std::string shapes;
  for (const auto& [input, sizes] : dynamic_shapes(exported)) add_entry(shapes, input, sizes);
  if (!shapes.empty()) words.push_back("--shapes=" + shapes);
  words.push_back("--saveEngine=" + beside(exported.output, ".trt").string());
  return command_line(words, shapes.empty() ? "builds the engine" : "builds the engine; give your own sizes");
}

Target tensorrt_target(const std::string& variant) {
  if (variant_words("tensorrt", variant, {"8.6", "10", "11", "rtx"}).size() > 1) {
    fail_input("The target 'tensorrt:{}' names several versions. Give one.", variant);
  }
  const std::string release = variant.empty() ? "11" : variant;
  const int version = version_of(release);
  Target target{
      .name = "tensorrt:" + release,
      .activations = {.kind = ActivationFormat::Kind::Signed},
      .weights = {.stored_as_float = version < kFirstTypedVersion},
      .smallest_scale = kSmallestHalfScale,
      .fused_functions = pointwise_functions(),
      .fuses_residual = true,
      .has_float8 = version >= kFirstTypedVersion,
      .types_by_magnitude = true,
      .declines = [version](const Graph& graph, const Node& node) { return declines(graph, node, version); },
      .finish = [version](Model& model, const Statistics& statistics) { finish(model, statistics, version); },
      .write = [version,
                release](const TargetExport& exported) { return next_steps(exported, version, release == "rtx"); },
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
  return tensorrt::check_acceptance(model, version_of(variant));
}

}  // namespace octile
