#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "octile/tensor.h"

namespace octile {

/// Counts of float values in bins that do not depend on the data: a value's bin is its sign, exponent and leading
/// mantissa bits. So two histograms merge exactly, and the order of samples cannot matter.
struct Histogram {
  static constexpr int kMantissaBits = 10;
  static constexpr int kBinShift = 23 - kMantissaBits;  ///< The bin of a value is its bits >> kBinShift.
  static constexpr int kBinsPerPage = 1 << kMantissaBits;
  using Page = std::array<std::uint64_t, kBinsPerPage>;

  std::map<int, Page> pages;     ///< By sign and exponent (bits >> 23), made on first use. Finite, non-zero values.
  std::uint64_t zeros = 0;       ///< Exact zeros of either sign.
  std::uint64_t non_finite = 0;  ///< NaN and infinities, which count nowhere else.
  float min = std::numeric_limits<float>::infinity();  ///< Exact extremes of the finite values.
  float max = -std::numeric_limits<float>::infinity();
  std::vector<float> channel_min;  ///< The same along the observed channel axis; empty without one,
  std::vector<float> channel_max;  ///< or if its length differs between samples.
};

/// A model output to be summarized where it is computed instead of being returned.
struct Observer {
  std::string tensor;
  int channel_axis = -1;  ///< -1: no per-channel ranges.
};

/// Widens [low, high] to hold every finite value.
void widen_to(std::span<const float> values, float& low, float& high);

/// Adds every element of a float tensor.
void add_to_histogram(Histogram& histogram, const Tensor& tensor, int channel_axis);
void merge_histograms(Histogram& into, const Histogram& other);

}  // namespace octile
