// Reductions and Softmax along one axis of operands with any strides.

#include "engine/cuda/kernels/activation.cuh"
#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/runs.cuh"
#include "engine/cuda/kernels/walk.cuh"

namespace octile::cuda {
namespace {

using Arguments = LineArguments;

OCTILE_DEVICE bool picks(const Arguments& a) {
  return a.softmax || a.op == Reduction::Op::Max || a.op == Reduction::Op::Min;
}

/// A minimum is the maximum of the negatives.
OCTILE_DEVICE float sign_of(const Arguments& a) { return a.op == Reduction::Op::Min ? -1 : 1; }

OCTILE_DEVICE float fold(bool maximum, float x, float y) { return maximum ? fmaxf(x, y) : x + y; }

/// Takes in a term. `factor` counts only if there is a second input.
OCTILE_DEVICE float with_term(const Arguments& a, float result, float x, float factor) {
  if (picks(a)) return fmaxf(result, sign_of(a) * x);
  return fmaf(x, a.factors.data != nullptr ? factor : a.op == Reduction::Op::SumOfSquares ? x : 1, result);
}

OCTILE_DEVICE float finished(const Arguments& a, float result) {
  return a.op == Reduction::Op::Mean ? result / static_cast<float>(a.length) : result * sign_of(a);
}

/// Over the lanes of a line, which are neighbours, and all get the result. More than a warp are the whole block.
template <int Turn>
OCTILE_DEVICE float fold_lanes(const Arguments& a, bool maximum, float x) {
  const auto across = [&](int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2)
      x = fold(maximum, x, __shfl_xor_sync(kAllLanes, x, distance));
    return x;
  };
  across(min(1 << a.lane_bits, 32));
  if (a.lane_bits <= 5) return x;
  __shared__ float partials[kLineMostThreads / 32];
  const int warps = 1 << (a.lane_bits - 5);
  if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = x;
  __syncthreads();
  x = partials[threadIdx.x & (warps - 1)];
  return across(warps);
}

/// A lane takes kRun values at a time, so a Softmax of a line that needs no more reads it only once.
__global__ void __launch_bounds__(kLineMostThreads) lines(const __grid_constant__ Arguments a) {
  let_next_kernel_start();
  const int lanes = 1 << a.lane_bits;
  const int line = static_cast<int>(blockIdx.x * (blockDim.x >> a.lane_bits) + (threadIdx.x >> a.lane_bits));
  const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
  const auto place = find_place(a.walk, min(line, a.walk.count - 1), -1);
  const int length = line < a.walk.count ? a.length : 0;
  const int step = lanes * kRun;
  float values[kRun];
  const auto for_each_turn = [&](bool loads, const auto& work) {
#pragma unroll 1
    for (int first = lane; first < length; first += step) {
      const int count = (length - first + lanes - 1) >> a.lane_bits;
      if (loads) load_run(a.input, place.offsets[1] + first * a.strides[1], lanes * a.strides[1], count, values);
      work(first, count);
    }
  };
  await_previous_kernel();
  float result = picks(a) ? -INFINITY : 0;
  for_each_turn(true, [&](int first, int count) {
    float factors[kRun] = {};
    if (a.factors.data != nullptr)
      load_run(a.factors, place.offsets[2] + first * a.strides[2], lanes * a.strides[2], count, factors);
#pragma unroll
    for (int i = 0; i < kRun; ++i) result = i < count ? with_term(a, result, values[i], factors[i]) : result;
  });
  result = fold_lanes<0>(a, picks(a), result);
  if (!a.softmax) {
    if (lane == 0 && length > 0) store_one(a.output, place.offsets[0], finished(a, result));
    return;
  }
  const bool reloads = a.length > step;
  const auto weigh = [&] { transform<kRun>(values, [&](float x) { return expf(x - result); }); };
  float sum = 0;
  for_each_turn(reloads, [&](int /*first*/, int count) {
    weigh();
#pragma unroll
    for (int i = 0; i < kRun; ++i) sum += i < count ? values[i] : 0;
  });
  const float share = 1 / fold_lanes<1>(a, false, sum);
  for_each_turn(reloads, [&](int first, int count) {
    if (reloads) weigh();
    transform<kRun>(values, [&](float x) { return x * share; });
    store_run(a.output, place.offsets[0] + first * a.strides[0], lanes * a.strides[0], count, values);
  });
}

/// A reduction across the innermost axis. The lanes of a line lie far apart in the block, so that neighbouring threads
/// read neighbouring runs.
template <bool Weighs>
__global__ void __launch_bounds__(kLineMostThreads) runs_of_lines(const __grid_constant__ Arguments a) {
  constexpr int kLoadsAtOnce = Weighs ? 2 : 4;
  let_next_kernel_start();
  const int thread = static_cast<int>(threadIdx.x);
  const int lanes = 1 << a.lane_bits;
  const int runs = static_cast<int>(blockDim.x) >> a.lane_bits;
  const int lane = thread >> (__ffs(runs) - 1);
  const int run = static_cast<int>(blockIdx.x) * runs + (thread & (runs - 1));
  const auto place = find_place(a.walk, min(run, a.walk.count - 1), 0);
  const int count = a.run_axis_length - place.along * kRun;
  await_previous_kernel();
  float results[kRun];
  for (float& result : results) result = picks(a) ? -INFINITY : 0;
  for (int first = lane; first < a.length; first += kLoadsAtOnce * lanes) {
    const int rows = (a.length - first + lanes - 1) >> a.lane_bits;
    float values[kLoadsAtOnce][kRun];
    float factors[kLoadsAtOnce][kRun] = {};
    load_runs(a.input, place.offsets[1] + first * a.strides[1], lanes * a.strides[1], rows, 1, count, values);
    if constexpr (Weighs) {
      load_runs(a.factors, place.offsets[2] + first * a.strides[2], lanes * a.strides[2], rows, a.factor_run_stride,
                count, factors);
    }
#pragma unroll
    for (int row = 0; row < kLoadsAtOnce; ++row) {
      if (row >= rows) break;
#pragma unroll
      for (int i = 0; i < kRun; ++i) results[i] = with_term(a, results[i], values[row][i], factors[row][i]);
    }
  }
  extern __shared__ __align__(128) std::byte memory[];
  auto* const partials = reinterpret_cast<float*>(memory);
  for (int half = lanes / 2; half > 0; half /= 2) {
    if (lane >= half && lane < 2 * half) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) partials[i * blockDim.x + thread] = results[i];
    }
    __syncthreads();
    if (lane >= half) continue;
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      results[i] = fold(picks(a), results[i], partials[i * blockDim.x + thread + half * runs]);
  }
  if (lane > 0 || run >= a.walk.count) return;
  transform<kRun>(results, [&](float x) { return finished(a, x); });
  store_run(a.output, place.offsets[0], 1, count, results);
}

}  // namespace

const void* line_kernel(bool runs, bool weighs) {
  return reinterpret_cast<const void*>(!runs ? lines : weighs ? runs_of_lines<true> : runs_of_lines<false>);
}

}  // namespace octile::cuda
