#include "core/metrics.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/tensors.h"

namespace octile {
namespace {

double share(std::int64_t part, std::int64_t whole) { return static_cast<double>(part) / static_cast<double>(whole); }

}  // namespace

void Similarity::add(std::span<const float> reference, std::span<const float> actual) {
  if (reference.size() != actual.size()) {
    std::vector<float> padded(std::max(reference.size(), actual.size()));
    std::ranges::copy(reference.size() < actual.size() ? reference : actual, padded.begin());
    return reference.size() < actual.size() ? add(padded, actual) : add(reference, padded);
  }
  Similarity sums;
  // Sums around the first value lose nothing to a large offset.
  double origin = 0;
  double total = 0;
  std::int64_t values = 0;
  for (std::size_t i = 0; i < reference.size(); ++i) {
    if (is_masked(reference[i], actual[i])) continue;
    const double wanted = reference[i];
    const double got = actual[i];
    if (values++ == 0) origin = wanted;
    total += wanted - origin;
    sums.deviations += (wanted - origin) * (wanted - origin);
    sums.energy += got * got;
    sums.product += wanted * got;
    sums.noise += (wanted - got) * (wanted - got);
  }
  if (values == 0) return;
  if (!std::isfinite(sums.noise)) sums = {.deviations = sums.deviations, .noise = HUGE_VAL};
  sums.count = static_cast<double>(values);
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

bool is_distribution(std::span<const float> scores) {
  return scores.size() > 1 && std::ranges::min(scores) >= 0 &&
         std::abs(std::accumulate(scores.begin(), scores.end(), 0.0) - 1) < 0.01;
}

void apply_softmax(std::span<float> scores) {
  const float peak = std::ranges::max(scores);
  for (float& score : scores) score = std::exp(score - peak);
  const float total = std::accumulate(scores.begin(), scores.end(), 0.0F);
  for (float& score : scores) score /= total;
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
