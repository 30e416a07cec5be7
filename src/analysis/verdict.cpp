#include "analysis/verdict.h"

#include <algorithm>
#include <cmath>

#include "analysis/speed.h"
#include "analysis/wording.h"
#include "core/error.h"
#include "core/text.h"

namespace octile {
namespace {

/// Above this SQNR no layer is worth any speed.
constexpr double kAmpleDb = 30;
constexpr double kLargeShare = 0.25;
/// Times from a few runs that are closer than this ratio are not told apart.
constexpr double kTimingNoise = 1.05;

const OutputQuality* worst_output(const QuantizeResult& result) {
  return result.outputs.empty() ? nullptr : &*std::ranges::min_element(result.outputs, {}, &OutputQuality::sqnr_db);
}

bool has_measured_top1(const QuantizeResult& result) { return result.evaluation && result.evaluation->top1_difference; }

Verdict::Figure accuracy_figure(const QuantizeResult& result) {
  const OutputQuality* worst = worst_output(result);
  if (!worst) return {"Accuracy", "Not checked", "No samples were given."};
  const std::string sqnr =
      std::isinf(worst->sqnr_db) && worst->sqnr_db > 0 ? "No error" : formatted("{:.1f} dB", worst->sqnr_db);
  if (!has_measured_top1(result)) {
    return {"Accuracy", sqnr,
            formatted("SQNR of '{}' against float, on {} {}. Cosine {:.5f}.", worst->name, result.check_samples,
                      result.checked_on, worst->cosine)};
  }
  const Evaluation& evaluation = *result.evaluation;
  const Estimate& difference = *evaluation.top1_difference;
  return {"Accuracy", formatted("{:.1f}% top-1", 100 * evaluation.accuracy->top1),
          formatted("{:+.1f} points from float (95% confidence: {:+.1f} to {:+.1f}) on {}. SQNR: {}.",
                    100 * difference.value, 100 * difference.low, 100 * difference.high,
                    counted(evaluation.samples, "sample"), sqnr)};
}

TuningResult timing_of(const ReportContents& contents) {
  return contents.result.tuning.value_or(TuningResult{.device = contents.device,
                                                      .float_engine = contents.float_engine,
                                                      .float_ms = contents.float_ms,
                                                      .chosen_ms = total_ms(contents.kernels)});
}

bool is_slower(const TuningResult& timing) {
  return timing.float_ms > 0 && timing.chosen_ms > kTimingNoise * timing.float_ms;
}

Verdict::Figure speed_figure(const TuningResult& timing) {
  const std::string own = formatted("{:.3g} ms", timing.chosen_ms);
  if (timing.float_ms <= 0) return {"Speed", own, formatted("In Octile on {}.", timing.device)};
  const double ratio = timing.float_ms / timing.chosen_ms;
  const double factor = std::max(ratio, 1 / ratio);
  return {"Speed",
          factor <= kTimingNoise ? "No gain" : formatted("{:.1f}× {}", factor, ratio < 1 ? "slower" : "faster"),
          formatted("{} in Octile against {:.3g} ms for {}, on {}.", own, timing.float_ms, timing.float_engine,
                    timing.device)};
}

Verdict::Figure size_figure(const QuantizeResult& result) {
  return {"Size", size_text(result.quantized_bytes),
          formatted("The float model has {}.", size_text(result.float_bytes))};
}

Verdict::Figure coverage_figure(const QuantizeResult& result) {
  return {"In INT8", formatted("{:.1f}%", 100 * result.int8_mac_share),
          formatted("Of the multiply-adds, in {}; {} in float.", counted(result.int8_layers, "layer"),
                    result.float_layers.empty() ? "none" : std::to_string(result.float_layers.size()))};
}

bool loses_top1(const QuantizeResult& result) {
  return !result.budget && has_measured_top1(result) && result.evaluation->top1_difference->high < 0;
}

void add_accuracy_steps(const ReportContents& contents, std::vector<Verdict::Step>& steps) {
  const QuantizeResult& result = contents.result;
  const std::string source = shell_word(contents.source.string());
  const std::string output = shell_word(contents.output.string());
  if (result.int8_layers == 0) return;
  if (!result.evaluation) {
    steps.push_back({"Measure it on samples that it was not calibrated on.",
                     formatted("octile eval {} --data SAMPLES --reference {}", output, source)});
  }
  const OutputQuality* worst = worst_output(result);
  const bool is_settled = result.budget ? result.budget->met : !worst || worst->sqnr_db >= kAmpleDb;
  if (result.passed && is_settled && !loses_top1(result)) return;
  const LayerAnalysis* first =
      contents.analysis && !contents.analysis->layers.empty() ? &contents.analysis->layers.front() : nullptr;
  if (first && first->effect && first->effect->share >= kLargeShare && !first->remedy.empty()) {
    steps.push_back({formatted("For more accuracy, start with '{}': it causes {:.0f}% of the error.", first->name,
                               100 * first->effect->share),
                     first->remedy});
  } else if (result.budget || !contents.analysis) {
    steps.push_back(
        {"Find the layers that cost accuracy.", formatted("octile analyze {} {} --data SAMPLES", source, output)});
  } else {
    steps.push_back({"If it loses too much, set a budget, such as one point of top-1.", "--max-drop 1"});
  }
}

std::vector<Verdict::Step> next_steps(const ReportContents& contents, const TuningResult& timing) {
  const QuantizeResult& result = contents.result;
  std::vector<Verdict::Step> steps;
  add_accuracy_steps(contents, steps);
  if (contents.plan.target != QuantizeOptions().target) {
    steps.push_back(
        {formatted("Time it in the runtime of the target '{}': the times here are Octile's.", contents.plan.target)});
    return steps;
  }
  if (!result.tuning && is_slower(timing)) {
    steps.push_back({"It ran slower than float here. Keep only the INT8 layers that pay.",
                     "--tune-for " + timing.device.substr(0, timing.device.find(' '))});
  }
  if (result.passed) {
    steps.push_back({"Time it at your batch size, on your device.",
                     formatted("octile bench {} --batch N {}", shell_word(contents.output.string()), timing.flags)});
  }
  return steps;
}

std::string failure_of(const QuantizeResult& result) {
  if (result.budget && !result.budget->met) return "The accuracy budget was missed";
  return result.int8_layers == 0 ? "No layer runs in INT8" : "An output has collapsed: do not deploy this model";
}

}  // namespace

Verdict judge(const ReportContents& contents) {
  const QuantizeResult& result = contents.result;
  const TuningResult timing = timing_of(contents);
  const auto verdict = [&](const char* grade, const std::string& headline) {
    return Verdict{grade,
                   headline,
                   {accuracy_figure(result), speed_figure(timing), size_figure(result), coverage_figure(result)},
                   next_steps(contents, timing)};
  };
  if (!result.passed) return verdict("bad", failure_of(result));
  if (result.int8_layers == 0) return verdict("check", "INT8 does not pay here, so the model stays in float");
  if (!result.warnings.empty()) return verdict("check", "Quantized, but read the warnings");
  if (loses_top1(result)) return verdict("check", "Quantized, with a measurable loss of top-1");
  if (is_slower(timing)) return verdict("check", "Quantized, but it ran slower than float");
  return verdict("good", result.budget ? "Quantized within the accuracy budget" : "Quantized, and the check passed");
}

}  // namespace octile
