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

/// The bytes of an operand's elements, in the instances that know them.
constexpr int kAny = 0, kHalves = 2, kFloats = 4;

template <int Known, typename Work>
OCTILE_DEVICE void with_known_storage(const ProductOperand& of, const Work& work) {
  if constexpr (Known == kAny) {
    with_storage(of.view.storage, work);
  } else {
    work(StorageConstant<static_cast<Storage>(Known)>());
  }
}

/// Where a thread's rows of the left operand start, or its columns of the right one. Those past the last repeat others.
using Lines = int[4];
/// A Square on its way. Nothing waits for it until it is unpacked, so all the loads are under way together.
using Stored = Words<4>[4];

template <typename Element>
OCTILE_DEVICE void load_elements(const ProductOperand& from, const Lines& lines, int first, int depth, Stored& stored) {
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int offset = lines[i / 4] + min(first + i % 4, depth - 1) * from.term_stride;
    stored[i / 4].at[i % 4] = reinterpret_cast<const Element*>(from.view.data)[offset];
  }
}

template <int Known>
OCTILE_DEVICE void start_loads(const ProductOperand& from, const Lines& lines, int first, int depth, Stored& stored) {
  with_known_storage<Known>(from, [&]<Storage Type>(StorageConstant<Type> type) {
    constexpr int kWords = static_cast<int>(Type);
    using Element = std::conditional_t<kWords == 1, std::uint8_t, std::conditional_t<kWords == 2, uint16_t, uint32_t>>;
    if (from.runs == ProductOperand::Runs::None) return load_elements<Element>(from, lines, first, depth, stored);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int offset = from.runs == ProductOperand::Runs::OfLines
                             ? lines[0] + min(first + i, depth - 1) * from.term_stride
                             : lines[i] + min(first, depth - 4);
      const Words<kWords> run = words_at<kWords>(address_of(typed(from.view, type), offset));
#pragma unroll
      for (int word = 0; word < kWords; ++word) stored[i].at[word] = run.at[word];
    }
  });
}

/// All but the first `terms` become 0.
template <int Known>
OCTILE_DEVICE void unpack(const ProductOperand& from, const Stored& stored, int terms, Square& square) {
  const View& view = from.view;
  const bool apart = from.runs == ProductOperand::Runs::None;
  Square runs;
  with_known_storage<Known>(from, [&]<Storage Type>(StorageConstant<Type> /*tag*/) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t (&at)[4] = stored[i].at;
      const auto pair = [&](int first) { return at[first] | at[first + 1] << (8 * static_cast<int>(Type) % 32); };
      if constexpr (Type == Storage::Byte) {
        unpack_bytes(view, {apart ? pair(0) | pair(2) << 16 : at[0]}, runs[i]);
      } else if constexpr (Type == Storage::Half) {
        unpack_halves({apart ? pair(0) : at[0], apart ? pair(2) : at[1]}, runs[i]);
      } else {
        for (int j = 0; j < 4; ++j) runs[i][j] = __uint_as_float(at[j]);
      }
    }
  });
#pragma unroll
  for (int i = 0; i < 16; ++i)
    square[i / 4][i % 4] = from.runs == ProductOperand::Runs::OfLines ? runs[i % 4][i / 4] : runs[i / 4][i % 4];
  if (terms >= 4) return;
#pragma unroll
  for (int i = 0; i < 16; ++i) square[i / 4][i % 4] = i % 4 < terms ? square[i / 4][i % 4] : 0;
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

template <int Left, int Right>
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
      multiply_split<Left != kHalves, Right != kHalves>(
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

template <int Left, int Right>
__global__ void __launch_bounds__(kProductMostWarps * 32, 1) matrix_product(const __grid_constant__ Arguments a) {
  let_next_kernel_start();
  const int warp = static_cast<int>(threadIdx.x) / 32;
  const int warps = static_cast<int>(blockDim.x) / 32;
  const int lane = static_cast<int>(threadIdx.x) % 32;
  int tile = a.shares_tiles ? static_cast<int>(blockIdx.x) : static_cast<int>(blockIdx.x) * warps + warp;
  const int first_column = split_off(tile, a.column_tiles) * kProductTile;
  const Position at = locate(tile, a.row_tiles);
  const int row = at.x * kProductTile + lane / 4 * 4;
  // So that a thread ends with two runs of four columns, and a quad with whole sectors.
  const int column = first_column + lane / 4 % 2 * 16 + lane / 8 * 4;
  const auto start_of = [&](const ProductOperand& of, int line) {
    return at.image * of.matrix_strides[0] + at.y * of.matrix_strides[1] + line * of.line_stride;
  };
  const auto start_of_row = [&](const ProductOperand& of, int joined) {
    const int own = split_off(joined, a.matrix_rows);
    return start_of(of, own) + joined * of.joined_stride;
  };
  const auto line_at = [](const ProductOperand& of, int first, int i, int count) {
    return of.runs == ProductOperand::Runs::OfLines ? min(first, count - 4) : min(first + i, count - 1);
  };
  Lines rows;
  Lines columns;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    rows[i] = start_of_row(a.left, line_at(a.left, row, i, a.size.y));
    columns[i] = start_of(a.right, line_at(a.right, column, i, a.size.x));
  }
  await_previous_kernel();
  if (tile >= a.row_tiles.count) return;

  const int step = a.shares_tiles ? warps * kProductSlice : kProductSlice;
  TileSums sums = {};
  Stored next[2] = {};
  // The first turn only starts the loads.
#pragma unroll 1
  for (int slice = (a.shares_tiles ? warp * kProductSlice : 0) - step; slice < a.depth; slice += step) {
    const int first = slice + lane % 4 * 4;
    Square left;
    Square right;
    unpack<Left>(a.left, next[0], a.depth - first, left);
    unpack<Right>(a.right, next[1], a.depth - first, right);
    if (slice + step < a.depth) {
      start_loads<Left>(a.left, rows, first + step, a.depth, next[0]);
      start_loads<Right>(a.right, columns, first + step, a.depth, next[1]);
    }
    if (slice < 0) continue;
    if (kCompilingForTuring || (Left == kAny && a.turing)) {
      multiply_by_shuffles(left, right, sums);
    } else if constexpr (!kCompilingForTuring) {
      multiply_on_tensor_cores<Left, Right>(left, right, sums);
    }
  }
  if (a.shares_tiles) add_up_warps(sums);
  if (a.shares_tiles && warp > 0) return;
  const int stride = a.output.term_stride;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int own = first_column + i % 2 * 16 + lane % 4 * 4;
    const float* const first = &sums[i / 2][i % 2 * 4];
    const float run[4] = {first[0], first[1], first[2], first[3]};
    if (row + i / 2 < a.size.y && own < a.size.x)
      store_run(a.output.view, start_of_row(a.output, row + i / 2) + own * stride, stride, a.size.x - own, run);
  }
}

}  // namespace

const void* matrix_product_kernel(const ProductArguments& a) {
  using enum Storage;
  const Storage left = a.left.view.storage;
  const Storage right = a.right.view.storage;
  if (a.turing || left == Byte || right == Byte) return reinterpret_cast<const void*>(matrix_product<kAny, kAny>);
  if (left == Half)
    return reinterpret_cast<const void*>(right == Half ? matrix_product<kHalves, kHalves>
                                                       : matrix_product<kHalves, kFloats>);
  return reinterpret_cast<const void*>(right == Half ? matrix_product<kFloats, kHalves>
                                                     : matrix_product<kFloats, kFloats>);
}

}  // namespace octile::cuda
