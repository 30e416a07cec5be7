// Tilings for kernels/warp_attention.cu and kernels/warpgroup_attention.cu.

#include <algorithm>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

constexpr int kMaxDepth = 256;

std::int64_t depth_of(const Step& step) { return std::max(step.inputs[0].shape[3], step.inputs[2].shape[3]); }

AttentionArguments arguments_of(const Step& step, int block_queries, int stages, const Memory& memory) {
  const Shape& shape = step.inputs[0].shape;
  const auto& attention = std::get<Attention>(step.operation);
  const auto keys = static_cast<int>(step.inputs[1].shape[2]);
  AttentionArguments a{.output = strided_of(step.outputs[0], memory),
                       .queries = strided_of(step.inputs[0], memory),
                       .keys = strided_of(step.inputs[1], memory),
                       .values = strided_of(step.inputs[2], memory),
                       .scale = attention.scale,
                       .query_count = static_cast<int>(shape[2]),
                       .key_count = keys,
                       .depth = static_cast<int>(shape[3]),
                       .value_depth = static_cast<int>(step.inputs[2].shape[3]),
                       .blocks = raster(shape[0], shape[1], ceil_div(shape[2], block_queries)),
                       .sharing_heads = divisor(shape[1] / step.inputs[1].shape[1]),
                       .heads = divisor(attention.diagonal ? shape[0] * shape[1] : 1),
                       .diagonal = attention.diagonal.value_or(keys),
                       .stages = stages};
  if (step.inputs.size() == 3) return a;
  const Operand& mask = step.inputs[3];
  a.mask = strided_of(mask, memory);
  a.masks = divisor(mask.shape[0]);
  a.masks_keys = mask.type == DataType::Float32 && (mask.shape[2] == 1 || mask.strides[2] == 0);
  const auto is_even = [&](int axis) { return mask.shape[axis] == 1 || mask.strides[axis] % 2 == 0; };
  a.mask_pairs = keys % 2 == 0 && mask.offset % 2 == 0 && std::ranges::all_of(std::array{0, 1, 2}, is_even);
  return a;
}

int padded_depth(const Step& step, int least) {
  while (least < depth_of(step)) least *= 2;
  return least;
}

int warp_shared_bytes(const Step& step, int warps, int stages) {
  const int keys = stages * kAttentionKeys;
  return (2 * keys + warps * 16) * attention_row_bytes(padded_depth(step, 32)) + keys * static_cast<int>(sizeof(float));
}

void add_warp_candidates(const Step& step, const Machine& machine, Candidates& candidates) {
  const std::int64_t most_stages =
      std::min<std::int64_t>(ceil_div(step.inputs[1].shape[2], kAttentionKeys), kAttentionMaxStages);
  for (int warps = 2; warps <= kAttentionMaxWarps; ++warps) {
    for (int stages = 1;
         stages <= most_stages && warp_shared_bytes(step, warps, stages) <= machine.shared_bytes_per_block; ++stages) {
      candidates.push_back(
          {formatted("attention mma {} *{}", warps * 16, stages), [=, &step](const Memory& memory) {
             const AttentionArguments a = arguments_of(step, warps * 16, stages, memory);
             return Launch{
                 a, padded_depth(step, 32), {1, a.blocks.count}, warps * 32, warp_shared_bytes(step, warps, stages)};
           }});
    }
  }
}

bool suits_warpgroups(const Step& step, const Machine& machine) {
  const auto is_loadable = [](const Operand& x) {
    const auto is_aligned = [&](int axis) {
      return x.shape[axis] == 1 || (x.strides[axis] > 0 && x.strides[axis] % 8 == 0);
    };
    return x.offset % 8 == 0 && std::ranges::all_of(std::array{0, 1, 2}, is_aligned);
  };
  const auto has_float_rows = [](const Operand& mask) {
    return mask.type == DataType::Float32 && (mask.shape[3] == 1 || mask.strides[3] == 1);
  };
  return machine.kernels == KernelSet::Hopper &&
         std::all_of(step.inputs.begin(), step.inputs.begin() + 3, is_loadable) &&
         std::all_of(step.inputs.begin() + 3, step.inputs.end(), has_float_rows);
}

InputMap map_of(const Operand& x, const Memory& memory) {
  InputMap map{.data = view_of(x, memory).data, .element_bytes = 2, .box_channels = 64, .box_pixels = 64};
  std::ranges::reverse_copy(x.shape, map.lengths.begin());
  for (int axis = 0; axis < 3; ++axis)
    map.byte_strides[2 - axis] = 2 * (x.shape[axis] == 1 ? round_up(x.shape[3], 8) : x.strides[axis]);
  return map;
}

void add_warpgroup_candidates(const Step& step, const Machine& machine, int index, Candidates& candidates) {
  const AttentionShape& shape = kAttentionShapes[index];
  if (shape.depth != padded_depth(step, 64) || shape.masked != (step.inputs.size() > 3)) return;
  for (int warpgroups = 1; warpgroups * 4 < shape.warps; ++warpgroups) {
    const int threads = warpgroups * 128 + shape.loader_threads();
    const int blocks = shape.warps * 32 / threads;
    const int query_bytes = 2 * warpgroups * 64 * shape.depth * 2 + kAttentionBarrierBytes;
    const int stage_bytes = 2 * shape.keys * shape.depth * 2;
    const int stages = std::min(kAttentionMaxStages, (shared_bytes_for(machine, blocks) - query_bytes) / stage_bytes);
    if (stages < 2) continue;
    const auto bind = [=, &step, slots = blocks * machine.multiprocessors](const Memory& memory) {
      AttentionArguments a = arguments_of(step, warpgroups * 64, stages, memory);
      a.warpgroups = true;
      Launch launch{a, index, {1, std::min(a.blocks.count, slots)}, threads, query_bytes + stages * stage_bytes};
      for (const Operand& x : std::span(step.inputs).first(3)) launch.input_maps.push_back(map_of(x, memory));
      return launch;
    };
    std::string name = formatted("attention wgmma {}x{}x{} *{}", warpgroups * 64, shape.keys, blocks, stages);
    if (std::ranges::count(candidates, name, &Candidate::name) == 0) candidates.push_back({std::move(name), bind});
  }
}

}  // namespace

std::optional<std::string> attention_refusal(const Step& step, const Machine& machine) {
  const auto is_half = [](const Operand& operand) { return operand.type == DataType::Float16; };
  if (!std::all_of(step.inputs.begin(), step.inputs.begin() + 3, is_half)) return "fused attention needs --float fp16";
  if (step.inputs.size() > 3 && !is_float(step.inputs[3].type)) return "its mask is quantized";
  if (depth_of(step) > kMaxDepth || warp_shared_bytes(step, 2, 1) > machine.shared_bytes_per_block)
    return "its heads are too wide";
  return std::nullopt;
}

Candidates attention_candidates(const Step& step, const Machine& machine, std::string_view wanted) {
  Candidates candidates;
  if (suits_warpgroups(step, machine)) {
    for (int index = 0; index < std::ssize(kAttentionShapes); ++index)
      add_warpgroup_candidates(step, machine, index, candidates);
  }
  if (std::ranges::count(candidates, wanted, &Candidate::name) == 0) add_warp_candidates(step, machine, candidates);
  return candidates;
}

}  // namespace octile::cuda
