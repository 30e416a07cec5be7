// What TensorRT's ONNX parser and builder refuse in a quantized model.

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/tensors.h"
#include "graph/edit.h"
#include "quant/model/layers.h"
#include "targets/qdq.h"
#include "targets/tensorrt.h"

namespace octile::tensorrt {
namespace {

constexpr std::int64_t kNewestOpsetOfVersion8 = 17;

/// FP8 E4M3FN, INT4 and FP4, by their ONNX numbers.
bool is_newer_quantized_type(DataType type) {
  return type == DataType::Float8E4M3 || type == DataType{22} || type == DataType{23};
}

class Acceptance {
 public:
  Acceptance(const Graph& graph, int version) : graph_(graph), index_(graph), version_(version) {
    for (const Node& node : graph.nodes) {
      if (node.op.starts_with("QLinear") || node.op == "QGemm" || node.is("ConvInteger") || node.is("MatMulInteger") ||
          node.is("DynamicQuantizeLinear")) {
        reject("integer-operator", node,
               formatted("TensorRT has no {}. Quantize the float model in Q/DQ form instead.", node.op));
      } else {
        check_operator(node);
      }
      if ((is_quantize(node) || is_dequantize(node)) && check_type(node)) check_parameters(node);
      if (is_weighted(node)) check_layer(node);
    }
  }

  std::vector<Finding> take_findings() { return std::move(findings_); }

 private:
  void reject(const std::string& rule, const Node& node, const std::string& message) {
    findings_.push_back({rule, Severity::Error, node.name, message});
  }

  void check_operator(const Node& node) {
    if (const std::string reason = why_not_parsed(graph_, node); !reason.empty()) reject("operator", node, reason);
    if (is_weighted(node) && node.inputs.back().empty())
      reject("empty-input", node, "TensorRT cannot read a bias that has an empty name. Leave it out.");
    for_each_body(node, [&](const Graph& body) {
      for (const Node& inner : body.nodes) check_operator(inner);
    });
  }

  /// Returns whether the node is INT8 or UINT8, whose parameters the other rules know.
  bool check_type(const Node& node) {
    if (is_quantize(node) && !node.has_input(2) && !node.attributes.contains("output_dtype")) {
      reject("quantized-type", node,
             "It has no zero point, so ONNX makes it uint8 and TensorRT int8. Give it an int8 zero point of 0.");
      return false;
    }
    const TensorSpec* integers = graph_.spec(is_quantize(node) ? node.outputs[0] : node.inputs[0]);
    if (!integers || integers->type == DataType::Int8) return true;
    if (integers->type == DataType::Int32) {
      reject("integer-bias", node, "TensorRT cannot dequantize int32. Store the bias in float.");
    } else if ((version_ < 10 || !is_newer_quantized_type(integers->type)) && !follows_quantize(node)) {
      reject("quantized-type", node,
             formatted("TensorRT has no quantized {}. Use int8 with zero point 0.", type_name(integers->type)));
    }
    return false;
  }

  /// A pair's fault is reported once, at its Q.
  [[nodiscard]] bool follows_quantize(const Node& node) const {
    return is_dequantize(node) && made_by(graph_, index_, node.inputs[0], "QuantizeLinear");
  }

  void check_parameters(const Node& node) {
    if (node.integer("block_size", 0) != 0 || follows_quantize(node)) return;
    const std::optional<Grids> grids = grids_of(graph_, node);
    if (!grids) {
      reject("grid-shape", node,
             "Its scale and zero point must be constants of one size: 1, or the length of its axis. Export it again.");
      return;
    }
    if (std::ranges::any_of(grids->zero_points, [](int zero_point) { return zero_point != 0; })) {
      reject("zero-point", node, "TensorRT's parser accepts only a zero point of 0. Use a symmetric range.");
    }
    if (!std::ranges::all_of(grids->scales, [](float scale) { return scale > 0 && std::isfinite(scale); })) {
      reject("scale", node, "TensorRT's parser accepts only finite scales above 0. Give dead channels any such scale.");
    }
    const bool is_constant = graph_.constant(node.inputs[0]) != nullptr;
    if (grids->axis >= 0 && !is_constant) {
      reject("per-channel-activation", node, "TensorRT allows an activation only one scale. Quantize it per tensor.");
    } else if (grids->axis >= 0 && !node.attributes.contains("axis")) {
      reject("weight-axis", node, "It has no axis, which means 1 in ONNX and 0 in TensorRT. Write the axis out.");
    }
    if (version_ < 10 && is_constant && is_dequantize(node)) {
      reject("integer-weights", node, "TensorRT 8 rejects int8 constants. Store the weights in float, before a Q.");
    }
    if (version_ < 10 && graph_.constant(node.inputs[1])->type() != DataType::Float32) {
      reject("scale", node, "TensorRT 8 accepts only FP32 scales. Keep the model in FP32 and build with --fp16.");
    }
  }

  void check_layer(const Node& layer) {
    const Node* weights = made_by(graph_, index_, layer.inputs[1], "DequantizeLinear");
    const Tensor* stored = weights ? constant_behind(graph_, index_, *weights) : nullptr;
    if (!stored) return;
    const std::optional<Grids> grids = grids_of(graph_, *weights);
    const int wanted = output_channel_axis(layer, static_cast<int>(stored->shape().size()));
    if (grids && grids->axis >= 0 && grids->axis != wanted) {
      reject("weight-axis", layer,
             formatted("Its weights have scales along axis {}, but TensorRT needs them along the output channels, "
                       "axis {}. Quantize them again.",
                       grids->axis, wanted));
    }
    if (const std::string reason = why_rejected(graph_, layer, version_); !reason.empty()) {
      reject("no-kernel", layer, reason + ". Keep the layer in float.");
    }
  }

  const Graph& graph_;
  GraphIndex index_;
  int version_;
  std::vector<Finding> findings_;
};

/// Quantized convolutions alone take the functions between them into their kernels.
bool has_float_work(const Graph& graph) {
  const GraphIndex index(graph);
  return std::ranges::any_of(
      graph.nodes, [&](const Node& node) { return is_weighted(node) && !is_int8_convolution(graph, index, node); });
}

bool has_half_tensor(const Graph& graph) {
  return std::ranges::any_of(graph.specs.values(), [](const TensorSpec* spec) {
    return spec->type == DataType::Float16 || spec->type == DataType::BFloat16;
  });
}

}  // namespace

std::vector<Finding> check_acceptance(const Model& model, int version) {
  std::vector<Finding> findings = Acceptance(model.graph, version).take_findings();
  if (version < 10 && model.opsets.at("") > kNewestOpsetOfVersion8) {
    findings.push_back({.rule = "opset",
                        .message = formatted("TensorRT 8.6 knows opsets up to {}, and the model has {}. If it fails to "
                                             "parse, export it with opset {}.",
                                             kNewestOpsetOfVersion8, model.opsets.at(""), kNewestOpsetOfVersion8)});
  }
  if (version >= 10 && model.opsets.at("") > kNewestOpset) {
    findings.push_back(
        {.rule = "opset",
         .severity = Severity::Error,
         .message = formatted("TensorRT knows opsets up to {0}, and the model has {1}. Export it with opset {0}.",
                              kNewestOpset, model.opsets.at(""))});
  }
  if (version > 10 && has_float_work(model.graph) && !has_half_tensor(model.graph)) {
    findings.push_back({.rule = "fp32-remainder",
                        .message = "Nothing is typed FP16, so TensorRT 11 runs whatever is not INT8 in FP32, at half "
                                   "the speed. Type the float parts as FP16 where their values fit."});
  }
  return findings;
}

}  // namespace octile::tensorrt
