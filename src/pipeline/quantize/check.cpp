// The stage of the quantize job that measures the model that will be written.

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "engine/session.h"
#include "pipeline/input_ranges.h"
#include "pipeline/measuring.h"
#include "pipeline/quantize/job.h"
#include "quant/plan/qdq_writer.h"
#include "targets/stock_guards.h"

namespace octile {
namespace {

constexpr std::int64_t kMostEvaluationSamples = 128;
constexpr double kDoubtfulDb = 22;
constexpr double kDoubtfulSliceDb = 10;

/// Any rounding turns some decisions that were close. A clear one turns only if the model is harmed, which an SQNR of
/// probabilities hides: most of them are pinned to 0 or 1.
void report_decisions(const std::string& output, const Decisions& decisions, QuantizeResult& result) {
  constexpr std::int64_t kTolerated = 1000;  // One clear change in so many.
  const std::string changes = formatted("The output '{}' picks another class than the float model in {} of {}", output,
                                        decisions.changed, counted(decisions.count, "decision"));
  if (decisions.clear_changed * kTolerated > decisions.count) {
    result.warnings.push_back(
        formatted("{}, and {} of those had been clear. Measure the task before deploying, and add --keep-float rules "
                  "if it suffers.",
                  changes, decisions.clear_changed));
  } else if (decisions.changed > 0) {
    result.notes.push_back(changes + ".");
  }
}

}  // namespace

Model quantized_model(const QuantizeJob& job, const Model& float_model) {
  Model model = apply_plan(float_model, job.plan, job.target.weights);
  if (job.target.finish) job.target.finish(model, job.candidate.statistics);
  guard_for_stock_runtime(model);
  return model;
}

void check_plan(QuantizeJob& job) {
  const auto open = [&](const std::vector<TensorSpec>& pinned) {
    return Session(with_pinned_inputs(quantized_model(job, job.measurable), pinned), job.options.engine);
  };
  Session session = open(job.testbed.pinned);
  const Comparison total = measure_in_engine(job.testbed, job.references, session);
  job.result.outputs = total.qualities();
  job.decisions = total.decisions();
  if (!job.testbed.pinned.empty()) session = open({});
  job.kernels = session.inspect(job.references.batches.front().feed);
  job.result.int8_mac_share = int8_mac_share(job.kernels);
  job.collapsed.clear();
  std::ranges::copy_if(job.result.outputs, std::back_inserter(job.collapsed), &OutputQuality::collapsed);
}

void check_on_evaluation_samples(QuantizeJob& job) {
  std::vector<std::int64_t> positions(std::min(job.evaluation->size, kMostEvaluationSamples));
  for (std::int64_t i = 0; i < std::ssize(positions); ++i)
    positions[i] = i * job.evaluation->size / std::ssize(positions);
  job.references = run_references(job.testbed, job.measurable,
                                  read_batches(*job.evaluation, positions, job.model, job.testbed.threads));
  InputRangeCheck ranges(apply_plan(job.measurable, job.plan, job.target.weights), job.options.pad_mask);
  for (const Batch& batch : job.references.batches) ranges.add(batch.feed);
  append(job.result.warnings, ranges.warnings());
  const std::vector<OutputQuality> collapsed_before = job.collapsed;
  check_plan(job);
  if (job.collapsed.empty()) job.collapsed = collapsed_before;
  job.result.check_samples = std::ssize(positions);
  job.result.checked_on = "evaluation samples";
}

void warn_of_poor_outputs(QuantizeJob& job) {
  for (const auto& [output, decisions] : job.decisions) report_decisions(output, decisions, job.result);
  for (const OutputQuality& output : job.collapsed) {
    const bool in_slice = !output.worst_slice.empty() && output.worst_slice_sqnr_db < output.sqnr_db;
    job.result.warnings.push_back(formatted(
        "The output '{}' has collapsed: its SQNR is {:.1f} dB{}. Do not deploy this model. Check that the samples "
        "are like "
        "those in use, and relax any rule or Plan entry that forces INT8.",
        output.name, output.sqnr_db,
        in_slice ? formatted(", and {:.1f} dB at {}", output.worst_slice_sqnr_db, output.worst_slice) : ""));
  }
  for (const OutputQuality& output : job.result.outputs) {
    // Columns with offsets of their own hide one another's noise in the whole.
    const bool in_slice = output.sqnr_db >= kDoubtfulDb;
    if (output.collapsed) continue;
    if (in_slice && (output.worst_slice.empty() || output.worst_slice_sqnr_db >= kDoubtfulSliceDb)) continue;
    job.result.warnings.push_back(
        formatted("The output '{}' keeps only {:.1f} dB{}, at which some results change. Measure the task before "
                  "deploying, and add --keep-float rules if it suffers.",
                  output.name, in_slice ? output.worst_slice_sqnr_db : output.sqnr_db,
                  in_slice ? " in " + output.worst_slice : ""));
  }
}

}  // namespace octile
