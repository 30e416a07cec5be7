#pragma once

// Work that treats all the channels of some pixels alike: sums and extremes, moments, pooling and resampling.

#include <limits>

#include "engine/cpu/kernel_set.h"
#include "engine/cpu/simd/lines.h"

namespace octile::cpu {
namespace {

/// kVectors vectors of a block's columns, read as real numbers where they lie.
template <typename T, int kVectors>
struct Columns {
  static constexpr int kCount = kVectors;

  /// Calls `use(v, vector)` for those that start `offset` elements from the block's first row.
  template <typename Use>
  [[gnu::always_inline]] void visit(std::int64_t offset, const Use& use) const {
    unrolled<kVectors>([&](auto v) {
      const T* const from = first + offset + v * kLanes;
      const int count = kVectors == 1 ? lone_count : kLanes;
      if constexpr (sizeof(T) == 1) {
        use(v, to_floats(widen_some<T>(from, count) - grid.zero_point) * grid.scale);
      } else if constexpr (sizeof(T) == 2) {
        use(v, from_halves(read_some<Halves>(from, count * sizeof(T))));
      } else {
        use(v, read_some<Floats>(from, count * sizeof(T)));
      }
    });
  }

  const T* first;
  Grid grid;
  int lone_count;  ///< Only a lone vector may have fewer columns than lanes.
};

/// Calls `use(columns, first)` for all of a block's.
template <typename Use>
void for_each_columns(const Block& block, Use use) {
  const auto of_type = [&]<typename T>(const T* data) __attribute__((flatten)) {
    const std::int64_t count = block.columns;
    std::int64_t first = 0;
    for (; first + 4 * kLanes <= count; first += 4 * kLanes)
      use(Columns<T, 4>{data + first, block.grid, kLanes}, first);
    for (; first < count; first += kLanes)
      use(Columns<T, 1>{data + first, block.grid, static_cast<int>(std::min<std::int64_t>(kLanes, count - first))},
          first);
  };
  if (block.type == DataType::UInt8) return of_type(reinterpret_cast<const std::uint8_t*>(block.data));
  if (block.type == DataType::Int8) return of_type(reinterpret_cast<const std::int8_t*>(block.data));
  if (block.type == DataType::Float16) return of_type(reinterpret_cast<const std::uint16_t*>(block.data));
  of_type(reinterpret_cast<const float*>(block.data));
}

inline void fold_columns(Fold kind, const Block& block, float* results) {
  with_fold(kind, [&](auto constant) {
    for_each_columns(block, [&]<typename Some>(const Some columns, std::int64_t first) {
      Floats folded[Some::kCount];
      unrolled<Some::kCount>([&](auto v) { folded[v] = read<Floats>(results + first + v * kLanes); });
      for (std::int64_t row = 0; row < block.rows; ++row)
        columns.visit(row * block.row_stride, [&](auto v, Floats x) { folded[v] = fold<constant>(folded[v], x); });
      unrolled<Some::kCount>([&](auto v) { write(results + first + v * kLanes, folded[v]); });
    });
  });
}

/// It sums the differences from the first row, so that a large mean does not drown the variance.
inline void find_moments(const Block& block, float* means, float* variances) {
  for_each_columns(block, [&]<typename Some>(const Some columns, std::int64_t first) {
    Floats origins[Some::kCount];
    Floats sums[Some::kCount]{};
    Floats squares[Some::kCount]{};
    columns.visit(0, [&](auto v, Floats x) { origins[v] = x; });
    for (std::int64_t row = 0; row < block.rows; ++row) {
      columns.visit(row * block.row_stride, [&](auto v, Floats x) {
        sums[v] += x - origins[v];
        squares[v] = multiply_add(x - origins[v], x - origins[v], squares[v]);
      });
    }
    const auto count = static_cast<float>(block.rows);
    unrolled<Some::kCount>([&](auto v) {
      const Floats shift = sums[v] / count;
      write(means + first + v * kLanes, origins[v] + shift);
      write(variances + first + v * kLanes, at_least(squares[v] / count - shift * shift, Floats{}));
    });
  });
}

template <Fold kFold>
void pool_by(const PoolingRow& work, float* values, std::int64_t pitch) {
  for_each_columns(work.lines, [&]<typename Some>(const Some columns, std::int64_t first) {
    const PoolingRow row = work;  // A copy that the stores cannot alias.
    float* output = values + first;
    for (const Reach window : row.windows) {
      Floats folded[Some::kCount];
      unrolled<Some::kCount>([&](auto v) { folded[v] = splat(kNeutral<kFold>); });
      for (std::int64_t line = 0; line < row.lines.rows; ++line) {
        std::int64_t at = line * row.lines.row_stride + window.first * row.pixel_stride;
        for (std::int64_t tap = 0; tap < window.taps; ++tap, at += row.tap_stride)
          columns.visit(at, [&](auto v, Floats x) { folded[v] = fold<kFold>(folded[v], x); });
      }
      const auto divisor = static_cast<float>(row.divisor != 0 ? row.divisor : row.lines.rows * window.taps);
      unrolled<Some::kCount>(
          [&](auto v) { write(output + v * kLanes, kFold == Fold::Sum ? folded[v] / divisor : folded[v]); });
      output += pitch;
    }
  });
}

inline void pool(const PoolingRow& row, Fold kind, float* values, std::int64_t pitch) {
  (kind == Fold::Max ? pool_by<Fold::Max> : pool_by<Fold::Sum>)(row, values, pitch);
}

/// The last vector of a pixel overlaps the one before it.
template <typename T, int kBytes>
void max_in_vectors(const PoolingRow& work, std::byte* output, std::int64_t pitch) {
  using Values = Vector<T, kBytes / sizeof(T)>;
  constexpr std::int64_t kWidth = kBytes / sizeof(T);
  constexpr T kLowest = std::is_integral_v<T> ? std::numeric_limits<T>::min() : -std::numeric_limits<T>::infinity();
  const PoolingRow row = work;
  for (const Reach window : row.windows) {
    for (std::int64_t next = 0; next < row.lines.columns; next += kWidth) {
      const std::int64_t channel = std::min(next, row.lines.columns - kWidth);
      const T* line = reinterpret_cast<const T*>(row.lines.data) + window.first * row.pixel_stride + channel;
      Values largest = kLowest - Values{};
      const auto take = [&](std::int64_t taps) {
        for (std::int64_t i = 0; i < row.lines.rows; ++i, line += row.lines.row_stride) {
#pragma GCC unroll 3
          for (std::int64_t tap = 0; tap < taps; ++tap)
            largest = at_least(largest, read<Values>(line + tap * row.tap_stride));
        }
      };
      // The usual widths, without a loop.
      window.taps == 3 ? take(3) : window.taps == 2 ? take(2) : take(window.taps);
      write(output + channel * sizeof(T), largest);
    }
    output += pitch;
  }
}

[[gnu::flatten]] inline void max_as_stored(const PoolingRow& row, std::byte* output, std::int64_t pitch) {
  const auto take = [&]<typename T>(T) {
    const bool narrow = row.lines.columns * sizeof(T) < kVectorBytes;
    narrow ? max_in_vectors<T, 16>(row, output, pitch) : max_in_vectors<T, kVectorBytes>(row, output, pitch);
  };
  if (row.lines.type == DataType::Float32) return take(float{});
  row.lines.type == DataType::Int8 ? take(std::int8_t{}) : take(std::uint8_t{});
}

inline void resample(const float* pixels, std::int64_t pitch, std::span<const Resample::Tap> taps, float* values) {
  for (const Resample::Tap tap : taps) {
    for (std::int64_t i = 0; i < pitch; i += kLanes) {
      const auto near = read<Floats>(pixels + tap.first * pitch + i);
      // An infinite neighbour that has no weight must not count.
      write(values + i, tap.weight == 0 ? near
                                        : multiply_add(read<Floats>(pixels + tap.second * pitch + i) - near,
                                                       splat(tap.weight), near));
    }
    values += pitch;
  }
}

}  // namespace
}  // namespace octile::cpu
