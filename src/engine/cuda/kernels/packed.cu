// Products with weights that stay in 4 or 8 bits. For a few rows, only the weights' trip from memory should take time.
//
// Tile      A warp has 16 columns as the rows of mma.sync, and eight rows of the input, or 32, as its columns. Several
//           warps may share a tile's depth, so that every multiprocessor has loads under way.
// Weights   Go from memory straight to registers, a few steps ahead, and become halves there. The first are asked for
//           while earlier kernels still work. Fetching more of them to L2 then only delays those kernels.
// Input     Each block normalizes it for itself, into shared memory as halves. A row that is not normalized is scaled
//           to a fixed length instead, so that none can overflow.

#include <cuda_fp16.h>

#include "engine/cuda/kernels/activation.cuh"
#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/runs.cuh"
#include "engine/cuda/kernels/warp_multiply.cuh"

namespace octile::cuda {
namespace {

constexpr int kThreads = 32 * kPackedWarps;
constexpr uint32_t kTwice1024 = 0x64006400;  ///< As halves, whose last bits then count ones.

/// One lane's part of a step.
template <int Bits>
struct Weights {
  Words<4> levels[Bits / 4];
  uint32_t scales, zero_points;

  /// The `index`-th two neighbours of the lane's first or second column.
  OCTILE_DEVICE uint32_t pair(int column, int index) const {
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
};

template <int Bits>
OCTILE_DEVICE Weights<Bits> load_weights(const PackedArguments& a, int tile, int step, int lane) {
  Weights<Bits> weights;
  const std::byte* from = a.levels + (static_cast<std::int64_t>(tile) * a.steps + step) * (Bits * 128) + lane * 16;
#pragma unroll
  for (int i = 0; i < Bits / 4; ++i) {
    uint32_t (&to)[4] = weights.levels[i].at;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from + i * 512));
  }
  const int at = (tile * a.blocks + ((step * kPackedStep + lane % 4 * 16) >> a.block_shift)) * 8 + lane / 4;
  weights.scales = __ldg(a.scales + at);
  weights.zero_points = a.zero_points != nullptr ? __ldg(a.zero_points + at) : kTwice1024 | 0x00010001U << (Bits - 1);
  return weights;
}

OCTILE_DEVICE void fetch_to_l2(const void* start, int bytes) {
  for (int at = static_cast<int>(threadIdx.x) * 128; at < bytes; at += kThreads * 128)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const std::byte*>(start) + at));
}

/// The threads that bring one row to shared memory.
struct RowStager {
  const PackedArguments& a;
  int threads = kThreads >> a.row_bits;
  int own = static_cast<int>(threadIdx.x) & (threads - 1);
  int row = static_cast<int>(threadIdx.x) >> (8 - a.row_bits);
  int offset = min(static_cast<int>(blockIdx.y << a.row_bits) + row, a.rows - 1) * a.input.pitch;
  float mean = 0;
  float multiplier = 1;

  template <int Turn, typename Term>
  OCTILE_DEVICE float sum_of(const Term& term) const {
    float sum = 0;
#pragma unroll 4
    for (int first = own * kRun; first < a.depth; first += threads * kRun) {
      float values[kRun];
      load_run(a.input.view, offset + first, 1, a.depth - first, values);
#pragma unroll
      for (int i = 0; i < kRun; ++i) sum += first + i < a.depth ? term(values[i]) : 0;
    }
    for (int distance = 1; distance < min(threads, 32); distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    if (threads <= 32) return sum;
    __shared__ float partials[kPackedWarps];
    if (own % 32 == 0) partials[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = 0;
    for (int warp = 0; warp < threads / 32; ++warp) sum += partials[row * (threads / 32) + warp];
    return sum;
  }

  /// Returns what undoes the scaling.
  OCTILE_DEVICE float measure() {
    const float share = 1.0F / static_cast<float>(a.depth);
    if (a.center) mean = sum_of<0>([](float x) { return x; }) * share;
    const float squares = sum_of<1>([&](float x) { return (x - mean) * (x - mean); });
    multiplier = a.gains != nullptr ? rsqrtf(fmaf(squares, share, a.epsilon)) : 0x1p15F * rsqrtf(squares + 1e-36F);
    return a.gains != nullptr ? 1 : 1 / multiplier;
  }

  OCTILE_DEVICE void stage(int first_step, std::byte* to) const {
    const int start = first_step * kPackedStep;
    const int count = min(a.staged_steps, a.steps - first_step) * kPackedStep;
#pragma unroll 2
    for (int at = own * kRun; at < count; at += threads * kRun) {
      float values[kRun];
      load_run(a.input.view, offset + start + at, 1, a.depth - start - at, values);
      transform<kRun>(values, [&](float x) { return (x - mean) * multiplier; });
      if (a.gains != nullptr) {
        const Words<kRun> gains = words_at<kRun>(a.gains + start + at);
        const Words<kRun> shifts = words_at<kRun>(a.shifts + start + at);
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          values[i] = fmaf(values[i], __uint_as_float(gains.at[i]), __uint_as_float(shifts.at[i]));
      }
      words_at<4>(to + 2 * at) = {
          {pack_halves(values), pack_halves(values + 2), pack_halves(values + 4), pack_halves(values + 6)}};
    }
  }
};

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
__global__ void __launch_bounds__(kThreads, 2) packed_product(const __grid_constant__ PackedArguments a) {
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

  Weights<Bits> weights[kAhead];
#pragma unroll
  for (int i = 0; i < kAhead; ++i) weights[i] = load_weights<Bits>(a, tile, min(i * splits + split, a.steps - 1), lane);
  if (a.gains != nullptr && blockIdx.x == 0) {
    for (const float* table : {a.gains, a.shifts}) fetch_to_l2(table, a.depth * 4);
  }
  const Finisher finisher{a, tile, lane};
  RowStager stager{a};
  await_previous_kernel();

  const float own_undo = stager.measure();
  if (stager.own == 0) undo[stager.row] = own_undo;
  const std::byte* const inputs = staged + min(lane / 4, (1 << a.row_bits) - 1) * pitch + lane % 4 * 32;
  uint32_t sums[RowTiles][4] = {};
  for (int first = 0; first < a.steps; first += a.staged_steps) {
    if (first > 0) __syncthreads();
    stager.stage(first, staged + stager.row * pitch);
    __syncthreads();
    const int end = min(first + a.staged_steps, a.steps);
    for (int round = first + split; round < end; round += kAhead * splits) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int step = round + i * splits;
        if (step >= end) break;
        Words<4> matrices[4];
#pragma unroll
        for (int j = 0; j < 16; ++j) matrices[j / 4].at[j % 4] = weights[i].pair(j % 2, j / 2);
        if (step + kAhead * splits < a.steps) weights[i] = load_weights<Bits>(a, tile, step + kAhead * splits, lane);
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
