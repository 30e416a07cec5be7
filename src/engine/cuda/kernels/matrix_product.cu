// The product of two computed tensors, at any strides. These matrices are mostly small and many, so a warp takes a tile
// of its own, and reads it straight into the registers that the tensor cores multiply.
//
// They do not care which row, column or term goes where, as long as both operands agree. So a thread takes four
// neighbouring lines by four neighbouring terms of each, and either may be the contiguous axis.

#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/runs.cuh"
#include "engine/cuda/kernels/warp_multiply.cuh"

namespace octile::cuda {
namespace {

using Arguments = ProductArguments;
using Square = float[4][4];  ///< [line][term]
using TileSums = float[4][kRun];

/// A thread's rows of the left operand, or its columns of the right one.
struct Lines {
  int starts[4];  ///< Those past the last repeat it.
  int count;
};

OCTILE_DEVICE void load_square(const ProductOperand& from, const Lines& lines, int first, int depth, Square& square) {
  const int terms = depth - first;
  const int step = from.term_stride;
  int starts[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    starts[i] = from.across ? lines.starts[0] + (first + i) * step : lines.starts[i] + first * step;
  Square runs;
  if (from.aligned && terms >= 4 && lines.count >= 4) {
    with_storage(from.view.storage, [&](Storage storage) {
      const View view = typed(from.view, storage);
#pragma unroll
      for (int i = 0; i < 4; ++i) load_whole_run(view, address_of(view, starts[i]), runs[i]);
    });
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      load_run(from.view, starts[i], from.across ? 1 : step, from.across ? (i < terms ? lines.count : 0) : terms,
               runs[i]);
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) square[i / 4][i % 4] = from.across ? runs[i % 4][i / 4] : runs[i / 4][i % 4];
}

OCTILE_DEVICE void multiply_by_shuffles(const Square& left, const Square& right, TileSums& sums) {
  const int lane = static_cast<int>(threadIdx.x) % 32;
#pragma unroll 1
  for (int holder = 0; holder < 4; ++holder) {
#pragma unroll
    for (int term = 0; term < 4; ++term) {
      float columns[kRun];
#pragma unroll
      for (int x = 0; x < kRun; ++x)
        columns[x] = __shfl_sync(kAllLanes, right[x % 4][term], lane % 4 * 8 + x / 4 * 4 + holder);
#pragma unroll
      for (int y = 0; y < 4; ++y) {
        const float row = __shfl_sync(kAllLanes, left[y][term], lane / 4 * 4 + holder);
#pragma unroll
        for (int x = 0; x < kRun; ++x) sums[y][x] = fmaf(row, columns[x], sums[y][x]);
      }
    }
  }
}

OCTILE_DEVICE void multiply_on_tensor_cores(const Square& left, const Square& right, TileSums& sums) {
  const auto bits = [](float x) { return __float_as_uint(x); };
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int y = i / 4 * 2;
    const int x = i % 4;
    uint32_t block[4] = {};
#pragma unroll
    for (int term = 0; term < 4; term += 2) {
      const uint32_t columns[2] = {bits(right[x][term]), bits(right[x][term + 1])};
      multiply_split(
          block, {bits(left[y][term]), bits(left[y + 1][term]), bits(left[y][term + 1]), bits(left[y + 1][term + 1])},
          columns);
    }
#pragma unroll
    for (int at = 0; at < 4; ++at) sums[y + at / 2][x + at % 2 * 4] += __uint_as_float(block[at]);
  }
}

/// Leaves the sums of all the block's warps in the first.
OCTILE_DEVICE void add_up_warps(TileSums& sums) {
  extern __shared__ __align__(128) std::byte memory[];
  auto* const slots = reinterpret_cast<float*>(memory) + threadIdx.x % 32;
  const int warp = static_cast<int>(threadIdx.x) / 32;
  for (int half = static_cast<int>(blockDim.x) / 64; half > 0; half /= 2) {
    if (warp >= half && warp < 2 * half) {
#pragma unroll
      for (int i = 0; i < 4 * kRun; ++i) slots[(warp * 4 * kRun + i) * 32] = sums[i / kRun][i % kRun];
    }
    __syncthreads();
    if (warp >= half) continue;
#pragma unroll
    for (int i = 0; i < 4 * kRun; ++i) sums[i / kRun][i % kRun] += slots[((warp + half) * 4 * kRun + i) * 32];
  }
}

__global__ void __launch_bounds__(kProductMostWarps * 32, 2) matrix_product(const __grid_constant__ Arguments a) {
  let_next_kernel_start();
  const int warp = static_cast<int>(threadIdx.x) / 32;
  const int warps = static_cast<int>(blockDim.x) / 32;
  const int lane = static_cast<int>(threadIdx.x) % 32;
  int tile = a.shares_tiles ? static_cast<int>(blockIdx.x) : static_cast<int>(blockIdx.x) * warps + warp;
  const int first_column = split_off(tile, a.column_tiles) * kProductTile;
  const Position at = locate(tile, a.row_tiles);
  const int row = at.x * kProductTile + lane / 4 * 4;
  const int column = first_column + lane / 4 * 4;
  const auto start_of = [&](const ProductOperand& of, int line) {
    return at.image * of.matrix_strides[0] + at.y * of.matrix_strides[1] + line * of.line_stride;
  };
  const auto start_of_row = [&](const ProductOperand& of, int joined) {
    const int own = split_off(joined, a.matrix_rows);
    return start_of(of, own) + joined * of.joined_stride;
  };
  Lines rows{.count = a.size.y - row};
  Lines columns{.count = a.size.x - column};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    rows.starts[i] = start_of_row(a.left, min(row + i, a.size.y - 1));
    columns.starts[i] = start_of(a.right, min(column + i, a.size.x - 1));
  }
  await_previous_kernel();
  if (tile >= a.row_tiles.count) return;

  TileSums sums = {};
#pragma unroll 1
  for (int first = a.shares_tiles ? warp * kProductSlice : 0; first < a.depth;
       first += a.shares_tiles ? warps * kProductSlice : kProductSlice) {
    Square left;
    Square right;
    load_square(a.left, rows, first + lane % 4 * 4, a.depth, left);
    load_square(a.right, columns, first + lane % 4 * 4, a.depth, right);
    if (kCompilingForTuring || a.turing) {
      multiply_by_shuffles(left, right, sums);
    } else if constexpr (!kCompilingForTuring) {
      multiply_on_tensor_cores(left, right, sums);
    }
  }
  if (a.shares_tiles) add_up_warps(sums);
  if (a.shares_tiles && warp > 0) return;
  const int own = first_column + lane % 4 * kRun;
  const int stride = a.output.term_stride;
#pragma unroll
  for (int y = 0; y < 4; ++y) {
    if (y < rows.count)
      store_run(a.output.view, start_of_row(a.output, row + y) + own * stride, stride, a.size.x - own, sums[y]);
  }
}

}  // namespace

const void* matrix_product_kernel() { return reinterpret_cast<const void*>(matrix_product); }

}  // namespace octile::cuda
