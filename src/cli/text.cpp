// The results as text for people.

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "analysis/wording.h"
#include "cli/results.h"
#include "cli/tables.h"
#include "core/error.h"
#include "core/text.h"

namespace octile::cli {
namespace {

template <typename Output>
std::string distance_text(const Output& output, const std::string& interval) {
  if (output.sqnr_db == INFINITY) return output.name + ": identical";
  return formatted("{}: SQNR {:.1f} dB{}, cosine {:.5f}", output.name, output.sqnr_db, interval, output.cosine);
}

void add_accuracy(std::vector<Row>& rows, const Evaluation& evaluation, const std::string& reference_name) {
  if (const auto& own = evaluation.accuracy) {
    rows.push_back({"Top-1", percent(own->top1)});
    rows.push_back({"Top-5", percent(own->top5)});
  }
  if (const auto& difference = evaluation.top1_difference) {
    rows[rows.size() - 2][1] += formatted(" ({}: {})", reference_name, percent(evaluation.reference_accuracy->top1));
    rows.back()[1] += formatted(" ({}: {})", reference_name, percent(evaluation.reference_accuracy->top5));
    rows.push_back({"Difference", formatted("{:+.2f} points of top-1 (95% confidence: {:+.2f} to {:+.2f})",
                                            100 * difference->value, 100 * difference->low, 100 * difference->high)});
  }
  if (evaluation.agreement) rows.push_back({"Agreement", percent(*evaluation.agreement)});
}

/// A line for each group of like outputs, about its worst.
std::vector<std::string> quality_lines(const std::vector<OutputQuality>& outputs) {
  std::vector<std::string> names(outputs.size());
  std::ranges::transform(outputs, names.begin(), &OutputQuality::name);
  std::vector<std::string> lines;
  for (const std::vector<std::size_t>& group : like_names(names)) {
    const OutputQuality& output = outputs[std::ranges::min(
        group, {}, [&](std::size_t i) { return std::pair(!outputs[i].collapsed, outputs[i].sqnr_db); })];
    const bool is_bounded = std::isfinite(output.highest_sqnr_db);
    std::string& line = lines.emplace_back(distance_text(
        output, is_bounded ? formatted(" ({:.1f} to {:.1f})", output.lowest_sqnr_db, output.highest_sqnr_db) : ""));
    if (group.size() > 1) line += formatted("; the worst of {} like it", group.size());
    if (!output.worst_slice.empty() && output.sqnr_db != INFINITY) {
      line += formatted("; worst slice {:.1f} dB ({})", output.worst_slice_sqnr_db, output.worst_slice);
    }
    if (output.collapsed) line += "; COLLAPSED";
  }
  return lines;
}

/// A line for each reason, since many layers usually share one.
std::vector<std::string> float_layer_lines(const std::vector<FloatLayer>& layers) {
  std::map<std::string, std::vector<std::string>> by_reason;
  for (const FloatLayer& layer : layers) by_reason[layer.reason].push_back(layer.name);
  std::vector<std::string> lines;
  for (const auto& [reason, names] : by_reason) {
    const std::string who =
        names.size() > 3 ? formatted("{} and {} more", names.front(), names.size() - 1) : joined(names);
    lines.push_back(formatted("{}: {}", who, reason));
  }
  return lines;
}

std::string findings_text(const std::vector<Finding>& findings, const std::string& target) {
  std::string text;
  for (const Finding& finding : findings) {
    text +=
        formatted("{} [{}] {}\n  {}\n", severity_name(finding.severity), finding.rule, finding.node, finding.message);
  }
  const std::int64_t errors = std::ranges::count(findings, Severity::Error, &Finding::severity);
  return text + formatted("{} and {} for {}.\n", counted(errors, "error"),
                          counted(std::ssize(findings) - errors, "warning"), target);
}

}  // namespace

void print(const std::string& text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail_machine("Cannot write to standard output. Check the disk or the pipe that it goes to.");
  }
}

std::string as_text(const QuantizeResult& result) {
  std::vector<Row> rows{
      {"Samples", result.check_samples == 0 ? "none, so nothing was checked"
                  : result.check_samples == 1
                      ? formatted("{}; checked on one of the {}", result.samples, result.checked_on)
                      : formatted("{}; checked on {} {}", result.samples, result.check_samples, result.checked_on)}};
  add_list(rows, "Outputs", quality_lines(result.outputs));
  std::vector<std::string> tasks(result.tasks.size());
  std::ranges::transform(result.tasks, tasks.begin(),
                         [](const TaskResult& task) { return task.output + ": " + task.summary; });
  add_list(rows, "Task", tasks, 3);
  if (result.evaluation && (result.evaluation->accuracy || result.evaluation->agreement)) {
    rows.push_back({"Evaluated", counted(result.evaluation->samples, "sample")});
    add_accuracy(rows, *result.evaluation, "float");
  }
  if (!result.weights_only)
    rows.push_back(
        {result.float8 ? "FP8" : "INT8", formatted("{:.1f}% of the multiply-adds, in {}", 100 * result.int8_mac_share,
                                                   counted(result.int8_layers, "layer"))});
  add_list(rows, "16-bit", float_layer_lines(result.wide_layers));
  add_list(rows, "Float", float_layer_lines(result.float_layers));
  if (result.budget) rows.push_back({"Budget", result.budget->summary});
  if (result.tuning) rows.push_back({"Speed", result.tuning->summary});
  rows.push_back({"Size", formatted("{} (was {})", size_text(result.quantized_bytes), size_text(result.float_bytes))});
  add_list(rows, "Wrote", {result.files.begin(), result.files.end()});
  add_list(rows, "Notes", result.notes, result.notes.size());
  add_list(rows, "Next", result.next_steps, result.next_steps.size());
  return table(rows);
}

std::string as_text(const BuildReport& report) {
  std::vector<Row> rows{{"Device", report.device}, {"Precision", report.precision}};
  std::vector<std::string> tuned;
  tuned.reserve(report.tuned_for.size());
  for (const Shapes& shapes : report.tuned_for) tuned.push_back(joined(shape_lines(shapes)));
  add_list(rows, "Tuned for", tuned);
  const auto bytes = static_cast<std::int64_t>(std::filesystem::file_size(report.file));
  rows.push_back({"Wrote", formatted("{} ({})", report.file.string(), size_text(bytes))});
  return table(rows);
}

std::string as_text(const RunReport& report) {
  std::vector<Row> rows{{"Samples", std::to_string(report.result.samples)}};
  add_list(rows, "Arrays", shape_lines(report.result.arrays));
  rows.push_back({"Wrote", report.file.string()});
  return table(rows);
}

std::string as_text(const Evaluation& evaluation) {
  std::vector<Row> rows{{"Samples", std::to_string(evaluation.samples)}};
  add_accuracy(rows, evaluation, "reference");
  std::vector<std::string> distances(evaluation.outputs.size());
  std::ranges::transform(evaluation.outputs, distances.begin(),
                         [](const OutputDistance& output) { return distance_text(output, ""); });
  add_list(rows, "Outputs", distances, distances.size());
  return table(rows);
}

std::string as_text(const BenchReport& report) {
  const Timing& timing = report.timing;
  std::vector<Row> rows{{"Device", report.device},
                        {"Inputs", joined(shape_lines(report.inputs))},
                        {"Latency", formatted("{:.3f} ms median, {:.3f} ms at the 99th percentile, of {}",
                                              timing.median_ms, timing.p99_ms, counted(timing.runs, "run"))},
                        {"Throughput", formatted("{:.1f} samples a second", report.samples_per_second())},
                        {"Memory", formatted("{:.1f} MB", timing.memory_mb)}};
  if (timing.transfer_ms > 0)
    rows.push_back({"Transfers", formatted("{:.3f} ms more, to and from the host", timing.transfer_ms)});
  return table(rows);
}

std::string as_text(const ReplayReport& report) {
  const auto pass = [&](const Timing& timing, double ms) {
    return formatted("{:.1f} samples a second; {:.3f} ms median, {:.3f} ms at the 99th percentile",
                     report.samples_per_second(ms), timing.median_ms, timing.p99_ms);
  };
  const Replay& replay = report.replay;
  return table(
      {{"Device", report.device},
       {"Inputs", formatted("{} of {}", counted(replay.first_pass.runs, "run"), counted(report.shapes, "shape"))},
       {"First pass", pass(replay.first_pass, replay.first_pass_ms)},
       {"Later passes", pass(replay.later, replay.later_pass_ms)},
       {"Memory", formatted("{:.1f} MB", replay.later.memory_mb)}});
}

std::string as_text(const LintResult& result) {
  std::string text = findings_text(result.findings, result.target);
  if (!result.fix) return text;
  const LintResult::Fix& fix = *result.fix;
  text += formatted("\nWrote {}, with {} kept, {} converted and {} calibrated.\n{}", fix.file.string(),
                    counted(fix.grids.kept, "grid"), fix.grids.converted, fix.grids.calibrated,
                    findings_text(fix.findings, result.target));
  if (!fix.distance) return text + "\nAdd --data to see how far the outputs moved.\n";
  return text + "\nAgainst the model as it was:\n" + as_text(*fix.distance);
}

}  // namespace octile::cli
