// Attention over a cache, and the writes to it.
//
// Block     One head of one token, or of a few. Its threads form teams that each take every so-many-th key, with eight
//           channels to a thread and a running Softmax of their own. The teams' results are merged at the end.
// One token The team that will read the new key writes it first, so that no barrier is needed. Heads that share it all
//           write the same bytes.

#include "engine/cuda/kernels/activation.cuh"
#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/runs.cuh"

namespace octile::cuda {
namespace {

constexpr float kNoScore = -1e30F;

OCTILE_DEVICE int offset_in(const Strided& of, const Position& at) {
  return at.image * of.strides[0] + at.y * of.strides[1] + at.x * of.strides[2];
}

OCTILE_DEVICE std::int32_t& position_in(const Strided& of, const Position& at) {
  return reinterpret_cast<std::int32_t*>(of.view.data)[at.image * of.strides[0] + at.x * of.strides[1]];
}

template <int Bits>
struct Team {
  using Run = Words<Bits / 4>;

  const CacheArguments& a;
  int channel = static_cast<int>(threadIdx.x & ((1 << a.lane_bits) - 1)) * kRun;

  template <typename Fold>
  OCTILE_DEVICE float fold(float x, const Fold& of_two) const {
#pragma unroll
    for (int bit = 0; bit < 5; ++bit) {
      if (bit < a.lane_bits) x = of_two(x, __shfl_xor_sync(kAllLanes, x, 1 << bit));
    }
    return x;
  }

  OCTILE_DEVICE int position_of(const Position& at) const {
    return min(max(position_in(a.positions, at), 0), a.last_position);
  }

  OCTILE_DEVICE std::byte* head(int sequence, int cached_head) const {
    return a.cache + static_cast<std::int64_t>(sequence * a.cached_heads + cached_head) * a.capacity * a.entry_bytes;
  }

  OCTILE_DEVICE void load_rotated(const Strided& of, const Position& at, int position, float (&x)[kRun]) const {
    const int start = offset_in(of, at);
    load_run(of.view, start + channel, 1, a.depth - channel, x);
    if (channel >= 2 * a.angles) return;
    const float* const cosines = a.rotation + 2 * a.angles * position;
    if (!a.interleaved && a.angles % kRun == 0) {
      const bool is_first = channel < a.angles;
      const int angle = is_first ? channel : channel - a.angles;
      const Words<kRun> cosine = words_at<kRun>(cosines + angle);
      const Words<kRun> sine = words_at<kRun>(cosines + a.angles + angle);
      float partners[kRun];
      load_run(of.view, start + (is_first ? angle + a.angles : angle), 1, kRun, partners);
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        x[i] = fmaf(is_first ? -partners[i] : partners[i], __uint_as_float(sine.at[i]),
                    x[i] * __uint_as_float(cosine.at[i]));
      return;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int own = channel + i;
      if (own >= 2 * a.angles) break;
      const bool is_first = a.interleaved ? own % 2 == 0 : own < a.angles;
      const int angle = a.interleaved ? own / 2 : is_first ? own : own - a.angles;
      const float partner = load_one(of.view, start + (a.interleaved ? own ^ 1 : is_first ? own + a.angles : angle));
      x[i] = fmaf(is_first ? -partner : partner, cosines[a.angles + angle], x[i] * cosines[angle]);
    }
  }

  /// Returns the scale. Levels are stored unsigned.
  OCTILE_DEVICE float store(const float (&x)[kRun], std::byte* row) const {
    Run run{};
    float scale = 1;
    if constexpr (Bits == 32) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) run.at[i] = __float_as_uint(x[i]);
    } else {
      constexpr int kMiddle = 1 << (Bits - 1);
      float largest = 0;
      for (const float value : x) largest = fmaxf(largest, fabsf(value));
      scale = fold(largest, [](float p, float q) { return fmaxf(p, q); }) / (kMiddle - 1);
      const float gain = scale > 1e-34F ? 1 / scale : 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        run.at[i * Bits / 32] |= static_cast<uint32_t>(__float2int_rn(x[i] * gain) + kMiddle) << (i * Bits % 32);
    }
    if (channel < a.depth) words_at<Bits / 4>(row + channel * Bits / 8) = run;
    return scale;
  }

  OCTILE_DEVICE Run load(const std::byte* row) const {
    return words_at<Bits / 4>(row + (channel < a.depth ? channel : 0) * Bits / 8);
  }

  /// A level becomes the mantissa of 2^23, which is quicker than a conversion.
  static OCTILE_DEVICE float element(const Run& run, int i) {
    if constexpr (Bits == 32) return __uint_as_float(run.at[i]);
    if constexpr (Bits == 8) return unpack_level(run.at[i / 4], i % 4, 128);
    return __uint_as_float(__byte_perm(run.at[i * Bits / 32], 0x4B000000, i % 2 == 0 ? 0x7610 : 0x7632)) -
           (0x1p23F + 0x1p15F);
  }

  /// `at` names a head of the cache. Whole warps must call it.
  OCTILE_DEVICE void write(const Position& at, int position) const {
    std::byte* const entry = head(at.image, at.y) + static_cast<std::int64_t>(position) * a.entry_bytes;
    float key[kRun];
    float value[kRun];
    load_run(a.values.view, offset_in(a.values, at) + channel, 1, a.depth - channel, value);
    load_rotated(a.keys, at, position, key);
    const float key_scale = store(key, entry);
    *reinterpret_cast<float2*>(entry + 2 * a.row_bytes) = {key_scale, store(value, entry + a.row_bytes)};
  }
};

template <int Bits>
__global__ void __launch_bounds__(kBlockThreads) write_cache(const __grid_constant__ CacheArguments a) {
  let_next_kernel_start();
  const Team<Bits> team{a};
  const Position at = locate(min(thread_number() >> a.lane_bits, a.places.count - 1), a.places);
  await_previous_kernel();
  team.write(at, team.position_of(at));
  if (at.y == 0) position_in(a.receipts, at) = position_in(a.positions, at);
}

/// A thread's channels of a Softmax-weighted sum over some of the keys.
struct Partial {
  float largest = kNoScore;
  float total = 0;
  float sums[kRun] = {};

  OCTILE_DEVICE void rebase(float score) {
    const float factor = quick_exp(largest - score);
    largest = score;
    total *= factor;
    transform<kRun>(sums, [=](float sum) { return sum * factor; });
  }

  /// With those of the warp's other teams.
  OCTILE_DEVICE void merge(int lane_bits) {
    float top = largest;
    for (int distance = 1 << lane_bits; distance < 32; distance *= 2)
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, distance));
    rebase(top);
    for (int distance = 1 << lane_bits; distance < 32; distance *= 2) {
      total += __shfl_xor_sync(kAllLanes, total, distance);
      transform<kRun>(sums, [=](float sum) { return sum + __shfl_xor_sync(kAllLanes, sum, distance); });
    }
  }
};

/// Merges the warps' results, with a thread for each channel.
OCTILE_DEVICE void store_attended(const CacheArguments& a, const Position& at, Partial partial, int channel) {
  __shared__ float sums[kCacheMaxWarps][kDeepestHead];
  __shared__ float2 weights[kCacheMaxWarps];
  partial.merge(a.lane_bits);
  const int warp = static_cast<int>(threadIdx.x / 32);
  if (threadIdx.x % 32 >> a.lane_bits == 0) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums[warp][channel + i] = partial.sums[i];
    if (channel == 0) weights[warp] = {partial.largest, partial.total};
  }
  __syncthreads();
  const int warps = static_cast<int>(blockDim.x / 32);
  for (int own = static_cast<int>(threadIdx.x); own < a.depth; own += static_cast<int>(blockDim.x)) {
    float top = kNoScore;
#pragma unroll 4
    for (int other = 0; other < warps; ++other) top = fmaxf(top, weights[other].x);
    float sum = 0;
    float total = 0;
#pragma unroll 4
    for (int other = 0; other < warps; ++other) {
      const float factor = quick_exp(weights[other].x - top);
      sum = fmaf(sums[other][own], factor, sum);
      total = fmaf(weights[other].y, factor, total);
    }
    store_one(a.output.view, offset_in(a.output, at) + own, sum / total);
  }
}

/// The weights have pushed the cache out of L2 since the last token. Earlier kernels may still change the position, so
/// it is only a guess.
OCTILE_DEVICE void fetch_latest(const CacheArguments& a, const Position& at, const std::byte* entries) {
  constexpr int kMostKeys = 512;
  constexpr int kLine = 64;
  const int position = min(max(__ldcv(&position_in(a.positions, at)), 0), a.last_position);
  const int own = static_cast<int>(threadIdx.x) * kLine;
  if (own < 8 * a.angles) fetch_to_l2(a.rotation + 2 * a.angles * position + own / 4);
  const int keys = min(min(position + 1, a.window), kMostKeys);
  const std::byte* const first = entries + static_cast<std::int64_t>(position + 1 - keys) * a.entry_bytes;
  for (int byte = own; byte < keys * a.entry_bytes; byte += static_cast<int>(blockDim.x) * kLine)
    fetch_to_l2(first + byte);
}

template <int Bits, int Queries>
__global__ void __launch_bounds__(Queries == 1 ? 32 * kCacheMaxWarps : kBlockThreads)
    attend_to_cache(const __grid_constant__ CacheArguments a) {
  constexpr int kKeys = Queries == 1 ? 4 : 2;  // That a team has under way.
  let_next_kernel_start();
  const Team<Bits> team{a};
  const Position tile = locate(static_cast<int>(blockIdx.x), a.places);
  const int cached_head = quotient(tile.y, a.sharing_heads);
  const std::byte* const entries = team.head(tile.image, cached_head);
  const int teams = static_cast<int>(blockDim.x) >> a.lane_bits;
  const int own_team = static_cast<int>(threadIdx.x) >> a.lane_bits;
  const auto place = [&](int query) {
    return Position{tile.image, tile.y, min(tile.x * Queries + query, a.tokens - 1)};
  };
  if (Queries == 1) fetch_latest(a, tile, entries);
  await_previous_kernel();

  int positions[Queries];
  float queries[Queries][kRun];
  int first = a.last_position;
  int last = 0;
#pragma unroll
  for (int q = 0; q < Queries; ++q) {
    positions[q] = team.position_of(place(q));
    first = min(first, max(positions[q] + 1 - a.window, 0));
    last = max(last, positions[q]);
  }
#pragma unroll
  for (int q = 0; q < Queries; ++q) team.load_rotated(a.queries, place(q), positions[q], queries[q]);
  // The first warp takes the latest keys.
  if (Queries == 1 && a.keys.view.data != nullptr && threadIdx.x < 32) team.write({tile.image, cached_head, 0}, last);

  Partial partials[Queries];
  for (int back = 0; last - back >= first; back += kKeys * teams) {
    typename Team<Bits>::Run keys[kKeys] = {};
    typename Team<Bits>::Run values[kKeys] = {};
    float2 scales[kKeys] = {};
#pragma unroll
    for (int k = 0; k < kKeys; ++k) {
      const int key = last - back - k * teams - own_team;
      if (key < first) continue;
      const std::byte* const entry = entries + static_cast<std::int64_t>(key) * a.entry_bytes;
      keys[k] = team.load(entry);
      values[k] = team.load(entry + a.row_bytes);
      scales[k] = *reinterpret_cast<const float2*>(entry + 2 * a.row_bytes);
    }
#pragma unroll
    for (int q = 0; q < Queries; ++q) {
      float scores[kKeys];
      float top = partials[q].largest;
#pragma unroll
      for (int k = 0; k < kKeys; ++k) {
        float dot = 0;
#pragma unroll
        for (int i = 0; i < kRun; ++i) dot = fmaf(queries[q][i], team.element(keys[k], i), dot);
        float score = team.fold(dot, [](float p, float r) { return p + r; }) * scales[k].x * a.scale;
        if (a.cap != 0) score = a.cap * tanhf(score / a.cap);
        const int key = last - back - k * teams - own_team;
        const bool is_seen = key >= first && is_inside(positions[q] - key, a.window);
        if (a.biases != nullptr && is_seen) score += a.biases[tile.y * a.distances + positions[q] - key];
        scores[k] = is_seen ? score : -INFINITY;
        top = fmaxf(top, scores[k]);
      }
      partials[q].rebase(top);
#pragma unroll
      for (int k = 0; k < kKeys; ++k) {
        const float weight = quick_exp(scores[k] - top);
        partials[q].total += weight;
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          partials[q].sums[i] = fmaf(weight * scales[k].y, team.element(values[k], i), partials[q].sums[i]);
      }
    }
  }
#pragma unroll
  for (int q = 0; q < Queries; ++q) {
    if (q > 0) __syncthreads();
    store_attended(a, place(q), partials[q], team.channel);
  }
}

template <int Bits>
const void* cache_kernel_of(CacheArguments::Work work) {
  if (work == CacheArguments::Work::Write) return reinterpret_cast<const void*>(write_cache<Bits>);
  return reinterpret_cast<const void*>(work == CacheArguments::Work::Attend ? attend_to_cache<Bits, 1>
                                                                            : attend_to_cache<Bits, kCacheQueries>);
}

}  // namespace

const void* cache_kernel(int bits, int work) {
  return (bits == 32   ? cache_kernel_of<32>
          : bits == 16 ? cache_kernel_of<16>
                       : cache_kernel_of<8>)(static_cast<CacheArguments::Work>(work));
}

}  // namespace octile::cuda
