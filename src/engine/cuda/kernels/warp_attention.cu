// Attention with mma.sync. A block shares a ring of tiles of 64 keys and values, whose rows are padded by 16 bytes so
// that ldmatrix meets no bank conflict. A mask with one value for each key, as padding has, travels with them.

#include "engine/cuda/kernels/attention.cuh"
#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/warp_multiply.cuh"

namespace octile::cuda {
namespace {

using Cores = TensorCores<Multiplier::Half, kCompilingForTuring>;

constexpr int kScores = kAttentionKeys / 2;  // Of one thread.
constexpr int kKeySteps = kAttentionKeys / 16;

/// Where a piece of 16 bytes lies.
template <int Depth>
OCTILE_DEVICE int place(int row, int piece) {
  return row * attention_row_bytes(Depth) + piece * 16;
}

/// Copies the first `count` of four halves, and zeros for the rest.
OCTILE_DEVICE void start_partial_copy(std::byte* shared, const __half* global, int count) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(shared)), "l"(global), "r"(count * 2)
               : "memory");
#else
  for (int i = 0; i < 4; ++i) reinterpret_cast<__half*>(shared)[i] = i < count ? global[i] : __half();
#endif
}

/// Rows past `length` and columns past the depth become zeros.
template <int Depth>
OCTILE_DEVICE void load_rows(const Strided& from, int depth, const Position& head, int first, int rows, int length,
                             std::byte* shared) {
  constexpr int kPieces = Depth / 8;
  const int piece = static_cast<int>(threadIdx.x % kPieces);
  const int filled = piece * 8 < depth ? length - first : 0;
  const int step = static_cast<int>(blockDim.x / kPieces);
  int row = static_cast<int>(threadIdx.x / kPieces);
  const auto* source = reinterpret_cast<const __half*>(from.view.data) + offset_of(from, head, first + row) + piece * 8;
  std::byte* target = shared + place<Depth>(row, piece);
  if (depth % 8 != 0) {
#pragma unroll 1
    for (; row < rows; row += step, source += step * from.strides[2], target += step * attention_row_bytes(Depth)) {
      for (const int column : {0, 4}) {
        const int count = row < filled ? min(max(depth - piece * 8 - column, 0), 4) : 0;
        start_partial_copy(target + column * 2, count > 0 ? source + column : reinterpret_cast<__half*>(from.view.data),
                           count);
      }
    }
    return;
  }
#pragma unroll 1
  for (; row < rows; row += step, source += step * from.strides[2], target += step * attention_row_bytes(Depth)) {
    start_copy_or_zero(target, source, row < filled);
  }
}

/// One stage of the ring.
struct KeyTile {
  std::byte* keys;
  std::byte* values;
  float* mask;
};

template <int Depth>
OCTILE_DEVICE void load_tile(const AttentionArguments& a, const Position& head, int first_key, int end_key,
                             const KeyTile& tile) {
  if (first_key < end_key) {
    const Position shared{head.image, quotient(head.y, a.sharing_heads), 0};
    load_rows<Depth>(a.keys, a.depth, shared, first_key, kAttentionKeys, a.key_count, tile.keys);
    load_rows<Depth>(a.values, a.value_depth, shared, first_key, kAttentionKeys, a.key_count, tile.values);
    if (a.masks_keys && threadIdx.x < kAttentionKeys) {
      const int key = min(first_key + static_cast<int>(threadIdx.x), a.key_count - 1);
      start_copy<4>(tile.mask + threadIdx.x,
                    address_of(a.mask.view, mask_offset(a, head, 0) + key * a.mask.strides[3]));
    }
  }
  close_copy_group();
}

OCTILE_DEVICE void await_oldest_tile(int stages) {
  static_assert(kAttentionMaxStages == 4);
  if (stages == 4) return await_copy_groups<3>();
  if (stages == 3) return await_copy_groups<2>();
  if (stages == 2) return await_copy_groups<1>();
  await_copy_groups<0>();
}

template <typename Element>
OCTILE_DEVICE void add_mask(const AttentionArguments& a, const Position& head, int query, int first_key,
                            float (&scores)[kScores]) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const Element* mask = reinterpret_cast<const Element*>(a.mask.view.data) + mask_offset(a, head, query + row * 8);
#pragma unroll
    for (int i = 0; i < kScores / 2; ++i) {
      const int at = i / 2 * 4 + row * 2 + i % 2;
      const Element added = mask[min(first_key + key_of(at), a.key_count - 1) * a.mask.strides[3]];
      scores[at] = fmaf(scores[at], a.scale, static_cast<float>(added));
    }
  }
}

/// Returns the factor that turns the scores into powers of two. Without a mask, the scale can wait for that.
OCTILE_DEVICE float scale_and_mask(const AttentionArguments& a, const Position& head, int query, int first_key,
                                   const KeyTile& tile, float (&scores)[kScores]) {
  if (a.mask.view.data == nullptr) return a.scale * kLog2E;
  if (a.masks_keys) {
#pragma unroll
    for (int first = 0; first < kScores; first += 4) {
      const Words<2> pair = words_at<2>(tile.mask + key_of(first));
#pragma unroll
      for (int i = first; i < first + 4; ++i) scores[i] = fmaf(scores[i], a.scale, __uint_as_float(pair.at[i % 2]));
    }
  } else if (a.mask.view.storage == Storage::Float) {
    add_mask<float>(a, head, query, first_key, scores);
  } else {
    add_mask<__half>(a, head, query, first_key, scores);
  }
  return kLog2E;
}

template <int Depth>
OCTILE_DEVICE void score(const std::byte* queries, const std::byte* keys, float (&scores)[kScores]) {
  uint32_t sums[kScores] = {};
#pragma unroll
  for (int step = 0; step < Depth / 16; ++step) {
    const Words<4> left = load_matrices(queries + place<Depth>(lane() % 16, step * 2 + lane() / 16));
#pragma unroll
    for (int sixteen = 0; sixteen < kKeySteps; ++sixteen) {
      const Words<4> right =
          load_matrices(keys + place<Depth>(sixteen * 16 + lane() % 8 + lane() / 16 * 8, step * 2 + lane() / 8 % 2));
      Cores::multiply(&sums[sixteen * 8], left, &right.at[0]);
      Cores::multiply(&sums[sixteen * 8 + 4], left, &right.at[2]);
    }
  }
#pragma unroll
  for (int i = 0; i < kScores; ++i) scores[i] = __uint_as_float(sums[i]);
}

template <int Depth>
OCTILE_DEVICE void gather(Words<4> (&weights)[kKeySteps], const std::byte* values, uint32_t* sums) {
#pragma unroll
  for (int step = 0; step < kKeySteps; ++step) {
#pragma unroll
    for (int sixteen = 0; sixteen < Depth / 16; ++sixteen) {
      const Words<4> right =
          load_transposed_matrices(values + place<Depth>(step * 16 + lane() % 16, sixteen * 2 + lane() / 16));
      Cores::multiply(&sums[sixteen * 8], weights[step], &right.at[0]);
      Cores::multiply(&sums[sixteen * 8 + 4], weights[step], &right.at[2]);
    }
  }
}

/// Shared memory holds the block's queries, then the keys and values of each stage, then the stages' masks.
template <int Depth>
__global__ void __launch_bounds__(kAttentionMaxWarps * 32, Depth > 64 ? 1 : 2)
    warp_attention(const __grid_constant__ AttentionArguments a) {
  constexpr int kRowBytes = attention_row_bytes(Depth);
  constexpr int kTileBytes = kAttentionKeys * kRowBytes;
  extern __shared__ __align__(128) std::byte memory[];
  let_next_kernel_start();
  // From the end, because later queries see more keys, and long blocks should not start last.
  const Position head = locate(static_cast<int>(gridDim.x - 1 - blockIdx.x), a.blocks);
  const int block_rows = static_cast<int>(blockDim.x) / 2;
  const int warp_row = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / 32 * 16, 0);
  const int first_query = head.x * block_rows + warp_row;
  const int end_key = min(a.key_count, (head.x + 1) * block_rows + a.diagonal);
  std::byte* const ring = memory + block_rows * kRowBytes;
  const auto tile_at = [&](int stage) {
    std::byte* keys = ring + stage * 2 * kTileBytes;
    return KeyTile{keys, keys + kTileBytes,
                   reinterpret_cast<float*>(ring + a.stages * 2 * kTileBytes) + stage * kAttentionKeys};
  };

  await_previous_kernel();
  load_rows<Depth>(a.queries, a.depth, head, head.x * block_rows, block_rows, a.query_count, memory);
#pragma unroll 1
  for (int stage = 0; stage < a.stages; ++stage)
    load_tile<Depth>(a, head, stage * kAttentionKeys, end_key, tile_at(stage));
  RunningSoftmax running[2];
  uint32_t results[Depth / 2] = {};
#pragma unroll 1
  for (int first_key = 0, stage = 0; first_key < end_key; first_key += kAttentionKeys) {
    const KeyTile tile = tile_at(stage);
    await_oldest_tile(a.stages);
    __syncthreads();
    if (first_query < a.query_count && first_key < first_query + 16 + a.diagonal) {
      float scores[kScores];
      score<Depth>(memory + warp_row * kRowBytes, tile.keys, scores);
      const float factor = scale_and_mask(a, head, first_query + lane() / 4, first_key, tile, scores);
      Words<4> weights[kKeySteps];
      weigh_tile<kAttentionKeys, true>(a, first_query, first_key, scores, factor, running, results, weights);
      gather<Depth>(weights, tile.values, results);
    }
    const int next_key = first_key + a.stages * kAttentionKeys;
    if (next_key < end_key) __syncthreads();
    load_tile<Depth>(a, head, next_key, end_key, tile);
    stage = stage + 1 == a.stages ? 0 : stage + 1;
  }
  if (first_query < a.query_count) store_results(a, head, first_query, running, results);
}

}  // namespace

const void* warp_attention_kernel(int depth) {
  return reinterpret_cast<const void*>(depth == 32    ? warp_attention<32>
                                       : depth == 64  ? warp_attention<64>
                                       : depth == 128 ? warp_attention<128>
                                                      : warp_attention<256>);
}

}  // namespace octile::cuda
