// 8-bit depthwise convolution of up to 7x7, at stride 1 or 2. It is bound by memory, so the aim is many loads in flight
// and few instructions for each.
//
// A thread takes four channels of a patch of outputs, one or two columns wide. It transposes each input row so that a
// word holds one channel's neighbouring pixels; dp4a then does four taps at once, and the transposed row serves several
// output rows.

#include "engine/cuda/kernels/depthwise.cuh"
#include "engine/cuda/kernels/entry_points.h"

namespace octile::cuda {
namespace {

using Arguments = DepthwiseConvolution;

/// The work of one thread.
struct Patch {
  bool exists;
  int word;         ///< Of four channels.
  Position first;   ///< Of its outputs,
  Position corner;  ///< and of its inputs.
};

template <int Stride, int Rows, int Width>
OCTILE_DEVICE Patch find_patch(const Arguments& a) {
  const int threads = a.patches.count * static_cast<int>(a.channel_words.value);
  int index = min(a.backwards ? max(0, threads - 1 - thread_number()) : thread_number(), threads - 1);
  const int word = split_off(index, a.channel_words);
  Position first = locate(index, a.patches);
  first.y *= Rows;
  first.x *= Width;
  const Position corner{first.image, first.y * Stride - a.pad.y, first.x * Stride - a.pad.x};
  return {thread_number() < threads, word, first, corner};
}

/// A row or a column of the input. One outside it is read at the border and masked, which is cheaper than predicates.
struct Line {
  uint32_t offset;
  uint32_t mask;
};

OCTILE_DEVICE Line find_line(int index, int length, int stride) {
  Line line{static_cast<uint32_t>(min(max(index, 0), length - 1) * stride), is_inside(index, length) ? ~0U : 0U};
  asm("" : "+r"(line.mask));  // Or the compiler makes predicates of it again.
  return line;
}

/// Row `y` of the patch's inputs, as unsigned levels.
template <int Count>
OCTILE_DEVICE void load_row(const Arguments& a, const Patch& patch, int y, uint32_t* pixels) {
  const Line row = find_line(patch.corner.y + y, a.input.height, a.input.row_stride);
  const std::byte* start =
      a.input.view.data + (patch.corner.image * a.input.image_stride + patch.word * 4 + row.offset);
#pragma unroll
  for (int x = 0; x < Count; ++x) {
    const Line column = find_line(patch.corner.x + x, a.input.width, a.input.column_stride);
    const uint32_t word = words_at<1>(start + column.offset).at[0];
    pixels[x] = ((word ^ a.padding) & column.mask & row.mask) ^ (a.padding ^ a.input.view.flip);
  }
}

template <int Width, bool Levels, int Count>
OCTILE_DEVICE void finish_patch(const Arguments& a, const Patch& patch, const ColumnPair (&columns)[2],
                                const int (&sums)[Count][4]) {
  int pixels[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const int y = patch.first.y + i / Width;
    const int x = patch.first.x + i % Width;
    pixels[i] = y < a.output.y && x < a.output.x ? (patch.first.image * a.output.y + y) * a.output.x + x : -1;
  }
  finish_words<Levels>(a.epilogue, columns, sums, pixels, patch.word);
}

/// Issues all its loads before it uses any.
template <int Stride, int Rows, bool Levels>
__global__ void __launch_bounds__(kBlockThreads) three_by_three(const __grid_constant__ Arguments a) {
  constexpr int kWidth = depthwise_columns(3, Stride);
  constexpr int kInputRows = (Rows - 1) * Stride + 3;
  constexpr int kInputColumns = (kWidth - 1) * Stride + 3;
  let_next_kernel_start();
  const Patch patch = find_patch<Stride, Rows, kWidth>(a);
  Words<4> weights[3];
#pragma unroll
  for (int y = 0; y < 3; ++y) weights[y] = words_at<4>(a.weights + (y * a.channel_words.value + patch.word) * 4);
  const Words<4> initial = words_at<4>(a.initial_sums + patch.word * 4);
  const ColumnPair columns[2] = {a.epilogue.columns[patch.word * 2], a.epilogue.columns[patch.word * 2 + 1]};
  const Position corner = patch.corner;
  const int offset = offset_of(a.input, corner) + patch.word * 4;
  await_previous_kernel();
  if (!patch.exists) return;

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

  int sums[Rows * kWidth][4];
#pragma unroll
  for (int i = 0; i < Rows * kWidth * 4; ++i) {
    const int channel = i % 4;
    int& sum = sums[i / 4][channel] = static_cast<int>(initial.at[channel]);
#pragma unroll
    for (int tap = 0; tap < 3; ++tap) {
      const uint32_t* row = inputs[i / 4 / kWidth * Stride + tap];
      sum = add_dot(transposed(row[0], row[1], row[2], row[kInputColumns - 1]).at[channel],
                    weights[tap].at[channel] << (8 * (i / 4 % kWidth)), sum);
    }
  }
  finish_patch<kWidth, Levels>(a, patch, columns, sums);
}

/// Its weights leave no registers for all the inputs, so it takes them row by row.
template <int Side, int Stride, int Rows, bool Levels>
__global__ void __launch_bounds__(kBlockThreads) wide(const __grid_constant__ Arguments a) {
  constexpr int kWidth = depthwise_columns(Side, Stride);
  let_next_kernel_start();
  const Patch patch = find_patch<Stride, Rows, kWidth>(a);
  Words<4> weights[Side][2];
#pragma unroll
  for (int i = 0; i < 2 * Side; ++i)
    weights[i / 2][i % 2] = words_at<4>(a.weights + (i * a.channel_words.value + patch.word) * 4);
  const Words<4> initial = words_at<4>(a.initial_sums + patch.word * 4);
  int sums[Rows * kWidth][4];
#pragma unroll
  for (int i = 0; i < Rows * kWidth * 4; ++i) sums[i / 4][i % 4] = static_cast<int>(initial.at[i % 4]);
  await_previous_kernel();
  if (!patch.exists) return;

#pragma unroll
  for (int y = 0; y < (Rows - 1) * Stride + Side; ++y) {
    uint32_t row[8] = {};
    load_row<(kWidth - 1) * Stride + Side>(a, patch, y, row);
    const Words<4> left = transposed(row[0], row[1], row[2], row[3]);
    const Words<4> right = transposed(row[4], row[5], row[6], row[7]);
#pragma unroll
    for (int i = 0; i < Rows * kWidth * 4; ++i) {
      const int channel = i % 4;
      const int tap = y - i / 4 / kWidth * Stride;
      const int shift = 8 * Stride * (i / 4 % kWidth);
      if (tap < 0 || tap >= Side) continue;
      int& sum = sums[i / 4][channel];
      sum = add_dot(__funnelshift_r(left.at[channel], right.at[channel], shift), weights[tap][0].at[channel], sum);
      sum = add_dot(right.at[channel] >> shift, weights[tap][1].at[channel], sum);
    }
  }
  const ColumnPair columns[2] = {a.epilogue.columns[patch.word * 2], a.epilogue.columns[patch.word * 2 + 1]};
  finish_patch<kWidth, Levels>(a, patch, columns, sums);
}

using Kernel = void (*)(Arguments);

template <int Side, int Rows, bool Levels>
Kernel kernel_of(bool strided) {
  if constexpr (Side == 3) {
    return strided ? three_by_three<2, Rows, Levels> : three_by_three<1, Rows, Levels>;
  } else {
    return strided ? wide<Side, 2, Rows, Levels> : wide<Side, 1, Rows, Levels>;
  }
}

template <int Side>
Kernel kernel_of(int variant) {
  const bool strided = variant % 2 == 1;
  switch (variant / 2) {
    case 0: return kernel_of<Side, kDepthwiseRows[general_depthwise_rows(Side)], false>(strided);
    case 1: return kernel_of<Side, kDepthwiseRows[0], true>(strided);
    case 2: return kernel_of<Side, kDepthwiseRows[1], true>(strided);
    default: return kernel_of<Side, kDepthwiseRows[2], true>(strided);
  }
}

}  // namespace

const void* depthwise_kernel(int side, int variant) {
  return reinterpret_cast<const void*>(side == 3   ? kernel_of<3>(variant)
                                       : side == 5 ? kernel_of<5>(variant)
                                                   : kernel_of<7>(variant));
}

}  // namespace octile::cuda
