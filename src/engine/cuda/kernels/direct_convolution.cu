// Any convolution, with any input strides, without tensor cores. A thread computes one run of filters for one pixel.
// It serves what the other kernels do badly or not at all: FP32 images and depthwise layers, and huge windows.

#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/general_epilogue.cuh"

namespace octile::cuda {
namespace {

using Arguments = DirectConvolution;

/// One input channel for each filter of the run.
OCTILE_DEVICE void load_inputs(const Arguments& a, int offset, int filter, float (&inputs)[kRun]) {
  if (a.groups.filters.value == 1 && a.groups.depth == 1) {
    const int stride = a.input.channel_stride;
    return load_run(a.input.view, offset + filter * stride, stride, a.epilogue.filters - filter, inputs);
  }
  int loaded = -1;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const int channel =
        a.groups.depth == a.input.channels ? 0 : first_channel(a.groups, min(filter + i, a.epilogue.filters - 1));
    inputs[i] =
        channel == loaded ? inputs[max(i - 1, 0)] : load_one(a.input.view, offset + channel * a.input.channel_stride);
    loaded = channel;
  }
}

/// The input's view has a scale of 1, so 8-bit products are whole numbers and their sum stays exact as an integer.
template <typename Sum>
OCTILE_DEVICE void convolve(const Arguments& a, const Position& output, int filter, float (&values)[kRun]) {
  Sum sums[kRun] = {};
  const int pitch = static_cast<int>(a.runs.value) * kRun;
  for (int y = 0; y < a.taps.kernel.y; ++y) {
    for (int x = 0; x < a.taps.kernel.x; ++x) {
      const Position at = under_tap(output, a.taps, y, x);
      if (!is_inside(a.input, at)) continue;
      const float* weights = a.weights + (y * a.taps.kernel.x + x) * a.groups.depth * pitch + filter;
#pragma unroll 1
      for (int channel = 0; channel < a.groups.depth; ++channel) {
        const Words<kRun> factors = words_at<kRun>(weights + channel * pitch);
        float inputs[kRun];
        load_inputs(a, offset_of(a.input, at) + channel * a.input.channel_stride, filter, inputs);
#pragma unroll
        for (int i = 0; i < kRun; ++i) sums[i] += static_cast<Sum>(inputs[i] * __uint_as_float(factors.at[i]));
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const ColumnPair& pair = a.epilogue.columns[(filter + i) / 2];
    values[i] = fmaf(static_cast<float>(sums[i]), pair.scales[i % 2], pair.biases[i % 2]);
  }
}

__global__ void __launch_bounds__(kBlockThreads) direct_convolution(const __grid_constant__ Arguments a) {
  let_next_kernel_start();
  int pixel = thread_number();
  const int filter = split_off(pixel, a.runs) * kRun;
  await_previous_kernel();
  if (pixel >= a.positions.count) return;
  float values[1][kRun];
  if (a.epilogue.integer_sums) {
    convolve<int>(a, locate(pixel, a.positions), filter, values[0]);
  } else {
    convolve<float>(a, locate(pixel, a.positions), filter, values[0]);
  }
  finish_runs(a.epilogue, values, {pixel}, filter);
}

}  // namespace

const void* direct_convolution_kernel() { return reinterpret_cast<const void*>(direct_convolution); }

}  // namespace octile::cuda
