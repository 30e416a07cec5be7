// Convolution by mma.sync as an implicit GEMM: M = output pixels, N = filters, K = taps * channels. It is the main
// kernel of Turing, and shares Ampere and Ada with band_convolution.cu. Hopper uses it for FP32 and for padded inputs
// with a zero point.
//
// Loading   Threads gather 16-byte pieces with cp.async (plain loads on Turing), so any window, group size and padding
//           value works, and K is padded per tap only to 16 bytes. Padding is copied from a table, because a branch for
//           each piece took longer than the multiplications.
// Layout    Rows of 128 bytes in shared memory, their pieces swizzled so that ldmatrix meets no bank conflict.
// FP32      Three TF32 products of split operands where the tensor cores are that much quicker, and else ordinary
//           multiply-adds into the same accumulator layout.

#include <utility>

#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/epilogue.cuh"
#include "engine/cuda/kernels/warp_multiply.cuh"

namespace octile::cuda {
namespace {

using Arguments = WarpConvolution;

constexpr int kPieces = kWarpSliceBytes / 16;
constexpr int kRowsPerPass = kWarpTileThreads / kPieces;
constexpr int kPassBytes = kRowsPerPass * kWarpSliceBytes;

OCTILE_DEVICE int piece_offset(int row, int piece) { return row * kWarpSliceBytes + (piece ^ (row % kPieces)) * 16; }

/// Copies `bytes` of each piece and fills the rest with zeros.
template <bool Turing, int Count>
OCTILE_DEVICE void copy_pieces(std::byte* shared, const std::byte* const (&sources)[Count], int bytes) {
  if constexpr (Turing) {
    Words<4> pieces[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) pieces[i] = words_at<4>(sources[i]);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
#pragma unroll
      for (int word = 0; word < 4; ++word) pieces[i].at[word] &= __funnelshift_lc(~0U, 0, 8 * max(bytes - 4 * word, 0));
      words_at<4>(shared + i * kPassBytes) = pieces[i];
    }
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) start_partial_copy(shared + i * kPassBytes, sources[i], bytes);
  }
}

/// The pixels and filters that one thread copies, a piece of each for every slice.
template <int Rows, int Filters>
struct Gatherer {
  int offsets[Rows / kRowsPerPass];  ///< Of each window's corner, in elements.
  Extent corners[Rows / kRowsPerPass];
  const std::byte* input;
  const std::byte* weights;
  const std::byte* padding;
  int channel_bytes;  ///< From the tile's first channel to the last of the input.

  OCTILE_DEVICE Gatherer(const Arguments& a, int first_pixel, int first_filter) {
    const int row = static_cast<int>(threadIdx.x) / kPieces;
#pragma unroll
    for (int pass = 0; pass < Rows / kRowsPerPass; ++pass) {
      const int pixel = min(first_pixel + row + pass * kRowsPerPass, a.positions.count - 1);
      const Position corner = under_tap(locate(pixel, a.positions), a.taps, 0, 0);
      offsets[pass] = offset_of(a.input, corner);
      corners[pass] = {corner.y, corner.x};
    }
    const int channel = first_channel(a.groups, first_filter);
    padding = a.padding + thread_number() % (kPaddingBytes / 16U) * 16;
    input = address_of(a.input.view, channel);
    channel_bytes = (a.input.channels - channel) * static_cast<int>(a.input.view.storage);
    weights = a.weights + static_cast<std::int64_t>(first_filter + row) * a.slices * kWarpSliceBytes +
              threadIdx.x % kPieces * 16;
  }

  template <bool Turing>
  OCTILE_DEVICE void load_as(const Arguments& a, int slice, std::byte* stage) const {
    const int piece = slice * kPieces + static_cast<int>(threadIdx.x) % kPieces;
    if (piece >= 2 * a.steps) return;
    std::byte* target = stage + piece_offset(threadIdx.x / kPieces, threadIdx.x % kPieces);
    int y = piece;
    const int byte = split_off(y, a.pieces_per_tap) * 16;
    const int x = split_off(y, a.kernel_width) * a.taps.dilation.x;
    const int bytes = y < a.taps.kernel.y ? max(0, min(16, channel_bytes - byte)) : 0;
    y *= a.taps.dilation.y;
    const std::byte* tap = input + byte +
                           static_cast<std::int64_t>(y * a.input.row_stride + x * a.input.column_stride) *
                               static_cast<int>(a.input.view.storage);
    const std::byte* pixels[Rows / kRowsPerPass];
#pragma unroll
    for (int pass = 0; pass < Rows / kRowsPerPass; ++pass) {
      const bool wanted =
          (bytes > 0) & is_inside(corners[pass].y + y, a.input.height) & is_inside(corners[pass].x + x, a.input.width);
      const std::byte* pixel = tap + static_cast<std::int64_t>(offsets[pass]) * static_cast<int>(a.input.view.storage);
      pixels[pass] = wanted ? pixel : padding;
    }
    const std::byte* filters[Filters / kRowsPerPass];
#pragma unroll
    for (int pass = 0; pass < Filters / kRowsPerPass; ++pass)
      filters[pass] = weights + (pass * kRowsPerPass * a.slices + slice) * kWarpSliceBytes;
    copy_pieces<Turing>(target, pixels, bytes);
    copy_pieces<Turing>(target + Rows * kWarpSliceBytes, filters, 16);
  }

  OCTILE_DEVICE void load(const Arguments& a, bool turing, int slice, std::byte* stage) const {
    if constexpr (!kCompilingForTuring) {
      if (!turing) return load_as<false>(a, slice, stage);
    }
    load_as<true>(a, slice, stage);
  }
};

/// A step's registers, loaded while the step before it is multiplied.
template <int Stack, int Columns>
struct Fragments {
  Words<4> left[Stack];
  Words<4> right[Columns / 16];

  OCTILE_DEVICE Fragments(const std::byte* rows, const std::byte* filters, int step) {
    const int lane = static_cast<int>(threadIdx.x) % 32;
#pragma unroll
    for (int block = 0; block < Stack; ++block) {
      left[block] = load_matrices(rows + piece_offset(lane % 16, 2 * step + lane / 16) + block * 16 * kWarpSliceBytes);
    }
#pragma unroll
    for (int sixteen = 0; sixteen < Columns / 16; ++sixteen) {
      right[sixteen] = load_matrices(filters + piece_offset(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2) +
                                     sixteen * 16 * kWarpSliceBytes);
    }
  }

  template <typename Cores>
  OCTILE_DEVICE void multiply(Sums<Stack, Columns>& sums) const {
#pragma unroll
    for (int i = 0; i < Stack * Columns / 8; ++i) {
      const int eight = i / Stack;
      Cores::multiply(&sums[i % Stack][eight * 4], left[i % Stack], &right[eight / 2].at[eight % 2 * 2]);
    }
  }
};

template <int Stack, int Columns, typename Cores>
OCTILE_DEVICE void multiply_slice(Sums<Stack, Columns>& sums, const std::byte* rows, const std::byte* filters,
                                  int steps) {
  Fragments<Stack, Columns> next(rows, filters, 0);
#pragma unroll
  for (int step = 0; step < kPieces / 2; ++step) {
    const Fragments<Stack, Columns> now = next;
    if (step + 1 < kPieces / 2) next = {rows, filters, step + 1};
    now.template multiply<Cores>(sums);
    if (step + 1 == steps) return;
  }
}

template <int Stack, int Columns>
OCTILE_DEVICE void multiply_split_slice(Sums<Stack, Columns>& sums, const std::byte* rows, const std::byte* filters,
                                        int steps) {
#pragma unroll 1
  for (int step = 0; step < min(steps, kPieces / 2); ++step)
    Fragments<Stack, Columns>(rows, filters, step).template multiply<TensorCores<Multiplier::Float, false>>(sums);
}

template <int Stack, int Columns>
OCTILE_DEVICE void multiply_float_slice(Sums<Stack, Columns>& sums, const std::byte* rows, const std::byte* filters,
                                        int steps) {
#pragma unroll 1
  for (int piece = 0; piece < min(2 * steps, kPieces); ++piece) {
    float4 left[2 * Stack];
#pragma unroll
    for (int row = 0; row < 2 * Stack; ++row) {
      left[row] = *reinterpret_cast<const float4*>(rows + piece_offset(threadIdx.x % 32 / 4, piece) +
                                                   row * 8 * kWarpSliceBytes);
    }
#pragma unroll
    for (int column = 0; column < Columns / 4; ++column) {
      const float4 right = *reinterpret_cast<const float4*>(
          filters + piece_offset(quad_lane() * 2 + column % 2, piece) + column / 2 * 8 * kWarpSliceBytes);
#pragma unroll
      for (int row = 0; row < 2 * Stack; ++row) {
        uint32_t& sum = sums[row / 2][column / 2 * 4 + row % 2 * 2 + column % 2];
        const float half = fmaf(left[row].y, right.y, fmaf(left[row].x, right.x, __uint_as_float(sum)));
        sum = __float_as_uint(fmaf(left[row].w, right.w, fmaf(left[row].z, right.z, half)));
      }
    }
  }
}

template <int Stack, int Columns, int Across, bool Plain>
__global__ void __launch_bounds__(kWarpTileThreads, (Stack * Columns > 128  ? 2
                                                     : Stack * Columns > 64 ? 3
                                                                            : 4))
    warp_convolution(const __grid_constant__ Arguments a) {
  constexpr int kRows = 4 / Across * Stack * 16;
  constexpr int kFilters = Across * Columns;
  constexpr int kStageBytes = (kRows + kFilters) * kWarpSliceBytes;
  extern __shared__ __align__(128) std::byte memory[];
  let_next_kernel_start();
  const bool turing = !Plain && a.turing;
  auto* columns = reinterpret_cast<ColumnPair*>(memory + min(a.slices, a.stages) * kStageBytes);
  int row_tile = static_cast<int>(blockIdx.x);
  const int first_filter = split_off(row_tile, a.filter_tiles) * kFilters;
  const int warp = static_cast<int>(threadIdx.x) / 32;
  const int warp_row = warp / Across * Stack * 16;
  const int warp_column = warp % Across * Columns;

  if (threadIdx.x < kFilters / 2)
    start_copy<16>(columns + threadIdx.x, a.epilogue.columns + first_filter / 2 + threadIdx.x);
  const Gatherer<kRows, kFilters> gatherer(a, row_tile * kRows, first_filter);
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
  stage_residual<Stack, Columns, Plain>(a.epilogue, to);
  // The first turns only fill the pipeline. A turn loads the stage that the turn before it multiplied.
#pragma unroll 1
  for (int slice = 1 - a.stages, loading = 0; slice < a.slices; ++slice) {
    if (slice >= 0) {
      await_copy_groups<kWarpDeepStages - 2>();
      if (a.stages == kWarpStages) await_copy_groups<kWarpStages - 2>();
      if (turing) await_copy_groups<0>();
      __syncthreads();
    }
    if (const int next = slice + a.stages - 1; next < a.slices)
      gatherer.load(a, turing, next, memory + loading * kStageBytes);
    close_copy_group();
    loading = loading + 1 == a.stages ? 0 : loading + 1;
    if (slice < 0) continue;
    const std::byte* rows = memory + loading * kStageBytes + warp_row * kWarpSliceBytes;
    const std::byte* filters = memory + loading * kStageBytes + (kRows + warp_column) * kWarpSliceBytes;
    const int steps = a.steps - slice * kPieces / 2;
    if (!Plain && Stack <= kWarpFloatStack && a.multiplier == Multiplier::Float) {
      if (kCompilingForTuring || !a.splits_floats) {
        multiply_float_slice<Stack, Columns>(sums, rows, filters, steps);
      } else if constexpr (!kCompilingForTuring) {
        multiply_split_slice<Stack, Columns>(sums, rows, filters, steps);
      }
    } else {
      with_tensor_cores<Plain>(a.multiplier, turing, [&]<typename Cores>(Cores /*tag*/) {
        multiply_slice<Stack, Columns, Cores>(sums, rows, filters, steps);
      });
    }
  }
  await_copy_groups<0>();
  if constexpr (!Plain && Columns % kGatedColumns == 0) {
    if (a.epilogue.path == Path::Gated) return finish_gated<Stack, Columns>(a.epilogue, sums, to);
  }
  finish_tile<Stack, Columns, Plain>(a.epilogue, sums, to);
}

template <bool Plain, std::size_t... Tiles>
const void* kernel_of(int tile, std::index_sequence<Tiles...> /*all*/) {
  const void* const kernels[] = {reinterpret_cast<const void*>(
      warp_convolution<kWarpTiles[Tiles].stack, kWarpTiles[Tiles].columns, kWarpTiles[Tiles].across, Plain>)...};
  return kernels[tile];
}

}  // namespace

const void* warp_convolution_kernel(int tile, bool plain) {
  constexpr auto kAll = std::make_index_sequence<std::size(kWarpTiles)>();
  return plain ? kernel_of<true>(tile, kAll) : kernel_of<false>(tile, kAll);
}

}  // namespace octile::cuda
