// Attention with sm_90a's wgmma. Blocks are persistent. One warp loads the queries, keys and values of one head after
// another by TMA, so the next head's are there when it starts. Each warpgroup takes 64 queries at its own pace, and one
// multiplies while the others take powers.
//
// Shared memory holds two stages of queries, the stages of keys and values, and the barriers. A matrix lies there as
// swizzled strips of 64 columns, one after the other.

#include "engine/cuda/kernels/entry_points.h"

#ifdef OCTILE_WITHOUT_HOPPER
const void* octile::cuda::warpgroup_attention_kernel(int /*shape*/) { return nullptr; }
#else

#include <utility>

#include "engine/cuda/kernels/attention.cuh"
#include "engine/cuda/kernels/hopper.cuh"

namespace octile::cuda {
namespace {

using Arguments = AttentionArguments;

constexpr int kBoxBytes = 64 * 128;  ///< Of one load: 64 rows of a strip.

/// A block's queries of one head.
struct Item {
  Position head;
  int first_query;
  int end_key;
};

OCTILE_DEVICE Item item_at(const Arguments& a, int turn, int warpgroups) {
  // From the end, because later queries see more keys, and long items should not start last.
  int index = a.blocks.count - 1 - turn;
  const int head = split_off(index, a.heads);
  const Position at = locate(head * static_cast<int>(a.blocks.width.value) + index, a.blocks);
  const int first_query = at.x * warpgroups * 64;
  return {at, first_query, min(a.key_count, first_query + warpgroups * 64 + a.diagonal)};
}

template <int Depth, int Rows>
OCTILE_DEVICE void load_rows(uint32_t shared, const EncodedMap& map, int first_row, const Extent& head,
                             uint32_t barrier) {
#pragma unroll
  for (int box = 0; box < Depth / 64 * Rows / 64; ++box) {
    load_matrix_box(shared + box * kBoxBytes, &map, box / (Rows / 64) * 64, first_row + box % (Rows / 64) * 64, head,
                    barrier);
  }
}

template <int Depth, int Keys>
OCTILE_DEVICE void load_items(const Arguments& a, uint32_t queries_at, uint32_t keys_at, Ring queries, Ring keys,
                              int warpgroups) {
  constexpr int kQueryBytes = 64 * Depth * 2;
  constexpr int kKeyBytes = Keys * Depth * 2;
  for (const EncodedMap& map : a.maps) prefetch_map(&map);
  await_previous_kernel();
  for (int turn = blockIdx.x; turn < a.blocks.count; turn += gridDim.x, queries.advance()) {
    const auto [head, first_query, end_key] = item_at(a, turn, warpgroups);
    queries.claim(warpgroups * kQueryBytes);
#pragma unroll 1
    for (int i = 0; i < warpgroups; ++i) {
      load_rows<Depth, 64>(queries_at + (queries.stage * warpgroups + i) * kQueryBytes, a.maps[0], first_query + i * 64,
                           {head.image, head.y}, queries.full());
    }
    const Extent shared_head{head.image, quotient(head.y, a.sharing_heads)};
#pragma unroll 1
    for (int first_key = 0; first_key < end_key; first_key += Keys, keys.advance()) {
      keys.claim(2 * kKeyBytes);
      const uint32_t stage = keys_at + keys.stage * 2 * kKeyBytes;
      load_rows<Depth, Keys>(stage, a.maps[1], first_key, shared_head, keys.full());
      load_rows<Depth, Keys>(stage + kKeyBytes, a.maps[2], first_key, shared_head, keys.full());
    }
  }
}

/// Addresses are in units of 16 bytes.
template <int Depth, int Keys>
OCTILE_DEVICE void start_scores(uint32_t queries, uint32_t keys, uint32_t (&sums)[Keys / 2]) {
  open_multiplies();
#pragma unroll
  for (int piece = 0; piece < Depth / 8; piece += 2) {
    start_multiply<Multiplier::Half, Keys>(sums, describe_rows<128>(queries + piece / 8 * 64 * 8 + piece % 8),
                                           describe_rows<128>(keys + piece / 8 * Keys * 8 + piece % 8), piece);
  }
  close_multiplies();
}

template <int Depth, int Keys>
OCTILE_DEVICE void gather(Words<4> (&weights)[Keys / 16], uint32_t values, uint32_t (&sums)[Depth / 2]) {
  pin_registers<Depth / 2>(sums);
  for (Words<4>& step : weights) pin_registers<4>(step.at);
  open_multiplies();
#pragma unroll
  for (int step = 0; step < Keys / 16; ++step) {
#pragma unroll
    for (int strip = 0; strip < Depth / 64; ++strip)
      start_multiply_by_columns(sums + strip * 32, weights[step],
                                describe_rows<128>(values + (strip * Keys + step * 16) * 8));
  }
  close_multiplies();
  await_multiplies<0>();
  pin_registers<Depth / 2>(sums);
}

template <int Count>
OCTILE_DEVICE void load_mask(const Arguments& a, const Position& head, int first_query, int first_key,
                             float (&mask)[Count]) {
  const int keys = a.key_count - first_key - key_of(0);
  const auto row_at = [&](int row) {
    return reinterpret_cast<const float*>(a.mask.view.data) +
           (mask_offset(a, head, first_query + lane() / 4 + row * 8) + first_key + key_of(0));
  };
  const float* const rows[2] = {row_at(0), row_at(1)};
  if (a.mask_pairs) {
#pragma unroll
    for (int i = 0; i < Count; i += 2) {
      const Words<2> pair = i / 4 * 8 < keys ? words_at<2>(rows[i / 2 % 2] + i / 4 * 8) : Words<2>{};
      mask[i] = __uint_as_float(pair.at[0]);
      mask[i + 1] = __uint_as_float(pair.at[1]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) mask[i] = i / 4 * 8 + i % 2 < keys ? rows[i / 2 % 2][i / 4 * 8 + i % 2] : 0;
  }
}

template <int Depth, int Keys, bool Masked, int Warps, int Registers>
__global__ void __launch_bounds__(Warps * 32, 1) warpgroup_attention(const __grid_constant__ Arguments a) {
  constexpr int kQueryBytes = 64 * Depth * 2;
  constexpr int kKeyBytes = Keys * Depth * 2;
  extern __shared__ __align__(1024) std::byte memory[];
  let_next_kernel_start();
  const int warpgroups = (static_cast<int>(blockDim.x) - 1) / 128;
  const uint32_t queries_at = shared_address(memory);
  const uint32_t keys_at = queries_at + 2 * warpgroups * kQueryBytes;
  Ring queries{keys_at + a.stages * 2 * kKeyBytes, 2};
  Ring keys{queries.barriers + 2 * 16, a.stages};
  if (threadIdx.x < kAttentionBarrierBytes / 8) {
    init_barrier(queries.barriers + threadIdx.x * 8, threadIdx.x % 2 == 0 ? 1 : warpgroups * 4);
    publish_to_copy_engine();
  }
  __syncthreads();
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / 32, 0);
  if (warp >= warpgroups * 4) {
    if constexpr (Registers > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (warp % 4 == 0 && is_elected()) load_items<Depth, Keys>(a, queries_at, keys_at, queries, keys, warpgroups);
    return;
  }
  if constexpr (Registers > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));

  await_previous_kernel();
  for (int turn = blockIdx.x; turn < a.blocks.count; turn += gridDim.x, queries.advance()) {
    const Item item = item_at(a, turn, warpgroups);
    const int group_query = item.first_query + warp / 4 * 64;
    const int first_query = item.first_query + warp * 16;
    const int own_end_key = group_query < a.query_count ? group_query + 64 + a.diagonal : 0;
    RunningSoftmax running[2];
    uint32_t results[Depth / 2] = {};
    await_phase(queries.full(), queries.parity);
#pragma unroll 1
    for (int first_key = 0; first_key < item.end_key; first_key += Keys, keys.advance()) {
      await_phase(keys.full(), keys.parity);
      if (first_key < own_end_key) {
        const uint32_t stage = (keys_at + keys.stage * 2 * kKeyBytes) / 16;
        float mask[Masked ? Keys / 2 : 2];
        if constexpr (Masked) load_mask(a, item.head, first_query, first_key, mask);
        uint32_t sums[Keys / 2];
        start_scores<Depth, Keys>((queries_at + (queries.stage * warpgroups + warp / 4) * kQueryBytes) / 16, stage,
                                  sums);
        await_multiplies<0>();
        pin_registers<Keys / 2>(sums);
        Words<4> weights[Keys / 16] = {};
        if (first_query < a.query_count) {
          float scores[Keys / 2];
#pragma unroll
          for (int i = 0; i < Keys / 2; ++i) {
            scores[i] = __uint_as_float(sums[i]);
            if constexpr (Masked) scores[i] = fmaf(scores[i], a.scale, mask[i]);
          }
          weigh_tile<Keys, Masked>(a, first_query, first_key, scores, Masked ? kLog2E : a.scale * kLog2E, running,
                                   results, weights);
        }
        gather<Depth, Keys>(weights, stage + kKeyBytes / 16, results);
      }
      arrive_once_per_warp(keys.empty());
    }
    arrive_once_per_warp(queries.empty());
    if (first_query < a.query_count) store_results(a, item.head, first_query, running, results);
  }
}

template <std::size_t... Shapes>
const void* kernel_of(int shape, std::index_sequence<Shapes...> /*all*/) {
  const void* const kernels[] = {
      reinterpret_cast<const void*>(warpgroup_attention<kAttentionShapes[Shapes].depth, kAttentionShapes[Shapes].keys,
                                                        kAttentionShapes[Shapes].masked, kAttentionShapes[Shapes].warps,
                                                        kAttentionShapes[Shapes].registers>)...};
  return kernels[shape];
}

}  // namespace

const void* warpgroup_attention_kernel(int shape) {
  return kernel_of(shape, std::make_index_sequence<std::size(kAttentionShapes)>());
}

}  // namespace octile::cuda

#endif
