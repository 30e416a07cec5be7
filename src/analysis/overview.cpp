#include "analysis/overview.h"

#include <algorithm>
#include <cmath>

#include "analysis/wording.h"
#include "core/error.h"
#include "core/text.h"
#include "quant/thresholds.h"

namespace octile {
namespace {

constexpr double kLargeShare = 0.25;
/// Times from a few runs that are closer than this ratio are not told apart.
constexpr double kTimingNoise = 1.05;

const OutputQuality* worst_output(const QuantizeResult& result) {
  return result.outputs.empty() ? nullptr : &*std::ranges::min_element(result.outputs, {}, &OutputQuality::sqnr_db);
}

bool has_measured_top1(const QuantizeResult& result) { return result.evaluation && result.evaluation->top1_difference; }

Overview::Figure accuracy_figure(const QuantizeResult& result) {
  const OutputQuality* worst = worst_output(result);
  if (!worst) return {"Accuracy", "Not checked", "No samples were given."};
  const std::string sqnr =
      std::isinf(worst->sqnr_db) && worst->sqnr_db > 0 ? "No error" : formatted("{:.1f} dB", worst->sqnr_db);
  if (!has_measured_top1(result)) {
    return {"Accuracy", sqnr,
            formatted("SQNR of '{}' against float{}, on {} {}. Cosine {:.5f}{}.", worst->name,
                      std::isfinite(worst->highest_sqnr_db)
                          ? formatted(" (likely {:.1f} to {:.1f})", worst->lowest_sqnr_db, worst->highest_sqnr_db)
                          : "",
                      result.check_samples, result.checked_on, worst->cosine,
                      result.tasks.empty() ? "" : "; " + result.tasks.back().summary)};
  }
  const Evaluation& evaluation = *result.evaluation;
  const Estimate& difference = *evaluation.top1_difference;
  return {"Accuracy", formatted("{:.1f}% top-1", 100 * evaluation.accuracy->top1),
          formatted("{:+.1f} points from float (95% confidence: {:+.1f} to {:+.1f}) on {}. SQNR: {}.",
                    100 * difference.value, 100 * difference.low, 100 * difference.high,
                    counted(evaluation.samples, "sample"), sqnr)};
}

bool is_slower(const std::optional<MeasuredSpeed>& speed) {
  return speed && !speed->float_engine.empty() && speed->quantized.ms > kTimingNoise * speed->reference.ms;
}

Overview::Figure speed_figure(const std::optional<MeasuredSpeed>& speed) {
  if (!speed)
    return {"Speed", "Not timed", "That needs samples, and a runtime for the target that can run the model here."};
  const SampleTime& own = speed->quantized;
  const std::string warm =
      own.warm_ms < own.ms
          ? formatted(" The samples keep bringing new shapes; at those seen before it takes {:.3g} ms.", own.warm_ms)
          : "";
  if (speed->float_engine.empty())
    return {"Speed", formatted("{:.3g} ms", own.ms), formatted("In {} on {}.{}", speed->runtime, speed->device, warm)};
  const double ratio = speed->reference.ms / own.ms;
  const double factor = std::max(ratio, 1 / ratio);
  return {"Speed",
          factor <= kTimingNoise ? "No gain" : formatted("{:.1f}× {}", factor, ratio < 1 ? "slower" : "faster"),
          formatted("{:.3g} ms in {} against {:.3g} ms for {}, on {}.{}", own.ms, speed->runtime, speed->reference.ms,
                    speed->float_engine, speed->device, warm)};
}

Overview::Figure size_figure(const QuantizeResult& result) {
  return {"Size", size_text(result.quantized_bytes),
          formatted("The float model has {}.", size_text(result.float_bytes))};
}

Overview::Figure coverage_figure(const QuantizeResult& result) {
  if (result.weights_only)
    return {"Packed weights", counted(result.int8_layers, "tensor"), "Activations stay in float."};
  const std::string wide =
      result.wide_layers.empty() ? "" : formatted("{} with 16-bit activations, ", result.wide_layers.size());
  return {result.float8 ? "In FP8" : "In INT8", formatted("{:.1f}%", 100 * result.int8_mac_share),
          formatted("Of the multiply-adds, in {}; {}{} in float.", counted(result.int8_layers, "layer"), wide,
                    result.float_layers.empty() ? "none" : std::to_string(result.float_layers.size()))};
}

bool loses_top1(const QuantizeResult& result) {
  return !result.budget && has_measured_top1(result) && result.evaluation->top1_difference->high < 0;
}

void add_accuracy_steps(const ReportContents& contents, std::vector<Overview::Step>& steps) {
  const QuantizeResult& result = contents.result;
  const Suggestions& suggestions = contents.suggestions;
  if (result.int8_layers == 0) return;
  if (!result.evaluation) {
    steps.push_back({suggestions.eval.empty()
                         ? "Evaluate it against the float model, on samples that it was not calibrated on."
                         : "Measure it against the float model. For a fair figure, change --data to samples that it "
                           "was not calibrated on.",
                     suggestions.eval});
  }
  const OutputQuality* worst = worst_output(result);
  const bool is_settled = result.budget ? result.budget->met : !worst || worst->sqnr_db >= kAimDb;
  if (result.passed && is_settled && !loses_top1(result)) return;
  const LayerAnalysis* first =
      contents.analysis && !contents.analysis->layers.empty() ? &contents.analysis->layers.front() : nullptr;
  if (suggestions.takes_rules && first && first->effect && first->effect->share >= kLargeShare &&
      !first->remedy.empty()) {
    steps.push_back({formatted("For more accuracy, start with '{}': it causes {:.0f}% of the error.", first->name,
                               100 * first->effect->share),
                     first->remedy});
  } else if (result.budget || !contents.analysis || suggestions.budget.empty()) {
    steps.push_back({"Analyze which layers cost accuracy.", suggestions.analyze});
  } else {
    steps.push_back({"If it loses too much, set a budget.", suggestions.budget});
  }
}

std::vector<Overview::Step> next_steps(const ReportContents& contents) {
  const QuantizeResult& result = contents.result;
  const std::optional<MeasuredSpeed>& speed = contents.speed;
  std::vector<Overview::Step> steps;
  add_accuracy_steps(contents, steps);
  if (contents.plan.target != QuantizeOptions().target) {
    steps.push_back({formatted("Time it in the runtime of the target '{}', on your device.", contents.plan.target)});
    return steps;
  }
  if (is_slower(speed) && speed->quantized.warm_ms < speed->reference.ms) {
    steps.push_back({"It loses its gain by compiling for each new shape. Pad the inputs to a few sizes."});
  } else if (is_slower(speed) && !result.tuning && !contents.suggestions.budget.empty()) {
    steps.push_back({"It ran slower than float here. Keep only the INT8 layers that pay.",
                     "--tune-for " + speed->device.substr(0, speed->device.find(' '))});
  }
  if (result.passed) steps.push_back({"Time it on your device, at your batch size.", contents.suggestions.bench});
  return steps;
}

std::string failure_of(const QuantizeResult& result) {
  if (result.budget && !result.budget->met) return "The accuracy budget was missed";
  return result.int8_layers == 0 ? "No layer runs in INT8" : "An output has collapsed: do not deploy this model";
}

}  // namespace

Overview overview_of(const ReportContents& contents) {
  const QuantizeResult& result = contents.result;
  const auto overview = [&](const char* grade, const std::string& headline) {
    return Overview{
        grade,
        headline,
        {accuracy_figure(result), speed_figure(contents.speed), size_figure(result), coverage_figure(result)},
        next_steps(contents)};
  };
  if (!result.passed) return overview("bad", failure_of(result));
  if (result.int8_layers == 0) return overview("check", "INT8 does not pay here, so the model stays in float");
  if (!result.warnings.empty()) return overview("check", "Quantized, but read the warnings");
  if (loses_top1(result)) return overview("check", "Quantized, with a measurable loss of top-1");
  if (is_slower(contents.speed)) return overview("check", "Quantized, but it ran slower than float");
  return overview("good", result.budget ? "Quantized within the accuracy budget" : "Quantized, and the check passed");
}

}  // namespace octile
