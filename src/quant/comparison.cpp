#include "quant/comparison.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "core/error.h"
#include "quant/layers.h"

namespace octile {
namespace {

constexpr double kCollapsedOutputDb = 10;
constexpr double kCollapsedSliceDb = 3;
constexpr std::int64_t kMostSlices = 512;
constexpr std::int64_t kFewestSliceValues = 16;
constexpr double kFewestDecisions = 5;  // A class that is chosen once or twice would collapse by a single tie.
constexpr double kRootGain = 16;        // A fourth root quarters relative errors.

/// Bounded, so that an output that became NaN still leaves a loss that can be compared.
double noise_ratio(const Similarity& similarity) { return std::min(std::pow(10.0, -similarity.sqnr_db() / 10), 100.0); }

std::vector<float> fourth_roots(std::span<const float> values) {
  std::vector<float> roots(values.size());
  std::ranges::transform(values, roots.begin(), [](float value) { return std::sqrt(std::sqrt(std::abs(value))); });
  return roots;
}

Decisions decisions_in(std::span<const float> expected, std::span<const float> values, std::size_t classes) {
  constexpr float kClear = 0.8F;
  Decisions decisions;
  for (std::size_t first = 0; classes > 1 && first < expected.size(); first += classes) {
    const std::span<const float> row = expected.subspan(first, classes);
    // Scores of a Sigmoid, or a Softmax along another axis.
    if (!(std::abs(std::accumulate(row.begin(), row.end(), 0.0) - 1) < 0.01)) return {};
    const std::int64_t chosen = top_class(row);
    ++decisions.count;
    if (chosen == top_class(values.subspan(first, classes))) continue;
    ++decisions.changed;
    decisions.clear_changed += row[chosen] >= kClear ? 1 : 0;
  }
  return decisions;
}

}  // namespace

void Comparison::Part::merge(const Part& other) {
  similarity.merge(other.similarity);
  count += other.count;
  peak = std::max(peak, other.peak);
}

bool Comparison::Output::counts(const Part& slice) const {
  if (decisions.count > 0 && slice.similarity.signal < kFewestDecisions) return false;
  return slice.count >= kFewestSliceValues && slice.peak > 0.2F * std::min(whole.peak, 1.0F);
}

void Comparison::add(const std::string& output, const Tensor& reference, const Tensor& actual, bool is_probability) {
  const Tensor wanted = cast(reference, DataType::Float32);
  const Tensor got = cast(actual, DataType::Float32);
  const auto add_to = [](Part& part, std::span<const float> expected, std::span<const float> values) {
    part.similarity.add(expected, values);
    part.count += std::ssize(expected);
    for (const float value : expected) part.peak = std::max(part.peak, std::isfinite(value) ? std::abs(value) : 0.0F);
  };
  const std::span<const float> expected = wanted.values<float>();
  const std::span<const float> values = got.values<float>();
  Output added{.name = output};
  add_to(added.whole, expected, values);
  if (is_probability) added.roots.add(fourth_roots(expected), fourth_roots(values));
  const Shape& shape = wanted.shape();
  if (is_probability && shape == got.shape()) added.decisions = decisions_in(expected, values, class_count(shape));
  for (int axis = 0; axis < std::ssize(shape) && shape == got.shape(); ++axis) {
    std::vector<Part>& slices = added.slices[axis];
    if (shape[axis] < 2 || shape[axis] > kMostSlices) continue;
    slices.resize(shape[axis]);
    for_each_run(shape, axis, [&](std::int64_t index, std::int64_t first, std::int64_t count) {
      add_to(slices[index], expected.subspan(first, count), values.subspan(first, count));
    });
  }
  merge(added);
}

void Comparison::merge(const Output& other) {
  const auto output = std::ranges::find(outputs_, other.name, &Output::name);
  if (output == outputs_.end()) {
    outputs_.push_back(other);
    return;
  }
  output->whole.merge(other.whole);
  output->roots.merge(other.roots);
  output->decisions.count += other.decisions.count;
  output->decisions.changed += other.decisions.changed;
  output->decisions.clear_changed += other.decisions.clear_changed;
  for (const auto& [axis, added] : other.slices) {
    std::vector<Part>& slices = output->slices[axis];
    if (slices.size() != added.size()) slices.clear();
    for (std::size_t index = 0; index < slices.size(); ++index) slices[index].merge(added[index]);
  }
}

void Comparison::merge(const Comparison& other) {
  for (const Output& output : other.outputs_) merge(output);
}

std::vector<OutputQuality> Comparison::qualities() const {
  std::vector<OutputQuality> qualities;
  for (const Output& output : outputs_) {
    const Similarity& whole = output.whole.similarity;
    OutputQuality quality{.name = output.name, .cosine = whole.cosine(), .sqnr_db = whole.sqnr_db()};
    quality.collapsed = quality.sqnr_db < kCollapsedOutputDb;
    for (const auto& [axis, slices] : output.slices) {
      for (std::size_t index = 0; index < slices.size(); ++index) {
        if (!output.counts(slices[index])) continue;
        const double sqnr_db = slices[index].similarity.sqnr_db();
        quality.collapsed = quality.collapsed || sqnr_db < kCollapsedSliceDb;
        if (!quality.worst_slice.empty() && sqnr_db >= quality.worst_slice_sqnr_db) continue;
        quality.worst_slice = formatted("index {} of axis {}", index, axis);
        quality.worst_slice_sqnr_db = sqnr_db;
      }
    }
    qualities.push_back(std::move(quality));
  }
  return qualities;
}

bool Comparison::has_collapsed() const { return std::ranges::any_of(qualities(), &OutputQuality::collapsed); }

double Comparison::Output::slice_noise() const {
  double worst_axis = 0;
  for (const auto& [axis, parts] : slices) {
    double sum = 0;
    int counted = 0;
    for (const Part& slice : parts) {
      if (!counts(slice)) continue;
      sum += noise_ratio(slice.similarity);
      ++counted;
    }
    if (counted > 0) worst_axis = std::max(worst_axis, sum / counted);
  }
  return worst_axis;
}

double Comparison::worst_sqnr_db() const {
  double worst = 0;
  for (const Output& output : outputs_) {
    worst = std::max({worst, noise_ratio(output.whole.similarity), output.roots.signal > 0 ? 0 : output.slice_noise()});
  }
  return -10 * std::log10(worst);
}

double Comparison::loss() const {
  double loss = 0;
  for (const Output& output : outputs_) {
    loss += output.roots.signal > 0 ? kRootGain * noise_ratio(output.roots)
                                    : noise_ratio(output.whole.similarity) + output.slice_noise();
  }
  return loss;
}

std::map<std::string, Decisions> Comparison::decisions() const {
  std::map<std::string, Decisions> decisions;
  for (const Output& output : outputs_) {
    if (output.decisions.count > 0) decisions[output.name] = output.decisions;
  }
  return decisions;
}

Comparison merged(std::span<const Comparison> parts) {
  Comparison total;
  for (const Comparison& part : parts) total.merge(part);
  return total;
}

LossChange loss_change(std::span<const Comparison> before, std::span<const Comparison> after) {
  // Under this floor a sample is as good as exact, and its ratio would be chance.
  const double floor = merged(before).loss() / 30 + 1e-30;
  const auto count = static_cast<double>(before.size());
  double sum = 0;
  double squares = 0;
  for (std::size_t i = 0; i < before.size(); ++i) {
    const double db = 10 * std::log10((after[i].loss() + floor) / (before[i].loss() + floor));
    sum += db;
    squares += db * db;
  }
  const double spread = std::max(squares - sum * sum / count, 0.0);
  return {sum / count, count > 1 ? std::sqrt(spread / (count - 1) / count) : 0};
}

}  // namespace octile
