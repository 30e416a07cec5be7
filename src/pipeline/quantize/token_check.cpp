#include "pipeline/quantize/token_check.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "quant/thresholds.h"

namespace octile {
namespace {

/// The logarithm of the sum of the exponentials. Their shares go to `chances`.
double log_total(std::span<const float> logits, std::vector<float>& chances) {
  const float largest = std::ranges::max(logits);
  chances.resize(logits.size());
  double total = 0;
  for (std::size_t i = 0; i < logits.size(); ++i) total += chances[i] = std::exp(logits[i] - largest);
  for (float& chance : chances) chance /= static_cast<float>(total);
  return largest + std::log(total);
}

}  // namespace

void TokenCheck::add(const Tokens& tokens, const Tensor& reference, const Tensor& actual) {
  logits.add(reference, actual);
  const auto width = static_cast<std::size_t>(actual.shape().back());
  std::vector<float> chances;
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    const std::span<const float> before = reference.values<float>().subspan(i * width, width);
    const std::span<const float> after = actual.values<float>().subspan(i * width, width);
    const double actual_total = log_total(after, chances);
    const double total = log_total(before, chances);
    for (std::size_t token = 0; token < width; ++token)
      divergence += chances[token] > 0 ? chances[token] * (before[token] - total - after[token] + actual_total) : 0;
    const std::int64_t chosen = top_class(before);
    const bool is_same = chosen < 0 || chosen == top_class(after);
    same += is_same ? 1 : 0;
    clear_changes += !is_same && chances[chosen] >= kClearProbability ? 1 : 0;
    ++positions;
    if (i + 1 == tokens.size()) continue;
    ++continued;
    surprise += actual_total - after[tokens[i + 1]];
    float_surprise += total - before[tokens[i + 1]];
  }
}

void TokenCheck::report(const std::string& output, QuantizeResult& result) const {
  const auto mean = [](double sum, std::int64_t count) {
    return sum / static_cast<double>(std::max<std::int64_t>(count, 1));
  };
  TaskResult task{.kind = "tokens",
                  .output = output,
                  .count = positions,
                  .agreement = mean(static_cast<double>(same), positions),
                  .clear_changes = clear_changes,
                  .kl_divergence = mean(divergence, positions),
                  .perplexity = std::exp(mean(surprise, continued)),
                  .float_perplexity = std::exp(mean(float_surprise, continued))};
  task.summary =
      formatted("the same top token in {} of {} ({:.1f}%), KL divergence {:.4f}, perplexity {:.2f} (float: {:.2f})",
                same, positions, 100 * task.agreement, task.kl_divergence, task.perplexity, task.float_perplexity);
  const bool collapsed = !(task.kl_divergence < kCollapsedDivergence);
  result.outputs.push_back(
      {.name = output, .cosine = logits.cosine(), .sqnr_db = logits.sqnr_db(), .collapsed = collapsed});
  result.passed = result.passed && !collapsed;
  if (collapsed || task.kl_divergence > kDoubtfulDivergence) {
    result.warnings.push_back(formatted("The model's tokens {}: their KL divergence from float's is {:.2f}. {}",
                                        collapsed ? "have collapsed" : "differ noticeably", task.kl_divergence,
                                        collapsed ? "Do not deploy it. Use more bits, or add --keep-float rules."
                                                  : "Measure your task before deploying, or use more bits."));
  }
  result.tasks.push_back(std::move(task));
}

}  // namespace octile
