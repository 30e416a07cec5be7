#pragma once

// What the kernels for softmax(scale * Q K^T + mask) V share. They make one pass over the keys, in tiles, with a
// running reference and sum. A warp owns 16 queries, whose scores never leave its registers: a thread has them as
// [eight keys][row][key]. Products are FP16; sums and the softmax are FP32. Tiles beyond a causal diagonal are neither
// loaded nor multiplied.

#include "engine/cuda/kernels/activation.cuh"
#include "engine/cuda/kernels/runs.cuh"

namespace octile::cuda {

OCTILE_DEVICE int lane() { return static_cast<int>(threadIdx.x) % 32; }

/// `head` is the batch and head, as `image` and `y`.
OCTILE_DEVICE int offset_of(const Strided& heads, const Position& head, int row) {
  return head.image * heads.strides[0] + head.y * heads.strides[1] + row * heads.strides[2];
}

/// Of a query's row of the mask.
OCTILE_DEVICE int mask_offset(const AttentionArguments& a, Position head, int query) {
  int sample = head.image;
  head.image = split_off(sample, a.masks);
  return offset_of(a.mask, head, min(query, a.query_count - 1));
}

OCTILE_DEVICE int key_of(int score) { return score / 4 * 8 + lane() % 4 * 2 + score % 2; }

/// Hides the keys that a tile has past the last, or past the diagonal of a warp's queries.
template <int Count>
OCTILE_DEVICE void hide_later_keys(const AttentionArguments& a, int first_query, int first_key, float* scores) {
  if (min(first_query + a.diagonal, a.key_count - 1) >= first_key + 2 * Count - 1) return;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int last = min(first_query + lane() / 4 + row * 8 + a.diagonal, a.key_count - 1) - first_key - key_of(0);
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      float& score = scores[i / 2 * 4 + row * 2 + i % 2];
      score = i / 2 * 8 + i % 2 <= last ? score : -INFINITY;
    }
  }
}

/// One of a thread's two rows.
struct RunningSoftmax {
  float reference = -INFINITY;  ///< A score that has the weight 1.
  float sum = 0;                ///< Of this thread's keys.
};

/// A reference stays until a score has 2 to this power times its weight. After the first tile few do.
constexpr float kMostWeightBits = 6;

/// Turns the first `Count` scores, times `factor`, into weights, and rescales what has been gathered if a reference
/// moves. A mask can make scores so large that only their exact differences will do.
template <int Count, bool Masked, int Results>
OCTILE_DEVICE void weigh(float* scores, float factor, RunningSoftmax (&running)[2], uint32_t (&results)[Results],
                         Words<4>* weights) {
  float largest[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float pair[2] = {scores[row * 2], scores[row * 2 + 1]};
#pragma unroll
    for (int i = 2; i < Count / 2; ++i) pair[i % 2] = fmaxf(pair[i % 2], scores[i / 2 * 4 + row * 2 + i % 2]);
    largest[row] = fmaxf(pair[0], pair[1]) * (Masked ? 1 : factor);
  }
  const float unit = Masked ? factor : 1;  // Of the references.
  const auto finite = [](float reference) { return reference == -INFINITY ? 0 : reference; };
  const auto outgrows = [&](int row) { return (largest[row] - running[row].reference) * unit > kMostWeightBits; };
  if (__any_sync(kAllLanes, outgrows(0) || outgrows(1))) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float reference = fmaxf(largest[row], running[row].reference);
      for (const int distance : {1, 2}) reference = fmaxf(reference, __shfl_xor_sync(kAllLanes, reference, distance));
      const float shrink = power_of_two((running[row].reference - finite(reference)) * unit);
      running[row] = {reference, running[row].sum * shrink};
#pragma unroll
      for (int i = 0; i < Results / 2; ++i) {
        uint32_t& result = results[i / 2 * 4 + row * 2 + i % 2];
        result = __float_as_uint(__uint_as_float(result) * shrink);
      }
    }
  }
  const float references[2] = {finite(running[0].reference), finite(running[1].reference)};
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    const float reference = references[i / 2 % 2];
    float pair[2] = {scores[i], scores[i + 1]};
    transform<2>(
        pair, [&](float x) { return power_of_two(Masked ? (x - reference) * factor : fmaf(x, factor, -reference)); });
    running[i / 2 % 2].sum += pair[0] + pair[1];
    weights[i / 8].at[i / 2 % 4] = pack_halves(pair);
  }
}

/// For a tile of `Keys`. A class token leaves a vision transformer a last one with a few.
template <int Keys, bool Masked, int Results>
OCTILE_DEVICE void weigh_tile(const AttentionArguments& a, int first_query, int first_key, float (&scores)[Keys / 2],
                              float factor, RunningSoftmax (&running)[2], uint32_t (&results)[Results],
                              Words<4> (&weights)[Keys / 16]) {
  if (a.key_count - first_key > 16) {
    hide_later_keys<Keys / 2>(a, first_query, first_key, scores);
    return weigh<Keys / 2, Masked>(scores, factor, running, results, weights);
  }
  hide_later_keys<8>(a, first_query, first_key, scores);
  weigh<8, Masked>(scores, factor, running, results, weights);
#pragma unroll
  for (int step = 1; step < Keys / 16; ++step) weights[step] = {};
}

/// Lane t of each four ends up with their words t.
OCTILE_DEVICE void transpose_in_quads(Words<4>& words) {
#pragma unroll
  for (int distance = 1; distance <= 2; ++distance) {
    const bool upper = (lane() & distance) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i & distance) != 0) continue;
      uint32_t& low = words.at[i];
      uint32_t& high = words.at[i | distance];
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
      low = upper ? received : low;
      high = upper ? high : received;
    }
  }
}

template <int Results>
OCTILE_DEVICE void store_results(const AttentionArguments& a, const Position& head, int first_query,
                                 const RunningSoftmax (&running)[2], const uint32_t (&results)[Results]) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float sum = running[row].sum;
    for (const int distance : {1, 2}) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    const float share = sum == 0 ? 0 : approximate_reciprocal(sum);
    const int query = first_query + lane() / 4 + row * 8;
#pragma unroll
    for (int first = 0; first < Results; first += 16) {
      if (first * 2 >= a.value_depth) break;
      Words<4> halves;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t* pair = &results[first + i * 4 + row * 2];
        const float values[2] = {__uint_as_float(pair[0]) * share, __uint_as_float(pair[1]) * share};
        halves.at[i] = pack_halves(values);
      }
      transpose_in_quads(halves);
      float values[kRun];
      unpack_halves(halves, values);
      const int column = first * 2 + lane() % 4 * kRun;
      if (query < a.query_count && column < a.value_depth)
        store_run<Rounding::Quick>(a.output.view, offset_of(a.output, head, query) + column, 1, a.value_depth - column,
                                   values);
    }
  }
}

}  // namespace octile::cuda
