#include "quant/plan/grids.h"

namespace octile {

float power_of_two_above(float scale) {
  // A range of exactly 8 needs 8/127, a hair over 1/16. Giving up its last level is better than doubling the step.
  constexpr float kTolerance = 0.99F;
  return std::exp2(std::ceil(std::log2(scale * kTolerance)));
}

QuantGrid grid_for(Range range, ActivationFormat format, float smallest_scale) {
  using Kind = ActivationFormat::Kind;
  const double low = std::min(range.low, 0.0F);
  const double high = std::max(range.high, 0.0F);
  if (format.kind == Kind::Float8)
    return {{DataType::Float8E4M3},
            std::max(static_cast<float>(std::max(-low, high) / kLargestFloat8), smallest_scale)};
  // Any less lopsided, and the step would shrink by under 15%.
  const bool is_shifted = format.shifts_lopsided && high - low < 1.7 * std::max(-low, high);
  const bool is_signed =
      format.kind == Kind::Signed || (format.kind == Kind::SignedOrUnsigned && low < 0 && !is_shifted);
  const int steps = (1 << (format.bits - (is_signed ? 1 : 0))) - 1;
  const double step = (is_signed ? std::max(-low, high) : high - low) / steps;

  QuantGrid grid{format_for(is_signed, format.bits), std::max(static_cast<float>(step), smallest_scale)};
  if (format.power_of_two) grid.scale = power_of_two_above(grid.scale);
  if (!is_signed) grid.zero_point = std::min(static_cast<int>(std::nearbyint(-low / grid.scale)), steps);
  return grid;
}

QuantGrid widened(const QuantGrid& grid) {
  constexpr int kLevelsInOne = 257;  // 65,535 = 255 * 257.
  if (grid.format.is_wide()) return grid;
  const int lowest = format_for(grid.format.is_signed()).lowest();
  return {format_for(false, kWideBits), grid.scale / kLevelsInOne, (grid.zero_point - lowest) * kLevelsInOne};
}

Range range_of(const QuantGrid& grid) {
  return {static_cast<float>(grid.format.lowest() - grid.zero_point) * grid.scale,
          static_cast<float>(grid.format.highest() - grid.zero_point) * grid.scale};
}

}  // namespace octile
