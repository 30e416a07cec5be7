#pragma once

// The input and output transforms of integer Winograd convolution. ../winograd.cpp says why they are exact.

#include "engine/cpu/kernel_set.h"
#include "engine/cpu/simd/multiply.h"
#include "engine/cpu/simd/vectors.h"

namespace octile::cpu {
namespace {

/// F(2, 3) at the points 0, 1, -1 and infinity. The weights carry a factor of 2 for each axis.
struct Winograd2 {
  static constexpr int kOutputs = 2;

  template <typename In, typename Out>
  static void input(In in, Out out) {
    const Shorts d1 = in(1);
    const Shorts d2 = in(2);
    out(0, in(0) - d2);
    out(1, d1 + d2);
    out(2, d2 - d1);
    out(3, in(3) - d1);
  }

  template <typename In, typename Out>
  static void output(In in, Out out) {
    const Ints m1 = in(1);
    const Ints m2 = in(2);
    out(0, in(0) + m1 + m2);
    out(1, m1 - m2 + in(3));
  }

  static Ints unscale(Ints sums) { return sums >> 2; }
};

/// F(4, 3) at the points 0, 1, -1, 2, -2 and infinity. The weights carry a factor of 24 for each axis, except that the
/// last point gets 4 of it here, which keeps them within 16 bits.
struct Winograd4 {
  static constexpr int kOutputs = 4;

  template <typename In, typename Out>
  static void input(In in, Out out) {
    const Shorts d1 = in(1);
    const Shorts d2 = in(2);
    const Shorts d3 = in(3);
    const Shorts d4 = in(4);
    const Shorts even_ones = d4 - (d2 << 2);
    const Shorts odd_ones = d3 - (d1 << 2);
    const Shorts even_twos = d4 - d2;
    const Shorts odd = d3 - d1;
    out(0, ((in(0) - d2) << 2) + even_twos);
    out(1, even_ones + odd_ones);
    out(2, even_ones - odd_ones);
    out(3, even_twos + (odd + odd));
    out(4, even_twos - (odd + odd));
    out(5, in(5) - d3 - (odd << 2));
  }

  template <typename In, typename Out>
  static void output(In in, Out out) {
    const Ints even_ones = in(1) + in(2);
    const Ints odd_ones = in(1) - in(2);
    const Ints even_twos = in(3) + in(4);
    const Ints odd_twos = (in(3) - in(4)) << 1;
    out(0, in(0) + even_ones + even_twos);
    out(1, odd_ones + odd_twos);
    out(2, even_ones + (even_twos << 2));
    out(3, odd_ones + ((odd_twos + in(5)) << 2));
  }

  /// 24 * 24 = 9 * 64, and 9 has an inverse modulo 2^32.
  static Ints unscale(Ints sums) { return (sums * 0x38E38E39) >> 6; }
};

/// `load(position)` gives one vector of channels.
template <typename F, typename Load>
[[gnu::flatten]] void transform_channels(Load load, Shorts zero_point, std::int16_t* output, std::int64_t pitch) {
  constexpr int kSize = F::kOutputs + 2;
  Shorts half[kSize][kSize];
  for (int x = 0; x < kSize; ++x) {
    F::input([&](int y) { return load(y * kSize + x) - zero_point; }, [&](int y, Shorts v) { half[y][x] = v; });
  }
  for (int y = 0; y < kSize; ++y, output += kSize * pitch) {
    F::input([&](int x) { return half[y][x]; }, [&](int x, Shorts v) { write(output + x * pitch, v); });
  }
}

template <typename F, typename T>
void transform_input_of(const std::uint8_t* const* pixels, int channels, int zero_point, std::int16_t* output,
                        std::int64_t pitch) {
  constexpr int kWidth = 2 * kLanes;
  constexpr int kReadable = 16;
  const Shorts zero = splat_shorts(zero_point);
  int channel = 0;
  for (; channel < channels && (kWidth <= kReadable || channels - channel > kReadable); channel += kWidth) {
    transform_channels<F>([&](int at) { return widen_to_shorts<T>(pixels[at] + channel); }, zero, output + channel,
                          pitch);
  }
  if constexpr (kWidth > kReadable) {
    if (channel >= channels) return;
    const auto load_half = [&](int at) {
      const auto bytes = read<Vector<std::int64_t, 2>>(pixels[at] + channel);
      const Vector<std::int64_t, 4> padded{bytes[0], bytes[1], 0, 0};
      return widen_to_shorts<T>(&padded);
    };
    transform_channels<F>(load_half, zero, output + channel, pitch);
  }
}

template <typename F>
void transform_input(const std::uint8_t* const* pixels, int channels, bool is_signed, int zero_point,
                     std::int16_t* output, std::int64_t position_pitch) {
  const auto transform = is_signed ? transform_input_of<F, std::int8_t> : transform_input_of<F, std::uint8_t>;
  transform(pixels, channels, zero_point, output, position_pitch);
}

template <typename F>
[[gnu::flatten]] void transform_output(const std::int32_t* sums, std::int64_t position_pitch, int tiles,
                                       std::int32_t* output, std::int64_t row_pitch) {
  constexpr int kSize = F::kOutputs + 2;
  for (int vector = 0; vector < 2 * tiles; ++vector) {
    const std::int32_t* from = sums + vector * kLanes;
    std::int32_t* to = output + vector / 2 * F::kOutputs * kPanel + vector % 2 * kLanes;
    Ints half[kSize][F::kOutputs];
    for (int y = 0; y < kSize; ++y, from += kSize * position_pitch) {
      F::output([&](int x) { return read<Ints>(from + x * position_pitch); }, [&](int x, Ints v) { half[y][x] = v; });
    }
    for (int x = 0; x < F::kOutputs; ++x, to += kPanel) {
      F::output([&](int y) { return half[y][x]; }, [&](int y, Ints v) { write(to + y * row_pitch, F::unscale(v)); });
    }
  }
}

template <typename F>
constexpr WinogradTransforms winograd_transforms() {
  return {transform_input<F>, transform_output<F>, kVectorBytes == 64 ? 6 : 3};
}

}  // namespace
}  // namespace octile::cpu
