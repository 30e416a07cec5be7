// LayerNorm and RMSNorm, and the general product of two activations.

#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/runs.cuh"

namespace octile::cuda {
namespace {

/// `partials` must not be in use by an earlier sum.
OCTILE_DEVICE float block_sum(float value, float (&partials)[32]) {
  const auto warp_sum = [](float x) {
    for (int distance = 1; distance < 32; distance *= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
    return x;
  };
  value = warp_sum(value);
  if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? partials[threadIdx.x % 32] : 0);
}

/// A block takes one row and holds it in registers, `Runs` runs to a thread.
template <int Runs>
__global__ void __launch_bounds__(kNormalizationMaxThreads)
    normalization(const __grid_constant__ NormalizationArguments a) {
  __shared__ float partials[2][32];
  let_next_kernel_start();
  const auto row = static_cast<int>(blockIdx.x);
  const auto start = [](int run) { return static_cast<int>(run * blockDim.x + threadIdx.x) * kRun; };
  const auto factors_at = [&](const float* table, int run) { return words_at<kRun>(table + start(run)); };
  // The first run's factors arrive while the kernel before this one ends.
  Words<kRun> scales = factors_at(a.scales, 0);
  Words<kRun> biases = factors_at(a.biases, 0);
  await_previous_kernel();

  float values[Runs][kRun];
  float sum = 0;
#pragma unroll
  for (int run = 0; run < Runs; ++run) {
    load_run(a.input.view, row * a.input.pitch + start(run), 1, a.length - start(run), values[run]);
    for (const float value : values[run]) sum += value;
  }
  const float mean = a.center ? block_sum(sum, partials[0]) * a.inverse_length : 0;
  float squares = 0;
#pragma unroll
  for (int i = 0; i < Runs * kRun; ++i) {
    float& value = values[i / kRun][i % kRun];
    value = start(i / kRun) + i % kRun < a.length ? value - mean : 0;
    squares = fmaf(value, value, squares);
  }
  const float gain = rsqrtf(fmaf(block_sum(squares, partials[1]), a.inverse_length, a.epsilon));
#pragma unroll
  for (int run = 0; run < Runs; ++run) {
    if (start(run) >= a.length) return;
    if (run > 0) {
      scales = factors_at(a.scales, run);
      biases = factors_at(a.biases, run);
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      values[run][i] = fmaf(values[run][i] * gain, __uint_as_float(scales.at[i]), __uint_as_float(biases.at[i]));
    }
#pragma unroll 1
    for (int index = 0; index < a.output_count; ++index) {
      const Pixels& output = a.outputs[index];
      store_run<Rounding::Quick>(output.view, row * output.pitch + start(run), 1, a.length - start(run), values[run]);
    }
  }
}

constexpr int kSlice = 16;
using ProductSlice = float[kSlice][kProductTile + 4];

/// Fills slice[k][i] from element (i, k) of a matrix whose strides are `across` and `along`.
OCTILE_DEVICE void load_slice(const View& view, int offset, int across, int along, int count, int depth,
                              ProductSlice& slice) {
  const int thread = static_cast<int>(threadIdx.x);
  float values[4];
  if (along == 1) {
    const int i = thread / 4;
    const int k = thread % 4 * 4;
    load_run(view, offset + i * across + k, 1, i < count ? depth - k : 0, values);
    for (int j = 0; j < 4; ++j) slice[k + j][i] = values[j];
  } else {
    const int i = thread % 16 * 4;
    const int k = thread / 16;
    load_run(view, offset + i * across + k * along, across, k < depth ? count - i : 0, values);
    for (int j = 0; j < 4; ++j) slice[k][i + j] = values[j];
  }
}

/// Tiles of 64 x 64, and 4 x 4 to a thread.
__global__ void __launch_bounds__(kProductThreads) matrix_product(const __grid_constant__ ProductArguments a) {
  __shared__ __align__(16) ProductSlice left, right;
  let_next_kernel_start();
  int index = static_cast<int>(blockIdx.x);
  const int column = split_off(index, a.column_tiles) * kProductTile;
  const Position at = locate(index, a.blocks);
  const int row = at.x * kProductTile;
  const auto offset = [&](const Strided& of, int y, int x) {
    return at.image * of.strides[0] + at.y * of.strides[1] + y * of.strides[2] + x * of.strides[3];
  };
  const Extent own{static_cast<int>(threadIdx.x) / 16 * 4, static_cast<int>(threadIdx.x) % 16 * 4};
  float sums[4][4] = {};
  await_previous_kernel();
  for (int first = 0; first < a.depth; first += kSlice) {
    load_slice(a.left.view, offset(a.left, row, first), a.left.strides[2], a.left.strides[3], a.size.y - row,
               a.depth - first, left);
    load_slice(a.right.view, offset(a.right, first, column), a.right.strides[3], a.right.strides[2], a.size.x - column,
               a.depth - first, right);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kSlice; ++k) {
#pragma unroll
      for (int i = 0; i < 16; ++i)
        sums[i / 4][i % 4] = fmaf(left[k][own.y + i / 4], right[k][own.x + i % 4], sums[i / 4][i % 4]);
    }
    __syncthreads();
  }
#pragma unroll
  for (int y = 0; y < 4; ++y) {
    if (row + own.y + y >= a.size.y) return;
    store_run(a.output.view, offset(a.output, row + own.y + y, column + own.x), a.output.strides[3],
              a.size.x - column - own.x, sums[y]);
  }
}

}  // namespace

const void* normalization_kernel(int runs) {
  return reinterpret_cast<const void*>(runs == 1 ? normalization<1> : normalization<kNormalizationMaxRuns>);
}
const void* matrix_product_kernel() { return reinterpret_cast<const void*>(matrix_product); }

}  // namespace octile::cuda
