#pragma once

// Calibrators choose a tensor's range. Each is a pure function of its histogram.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/histogram.h"
#include "quant/plan/grids.h"

namespace octile {

struct Calibrator {
  enum class Kind : std::uint8_t { Auto, MinMax, Percentile, Entropy, Mse, Octav, Fixed };
  Kind kind = Kind::Auto;
  double percentile = 99.99;
  /// Auto: how much more an error harms the outputs if it comes from clipping than from rounding. The default stands
  /// in where that was not measured: clipping errors all point one way and hit the strongest features.
  double clipping_weight = 8;
  Range range;  ///< Fixed.
};

/// Reads "auto", "minmax", "percentile", "percentile:P", "entropy", "mse", "octav" or "range:LOW:HIGH". Gives nothing
/// for another word, and throws for a bad number.
std::optional<Calibrator> parse_calibrator(std::string_view text);
/// The form that `parse_calibrator` reads.
std::string calibrator_name(const Calibrator& calibrator);

/// Whether any value other than zero was seen. The functions below need one.
inline bool has_range(const Histogram& histogram) { return !histogram.pages.empty(); }

/// With each value outside `range` moved to its end. If nothing but zeros would be left, it stays as it is.
Histogram clamped(Histogram histogram, Range range);

Range calibrate(const Histogram& histogram, const Calibrator& calibrator, ActivationFormat format);

/// The share of the finite values that lie more than half a step outside the grid.
double clipped_share(const Histogram& histogram, const QuantGrid& grid);

/// The magnitude that `percent` of the finite values do not exceed.
float magnitude_percentile(const Histogram& histogram, double percent);

}  // namespace octile
