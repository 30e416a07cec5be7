// FP8 has kernels only for matrix products and dense convolutions, so no other node gets a grid.

#include "core/error.h"
#include "targets/rows.h"
#include "targets/targets.h"

namespace octile {

Target in_float8(Target target) {
  constexpr std::int64_t kTensorCoreChannels = 16;
  if (!target.has_float8)
    fail_input("The target '{}' has no FP8. Use octile, or tensorrt from version 10 on.", target.name);
  target.activations = {.kind = ActivationFormat::Kind::Float8};
  target.weights = {.float8 = true};
  target.operators.clear();
  list_operators(target, {OperatorRule::Role::Weighted}, {"Conv", "Gemm", "MatMul"});
  target.fuses_residual = false;
  target.declines = [others = target.declines](const Graph& graph, const Node& node) -> std::string {
    const Tensor* weights = node.is("Conv") ? graph.constant(node.inputs[1]) : nullptr;
    if (weights &&
        (node.integer("group", 1) > 1 || weights->shape().size() > 4 || weights->shape()[1] < kTensorCoreChannels))
      return "FP8 convolutions need one group, at most two dimensions and 16 input channels";
    return others ? others(graph, node) : "";
  };
  return target;
}

}  // namespace octile
