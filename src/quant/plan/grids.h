#pragma once

#include <algorithm>
#include <cmath>

#include "octile/tensor.h"
#include "quant/plan.h"
#include "quant/target.h"

namespace octile {

struct Range {
  float low = 0;
  float high = 0;
};

/// The finest grid of this format that holds `range` and zero. Its scale is at least `smallest_scale`.
QuantGrid grid_for(Range range, ActivationFormat format, float smallest_scale = 1e-30F);

/// The values that the lowest and the highest level stand for.
Range range_of(const QuantGrid& grid);

/// The 16-bit grid with the same ends, which holds every level of this one.
QuantGrid widened(const QuantGrid& grid);

float power_of_two_above(float scale);

/// The nearest whole number, ties to even, for magnitudes under 2^22. Unlike std::nearbyint it needs no call.
inline float round_to_even(float value) {
  constexpr float kShift = 12582912.0F;  // 1.5 * 2^23: the sum has no bits left for a fraction.
  return (value + kShift) - kShift;
}

/// For a value between the format's lowest and highest levels.
inline float nearest_level(float value, Format format) {
  return format.is_float8() ? round_to_float8(value) : round_to_even(value);
}

/// QuantizeLinear, then DequantizeLinear.
inline float snap(float value, const QuantGrid& grid) {
  const auto lowest = static_cast<float>(grid.format.lowest() - grid.zero_point);
  const auto highest = static_cast<float>(grid.format.highest() - grid.zero_point);
  return nearest_level(std::clamp(value / grid.scale, lowest, highest), grid.format) * grid.scale;
}

}  // namespace octile
