#include <algorithm>
#include <cmath>

#include "cli/results.h"
#include "cli/tables.h"
#include "cli/training_results.h"
#include "core/error.h"
#include "core/text.h"

namespace octile::cli {
namespace {

constexpr std::string_view kAlignment = "<<>>>>>>";

std::string worst_sqnr(const Evaluation& evaluation) {
  double worst = INFINITY;
  for (const OutputDistance& output : evaluation.outputs) worst = std::min(worst, output.sqnr_db);
  return std::isinf(worst) && worst > 0 ? "" : formatted("{:.1f}", worst);
}

std::vector<Row> rows_of(const CompareResult& result) {
  std::vector<Row> rows{
      {"Method", "BatchNorm", "Top-1", "Agreement", "SQNR dB", "Latency ms", "Samples/s", "Memory MB"}};
  for (const ComparedModel& model : result.models) {
    const Evaluation& evaluation = model.evaluation;
    rows.push_back({model.method,
                    !model.folds_batch_norm   ? ""
                    : *model.folds_batch_norm ? "folded"
                                              : "kept",
                    evaluation.accuracy ? percent(evaluation.accuracy->top1) : "",
                    evaluation.agreement ? percent(*evaluation.agreement) : "", worst_sqnr(evaluation),
                    formatted("{:.3f}", model.timing.median_ms), formatted("{:.0f}", model.samples_per_second()),
                    formatted("{:.1f}", model.timing.memory_mb)});
  }
  return rows;
}

std::string footer(const CompareResult& result, const std::string& before_note) {
  const ComparedModel& first = result.models.at(0);
  std::string text = formatted("\nMeasured on {}, and timed at batch {} on {}.\n",
                               counted(first.evaluation.samples, "sample"), first.batch, result.device);
  for (const std::string& sentence : result.notes) text += formatted("{}{}\n", before_note, sentence);
  return text;
}

}  // namespace

std::string as_text(const TrainReport& report) {
  const TrainResult& result = report.result;
  std::vector<Row> rows{{"Epoch", "Training loss", "Validation loss", "Top-1", ""}};
  for (std::int64_t number = 0; const EpochResult& epoch : result.epochs) {
    rows.push_back({std::to_string(number), epoch.training_loss ? formatted("{:.4g}", *epoch.training_loss) : "",
                    formatted("{:.4g}", epoch.validation_loss),
                    epoch.validation_top1 ? percent(*epoch.validation_top1) : "",
                    number == result.best_epoch ? "written" : ""});
    ++number;
  }
  return table(rows, ">>>><") +
         formatted("\nTrained on {} and validated on {}, on {}.\n", counted(result.samples, "sample"),
                   result.validation_samples, result.device) +
         (result.quantized ? "\n" + as_text(*result.quantized) : formatted("Wrote {}.\n", report.file.string()));
}

std::string as_text(const CompareResult& result) { return table(rows_of(result), kAlignment) + footer(result, ""); }

std::string as_markdown(const CompareResult& result) {
  std::vector<Row> rows = rows_of(result);
  Row rule;
  for (const char alignment : kAlignment) rule.emplace_back(alignment == '<' ? "---" : "---:");
  rows.insert(rows.begin() + 1, rule);
  std::string text;
  for (const Row& row : rows) text += formatted("| {} |\n", joined(row, " | "));
  return text + footer(result, "- ");
}

}  // namespace octile::cli
