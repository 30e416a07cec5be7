#include "core/histogram.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <span>

#include "core/tensors.h"

namespace octile {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLargest = std::numeric_limits<float>::max();
constexpr int kPageShift = 23;
constexpr std::size_t kPageCount = 512;
constexpr std::uint32_t kExponentMask = 0xFF;

/// The compiler will not vectorize a float minimum by itself, because of NaN.
using Lanes = float __attribute__((vector_size(16)));
constexpr std::size_t kLanes = sizeof(Lanes) / sizeof(float);

void widen_to_one(float value, float& low, float& high) {
  const bool finite = std::abs(value) <= kLargest;
  low = finite && value < low ? value : low;
  high = finite && value > high ? value : high;
}

void count_values(Histogram& histogram, std::span<const float> values) {
  constexpr std::size_t kChunk = 1024;
  std::array<std::uint32_t, kChunk> non_zero{};
  std::array<std::uint64_t*, kPageCount> pages{};
  for (std::size_t start = 0; start < values.size(); start += kChunk) {
    // Zeros are squeezed out without a branch: after a Relu they are half of the values, in no predictable order.
    const auto chunk = values.subspan(start, std::min(kChunk, values.size() - start));
    std::size_t kept = 0;
    for (const float value : chunk) {
      const auto bits = std::bit_cast<std::uint32_t>(value);
      non_zero[kept] = bits;
      kept += static_cast<std::size_t>((bits << 1U) != 0);
    }
    histogram.zeros += chunk.size() - kept;

    for (const std::uint32_t bits : std::span(non_zero).first(kept)) {
      const std::uint32_t page = bits >> kPageShift;
      if (pages[page] == nullptr) [[unlikely]] {
        if ((page & kExponentMask) == kExponentMask) {
          ++histogram.non_finite;
          continue;
        }
        pages[page] = histogram.pages[static_cast<int>(page)].data();
      }
      ++pages[page][(bits >> Histogram::kBinShift) % Histogram::kBinsPerPage];
    }
  }
}

bool is_empty(const Histogram& histogram) {
  return histogram.pages.empty() && histogram.zeros == 0 && histogram.non_finite == 0;
}

/// Adding zero turns -0 into +0, so that it cannot matter which of the two came first.
float lower(float a, float b) { return std::min(a, b) + 0.0F; }
float higher(float a, float b) { return std::max(a, b) + 0.0F; }

/// Must come before the counts change: channel ranges that are missing from a used histogram stay missing.
void merge_extremes(Histogram& into, const Histogram& other) {
  into.min = lower(into.min, other.min);
  into.max = higher(into.max, other.max);
  if (is_empty(into)) {
    into.channel_min.assign(other.channel_min.size(), kInfinity);
    into.channel_max.assign(other.channel_max.size(), -kInfinity);
  } else if (into.channel_min.size() != other.channel_min.size()) {
    into.channel_min.clear();
    into.channel_max.clear();
    return;
  }
  std::ranges::transform(into.channel_min, other.channel_min, into.channel_min.begin(), lower);
  std::ranges::transform(into.channel_max, other.channel_max, into.channel_max.begin(), higher);
}

Histogram extremes_of(std::span<const float> values, const Shape& shape, int channel_axis) {
  Histogram extremes;
  if (channel_axis < 0 || channel_axis >= std::ssize(shape)) {
    widen_to(values, extremes.min, extremes.max);
    return extremes;
  }
  const auto channels = static_cast<std::size_t>(shape[channel_axis]);
  const auto run = static_cast<std::size_t>(dense_strides(shape)[channel_axis]);
  extremes.channel_min.assign(channels, kInfinity);
  extremes.channel_max.assign(channels, -kInfinity);
  for (std::size_t start = 0; start < values.size();) {
    for (std::size_t channel = 0; channel < channels; ++channel, start += run) {
      widen_to(values.subspan(start, run), extremes.channel_min[channel], extremes.channel_max[channel]);
    }
  }
  extremes.min = std::ranges::min(extremes.channel_min);
  extremes.max = std::ranges::max(extremes.channel_max);
  return extremes;
}

}  // namespace

void widen_to(std::span<const float> values, float& low, float& high) {
  std::size_t done = 0;
  if (values.size() >= 2 * kLanes) {
    Lanes lows = Lanes{} + low;
    Lanes highs = Lanes{} + high;
    for (; done + kLanes <= values.size(); done += kLanes) {
      Lanes x;
      std::memcpy(&x, &values[done], sizeof x);
      x += x * 0.0F;  // Turns an infinity into NaN, which loses both comparisons.
      lows = x < lows ? x : lows;
      highs = x > highs ? x : highs;
    }
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      low = std::min(low, lows[lane]);
      high = std::max(high, highs[lane]);
    }
  }
  for (const float value : values.subspan(done)) widen_to_one(value, low, high);
}

void add_to_histogram(Histogram& histogram, const Tensor& tensor, int channel_axis) {
  if (tensor.size() == 0) return;
  const Tensor widened = cast(tensor, DataType::Float32);
  const std::span<const float> values = widened.values<float>();
  merge_extremes(histogram, extremes_of(values, tensor.shape(), channel_axis));
  count_values(histogram, values);
}

void merge_histograms(Histogram& into, const Histogram& other) {
  if (is_empty(other)) return;
  merge_extremes(into, other);
  into.zeros += other.zeros;
  into.non_finite += other.non_finite;
  for (const auto& [key, page] : other.pages) {
    Histogram::Page& sum = into.pages[key];
    std::ranges::transform(sum, page, sum.begin(), std::plus{});
  }
}

}  // namespace octile
