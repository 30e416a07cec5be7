// Products with weights that stay in 4 or 8 bits. For a few rows, only the weights' trip from memory should take time.
//
// Tile      A warp has 16 columns as the rows of mma.sync, and eight rows of the input, or 32, as its columns. Several
//           warps may share a tile's depth, so that every multiprocessor has loads under way.
// Weights   Go from memory straight to registers, a few steps ahead, and become halves there. The first are asked for
//           while earlier kernels still work. Fetching more of them to L2 then only delays those kernels.
// Input     Each block normalizes it for itself, into shared memory as halves, which then cannot overflow.

#include <cuda_fp16.h>

#include "engine/cuda/kernels/activation.cuh"
#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/packed.cuh"
#include "engine/cuda/kernels/warp_multiply.cuh"

namespace octile::cuda {
namespace {

/// The `index`-th two neighbours of the lane's first or second column.
template <int Bits>
OCTILE_DEVICE uint32_t pair_of(const LaneWeights<Bits>& weights, int column, int index) {
  const auto& [levels, scales, zero_points] = weights;
  uint32_t bits;
  if constexpr (Bits == 8) {
    bits = __byte_perm(levels[column].at[index / 2], kTwice1024, index % 2 == 0 ? 0x5150 : 0x5352);
  } else {
    asm("lop3.b32 %0, %1, 0x000F000F, %2, 0xEA;"  // (a & b) | c
        : "=r"(bits)
        : "r"(levels[0].at[2 * column + index / 4] >> (index % 4 * 4)), "r"(kTwice1024));
  }
  const auto own = [=](const uint32_t& both) {
    const auto halves = reinterpret_cast<const __half2&>(both);
    return column == 0 ? __low2half2(halves) : __high2half2(halves);
  };
  const __half2 result = __hmul2(__hsub2(reinterpret_cast<const __half2&>(bits), own(zero_points)), own(scales));
  return reinterpret_cast<const uint32_t&>(result);
}

OCTILE_DEVICE void stage(const RowReader& reader, int first_step, std::byte* to) {
  const PackedArguments& a = reader.a;
  const int start = first_step * kPackedStep;
  const int count = min(a.staged_steps, a.steps - first_step) * kPackedStep;
#pragma unroll 2
  for (int at = reader.own * kRun; at < count; at += reader.threads * kRun) {
    float values[kRun];
    load_run(a.input.view, reader.offset + start + at, 1, a.depth - start - at, values);
    reader.normalize(start + at, values);
    words_at<4>(to + 2 * at) = {
        {pack_halves(values), pack_halves(values + 2), pack_halves(values + 4), pack_halves(values + 6)}};
  }
}

/// A lane has two neighbouring rows of each of two columns.
struct Finisher {
  const PackedArguments& a;
  int tile;
  int lane;
  float factors[2] = {a.factors[tile * kPackedTile + lane / 4], a.factors[tile * kPackedTile + lane / 4 + 8]};
  float biases[2] = {a.biases[tile * kPackedTile + lane / 4], a.biases[tile * kPackedTile + lane / 4 + 8]};

  OCTILE_DEVICE void finish(int first_row, const float* undo, const uint32_t (&sums)[4]) const {
    float values[4];
    float activated[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float sum = __uint_as_float(sums[i]) * undo[first_row + lane % 4 * 2 + i % 2];
      activated[i] = values[i] = fmaf(sum, factors[i / 2], biases[i / 2]);
    }
    activate<4>(a.activation, activated);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = static_cast<int>(blockIdx.y << a.row_bits) + first_row + lane % 4 * 2 + i % 2;
      const int column = a.gated ? tile * 8 + lane / 4 : tile * kPackedTile + i / 2 * 8 + lane / 4;
      if (row >= a.rows || column >= a.outputs || (a.gated && i >= 2)) continue;
      float result = a.gated ? activated[i] * values[i % 2 + 2] : activated[i];
      if (a.residual.view.data != nullptr) result += load_one(a.residual.view, row * a.residual.pitch + column);
      store_one(a.output.view, row * a.output.pitch + column, result);
    }
  }
};

template <int Bits, int RowTiles>
__global__ void __launch_bounds__(kPackedThreads, 2) packed_product(const __grid_constant__ PackedArguments a) {
  constexpr int kAhead = packed_steps_ahead(RowTiles);
  extern __shared__ __align__(16) std::byte staged[];
  __shared__ float undo[8 * RowTiles];
  let_next_kernel_start();
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int warp = static_cast<int>(threadIdx.x / 32);
  const int splits = 1 << a.split_bits;
  const int split = warp & (splits - 1);
  const int own_tile = (static_cast<int>(blockIdx.x) * kPackedWarps + warp) >> a.split_bits;
  const int tile = min(own_tile, a.tiles - 1);
  const int pitch = a.staged_steps * kPackedStep * 2 + 16;

  LaneWeights<Bits> weights[kAhead];
#pragma unroll
  for (int i = 0; i < kAhead; ++i)
    weights[i] = load_weights<Bits>(a, a.zero_points != nullptr, tile, min(i * splits + split, a.steps - 1), lane);
  fetch_normalization(a);
  const Finisher finisher{a, tile, lane};
  RowReader reader{a};
  await_previous_kernel();

  const float own_undo = reader.measure();
  if (reader.own == 0) undo[reader.row] = own_undo;
  const std::byte* const inputs = staged + min(lane / 4, (1 << a.row_bits) - 1) * pitch + lane % 4 * 32;
  uint32_t sums[RowTiles][4] = {};
  for (int first = 0; first < a.steps; first += a.staged_steps) {
    if (first > 0) __syncthreads();
    stage(reader, first, staged + reader.row * pitch);
    __syncthreads();
    const int end = min(first + a.staged_steps, a.steps);
    for (int round = first + split; round < end; round += kAhead * splits) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int step = round + i * splits;
        if (step >= end) break;
        Words<4> matrices[4];
#pragma unroll
        for (int j = 0; j < 16; ++j) matrices[j / 4].at[j % 4] = pair_of(weights[i], j % 2, j / 2);
        if (step + kAhead * splits < a.steps)
          weights[i] = load_weights<Bits>(a, a.zero_points != nullptr, tile, step + kAhead * splits, lane);
#pragma unroll
        for (int rows = 0; rows < RowTiles; ++rows) {
          const Words<8> halves = words_at<8>(inputs + rows * 8 * pitch + (step - first) * kPackedStep * 2);
          with_tensor_cores(Multiplier::Half, a.turing, [&](auto cores) {
#pragma unroll
            for (int j = 0; j < 4; ++j) cores.multiply(sums[rows], matrices[j], halves.at + 2 * j);
          });
        }
      }
    }
  }

  if (splits > 1) {
    auto* const shares = reinterpret_cast<uint32_t (*)[RowTiles * 4][32]>(staged);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < RowTiles * 4; ++i) shares[warp][i][lane] = sums[i / 4][i % 4];
    __syncthreads();
    for (int other = 1; split == 0 && other < splits; ++other) {
#pragma unroll
      for (int i = 0; i < RowTiles * 4; ++i)
        sums[i / 4][i % 4] =
            __float_as_uint(__uint_as_float(sums[i / 4][i % 4]) + __uint_as_float(shares[warp + other][i][lane]));
    }
  }
  if (split > 0 || own_tile != tile) return;
#pragma unroll
  for (int rows = 0; rows < RowTiles; ++rows) finisher.finish(rows * 8, undo, sums[rows]);
}

}  // namespace

const void* packed_kernel(int bits, int row_tiles) {
  if (row_tiles == 1) return reinterpret_cast<const void*>(bits == 4 ? packed_product<4, 1> : packed_product<8, 1>);
  return reinterpret_cast<const void*>(bits == 4 ? packed_product<4, kPackedRowTiles>
                                                 : packed_product<8, kPackedRowTiles>);
}

}  // namespace octile::cuda
