#pragma once

// Scale, bias, residual, activation and rounding for every convolution kernel; sums never reach global memory.
// This file has the unrolled paths for aligned operands, in which each run is one access; see Epilogue::Path.

#include "engine/cuda/kernels/general_epilogue.cuh"

namespace octile::cuda {

using Path = Epilogue::Path;

template <Path Kind, int Columns>
constexpr int kPathRun = run_length(Kind, Columns);

/// Where the residual of a thread's `run` and `row` waits.
template <int Stack>
OCTILE_DEVICE std::byte* staging_slot(const Destination<Stack>& to, int run, int row, int bytes) {
  return to.staging + ((run * Stack * 2 + row) * to.threads + to.thread) * bytes;
}

template <int Length, Storage Type, int Stack, int Columns>
OCTILE_DEVICE void stage_runs(const Epilogue& epilogue, const Destination<Stack>& to) {
  constexpr int kBytes = Length * static_cast<int>(Type);
  constexpr int kPiece = kBytes < 16 ? kBytes : 16;
  const int filter = to.first_filter + quad_lane() * Length;
#pragma unroll
  for (int row = 0; row < 2 * Stack; ++row) {
    const int pixel = to.pixels[row / 2][row % 2];
    const std::byte* source =
        epilogue.residual.view.data +
        static_cast<std::int64_t>(pixel * epilogue.residual.pitch + filter) * static_cast<int>(Type);
#pragma unroll
    for (int run = 0; run < Columns / (4 * Length); ++run) {
      if (pixel < 0 || filter + run * 4 * Length >= epilogue.filters) continue;
#pragma unroll
      for (int at = 0; at < kBytes; at += kPiece)
        start_copy<kPiece>(staging_slot(to, run, row, kBytes) + at, source + run * 4 * kBytes + at);
    }
  }
}

/// Calls `work` with the residual's type as a constant.
template <Path Kind, bool Rich, typename Work>
OCTILE_DEVICE void with_residual_type(const Epilogue& epilogue, const Work& work) {
  if constexpr (Rich && Kind != Path::Levels) {
    with_storage(epilogue.residual.view.storage, work);
  } else {
    work(StorageConstant<static_cast<Storage>(Kind)>());
  }
}

/// Starts the residual on its way to shared memory. Each thread fetches only what it will use, so no barrier is needed.
template <Path Kind, bool Rich, int Stack, int Columns>
OCTILE_DEVICE void stage_along(const Epilogue& epilogue, const Destination<Stack>& to) {
  if constexpr (Kind != Path::General && Kind != Path::Gated) {
    if (epilogue.residual_kind == Epilogue::Residual::None) return;
    with_residual_type<Kind, Rich>(epilogue, [&]<Storage Type>(StorageConstant<Type> /*tag*/) {
      stage_runs<kPathRun<Kind, Columns>, Type, Stack, Columns>(epilogue, to);
    });
    close_copy_group();
  }
}

/// The same for a kernel that holds every path, or only the `Plain` one.
template <int Stack, int Columns, bool Plain>
OCTILE_DEVICE void stage_residual(const Epilogue& epilogue, const Destination<Stack>& to) {
  if (Plain || epilogue.path == Path::Levels) return stage_along<Path::Levels, true, Stack, Columns>(epilogue, to);
  if (epilogue.path == Path::Halves) stage_along<Path::Halves, true, Stack, Columns>(epilogue, to);
  if (epilogue.path == Path::Floats) stage_along<Path::Floats, true, Stack, Columns>(epilogue, to);
}

/// Scales and biases `Length` columns of each row, starting with the thread's `first` pair.
template <bool Integers, int Stack, int Columns, int Length>
OCTILE_DEVICE void scale_sums(const Sums<Stack, Columns>& sums, const Destination<Stack>& to, int first,
                              float (&values)[2 * Stack][Length]) {
#pragma unroll
  for (int pair = 0; pair < Length / 2; ++pair) {
    const ColumnPair column = to.columns[(first + pair) * 4 + quad_lane()];
#pragma unroll
    for (int i = 0; i < 4 * Stack; ++i) {
      const uint32_t bits = sums[i / 4][(first + pair) * 4 + i % 4];
      const float sum = Integers ? static_cast<float>(static_cast<int>(bits)) : __uint_as_float(bits);
      values[i / 2][pair * 2 + i % 2] = fmaf(sum, column.scales[i % 2], column.biases[i % 2]);
    }
  }
}

/// The same for rows that have grids of their own.
template <int Stack, int Columns, int Length>
OCTILE_DEVICE void scale_sums_by_row(const Epilogue& epilogue, const Sums<Stack, Columns>& sums,
                                     const Destination<Stack>& to, int first, float (&values)[2 * Stack][Length]) {
#pragma unroll
  for (int row = 0; row < 2 * Stack; ++row) {
    const RowGrid grid = grid_of_row(epilogue, to.pixels[row / 2][row % 2]);
#pragma unroll
    for (int i = 0; i < Length; ++i) {
      const int pair = first + i / 2;
      const ColumnPair column = to.columns[pair * 4 + quad_lane()];
      const float2 weight_sums = weight_sums_of(epilogue, to.first_filter, pair);
      const float sum =
          grid.real_sum(sums[row / 2][pair * 4 + row % 2 * 2 + i % 2], i % 2 == 0 ? weight_sums.x : weight_sums.y);
      values[row][i] = fmaf(sum, column.scales[i % 2], column.biases[i % 2]);
    }
  }
}

template <bool Rich, bool Float8, int Stack, int Columns>
OCTILE_DEVICE void scale_to_reals(const Epilogue& epilogue, const Sums<Stack, Columns>& sums,
                                  const Destination<Stack>& to, int first, float (&values)[2 * Stack][kRun]) {
  if (Rich && !Float8 && epilogue.row_grids_pitch > 0) {
    scale_sums_by_row<Stack, Columns>(epilogue, sums, to, first, values);
  } else if (!Float8 && epilogue.integer_sums) {
    scale_sums<true, Stack, Columns>(sums, to, first, values);
  } else {
    scale_sums<false, Stack, Columns>(sums, to, first, values);
  }
}

template <int Count>
OCTILE_DEVICE void store_words(const Epilogue& epilogue, const Pixels& output, int element_bytes, int pixel, int filter,
                               const Words<Count>& words) {
  const std::uint64_t offset = static_cast<uint32_t>(pixel * output.pitch + filter);
  if (pixel >= 0 && filter < epilogue.filters) words_at<Count>(output.view.data + offset * element_bytes) = words;
}

template <int Count>
OCTILE_DEVICE void convert_to_levels(const View& output, float* values) {
  transform<Count>(values, [&](float x) { return fmaf(x, output.inverse_scale, output.zero); });
}

template <int Length, bool Float8>
OCTILE_DEVICE void store_bytes(const Epilogue& epilogue, const Pixels& output, int pixel, int filter,
                               const float* levels) {
  Words<Length / 4> words;
#pragma unroll
  for (int i = 0; i < Length / 4; ++i)
    words.at[i] = Float8 ? pack_float8(&levels[4 * i]) : pack_levels(&levels[4 * i]) ^ output.view.flip;
  store_words(epilogue, output, 1, pixel, filter, words);
}

/// `map(value, factor)` for each value, where the factor turns that column's real values into levels.
template <int Rows, int Length, typename Map>
OCTILE_DEVICE void map_with_factors(float (&values)[Rows][Length], const float (&factors)[Length], const Map& map) {
#pragma unroll
  for (int i = 0; i < Rows * Length; ++i)
    values[i / Length][i % Length] = map(values[i / Length][i % Length], factors[i % Length]);
}

/// The first half of Path::Levels: an activation or gains that need real values. Without them, they are levels already.
template <int Rows, int Length>
OCTILE_DEVICE void bend_into_levels(const Epilogue& epilogue, float (&values)[Rows][Length], const float* gains) {
  if (!bends(epilogue)) return;
  const View& output = epilogue.outputs[0].view;
  float factors[Length];
#pragma unroll
  for (int first = 0; first < Length; first += 4) {
    const uint32_t plain = __float_as_uint(output.inverse_scale);
    Words<4> words{plain, plain, plain, plain};
    if (epilogue.gains != nullptr) words = words_at<4>(gains + first);
#pragma unroll
    for (int i = 0; i < 4; ++i) factors[first + i] = __uint_as_float(words.at[i]);
  }
  const Function& curve = epilogue.activation;
  const auto gated = [&](float x, float factor, float argument) {
    return fmaf(x, fmaf(approximate_tanh(argument), factor, factor), output.zero);
  };
  if (curve.kind == Activation::Kind::Silu && curve.beta == 0) {
    map_with_factors(values, factors, [&](float x, float factor) { return gated(x, factor, x); });
  } else if (curve.kind == Activation::Kind::Silu) {
    map_with_factors(values, factors,
                     [&](float x, float factor) { return gated(x, factor, fmaf(curve.beta * x, x * x, x)); });
  } else if (curve.kind == Activation::Kind::Gelu) {
    map_with_factors(values, factors, [&](float x, float factor) { return fmaf(gelu(x), factor, output.zero); });
  } else {
    if (curve.kind == Activation::Kind::Clip) {
      clip<Rows * Length>(curve, values[0]);
    } else if (curve.kind != Activation::Kind::None) {
      bend_by_pieces<Rows * Length>(curve, values[0]);
    }
    map_with_factors(values, factors, [&](float x, float factor) { return fmaf(x, factor, output.zero); });
  }
}

template <int Rows, int Length>
OCTILE_DEVICE void clip_levels(const Epilogue& epilogue, float (&levels)[Rows][Length]) {
  if (epilogue.activation.kind == Activation::Kind::Clip && epilogue.gains == nullptr)
    clip<Rows * Length>(epilogue.activation, levels[0]);
}

/// The second half, for `Rows` runs that start at `filter`.
template <bool Float8 = false, int Rows, int Length>
OCTILE_DEVICE void store_levels(const Epilogue& epilogue, float (&levels)[Rows][Length], const int* pixels,
                                int filter) {
  clip_levels(epilogue, levels);
#pragma unroll
  for (int row = 0; row < Rows; ++row)
    store_bytes<Length, Float8>(epilogue, epilogue.outputs[0], pixels[row], filter, levels[row]);
}

template <int Stack>
OCTILE_DEVICE const float* gains_of(const Epilogue& epilogue, const Destination<Stack>& to) {
  return to.gains ? to.gains : epilogue.gains + to.first_filter;
}

template <int Length>
OCTILE_DEVICE void add_levels(const View& residual, const Words<Length / 4> words, float (&levels)[Length]) {
#pragma unroll
  for (int i = 0; i < Length; ++i)
    levels[i] = fmaf(unpack_level(words.at[i / 4] ^ residual.flip, i % 4, residual.zero), residual.scale, levels[i]);
}

template <bool Rich, int Stack, int Columns, bool Float8>
OCTILE_DEVICE void finish_in_levels(const Epilogue& epilogue, const Sums<Stack, Columns>& sums,
                                    const Destination<Stack>& to) {
  constexpr int kLength = kPathRun<Path::Levels, Columns>;
#pragma unroll
  for (int run = 0; run < Columns / (4 * kLength); ++run) {
    float levels[2 * Stack][kLength];
    scale_sums<!Float8, Stack, Columns>(sums, to, run * kLength / 2, levels);
    const int column = (run * 4 + quad_lane()) * kLength;
    const auto add_residual = [&] {
#pragma unroll
      for (int row = 0; row < 2 * Stack; ++row)
        add_levels(epilogue.residual.view, words_at<kLength / 4>(staging_slot(to, run, row, kLength)), levels[row]);
    };
    if (!Float8 && epilogue.residual_kind == Epilogue::Residual::BeforeActivation) add_residual();
    if constexpr (Rich) {
      bend_into_levels(epilogue, levels, gains_of(epilogue, to) + column);
      if (!Float8 && epilogue.residual_kind == Epilogue::Residual::AfterActivation) add_residual();
    }
    store_levels<Float8>(epilogue, levels, &to.pixels[0][0], to.first_filter + column);
  }
}

/// Path::Halves and Path::Floats, whose runs are 16 bytes. A turn takes eight columns of each row: one run or two.
template <Path Kind, bool Rich, int Stack, int Columns, bool Float8>
OCTILE_DEVICE void finish_in_reals(const Epilogue& epilogue, const Sums<Stack, Columns>& sums,
                                   const Destination<Stack>& to) {
  constexpr int kLength = kPathRun<Kind, Columns>;
#pragma unroll
  for (int turn = 0; turn < Columns / 32; ++turn) {
    float values[2 * Stack][8];
    const auto for_each_run = [&](const auto& visit) {
#pragma unroll
      for (int i = 0; i < 2 * Stack * 8; i += kLength) {
        const int run = (turn * 8 + i % 8) / kLength;
        visit(&values[i / 8][i % 8], run, i / 8, to.first_filter + (run * 4 + quad_lane()) * kLength);
      }
    };
    scale_to_reals<Rich, Float8, Stack, Columns>(epilogue, sums, to, turn * 4, values);
    const auto add_residual = [&] {
      with_residual_type<Kind, Rich>(epilogue, [&]<Storage Type>(StorageConstant<Type> type) {
        for_each_run([&](float* reals, int run, int row, int /*filter*/) {
          float residual[kLength];
          load_whole_run(typed(epilogue.residual.view, type),
                         staging_slot(to, run, row, kLength * static_cast<int>(Type)), residual);
#pragma unroll
          for (int i = 0; i < kLength; ++i) reals[i] += residual[i];
        });
      });
    };
    if (epilogue.residual_kind == Epilogue::Residual::BeforeActivation) add_residual();
    if (epilogue.activation.kind == Activation::Kind::Clip) clip<2 * Stack * 8>(epilogue.activation, values[0]);
    if constexpr (Rich) {
      if (is_curve(epilogue.activation.kind)) bend<2 * Stack * 8>(epilogue.activation, values[0]);
      if (epilogue.residual_kind == Epilogue::Residual::AfterActivation) add_residual();
    }
    if (epilogue.outputs[0].view.data != nullptr) {
      for_each_run([&](const float* reals, int /*run*/, int row, int filter) {
        Words<4> words;
#pragma unroll
        for (int i = 0; i < 4; ++i)
          words.at[i] = Kind == Path::Halves ? pack_halves(&reals[2 * i]) : __float_as_uint(reals[i]);
        store_words(epilogue, epilogue.outputs[0], static_cast<int>(Kind), to.pixels[row / 2][row % 2], filter, words);
      });
    }
    if (epilogue.outputs[1].view.data != nullptr) {
      for_each_run([&](float* reals, int /*run*/, int row, int filter) {
        if (Rich && epilogue.gains != nullptr) {
          const Words<kLength> gains = words_at<kLength>(gains_of(epilogue, to) + (filter - to.first_filter));
#pragma unroll
          for (int i = 0; i < kLength; ++i) reals[i] *= __uint_as_float(gains.at[i]);
        }
        convert_to_levels<kLength>(epilogue.outputs[1].view, reals);
        store_bytes<kLength, Float8>(epilogue, epilogue.outputs[1], to.pixels[row / 2][row % 2], filter, reals);
      });
    }
  }
}

template <int Count>
OCTILE_DEVICE void round_onto(const Epilogue::InnerGrid& grid, float* values) {
  constexpr float kRounder = 0x1.8p23F;
  if (grid.scale == 0) return;
  transform<Count>(values, [&](float x) {
    const float level = fmaf(x, grid.inverse_scale, kRounder);
    return (fminf(fmaxf(level, kRounder + grid.lowest), kRounder + grid.highest) - kRounder) * grid.scale;
  });
}

template <int Stack, int Columns>
OCTILE_DEVICE void finish_gated(const Epilogue& epilogue, const Sums<Stack, Columns>& sums,
                                const Destination<Stack>& to) {
  constexpr int kCount = 2 * Stack * kRun;
#pragma unroll
  for (int turn = 0; turn < Columns / kGatedColumns; ++turn) {
    const int channel = (to.first_filter + turn * kGatedColumns) / 2 + quad_lane() * kRun;
    Words<kRun> gains{};
    if (epilogue.gains != nullptr) gains = words_at<kRun>(epilogue.gains + channel);
    float halves[2][2 * Stack][kRun];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scale_to_reals<true, false, Stack, Columns>(epilogue, sums, to, (turn * 2 + half) * 4, halves[half]);
      if (half == 0) activate<kCount>(epilogue.activation, halves[0][0]);
      round_onto<kCount>(epilogue.gate[half], halves[half][0]);
    }
    float (&values)[2 * Stack][kRun] = halves[0];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i / kRun][i % kRun] *= halves[1][i / kRun][i % kRun];
    if (epilogue.gains != nullptr) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i / kRun][i % kRun] *= __uint_as_float(gains.at[i % kRun]);
    }
    const Pixels& output = epilogue.outputs[0];
    const int count = epilogue.filters / 2 - channel;
#pragma unroll
    for (int row = 0; row < 2 * Stack; ++row) {
      if (const int pixel = to.pixels[row / 2][row % 2]; pixel >= 0 && count > 0)
        store_run<Rounding::Quick>(output.view, pixel * output.pitch + channel, 1, count, values[row]);
    }
  }
}

/// Unless it is `Rich`, it leaves out the code that only `is_rich` epilogues need. With `Float8` the sums are floats,
/// and the bytes that it writes are FP8. A staged residual must have arrived.
template <Path Kind, bool Rich, int Stack, int Columns, bool Float8 = false>
OCTILE_DEVICE void finish_along(const Epilogue& epilogue, const Sums<Stack, Columns>& sums,
                                const Destination<Stack>& to) {
  if constexpr (Kind == Path::Levels) {
    finish_in_levels<Rich, Stack, Columns, Float8>(epilogue, sums, to);
  } else if constexpr (Kind == Path::Gated) {
    finish_gated<Stack, Columns>(epilogue, sums, to);
  } else if constexpr (Kind == Path::General) {
    finish_any_tile<Stack, Columns>(epilogue, sums, to);
  } else {
    finish_in_reals<Kind, Rich, Stack, Columns, Float8>(epilogue, sums, to);
  }
}

/// The same for a kernel that holds every path, or only the `Plain` one.
template <int Stack, int Columns, bool Plain>
OCTILE_DEVICE void finish_tile(const Epilogue& epilogue, const Sums<Stack, Columns>& sums,
                               const Destination<Stack>& to) {
  if (Plain || epilogue.path == Path::Levels) {
    finish_along<Path::Levels, !Plain, Stack, Columns>(epilogue, sums, to);
  } else if (epilogue.path == Path::Halves) {
    finish_along<Path::Halves, true, Stack, Columns>(epilogue, sums, to);
  } else if (epilogue.path == Path::Floats) {
    finish_along<Path::Floats, true, Stack, Columns>(epilogue, sums, to);
  } else {
    finish_along<Path::General, false, Stack, Columns>(epilogue, sums, to);
  }
}

}  // namespace octile::cuda
