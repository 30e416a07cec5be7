#include "core/metrics.h"

#include <algorithm>
#include <cmath>

#include "core/tensors.h"

namespace octile {
namespace {

double share(std::int64_t part, std::int64_t whole) { return static_cast<double>(part) / static_cast<double>(whole); }

}  // namespace

bool is_masked(float reference, float actual) {
  constexpr float kMildestMask = -1e4F;  // What FP16 models fill masked scores with.
  return !std::isfinite(reference) || (reference <= kMildestMask && actual == reference);
}

void Similarity::add(std::span<const float> reference, std::span<const float> actual) {
  Similarity sums;
  // Sums around the first value lose nothing to a large offset.
  double origin = 0;
  double total = 0;
  for (std::size_t i = 0; i < std::max(reference.size(), actual.size()); ++i) {
    const float expected = i < reference.size() ? reference[i] : 0.0F;
    const float value = i < actual.size() ? actual[i] : 0.0F;
    if (is_masked(expected, value)) continue;
    const double wanted = expected;
    const double got = value;
    if (sums.count == 0) origin = wanted;
    ++sums.count;
    total += wanted - origin;
    sums.deviations += (wanted - origin) * (wanted - origin);
    if (std::isfinite(got)) {
      sums.energy += got * got;
      sums.product += wanted * got;
      sums.noise += (wanted - got) * (wanted - got);
    } else {
      sums.noise = HUGE_VAL;
    }
  }
  if (sums.count == 0) return;
  sums.mean = origin + total / sums.count;
  sums.deviations = std::max(sums.deviations - total * total / sums.count, 0.0);
  merge(sums);
}

void Similarity::add(const Tensor& reference, const Tensor& actual) {
  const Tensor wanted = cast(reference, DataType::Float32);
  const Tensor got = cast(actual, DataType::Float32);
  add(wanted.values<float>(), got.values<float>());
}

void Similarity::merge(const Similarity& other) {
  if (other.count == 0) return;
  const double step = other.mean - mean;
  const double weight = other.count / (count + other.count);
  deviations += other.deviations + step * step * count * weight;
  mean += step * weight;
  count += other.count;
  energy += other.energy;
  product += other.product;
  noise += other.noise;
}

double Similarity::signal() const {
  // A computed constant, such as the length of a unit vector, still varies in its last bits.
  constexpr double kRounding = 4.0 * std::numeric_limits<float>::epsilon();
  return deviations > kRounding * kRounding * power() ? deviations : power();
}

double Similarity::sqnr_db() const { return noise == 0 ? HUGE_VAL : 10 * std::log10(signal() / noise); }

double Similarity::cosine() const {
  if (noise == 0) return 1;
  if (power() == 0 || energy == 0 || std::isinf(noise)) return 0;
  return std::clamp(product / std::sqrt(power() * energy), -1.0, 1.0);
}

std::int64_t top_class(std::span<const float> scores) {
  std::int64_t best = -1;
  for (std::int64_t i = 0; i < std::ssize(scores); ++i) {
    if (best < 0 ? !std::isnan(scores[i]) : scores[i] > scores[best]) best = i;
  }
  return best;
}

void Accuracy::add(std::span<const float> scores, std::int64_t label) {
  ++samples;
  if (label < 0 || label >= std::ssize(scores) || std::isnan(scores[label])) return;
  std::int64_t ahead = 0;
  for (std::int64_t i = 0; i < std::ssize(scores); ++i) {
    if (scores[i] > scores[label] || (scores[i] == scores[label] && i < label)) ++ahead;
  }
  if (ahead < 1) ++top1_hits;
  if (ahead < 5) ++top5_hits;
}

double Accuracy::top1() const { return samples == 0 ? 0 : share(top1_hits, samples); }

double Accuracy::top5() const { return samples == 0 ? 0 : share(top5_hits, samples); }

void PairedDifference::add(bool first_is_right, bool second_is_right) {
  ++samples;
  if (first_is_right != second_is_right) ++(second_is_right ? gained : lost);
}

double PairedDifference::value() const { return samples == 0 ? 0 : share(gained - lost, samples); }

std::pair<double, double> PairedDifference::interval() const {
  constexpr double kNormalQuantile = 1.959964;
  const double centre = share(gained - lost, samples + 2);
  const double variance = (share(gained + lost + 1, samples + 2) - centre * centre) / static_cast<double>(samples + 2);
  const double margin = kNormalQuantile * std::sqrt(variance);
  return {std::max(centre - margin, -1.0), std::min(centre + margin, 1.0)};
}

void Agreement::add(std::span<const float> reference, std::span<const float> actual) {
  ++decisions;
  if (top_class(reference) == top_class(actual)) ++equal;
}

void Agreement::add(const Tensor& reference, const Tensor& actual) {
  const std::int64_t classes = class_count(reference.shape());
  if (classes == 0) return;
  if (reference.shape() != actual.shape()) {
    decisions += reference.size() / classes;
    return;
  }
  const Tensor wanted = cast(reference, DataType::Float32);
  const Tensor got = cast(actual, DataType::Float32);
  for (std::int64_t start = 0; start < wanted.size(); start += classes) {
    add(wanted.values<float>().subspan(start, classes), got.values<float>().subspan(start, classes));
  }
}

double Agreement::fraction() const { return decisions == 0 ? 1 : share(equal, decisions); }

std::int64_t class_count(const Shape& shape) {
  if (shape.size() == 1) return shape.front();
  for (std::size_t axis = shape.size(); axis > 1; --axis) {
    if (shape[axis - 1] != 1) return shape[axis - 1];
  }
  return 1;
}

}  // namespace octile
