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

inline void fold_columns(Fold kind, const float* values, std::int64_t rows, std::int64_t columns, float* results) {
  with_fold(kind, [&](auto constant) {
    for (std::int64_t column = 0; column < columns; column += kLanes) {
      auto result = read<Floats>(results + column);
      for (std::int64_t row = 0; row < rows; ++row)
        result = fold<constant>(result, read<Floats>(values + row * columns + column));
      write(results + column, result);
    }
  });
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

inline void normalize(const Normalization& normalization, const float* from, std::int64_t length, float* to) {
  const auto count = static_cast<float>(length);
  const auto value = [=](std::int64_t i) { return read<Floats>(from + i); };
  const Floats mean = normalization.center ? fold_line<Fold::Sum>(length, value) / count : Floats{};
  const Floats squares =
      fold_line<Fold::Sum>(length, [=](std::int64_t i) { return (value(i) - mean) * (value(i) - mean); });
  const float factor = 1 / __builtin_sqrtf(squares[0] / count + normalization.epsilon);
  const float* const scales = normalization.scales.data();
  const float* const biases = normalization.biases.data();
  for (std::int64_t i = 0; i < length; i += kLanes)
    write(to + i, multiply_add((value(i) - mean) * factor, read<Floats>(scales + i), read<Floats>(biases + i)));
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
