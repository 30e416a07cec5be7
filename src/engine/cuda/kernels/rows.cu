// LayerNorm and RMSNorm, and the general product of two activations.

#include "engine/cuda/kernels/arithmetic.cuh"
#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/runs.cuh"

namespace octile::cuda {
namespace {

/// For one run.
struct Factors {
  Words<kRun> scales, biases, gains;

  static OCTILE_DEVICE Factors at(const NormalizationArguments& a, int first) {
    return {words_at<kRun>(a.scales + first), words_at<kRun>(a.biases + first),
            a.gains != nullptr ? words_at<kRun>(a.gains + first) : Words<kRun>{}};
  }
};

OCTILE_DEVICE void store_normalized(const NormalizationArguments& a, int row, int first, const Factors& factors,
                                    float inverse_deviation, float (&values)[kRun]) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    values[i] = fmaf(values[i] * inverse_deviation, __uint_as_float(factors.scales.at[i]),
                     __uint_as_float(factors.biases.at[i]));
  }
#pragma unroll 1
  for (int index = a.output_count - 1; index >= 0; --index) {
    if (index == 0 && a.gains != nullptr) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] *= __uint_as_float(factors.gains.at[i]);
    }
    const Pixels& output = a.outputs[index];
    store_run<Rounding::Quick>(output.view, row * output.pitch + first, 1, a.length - first, values);
  }
}

/// Reads a row as `Runs` runs to a thread. Where it can, it starts all the loads before it waits for one.
template <int Runs, typename Start>
OCTILE_DEVICE void load_row(const NormalizationArguments& a, int row, const Start& start, float (&values)[Runs][kRun]) {
  const auto load_whole_runs = [&](Storage storage) {
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      const View view{.data = a.input.view.data, .storage = storage};
      load_whole_run(view, address_of(view, row * a.input.pitch + (start(run) < a.length ? start(run) : 0)),
                     values[run]);
    }
  };
  if (a.whole_runs && a.input.view.storage == Storage::Half) return load_whole_runs(Storage::Half);
  if (a.whole_runs && a.input.view.storage == Storage::Float) return load_whole_runs(Storage::Float);
#pragma unroll
  for (int run = 0; run < Runs; ++run)
    load_run(a.input.view, row * a.input.pitch + start(run), 1, a.length - start(run), values[run]);
}

/// The sum over the threads that share a row.
template <bool OneWarp, int Turn>
OCTILE_DEVICE float row_sum(const NormalizationArguments& a, float value) {
  if constexpr (OneWarp) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance < a.lanes) value += __shfl_xor_sync(kAllLanes, value, distance);
    }
    return value;
  } else {
    return block_sum<Turn>(value);
  }
}

/// A block holds one row in registers. A block of one warp holds several if they are short, has room for its factors
/// too, and goes on to further rows.
template <int Runs, bool OneWarp>
__global__ void __launch_bounds__(OneWarp ? 32 : kNormalizationMaxThreads, OneWarp ? kNormalizationWarps : 1)
    normalization(const __grid_constant__ NormalizationArguments a) {
  let_next_kernel_start();
  const int lanes = OneWarp ? a.lanes : static_cast<int>(blockDim.x);
  const int lane = static_cast<int>(OneWarp ? threadIdx.x & (lanes - 1) : threadIdx.x);
  const int rows_at_once = OneWarp ? 32 >> (__ffs(lanes) - 1) : 1;
  const int own_row = OneWarp ? static_cast<int>(threadIdx.x) >> (__ffs(lanes) - 1) : 0;
  const auto start = [&](int run) { return (run * lanes + lane) * kRun; };
  // They arrive while the kernel before this one ends.
  constexpr int kHeld = OneWarp ? Runs : 1;
  Factors held[kHeld];
#pragma unroll
  for (int run = 0; run < kHeld; ++run) held[run] = Factors::at(a, start(run));
  await_previous_kernel();

  int first_row = static_cast<int>(blockIdx.x) * rows_at_once;
  const int row_step = static_cast<int>(gridDim.x) * rows_at_once;
  // Halves take few registers, so a warp's next row is loaded while it works on this one.
  const bool loads_ahead = OneWarp && a.whole_runs && a.input.view.storage == Storage::Half;
  Words<kRun / 2> ahead[Runs] = {};
  const auto load_ahead = [&](int row) {
    const __half* halves = reinterpret_cast<const __half*>(a.input.view.data) + min(row, a.rows - 1) * a.input.pitch;
#pragma unroll
    for (int run = 0; run < Runs; ++run)
      ahead[run] = words_at<kRun / 2>(halves + (start(run) < a.length ? start(run) : 0));
  };
  if (loads_ahead) load_ahead(first_row + own_row);
  do {
    const int row = first_row + own_row;
    float values[Runs][kRun];
    if (loads_ahead) {
#pragma unroll
      for (int run = 0; run < Runs; ++run) unpack_halves(ahead[run], values[run]);
      if (first_row + row_step < a.rows) load_ahead(row + row_step);
    } else {
      load_row(a, min(row, a.rows - 1), start, values);
    }
    float sum = 0;
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      float own = 0;
      for (const float value : values[run]) own += value;
      sum += start(run) < a.length ? own : 0;
    }
    const float mean = a.center ? row_sum<OneWarp, 0>(a, sum) * a.inverse_length : 0;
    float squares = 0;
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      float own = 0;
      for (float& value : values[run]) value -= mean;
      if (a.whole_runs) {
        for (const float value : values[run]) own = fmaf(value, value, own);
      } else {
#pragma unroll
        for (int i = 0; i < kRun; ++i) own += start(run) + i < a.length ? values[run][i] * values[run][i] : 0;
      }
      squares += start(run) < a.length ? own : 0;
    }
    const float inverse_deviation = rsqrtf(fmaf(row_sum<OneWarp, 1>(a, squares), a.inverse_length, a.epsilon));
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      if (start(run) >= a.length || row >= a.rows) break;
      store_normalized(a, row, start(run), run < kHeld ? held[run % kHeld] : Factors::at(a, start(run)),
                       inverse_deviation, values[run]);
    }
    first_row += row_step;
  } while (OneWarp && first_row < a.rows);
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

const void* normalization_kernel(int runs, bool one_warp) {
  if (!one_warp)
    return reinterpret_cast<const void*>(runs == 1 ? normalization<1, false>
                                                   : normalization<kNormalizationMaxRuns, false>);
  static_assert(kNormalizationMaxWarpRuns == 4);
  return reinterpret_cast<const void*>(runs == 2   ? normalization<2, true>
                                       : runs == 3 ? normalization<3, true>
                                                   : normalization<4, true>);
}
const void* matrix_product_kernel() { return reinterpret_cast<const void*>(matrix_product); }

}  // namespace octile::cuda
