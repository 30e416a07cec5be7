// Convolution by mma.sync for layers that keep their image's size at stride 1, matrix products included. The kernel
// that gathers every tap apart is bound by L2's bandwidth on them. It needs Ampere or later.
//
// Band      A block loads its pixels and their neighbours once for all taps, as one stretch of the input. A tap is an
//           offset into it. A lane whose tap leaves the image points ldmatrix at a row of padding, in the same banks.
// Weights   They go straight to registers, a few steps ahead, and warps share them through L1. So a barrier is needed
//           only for each slice of the channels.
// Blocks    Persistent, and the next tile loads while this one is finished.
// Splits    Where tiles are few, warps divide the channels and add their sums up in shared memory.

#include <utility>

#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/epilogue.cuh"
#include "engine/cuda/kernels/warp_multiply.cuh"

namespace octile::cuda {
namespace {

using Arguments = BandConvolution;

/// Goes through the block's tiles, slice by slice.
struct Loader {
  int tile;
  int first_byte;  ///< Of the block's channels in a pixel.
  int slice = 0;
  int stage = 0;

  OCTILE_DEVICE void load_next(const Arguments& a, std::byte* memory) {
    const int piece = (static_cast<int>(threadIdx.x) & ((1 << a.piece_bits) - 1)) * 16;
    if (tile < a.row_tiles && piece < a.slice_bytes) {
      const int byte = first_byte + slice * a.slice_bytes + piece;
      const int bytes = max(0, min(16, a.channel_bytes - byte));
      const std::byte* source = a.input + (bytes > 0 ? byte : 0);
      std::byte* target = memory + stage * a.stage_bytes + piece;
      const int first = tile * a.tile_rows - a.lead;
#pragma unroll 2
      for (int row = threadIdx.x >> a.piece_bits; row < a.band_pixels; row += blockDim.x >> a.piece_bits) {
        const int pixel = max(0, min(first + row, a.positions.count - 1));
        start_partial_copy(target + row * a.row_bytes, source + static_cast<std::int64_t>(pixel) * a.pixel_bytes,
                           bytes);
      }
    }
    close_copy_group();
    stage = stage + 1 == a.stages ? 0 : stage + 1;
    if (++slice < a.slices) return;
    slice = 0;
    tile += static_cast<int>(gridDim.y);
  }
};

/// Along one axis, `bits` bits for each tap that lies in the image.
OCTILE_DEVICE uint32_t taps_along(int at, int length, int taps, const Divisor& dilation, int pad, int bits) {
  const int first = quotient(max(pad - at, 0) + static_cast<int>(dilation.value) - 1, dilation);
  const int end = min(taps, quotient(length - 1 - at + pad, dilation) + 1);
  return (1U << end * bits) - (1U << first * bits);
}

/// A bit for each tap of a pixel's window that lies in the image.
OCTILE_DEVICE uint32_t taps_inside(const Arguments& a, int pixel) {
  const Position at = locate(pixel, a.positions);
  const Taps& taps = a.taps;
  return taps_along(at.x, a.positions.width.value, taps.kernel.x, a.dilation_x, taps.pad.x, 1) * a.first_taps &
         taps_along(at.y, a.positions.height.value, taps.kernel.y, a.dilation_y, taps.pad.y, taps.kernel.x);
}

/// A warp's next steps of weights.
template <int Columns>
struct Weights {
  Words<4> ahead[kBandSliceSteps][Columns / 16];
  const uint4* next;
  int unread;

  OCTILE_DEVICE void load(int step) {
#pragma unroll
    for (int sixteen = 0; sixteen < Columns / 16; ++sixteen) {
      const uint4 words = __ldg(next + step * 2 * Columns + sixteen * 32);
      ahead[step][sixteen] = {words.x, words.y, words.z, words.w};
    }
  }
  OCTILE_DEVICE void advance() {
    next += kBandSliceSteps * 2 * Columns;
    unread -= kBandSliceSteps;
  }
  OCTILE_DEVICE void start(const Arguments& a, int column_tile, int split) {
    next = reinterpret_cast<const uint4*>(a.weights) +
           static_cast<std::int64_t>((column_tile << a.split_bits) + split) * a.steps * 2 * Columns + threadIdx.x % 32;
    unread = a.steps;
#pragma unroll
    for (int step = 0; step < kBandSliceSteps; ++step) load(step);
    advance();
  }
};

/// `corner` is where this lane's first window starts in shared memory.
template <typename Cores, int Stack, int Columns>
OCTILE_DEVICE void multiply_slice(const Arguments& a, const std::byte* memory, int corner,
                                  const uint32_t (&inside)[Stack], int steps, Weights<Columns>& weights,
                                  Sums<Stack, Columns>& sums) {
  const auto load_rows = [&](int block, int step) {
    const uint32_t place = a.places[step];
    const int at = corner + static_cast<int>(place / kBandMostTaps);
    const bool real = (inside[block] & 1U << place % kBandMostTaps) != 0;
    return load_matrices(memory + (real ? at + block * 16 * a.row_bytes : a.padding_at + (at & 0x70)));
  };
  Words<4> rows[Stack];
#pragma unroll
  for (int block = 0; block < Stack; ++block) rows[block] = load_rows(block, 0);
  const auto take_two_steps = [&](int first, int from) {
#pragma unroll
    for (int step = from; step < from + 2; ++step) {
#pragma unroll
      for (int block = 0; block < Stack; ++block) {
#pragma unroll
        for (int eight = 0; eight < Columns / 8; ++eight)
          Cores::multiply(&sums[block][eight * 4], rows[block], &weights.ahead[step][eight / 2].at[eight % 2 * 2]);
        rows[block] = load_rows(block, first + step + 1);
      }
      if (step < weights.unread) weights.load(step);
    }
  };
  int first = 0;
#pragma unroll 1
  for (; first + 2 < steps; first += kBandSliceSteps, weights.advance()) {
    take_two_steps(first, 0);
    take_two_steps(first, 2);
  }
  if (first < steps) take_two_steps(first, 0);
}

/// Leaves the totals with the first of the warps that share a tile. It overwrites the band.
template <int Count, bool Plain>
OCTILE_DEVICE void add_splits(const Arguments& a, std::byte* memory, uint32_t* sums) {
  const int thread = static_cast<int>(threadIdx.x);
#pragma unroll 1
  for (int half = blockDim.x / 2; half >= blockDim.x >> a.split_bits; half /= 2) {
    std::byte* slots = memory + (thread & (half - 1)) / 32 * Count * 128 + thread % 32 * 16;
    __syncthreads();
    if (thread >= half && thread < 2 * half) {
#pragma unroll
      for (int i = 0; i < Count; i += 4)
        words_at<4>(slots + i * 128) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    }
    __syncthreads();
    if (thread >= half) continue;
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      const Words<4> others = words_at<4>(slots + i * 128);
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        uint32_t& sum = sums[i + word];
        sum = Plain || a.epilogue.integer_sums
                  ? sum + others.at[word]
                  : __float_as_uint(__uint_as_float(sum) + __uint_as_float(others.at[word]));
      }
    }
  }
}

template <int Stack, int Columns, int MostWarps, bool Plain>
__global__ void __launch_bounds__(MostWarps * 32, 1) band_convolution(const __grid_constant__ Arguments a) {
  if constexpr (!kCompilingForTuring) {
    extern __shared__ __align__(128) std::byte memory[];
    let_next_kernel_start();
    const int thread = static_cast<int>(threadIdx.x);
    const int warp = __shfl_sync(kAllLanes, thread / 32, 0);
    const int split = warp >> (a.down_bits + a.across_bits);
    const int warp_row = (warp & ((1 << a.down_bits) - 1)) * Stack * 16;
    const int warp_column = (warp >> a.down_bits & ((1 << a.across_bits) - 1)) * Columns;
    const int first_filter = static_cast<int>(blockIdx.x) * Columns << a.across_bits;
    auto* columns = reinterpret_cast<ColumnPair*>(memory + a.columns_at);
    if (thread < Columns / 2 << a.across_bits)
      start_copy<16>(columns + thread, a.epilogue.columns + first_filter / 2 + thread);
    if (thread < 32) words_at<1>(memory + a.padding_at + thread * 4) = {a.padding};
    const auto destination = [&](int tile) {
      Destination<Stack> to{.first_filter = first_filter + warp_column,
                            .columns = columns + warp_column / 2,
                            .staging = memory + a.residual_at,
                            .thread = thread,
                            .threads = static_cast<int>(blockDim.x) >> a.split_bits};
      int first = tile * a.tile_rows + warp_row + thread % 32 / 4;
      asm volatile("" : "+r"(first));  // Or the pixels would stay in registers during the multiplication.
#pragma unroll
      for (int row = 0; row < 2 * Stack; ++row)
        to.pixels[row / 2][row % 2] = first + row * 8 < a.positions.count ? first + row * 8 : -1;
      return to;
    };

    Loader loader{static_cast<int>(blockIdx.y), first_channel(a.groups, first_filter) * a.element_bytes};
    int stage = 0;
#pragma unroll 1
    for (int tile = blockIdx.y; tile < a.row_tiles; tile += gridDim.y) {
      Weights<Columns> weights;
      weights.start(a, (first_filter + warp_column) / Columns, split);
      uint32_t inside[Stack];
#pragma unroll
      for (int block = 0; block < Stack; ++block)
        inside[block] = a.band_pixels == a.tile_rows
                            ? 1U
                            : taps_inside(a, tile * a.tile_rows + warp_row + block * 16 + thread % 16);
      Sums<Stack, Columns> sums = {};
      if (tile == blockIdx.y) {
        await_previous_kernel();
#pragma unroll 1
        for (int load = 1; load < a.stages; ++load) loader.load_next(a, memory);
      }
      const bool stages_residual = a.stages_residual && split == 0;
      if (stages_residual) stage_residual<Stack, Columns, Plain>(a.epilogue, destination(tile));
#pragma unroll 1
      for (int slice = 0; slice < a.slices; ++slice) {
        const int later_groups = a.stages - 2 + static_cast<int>(stages_residual && slice == 0);
        await_copy_groups<2>();
        if (later_groups < 2) await_copy_groups<1>();
        if (later_groups < 1) await_copy_groups<0>();
        __syncthreads();
        loader.load_next(a, memory);
        const int corner = stage * a.stage_bytes + (warp_row + thread % 16) * a.row_bytes + split * 32 + (thread & 16);
        stage = stage + 1 == a.stages ? 0 : stage + 1;
        with_tensor_cores<Plain>(a.multiplier, false, [&]<typename Cores>(Cores /*tag*/) {
          multiply_slice<Cores>(a, memory, corner, inside, min(a.slice_steps, a.steps - slice * a.slice_steps), weights,
                                sums);
        });
      }
      add_splits<Stack * Columns / 2, Plain>(a, memory, sums[0]);
      if (split > 0) return;
      if (stages_residual) await_copy_groups<1>();
      finish_tile<Stack, Columns, Plain>(a.epilogue, sums, destination(tile));
    }
  }
}

template <bool Plain, std::size_t... Tiles>
const void* kernel_of(int tile, std::index_sequence<Tiles...> /*all*/) {
  const void* const kernels[] = {reinterpret_cast<const void*>(
      band_convolution<kBandTiles[Tiles].stack, kBandTiles[Tiles].columns, kBandTiles[Tiles].most_warps, Plain>)...};
  return kernels[tile];
}

}  // namespace

const void* band_convolution_kernel(int tile, bool plain) {
  constexpr auto kAll = std::make_index_sequence<std::size(kBandTiles)>();
  return plain ? kernel_of<true>(tile, kAll) : kernel_of<false>(tile, kAll);
}

}  // namespace octile::cuda
