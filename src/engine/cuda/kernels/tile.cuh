#pragma once

// A thread's share of a tensor-core tile.
//
// mma.sync and wgmma leave a thread with two rows, and two of every eight columns, of each block of its tile. The
// weights' packing order turns those columns into runs of neighbouring filters, and four threads into whole sectors.

#include "engine/cuda/kernels/basics.cuh"

namespace octile::cuda {

/// Int32 or Float32 bits: [block][eight columns][row][column].
template <int Stack, int Columns>
using Sums = uint32_t[Stack][Columns / 2];

/// Where a thread's share of a tile goes.
template <int Stack>
struct Destination {
  int pixels[Stack][2];          ///< Negative for a row that is not an output.
  int first_filter;              ///< Of the tile.
  const ColumnPair* columns;     ///< The tile's, in shared memory.
  std::byte* staging;            ///< The residual's place in shared memory: [run][thread].
  int thread, threads;           ///< Among those that share `staging`.
  const float* gains = nullptr;  ///< The tile's, if the kernel has a copy in shared memory.
};

OCTILE_DEVICE int quad_lane() { return static_cast<int>(threadIdx.x % 4); }

/// A pixel's own grid; see Epilogue::row_grids.
struct RowGrid {
  float step, first;

  OCTILE_DEVICE float real_sum(uint32_t sum, float weight_sum) const {
    return fmaf(static_cast<float>(static_cast<int>(sum)), step, first * weight_sum);
  }
};

OCTILE_DEVICE RowGrid grid_of_row(const Epilogue& epilogue, int pixel) {
  const float* grid = epilogue.row_grids + max(pixel, 0) * epilogue.row_grids_pitch;
  return {grid[0], grid[1]};
}

/// Those of a thread's `pair` of columns in the tile that starts at `first_filter`.
OCTILE_DEVICE float2 weight_sums_of(const Epilogue& epilogue, int first_filter, int pair) {
  return __ldg(reinterpret_cast<const float2*>(epilogue.weight_sums + first_filter) + pair * 4 + quad_lane());
}

/// Zeroes the sums, or starts them at `initial`, which is indexed by the tile's columns.
template <int Stack, int Columns>
OCTILE_DEVICE void start_sums(Sums<Stack, Columns>& sums, const std::int32_t* initial) {
#pragma unroll
  for (int eight = 0; eight < Columns / 8; ++eight) {
    Words<2> pair{};
    if (initial != nullptr) pair = words_at<2>(initial + eight * 8 + quad_lane() * 2);
#pragma unroll
    for (int i = 0; i < 4 * Stack; ++i) sums[i / 4][eight * 4 + i % 4] = pair.at[i % 2];
  }
}

}  // namespace octile::cuda
