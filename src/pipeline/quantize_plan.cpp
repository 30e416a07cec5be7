// The stage of the quantize job that decides: it finds a Plan, or follows the one that was given.

#include <algorithm>
#include <iterator>

#include "core/error.h"
#include "engine/session.h"
#include "pipeline/quantize_job.h"
#include "pipeline/samples.h"
#include "quant/diagnosis.h"
#include "quant/equalization.h"

namespace octile {
namespace {

void add_padded_references(QuantizeJob& job) {
  std::vector<Batch> copies = padded_copies(job.references.batches);
  if (copies.empty()) return;
  References padded = run_references(job.testbed, job.measurable, std::move(copies));
  std::ranges::move(padded.batches, std::back_inserter(job.references.batches));
  std::ranges::move(padded.results, std::back_inserter(job.references.results));
  job.result.notes.emplace_back(
      "The samples differ in size, so they were also measured padded with zeros, as in a batch. If they are padded in "
      "use, pad some in calibration too.");
}

/// The search runs in ONNX Runtime, which does not round hidden states. Only the engine's check sees that harm.
void spare_recurrent_layers(QuantizeJob& job) {
  const Choices before = job.candidate.choices;
  for (const LayerPlan& layer : job.plan.layers) {
    if (!layer.recurrence || before.int8_nodes.contains(layer.name)) continue;
    job.candidate.choices.float_nodes[layer.name] = "an output collapses when hidden states are rounded";
  }
  if (job.candidate.choices.float_nodes == before.float_nodes) return;
  adopt_candidate(job);
  if (job.collapsed.empty()) {
    job.result.notes.emplace_back("An output had collapsed; keeping recurrent layers in float repaired it.");
    return;
  }
  job.candidate.choices = before;
  adopt_candidate(job);
}

/// Gives the candidate the model that `job.plan` refers to.
void equalize_as_planned(QuantizeJob& job) {
  job.candidate.model = job.measurable;
  job.candidate.equalizations = job.plan.equalizations;
  equalize(job.candidate.model, job.candidate.equalizations);
}

void gather_again(QuantizeJob& job) {
  Candidate& candidate = job.candidate;
  candidate.statistics.tensors =
      gather_histograms(candidate.model, tensors_to_watch(candidate.model.graph, job.target, candidate.choices),
                        subset_of(job.samples->dataset, job.samples->calibration), job.gather);
}

}  // namespace

void adopt_candidate(QuantizeJob& job) {
  job.plan = make_plan(job.candidate.model.graph, job.target, job.candidate.statistics, job.candidate.choices);
  job.plan.model_hash = job.model_hash;
  job.plan.equalizations = job.candidate.equalizations;
  check_plan(job);
}

void find_plan(QuantizeJob& job) {
  add_padded_references(job);
  job.candidate.statistics = obtain_statistics(job);
  append(job.result.notes, describe_inputs(job.model.graph, job.candidate.statistics));
  append(job.result.warnings, find_non_finite(job.measurable.graph, job.candidate.statistics));
  for (const std::string& tensor :
       arrange(job.measurable.graph, job.target, job.candidate.statistics, job.candidate.choices).dead_tensors) {
    job.result.warnings.push_back(formatted(
        "The tensor '{}' was zero or empty in every sample, so its readers stay in float. Add samples that reach it.",
        tensor));
  }

  SearchContext context{job.target, job.testbed, job.references, *job.samples, job.gather};
  context.thoroughness = job.options.effort == Effort::Max ? 4 : 1;
  context.spares_layers = !job.options.budget;
  if (job.options.effort != Effort::Fast || job.candidate.refinements)
    append(job.result.notes, refine(context, job.candidate));
  adopt_candidate(job);
  // With fewer bits a collapse is no surprise, and the stages that follow are there to recover from it.
  const bool repairs = !job.candidate.choices.has_low_bits();
  if (repairs && !job.collapsed.empty()) {
    append(job.result.notes, repair(context, job.candidate));
    adopt_candidate(job);
  }
  if (repairs && !job.collapsed.empty()) spare_recurrent_layers(job);
  append(job.result.notes, find_outlier_channels(job.plan, job.candidate.statistics));
}

void follow_plan(QuantizeJob& job) {
  if (job.plan.model_hash != job.model_hash) {
    fail_input(
        "Cannot apply the Plan '{}': it was made for another model than '{}', or with other BatchNorm "
        "folding. Quantize without --plan.",
        job.options.plan.string(), job.source.string());
  }
  if (!job.samples) {
    job.result.warnings.emplace_back("The model was not checked, because no samples were given. Add --data.");
    Session session(quantized_model(job, job.measurable), job.options.engine);
    job.kernels = session.inspect(example_feed(job.options.data, job.measurable, 0));
    job.result.int8_mac_share = int8_mac_share(job.kernels);
    return;
  }
  add_padded_references(job);
  equalize_as_planned(job);
  if (job.target.finish || job.target.write) gather_again(job);
  check_plan(job);
}

void replace_plan(QuantizeJob& job, Plan plan) {
  job.plan = std::move(plan);
  // What the search measured holds only for its own equalization.
  Choices& choices = job.candidate.choices;
  choices.clipping_weights.clear();
  choices.bias_corrections.clear();
  for (const LayerPlan& layer : job.plan.layers) {
    if (layer.int8) choices.float_nodes.erase(layer.name);
    if (!layer.int8) choices.float_nodes[layer.name] = layer.reason;
  }
  equalize_as_planned(job);
  gather_again(job);
  check_plan(job);
}

}  // namespace octile
