#pragma once

#include <algorithm>
#include <cmath>
#include <span>

namespace octile {

/// 0 if there are no values. NaN does not count.
inline float largest_magnitude(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

}  // namespace octile
