// softmax(scale * Q K^T + mask) V in one pass over the keys, with a running maximum and sum. Scores never leave the
// registers. FP16 products by mma.sync, FP32 sums and softmax.
//
// A warp owns 16 queries, and the block shares tiles of 64 keys. V arrives while the scores are computed, and the next
// K while they are applied. Rows in shared memory are padded by 16 bytes, so ldmatrix meets no bank conflict.

#include "engine/cuda/kernels/activation.cuh"
#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/runs.cuh"
#include "engine/cuda/kernels/warp_multiply.cuh"

namespace octile::cuda {
namespace {

using Arguments = AttentionArguments;
using Cores = TensorCores<Multiplier::Half, kCompilingForTuring>;

constexpr int kScores = kAttentionKeys / 2;  // Of one thread: [eight keys][row][key].

OCTILE_DEVICE int lane() { return static_cast<int>(threadIdx.x) % 32; }

/// `head` is the batch and head, as `image` and `y`.
OCTILE_DEVICE int offset_of(const Strided& heads, const Position& head, int row) {
  return head.image * heads.strides[0] + head.y * heads.strides[1] + row * heads.strides[2];
}

/// Rows past `length` and columns past the depth become zeros.
template <int Depth>
OCTILE_DEVICE void load_rows(const Arguments& a, const Strided& from, const Position& head, int first, int rows,
                             int length, std::byte* shared) {
  for (int i = threadIdx.x; i < rows * (Depth / 8); i += blockDim.x) {
    const int row = i / (Depth / 8);
    const int column = i % (Depth / 8) * 8;
    std::byte* target = shared + row * attention_pitch(Depth) + column * 2;
    if (first + row < length && column < a.depth) {
      start_copy<16>(target, from.view.data + std::int64_t{2} * (offset_of(from, head, first + row) + column));
    } else {
      words_at<4>(target) = {};
    }
  }
  close_copy_group();
}

template <int Depth>
OCTILE_DEVICE void score(const std::byte* queries, const std::byte* keys, float (&scores)[kScores]) {
  constexpr int kPitch = attention_pitch(Depth);
  uint32_t sums[kScores] = {};
#pragma unroll
  for (int step = 0; step < Depth / 16; ++step) {
    const Words<4> left = load_matrices(queries + lane() % 16 * kPitch + step * 32 + lane() / 16 * 16);
#pragma unroll
    for (int sixteen = 0; sixteen < kAttentionKeys / 16; ++sixteen) {
      const Words<4> right = load_matrices(keys + (sixteen * 16 + lane() % 8 + lane() / 16 * 8) * kPitch + step * 32 +
                                           lane() / 8 % 2 * 16);
      Cores::multiply(&sums[sixteen * 8], left, &right.at[0]);
      Cores::multiply(&sums[sixteen * 8 + 4], left, &right.at[2]);
    }
  }
#pragma unroll
  for (int i = 0; i < kScores; ++i) scores[i] = __uint_as_float(sums[i]);
}

OCTILE_DEVICE int key_of(int first_key, int score) { return first_key + score / 4 * 8 + lane() % 4 * 2 + score % 2; }

template <typename Element>
OCTILE_DEVICE void add_mask(const Arguments& a, const Position& head, int query, int first_key,
                            float (&scores)[kScores]) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const Element* mask = reinterpret_cast<const Element*>(a.mask.view.data) +
                          offset_of(a.mask, head, min(query + row * 8, a.query_count - 1));
#pragma unroll
    for (int i = 0; i < kScores / 2; ++i) {
      const int at = i / 2 * 4 + row * 2 + i % 2;
      scores[at] += static_cast<float>(mask[min(key_of(first_key, at), a.key_count - 1) * a.mask.strides[3]]);
    }
  }
}

/// One of a thread's two rows.
struct RunningSoftmax {
  float largest = -INFINITY;
  float sum = 0;  ///< Of this thread's keys.
};

/// Turns a row's scores into weights, and rescales what has been gathered to the new maximum.
template <int Depth>
OCTILE_DEVICE void weigh(int row, float (&scores)[kScores], RunningSoftmax& running, uint32_t (&results)[Depth / 2]) {
  float largest = running.largest;
#pragma unroll
  for (int i = row * 2; i < kScores; i += 4) largest = fmaxf(largest, fmaxf(scores[i], scores[i + 1]));
  for (const int distance : {1, 2}) largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  const float reference = largest == -INFINITY ? 0 : largest;
  const float shrink = quick_exp(running.largest - reference);
  running = {largest, running.sum * shrink};
#pragma unroll
  for (int i = 0; i < kScores / 2; ++i) {
    float& value = scores[i / 2 * 4 + row * 2 + i % 2];
    value = quick_exp(value - reference);
    running.sum += value;
  }
#pragma unroll
  for (int i = 0; i < Depth / 4; ++i) {
    uint32_t& result = results[i / 2 * 4 + row * 2 + i % 2];
    result = __float_as_uint(__uint_as_float(result) * shrink);
  }
}

template <int Depth>
OCTILE_DEVICE void gather_values(const float (&weights)[kScores], const std::byte* values,
                                 uint32_t (&results)[Depth / 2]) {
#pragma unroll
  for (int step = 0; step < kAttentionKeys / 16; ++step) {
    Words<4> left;
#pragma unroll
    for (int i = 0; i < 4; ++i) left.at[i] = pack_halves(&weights[step * 8 + i * 2]);
#pragma unroll
    for (int sixteen = 0; sixteen < Depth / 16; ++sixteen) {
      const Words<4> right = load_transposed_matrices(values + (step * 16 + lane() % 16) * attention_pitch(Depth) +
                                                      sixteen * 32 + lane() / 16 * 16);
      Cores::multiply(&results[sixteen * 8], left, &right.at[0]);
      Cores::multiply(&results[sixteen * 8 + 4], left, &right.at[2]);
    }
  }
}

/// Passes the warp's results through its own rows of `queries`, so that threads store whole runs.
template <int Depth>
OCTILE_DEVICE void store_results(const Arguments& a, const Position& head, int first_query, std::byte* queries,
                                 const RunningSoftmax (&running)[2], const uint32_t (&results)[Depth / 2]) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float sum = running[row].sum;
    for (const int distance : {1, 2}) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    const float share = sum == 0 ? 0 : approximate_reciprocal(sum);
#pragma unroll
    for (int eight = 0; eight < Depth / 8; ++eight) {
      const uint32_t* pair = &results[eight * 4 + row * 2];
      const float values[2] = {__uint_as_float(pair[0]) * share, __uint_as_float(pair[1]) * share};
      words_at<1>(queries + (lane() / 4 + row * 8) * attention_pitch(Depth) + eight * 16 +
                  lane() % 4 * 4) = {pack_halves(values)};
    }
  }
  __syncwarp();
#pragma unroll 2
  for (int i = lane(); i < 16 * Depth / kRun; i += 32) {
    const int row = i / (Depth / kRun);
    const int column = i % (Depth / kRun) * kRun;
    if (first_query + row >= a.query_count || column >= a.depth) continue;
    float values[kRun];
    load_whole_run({.storage = Storage::Half}, queries + row * attention_pitch(Depth) + column * 2, values);
    store_run<Rounding::Quick>(a.output.view, offset_of(a.output, head, first_query + row) + column, 1, kRun, values);
  }
}

template <int Depth>
__global__ void __launch_bounds__(kAttentionMaxWarps * 32, Depth > 64 ? 1 : 2)
    attention(const __grid_constant__ Arguments a) {
  constexpr int kPitch = attention_pitch(Depth);
  extern __shared__ __align__(128) std::byte memory[];
  let_next_kernel_start();
  std::byte* keys = memory;
  std::byte* values = keys + kAttentionKeys * kPitch;
  std::byte* block_queries = values + kAttentionKeys * kPitch;
  const Position head = locate(static_cast<int>(blockIdx.x), a.blocks);
  const int block_rows = static_cast<int>(blockDim.x) / 2;
  const int warp_row = static_cast<int>(threadIdx.x) / 32 * 16;
  const int first_query = head.x * block_rows + warp_row;
  std::byte* queries = block_queries + warp_row * kPitch;
  const bool busy = first_query < a.query_count;

  await_previous_kernel();
  load_rows<Depth>(a, a.queries, head, head.x * block_rows, block_rows, a.query_count, block_queries);
  load_rows<Depth>(a, a.keys, head, 0, kAttentionKeys, a.key_count, keys);
  RunningSoftmax running[2];
  uint32_t results[Depth / 2] = {};
  for (int first_key = 0; first_key < a.key_count; first_key += kAttentionKeys) {
    await_copy_groups<0>();
    __syncthreads();
    load_rows<Depth>(a, a.values, head, first_key, kAttentionKeys, a.key_count, values);
    float scores[kScores];
    if (busy) {
      score<Depth>(queries, keys, scores);
      transform<kScores>(scores, [&](float x) { return x * a.scale; });
      if (a.mask.view.data != nullptr && a.mask.view.storage == Storage::Float) {
        add_mask<float>(a, head, first_query + lane() / 4, first_key, scores);
      } else if (a.mask.view.data != nullptr) {
        add_mask<__half>(a, head, first_query + lane() / 4, first_key, scores);
      }
      if (first_key + kAttentionKeys > a.key_count) {
#pragma unroll
        for (int i = 0; i < kScores; ++i) scores[i] = key_of(first_key, i) < a.key_count ? scores[i] : -INFINITY;
      }
      weigh<Depth>(0, scores, running[0], results);
      weigh<Depth>(1, scores, running[1], results);
    }
    await_copy_groups<0>();
    __syncthreads();
    if (first_key + kAttentionKeys < a.key_count) {
      load_rows<Depth>(a, a.keys, head, first_key + kAttentionKeys, kAttentionKeys, a.key_count, keys);
    }
    if (busy) gather_values<Depth>(scores, values, results);
  }
  if (busy) store_results<Depth>(a, head, first_query, queries, running, results);
}

}  // namespace

const void* attention_kernel(int depth) {
  return reinterpret_cast<const void*>(depth == 32 ? attention<32> : depth == 64 ? attention<64> : attention<128>);
}

}  // namespace octile::cuda
