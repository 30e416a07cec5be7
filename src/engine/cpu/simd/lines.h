#pragma once

// Work along whole rows of floats: sums and extremes, Softmax, normalization, and attention for a lone query.

#include "engine/cpu/kernel_set.h"
#include "engine/cpu/simd/arithmetic.h"

namespace octile::cpu {
namespace {

template <Fold kFold>
Floats fold(Floats a, Floats b) {
  return kFold == Fold::Sum ? a + b : kFold == Fold::Max ? at_least(a, b) : at_most(a, b);
}

template <Fold kFold>
inline constexpr float kNeutral = kFold == Fold::Sum   ? 0
                                  : kFold == Fold::Max ? -kInfinity
                                                       : kInfinity;

/// Leaves the result in every lane.
template <Fold kFold, int kDistance = kLanes / 2>
Floats fold_lanes(Floats x) {
  if constexpr (kDistance == 0) {
    return x;
  } else {
    const auto partners = shuffled(x, x, [](int lane) { return lane ^ kDistance; });
    return fold_lanes<kFold, kDistance / 2>(fold<kFold>(x, partners));
  }
}

/// Folds `map(i)`, which is the vector at element i, over `count` elements. The last vector may reach past them.
template <Fold kFold, typename Map>
[[gnu::always_inline]] inline Floats fold_line(std::int64_t count, Map map) {
  const Floats neutral = splat(kNeutral<kFold>);
  Floats even = neutral;
  Floats odd = neutral;
  std::int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    even = fold<kFold>(even, map(i));
    odd = fold<kFold>(odd, map(i + kLanes));
  }
  for (; i < count; i += kLanes)
    even = fold<kFold>(even, lane_numbers() < static_cast<int>(count - i) ? map(i) : neutral);
  return fold_lanes<kFold>(fold<kFold>(even, odd));
}

template <typename Body>
void with_fold(Fold kind, Body body) {
  if (kind == Fold::Sum) return body(std::integral_constant<Fold, Fold::Sum>{});
  kind == Fold::Max ? body(std::integral_constant<Fold, Fold::Max>{}) : body(std::integral_constant<Fold, Fold::Min>{});
}

inline void fold_rows(Fold kind, const float* values, std::int64_t rows, std::int64_t columns, float* results) {
  with_fold(kind, [&](auto constant) {
    for (std::int64_t row = 0; row < rows; ++row, values += columns) {
      const Floats line = fold_line<constant>(columns, [=](std::int64_t i) { return read<Floats>(values + i); });
      results[row] = fold<constant>(splat(results[row]), line)[0];
    }
  });
}

inline void softmax_rows(float* values, std::int64_t rows, std::int64_t columns, std::int64_t pitch) {
  for (std::int64_t row = 0; row < rows; ++row, values += pitch) {
    const Floats largest = fold_line<Fold::Max>(columns, [=](std::int64_t i) { return read<Floats>(values + i); });
    const Floats sum = fold_line<Fold::Sum>(columns, [=](std::int64_t i) {
      const Floats weights = exponential(read<Floats>(values + i) - largest);
      write(values + i, weights);
      return weights;
    });
    map_vectors(values, columns, [share = 1.0F / sum](Floats x) { return x * share; });
  }
}

inline void softmax_columns(float* values, std::int64_t rows, std::int64_t pitch) {
  for (float* column = values; column < values + pitch; column += kLanes) {
    const float* const end = column + rows * pitch;
    Floats largest = splat(-kInfinity);
    for (const float* at = column; at < end; at += pitch) largest = at_least(largest, read<Floats>(at));
    Floats sum{};
    for (float* at = column; at < end; at += pitch) {
      write(at, exponential(read<Floats>(at) - largest));
      sum += read<Floats>(at);
    }
    for (float* at = column; at < end; at += pitch) write(at, read<Floats>(at) / sum);
  }
}

/// Each step is taken for all rows before the next, so that short rows need not wait for their own folds.
[[gnu::flatten]] inline void weigh_scores(const Scores& work) {
  const Scores scores = work;  // A copy that the stores cannot alias.
  const auto seen = [&](std::int64_t row) { return std::min(scores.columns, scores.first_seen + row); };
  for (std::int64_t row = 0; row < scores.rows; ++row) {
    float* const line = scores.values + row * scores.pitch;
    const std::int64_t count = seen(row);
    Floats largest = splat(-kInfinity);
    const auto take = [&](std::int64_t i, int some) {
      Floats x = read<Floats>(line + i) * scores.scale;
      if (scores.mask != nullptr) x += read_some<Floats>(scores.mask + row * scores.mask_pitch + i, some * kWordBytes);
      if (some < kLanes) x = lane_numbers() < some ? x : splat(-kInfinity);
      write(line + i, x);
      largest = at_least(largest, x);
    };
    std::int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) take(i, kLanes);
    if (i < count) take(i, static_cast<int>(count - i));
    largest = fold_lanes<Fold::Max>(largest);
    scores.shares[row] = largest[0] == -kInfinity ? 0 : largest[0];
  }
  for (std::int64_t row = 0; row < scores.rows; ++row) {
    float* const line = scores.values + row * scores.pitch;
    const std::int64_t count = seen(row);
    const Floats largest = splat(scores.shares[row]);
    Floats sum{};
    std::int64_t i = 0;
    for (; i < count; i += kLanes) {
      const Floats weights = power_of_two((read<Floats>(line + i) - largest) * kLog2E);
      write(line + i, weights);
      sum += weights;
    }
    for (; i < scores.columns; i += kLanes) write(line + i, Floats{});
    scores.shares[row] = fold_lanes<Fold::Sum>(sum)[0];
  }
  map_vectors(scores.shares, scores.rows, [](Floats sums) { return sums == 0 ? sums : 1.0F / sums; });
}

/// Likewise.
[[gnu::flatten]] inline void normalize(const Normalization& normalization, const Block& source, float* to,
                                       std::int64_t pitch) {
  const Block block = source;  // A copy that the stores cannot alias.
  const auto count = static_cast<float>(block.columns);
  const auto values_of = [&](std::int64_t row) {
    return [from = reinterpret_cast<const float*>(block.data) + row * block.row_stride](std::int64_t i) {
      return read<Floats>(from + i);
    };
  };
  float means[kMostNormalizedRows]{};
  float factors[kMostNormalizedRows]{};
  for (std::int64_t row = 0; normalization.center && row < block.rows; ++row)
    means[row] = fold_line<Fold::Sum>(block.columns, values_of(row))[0] / count;
  for (std::int64_t row = 0; row < block.rows; ++row) {
    const auto square = [value = values_of(row), mean = splat(means[row])](std::int64_t i) {
      return (value(i) - mean) * (value(i) - mean);
    };
    factors[row] = 1 / __builtin_sqrtf(fold_line<Fold::Sum>(block.columns, square)[0] / count + normalization.epsilon);
  }
  const float* const scales = normalization.scales.data();
  const float* const biases = normalization.biases.data();
  for (std::int64_t row = 0; row < block.rows; ++row, to += pitch) {
    const auto value = values_of(row);
    const Floats mean = splat(means[row]);
    const Floats factor = splat(factors[row]);
    for (std::int64_t i = 0; i < block.columns; i += kLanes)
      write(to + i, multiply_add((value(i) - mean) * factor, read<Floats>(scales + i), read<Floats>(biases + i)));
  }
}

inline void dot_rows(const Block& matrix, const float* vector, float* results) {
  const auto* row = reinterpret_cast<const float*>(matrix.data);
  for (std::int64_t r = 0; r < matrix.rows; ++r, row += matrix.row_stride) {
    Floats sums{};
    for (std::int64_t i = 0; i < matrix.columns; i += kLanes)
      sums = multiply_add(read<Floats>(row + i), read<Floats>(vector + i), sums);
    results[r] = fold_lanes<Fold::Sum>(sums)[0];
  }
}

template <int kVectors>
void weigh_columns(const Block& matrix, std::int64_t column, const float* weights, float* results) {
  Floats sums[kVectors]{};
  const float* row = reinterpret_cast<const float*>(matrix.data) + column;
  for (std::int64_t r = 0; r < matrix.rows; ++r, row += matrix.row_stride)
    unrolled<kVectors>(
        [&](auto v) { sums[v] = multiply_add(read<Floats>(row + v * kLanes), splat(weights[r]), sums[v]); });
  unrolled<kVectors>([&](auto v) { write(results + column + v * kLanes, sums[v]); });
}

inline void weigh_rows(const Block& matrix, const float* weights, float* results) {
  std::int64_t column = 0;
  for (; column + 4 * kLanes <= matrix.columns; column += 4 * kLanes)
    weigh_columns<4>(matrix, column, weights, results);
  for (; column < matrix.columns; column += kLanes) weigh_columns<1>(matrix, column, weights, results);
}

}  // namespace
}  // namespace octile::cpu
