// The choice of a sequence's next token, by one block. Nothing is sorted: the edges of top-k and top-p are found in
// histograms of the distance from the best logit, first coarse and then fine. Their sums are integers, so that the same
// logits always give the same token.

#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/runs.cuh"

namespace octile::cuda {
namespace {

using Count = unsigned long long;

constexpr int kBinBits = 11;
constexpr int kBins = 1 << kBinBits;
constexpr int kFarthest = kBins * kBins - 1;

template <typename T>
OCTILE_DEVICE T* row_of(const Strided& operand) {
  return reinterpret_cast<T*>(operand.view.data) + static_cast<std::int64_t>(blockIdx.x) * operand.strides[0];
}

/// Calls `visit(token, logit)` for this thread's share of those that are allowed, in rising order.
template <typename Visit>
OCTILE_DEVICE void for_each_allowed(const SamplingArguments& a, const Visit& visit) {
  constexpr int kAtOnce = 4;
  const float* const logits = row_of<float>(a.logits);
  const bool is_aligned =
      reinterpret_cast<std::uintptr_t>(logits) % 16 == 0 && reinterpret_cast<std::uintptr_t>(a.suppressed) % 4 == 0;
  const int fours = is_aligned ? a.tokens / 4 : 0;
  const auto offer = [&](int token, float logit, uint32_t suppressed) {
    if (suppressed == 0 && logit > -INFINITY) visit(token, logit);
  };
  for (int first = static_cast<int>(threadIdx.x); first < fours; first += kAtOnce * kSamplingThreads) {
    Words<4> values[kAtOnce];
    uint32_t suppressed[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int four = first + i * kSamplingThreads;
      values[i] = words_at<4>(logits + 4 * min(four, fours - 1));
      suppressed[i] = four < fours ? words_at<1>(a.suppressed + 4 * four).at[0] : ~0U;
    }
#pragma unroll
    for (int i = 0; i < 4 * kAtOnce; ++i)
      offer(4 * (first + i / 4 * kSamplingThreads) + i % 4, __uint_as_float(values[i / 4].at[i % 4]),
            suppressed[i / 4] & 0xFFU << (i % 4 * 8));
  }
#pragma unroll 8
  for (int token = 4 * fours + static_cast<int>(threadIdx.x); token < a.tokens; token += kSamplingThreads)
    offer(token, logits[token], a.suppressed[token]);
}

struct Best {
  float score = -INFINITY;
  int token = -1;
};

template <typename Score>
OCTILE_DEVICE Best find_best(const SamplingArguments& a, const Score& score_of) {
  __shared__ float scores[32];
  __shared__ int tokens[32];
  Best best;
  for_each_allowed(a, [&](int token, float logit) {
    if (const float score = score_of(token, logit); score > best.score) best = {score, token};
  });
  const auto share_in_warp = [&] {
    for (int distance = 1; distance < 32; distance *= 2) {
      const Best other{__shfl_xor_sync(kAllLanes, best.score, distance),
                       __shfl_xor_sync(kAllLanes, best.token, distance)};
      if (other.score > best.score || (other.score == best.score && other.token < best.token)) best = other;
    }
  };
  share_in_warp();
  __syncthreads();
  if (threadIdx.x % 32 == 0) scores[threadIdx.x / 32] = best.score, tokens[threadIdx.x / 32] = best.token;
  __syncthreads();
  best = {scores[threadIdx.x % 32], tokens[threadIdx.x % 32]};
  share_in_warp();
  return best;
}

/// The least distance, up to `farthest`, within which the weights add up to `needed(their total)`.
template <typename Distance, typename Weight, typename Needed>
OCTILE_DEVICE int find_edge(const SamplingArguments& a, int farthest, const Distance& distance_of,
                            const Weight& weight_of, const Needed& needed) {
  constexpr int kEach = kBins / 32;
  __shared__ Count bins[kBins];
  int edge = 0;
  Count missing = 0;
  for (int shift = kBinBits; shift >= 0; shift -= kBinBits) {
    __syncthreads();
    for (int bin = static_cast<int>(threadIdx.x); bin < kBins; bin += kSamplingThreads) bins[bin] = 0;
    __syncthreads();
    for_each_allowed(a, [&](int /*token*/, float logit) {
      const int distance = distance_of(logit);
      if (distance <= farthest && distance >> (shift + kBinBits) == edge)
        atomicAdd(&bins[distance >> shift & (kBins - 1)], weight_of(logit));
    });
    __syncthreads();
    // Each warp searches for itself: first for the lane whose bins reach the sum, then among those.
    const int lane = static_cast<int>(threadIdx.x % 32);
    Count own = 0;
    for (int i = 0; i < kEach; ++i) own += bins[lane * kEach + (i + lane) % kEach];
    Count through = own;
    for (int distance = 1; distance < 32; distance *= 2) {
      const Count earlier = __shfl_up_sync(kAllLanes, through, distance);
      if (lane >= distance) through += earlier;
    }
    if (shift > 0) missing = needed(__shfl_sync(kAllLanes, through, 31));
    const int reaching = min(__popc(__ballot_sync(kAllLanes, through < missing)), 31);
    missing -= __shfl_sync(kAllLanes, through - own, reaching);
    int bin = reaching * kEach;
    for (; bin < (reaching + 1) * kEach - 1 && bins[bin] < missing; ++bin) missing -= bins[bin];
    edge = edge << kBinBits | bin;
  }
  return min(edge, farthest);
}

__global__ void __launch_bounds__(kSamplingThreads) sample(const __grid_constant__ SamplingArguments a) {
  let_next_kernel_start();
  await_previous_kernel();
  const Draw draw = *reinterpret_cast<const Draw*>(row_of<std::byte>(a.draws));
  const int position = *row_of<std::int32_t>(a.positions) + 1;
  Best best = find_best(a, [](int /*token*/, float logit) { return logit; });
  if (draw.temperature != 0 && isfinite(best.score)) {
    const float largest = best.score;
    const auto score_of = [&](float logit) { return (logit - largest) / draw.temperature; };
    // Beyond the farthest, 32 times this unit, no token can win unless the temperature is far higher still.
    const float unit = fminf(draw.temperature, 8.0F);
    const auto distance_of = [&](float logit) {
      return static_cast<int>(fminf((largest - logit) / unit * 0x1p17F, kFarthest));
    };
    int edge = kFarthest;
    if (draw.top_k > 0) {
      edge = find_edge(
          a, kFarthest - 1, distance_of, [](float /*logit*/) { return Count{1}; },
          [&](Count /*total*/) { return static_cast<Count>(draw.top_k); });
    }
    if (draw.top_p < 1) {
      edge = find_edge(
          a, min(edge, kFarthest - 1), distance_of,
          [&](float logit) { return static_cast<Count>(__expf(score_of(logit)) * 0x1p36F); },
          [&](Count total) { return max(static_cast<Count>(static_cast<double>(total) * draw.top_p), Count{1}); });
    }
    best = find_best(a, [&](int token, float logit) {
      return distance_of(logit) <= edge ? score_of(logit) - logf(-log1pf(-draw.chance(position, token))) : -INFINITY;
    });
  }
  if (threadIdx.x > 0) return;
  row_of<std::int32_t>(a.recent)[position & (kRecentTokens - 1)] = best.token;
  *row_of<std::int64_t>(a.next_tokens) = max(best.token, 0);
  *row_of<std::int32_t>(a.next_positions) = min(position, draw.last_position);
}

}  // namespace

const void* sampling_kernel() { return reinterpret_cast<const void*>(sample); }

}  // namespace octile::cuda
