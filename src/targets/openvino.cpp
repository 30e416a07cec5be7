// OpenVINO. A layer runs in INT8 when its data and weights are quantized; a Q after it joins its kernel.

#include "targets/next_steps.h"
#include "targets/rows.h"

namespace octile {

Target openvino_target(const std::string& variant) {
  const bool vnni = variant_words("openvino", variant, {"vnni"}).contains("vnni");
  // It moves dequantization through an Add only if both inputs are quantized, and fuses the sum itself.
  Target target{.name = vnni ? "openvino:vnni" : "openvino", .fused_functions = pointwise_functions()};
  target.quantizes_tables = true;
  limit_weights_for_x86(target, "openvino", vnni);
  target.write = [limits = target.write](const TargetExport& exported) {
    TargetFiles files = limits(exported);
    files.next_steps = {command_line({"ovc", unlike_a_flag(exported.output), "--compress_to_fp16=False",
                                      "--output_model=" + exported.prefix + "xml"},
                                     "converts it for OpenVINO")};
    return files;
  };

  using Role = OperatorRule::Role;
  list_operators(target, {Role::Weighted}, {"Conv", "ConvTranspose", "Gemm", "MatMul"});
  list_operators(target, {Role::Arithmetic}, {"Add", "AveragePool", "GlobalAveragePool", "Mul", "ReduceMean"});
  list_operators(target, {Role::Movement},
                 {"Concat", "DepthToSpace", "Flatten", "MaxPool", "Relu", "Reshape", "Resize", "Slice", "Split",
                  "Squeeze", "Transpose", "Unsqueeze"});
  return target;
}

}  // namespace octile
