// Launches of kernels/attention.cu and kernels/rows.cu.

#include <algorithm>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

constexpr int kMaxAttentionDepth = 128;

Pixels rows_of(const Operand& operand, const Memory& memory) {
  return {view_of(operand, memory), static_cast<int>(operand.strides[0])};
}

Launch bind_normalization(const Step& step, int runs, const Memory& memory) {
  const auto& normalization = std::get<Normalization>(step.operation);
  const Shape& shape = step.inputs[0].shape;
  const auto threads = static_cast<int>(round_up(ceil_div(shape[1], std::int64_t{runs} * kRun), 32));
  const auto padded = [&](std::vector<float> values) {
    values.resize(static_cast<std::size_t>(threads) * runs * kRun);
    return upload(values, memory);
  };
  NormalizationArguments a{.input = rows_of(step.inputs[0], memory),
                           .scales = padded(normalization.scales),
                           .biases = padded(normalization.biases),
                           .length = static_cast<int>(shape[1]),
                           .inverse_length = 1 / static_cast<float>(shape[1]),
                           .epsilon = normalization.epsilon,
                           .center = normalization.center};
  for (const Operand& output : step.outputs) a.outputs[a.output_count++] = rows_of(output, memory);
  return {a, runs, {1, static_cast<int>(shape[0])}, threads};
}

Launch bind_product(const Step& step, const Memory& memory) {
  const Shape& shape = step.outputs[0].shape;
  const ProductArguments a{.output = strided_of(step.outputs[0], memory),
                           .left = strided_of(step.inputs[0], memory),
                           .right = strided_of(step.inputs[1], memory),
                           .size = extent_of(step.outputs[0]),
                           .depth = static_cast<int>(step.inputs[0].shape[3]),
                           .column_tiles = divisor(ceil_div(shape[3], kProductTile)),
                           .blocks = raster(shape[0], shape[1], ceil_div(shape[2], kProductTile))};
  return {a, 0, {1, a.blocks.count * static_cast<int>(a.column_tiles.value)}, kProductThreads};
}

int padded_depth(const Step& step) {
  int depth = 32;
  while (depth < step.inputs[0].shape[3]) depth *= 2;
  return depth;
}

int attention_shared_bytes(const Step& step, int warps) {
  return (2 * kAttentionKeys + warps * 16) * attention_pitch(padded_depth(step));
}

Launch bind_attention(const Step& step, int warps, const Memory& memory) {
  const Shape& shape = step.inputs[0].shape;
  const AttentionArguments a{.output = strided_of(step.outputs[0], memory),
                             .queries = strided_of(step.inputs[0], memory),
                             .keys = strided_of(step.inputs[1], memory),
                             .values = strided_of(step.inputs[2], memory),
                             .mask = step.inputs.size() > 3 ? strided_of(step.inputs[3], memory) : Strided{},
                             .scale = std::get<Attention>(step.operation).scale,
                             .query_count = static_cast<int>(shape[2]),
                             .key_count = static_cast<int>(step.inputs[1].shape[2]),
                             .depth = static_cast<int>(shape[3]),
                             .blocks = raster(shape[0], shape[1], ceil_div(shape[2], std::int64_t{warps} * 16))};
  return {a, padded_depth(step), {1, a.blocks.count}, warps * 32, attention_shared_bytes(step, warps)};
}

}  // namespace

std::optional<std::string> transformer_refusal(const Step& step) {
  constexpr int kLongestRow = kNormalizationMaxThreads * kNormalizationMaxRuns * kRun;
  const Shape& shape = step.inputs[0].shape;
  if (std::holds_alternative<Normalization>(step.operation) && shape[1] > kLongestRow) {
    return formatted("it normalizes over more than {} values", kLongestRow);
  }
  if (!std::holds_alternative<Attention>(step.operation)) return std::nullopt;
  const auto is_half = [](const Operand& operand) { return operand.type == DataType::Float16; };
  if (!std::all_of(step.inputs.begin(), step.inputs.begin() + 3, is_half)) return "fused attention needs --float fp16";
  if (step.inputs.size() > 3 && !is_float(step.inputs[3].type)) return "its mask is quantized";
  if (shape[3] % 8 != 0 || shape[3] > kMaxAttentionDepth) return "its heads are not a multiple of 8 wide, up to 128";
  return std::nullopt;
}

Candidates normalization_candidates(const Step& step) {
  Candidates candidates;
  for (const int runs : {1, kNormalizationMaxRuns}) {
    if (step.inputs[0].shape[1] > std::int64_t{kNormalizationMaxThreads} * runs * kRun) continue;
    candidates.push_back({formatted("normalization *{}", runs),
                          [&step, runs](const Memory& memory) { return bind_normalization(step, runs, memory); }});
  }
  return candidates;
}

Candidates product_candidates(const Step& step) {
  return {{"matrix product", [&step](const Memory& memory) { return bind_product(step, memory); }}};
}

Candidates attention_candidates(const Step& step, const Machine& machine) {
  Candidates candidates;
  for (int warps = 2; warps <= kAttentionMaxWarps; ++warps) {
    if (attention_shared_bytes(step, warps) > machine.shared_bytes_per_block) break;
    candidates.push_back({formatted("attention {}", warps * 16),
                          [&step, warps](const Memory& memory) { return bind_attention(step, warps, memory); }});
  }
  return candidates;
}

}  // namespace octile::cuda
