// The first layer of an image model in one kernel: conversion of the input, a convolution over at most four channels,
// and optionally 3x3 max pooling at stride 2. Only the image is read and only the pooled result is written.
//
// Patch     A block converts its part of the image into shared memory, four channels to a pixel. Four 8-bit channels
//           are one mma.sync register, so a thread reads its operands straight from the patch through a table of
//           offsets, and any window works.
// Strips    A warp walks down a strip of 16 convolution columns, two rows at a time.
// Pooling   Maxima are taken of the raw sums, which the epilogue maps monotonically, so a quarter as many values are
//           finished. A thread holds two columns of a window and gets the third from its neighbour.

#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/epilogue.cuh"
#include "engine/cuda/kernels/warp_multiply.cuh"

namespace octile::cuda {
namespace {

using Arguments = StemConvolution;

/// Writes four neighbouring pixels, given as [channel][pixel], to the patch.
OCTILE_DEVICE void store_quad(const View& patch, std::byte* memory, int quad, const float (&values)[4][4],
                              int channels) {
  if (patch.storage == Storage::Byte) {
    Words<4> words;
#pragma unroll
    for (int pixel = 0; pixel < 4; ++pixel) {
      float levels[4] = {};
#pragma unroll
      for (int channel = 0; channel < 3; ++channel) levels[channel] = exact_level(patch, values[channel][pixel]);
      if (channels == 4) levels[3] = exact_level(patch, values[3][pixel]);
      words.at[pixel] = pack_levels(levels) ^ patch.flip;
    }
    words_at<4>(memory + quad * 16) = words;
    return;
  }
  Words<8> words;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float pair[2] = {values[i % 2 * 2][i / 2], values[i % 2 * 2 + 1][i / 2]};
    words.at[i] = pack_halves(pair);
  }
  words_at<8>(memory + quad * 32) = words;
}

OCTILE_DEVICE Position quad_position(const Arguments& a, const Position& origin, int quad) {
  const int x = split_off(quad, a.patch_quads);
  return {origin.image, origin.y + quad, origin.x + 4 * x};
}

OCTILE_DEVICE void load_planar_patch(const Arguments& a, const Position& origin, std::byte* memory) {
  constexpr int kInFlight = 4;
  const int quads = a.patch_rows * static_cast<int>(a.patch_quads.value);
  for (int first = threadIdx.x; first < quads; first += kInFlight * blockDim.x) {
    Words<4> loaded[kInFlight][3] = {};
#pragma unroll
    for (int turn = 0; turn < kInFlight; ++turn) {
      const int quad = first + turn * static_cast<int>(blockDim.x);
      const Position at = quad_position(a, origin, quad);
      const float* source = reinterpret_cast<const float*>(a.source.view.data) + offset_of(a.source, at);
#pragma unroll
      for (int channel = 0; channel < 3; ++channel) {
        if (quad < quads && channel < a.source.channels && is_inside(a.source, at)) {
          loaded[turn][channel] = words_at<4>(source + channel * a.source.channel_stride);
        }
      }
    }
#pragma unroll
    for (int turn = 0; turn < kInFlight; ++turn) {
      float values[4][4] = {};
#pragma unroll
      for (int i = 0; i < 12; ++i) values[i / 4][i % 4] = __uint_as_float(loaded[turn][i / 4].at[i % 4]);
      const int quad = first + turn * static_cast<int>(blockDim.x);
      if (quad < quads) store_quad(a.patch, memory, quad, values, 3);
    }
  }
}

OCTILE_DEVICE void load_any_patch(const Arguments& a, const Position& origin, std::byte* memory) {
  for (int quad = threadIdx.x; quad < a.patch_rows * static_cast<int>(a.patch_quads.value); quad += blockDim.x) {
    Position at = quad_position(a, origin, quad);
    float values[4][4];
#pragma unroll
    for (int pixel = 0; pixel < 4; ++pixel, ++at.x) {
      float channels[4];
      load_run(a.source.view, offset_of(a.source, at), a.source.channel_stride,
               is_inside(a.source, at) ? a.source.channels : 0, channels);
#pragma unroll
      for (int channel = 0; channel < 4; ++channel) values[channel][pixel] = channels[channel];
    }
    store_quad(a.patch, memory, quad, values, a.source.channels);
  }
}

OCTILE_DEVICE int pixel_bytes(const Arguments& a) { return 4 * static_cast<int>(a.patch.storage); }

/// For each word of K, its distance from the window's corner; a thread's two words of a step lie together.
OCTILE_DEVICE void tabulate_offsets(const Arguments& a, int* offsets) {
  const int words_per_pixel = pixel_bytes(a) / 4;
  for (int word = threadIdx.x; word < a.steps * 8; word += blockDim.x) {
    int y = words_per_pixel == 1 ? word : word / 2;
    const int x = split_off(y, a.kernel_width);
    const int pixel = y * a.taps.dilation.y * 4 * static_cast<int>(a.patch_quads.value) + x * a.taps.dilation.x;
    offsets[word / 8 * 8 + word % 4 * 2 + word / 4 % 2] =
        y < a.taps.kernel.y ? (pixel * words_per_pixel + (word & (words_per_pixel - 1))) * 4 : 0;
  }
}

/// Sums for `Rows` convolution rows. `corners` are the windows of this thread's two pixels in each.
template <int Rows, int Columns>
OCTILE_DEVICE void convolve(const Arguments& a, const std::byte* memory, const int (&corners)[Rows][2],
                            int first_filter, Sums<Rows, Columns>& sums) {
  start_sums<Rows, Columns>(sums, a.initial_sums ? a.initial_sums + first_filter : nullptr);
  with_tensor_cores(a.multiplier, a.turing, [&]<typename Cores>(Cores /*tag*/) {
    const std::byte* weights = memory + a.weights_at + threadIdx.x % 32 * 16;
    const int2* offsets = reinterpret_cast<const int2*>(memory + a.offsets_at) + quad_lane();
    int2 offset = *offsets;
    int step = 0;
#pragma unroll 1
    do {
      Words<4> left[Rows];
#pragma unroll
      for (int i = 0; i < 4 * Rows; ++i) {
        left[i / 4].at[i % 4] = words_at<1>(memory + corners[i / 4][i % 2] + (i % 4 < 2 ? offset.x : offset.y)).at[0];
      }
      offset = offsets[++step * 4];
#pragma unroll
      for (int sixteen = 0; sixteen < Columns / 16; ++sixteen, weights += 512) {
        const Words<4> right = words_at<4>(weights);
#pragma unroll
        for (int i = 0; i < 2 * Rows; ++i) {
          Cores::multiply(&sums[i / 2][sixteen * 8 + i % 2 * 4], left[i / 2], &right.at[i % 2 * 2]);
        }
      }
    } while (step < a.steps);
  });
}

/// A block's share of the work.
struct Block {
  Position first;   ///< Output pixel.
  Position origin;  ///< Of the patch, in the source.
  int last_row;     ///< Exclusive.
  int first_filter;
};

/// The window of a convolution pixel, in the patch. Past the edges the nearest pixel repeats, which no maximum notices.
OCTILE_DEVICE int corner_of(const Arguments& a, const Block& block, int y, int x) {
  const Position at = under_tap({0, max(0, min(y, a.features.y - 1)), max(0, min(x, a.features.x - 1))}, a.taps, 0, 0);
  return ((at.y - block.origin.y) * 4 * static_cast<int>(a.patch_quads.value) + at.x - block.origin.x) * pixel_bytes(a);
}

OCTILE_DEVICE int output_pixel(const Arguments& a, const Block& block, int y, int x) {
  return y < block.last_row && x < a.output.x ? (block.first.image * a.output.y + y) * a.output.x + x : -1;
}

template <int Columns>
OCTILE_DEVICE void walk_strip(const Arguments& a, const Block& block, const std::byte* memory, int strip) {
  const int x = strip + static_cast<int>(threadIdx.x) % 32 / 4;
  Destination<2> to{.first_filter = block.first_filter,
                    .columns = reinterpret_cast<const ColumnPair*>(memory + a.columns_at)};
  for (int y = block.first.y; y < block.last_row; y += 2) {
    int corners[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      corners[i / 2][i % 2] = corner_of(a, block, y + i / 2, x + i % 2 * 8);
      to.pixels[i / 2][i % 2] = output_pixel(a, block, y + i / 2, x + i % 2 * 8);
    }
    Sums<2, Columns> sums;
    convolve<2, Columns>(a, memory, corners, block.first_filter, sums);
    finish_tile<2, Columns, false>(a.epilogue, sums, to);
  }
}

template <int Count>
OCTILE_DEVICE void order_float_sums(const Arguments& a, uint32_t* sums) {
  if (a.epilogue.integer_sums) return;
#pragma unroll
  for (int i = 0; i < Count; ++i) sums[i] = ordered_bits(sums[i]);
}

OCTILE_DEVICE uint32_t largest(uint32_t first, uint32_t second, uint32_t third) {
  return max(max(static_cast<int>(first), static_cast<int>(second)), static_cast<int>(third));
}

template <int Columns>
OCTILE_DEVICE void walk_pooled_strip(const Arguments& a, const Block& block, const std::byte* memory, int strip) {
  const int lane_row = static_cast<int>(threadIdx.x) % 32 / 4;
  const int x = strip + lane_row;
  const auto corner = [&](int y, int side) { return corner_of(a, block, y, 2 * x - 1 + side); };
  Destination<1> to{.pixels = {{-1, -1}},
                    .first_filter = block.first_filter,
                    .columns = reinterpret_cast<const ColumnPair*>(memory + a.columns_at)};
  Sums<1, Columns> above;
  convolve<1, Columns>(a, memory, {{corner(2 * block.first.y - 1, 0), corner(2 * block.first.y - 1, 1)}},
                       block.first_filter, above);
  order_float_sums<Columns / 2>(a, above[0]);
  for (int y = block.first.y; y < block.last_row; ++y) {
    Sums<2, Columns> sums;
    convolve<2, Columns>(a, memory,
                         {{corner(2 * y, 0), corner(2 * y, 1)}, {corner(2 * y + 1, 0), corner(2 * y + 1, 1)}},
                         block.first_filter, sums);
    order_float_sums<Columns>(a, sums[0]);
    Sums<1, Columns> pooled = {};
#pragma unroll
    for (int i = 0; i < Columns / 4; ++i) {
      const int left = i / 2 * 4 + i % 2;
      const uint32_t first = largest(above[0][left], sums[0][left], sums[1][left]);
      const uint32_t second = largest(above[0][left + 2], sums[0][left + 2], sums[1][left + 2]);
      pooled[0][left] = largest(first, second, __shfl_down_sync(kAllLanes, first, 4));
      above[0][left] = sums[1][left];
      above[0][left + 2] = sums[1][left + 2];
    }
    order_float_sums<Columns / 2>(a, pooled[0]);
    to.pixels[0][0] = lane_row < kStemPooledStripWidth ? output_pixel(a, block, y, x) : -1;
    finish_tile<1, Columns, false>(a.epilogue, pooled, to);
  }
}

template <int Columns, bool Pooled>
__global__ void __launch_bounds__(kStemMaxStrips * 32, Columns == 32 ? 3 : 2)
    stem(const __grid_constant__ Arguments a) {
  constexpr int kStripWidth = Pooled ? kStemPooledStripWidth : kStemStripWidth;
  extern __shared__ __align__(128) std::byte memory[];
  let_next_kernel_start();
  int index = static_cast<int>(blockIdx.x);
  const int filter_tile = split_off(index, a.filter_tiles);
  Block block{.first = locate(index, a.blocks), .first_filter = filter_tile * Columns};
  block.first.y *= a.block_rows;
  block.first.x *= static_cast<int>(blockDim.x) / 32 * kStripWidth;
  block.last_row = min(block.first.y + a.block_rows, a.output.y);
  const Position& first = block.first;
  block.origin = under_tap(Pooled ? Position{first.image, 2 * first.y - 1, 2 * first.x - 1} : first, a.taps, 0, 0);
  block.origin.x &= -4;

  const int weight_bytes = a.steps * Columns * 32;
  for (int at = threadIdx.x * 16; at < weight_bytes; at += blockDim.x * 16) {
    start_copy<16>(memory + a.weights_at + at, a.weights + filter_tile * weight_bytes + at);
  }
  if (threadIdx.x < Columns / 2) {
    start_copy<16>(memory + a.columns_at + threadIdx.x * 16, a.epilogue.columns + block.first_filter / 2 + threadIdx.x);
  }
  close_copy_group();
  tabulate_offsets(a, reinterpret_cast<int*>(memory + a.offsets_at));
  await_previous_kernel();
  if (a.planar_floats) {
    load_planar_patch(a, block.origin, memory);
  } else {
    load_any_patch(a, block.origin, memory);
  }
  await_copy_groups<0>();
  __syncthreads();

  const int strip = first.x + static_cast<int>(threadIdx.x) / 32 * kStripWidth;
  if (strip >= a.output.x) return;
  if constexpr (Pooled) {
    walk_pooled_strip<Columns>(a, block, memory, strip);
  } else {
    walk_strip<Columns>(a, block, memory, strip);
  }
}

}  // namespace

const void* stem_kernel(int variant) {
  void (*const kernels[])(Arguments) = {stem<32, false>, stem<64, false>, stem<32, true>, stem<64, true>};
  return reinterpret_cast<const void*>(kernels[variant]);
}

}  // namespace octile::cuda
