// ONNX Runtime on the CPU. It fuses only whole DQ -> operator -> Q groups, and is fastest on uint8 x int8.

#include "graph/onnx_io.h"
#include "targets/integer_groups.h"
#include "targets/rows.h"

namespace octile {
namespace {

std::string ort_declines(const Graph& /*graph*/, const Node& node) {
  if (node.is("Gemm") && node.has_input(2) &&
      (node.attribute("alpha", 1.0F) != 1 || node.attribute("beta", 1.0F) != 1)) {
    return "ONNX Runtime has no integer Gemm with a bias and a factor";
  }
  return "";
}

}  // namespace

Target ort_target(const std::string& variant) {
  const std::set<std::string> words = variant_words("ort", variant, {"qlinear", "vnni"});
  const bool qlinear = words.contains("qlinear");
  Target target{.name = variant.empty() ? "ort" : "ort:" + variant,
                .activations = {.kind = ActivationFormat::Kind::Asymmetric},
                .weights = {.int32_bias = true},
                .fused_functions = {"Clip", "Relu"},
                .declines = ort_declines};
  target.quantizes_tables = true;
  limit_weights_for_x86(target, "ort", words.contains("vnni"));

  using Role = OperatorRule::Role;
  list_operators(target, {Role::Weighted, true}, {"Conv"});
  list_operators(target, {Role::Weighted, qlinear}, {"MatMul"});
  list_operators(target, {Role::Weighted}, {"Gemm"});
  list_operators(target, {Role::Arithmetic, true},
                 {"Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid"});
  list_operators(target, {Role::Movement, true},
                 {"Concat", "DepthToSpace", "Flatten", "Gather", "MaxPool", "Reshape", "Resize", "Slice", "Split",
                  "Squeeze", "Transpose", "Unsqueeze"});

  target.finish = [qlinear](Model& model, const Statistics&) {
    infer_shapes(model);
    close_groups_before_activations(model);
    if (qlinear) convert_to_qlinear(model);
  };
  return target;
}

}  // namespace octile
