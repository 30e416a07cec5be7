// LayerNorm and RMSNorm.

#include "engine/cuda/kernels/arithmetic.cuh"
#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/runs.cuh"

namespace octile::cuda {
namespace {

/// For one run.
struct Factors {
  Words<kRun> scales, biases, gains;

  static OCTILE_DEVICE Factors at(const NormalizationArguments& a, bool normalizes, int first) {
    return {normalizes ? words_at<kRun>(a.scales + first) : Words<kRun>{},
            normalizes ? words_at<kRun>(a.biases + first) : Words<kRun>{},
            a.gains != nullptr ? words_at<kRun>(a.gains + first) : Words<kRun>{}};
  }
};

/// Leaves in `values` what goes to the first output, and stores the second.
OCTILE_DEVICE void finish_run(const NormalizationArguments& a, int row, int first, const Factors& factors,
                              bool normalizes, float inverse_deviation, float (&values)[kRun]) {
#pragma unroll
  for (int i = 0; normalizes && i < kRun; ++i) {
    values[i] = fmaf(values[i] * inverse_deviation, __uint_as_float(factors.scales.at[i]),
                     __uint_as_float(factors.biases.at[i]));
  }
  if (a.output_count > 1)
    store_run<Rounding::Quick>(a.outputs[1].view, row * a.outputs[1].pitch + first, 1, a.length - first, values);
  if (a.gains == nullptr) return;
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] *= __uint_as_float(factors.gains.at[i]);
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

/// Takes the mean out of a row, and returns the inverse of its deviation.
template <bool OneWarp, int Runs, typename Start>
OCTILE_DEVICE float center_row(const NormalizationArguments& a, const Start& start, float (&values)[Runs][kRun]) {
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
  return rsqrtf(fmaf(row_sum<OneWarp, 1>(a, squares), a.inverse_length, a.epsilon));
}

/// Gives the threads that share a row the largest of two magnitudes each. Their bits have the same order, and a NaN's
/// are the largest.
template <bool OneWarp>
OCTILE_DEVICE void spread_largest(const NormalizationArguments& a, uint32_t (&bits)[2]) {
  const auto in_warp = [&] {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (OneWarp && distance >= a.lanes) break;
      for (uint32_t& most : bits) most = max(most, __shfl_xor_sync(kAllLanes, most, distance));
    }
  };
  in_warp();
  if constexpr (!OneWarp) {
    __shared__ Words<2> partials[32];
    if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = {bits[0], bits[1]};
    __syncthreads();
    for (int i = 0; i < 2; ++i) bits[i] = partials[min(threadIdx.x % 32, blockDim.x / 32 - 1)].at[i];
    in_warp();
  }
}

/// Finds and stores the row's grid, and returns the first output's view with it.
template <bool OneWarp, int Runs, typename Start>
OCTILE_DEVICE View with_row_grid(const NormalizationArguments& a, int row, const Start& start,
                                 const float (&values)[Runs][kRun]) {
  float low = 0;
  float high = a.least_peak;
  float poison = 0;  // Keeps a NaN, which the extremes pass over.
#pragma unroll
  for (int i = 0; i < Runs * kRun; ++i) {
    if (start(i / kRun) + (a.whole_runs ? 0 : i % kRun) >= a.length) continue;
    low = fminf(low, values[i / kRun][i % kRun]);
    high = fmaxf(high, values[i / kRun][i % kRun]);
    poison = fmaf(values[i / kRun][i % kRun], 0, poison);
  }
  uint32_t bits[2] = {__float_as_uint(fabsf(low)), __float_as_uint(high + poison)};
  spread_largest<OneWarp>(a, bits);
  View view = a.outputs[0].view;
  view.scale = (__uint_as_float(bits[0]) + __uint_as_float(bits[1])) / 255;
  view.inverse_scale = 1 / view.scale;
  view.zero = rintf(__uint_as_float(bits[0]) / view.scale);
  if (start(0) == 0 && row < a.rows) {
    float* grid = reinterpret_cast<float*>(a.row_grids.view.data) + row * a.row_grids.pitch;
    grid[0] = view.scale;
    grid[1] = -view.zero * view.scale;
  }
  return view;
}

/// A block holds one row in registers. A block of one warp holds several if they are short, has room for its factors
/// too, and goes on to further rows.
template <int Runs, bool OneWarp, bool RoundsRows>
__global__ void __launch_bounds__(OneWarp ? 32 : kNormalizationMaxThreads, OneWarp ? kNormalizationWarps : 1)
    normalization(const __grid_constant__ NormalizationArguments a) {
  let_next_kernel_start();
  const bool normalizes = !RoundsRows || a.normalizes;
  const int lanes = OneWarp ? a.lanes : static_cast<int>(blockDim.x);
  const int lane = static_cast<int>(OneWarp ? threadIdx.x & (lanes - 1) : threadIdx.x);
  const int rows_at_once = OneWarp ? 32 >> (__ffs(lanes) - 1) : 1;
  const int own_row = OneWarp ? static_cast<int>(threadIdx.x) >> (__ffs(lanes) - 1) : 0;
  const auto start = [&](int run) { return (run * lanes + lane) * kRun; };
  // They arrive while the kernel before this one ends.
  constexpr int kHeld = OneWarp ? Runs : 1;
  Factors held[kHeld];
#pragma unroll
  for (int run = 0; run < kHeld; ++run) held[run] = Factors::at(a, normalizes, start(run));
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
    const float inverse_deviation = normalizes ? center_row<OneWarp>(a, start, values) : 1;
    const auto store = [&](const View& view, int run) {
      store_run<Rounding::Quick>(view, row * a.outputs[0].pitch + start(run), 1, a.length - start(run), values[run]);
    };
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      if (start(run) >= a.length || row >= a.rows) break;
      finish_run(a, row, start(run), run < kHeld ? held[run % kHeld] : Factors::at(a, normalizes, start(run)),
                 normalizes, inverse_deviation, values[run]);
      if constexpr (!RoundsRows) store(a.outputs[0].view, run);
    }
    if constexpr (RoundsRows) {
      const View view = typed(with_row_grid<OneWarp>(a, row, start, values), Storage::Byte);
#pragma unroll
      for (int run = 0; run < Runs; ++run) {
        if (start(run) < a.length && row < a.rows) store(view, run);
      }
    }
    first_row += row_step;
  } while (OneWarp && first_row < a.rows);
}

template <bool RoundsRows>
const void* kernel_of(int runs, bool one_warp) {
  if (!one_warp)
    return reinterpret_cast<const void*>(runs == 1 ? normalization<1, false, RoundsRows>
                                                   : normalization<kNormalizationMaxRuns, false, RoundsRows>);
  static_assert(kNormalizationMaxWarpRuns == 4);
  return reinterpret_cast<const void*>(runs == 2   ? normalization<2, true, RoundsRows>
                                       : runs == 3 ? normalization<3, true, RoundsRows>
                                                   : normalization<4, true, RoundsRows>);
}

}  // namespace

const void* normalization_kernel(int runs, bool one_warp, bool rounds_rows) {
  return rounds_rows ? kernel_of<true>(runs, one_warp) : kernel_of<false>(runs, one_warp);
}

}  // namespace octile::cuda
