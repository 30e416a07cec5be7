#pragma once

// What the kernels for 8-bit depthwise layers share. A thread has one word of four channels.

#include "engine/cuda/kernels/arithmetic.cuh"
#include "engine/cuda/kernels/epilogue.cuh"

namespace octile::cuda {

/// From four pixels of four channels to four channels of four pixels.
OCTILE_DEVICE Words<4> transposed(uint32_t first, uint32_t second, uint32_t third, uint32_t fourth) {
  const uint32_t near_low = __byte_perm(first, second, 0x5140);
  const uint32_t near_high = __byte_perm(first, second, 0x7362);
  const uint32_t far_low = __byte_perm(third, fourth, 0x5140);
  const uint32_t far_high = __byte_perm(third, fourth, 0x7362);
  return {__byte_perm(near_low, far_low, 0x5410), __byte_perm(near_low, far_low, 0x7632),
          __byte_perm(near_high, far_high, 0x5410), __byte_perm(near_high, far_high, 0x7632)};
}

template <bool Levels, int Count>
OCTILE_DEVICE void finish_words(const Epilogue& epilogue, const ColumnPair (&columns)[2], const int (&sums)[Count][4],
                                const int (&pixels)[Count], int word) {
  float values[Count][4];
#pragma unroll
  for (int i = 0; i < Count * 4; ++i) {
    const ColumnPair& pair = columns[i % 4 / 2];
    values[i / 4][i % 4] = fmaf(static_cast<float>(sums[i / 4][i % 4]), pair.scales[i % 2], pair.biases[i % 2]);
  }
  if constexpr (Levels) {
    bend_into_levels(epilogue, values, epilogue.gains + word * 4);
    store_levels(epilogue, values, pixels, word * 4);
  } else {
    finish_runs(epilogue, values, pixels, word * 4);
  }
}

}  // namespace octile::cuda
