#include "quant/measuring/comparison.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "core/error.h"
#include "core/tensors.h"
#include "quant/model/layers.h"

namespace octile {
namespace {

constexpr double kCollapsedOutputDb = 10;
constexpr double kCollapsedSliceDb = 3;
constexpr double kSteadyChancesDb = 22;
constexpr double kCollapsedChancesDb = 6;  // About a third of the decisions have changed by then.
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

std::vector<float> softmax(const Tensor& scores) {
  std::vector<float> values = to_floats(scores);
  for (std::int64_t first = 0, classes = scores.shape().back(); first < scores.size(); first += classes) {
    const std::span<float> row = std::span(values).subspan(first, classes);
    const float peak = std::ranges::max(row);
    for (float& value : row) value = std::exp(value - peak);
    const float total = std::accumulate(row.begin(), row.end(), 0.0F);
    for (float& value : row) value /= total;
  }
  return values;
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

void Comparison::Part::add(std::span<const float> reference, std::span<const float> actual) {
  similarity.add(reference, actual);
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
    if (decisions.count > 0 && slice.deviations < kFewestDecisions) continue;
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
  added.whole.add(expected, values);
  if (is_probability) added.roots.add(fourth_roots(expected), fourth_roots(values));
  const Shape& shape = wanted.shape();
  if (is_probability && shape == got.shape()) added.decisions = decisions_in(expected, values, class_count(shape));
  for (int axis = 0; axis < std::ssize(shape) && shape == got.shape(); ++axis) {
    std::vector<Part>& slices = added.slices[axis];
    if (shape[axis] < 2 || shape[axis] > kMostSlices) continue;
    slices.resize(shape[axis]);
    for_each_run(shape, axis, [&](std::int64_t index, std::int64_t first, std::int64_t count) {
      slices[index].add(expected.subspan(first, count), values.subspan(first, count));
    });
  }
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
  if (!background_) background_ = other.background_;
}

const Comparison::Output& Comparison::basis(const std::string& name) const {
  const Output& own = *std::ranges::find(outputs_, name, &Output::name);
  // A row of probabilities varies in itself.
  if (!background_ || own.decisions.count > 0) return own;
  const auto wider = std::ranges::find(background_->outputs_, name, &Output::name);
  return wider != background_->outputs_.end() && wider->whole.similarity.count > own.whole.similarity.count ? *wider
                                                                                                            : own;
}

std::vector<OutputQuality> Comparison::qualities() const {
  std::vector<OutputQuality> qualities;
  for (const Output& output : outputs_) {
    const Similarity& whole = output.whole.similarity;
    const Output& all = basis(output.name);
    OutputQuality quality{
        .name = output.name, .cosine = whole.cosine(), .sqnr_db = sqnr_db_of(whole, all.whole.similarity)};
    const bool still_decides = output.chances.count > 0 && output.chances.sqnr_db() >= kCollapsedChancesDb;
    quality.collapsed = quality.sqnr_db < kCollapsedOutputDb && !still_decides;
    for (const auto& [axis, slices] : output.slices) {
      for (const std::size_t index : all.telling(axis, slices.size())) {
        const double sqnr_db = sqnr_db_of(slices[index].similarity, all.slices.at(axis)[index].similarity);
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

double Comparison::worst_sqnr_db(double credit_db) const {
  double worst = std::numeric_limits<double>::infinity();
  for (const Output& output : outputs_) {
    const Output& all = basis(output.name);
    const double noise = std::max(noise_ratio(output.whole.similarity, all.whole.similarity),
                                  output.roots.count > 0 ? 0 : output.slice_noise(all));
    const bool is_steady = output.chances.count > 0 && output.chances.sqnr_db() >= kSteadyChancesDb;
    worst = std::min(worst, -10 * std::log10(noise) + (is_steady ? credit_db : 0));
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
