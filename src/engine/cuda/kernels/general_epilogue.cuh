#pragma once

// The epilogue for any types, alignment and activation.

#include "engine/cuda/kernels/activation.cuh"
#include "engine/cuda/kernels/runs.cuh"
#include "engine/cuda/kernels/tile.cuh"

namespace octile::cuda {

template <int Rows, int Run>
OCTILE_DEVICE void activate_runs(const Epilogue& epilogue, float (&values)[Rows][Run], int filter) {
  if (epilogue.activation.kind != Activation::Kind::PRelu) return activate<Rows * Run>(epilogue.activation, values[0]);
#pragma unroll
  for (int i = 0; i < Run; ++i) {
    const float slope = epilogue.slopes[filter + i];
#pragma unroll
    for (int row = 0; row < Rows; ++row) values[row][i] *= values[row][i] < 0 ? slope : 1.0F;
  }
}

/// From scaled and biased values on.
template <int Rows, int Run>
OCTILE_DEVICE void finish_runs(const Epilogue& epilogue, float (&values)[Rows][Run], const int (&pixels)[Rows],
                               int filter) {
  const int count = epilogue.filters - filter;
  if (count <= 0) return;
  // Two turns, so that the activation's code exists once whichever side of it the residual is on.
  const bool late = epilogue.residual_kind == Epilogue::Residual::AfterActivation;
#pragma unroll 1
  for (int turn = 0; turn <= static_cast<int>(late); ++turn) {
    if (epilogue.residual_kind != Epilogue::Residual::None && turn == static_cast<int>(late)) {
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        float residual[Run];
        load_run(epilogue.residual.view, pixels[row] * epilogue.residual.pitch + filter, 1, pixels[row] < 0 ? 0 : count,
                 residual);
#pragma unroll
        for (int i = 0; i < Run; ++i) values[row][i] += residual[i];
      }
    }
    if (turn == 0) activate_runs(epilogue, values, filter);
  }
#pragma unroll 1
  for (int index = epilogue.output_count - 1; index >= 0; --index) {
    if (index == 0 && epilogue.gains != nullptr) {
#pragma unroll
      for (int i = 0; i < Rows * Run; ++i) values[i / Run][i % Run] *= epilogue.gains[filter + i % Run];
    }
    const Pixels& output = epilogue.outputs[index];
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      if (pixels[row] < 0) continue;
      store_run<Rounding::Quick>(output.view, pixels[row] * output.pitch + filter, 1, count, values[row]);
    }
  }
}

OCTILE_DEVICE float real_sum(const Epilogue& epilogue, uint32_t sum) {
  return epilogue.integer_sums ? static_cast<float>(static_cast<int>(sum)) : __uint_as_float(sum);
}

/// Branches to the sums of `turn`. Each branch's text differs, or the compiler would merge them into an indexed array
/// in local memory.
template <int Stack, int Columns, int First, int Last>
OCTILE_DEVICE void pick_sums(const Sums<Stack, Columns>& sums, const Destination<Stack>& to, int turn,
                             uint32_t (&picked)[2 * kRun], int (&pixels)[2]) {
  if constexpr (First + 1 == Last) {
    const auto pick = [](auto& into, auto from) {
      asm volatile("mov.b32 %0, %1; // %2" : "=r"(into) : "r"(from), "n"(First));
    };
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) pick(picked[i], sums[First % Stack][First / Stack * 2 * kRun + i]);
    pick(pixels[0], to.pixels[First % Stack][0]);
    pick(pixels[1], to.pixels[First % Stack][1]);
  } else if (constexpr int kMiddle = (First + Last) / 2; turn < kMiddle) {
    pick_sums<Stack, Columns, First, kMiddle>(sums, to, turn, picked, pixels);
  } else {
    pick_sums<Stack, Columns, kMiddle, Last>(sums, to, turn, picked, pixels);
  }
}

/// The code is long, so the loop stays rolled and each turn picks its sums by a branch.
template <int Stack, int Columns>
OCTILE_DEVICE void finish_any_tile(const Epilogue& epilogue, const Sums<Stack, Columns>& sums,
                                   const Destination<Stack>& to) {
  constexpr int kTurns = Stack * Columns / (4 * kRun);
#pragma unroll 1
  for (int turn = 0; turn < kTurns; ++turn) {
    uint32_t picked[2 * kRun];
    int pixels[2];
    pick_sums<Stack, Columns, 0, kTurns>(sums, to, turn, picked, pixels);
    const int group = turn / Stack;
    float values[2][kRun];
#pragma unroll
    for (int pair = 0; pair < kRun / 2; ++pair) {
      const ColumnPair column = to.columns[(group * 4 + pair) * 4 + quad_lane()];
      float reals[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) reals[i] = real_sum(epilogue, picked[pair * 4 + i]);
      if (epilogue.row_grids_pitch > 0) {
        const float2 weight_sums = weight_sums_of(epilogue, to.first_filter, group * 4 + pair);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          reals[i] = grid_of_row(epilogue, pixels[i / 2])
                         .real_sum(picked[pair * 4 + i], i % 2 == 0 ? weight_sums.x : weight_sums.y);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i / 2][pair * 2 + i % 2] = fmaf(reals[i], column.scales[i % 2], column.biases[i % 2]);
    }
    finish_runs(epilogue, values, pixels, to.first_filter + (group * 4 + quad_lane()) * kRun);
  }
}

}  // namespace octile::cuda
