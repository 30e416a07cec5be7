#pragma once

// Depthwise convolution. A word holds one channel of as many rows of the window as it has elements, so the instruction
// that a `Dot` names sums down a column of the window.

#include "engine/cpu/kernel_set.h"
#include "engine/cpu/simd/vectors.h"

namespace octile::cpu {
namespace {

using HalfBytes = Vector<std::uint8_t, kVectorBytes / 2>;

/// Two vectors of words, each word with one channel of the four rows.
[[gnu::always_inline]] inline void stack_bytes(const HalfBytes (&rows)[4], Bytes (&words)[2]) {
  const auto join = [&]<int... kLane>(int row, std::integer_sequence<int, kLane...>) {
    using Half = Vector<float, kLanes / 2>;
    return __builtin_shufflevector(as<Half>(rows[row]), as<Half>(rows[row + 1]), kLane...);
  };
  const Floats upper = join(0, std::make_integer_sequence<int, kLanes>{});
  const Floats lower = join(2, std::make_integer_sequence<int, kLanes>{});
  unrolled<2>([&](auto v) {
    // Each 16 bytes first get four channels of each row, and are then transposed.
    const auto squares = as<Bytes>(shuffled(
        upper, lower, [](int lane) { return lane % 4 * kLanes / 2 + decltype(v)::value * kLanes / 4 + lane / 4; }));
    words[v] = [&]<int... kByte>(std::integer_sequence<int, kByte...>) {
      return __builtin_shufflevector(squares, squares, kByte / 16 * 16 + kByte % 4 * 4 + kByte / 4 % 4 ...);
    }(std::make_integer_sequence<int, kVectorBytes>{});
  });
}

/// One vector of channels, or two of Bytes. `count` is how many channels there are.
template <Element kElement, typename T>
[[gnu::always_inline]] inline void stack_channels(const RowStack& source, int channel, int count, std::byte* line,
                                                  std::int64_t line_pitch) {
  constexpr int kRows = kWordBytes / static_cast<int>(kElement);
  const RowStack stack = source;  // A copy that the stores cannot alias.
  const std::byte* rows[kRows];
  unrolled<kRows>([&](auto row) { rows[row] = stack.rows[row] + channel * sizeof(T); });
  for (int pixel = 0; pixel < stack.pixels; ++pixel, line += kVectorBytes) {
    if constexpr (kElement == Element::Byte) {
      HalfBytes halves[kRows];
      Bytes words[2];
      unrolled<kRows>([&](auto row) {
        halves[row] = count == 2 * kLanes ? read<HalfBytes>(rows[row]) : read_some<HalfBytes>(rows[row], count);
      });
      stack_bytes(halves, words);
      unrolled<2>(
          [&](auto v) { write(line + v * line_pitch, words[v] ^ splat_bytes(std::is_signed_v<T> ? 0x80 : 0)); });
    } else if constexpr (kElement == Element::Short) {
      const Ints words = (widen_some<T>(rows[0], count) & 0xFFFF) | widen_some<T>(rows[1], count) << 16;
      write(line, as<Shorts>(words) - splat_shorts(stack.zero_point));
    } else {
      write(line, count == kLanes ? read<Floats>(rows[0]) : read_some<Floats>(rows[0], count * kWordBytes));
    }
    unrolled<kRows>([&](auto row) { rows[row] += stack.steps[row]; });
  }
}

template <Element kElement, typename T>
[[gnu::flatten]] void stack_rows_of(const RowStack& stack, std::byte* lines, std::int64_t line_pitch) {
  constexpr int kVectors = kElement == Element::Byte ? 2 : 1;
  int channel = 0;
  for (; channel + kVectors * kLanes <= stack.channels; channel += kVectors * kLanes, lines += kVectors * line_pitch)
    stack_channels<kElement, T>(stack, channel, kVectors * kLanes, lines, line_pitch);
  if (channel < stack.channels)
    stack_channels<kElement, T>(stack, channel, stack.channels - channel, lines, line_pitch);
}

template <Element kElement>
void stack_rows(const RowStack& stack, std::byte* lines, std::int64_t line_pitch) {
  if constexpr (kElement == Element::Float) {
    stack_rows_of<kElement, float>(stack, lines, line_pitch);
  } else {
    const bool is_signed = stack.type == DataType::Int8;
    (is_signed ? stack_rows_of<kElement, std::int8_t> : stack_rows_of<kElement, std::uint8_t>)(stack, lines,
                                                                                               line_pitch);
  }
}

/// One vector of channels of some neighbouring outputs. With a constant kWidth and kStride each input is loaded once
/// for all the taps that meet it; 0 stands for any window.
template <typename Dot, int kWidth, int kStride>
[[gnu::always_inline]] inline void depthwise_line(const Window& window, const std::byte* input,
                                                  const std::byte* weights, Ints (&sums)[kDepthwisePixels]) {
  if constexpr (kWidth > 0) {
    Ints taps[kWidth];
    unrolled<kWidth>([&](auto tap) { taps[tap] = read<Ints>(weights + tap * kVectorBytes); });
    unrolled<(kDepthwisePixels - 1) * kStride + kWidth>([&](auto column) {
      const auto x = read<Ints>(input + column * kVectorBytes);
      unrolled<kWidth>([&](auto tap) {
        constexpr int kStart = decltype(column)::value - decltype(tap)::value;
        if constexpr (kStart >= 0 && kStart % kStride == 0 && kStart / kStride < kDepthwisePixels)
          sums[kStart / kStride] = Dot::add(sums[kStart / kStride], x, taps[tap]);
      });
    });
  } else {
    const std::int64_t step = std::int64_t{window.stride[1]} * kVectorBytes;
    for (int tap = 0; tap < window.kernel[1]; ++tap, weights += kVectorBytes) {
      const auto weight = read<Ints>(weights);
      unrolled<kDepthwisePixels>([&](auto i) { sums[i] = Dot::add(sums[i], read<Ints>(input + i * step), weight); });
      input += std::int64_t{window.dilation[1]} * kVectorBytes;
    }
  }
}

template <typename Dot, int kWidth, int kStride>
[[gnu::flatten]] void depthwise_row(const DepthwiseRow& row) {
  const DepthwiseRow work = row;  // A copy that the stores cannot alias.
  const std::int64_t pitch = std::int64_t{work.vectors} * kLanes;
  const std::int64_t line_weights = std::int64_t{work.window.kernel[1]} * kVectorBytes;
  for (std::int64_t vector = 0; vector < work.vectors; ++vector) {
    const std::byte* const weights = work.weights + vector * work.line_count * line_weights;
    const auto initial = read<Ints>(work.initial + vector * kLanes);
    std::int32_t* output = work.sums + vector * kLanes;
    for (std::int64_t pixel = 0; pixel < work.pixels; pixel += kDepthwisePixels) {
      const std::int64_t at = vector * work.line_pitch + pixel * work.window.stride[1] * kVectorBytes;
      Ints sums[kDepthwisePixels];
      unrolled<kDepthwisePixels>([&](auto i) { sums[i] = initial; });
      for (int line = 0; line < work.line_count; ++line)
        depthwise_line<Dot, kWidth, kStride>(work.window, work.lines[line] + at, weights + line * line_weights, sums);
      unrolled<kDepthwisePixels>([&](auto i) {
        write(output, sums[i]);
        output += pitch;
      });
    }
  }
}

template <typename Dot>
void depthwise(const DepthwiseRow& work) {
  const auto is = [&](int width, int stride) {
    return work.window.kernel[1] == width && work.window.stride[1] == stride && work.window.dilation[1] == 1;
  };
  if (is(3, 1)) return depthwise_row<Dot, 3, 1>(work);
  if (is(3, 2)) return depthwise_row<Dot, 3, 2>(work);
  if (is(5, 1)) return depthwise_row<Dot, 5, 1>(work);
  if (is(5, 2)) return depthwise_row<Dot, 5, 2>(work);
  if (is(7, 1)) return depthwise_row<Dot, 7, 1>(work);
  depthwise_row<Dot, 0, 0>(work);
}

}  // namespace
}  // namespace octile::cpu
