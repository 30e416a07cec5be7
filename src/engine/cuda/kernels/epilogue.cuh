#pragma once

// Scale, bias, residual, activation and rounding for every convolution kernel; sums never reach global memory.
//
// mma.sync and wgmma leave a thread with two rows, and two of every eight columns, of each block of its tile. The
// weights' packing order turns those columns into runs of neighbouring filters, and four threads into whole sectors.

#include "engine/cuda/kernels/activation.cuh"
#include "engine/cuda/kernels/runs.cuh"

namespace octile::cuda {

/// Int32 or Float32 bits: [block][eight columns][row][column].
template <int Stack, int Columns>
using Sums = uint32_t[Stack][Columns / 2];

/// Where a thread's share of a tile goes.
template <int Stack>
struct Destination {
  int pixels[Stack][2];       ///< Negative for a row that is not an output.
  int first_filter;           ///< Of the tile.
  const ColumnPair* columns;  ///< The tile's, in shared memory.
  std::byte* staging;         ///< The residual's place in shared memory: [run][thread].
  int thread, threads;        ///< Among those that share `staging`.
};

template <int Columns>
constexpr int kLevelRun = Columns % (4 * kWideRun) == 0 ? kWideRun : kNarrowRun;

OCTILE_DEVICE int quad_lane() { return static_cast<int>(threadIdx.x % 4); }

/// Needs a barrier before `shared` is read.
OCTILE_DEVICE void copy_columns(const Epilogue& epilogue, int first_filter, int filters, ColumnPair* shared) {
  for (int i = threadIdx.x; i < filters / 2; i += blockDim.x) shared[i] = epilogue.columns[first_filter / 2 + i];
}

/// Zeroes the sums, or starts them at `initial`, which is indexed by the tile's columns.
template <int Stack, int Columns>
OCTILE_DEVICE void start_sums(Sums<Stack, Columns>& sums, const std::int32_t* initial) {
#pragma unroll
  for (int eight = 0; eight < Columns / 8; ++eight) {
    Words<2> pair{};
    if (initial != nullptr) pair = words_at<2>(initial + eight * 8 + quad_lane() * 2);
#pragma unroll
    for (int i = 0; i < 4 * Stack; ++i) sums[i / 4][eight * 4 + i % 4] = pair.at[i % 2];
  }
}

template <int Stack>
OCTILE_DEVICE std::byte* staging_slot(const Destination<Stack>& to, int group, int row, int bytes) {
  return to.staging + ((group * Stack * 2 + row) * to.threads + to.thread) * bytes;
}

template <int Stack, int Columns, int Run, int ElementBytes>
OCTILE_DEVICE void stage_runs(const Epilogue& epilogue, const Destination<Stack>& to) {
  constexpr int kBytes = Run * ElementBytes;
  constexpr int kPiece = kBytes < 16 ? kBytes : 16;
  const int filter = to.first_filter + quad_lane() * Run;
#pragma unroll
  for (int row = 0; row < 2 * Stack; ++row) {
    const int pixel = to.pixels[row / 2][row % 2];
    const std::byte* source = epilogue.residual.view.data +
                              static_cast<std::int64_t>(pixel * epilogue.residual.pitch + filter) * ElementBytes;
#pragma unroll
    for (int group = 0; group < Columns / (4 * Run); ++group) {
      if (pixel < 0 || filter + group * 4 * Run >= epilogue.filters) continue;
#pragma unroll
      for (int at = 0; at < kBytes; at += kPiece) {
        start_copy<kPiece>(staging_slot(to, group, row, kBytes) + at, source + group * 4 * kBytes + at);
      }
    }
  }
}

/// Starts the residual on its way. Each thread fetches only what it will use, so no barrier is needed.
template <int Stack, int Columns>
OCTILE_DEVICE void stage_residual(const Epilogue& epilogue, const Destination<Stack>& to) {
  if (!epilogue.stage_residual) return;
  if (epilogue.levels) {
    stage_runs<Stack, Columns, kLevelRun<Columns>, 1>(epilogue, to);
  } else if (epilogue.residual.view.storage == Storage::Byte) {
    stage_runs<Stack, Columns, kNarrowRun, 1>(epilogue, to);
  } else if (epilogue.residual.view.storage == Storage::Half) {
    stage_runs<Stack, Columns, kNarrowRun, 2>(epilogue, to);
  } else {
    stage_runs<Stack, Columns, kNarrowRun, 4>(epilogue, to);
  }
  close_copy_group();
}

/// The end of the short way, for `Rows` runs that start at `filter`.
template <int Rows, int Run>
OCTILE_DEVICE void store_levels(const Epilogue& epilogue, float (&levels)[Rows][Run], const int* pixels, int filter) {
  if (epilogue.activation.kind == Activation::Kind::Clip) {
    transform<Rows * Run>(
        &levels[0][0], [&](float x) { return fminf(fmaxf(x, epilogue.activation.alpha), epilogue.activation.beta); });
  }
  const Pixels& output = epilogue.outputs[0];
#pragma unroll
  for (int row = 0; row < Rows; ++row) {
    Words<Run / 4> words;
#pragma unroll
    for (int i = 0; i < Run / 4; ++i) words.at[i] = pack_levels(&levels[row][4 * i]) ^ output.view.flip;
    if (pixels[row] >= 0 && filter < epilogue.filters) {
      words_at<Run / 4>(output.view.data + static_cast<uint32_t>(pixels[row] * output.pitch + filter)) = words;
    }
  }
}

template <int Stack, int Columns>
OCTILE_DEVICE void finish_tile_in_levels(const Epilogue& epilogue, const Sums<Stack, Columns>& sums,
                                         const Destination<Stack>& to) {
  constexpr int kLength = kLevelRun<Columns>;
#pragma unroll
  for (int group = 0; group < Columns / (4 * kLength); ++group) {
    float levels[2 * Stack][kLength];
#pragma unroll
    for (int pair = 0; pair < kLength / 2; ++pair) {
      const int eight = group * kLength / 2 + pair;
      const ColumnPair column = to.columns[eight * 4 + quad_lane()];
#pragma unroll
      for (int i = 0; i < 4 * Stack; ++i) {
        const auto sum = static_cast<float>(static_cast<int>(sums[i / 4][eight * 4 + i % 4]));
        levels[i / 2][pair * 2 + i % 2] = fmaf(sum, column.scales[i % 2], column.biases[i % 2]);
      }
    }
    if (epilogue.stage_residual) {
      const View& residual = epilogue.residual.view;
#pragma unroll
      for (int row = 0; row < 2 * Stack; ++row) {
        const Words<kLength / 4> words = words_at<kLength / 4>(staging_slot(to, group, row, kLength));
#pragma unroll
        for (int i = 0; i < kLength; ++i) {
          const float level = unpack_level(words.at[i / 4] ^ residual.flip, i % 4, residual.zero);
          levels[row][i] = fmaf(level, residual.scale, levels[row][i]);
        }
      }
    }
    store_levels(epilogue, levels, &to.pixels[0][0], to.first_filter + (group * 4 + quad_lane()) * kLength);
  }
}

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

/// The general way from scaled and biased values on. `staged` is the first row's residual in shared memory, if
/// the epilogue stages it, and the other rows' follow `staged_pitch` bytes apart.
template <int Rows, int Run>
OCTILE_DEVICE void finish_runs(const Epilogue& epilogue, float (&values)[Rows][Run], const int (&pixels)[Rows],
                               int filter, const std::byte* staged = nullptr, int staged_pitch = 0) {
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
        if (staged != nullptr && epilogue.stage_residual) {
          load_whole_run(epilogue.residual.view, staged + row * staged_pitch, residual);
        } else {
          load_run(epilogue.residual.view, pixels[row] * epilogue.residual.pitch + filter, 1,
                   pixels[row] < 0 ? 0 : count, residual);
        }
#pragma unroll
        for (int i = 0; i < Run; ++i) values[row][i] += residual[i];
      }
    }
    if (turn == 0) activate_runs(epilogue, values, filter);
  }
#pragma unroll 1
  for (int index = 0; index < epilogue.output_count; ++index) {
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
                             uint32_t (&picked)[2 * kNarrowRun], int (&pixels)[2]) {
  if constexpr (First + 1 == Last) {
    const auto pick = [](auto& into, auto from) {
      asm volatile("mov.b32 %0, %1; // %2" : "=r"(into) : "r"(from), "n"(First));
    };
#pragma unroll
    for (int i = 0; i < 2 * kNarrowRun; ++i) pick(picked[i], sums[First % Stack][First / Stack * 2 * kNarrowRun + i]);
    pick(pixels[0], to.pixels[First % Stack][0]);
    pick(pixels[1], to.pixels[First % Stack][1]);
  } else if (constexpr int kMiddle = (First + Last) / 2; turn < kMiddle) {
    pick_sums<Stack, Columns, First, kMiddle>(sums, to, turn, picked, pixels);
  } else {
    pick_sums<Stack, Columns, kMiddle, Last>(sums, to, turn, picked, pixels);
  }
}

/// The general way. Its code is long, so the loop stays rolled and each turn picks its sums by a branch.
template <int Stack, int Columns>
OCTILE_DEVICE void finish_tile_in_reals(const Epilogue& epilogue, const Sums<Stack, Columns>& sums,
                                        const Destination<Stack>& to) {
  constexpr int kTurns = Stack * Columns / (4 * kNarrowRun);
#pragma unroll 1
  for (int turn = 0; turn < kTurns; ++turn) {
    uint32_t picked[2 * kNarrowRun];
    int pixels[2];
    pick_sums<Stack, Columns, 0, kTurns>(sums, to, turn, picked, pixels);
    const int group = turn / Stack;
    float values[2][kNarrowRun];
#pragma unroll
    for (int pair = 0; pair < kNarrowRun / 2; ++pair) {
      const ColumnPair column = to.columns[(group * 4 + pair) * 4 + quad_lane()];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i / 2][pair * 2 + i % 2] =
            fmaf(real_sum(epilogue, picked[pair * 4 + i]), column.scales[i % 2], column.biases[i % 2]);
      }
    }
    const int bytes = kNarrowRun * static_cast<int>(epilogue.residual.view.storage);
    finish_runs(epilogue, values, pixels, to.first_filter + (group * 4 + quad_lane()) * kNarrowRun,
                staging_slot(to, group, turn % Stack * 2, bytes), to.threads * bytes);
  }
}

template <int Stack, int Columns>
OCTILE_DEVICE void finish_tile(const Epilogue& epilogue, const Sums<Stack, Columns>& sums,
                               const Destination<Stack>& to) {
  await_copy_groups<0>();
  if (epilogue.levels) {
    finish_tile_in_levels<Stack, Columns>(epilogue, sums, to);
  } else {
    finish_tile_in_reals<Stack, Columns>(epilogue, sums, to);
  }
}

}  // namespace octile::cuda
