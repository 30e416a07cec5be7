#include "targets/rows.h"

#include "core/error.h"
#include "core/text.h"

namespace octile {

std::set<std::string> variant_words(const std::string& target, const std::string& variant,
                                    const std::set<std::string>& allowed) {
  std::set<std::string> words;
  if (variant.empty()) return words;
  for (const std::string& word : split(variant, ',')) {
    if (!allowed.contains(word)) {
      std::string choices = target;
      for (const std::string& other : allowed) choices += formatted(", {}:{}", target, other);
      fail_input("The target '{}' has no variant '{}'. Choose one of: {}.", target, word, choices);
    }
    words.insert(word);
  }
  return words;
}

void list_operators(Target& target, OperatorRule rule, std::initializer_list<const char*> operators) {
  for (const char* op : operators) target.operators[op] = rule;
}

Target accelerator(Target target) {
  using Role = OperatorRule::Role;
  list_operators(target, {Role::Weighted, true}, {"Conv", "ConvTranspose", "Gemm", "MatMul"});
  list_operators(target, {Role::Arithmetic, true},
                 {"Abs", "Add", "AveragePool", "Gelu", "GlobalAveragePool", "HardSigmoid", "HardSwish", "LeakyRelu",
                  "Mul", "PRelu", "ReduceMean", "Sigmoid", "Sub", "Tanh"});
  list_operators(
      target, {Role::Movement, true},
      {"Clip", "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GlobalMaxPool", "MaxPool", "Pad", "Relu",
       "Reshape", "Resize", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"});
  target.fused_functions = {"Clip", "Relu"};
  target.weights.quantizes_operands = true;
  target.is_simulated = true;
  return target;
}

std::set<std::string, std::less<>> pointwise_functions() {
  return {"Add",       "BatchNormalization", "Clip", "Div",   "Erf",  "Gelu",    "HardSigmoid",
          "HardSwish", "LeakyRelu",          "Mul",  "PRelu", "Relu", "Sigmoid", "Sub",
          "Tanh"};
}

void limit_weights_for_x86(Target& target, const std::string& row, bool vnni) {
  if (!vnni) target.weights.limit = kSaturationSafeLimit;
  target.write = [row, vnni](const TargetExport& exported) -> TargetFiles {
    if (!exported.plan.packed.empty()) return {};  // No integer sums are asked for.
    if (vnni) {
      return {.warnings = {formatted("The weights use all 8 bits, so sums saturate on x86 CPUs without VNNI and the "
                                     "results there are wrong. For those CPUs use --target {}.",
                                     row)}};
    }
    return {.notes = {formatted("The weights use 7 bits, so that sums cannot saturate on x86 CPUs without VNNI. For "
                                "VNNI, AMX and Arm CPUs alone, --target {}:vnni is more accurate.",
                                row)}};
  };
}

}  // namespace octile
