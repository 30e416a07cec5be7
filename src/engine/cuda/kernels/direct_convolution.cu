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

template <typename Sum>
OCTILE_DEVICE void scale_run(const Arguments& a, int filter, const Sum (&sums)[kRun], float (&values)[kRun]) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const ColumnPair& pair = a.epilogue.columns[(filter + i) / 2];
    values[i] = fmaf(static_cast<float>(sums[i]), pair.scales[i % 2], pair.biases[i % 2]);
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
  scale_run(a, filter, sums, values);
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

/// For one group of FP32 channels. A thread's pixels lie one below the other, and share the loads of their weights.
__global__ void __launch_bounds__(kBlockThreads) float_stem(const __grid_constant__ Arguments a) {
  let_next_kernel_start();
  const int height = static_cast<int>(a.positions.height.value);
  const int width = static_cast<int>(a.positions.width.value);
  const int stacks = (height + kDirectPixels - 1) / kDirectPixels;
  int index = thread_number();
  const int filter = split_off(index, a.runs) * kRun;
  const int column = split_off(index, a.positions.width);
  const Position first{index / stacks, index % stacks * kDirectPixels, column};
  await_previous_kernel();
  if (first.image >= a.positions.count / (height * width)) return;
  float sums[kDirectPixels][kRun] = {};
  const int pitch = static_cast<int>(a.runs.value) * kRun;
  for (int y = 0; y < a.taps.kernel.y; ++y) {
    const float* rows[kDirectPixels];
    bool exists[kDirectPixels];
#pragma unroll
    for (int i = 0; i < kDirectPixels; ++i) {
      const int row = under_tap(first, a.taps, y, 0).y + i * a.taps.stride.y;
      exists[i] = is_inside(row, a.input.height);
      rows[i] =
          reinterpret_cast<const float*>(a.input.view.data) + offset_of(a.input, {first.image, exists[i] ? row : 0, 0});
    }
    for (int x = 0; x < a.taps.kernel.x; ++x) {
      const int at = under_tap(first, a.taps, y, x).x;
      if (!is_inside(at, a.input.width)) continue;
      const float* weights = a.weights + (y * a.taps.kernel.x + x) * a.groups.depth * pitch + filter;
#pragma unroll 1
      for (int channel = 0; channel < a.groups.depth; ++channel) {
        const Words<kRun> factors = words_at<kRun>(weights + channel * pitch);
#pragma unroll
        for (int i = 0; i < kDirectPixels; ++i) {
          const float input = exists[i] ? rows[i][at * a.input.column_stride + channel * a.input.channel_stride] : 0;
#pragma unroll
          for (int j = 0; j < kRun; ++j) sums[i][j] = fmaf(input, __uint_as_float(factors.at[j]), sums[i][j]);
        }
      }
    }
  }
  int pixels[kDirectPixels];
#pragma unroll
  for (int i = 0; i < kDirectPixels; ++i) {
    pixels[i] = first.y + i < height ? (first.image * height + first.y + i) * width + column : -1;
    scale_run(a, filter, sums[i], sums[i]);
  }
  finish_runs(a.epilogue, sums, pixels, filter);
}

}  // namespace

const void* direct_convolution_kernel(int pixels) {
  return reinterpret_cast<const void*>(pixels == 1 ? direct_convolution : float_stem);
}

}  // namespace octile::cuda
