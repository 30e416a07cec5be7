#include "analysis/metric.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/error.h"
#include "core/tensors.h"
#include "core/text.h"
#include "data/inputs.h"

namespace octile {
namespace {

using Kind = Metric::Kind;

constexpr std::array<std::string_view, 6> kNames{"top1", "agreement", "sqnr", "cosine", "boxes", "custom"};

/// How much less likely the float model holds the other model's class to be than its own. If its probabilities are
/// calibrated, the mean of this is the loss of top-1, and needs no labels.
double expected_loss(std::span<const float> scores, std::int64_t other_class) {
  const std::int64_t best = top_class(scores);
  if (best == other_class) return 0;
  if (best < 0 || other_class < 0) return 1;
  const std::vector<float> chances = chances_of(scores);
  return chances[best] - chances[other_class];
}

}  // namespace

Metric parse_metric(const std::string& text) {
  const std::vector<std::string> parts = split(lower_case(trimmed(text)), ':');
  const std::string name = parts.front() == "top-1" ? "top1" : parts.front();
  Metric metric{static_cast<Kind>(std::ranges::find(kNames, name) - kNames.begin())};
  if (metric.kind == Kind::Boxes && parts.size() == 2) {
    metric.threshold = static_cast<float>(parse_number(parts[1]).value_or(0));
    if (metric.threshold > 0 && metric.threshold < 0.9F) return metric;
    fail_input("Cannot use the metric '{}'. Give a threshold between 0 and 0.9, as in boxes:0.5.", text);
  }
  if (metric.kind < Kind::Custom && parts.size() == 1) return metric;
  fail_input("There is no metric '{}'. Choose top1, agreement, sqnr, cosine or boxes[:THRESHOLD].", text);
}

std::string metric_name(const Metric& metric) { return std::string(kNames[static_cast<int>(metric.kind)]); }

double loss_of(const Metric& metric, double figure) {
  return metric.kind == Kind::Sqnr ? std::pow(10.0, -figure / 10) : figure;
}

double figure_of(const Metric& metric, double loss) {
  return metric.kind == Kind::Sqnr ? -10 * std::log10(loss) : loss;
}

std::string figure_text(const Metric& metric, double figure) {
  switch (metric.kind) {
    case Kind::Top1: return formatted("a loss of {:.2f} points of top-1", figure);
    case Kind::Agreement: return formatted("a loss of {:.2f} points of agreement", figure);
    case Kind::Sqnr: return formatted("an SQNR of {:.1f} dB", figure);
    case Kind::Cosine: return formatted("a loss of {:.3g} in cosine", figure);
    case Kind::Boxes: return formatted("a change in {:.2f}% of the boxes", figure);
    case Kind::Custom: break;
  }
  return formatted("a loss of {:.4g} in score", figure);
}

bool holds_class_scores(const Tensor& value, std::int64_t rows) {
  const std::int64_t classes = class_count(value.shape());
  return (is_float(value.type()) || is_8bit(value.type())) && classes > 1 && value.size() == rows * classes;
}

std::vector<float> chances_of(std::span<const float> scores) {
  std::vector<float> chances(scores.begin(), scores.end());
  if (!is_distribution(scores)) apply_softmax(chances);
  return chances;
}

std::optional<BoxMatches> match_output_boxes(const Model& model, const Testbed& testbed, const TensorMap& reference,
                                             const TensorMap& actual, float threshold) {
  std::vector<Tensor> wanted;
  std::vector<Tensor> got;
  for (const TensorSpec& output : model.graph.outputs) {
    const bool is_pinned = std::ranges::count(testbed.pinned, output.name, &TensorSpec::name) > 0;
    if (is_pinned || !reference.contains(output.name) || output.type == DataType::String) continue;
    wanted.push_back(reference.at(output.name));
    got.push_back(actual.at(output.name));
  }
  return wanted.empty() ? std::nullopt : match_boxes(wanted, got, threshold);
}

void LossMeter::add(const Sample& sample, const TensorMap& reference, const TensorMap& actual) {
  const std::int64_t rows = rows_in(sample.feed, describe_inputs(model_.graph.inputs));
  if (metric_.kind == Kind::Top1 || metric_.kind == Kind::Agreement) {
    add_classes(sample, rows, reference, actual);
  } else if (metric_.kind == Kind::Boxes) {
    add_boxes(reference, actual);
  } else {
    comparison_.merge(testbed_.compare({sample.feed, std::vector<Sample>(rows), rows}, reference, actual));
  }
}

void LossMeter::add_classes(const Sample& sample, std::int64_t rows, const TensorMap& reference,
                            const TensorMap& actual) {
  const auto output = std::ranges::find_if(model_.graph.outputs, [&](const TensorSpec& spec) {
    return reference.contains(spec.name) && holds_class_scores(reference.at(spec.name), rows);
  });
  if (output == model_.graph.outputs.end()) {
    fail_input(
        "Cannot set a budget on {} for '{}': none of its outputs, {}, has one score for each class. Give --metric "
        "sqnr, cosine or boxes, or --metric-cmd.",
        metric_name(metric_), model_.source, specs_text(model_.graph.outputs));
  }
  const std::vector<float> wanted = to_floats(reference.at(output->name));
  const std::vector<float> got = to_floats(actual.at(output->name));
  classes_ = std::ssize(wanted) / rows;
  for (std::int64_t row = 0; row < rows; ++row) {
    const auto theirs = std::span(wanted).subspan(row * classes_, classes_);
    const auto own = std::span(got).subspan(row * classes_, classes_);
    agreement_.add(theirs, own);
    if (row >= std::ssize(sample.labels)) {
      expected_losses_ += expected_loss(theirs, top_class(own));
      continue;
    }
    reference_accuracy_.add(theirs, sample.labels[row]);
    difference_.add(top_class(theirs) == sample.labels[row], top_class(own) == sample.labels[row]);
  }
}

void LossMeter::add_boxes(const TensorMap& reference, const TensorMap& actual) {
  const std::optional<BoxMatches> matches = match_output_boxes(model_, testbed_, reference, actual, metric_.threshold);
  if (!matches) {
    fail_input("Cannot read boxes and scores from the outputs of '{}', {}. Decode them in a --metric-cmd.",
               model_.source, specs_text(model_.graph.outputs));
  }
  boxes_.merge(*matches);
}

double LossMeter::top1_loss() const {
  constexpr std::int64_t kEnoughToTell = 30;
  const double chance = std::min(0.01 + 1.5 / static_cast<double>(classes_), 0.5);
  if (reference_accuracy_.samples >= kEnoughToTell && reference_accuracy_.top1() < chance) {
    fail_input(
        "Cannot set a budget on top-1: '{}' gets only {:.1f}% of the labels right, so no loss would show. Check the "
        "labels and the preprocessing, or give --metric agreement.",
        model_.source, 100 * reference_accuracy_.top1());
  }
  const double lost = static_cast<double>(difference_.lost - difference_.gained) + expected_losses_;
  return 100 * lost / static_cast<double>(agreement_.decisions);
}

double LossMeter::loss() const {
  if (metric_.kind == Kind::Top1) return top1_loss();
  if (metric_.kind == Kind::Agreement)
    return 100 * static_cast<double>(agreement_.decisions - agreement_.equal) /
           static_cast<double>(agreement_.decisions);
  if (metric_.kind == Kind::Boxes) {
    if (boxes_.boxes > 0) return 100 * static_cast<double>(boxes_.unmatched) / static_cast<double>(boxes_.boxes);
    fail_input(
        "Cannot set a budget on boxes: '{}' is sure of none in the samples. Give images with objects, or a lower "
        "threshold, as in --metric boxes:0.1.",
        model_.source);
  }
  double worst = 0;
  for (const OutputQuality& output : comparison_.qualities())
    worst = std::max(worst, metric_.kind == Kind::Sqnr ? loss_of(metric_, output.sqnr_db) : 1 - output.cosine);
  return worst;
}

}  // namespace octile
