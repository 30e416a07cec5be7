#pragma once

// What the kernels for packed weights share: a lane's weights, and the normalization of a row of the input.

#include "engine/cuda/kernels/activation.cuh"
#include "engine/cuda/kernels/runs.cuh"

namespace octile::cuda {

constexpr int kPackedThreads = 32 * kPackedWarps;
constexpr uint32_t kTwice1024 = 0x64006400;  ///< As halves, whose last bits then count ones.

/// One lane's part of a step.
template <int Bits>
struct LaneWeights {
  Words<4> levels[Bits / 4];
  uint32_t scales, zero_points;
};

template <int Bits>
OCTILE_DEVICE LaneWeights<Bits> load_weights(const PackedArguments& a, bool zero_points, int tile, int step, int lane) {
  LaneWeights<Bits> weights;
  const std::byte* from = a.levels + (static_cast<std::int64_t>(tile) * a.steps + step) * (Bits * 128) + lane * 16;
#pragma unroll
  for (int i = 0; i < Bits / 4; ++i) {
    uint32_t (&to)[4] = weights.levels[i].at;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from + i * 512));
  }
  const int at = (tile * a.blocks + ((step * kPackedStep + lane % 4 * 16) >> a.block_shift)) * 8 + lane / 4;
  weights.scales = __ldg(a.scales + at);
  weights.zero_points = zero_points ? __ldg(a.zero_points + at) : kTwice1024 | 0x00010001U << (Bits - 1);
  return weights;
}

OCTILE_DEVICE void fetch_normalization(const PackedArguments& a) {
  if (a.gains == nullptr || blockIdx.x > 0) return;
  for (int at = static_cast<int>(threadIdx.x) * kRun; at < a.depth; at += kPackedThreads * kRun) {
    fetch_to_l2(a.gains + at);
    if (a.shifts != nullptr) fetch_to_l2(a.shifts + at);
  }
}

/// The threads that read one row of the input.
struct RowReader {
  const PackedArguments& a;
  int threads = kPackedThreads >> a.row_bits;
  int own = static_cast<int>(threadIdx.x) & (threads - 1);
  int row = static_cast<int>(threadIdx.x) >> (8 - a.row_bits);
  int offset = min(static_cast<int>(blockIdx.y << a.row_bits) + row, a.rows - 1) * a.input.pitch;
  float mean = 0;
  float multiplier = 1;

  template <int Turn, typename Term>
  OCTILE_DEVICE float sum_of(const Term& term) const {
    float sum = 0;
#pragma unroll 4
    for (int first = own * kRun; first < a.depth; first += threads * kRun) {
      float values[kRun];
      load_run(a.input.view, offset + first, 1, a.depth - first, values);
#pragma unroll
      for (int i = 0; i < kRun; ++i) sum += first + i < a.depth ? term(values[i]) : 0;
    }
    for (int distance = 1; distance < min(threads, 32); distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    if (threads <= 32) return sum;
    __shared__ float partials[kPackedWarps];
    if (own % 32 == 0) partials[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = 0;
    for (int warp = 0; warp < threads / 32; ++warp) sum += partials[row * (threads / 32) + warp];
    return sum;
  }

  /// A row that is not normalized is scaled to a fixed length instead. Returns what undoes that.
  OCTILE_DEVICE float measure() {
    const float share = 1.0F / static_cast<float>(a.depth);
    if (a.center) mean = sum_of<0>([](float x) { return x; }) * share;
    const float squares = sum_of<1>([&](float x) { return (x - mean) * (x - mean); });
    multiplier = a.gains != nullptr ? rsqrtf(fmaf(squares, share, a.epsilon)) : 0x1p15F * rsqrtf(squares + 1e-36F);
    return a.gains != nullptr ? 1 : 1 / multiplier;
  }

  OCTILE_DEVICE void normalize(int first, float (&values)[kRun]) const {
    transform<kRun>(values, [&](float x) { return (x - mean) * multiplier; });
    if (a.gains == nullptr) return;
    const Words<kRun> gains = words_at<kRun>(a.gains + first);
    const Words<kRun> shifts = a.shifts != nullptr ? words_at<kRun>(a.shifts + first) : Words<kRun>{};
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      values[i] = fmaf(values[i], __uint_as_float(gains.at[i]), __uint_as_float(shifts.at[i]));
  }
};

}  // namespace octile::cuda
