// 8-bit 3x3 depthwise convolution at stride 1 or 2. It is bound by memory, so the aim is many loads in flight and few
// instructions for each.
//
// A thread takes four channels of a patch of outputs, two columns wide at stride 1 and one at stride 2, and issues all
// its loads before it uses any. It transposes each input row so that a word holds one channel's neighbouring pixels;
// dp4a then does a whole kernel row at once, and the transposed row serves up to three output rows.

#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/epilogue.cuh"

namespace octile::cuda {
namespace {

using Arguments = DepthwiseConvolution;

OCTILE_DEVICE int add_dot(uint32_t unsigned_bytes, uint32_t signed_bytes, int sum) {
  asm("dp4a.u32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(unsigned_bytes), "r"(signed_bytes), "r"(sum));
  return sum;
}

/// From four pixels of four channels to four channels of four pixels.
OCTILE_DEVICE Words<4> transposed(uint32_t first, uint32_t second, uint32_t third, uint32_t fourth) {
  const uint32_t near_low = __byte_perm(first, second, 0x5140);
  const uint32_t near_high = __byte_perm(first, second, 0x7362);
  const uint32_t far_low = __byte_perm(third, fourth, 0x5140);
  const uint32_t far_high = __byte_perm(third, fourth, 0x7362);
  return {__byte_perm(near_low, far_low, 0x5410), __byte_perm(near_low, far_low, 0x7632),
          __byte_perm(near_high, far_high, 0x5410), __byte_perm(near_high, far_high, 0x7632)};
}

template <int Stride, int Rows, bool Levels>
__global__ void __launch_bounds__(kBlockThreads) depthwise(const __grid_constant__ Arguments a) {
  constexpr int kWidth = Stride == 1 ? 2 : 1;
  constexpr int kInputRows = (Rows - 1) * Stride + 3;
  constexpr int kInputColumns = (kWidth - 1) * Stride + 3;
  let_next_kernel_start();
  const int threads = a.patches.count * static_cast<int>(a.channel_words.value);
  int index = min(a.backwards ? max(0, threads - 1 - thread_number()) : thread_number(), threads - 1);
  const int word = split_off(index, a.channel_words);
  Position first = locate(index, a.patches);
  first.y *= Rows;
  first.x *= kWidth;

  Words<4> weights[3];
#pragma unroll
  for (int y = 0; y < 3; ++y) weights[y] = words_at<4>(a.weights + (y * a.channel_words.value + word) * 4);
  const Words<4> initial = words_at<4>(a.initial_sums + word * 4);
  const ColumnPair columns[2] = {a.epilogue.columns[word * 2], a.epilogue.columns[word * 2 + 1]};
  const Position corner{first.image, first.y * Stride - a.pad.y, first.x * Stride - a.pad.x};
  const int offset = offset_of(a.input, corner) + word * 4;
  await_previous_kernel();
  if (thread_number() >= threads) return;

  uint32_t inputs[kInputRows][kInputColumns];
#pragma unroll
  for (int y = 0; y < kInputRows; ++y) {
#pragma unroll
    for (int x = 0; x < kInputColumns; ++x) {
      const auto at = static_cast<uint32_t>(offset + y * a.input.row_stride + x * a.input.column_stride);
      inputs[y][x] =
          is_inside(a.input, {0, corner.y + y, corner.x + x}) ? words_at<1>(a.input.view.data + at).at[0] : a.padding;
    }
  }
  if (a.input.view.flip != 0) {
#pragma unroll
    for (int i = 0; i < kInputRows * kInputColumns; ++i) inputs[i / kInputColumns][i % kInputColumns] ^= 0x80808080;
  }

  float values[Rows * kWidth][4];
  int pixels[Rows * kWidth];
#pragma unroll
  for (int i = 0; i < Rows * kWidth; ++i) {
    const int y = i / kWidth;
    const int x = i % kWidth;
#pragma unroll
    for (int channel = 0; channel < 4; ++channel) {
      auto sum = static_cast<int>(initial.at[channel]);
#pragma unroll
      for (int tap = 0; tap < 3; ++tap) {
        const uint32_t* row = inputs[y * Stride + tap];
        sum = add_dot(transposed(row[0], row[1], row[2], row[kInputColumns - 1]).at[channel],
                      weights[tap].at[channel] << (8 * x), sum);
      }
      const ColumnPair& pair = columns[channel / 2];
      values[i][channel] = fmaf(static_cast<float>(sum), pair.scales[channel % 2], pair.biases[channel % 2]);
    }
    const bool inside = first.y + y < a.output.y && first.x + x < a.output.x;
    pixels[i] = inside ? (first.image * a.output.y + first.y + y) * a.output.x + first.x + x : -1;
  }
  if constexpr (Levels) {
    bend_into_levels(a.epilogue, values, a.epilogue.gains + word * 4);
    store_levels(a.epilogue, values, pixels, word * 4);
  } else {
    finish_runs(a.epilogue, values, pixels, word * 4);
  }
}

}  // namespace

const void* depthwise_kernel(int variant) {
  void (*const kernels[])(Arguments) = {depthwise<1, kDepthwiseRows[0], false>, depthwise<2, kDepthwiseRows[0], false>,
                                        depthwise<1, kDepthwiseRows[0], true>,  depthwise<2, kDepthwiseRows[0], true>,
                                        depthwise<1, kDepthwiseRows[1], true>,  depthwise<2, kDepthwiseRows[1], true>,
                                        depthwise<1, kDepthwiseRows[2], true>,  depthwise<2, kDepthwiseRows[2], true>};
  return reinterpret_cast<const void*>(kernels[variant]);
}

}  // namespace octile::cuda
