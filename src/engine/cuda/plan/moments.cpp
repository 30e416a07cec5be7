// Launches of kernels/moments.cu.

#include <algorithm>
#include <bit>

#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

Launch bind_moments(const Step& step, const Memory& memory) {
  const Operand& input = step.inputs[0];
  const std::int64_t runs = ceil_div(input.shape[1], kRun);
  const int run_bits = std::min(static_cast<int>(std::bit_width(static_cast<std::uint64_t>(runs - 1))), 5);
  const MomentsArguments a{.output = strided_of(step.outputs[0], memory),
                           .input = pixels_of(input, memory),
                           .channels = static_cast<int>(input.shape[1]),
                           .pixels = static_cast<int>(input.shape[2] * input.shape[3]),
                           .span = static_cast<int>(std::get<Moments>(step.operation).span),
                           .run_bits = run_bits,
                           .blocks = raster(input.shape[0], step.outputs[0].shape[2], ceil_div(runs, 1 << run_bits))};
  return {a, 0, {1, a.blocks.count}, kMomentsThreads};
}

Launch bind_group_factors(const Step& step, const Memory& memory) {
  const auto& factors = std::get<GroupFactors>(step.operation);
  const Shape& shape = step.inputs[0].shape;
  const GroupFactorsArguments a{.output = strided_of(step.outputs[0], memory),
                                .moments = strided_of(step.inputs[0], memory),
                                .scales = upload(factors.scales, memory),
                                .biases = upload(factors.biases, memory),
                                .groups = divisor(factors.groups),
                                .spans = divisor(shape[2]),
                                .group_size = static_cast<int>(shape[1] / factors.groups),
                                .pixels = static_cast<int>(factors.pixels),
                                .span = static_cast<int>(factors.span),
                                .epsilon = factors.epsilon};
  const std::int64_t threads = std::min<std::int64_t>(round_up(a.group_size * shape[2], 32), kGroupFactorsMostThreads);
  return {a, 0, {1, static_cast<int>(shape[0] * factors.groups)}, static_cast<int>(threads)};
}

}  // namespace

Candidates moments_candidates(const Step& step) {
  return {{"moments", [&step](const Memory& memory) { return bind_moments(step, memory); }}};
}

Candidates group_factors_candidates(const Step& step) {
  return {{"group factors", [&step](const Memory& memory) { return bind_group_factors(step, memory); }}};
}

}  // namespace octile::cuda
