// Launches of kernels/attention.cu and kernels/rows.cu.

#include <algorithm>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

constexpr int kMaxAttentionDepth = 256;

/// `lanes` and `warps` are 0 for a block to each row.
Launch bind_normalization(const Step& step, int runs, int lanes, int warps, const Memory& memory) {
  const auto& normalization = std::get<Normalization>(step.operation);
  const Shape& shape = step.inputs[0].shape;
  const auto threads = static_cast<int>(round_up(ceil_div(shape[1], std::int64_t{runs} * kRun), 32));
  const auto padded = [&](const char* purpose, const std::vector<float>& values) {
    return upload_padded(purpose, values, threads * runs * kRun, memory);
  };
  NormalizationArguments a{
      .input = rows_of(step.inputs[0], memory),
      .scales = padded("scales", normalization.scales),
      .biases = padded("biases", normalization.biases),
      .gains = step.gains.empty() ? nullptr : padded("gains", step.gains),
      .length = static_cast<int>(shape[1]),
      .inverse_length = 1 / static_cast<float>(shape[1]),
      .epsilon = normalization.epsilon,
      .center = normalization.center,
      .whole_runs = shape[1] % kRun == 0 && step.inputs[0].offset % kRun == 0 && step.inputs[0].strides[0] % kRun == 0,
      .lanes = lanes,
      .rows = static_cast<int>(shape[0])};
  for (const Operand& output : step.outputs) a.outputs[a.output_count++] = rows_of(output, memory);
  return {a, runs, {1, lanes > 0 ? std::min(warps, static_cast<int>(ceil_div(a.rows, 32 / lanes))) : a.rows}, threads};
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

struct AttentionTiling {
  bool warpgroups = false;
  int warps = 0;
  int stages = 0;
};

std::vector<std::pair<std::string, AttentionTiling>> named_attention_tilings() {
  std::vector<std::pair<std::string, AttentionTiling>> all;
  for (const bool warpgroups : {false, true}) {
    for (int warps = warpgroups ? 4 : 2; warps <= kAttentionMaxWarps; warps += warpgroups ? 4 : 1) {
      for (int stages = 1; stages <= kAttentionMaxStages; ++stages) {
        all.emplace_back(formatted("attention {} {} *{}", warpgroups ? "wgmma" : "mma", warps * 16, stages),
                         AttentionTiling{warpgroups, warps, stages});
      }
    }
  }
  return all;
}

int padded_depth(const Step& step, const AttentionTiling& tiling) {
  int depth = tiling.warpgroups ? 64 : 32;
  while (depth < step.inputs[0].shape[3]) depth *= 2;
  return depth;
}

int attention_shared_bytes(const Step& step, const AttentionTiling& tiling) {
  const int keys = tiling.stages * kAttentionKeys;
  return (2 * keys + tiling.warps * 16) * attention_row_bytes(padded_depth(step, tiling), tiling.warpgroups) +
         keys * static_cast<int>(sizeof(float));
}

bool masks_only_keys(const Operand& mask) {
  return mask.type == DataType::Float32 && (mask.shape[2] == 1 || mask.strides[2] == 0);
}

Launch bind_attention(const Step& step, const AttentionTiling& tiling, const Memory& memory) {
  const Shape& shape = step.inputs[0].shape;
  const auto& attention = std::get<Attention>(step.operation);
  const auto keys = static_cast<int>(step.inputs[1].shape[2]);
  const bool masked = step.inputs.size() > 3;
  const AttentionArguments a{.output = strided_of(step.outputs[0], memory),
                             .queries = strided_of(step.inputs[0], memory),
                             .keys = strided_of(step.inputs[1], memory),
                             .values = strided_of(step.inputs[2], memory),
                             .mask = masked ? strided_of(step.inputs[3], memory) : Strided{},
                             .scale = attention.scale,
                             .query_count = static_cast<int>(shape[2]),
                             .key_count = keys,
                             .depth = static_cast<int>(shape[3]),
                             .blocks = raster(shape[0], shape[1], ceil_div(shape[2], std::int64_t{tiling.warps} * 16)),
                             .sharing_heads = divisor(shape[1] / step.inputs[1].shape[1]),
                             .diagonal = attention.diagonal.value_or(keys),
                             .stages = tiling.stages,
                             .masks_keys = masked && masks_only_keys(step.inputs[3]),
                             .warpgroups = tiling.warpgroups};
  return {a, padded_depth(step, tiling), {1, a.blocks.count}, tiling.warps * 32, attention_shared_bytes(step, tiling)};
}

}  // namespace

std::optional<std::string> transformer_refusal(const Step& step, const Machine& machine) {
  constexpr int kLongestRow = kNormalizationMaxThreads * kNormalizationMaxRuns * kRun;
  const Shape& shape = step.inputs[0].shape;
  if (std::holds_alternative<Normalization>(step.operation) && shape[1] > kLongestRow) {
    return formatted("it normalizes over more than {} values", kLongestRow);
  }
  if (!std::holds_alternative<Attention>(step.operation)) return std::nullopt;
  const auto is_half = [](const Operand& operand) { return operand.type == DataType::Float16; };
  if (!std::all_of(step.inputs.begin(), step.inputs.begin() + 3, is_half)) return "fused attention needs --float fp16";
  if (step.inputs.size() > 3 && !is_float(step.inputs[3].type)) return "its mask is quantized";
  if (shape[3] > kMaxAttentionDepth || attention_shared_bytes(step, {false, 2, 1}) > machine.shared_bytes_per_block)
    return "its heads are too wide";
  return std::nullopt;
}

Candidates normalization_candidates(const Step& step, const Machine& machine) {
  Candidates candidates;
  for (const int runs : {1, kNormalizationMaxRuns}) {
    if (step.inputs[0].shape[1] > std::int64_t{kNormalizationMaxThreads} * runs * kRun) continue;
    candidates.push_back({formatted("normalization *{}", runs), [&step, runs](const Memory& memory) {
                            return bind_normalization(step, runs, 0, 0, memory);
                          }});
  }
  for (const int lanes : {32, 16, 8, 4}) {
    const auto needed = static_cast<int>(ceil_div(step.inputs[0].shape[1], std::int64_t{lanes} * kRun));
    const int runs = std::max(needed, 2);
    if (runs > kNormalizationMaxWarpRuns || (needed < runs && lanes > 4)) continue;
    for (const int each : {kNormalizationWarps, 16, 24}) {
      const int warps = each * machine.multiprocessors;
      candidates.push_back(
          {formatted("normalization warps *{}{}", each, lanes < 32 ? formatted(" /{}", lanes) : ""),
           [=, &step](const Memory& memory) { return bind_normalization(step, runs, lanes, warps, memory); }});
    }
  }
  return candidates;
}

Candidates product_candidates(const Step& step) {
  return {{"matrix product", [&step](const Memory& memory) { return bind_product(step, memory); }}};
}

Candidates attention_candidates(const Step& step, const Machine& machine, std::string_view wanted) {
  static const std::vector<std::pair<std::string, AttentionTiling>> kTilings = named_attention_tilings();
  const std::int64_t most_stages = ceil_div(step.inputs[1].shape[2], kAttentionKeys);
  Candidates candidates;
  for (const auto& [name, tiling] : kTilings) {
    // A block of warpgroups loads a whole number of swizzled blocks of eight rows at once.
    if (tiling.warpgroups && (machine.kernels != KernelSet::Hopper || tiling.warps * 32 < padded_depth(step, tiling)))
      continue;
    if (tiling.stages > most_stages || attention_shared_bytes(step, tiling) > machine.shared_bytes_per_block) continue;
    candidates.push_back(
        {name, [&step, &tiling](const Memory& memory) { return bind_attention(step, tiling, memory); }});
    if (name == wanted) return {std::move(candidates.back())};
  }
  return candidates;
}

}  // namespace octile::cuda
