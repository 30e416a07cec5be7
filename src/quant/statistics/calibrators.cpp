#include "quant/statistics/calibrators.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/text.h"

namespace octile {
namespace {

using Kind = Calibrator::Kind;

constexpr std::array<std::pair<std::string_view, Kind>, 6> kNames{{
    {"auto", Kind::Auto},
    {"minmax", Kind::MinMax},
    {"percentile", Kind::Percentile},
    {"entropy", Kind::Entropy},
    {"mse", Kind::Mse},
    {"octav", Kind::Octav},
}};

/// The values whose magnitudes lie in [inner, outer].
struct Bin {
  float inner = 0;
  float outer = 0;
  float centre = 0;  ///< With its sign.
  double count = 0;
};

float peak_of(const Histogram& histogram) { return std::max(-histogram.min, histogram.max); }

/// The bins that are not empty, by rising magnitude.
std::vector<Bin> bins_of(const Histogram& histogram) {
  std::vector<Bin> bins;
  std::size_t positive = 0;
  for (const auto& [key, page] : histogram.pages) {
    const bool negative = key >= 256;
    const float extreme = negative ? -histogram.min : histogram.max;
    const auto first = static_cast<std::uint32_t>(key % 256) * Histogram::kBinsPerPage;
    for (std::uint32_t i = 0; i < page.size(); ++i) {
      if (page[i] == 0) continue;
      const auto inner = std::bit_cast<float>((first + i) << Histogram::kBinShift);
      const float outer = std::min(std::bit_cast<float>((first + i + 1) << Histogram::kBinShift), extreme);
      const float middle = inner + (outer - inner) / 2;
      bins.push_back({inner, outer, negative ? -middle : middle, static_cast<double>(page[i])});
    }
    if (!negative) positive = bins.size();
  }
  std::ranges::inplace_merge(bins, bins.begin() + static_cast<std::ptrdiff_t>(positive), {}, &Bin::inner);
  return bins;
}

double count_of(const std::vector<Bin>& bins) {
  double count = 0;
  for (const Bin& bin : bins) count += bin.count;
  return count;
}

Range within(const Histogram& histogram, float threshold) {
  return {std::max(std::min(histogram.min, 0.0F), -threshold), std::min(std::max(histogram.max, 0.0F), threshold)};
}

/// How many levels share the magnitudes from 0 to the threshold.
int levels_of(const Histogram& histogram, ActivationFormat format) {
  return histogram.min >= 0 && format.kind != ActivationFormat::Kind::Signed ? 1 << format.bits
                                                                             : 1 << (format.bits - 1);
}

/// Minimizes rounding error + `clipping_weight` * clipping error, both squared. Min-max is the first candidate.
float least_error_threshold(const Histogram& histogram, ActivationFormat format, double clipping_weight) {
  constexpr int kStepsPerOctave = 24;
  constexpr int kOctaves = 12;
  const std::vector<Bin> bins = bins_of(histogram);
  std::vector<double> powers{0};  // Of the bins before each.
  for (const Bin& bin : bins) powers.push_back(powers.back() + bin.count * bin.centre * bin.centre);
  float best = peak_of(histogram);
  double least = std::numeric_limits<double>::infinity();
  for (int step = 0; step < kStepsPerOctave * kOctaves; ++step) {
    const float threshold = peak_of(histogram) * std::exp2(static_cast<float>(-step) / kStepsPerOctave);
    const QuantGrid grid = grid_for(within(histogram, threshold), format);
    const Range limits = range_of(grid);
    // The values under half a step all become 0.
    const auto first = std::ranges::lower_bound(bins, grid.scale / 2, {}, &Bin::outer);
    double rounding = powers[first - bins.begin()];
    double clipping = 0;
    for (const Bin& bin : std::span(first, bins.end())) {
      const double error = static_cast<double>(snap(bin.centre, grid)) - bin.centre;
      const bool is_clipped = bin.centre < limits.low || bin.centre > limits.high;
      rounding += is_clipped ? 0 : bin.count * error * error;
      clipping += is_clipped ? bin.count * error * error : 0;
    }
    clipping *= clipping_weight;
    if (clipping >= least) break;  // It only grows from here.
    if (rounding + clipping < least) {
      least = rounding + clipping;
      best = threshold;
    }
  }
  return best;
}

/// Counts of magnitudes in `size` equal cells up to the peak. A bin that spans several cells is spread over them.
std::vector<double> linear_counts(const Histogram& histogram, int size) {
  std::vector<double> counts(size);
  const double cells_per_unit = size / static_cast<double>(peak_of(histogram));
  for (const Bin& bin : bins_of(histogram)) {
    const double from = bin.inner * cells_per_unit;
    const double to = bin.outer * cells_per_unit;
    const int first = std::min(static_cast<int>(from), size - 1);
    const int last = std::clamp(static_cast<int>(std::ceil(to)) - 1, first, size - 1);
    for (int cell = first; cell <= last; ++cell) {
      const double share =
          first == last ? 1 : (std::min<double>(to, cell + 1) - std::max<double>(from, cell)) / (to - from);
      counts[cell] += bin.count * share;
    }
  }
  return counts;
}

double x_log_x(double x) { return x > 0 ? x * std::log(x) : 0; }

/// Sums over the cells before each position, which make one divergence cost a step for each level, not for each cell.
struct RunningSums {
  double count = 0;
  double count_log_count = 0;
  int used = 0;
};

/// KL(P || Q), where P is the first `cells` counts with the tail added to the last, and Q spreads each level's count
/// evenly over its cells that are not empty.
double divergence(const std::vector<RunningSums>& sums, int cells, int levels) {
  const double total = sums.back().count;
  const double kept = sums[cells].count;
  const double last = kept - sums[cells - 1].count;
  if (sums[cells].used == sums[cells - 1].used) return std::numeric_limits<double>::infinity();

  double sum = sums[cells - 1].count_log_count + x_log_x(last + total - kept);
  for (int level = 0; level < levels; ++level) {
    const RunningSums& from = sums[(level * cells + levels - 1) / levels];
    const RunningSums& to = sums[((level + 1) * cells + levels - 1) / levels];
    const double count = to.count - from.count;
    const double tail = level == levels - 1 ? total - kept : 0;
    if (count > 0) sum -= (count + tail) * std::log(count / (to.used - from.used));
  }
  return sum / total + std::log(kept / total);
}

float entropy_threshold(const Histogram& histogram, ActivationFormat format) {
  constexpr int kCells = 2048;
  std::vector<double> counts = linear_counts(histogram, kCells);
  counts[0] = counts[1];  // The spike at zero costs no resolution, so it must not decide.
  std::vector<RunningSums> sums(1);
  for (const double count : counts) {
    const RunningSums before = sums.back();
    sums.push_back({before.count + count, before.count_log_count + x_log_x(count), before.used + (count > 0 ? 1 : 0)});
  }
  const int levels = levels_of(histogram, format);
  int best = kCells;
  double least = std::numeric_limits<double>::infinity();
  for (int cells = kCells; cells >= levels; --cells) {
    // With one used cell P equals Q whatever is clipped.
    const double value = sums[cells].used > 1 ? divergence(sums, cells, levels) : least;
    if (value < least) {
      least = value;
      best = cells;
    }
  }
  return peak_of(histogram) * (static_cast<float>(best) / kCells);
}

/// The fixed point of Sakr et al. (arXiv 2206.06501), where rounding and clipping error balance. Zeros do not count.
float octav_threshold(const Histogram& histogram, ActivationFormat format) {
  const std::vector<Bin> bins = bins_of(histogram);
  const double levels = levels_of(histogram, format);
  const double rounding = 1 / (12 * levels * levels);
  double threshold = 0;
  for (int iteration = 0; iteration < 50; ++iteration) {
    double clipped_sum = 0;
    double weight = 0;
    for (const Bin& bin : bins) {
      const bool clipped = std::abs(bin.centre) > threshold;
      clipped_sum += clipped ? bin.count * std::abs(bin.centre) : 0;
      weight += bin.count * (clipped ? 1 : rounding);
    }
    if (clipped_sum / weight <= threshold) break;
    threshold = clipped_sum / weight;
  }
  return static_cast<float>(threshold);
}

float threshold_of(const Histogram& histogram, const Calibrator& calibrator, ActivationFormat format) {
  switch (calibrator.kind) {
    case Kind::Auto: return least_error_threshold(histogram, format, calibrator.clipping_weight);
    case Kind::Mse: return least_error_threshold(histogram, format, 1);
    case Kind::Percentile: return magnitude_percentile(histogram, calibrator.percentile);
    case Kind::Entropy: return entropy_threshold(histogram, format);
    case Kind::Octav: return octav_threshold(histogram, format);
    default: return peak_of(histogram);
  }
}

/// NaN unless all of `text` is a number.
double number_in(std::string_view text) {
  return parse_number(text).value_or(std::numeric_limits<double>::quiet_NaN());
}

}  // namespace

std::optional<Calibrator> parse_calibrator(std::string_view text) {
  for (const auto& [name, kind] : kNames) {
    if (text == name) return Calibrator{.kind = kind};
  }
  const std::string_view argument = text.substr(text.find(':') + 1);
  if (text.starts_with("percentile:")) {
    const double percent = number_in(argument);
    if (percent > 0 && percent <= 100) return Calibrator{.kind = Kind::Percentile, .percentile = percent};
    fail_input("Cannot use the calibrator '{}': give a percentile above 0 and up to 100, as in percentile:99.9.", text);
  }
  if (text.starts_with("range:")) {
    const std::size_t colon = argument.find(':');
    const Range range{static_cast<float>(number_in(argument.substr(0, colon))),
                      static_cast<float>(number_in(argument.substr(colon + 1)))};
    if (range.low < range.high && std::isfinite(range.high - range.low)) {
      return Calibrator{.kind = Kind::Fixed, .range = range};
    }
    fail_input("Cannot use '{}': give two finite numbers, the lower first, as in range:0:6.", text);
  }
  return std::nullopt;
}

std::string calibrator_name(const Calibrator& calibrator) {
  if (calibrator.kind == Kind::Fixed) return formatted("range:{}:{}", calibrator.range.low, calibrator.range.high);
  if (calibrator.kind == Kind::Percentile) return formatted("percentile:{}", calibrator.percentile);
  return std::string(std::ranges::find(kNames, calibrator.kind, &std::pair<std::string_view, Kind>::second)->first);
}

Histogram clamped(Histogram histogram, Range range) {
  if (range.low <= histogram.min && histogram.max <= range.high) return histogram;
  Histogram within{.zeros = histogram.zeros,
                   .non_finite = histogram.non_finite,
                   .min = std::clamp(histogram.min, range.low, range.high),
                   .max = std::clamp(histogram.max, range.low, range.high)};
  for (const Bin& bin : bins_of(histogram)) {
    const float value = std::clamp(bin.centre, range.low, range.high);
    const std::uint32_t number = std::bit_cast<std::uint32_t>(value) >> Histogram::kBinShift;
    std::uint64_t& count =
        value == 0 ? within.zeros
                   : within.pages[static_cast<int>(number / Histogram::kBinsPerPage)][number % Histogram::kBinsPerPage];
    count += static_cast<std::uint64_t>(bin.count);
  }
  return has_range(within) ? within : histogram;
}

Range calibrate(const Histogram& histogram, const Calibrator& calibrator, ActivationFormat format) {
  if (calibrator.kind == Kind::Fixed) return calibrator.range;
  const float threshold = threshold_of(histogram, calibrator, format);
  // A percentile of a sparse tensor can fall among its zeros, which would erase all the rest.
  return within(histogram, threshold > 0 ? threshold : peak_of(histogram));
}

double clipped_share(const Histogram& histogram, const QuantGrid& grid) {
  const std::vector<Bin> bins = bins_of(histogram);
  const Range limits = range_of(grid);
  double clipped = 0;
  for (const Bin& bin : bins) {
    if (bin.centre < limits.low - grid.scale / 2 || bin.centre > limits.high + grid.scale / 2) clipped += bin.count;
  }
  return clipped > 0 ? clipped / (count_of(bins) + static_cast<double>(histogram.zeros)) : 0;
}

float magnitude_percentile(const Histogram& histogram, double percent) {
  const std::vector<Bin> bins = bins_of(histogram);
  auto seen = static_cast<double>(histogram.zeros);
  const double wanted = (count_of(bins) + seen) * percent / 100;
  float magnitude = 0;
  for (const Bin& bin : bins) {
    if (seen >= wanted) break;
    seen += bin.count;
    magnitude = std::max(magnitude, bin.outer);
  }
  return magnitude;
}

}  // namespace octile
