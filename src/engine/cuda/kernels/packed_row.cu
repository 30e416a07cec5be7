// The product of one row with packed weights, as in decoding. Tensor cores would need the weights as halves, and making
// those takes longer than their trip from memory, so this kernel multiplies their levels as they are.
//
// Input     Each block turns it into 16-bit integers in shared memory, with a scale for every 16.
// Weights   A warp asks for as many steps as its registers hold, the first time while earlier kernels still work.

#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/packed.cuh"

namespace octile::cuda {
namespace {

/// A step of the input. Each quarter meets the weights of every fourth lane.
struct StagedStep {
  struct alignas(8) Grid {
    float scale;
    int start;  ///< Of a sum, so that it counts the weights' levels from the middle one.
  };

  Words<4> pairs[2][4];  ///< [half of the quarter][quarter], in the order of the weights' bytes.
  Grid grids[4];
};
static_assert(sizeof(StagedStep) == kPackedRowStepBytes);

/// Adds the products of two signed 16-bit numbers with the first or the second two unsigned bytes.
template <int Half>
OCTILE_DEVICE int add_products(int sum, uint32_t pair, uint32_t bytes) {
  if constexpr (Half == 0) {
    asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(pair), "r"(bytes));
  } else {
    asm("dp2a.hi.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(pair), "r"(bytes));
  }
  return sum;
}

/// Whole warps must call it: two neighbouring lanes share a grid.
template <int Bits>
OCTILE_DEVICE void stage_run(const float (&values)[kRun], int run, StagedStep* staged, int steps) {
  // As integers, so that a NaN is the largest and reaches the result through the scale.
  uint32_t largest = 0;
#pragma unroll
  for (const float value : values) largest = max(largest, __float_as_uint(value) & 0x7FFFFFFF);
  const float scale = __uint_as_float(max(largest, __shfl_xor_sync(kAllLanes, largest, 1))) * (1.0F / 32760);
  const float gain = scale > 1e-37F ? approximate_reciprocal(scale) : 0;
  const auto level = [&](int i) { return __float_as_uint(fmaf(values[i], gain, 0x1.8p23F)); };
  Words<4> pairs;
  int sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs.at[i] = __byte_perm(level(Bits == 8 ? 2 * i : i), level(Bits == 8 ? 2 * i + 1 : i + 4), 0x5410);
    sum = add_products<0>(sum, pairs.at[i], 0x0101 << (Bits - 1));
  }
  sum += __shfl_xor_sync(kAllLanes, sum, 1);
  if (run / 8 >= steps) return;
  staged[run / 8].pairs[run % 2][run / 2 % 4] = pairs;
  if (run % 2 == 0) staged[run / 8].grids[run / 2 % 4] = {scale, -sum};
}

/// Without shifts a normalization only multiplies the results, so nothing waits for it here. Returns this thread's sum
/// of squares for that.
template <int Bits>
OCTILE_DEVICE float stage_row(const PackedArguments& a, StagedStep* staged) {
  RowReader reader{a, kPackedThreads, static_cast<int>(threadIdx.x), 0, 0};
  if (a.shifts != nullptr) reader.measure();
  float squares = 0;
  for (int start = 0; start < a.depth; start += kPackedThreads * kRun) {
    const int first = start + reader.own * kRun;
    float values[kRun] = {};
    if (first < a.depth) {
      load_run(a.input.view, first, 1, a.depth - first, values);
      for (const float value : values) squares = fmaf(value, value, squares);
      reader.normalize(first, values);
    }
    stage_run<Bits>(values, first / kRun, staged, a.steps);
  }
  return squares;
}

template <int Bits, bool ZeroPoints>
OCTILE_DEVICE void multiply(const LaneWeights<Bits>& weights, const StagedStep& input, int quarter, float (&sums)[2]) {
  constexpr float kMiddle = 1 << (Bits - 1);
  const StagedStep::Grid grid = input.grids[quarter];
  int dots[2] = {grid.start, grid.start};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Words<4> pairs = input.pairs[half][quarter];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = i % 2;
      const int four = i / 2;
      const uint32_t bytes = Bits == 8 ? weights.levels[column % (Bits / 4)].at[2 * half + four]
                                       : weights.levels[0].at[2 * column + half] >> (4 * four) & 0x0F0F0F0F;
      dots[column] =
          add_products<1>(add_products<0>(dots[column], pairs.at[2 * four], bytes), pairs.at[2 * four + 1], bytes);
    }
  }
  float2 products{static_cast<float>(dots[0]), static_cast<float>(dots[1])};
  if constexpr (ZeroPoints) {
    const float2 zeros = __half22float2(reinterpret_cast<const __half2&>(weights.zero_points));
    const float for_each_level = static_cast<float>(grid.start) / kMiddle;
    products.x = fmaf(zeros.x - (1024 + kMiddle), for_each_level, products.x);
    products.y = fmaf(zeros.y - (1024 + kMiddle), for_each_level, products.y);
  }
  const float2 scales = __half22float2(reinterpret_cast<const __half2&>(weights.scales));
  sums[0] = fmaf(products.x * scales.x, grid.scale, sums[0]);
  sums[1] = fmaf(products.y * scales.y, grid.scale, sums[1]);
}

template <int Bits, bool ZeroPoints>
__global__ void __launch_bounds__(kPackedThreads, 2) packed_row_product(const __grid_constant__ PackedArguments a) {
  constexpr int kAhead = (ZeroPoints ? 48 : 64) / Bits;
  extern __shared__ StagedStep staged_steps[];
  __shared__ float shares[kPackedWarps][kPackedTile];
  __shared__ float shares_of_squares[kPackedWarps];
  let_next_kernel_start();
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int warp = static_cast<int>(threadIdx.x / 32);
  const int splits = 1 << a.split_bits;
  const int split = warp & (splits - 1);
  const int own_tile = (static_cast<int>(blockIdx.x) * kPackedWarps + warp) >> a.split_bits;
  const int tile = min(own_tile, a.tiles - 1);
  const int end = (split + 1) * a.steps >> a.split_bits;
  int first = split * a.steps >> a.split_bits;

  LaneWeights<Bits> weights[kAhead];
  const auto load = [&] {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i < end) weights[i] = load_weights<Bits>(a, ZeroPoints, tile, first + i, lane);
    }
  };
  load();
  fetch_normalization(a);
  // The first lanes of a tile's first warp each finish one of its columns.
  const int column = a.gated ? tile * 8 + lane : tile * kPackedTile + lane;
  const bool stores = split == 0 && own_tile == tile && lane < (a.gated ? 8 : kPackedTile) && column < a.outputs;
  const float factor = a.factors[tile * kPackedTile + lane % kPackedTile];
  const float bias = a.biases[tile * kPackedTile + lane % kPackedTile];
  await_previous_kernel();

  const float residual = stores && a.residual.view.data != nullptr ? load_one(a.residual.view, column) : 0;
  float squares = stage_row<Bits>(a, staged_steps);
  const bool normalizes_last = a.gains != nullptr && a.shifts == nullptr;
  if (normalizes_last) {
    for (int distance = 1; distance < 32; distance *= 2) squares += __shfl_xor_sync(kAllLanes, squares, distance);
    if (lane == 0) shares_of_squares[warp] = squares;
  }
  __syncthreads();
  float sums[2] = {};
  while (first < end) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i < end) multiply<Bits, ZeroPoints>(weights[i], staged_steps[first + i], lane % 4, sums);
    }
    first += kAhead;
    if (first < end) load();
  }

#pragma unroll
  for (int i = 0; i < 2; ++i) {
    for (const int distance : {1, 2}) sums[i] += __shfl_xor_sync(kAllLanes, sums[i], distance);
    if (lane % 4 == 0) shares[warp][i * 8 + lane / 4] = sums[i];
  }
  __syncthreads();
  if (split > 0) return;
  float sum = 0;
#pragma unroll
  for (int other = 0; other < kPackedWarps; ++other)
    sum += other < splits ? shares[warp + other][lane % kPackedTile] : 0;
  if (normalizes_last) {
    squares = 0;
    for (const float share : shares_of_squares) squares += share;
    sum *= rsqrtf(fmaf(squares, __frcp_rn(static_cast<float>(a.depth)), a.epsilon));
  }
  float result = fmaf(sum, factor, bias);
  const float gated = __shfl_down_sync(kAllLanes, result, 8);
  activate<1>(a.activation, &result);
  if (stores) store_one(a.output.view, column, (a.gated ? result * gated : result) + residual);
}

}  // namespace

const void* packed_row_kernel(int bits, bool zero_points) {
  if (bits == 4)
    return reinterpret_cast<const void*>(zero_points ? packed_row_product<4, true> : packed_row_product<4, false>);
  return reinterpret_cast<const void*>(zero_points ? packed_row_product<8, true> : packed_row_product<8, false>);
}

}  // namespace octile::cuda
