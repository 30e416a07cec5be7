#pragma once

// Depthwise convolution, in floats also for 8-bit operands: their sums are exact there, one instruction multiplies and
// adds, and channels need no interleaving.

#include "engine/cpu/kernel_set.h"
#include "engine/cpu/simd/vectors.h"

namespace octile::cpu {
namespace {

/// One vector of channels of kPixels neighbouring outputs. With a constant kWidth and kStride each input is loaded
/// once for all the taps that meet it; 0 stands for any window.
template <int kPixels, int kWidth, int kStride>
[[gnu::flatten]] void depthwise_pixels(const DepthwiseRow& work, std::int64_t pixel, std::int64_t channel) {
  const std::int64_t pitch = work.channels;
  const std::int64_t step = work.window.stride[1] * pitch;
  const float* weights = work.weights + channel;
  Floats sums[kPixels]{};
  for (int row = 0; row < work.window.kernel[0]; ++row) {
    const float* input = work.rows[row] + pixel * step + channel;
    if constexpr (kWidth > 0) {
      Floats taps[kWidth];
      unrolled<kWidth>([&](auto tap) { taps[tap] = read<Floats>(weights + tap * pitch); });
      weights += kWidth * pitch;
      unrolled<(kPixels - 1) * kStride + kWidth>([&](auto column) {
        const auto x = read<Floats>(input);
        input += pitch;
        unrolled<kWidth>([&](auto tap) {
          constexpr int kStart = decltype(column)::value - decltype(tap)::value;
          if constexpr (kStart >= 0 && kStart % kStride == 0 && kStart / kStride < kPixels) {
            sums[kStart / kStride] = multiply_add(x, taps[tap], sums[kStart / kStride]);
          }
        });
      });
    } else {
      for (int tap = 0; tap < work.window.kernel[1]; ++tap, weights += pitch) {
        const auto weight = read<Floats>(weights);
        unrolled<kPixels>([&](auto i) { sums[i] = multiply_add(read<Floats>(input + i * step), weight, sums[i]); });
        input += work.window.dilation[1] * pitch;
      }
    }
  }
  float* const output = work.sums + pixel * pitch + channel;
  unrolled<kPixels>([&](auto i) { write(output + i * pitch, sums[i]); });
}

template <int kWidth, int kStride>
void depthwise_row(const DepthwiseRow& work) {
  constexpr int kPixels = kDepthwiseOverrun;
  for (std::int64_t pixel = 0; pixel < work.pixels; pixel += kPixels) {
    for (std::int64_t channel = 0; channel < work.channels; channel += kLanes) {
      depthwise_pixels<kPixels, kWidth, kStride>(work, pixel, channel);
    }
  }
}

inline void depthwise(const DepthwiseRow& work) {
  const auto is = [&](int width, int stride) {
    return work.window.kernel[1] == width && work.window.stride[1] == stride && work.window.dilation[1] == 1;
  };
  if (is(3, 1)) return depthwise_row<3, 1>(work);
  if (is(3, 2)) return depthwise_row<3, 2>(work);
  if (is(5, 1)) return depthwise_row<5, 1>(work);
  if (is(5, 2)) return depthwise_row<5, 2>(work);
  if (is(7, 1)) return depthwise_row<7, 1>(work);
  depthwise_row<0, 0>(work);
}

}  // namespace
}  // namespace octile::cpu
