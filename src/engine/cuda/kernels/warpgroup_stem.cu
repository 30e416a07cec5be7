// The stem of stem.cu on sm_90a, for its usual form: planar floats, 8-bit products at stride 2, and pooling.
//
// Windows   In a row of the patch, the windows of every second convolution column start 16 bytes apart. That is how
//           wgmma wants the rows of an unswizzled matrix, so it reads them where they lie, overlapping. The columns
//           in between start 8 bytes later, and have a copy of the patch that is shifted by as much.
// Pooling   Of each eight such rows the last is also the first of the next eight, so that a thread finds the third
//           column of its maximum in its own warp.
// Ring      A block walks down the image. While one row is multiplied, it converts the next and loads a third.

#include "engine/cuda/kernels/entry_points.h"

#ifdef OCTILE_WITHOUT_HOPPER
const void* octile::cuda::warpgroup_stem_kernel(int /*columns*/, const Epilogue& /*epilogue*/) { return nullptr; }
#else

#include <climits>

#include "engine/cuda/kernels/epilogue.cuh"
#include "engine/cuda/kernels/hopper.cuh"

namespace octile::cuda {
namespace {

using Arguments = WarpgroupStem;

constexpr int kTurnsAhead = 4;  ///< That L2 is asked for.

/// Four neighbouring pixels, in one of the two rows that a turn loads.
struct Quad {
  int offset;  ///< In the source.
  int y;
  bool inside;  ///< Across the image.
  Words<4> channels[3];

  OCTILE_DEVICE const float* source(const Arguments& a, int channel, int turns) const {
    return reinterpret_cast<const float*>(a.source.view.data) +
           (offset + channel * a.source.channel_stride + 2 * turns * a.source.row_stride);
  }
  OCTILE_DEVICE void prefetch(const Arguments& a, int turns) const {
#pragma unroll
    for (int channel = 0; channel < 3; ++channel) {
      if (inside && is_inside(y + 2 * turns, a.source.height) && channel < a.source.channels)
        fetch_to_l2(source(a, channel, turns));
    }
  }
  OCTILE_DEVICE void load_next(const Arguments& a) {
#pragma unroll
    for (int channel = 0; channel < 3; ++channel) {
      channels[channel] = {};
      if (inside && is_inside(y, a.source.height) && channel < a.source.channels)
        channels[channel] = words_at<4>(source(a, channel, 0));
    }
    y += 2;
    offset += 2 * a.source.row_stride;
  }
  OCTILE_DEVICE void store(const Arguments& a, std::byte* place) const {
    uint32_t pixels[4];
#pragma unroll
    for (int pixel = 0; pixel < 4; ++pixel) {
      float levels[4] = {};
#pragma unroll
      for (int channel = 0; channel < 3; ++channel)
        levels[channel] = exact_level(a.patch, __uint_as_float(channels[channel].at[pixel]));
      pixels[pixel] = pack_levels(levels) ^ a.patch.flip;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      words_at<2>(place + i / 2 * (kStemRowBytes - 8) + i % 2 * 8) = {pixels[i % 2 * 2], pixels[i % 2 * 2 + 1]};
  }
};

OCTILE_DEVICE std::uint64_t describe_windows(uint32_t sixteenths) {
  return std::uint64_t{kStemPooledStripWidth} << 32 | 1U << 16 | sixteenths;
}

/// For the convolution columns 2x - 1 and 2x of one row. Addresses are in units of 16 bytes.
template <Multiplier Type, int Columns>
OCTILE_DEVICE void start_row(const Arguments& a, uint32_t patch, int first_row, uint32_t weights,
                             Sums<2, Columns>& sums) {
  int y = 0;
#pragma unroll 1
  do {
    const uint32_t row = patch + ((first_row + y) & (kStemRingRows - 1)) * (2 * kStemRowBytes / 16);
    open_multiplies();
#pragma unroll
    for (int side = 0; side < 2; ++side)
      start_multiply<Type, Columns>(sums[side], describe_windows(row + side * kStemRowBytes / 16),
                                    describe_rows<32>(weights), y);
    close_multiplies();
    weights += 2 * Columns;
  } while (++y < a.kernel_height);
}

/// Leaves the maxima of the three columns in `sums[0]`. Those outside a row of that `width` do not count.
template <int Columns>
OCTILE_DEVICE void pool_across(int x, int width, Sums<2, Columns>& sums) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int column = 2 * (x + half * kStemPooledStripWidth) - 1;
    if (column >= 0 && column + 1 < width) continue;
#pragma unroll
    for (int i = 0; i < Columns / 4; ++i) {
      const int at = i / 2 * 4 + half * 2 + i % 2;
      if (!is_inside(column, width)) sums[0][at] = INT_MIN;
      if (column + 1 >= width) sums[1][at] = INT_MIN;
    }
  }
#pragma unroll
  for (int i = 0; i < Columns / 2; ++i)
    sums[0][i] = __vimax3_s32(sums[0][i], sums[1][i], __shfl_down_sync(kAllLanes, sums[0][i], 4));
}

template <int Columns, bool Plain>
__global__ void __launch_bounds__(128, kStemWarpgroups) warpgroup_stem(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) std::byte memory[];
  let_next_kernel_start();
  const int thread = static_cast<int>(threadIdx.x);
  int index = static_cast<int>(blockIdx.x);
  const int first_filter = split_off(index, a.filter_tiles) * Columns;
  Position first = locate(index, a.blocks);
  first.y *= a.block_rows;
  first.x *= kStemWarpgroupWidth;

  const int weight_bytes = a.kernel_height * Columns * 32;
  for (int at = thread * 16; at < weight_bytes; at += 128 * 16)
    start_copy<16>(memory + at, a.weights + first_filter / Columns * weight_bytes + at);
  if (thread < Columns / 2)
    start_copy<16>(memory + a.columns_at + thread * 16, a.epilogue.columns + first_filter / 2 + thread);
  close_copy_group();

  const int first_row = max(2 * first.y - 1, 0);  // Of the convolution.
  const int end_row = 2 * min(first.y + a.block_rows, a.output.y);
  const int left = 4 * first.x - 2 - a.pad.x;
  const Position corner{first.image, 2 * first_row - a.pad.y + thread / 64, (left & -4) + thread % 64 * 4};
  Quad quad{offset_of(a.source, corner), corner.y,
            thread % 64 < kStemWarpgroupWidth + 3 && is_inside(corner.x, a.source.width)};
  std::byte* place = memory + a.patch_at + thread / 64 * 2 * kStemRowBytes + (corner.x - left) * 4;
  int stored = 0;
  const auto advance = [&] {
    quad.store(a, place + (stored & (kStemRingRows - 1)) * 2 * kStemRowBytes);
    stored += 2;
    publish_to_copy_engine();  // It would wait for the loads too.
    quad.prefetch(a, kTurnsAhead);
    quad.load_next(a);
  };
  await_previous_kernel();
#pragma unroll
  for (int turn = 1; turn <= kTurnsAhead; ++turn) quad.prefetch(a, turn);
  quad.load_next(a);
  await_copy_groups<0>();
#pragma unroll 1
  while (stored < a.kernel_height) advance();

  const int x = first.x + thread / 32 * 2 * kStemPooledStripWidth + thread % 32 / 4;
  const uint32_t shared = shared_address(memory) / 16;
  Destination<1> to{.first_filter = first_filter,
                    .columns = reinterpret_cast<const ColumnPair*>(memory + a.columns_at)};
  Sums<2, Columns> sums = {};
  int above[Columns / 2];
  for (int& most : above) most = INT_MIN;
#pragma unroll 1
  for (int row = first_row; row < end_row; ++row) {
    __syncthreads();
    pin_registers<Columns>(sums[0]);
    if (a.multiplier == Multiplier::UInt8) {
      start_row<Multiplier::UInt8, Columns>(a, shared + a.patch_at / 16, 2 * (row - first_row), shared, sums);
      advance();
      await_multiplies<0>();
    } else {
      start_row<Multiplier::Int8, Columns>(a, shared + a.patch_at / 16, 2 * (row - first_row), shared, sums);
      advance();
      await_multiplies<0>();
    }
    pin_registers<Columns>(sums[0]);
    pool_across<Columns>(x, row < a.features.y ? a.features.x : 0, sums);
    if (row % 2 == 0 || row < 2 * first.y) {
#pragma unroll
      for (int i = 0; i < Columns / 2; ++i) above[i] = max(above[i], static_cast<int>(sums[0][i]));
      continue;
    }
    Sums<1, Columns> pooled;
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i) {
      pooled[0][i] = max(above[i], static_cast<int>(sums[0][i]));
      above[i] = static_cast<int>(sums[0][i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = x + half * kStemPooledStripWidth;
      const bool real = thread % 32 / 4 < kStemPooledStripWidth && column < a.output.x;
      to.pixels[0][half] = real ? (first.image * a.output.y + row / 2) * a.output.x + column : -1;
    }
    finish_tile<1, Columns, Plain>(a.epilogue, pooled, to);
  }
}

}  // namespace

const void* warpgroup_stem_kernel(int columns, const Epilogue& epilogue) {
  if (is_plain(epilogue))
    return reinterpret_cast<const void*>(columns == 64 ? warpgroup_stem<64, true> : warpgroup_stem<32, true>);
  return reinterpret_cast<const void*>(columns == 64 ? warpgroup_stem<64, false> : warpgroup_stem<32, false>);
}

}  // namespace octile::cuda

#endif
