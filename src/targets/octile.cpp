// Octile's own engine. The rules mirror the steps of engine/program.h.

#include "core/error.h"
#include "targets/rows.h"

namespace octile {

Target octile_target(const std::string& variant) {
  if (!variant.empty()) fail_input("The target 'octile' has no variant '{}'. Use --target octile.", variant);
  Target target{.name = "octile",
                .weights = {.stored_unsigned = true},
                .fuses_residual = true,
                .fuses_channel_gains = true,
                .quantizes_tables = true,
                .has_float8 = true,
                .mixes_formats = true};
  using Role = OperatorRule::Role;
  for (const char* op : {"Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU"})
    target.operators[op] = {Role::Weighted};
  for (const char* op : {"Add", "Mul", "AveragePool", "GlobalAveragePool", "ReduceMean"}) {
    target.operators[op] = {Role::Arithmetic};
  }
  for (const char* op : {"MaxPool", "GlobalMaxPool", "Relu", "Concat", "Split", "Slice", "Gather", "Reshape", "Flatten",
                         "Squeeze", "Unsqueeze", "Transpose", "DepthToSpace", "SpaceToDepth", "Resize"}) {
    target.operators[op] = {Role::Movement};
  }
  target.fused_functions = {"Relu", "Clip", "LeakyRelu", "PRelu", "Sigmoid", "HardSigmoid", "HardSwish",         "Tanh",
                            "Gelu", "Erf",  "Add",       "Sub",   "Mul",     "Div",         "BatchNormalization"};
  return target;
}

}  // namespace octile
