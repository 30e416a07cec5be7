#include "quant/measuring/comparison.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <span>

#include "core/error.h"
#include "core/histogram.h"
#include "core/tensors.h"
#include "quant/model/layers.h"
#include "quant/thresholds.h"

namespace octile {
namespace {

constexpr std::int64_t kMostSlices = 512;
constexpr double kFewestSliceValues = 8;
constexpr double kFewestDecisions = 4;  // A class that is hardly ever, or all but always, chosen collapses by one tie.
constexpr double kRootGain = 16;        // A fourth root quarters relative errors.

/// The mean noise of `part` over the mean signal of `all`.
double relative_noise(const Similarity& part, const Similarity& all) {
  return part.noise == 0 ? 0 : part.noise / part.count / (all.signal() / all.count);
}

double sqnr_db_of(const Similarity& part, const Similarity& all) { return -10 * std::log10(relative_noise(part, all)); }

/// Bounded, so that an output that became NaN still leaves a loss that can be compared.
double noise_ratio(const Similarity& part, const Similarity& all) { return std::min(relative_noise(part, all), 100.0); }

std::vector<float> fourth_roots(std::span<const float> values) {
  std::vector<float> roots(values.size());
  std::ranges::transform(values, roots.begin(), [](float value) { return std::sqrt(std::sqrt(std::abs(value))); });
  return roots;
}

/// Leaves out those that have no digits left to tell their odds by.
Similarity compare_odds(std::span<const float> reference, std::span<const float> actual) {
  constexpr float kLeast = 1e-5F;
  const auto log_odds = [](float chance) {
    chance = std::clamp(chance, kLeast / 10, 1 - kLeast / 10);
    return std::array{std::log(chance / (1 - chance))};
  };
  Similarity odds;
  for (std::size_t i = 0; i < std::min(reference.size(), actual.size()); ++i) {
    if (reference[i] > kLeast && reference[i] < 1 - kLeast) odds.add(log_odds(reference[i]), log_odds(actual[i]));
  }
  return odds;
}

std::vector<float> softmax(const Tensor& scores) {
  std::vector<float> values = to_floats(scores);
  for (std::int64_t first = 0, classes = scores.shape().back(); first < scores.size(); first += classes)
    apply_softmax(std::span(values).subspan(first, classes));
  return values;
}

/// `values`, with those of each index along `axis` in a row.
std::vector<float> by_slice(std::span<const float> values, const Shape& shape, int axis) {
  std::vector<float> sorted(values.size());
  const std::int64_t each = std::ssize(values) / shape[axis];
  std::int64_t done = 0;
  for_each_run(shape, axis, [&](std::int64_t index, std::int64_t first, std::int64_t count) {
    for (std::int64_t i = 0; i < count; ++i) sorted[index * each + done + i] = values[first + i];
    if (index + 1 == shape[axis]) done += count;
  });
  return sorted;
}

/// Student's t for a two-sided 95%, within 2% from one degree of freedom up.
double student_t(double freedom) {
  return 1.96 + 2.4 / freedom + 1.5 / std::pow(freedom, 2) + 6.85 / std::pow(freedom, 3.3);
}

}  // namespace

void Comparison::Part::add(std::span<const float> reference, std::span<const float> actual) {
  const double before = similarity.count;
  similarity.add(reference, actual);
  if (similarity.count - before == static_cast<double>(reference.size())) return widen_to(reference, low, high);
  for (std::size_t i = 0; i < reference.size(); ++i) {
    if (is_masked(reference[i], i < actual.size() ? actual[i] : 0.0F)) continue;
    low = std::min(low, reference[i]);
    high = std::max(high, reference[i]);
  }
}

void Comparison::Part::merge(const Part& other) {
  similarity.merge(other.similarity);
  low = std::min(low, other.low);
  high = std::max(high, other.high);
}

std::vector<std::size_t> Comparison::Output::telling(int axis, std::size_t length) const {
  if (!slices.contains(axis) || slices.at(axis).size() != length) return {};
  const std::vector<Part>& parts = slices.at(axis);
  double widest = 0;
  for (const Part& slice : parts) widest = std::max(widest, slice.range());
  // Scores in [0, 1] tell beside boxes in pixels. Slices that all but stand still do not, even if all of them do.
  const double least = std::max(0.2 * std::min(widest, 1.0), 0.01 * std::min(whole.range(), 1.0));
  std::vector<std::size_t> indices;
  for (std::size_t index = 0; index < parts.size(); ++index) {
    const Similarity& slice = parts[index].similarity;
    if (decides && slice.deviations < kFewestDecisions) continue;
    if (slice.count >= kFewestSliceValues && parts[index].range() > least) indices.push_back(index);
  }
  return indices;
}

void Comparison::add(const std::string& output, const Tensor& reference, const Tensor& actual, bool is_probability) {
  const Tensor wanted = cast(reference, DataType::Float32);
  const Tensor got = cast(actual, DataType::Float32);
  const std::span<const float> expected = wanted.values<float>();
  const std::span<const float> values = got.values<float>();
  Output added{.name = output};
  if (is_probability) added.roots.add(fourth_roots(expected), fourth_roots(values));
  if (wanted.size() <= kMostSlices) added.odds = compare_odds(expected, values);
  const Shape& shape = wanted.shape();
  added.decides = is_probability && !expected.empty() && is_distribution(expected.first(class_count(shape)));
  for (int axis = 0; axis < std::ssize(shape) && shape == got.shape(); ++axis) {
    std::vector<Part>& slices = added.slices[axis];
    if (shape[axis] < 2 || shape[axis] > kMostSlices) continue;
    slices.resize(shape[axis]);
    const std::vector<float> left = by_slice(expected, shape, axis);
    const std::vector<float> right = by_slice(values, shape, axis);
    for (std::size_t index = 0, each = left.size() / slices.size(); index < slices.size(); ++index)
      slices[index].add(std::span(left).subspan(index * each, each), std::span(right).subspan(index * each, each));
    if (added.whole.similarity.count > 0) continue;
    for (const Part& slice : slices) added.whole.merge(slice);
  }
  if (added.whole.similarity.count == 0) added.whole.add(expected, values);
  merge(added);
}

void Comparison::add_class_scores(const Tensor& reference, const Tensor& actual) {
  outputs_.back().chances.add(softmax(reference), softmax(actual));
}

void Comparison::merge(const Output& other) {
  const auto output = std::ranges::find(outputs_, other.name, &Output::name);
  if (output == outputs_.end()) {
    outputs_.push_back(other);
    return;
  }
  output->whole.merge(other.whole);
  output->roots.merge(other.roots);
  output->chances.merge(other.chances);
  output->odds.merge(other.odds);
  output->decides = output->decides || other.decides;
  for (const auto& [axis, added] : other.slices) {
    std::vector<Part>& slices = output->slices[axis];
    if (slices.size() != added.size()) slices.clear();
    for (std::size_t index = 0; index < slices.size(); ++index) slices[index].merge(added[index]);
  }
}

void Comparison::merge(const Comparison& other) {
  for (const Output& output : other.outputs_) merge(output);
  if (!background_) background_ = other.background_;
}

const Comparison::Output& Comparison::basis(const std::string& name) const {
  const Output& own = *std::ranges::find(outputs_, name, &Output::name);
  // A row of probabilities varies in itself.
  if (!background_ || own.decides) return own;
  const auto wider = std::ranges::find(background_->outputs_, name, &Output::name);
  return wider != background_->outputs_.end() && wider->whole.similarity.count > own.whole.similarity.count ? *wider
                                                                                                            : own;
}

std::pair<OutputQuality, double> Comparison::assess(const Output& output) const {
  const Similarity& whole = output.whole.similarity;
  const Output& all = basis(output.name);
  OutputQuality quality{
      .name = output.name, .cosine = whole.cosine(), .sqnr_db = sqnr_db_of(whole, all.whole.similarity)};
  double margin = quality.sqnr_db - kCollapsedDb;
  if (output.chances.count > 0) margin = std::max(margin, output.chances.sqnr_db() - kCollapsedChancesDb);
  for (const auto& [axis, slices] : output.slices) {
    for (const std::size_t index : all.telling(axis, slices.size())) {
      const double sqnr_db = sqnr_db_of(slices[index].similarity, all.slices.at(axis)[index].similarity);
      if (!quality.worst_slice.empty() && sqnr_db >= quality.worst_slice_sqnr_db) continue;
      quality.worst_slice = formatted("index {} of axis {}", index, axis);
      quality.worst_slice_sqnr_db = sqnr_db;
      margin = std::min(margin, sqnr_db - kCollapsedSliceDb);
    }
  }
  quality.collapsed = margin < 0;
  return {std::move(quality), margin};
}

std::vector<OutputQuality> Comparison::qualities() const {
  std::vector<OutputQuality> qualities;
  qualities.reserve(outputs_.size());
  for (const Output& output : outputs_) qualities.push_back(assess(output).first);
  return qualities;
}

double Comparison::margin_db() const {
  double margin = HUGE_VAL;
  for (const Output& output : outputs_) margin = std::min(margin, assess(output).second);
  return margin;
}

double Comparison::Output::slice_noise(const Output& all) const {
  double worst_axis = 0;
  for (const auto& [axis, own] : slices) {
    const std::vector<std::size_t> indices = all.telling(axis, own.size());
    if (indices.empty()) continue;
    const std::vector<Part>& parts = all.slices.at(axis);
    double sum = 0;
    for (const std::size_t index : indices) sum += noise_ratio(own[index].similarity, parts[index].similarity);
    worst_axis = std::max(worst_axis, sum / static_cast<double>(indices.size()));
  }
  return worst_axis;
}

double Comparison::worst_sqnr_db(double credit_db, std::span<const double> doubts_db) const {
  double worst = HUGE_VAL;
  for (std::size_t number = 0; const Output& output : outputs_) {
    const Output& all = basis(output.name);
    const double noise = std::max(noise_ratio(output.whole.similarity, all.whole.similarity),
                                  output.roots.count > 0 ? 0 : output.slice_noise(all));
    const bool is_steady = output.chances.count > 0 && output.chances.sqnr_db() >= kDoubtfulDb;
    worst = std::min(
        worst, -10 * std::log10(noise) + (is_steady ? credit_db : 0) - (doubts_db.empty() ? 0 : doubts_db[number++]));
  }
  return worst;
}

double Comparison::loss_within(const Comparison& all) const {
  double loss = 0;
  for (const Output& own : outputs_) {
    const Output& every = all.basis(own.name);
    loss += own.roots.count > 0 ? kRootGain * noise_ratio(own.roots, every.roots)
                                : noise_ratio(own.whole.similarity, every.whole.similarity) + own.slice_noise(every);
  }
  return loss;
}

std::vector<double> Comparison::standard_errors_db(std::span<const Comparison> samples) const {
  const auto count = static_cast<double>(samples.size());
  std::vector<double> errors(outputs_.size());
  for (std::size_t number = 0; number < outputs_.size() && count > 1; ++number) {
    const Similarity& all = outputs_[number].whole.similarity;
    if (all.noise == 0 || std::isinf(all.noise)) continue;
    // The logarithm of a ratio of two sums varies as each sample's share of the one, less its share of the other.
    const bool has_own_signal = &basis(outputs_[number].name) == &outputs_[number] && all.signal() == all.deviations;
    double squares = 0;
    for (const Comparison& sample : samples) {
      const Similarity& own = sample.outputs_[number].whole.similarity;
      const double signal = has_own_signal && all.deviations > 0
                                ? (own.deviations + own.count * std::pow(own.mean - all.mean, 2)) / all.deviations
                                : own.count / all.count;
      squares += std::pow(own.noise / all.noise - signal, 2);
    }
    errors[number] = 10 / std::numbers::ln10 * std::sqrt(squares * count / (count - 1));
  }
  return errors;
}

std::vector<double> Comparison::costs_of_ties_db() const {
  constexpr double kTies = 2;
  constexpr double kSlopeAtATie = 0.25;
  std::vector<double> costs;
  for (const Output& output : outputs_) {
    const double added = kTies * kSlopeAtATie * kSlopeAtATie * output.odds.noise / output.odds.count;
    const double ratio = added / output.whole.similarity.noise;
    // By their values, since a mean or a sub-graph may hide the Sigmoid.
    const bool are_chances = output.whole.low >= 0 && output.whole.high <= 1;
    costs.push_back(are_chances && std::isfinite(ratio) ? 10 * std::log10(1 + ratio) : 0);
  }
  return costs;
}

std::vector<OutputQuality> qualities_of(std::span<const Comparison> samples) {
  // Errors have a long tail, and a few samples mostly miss it. They then overrate both the SQNR and their own evenness.
  constexpr double kTailFactor = 2;
  constexpr double kUnseenDb = 0.5;
  const Comparison total = merged(samples);
  const std::vector<double> errors = total.standard_errors_db(samples);
  const std::vector<double> ties = total.costs_of_ties_db();
  std::vector<OutputQuality> qualities = total.qualities();
  for (std::size_t number = 0; samples.size() > 1 && number < qualities.size(); ++number) {
    const double margin = student_t(static_cast<double>(samples.size() - 1)) * errors[number] + kUnseenDb;
    qualities[number].lowest_sqnr_db = qualities[number].sqnr_db - kTailFactor * margin - ties[number];
    qualities[number].highest_sqnr_db = qualities[number].sqnr_db + margin;
  }
  return qualities;
}

Comparison merged(std::span<const Comparison> parts) {
  Comparison total;
  for (const Comparison& part : parts) total.merge(part);
  return total;
}

LossChange loss_change(std::span<const Comparison> before, std::span<const Comparison> after) {
  const Comparison all_before = merged(before);
  const Comparison all_after = merged(after);
  // Under this floor a sample is as good as exact, and its ratio would be chance.
  const double floor = all_before.loss() / 30 + 1e-30;
  const auto count = static_cast<double>(before.size());
  double sum = 0;
  double squares = 0;
  for (std::size_t i = 0; i < before.size(); ++i) {
    const double db =
        10 * std::log10((after[i].loss_within(all_after) + floor) / (before[i].loss_within(all_before) + floor));
    sum += db;
    squares += db * db;
  }
  const double spread = std::max(squares - sum * sum / count, 0.0);
  return {sum / count, count > 1 ? std::sqrt(spread / (count - 1) / count) : 0};
}

}  // namespace octile
