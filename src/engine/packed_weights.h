#pragma once

// What back ends need to lay out the weights of a PackedProduct in their own way.

#include <cstdint>
#include <span>
#include <string>

#include "engine/program.h"

namespace octile {

/// The weights that make one column of the product.
struct PackedRow {
  std::span<const std::uint8_t> levels;
  std::span<const float> scales;
  const std::uint8_t* zero_points = nullptr;  ///< Null if they are all the middle level.
  int bits = 8;

  [[nodiscard]] int level(std::int64_t i) const { return bits == 8 ? levels[i] : levels[i / 2] >> (i % 2 * 4) & 15; }
  [[nodiscard]] int zero_point(std::int64_t block) const { return zero_points ? zero_points[block] : 1 << (bits - 1); }
  /// The power of two that brings the largest scale just under 1, or 0 if all are. Kernels keep the scales in 16 bits,
  /// as multiples of it.
  [[nodiscard]] float unit() const;
};

PackedRow packed_row(const PackedProduct& product, std::int64_t column);
bool has_zero_points(const PackedProduct& product);
/// Equal for products with equal weights.
std::string weights_key(const PackedProduct& product);

}  // namespace octile
