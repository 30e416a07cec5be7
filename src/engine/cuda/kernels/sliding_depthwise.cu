// 8-bit depthwise convolution with any window, stride and dilation.
//
// A thread takes four channels of some outputs along one axis, so spaced that their windows meet the same pixels. The
// taps then fall into lines, each of which slides over evenly spaced pixels one at a time; see SlidingDepthwise.

#include "engine/cuda/kernels/depthwise.cuh"
#include "engine/cuda/kernels/entry_points.h"

namespace octile::cuda {
namespace {

using Arguments = SlidingDepthwise;

/// Four pixels of a line from `along` on, as unsigned levels, a word for each channel.
OCTILE_DEVICE Words<4> load_four(const Arguments& a, const std::byte* line, int along) {
  uint32_t pixels[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int at = along + i * a.spacing;
    pixels[i] = is_inside(at, a.input.width) && line != nullptr
                    ? words_at<1>(line + static_cast<uint32_t>(at * a.input.column_stride)).at[0]
                    : a.padding;
  }
  const uint32_t flip = a.input.view.flip;
  return transposed(pixels[0] ^ flip, pixels[1] ^ flip, pixels[2] ^ flip, pixels[3] ^ flip);
}

template <int Outputs, bool Levels>
__global__ void __launch_bounds__(kBlockThreads) sliding_depthwise(const __grid_constant__ Arguments a) {
  constexpr int kHeld = Outputs / 4;
  let_next_kernel_start();
  int index = thread_number();
  const int word = split_off(index, a.channel_words);
  const int phase = split_off(index, a.output_spacing);
  Position first = locate(index, a.patches);
  first.x = first.x * Outputs * static_cast<int>(a.output_spacing.value) + phase;
  const Words<4> initial = words_at<4>(a.initial_sums + word * 4);
  const ColumnPair columns[2] = {a.epilogue.columns[word * 2], a.epilogue.columns[word * 2 + 1]};
  int sums[Outputs][4];
#pragma unroll
  for (int i = 0; i < Outputs * 4; ++i) sums[i / 4][i % 4] = static_cast<int>(initial.at[i % 4]);
  await_previous_kernel();
  if (index >= a.patches.count) return;

  const uint32_t* weights = a.weights + word * 4;
#pragma unroll 1
  for (int line = 0; line < a.lines; ++line) {
    int row = line;
    const int first_tap = split_off(row, a.row_lines);
    const Position start = under_tap(first, a.taps, row, first_tap);
    const std::byte* const pixels = is_inside(start.y, a.input.height)
                                        ? a.input.view.data + (offset_of(a.input, {start.image, start.y, 0}) + word * 4)
                                        : nullptr;
    Words<4> window[kHeld + 1];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) window[i + 1] = load_four(a, pixels, start.x + i * 4 * a.spacing);
#pragma unroll 3
    for (int group = 0; group < a.line_words; ++group, weights += a.channel_words.value * 4) {
      const Words<4> taps = words_at<4>(weights);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) window[i] = window[i + 1];
      window[kHeld] = load_four(a, pixels, start.x + (group + kHeld) * 4 * a.spacing);
#pragma unroll
      for (int i = 0; i < Outputs * 4; ++i) {
        const int output = i / 4;
        const int channel = i % 4;
        const uint32_t levels =
            __funnelshift_r(window[output / 4].at[channel], window[output / 4 + 1].at[channel], output % 4 * 8);
        sums[output][channel] = add_dot(levels, taps.at[channel], sums[output][channel]);
      }
    }
  }
  int places[Outputs];
#pragma unroll
  for (int i = 0; i < Outputs; ++i) {
    const int x = first.x + i * static_cast<int>(a.output_spacing.value);
    const int within = a.turned ? x * a.output.y + first.y : first.y * a.output.x + x;
    places[i] = x < a.output.x ? first.image * a.output.y * a.output.x + within : -1;
  }
  finish_words<Levels>(a.epilogue, columns, sums, places, word);
}

}  // namespace

const void* sliding_depthwise_kernel(int outputs, bool levels) {
  if (!levels) return reinterpret_cast<const void*>(sliding_depthwise<4, false>);
  return reinterpret_cast<const void*>(outputs == 4 ? sliding_depthwise<4, true> : sliding_depthwise<8, true>);
}

}  // namespace octile::cuda
