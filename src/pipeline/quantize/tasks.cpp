#include "pipeline/quantize/tasks.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>

#include "analysis/metric.h"
#include "core/error.h"
#include "core/tensors.h"
#include "core/text.h"
#include "pipeline/class_scores.h"
#include "quant/statistics/sample_sets.h"
#include "quant/thresholds.h"

namespace octile {
namespace {

struct Outcome {
  const Model& model;
  const Testbed& testbed;
  const References& references;
  std::span<const TensorMap> actual;
};

using Row = std::span<const float>;

/// Calls `visit` with each row of `output` in both models, without padding.
void for_each_row(const Outcome& outcome, const std::string& output, const std::function<void(Row, Row)>& visit) {
  for (std::size_t i = 0; i < outcome.actual.size(); ++i) {
    const Batch& batch = outcome.references.batches[i];
    const Tensor wanted = counted_part(outcome.references.results[i].at(output), batch, outcome.testbed.pad_mask);
    const std::vector<float> before = to_floats(wanted);
    const std::vector<float> after =
        to_floats(counted_part(outcome.actual[i].at(output), batch, outcome.testbed.pad_mask));
    const auto width = static_cast<std::size_t>(class_count(wanted.shape()));
    for (std::size_t first = 0; first < before.size() && before.size() == after.size(); first += width)
      visit(Row(before).subspan(first, width), Row(after).subspan(first, width));
  }
}

/// Any rounding turns some decisions that were close. A clear one turns only if the model is harmed.
std::optional<TaskResult> compare_classes(const Outcome& outcome, const std::string& output, const Shape& shape) {
  const std::int64_t classes = class_count(shape);
  const bool are_chances = outcome.testbed.probabilities.contains(output);
  // Scores of an image's pixels have their classes on another axis.
  const bool are_scores = shape.size() <= 3 && scores_classes(outcome.model, output, classes) == ScoresClasses::Yes;
  if (classes < 2 || !(are_chances || are_scores)) return std::nullopt;
  const auto takes_tokens = [](const TensorSpec& input) { return !is_float(input.type) && input.shape.size() == 2; };
  const bool are_tokens = shape.size() == 3 && std::ranges::any_of(outcome.model.graph.inputs, takes_tokens);
  TaskResult result{.kind = are_tokens ? "tokens" : "classes", .output = output};
  std::int64_t same = 0;
  bool decides = true;
  for_each_row(outcome, output, [&](Row before, Row after) {
    // A Sigmoid, or a Softmax along another axis, chooses nothing in a row.
    decides = decides && (!are_chances || is_distribution(before));
    const std::int64_t chosen = top_class(before);
    ++result.count;
    if (chosen == top_class(after) || chosen < 0) {
      ++same;
      return;
    }
    result.clear_changes += chances_of(before)[chosen] >= kClearProbability ? 1 : 0;
  });
  if (!decides || result.count == 0) return std::nullopt;
  result.agreement = static_cast<double>(same) / static_cast<double>(result.count);
  result.summary = formatted("the same top {} in {} of {}", are_tokens ? "token" : "class", same, result.count);
  return result;
}

std::optional<TaskResult> compare_embeddings(const Outcome& outcome, const std::string& output, const Shape& shape) {
  constexpr std::int64_t kNarrowest = 16;
  if (shape.size() > 3 || class_count(shape) < kNarrowest || !is_embedding(outcome.model, output)) return std::nullopt;
  TaskResult result{.kind = "embeddings", .output = output, .agreement = 0};
  double least = 1;
  for_each_row(outcome, output, [&](Row before, Row after) {
    Similarity similarity;
    similarity.add(before, after);
    result.agreement += similarity.cosine();
    least = std::min(least, similarity.cosine());
    ++result.count;
  });
  if (result.count == 0) return std::nullopt;
  result.agreement /= static_cast<double>(result.count);
  result.summary = formatted("a mean cosine of {:.4f} over {}, and {:.4f} at the least", result.agreement,
                             counted(result.count, "embedding"), least);
  return result;
}

std::optional<TaskResult> compare_boxes(const Outcome& outcome) {
  const std::vector<TensorSpec>& outputs = outcome.model.graph.outputs;
  BoxMatches total;
  for (std::size_t i = 0; i < outcome.actual.size(); ++i) {
    const std::optional<BoxMatches> matches = match_output_boxes(
        outcome.model, outcome.testbed, outcome.references.results[i], outcome.actual[i], Metric().threshold);
    if (!matches || outcome.references.batches[i].rows > 1) return std::nullopt;
    total.merge(*matches);
  }
  if (total.boxes == 0) return std::nullopt;
  TaskResult result{
      .kind = "boxes", .output = outputs.front().name, .count = total.boxes, .clear_changes = total.unmatched};
  result.agreement = 1 - static_cast<double>(total.unmatched) / static_cast<double>(total.boxes);
  result.score_drift = std::sqrt(total.score_noise / static_cast<double>(std::max<std::int64_t>(total.pairs, 1)));
  result.summary = formatted("{} of {} sure boxes are matched, and their scores move by {:.3f}",
                             total.boxes - total.unmatched, total.boxes, result.score_drift);
  return result;
}

}  // namespace

std::vector<TaskResult> compare_tasks(const Model& model, const Testbed& testbed, const References& references,
                                      std::span<const TensorMap> actual) {
  const Outcome outcome{model, testbed, references, actual};
  std::vector<TaskResult> results;
  for (const std::string& output : testbed.judged) {
    const Tensor& first = references.results.at(0).at(output);
    if (!is_float(first.type())) continue;
    std::optional<TaskResult> result = compare_classes(outcome, output, first.shape());
    if (!result) result = compare_embeddings(outcome, output, first.shape());
    if (result) results.push_back(std::move(*result));
  }
  // A lone output that is nothing but probabilities also has the form of rows of boxes with their scores.
  const bool is_explained = model.graph.outputs.size() == 1 && (!results.empty() || !testbed.probabilities.empty());
  if (const std::optional<TaskResult> boxes = is_explained ? std::nullopt : compare_boxes(outcome))
    results.push_back(*boxes);
  return results;
}

}  // namespace octile
