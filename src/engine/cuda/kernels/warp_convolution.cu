// Convolution by mma.sync as an implicit GEMM: M = output pixels, N = filters, K = taps * channels. It is the main
// kernel of Turing, Ampere and Ada. Hopper uses it for FP32 and for inputs with a zero point.
//
// Loading   Threads gather 16-byte pieces with cp.async (plain loads on Turing), so any window, group size and padding
//           value works, and K is padded per tap only to 16 bytes.
// Layout    Rows of 64 bytes in shared memory, their pieces swizzled so that ldmatrix meets no bank conflict.
// FP32      Ordinary multiply-adds into the same accumulator layout. TF32 would not be FP32.

#include <utility>

#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/epilogue.cuh"
#include "engine/cuda/kernels/warp_multiply.cuh"

namespace octile::cuda {
namespace {

using Arguments = WarpConvolution;

constexpr int kRowsPerPass = kWarpTileThreads / 4;

OCTILE_DEVICE int piece_offset(int row, int piece) { return row * kWarpSliceBytes + (piece ^ (row / 2 % 4)) * 16; }

/// Copies `bytes` of a piece and fills the rest with zeros.
OCTILE_DEVICE void copy_piece(std::byte* shared, const std::byte* global, int bytes, bool turing) {
#if __CUDA_ARCH__ >= 800
  if (!turing) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global), "r"(bytes)
                 : "memory");
    return;
  }
#endif
  words_at<4>(shared) = bytes == 16 ? words_at<4>(global) : Words<4>{};
#pragma unroll 1
  for (int i = 0; i < bytes % 16; ++i) shared[i] = global[i];
}

/// The pixels and filters that one thread copies, a piece of each for every slice.
template <int Rows, int Filters>
struct Gatherer {
  Position corners[Rows / kRowsPerPass];  ///< `image` holds the corner's offset in elements.
  const std::byte* input;
  const std::byte* weights;
  int channel_bytes;  ///< From the tile's first channel to the last of the input.

  OCTILE_DEVICE Gatherer(const Arguments& a, int first_pixel, int first_filter) {
    const int row = static_cast<int>(threadIdx.x) / 4;
#pragma unroll
    for (int pass = 0; pass < Rows / kRowsPerPass; ++pass) {
      const int pixel = min(first_pixel + row + pass * kRowsPerPass, a.positions.count - 1);
      corners[pass] = under_tap(locate(pixel, a.positions), a.taps, 0, 0);
      corners[pass].image = offset_of(a.input, corners[pass]);
    }
    const int channel = first_channel(a.groups, first_filter);
    input = address_of(a.input.view, channel);
    channel_bytes = (a.input.channels - channel) * static_cast<int>(a.input.view.storage);
    weights = a.weights + static_cast<std::int64_t>(first_filter + row) * a.slices * kWarpSliceBytes + quad_lane() * 16;
  }

  OCTILE_DEVICE void load_weights(const Arguments& a, int slice, std::byte* stage) const {
#pragma unroll
    for (int pass = 0; pass < Filters / kRowsPerPass; ++pass) {
      copy_piece(stage + piece_offset(threadIdx.x / 4, quad_lane()) + (Rows + pass * kRowsPerPass) * kWarpSliceBytes,
                 weights + (pass * kRowsPerPass * a.slices + slice) * kWarpSliceBytes, 16, a.turing);
    }
  }

  OCTILE_DEVICE void load_input(const Arguments& a, int slice, std::byte* stage) const {
    int y = slice * 4 + quad_lane();
    const int byte = split_off(y, a.pieces_per_tap) * 16;
    const int x = split_off(y, a.kernel_width) * a.taps.dilation.x;
    const int bytes = y < a.taps.kernel.y ? max(0, min(16, channel_bytes - byte)) : 0;
    y *= a.taps.dilation.y;
    const int tap = y * a.input.row_stride + x * a.input.column_stride;
#pragma unroll
    for (int pass = 0; pass < Rows / kRowsPerPass; ++pass) {
      std::byte* piece = stage + piece_offset(threadIdx.x / 4, quad_lane()) + pass * kRowsPerPass * kWarpSliceBytes;
      const Position& corner = corners[pass];
      const bool inside = bytes > 0 && is_inside(a.input, {0, corner.y + y, corner.x + x});
      if (inside) {
        const std::int64_t offset =
            static_cast<std::int64_t>(corner.image + tap) * static_cast<int>(a.input.view.storage);
        copy_piece(piece, input + offset + byte, bytes, a.turing);
      } else {
        words_at<4>(piece) = {a.padding, a.padding, a.padding, a.padding};
      }
    }
  }
};

template <int Stack, int Columns, typename Cores>
OCTILE_DEVICE void multiply_slice(Sums<Stack, Columns>& sums, const std::byte* rows, const std::byte* filters) {
  const int lane = static_cast<int>(threadIdx.x) % 32;
#pragma unroll
  for (int piece = 0; piece < 4; piece += 2) {
    Words<4> left[Stack];
#pragma unroll
    for (int block = 0; block < Stack; ++block) {
      left[block] = load_matrices(rows + piece_offset(lane % 16, piece + lane / 16) + block * 16 * kWarpSliceBytes);
    }
#pragma unroll
    for (int sixteen = 0; sixteen < Columns / 16; ++sixteen) {
      const Words<4> right = load_matrices(filters + piece_offset(lane % 8 + lane / 16 * 8, piece + lane / 8 % 2) +
                                           sixteen * 16 * kWarpSliceBytes);
#pragma unroll
      for (int i = 0; i < 2 * Stack; ++i) {
        Cores::multiply(&sums[i / 2][sixteen * 8 + i % 2 * 4], left[i / 2], &right.at[i % 2 * 2]);
      }
    }
  }
}

template <int Stack, int Columns>
OCTILE_DEVICE void multiply_float_slice(Sums<Stack, Columns>& sums, const std::byte* rows, const std::byte* filters) {
#pragma unroll 1
  for (int piece = 0; piece < 4; ++piece) {
    float4 left[2 * Stack];
#pragma unroll
    for (int row = 0; row < 2 * Stack; ++row) {
      left[row] = *reinterpret_cast<const float4*>(rows + piece_offset(threadIdx.x % 32 / 4, piece) +
                                                   row * 8 * kWarpSliceBytes);
    }
#pragma unroll
    for (int column = 0; column < Columns / 4; ++column) {
      const float4 right = *reinterpret_cast<const float4*>(filters + piece_offset(quad_lane() * 2, piece) +
                                                            (column / 2 * 8 + column % 2) * kWarpSliceBytes);
#pragma unroll
      for (int row = 0; row < 2 * Stack; ++row) {
        uint32_t& sum = sums[row / 2][column / 2 * 4 + row % 2 * 2 + column % 2];
        const float half = fmaf(left[row].y, right.y, fmaf(left[row].x, right.x, __uint_as_float(sum)));
        sum = __float_as_uint(fmaf(left[row].w, right.w, fmaf(left[row].z, right.z, half)));
      }
    }
  }
}

template <int Stack, int Columns, int Across>
__global__ void __launch_bounds__(kWarpTileThreads, Stack* Columns > 128   ? 2
                                                    : Stack * Columns > 64 ? 3
                                                                           : 5)
    warp_convolution(const __grid_constant__ Arguments a) {
  constexpr int kRows = 4 / Across * Stack * 16;
  constexpr int kFilters = Across * Columns;
  constexpr int kStageBytes = (kRows + kFilters) * kWarpSliceBytes;
  extern __shared__ __align__(128) std::byte memory[];
  let_next_kernel_start();
  auto* columns = reinterpret_cast<ColumnPair*>(memory + min(a.slices, kWarpStages) * kStageBytes);
  int row_tile = static_cast<int>(blockIdx.x);
  const int first_filter = split_off(row_tile, a.filter_tiles) * kFilters;
  const int warp = static_cast<int>(threadIdx.x) / 32;
  const int warp_row = warp / Across * Stack * 16;
  const int warp_column = warp % Across * Columns;

  const Gatherer<kRows, kFilters> gatherer(a, row_tile * kRows, first_filter);
  const int ahead = min(a.slices, kWarpStages - 1);
#pragma unroll 1
  for (int slice = 0; slice < ahead; ++slice) gatherer.load_weights(a, slice, memory + slice * kStageBytes);
  copy_columns(a.epilogue, first_filter, kFilters, columns);
  Sums<Stack, Columns> sums;
  start_sums<Stack, Columns>(sums, a.initial_sums ? a.initial_sums + first_filter + warp_column : nullptr);
  Destination<Stack> to{.first_filter = first_filter + warp_column,
                        .columns = columns + warp_column / 2,
                        .staging = reinterpret_cast<std::byte*>(columns + kFilters / 2),
                        .thread = static_cast<int>(threadIdx.x),
                        .threads = kWarpTileThreads};
#pragma unroll
  for (int row = 0; row < 2 * Stack; ++row) {
    const int pixel = row_tile * kRows + warp_row + row * 8 + static_cast<int>(threadIdx.x) % 32 / 4;
    to.pixels[row / 2][row % 2] = pixel < a.positions.count ? pixel : -1;
  }

  await_previous_kernel();
  stage_residual<Stack, Columns>(a.epilogue, to);
#pragma unroll 1
  for (int slice = 0; slice < kWarpStages - 1; ++slice) {
    if (slice < ahead) gatherer.load_input(a, slice, memory + slice * kStageBytes);
    close_copy_group();
  }
#pragma unroll 1
  for (int slice = 0; slice < a.slices; ++slice) {
    await_copy_groups<kWarpStages - 2>();
    __syncthreads();
    if (const int next = slice + kWarpStages - 1; next < a.slices) {
      gatherer.load_input(a, next, memory + next % kWarpStages * kStageBytes);
      gatherer.load_weights(a, next, memory + next % kWarpStages * kStageBytes);
    }
    close_copy_group();
    const std::byte* stage = memory + slice % kWarpStages * kStageBytes;
    const std::byte* rows = stage + warp_row * kWarpSliceBytes;
    const std::byte* filters = stage + (kRows + warp_column) * kWarpSliceBytes;
    if (Stack <= kWarpFloatStack && a.multiplier == Multiplier::Float) {
      multiply_float_slice<Stack, Columns>(sums, rows, filters);
    } else {
      with_tensor_cores(a.multiplier, a.turing, [&]<typename Cores>(Cores /*tag*/) {
        multiply_slice<Stack, Columns, Cores>(sums, rows, filters);
      });
    }
  }
  finish_tile<Stack, Columns>(a.epilogue, sums, to);
}

template <std::size_t... Tiles>
const void* kernel_of(int tile, std::index_sequence<Tiles...> /*all*/) {
  const void* const kernels[] = {reinterpret_cast<const void*>(
      warp_convolution<kWarpTiles[Tiles].stack, kWarpTiles[Tiles].columns, kWarpTiles[Tiles].across>)...};
  return kernels[tile];
}

}  // namespace

const void* warp_convolution_kernel(int tile) {
  return kernel_of(tile, std::make_index_sequence<std::size(kWarpTiles)>());
}

}  // namespace octile::cuda
