// FP16 depthwise convolution, with sums in FP32. A thread takes four channels of some outputs that lie one below the
// other. It goes through the window column by column, and each pixel that it loads serves several of them.

#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/general_epilogue.cuh"

namespace octile::cuda {
namespace {

/// The window is `Height` tall, with a stride of `Stride` and no dilation that way.
template <int Height, int Stride>
__global__ void __launch_bounds__(kBlockThreads) half_depthwise(const __grid_constant__ HalfDepthwise a) {
  constexpr int kInputRows = (kHalfDepthwiseRows - 1) * Stride + Height;
  let_next_kernel_start();
  int index = thread_number();
  const int channel = split_off(index, a.quads) * 4;
  Position first = locate(index, a.stacks);
  first.y *= kHalfDepthwiseRows;
  const Position corner = under_tap(first, a.taps, 0, 0);
  const ColumnPair columns[2] = {a.epilogue.columns[channel / 2], a.epilogue.columns[channel / 2 + 1]};
  const auto* const image = reinterpret_cast<const __half*>(a.input.view.data) + channel;
  const int pitch = static_cast<int>(a.quads.value) * 4;
  float sums[kHalfDepthwiseRows][4];
#pragma unroll
  for (int i = 0; i < kHalfDepthwiseRows * 4; ++i) sums[i / 4][i % 4] = columns[i % 4 / 2].biases[i % 2];
  await_previous_kernel();
  if (index >= a.stacks.count) return;

#pragma unroll 1
  for (int x = 0; x < a.taps.kernel.x; ++x) {
    const Position top{corner.image, corner.y, corner.x + x * a.taps.dilation.x};
    if (!is_inside(top.x, a.input.width)) continue;
    Words<2> pixels[kInputRows];
#pragma unroll
    for (int y = 0, at = offset_of(a.input, top); y < kInputRows; ++y, at += a.input.row_stride)
      pixels[y] = is_inside(top.y + y, a.input.height) ? words_at<2>(image + at) : Words<2>{};
    Words<4> weights[Height];
#pragma unroll
    for (int y = 0; y < Height; ++y) weights[y] = words_at<4>(a.weights + (y * a.taps.kernel.x + x) * pitch + channel);
#pragma unroll
    for (int y = 0; y < kInputRows; ++y) {
      float values[4];
      unpack_halves(pixels[y], values);
#pragma unroll
      for (int i = 0; i < kHalfDepthwiseRows * 4; ++i) {
        const int tap = y - i / 4 * Stride;
        if (tap >= 0 && tap < Height)
          sums[i / 4][i % 4] = fmaf(values[i % 4], __uint_as_float(weights[tap].at[i % 4]), sums[i / 4][i % 4]);
      }
    }
  }
  int places[kHalfDepthwiseRows];
#pragma unroll
  for (int i = 0; i < kHalfDepthwiseRows; ++i)
    places[i] = first.y + i < a.output.y ? (first.image * a.output.y + first.y + i) * a.output.x + first.x : -1;
  finish_runs(a.epilogue, sums, places, channel);
}

template <int Height>
const void* kernel_of(int stride) {
  return reinterpret_cast<const void*>(stride == 1 ? half_depthwise<Height, 1> : half_depthwise<Height, 2>);
}

}  // namespace

const void* half_depthwise_kernel(int height, int stride) {
  return height == 3 ? kernel_of<3>(stride) : height == 5 ? kernel_of<5>(stride) : kernel_of<7>(stride);
}

}  // namespace octile::cuda
