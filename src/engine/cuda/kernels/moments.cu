// The statistics of instance and group normalization. `moments` reads the image once, in spans of pixels that fill the
// GPU even at batch 1, and `group_factors` merges the spans. No sum depends on the order in which blocks run.

#include "engine/cuda/kernels/arithmetic.cuh"
#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/runs.cuh"

namespace octile::cuda {
namespace {

constexpr int kLoadsAtOnce = 4;

/// Neighbouring threads take neighbouring runs of channels, then the next pixel. They sum the differences from the
/// span's first pixel, so that a large mean does not drown the variance.
__global__ void __launch_bounds__(kMomentsThreads) moments(const __grid_constant__ MomentsArguments a) {
  __shared__ float partials[2][kMomentsThreads / 32][32 * kRun];
  let_next_kernel_start();
  const int thread = static_cast<int>(threadIdx.x);
  const Position at = locate(static_cast<int>(blockIdx.x), a.blocks);
  const int runs = 1 << a.run_bits;
  const int lanes = kMomentsThreads >> a.run_bits;
  const int first_channel = at.x * runs * kRun;
  const int channel = first_channel + (thread & (runs - 1)) * kRun;
  const int pixels = min(a.span, a.pixels - at.y * a.span);
  const int start = (at.image * a.pixels + at.y * a.span) * a.input.pitch;
  await_previous_kernel();

  float origins[kRun];
  float sums[2][kRun] = {};
  load_run(a.input.view, start + channel, 1, a.channels - channel, origins);
  for (int pixel = thread >> a.run_bits; pixel < pixels; pixel += kLoadsAtOnce * lanes) {
    const int rows = (pixels - pixel + lanes - 1) >> (__ffs(lanes) - 1);
    float values[kLoadsAtOnce][kRun];
    load_runs(a.input.view, start + pixel * a.input.pitch + channel, lanes * a.input.pitch, rows, 1,
              a.channels - channel, values);
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce * kRun; ++i) {
      const float difference = i / kRun < rows ? values[i / kRun][i % kRun] - origins[i % kRun] : 0;
      sums[0][i % kRun] += difference;
      sums[1][i % kRun] = fmaf(difference, difference, sums[1][i % kRun]);
    }
  }
  for (int distance = runs; distance < 32; distance *= 2) {
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i)
      sums[i / kRun][i % kRun] += __shfl_xor_sync(kAllLanes, sums[i / kRun][i % kRun], distance);
  }
  if (thread % 32 < runs) {
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i)
      partials[i / kRun][thread / 32][thread % 32 * kRun + i % kRun] = sums[i / kRun][i % kRun];
  }
  __syncthreads();

  static_assert(kMomentsThreads >= 32 * kRun, "A thread finishes one channel.");
  const int own = first_channel + thread;
  if (thread >= runs * kRun || own >= a.channels) return;
  float sum = 0;
  float squares = 0;
  for (int warp = 0; warp < kMomentsThreads / 32; ++warp) {
    sum += partials[0][warp][thread];
    squares += partials[1][warp][thread];
  }
  const float shift = sum / static_cast<float>(pixels);
  const float variance = fmaf(-shift, shift, squares / static_cast<float>(pixels));
  float* const result = reinterpret_cast<float*>(a.output.view.data) + at.image * a.output.strides[0] +
                        own * a.output.strides[1] + at.y * a.output.strides[2];
  result[0] = load_one(a.input.view, start + own) + shift;
  result[1] = variance < 0 ? 0 : variance;
}

/// A block to each group of each image.
__global__ void __launch_bounds__(kGroupFactorsMostThreads)
    group_factors(const __grid_constant__ GroupFactorsArguments a) {
  let_next_kernel_start();
  int image = static_cast<int>(blockIdx.x);
  const int first_channel = split_off(image, a.groups) * a.group_size;
  const float* const group = reinterpret_cast<const float*>(a.moments.view.data) + image * a.moments.strides[0] +
                             first_channel * a.moments.strides[1];
  const float share = 1 / (static_cast<float>(a.pixels) * static_cast<float>(a.group_size));
  // This thread's part of the mean of `term(mean, variance)` over the group's elements.
  const auto part_of_mean = [&](auto term) {
    float sum = 0;
    for (int i = static_cast<int>(threadIdx.x); i < a.group_size * static_cast<int>(a.spans.value);
         i += static_cast<int>(blockDim.x)) {
      int channel = i;
      const int span = split_off(channel, a.spans);
      const float* const pair = group + channel * a.moments.strides[1] + span * a.moments.strides[2];
      sum = fmaf(static_cast<float>(min(a.span, a.pixels - span * a.span)) * share, term(pair[0], pair[1]), sum);
    }
    return sum;
  };
  const int first_own = first_channel + min(static_cast<int>(threadIdx.x), a.group_size - 1);
  const float first_scale = a.scales[first_own];
  const float first_bias = a.biases[first_own];
  await_previous_kernel();
  const float origin = group[0];
  const float mean = origin + block_sum<0>(part_of_mean([&](float own, float) { return own - origin; }));
  const float variance =
      block_sum<1>(part_of_mean([&](float own, float spread) { return fmaf(own - mean, own - mean, spread); }));
  const float inverse_deviation = 1 / sqrtf(variance + a.epsilon);
  float* const results = reinterpret_cast<float*>(a.output.view.data) + image * a.output.strides[1];
  for (int i = static_cast<int>(threadIdx.x); i < a.group_size; i += static_cast<int>(blockDim.x)) {
    const int channel = first_channel + i;
    const float factor = results[channel] =
        (channel == first_own ? first_scale : a.scales[channel]) * inverse_deviation;
    results[a.output.strides[0] + channel] = fmaf(-mean, factor, channel == first_own ? first_bias : a.biases[channel]);
  }
}

}  // namespace

const void* moments_kernel() { return reinterpret_cast<const void*>(moments); }
const void* group_factors_kernel() { return reinterpret_cast<const void*>(group_factors); }

}  // namespace octile::cuda
