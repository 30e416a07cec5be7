// The stage of the quantize job that decides: it finds a Plan, or follows the one that was given.

#include <algorithm>
#include <iterator>

#include "core/error.h"
#include "engine/session.h"
#include "pipeline/quantize/job.h"
#include "pipeline/records.h"
#include "pipeline/samples.h"
#include "quant/methods/equalization.h"
#include "quant/plan/learned.h"
#include "quant/statistics/diagnosis.h"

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
    job.repairs = {"Keeping recurrent layers in float repaired an output that had lost most of its signal."};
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

/// Finds grids and weights for the layers that the user has set to INT8 by their precision alone.
void complete_int8_layers(QuantizeJob& job) {
  const Plan edited = job.plan;
  Choices& choices = job.candidate.choices;
  std::vector<std::string> open;
  for (const LayerPlan& layer : edited.layers) {
    if (layer.int8) choices.int8_nodes.insert(layer.name);
    if (layer.int8 && layer.quantized_inputs.empty() && !layer.weights) open.push_back(layer.name);
    if (!layer.int8) choices.float_nodes[layer.name] = layer.reason;
  }
  if (open.empty()) return;
  if (!job.samples) {
    fail_input("Cannot make '{}' int8, as the Plan '{}' asks: its input has yet to be calibrated. Add --data.",
               open.front(), job.options.plan.string());
  }
  equalize_as_planned(job);
  gather_again(job);
  place_again(job, edited);
  job.plan.magnitudes.clear();
  for (const std::string& name : open) {
    const auto layer = std::ranges::find(job.plan.layers, name, &LayerPlan::name);
    if (layer == job.plan.layers.end()) fail_plan_entry(name, "the model has no such layer that could be int8");
    if (!layer->int8) fail_plan_entry(name, "it cannot be int8, because " + layer->reason);
    job.result.notes.push_back(formatted("The layer '{}' was calibrated now, since the Plan makes it int8.", name));
  }
}

/// As much of the statistics as a target that `types_by_magnitude` reads.
Statistics statistics_of(const std::map<std::string, float>& magnitudes) {
  Statistics statistics;
  for (const auto& [tensor, largest] : magnitudes) statistics.tensors[tensor] = {.min = -largest, .max = largest};
  return statistics;
}

}  // namespace

void adopt_candidate(QuantizeJob& job) {
  job.plan = make_plan(job.candidate.model.graph, job.target, job.candidate.statistics, job.candidate.choices);
  job.plan.model_hash = job.model_hash;
  job.plan.equalizations = job.candidate.equalizations;
  check_plan(job);
}

void place_again(QuantizeJob& job, const Plan& refined) {
  Plan placed = make_plan(job.candidate.model.graph, job.target, job.candidate.statistics, job.candidate.choices);
  job.plan = refined;
  std::map<std::string, QuantGrid> grids;
  std::map<std::string, const LayerPlan*> weighted;
  for (const TensorPlan& tensor : refined.tensors) grids[tensor.name] = tensor.grid;
  for (const LayerPlan& layer : refined.layers) {
    if (layer.int8 && layer.weights) weighted[layer.name] = &layer;
  }
  for (TensorPlan& tensor : placed.tensors) {
    if (grids.contains(tensor.name)) tensor.grid = grids.at(tensor.name);
  }
  for (LayerPlan& layer : placed.layers) {
    if (!weighted.contains(layer.name)) continue;
    if (layer.int8) {
      layer = *weighted.at(layer.name);
    } else {
      job.plan.learned.erase(layer.name);
    }
  }
  job.plan.tensors = std::move(placed.tensors);
  job.plan.layers = std::move(placed.layers);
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
    job.repairs = repair(context, job.candidate);
    adopt_candidate(job);
  }
  if (repairs && !job.collapsed.empty()) spare_recurrent_layers(job);
  append(job.result.notes, find_outlier_channels(job.plan, job.candidate.statistics));
}

void follow_plan(QuantizeJob& job) {
  if (job.plan.model_hash != job.model_hash) {
    fail_input(
        "Cannot apply the Plan '{}': it was made for another model than '{}', or with BatchNorm "
        "folded. Quantize without --plan.",
        job.options.plan.string(), job.source.string());
  }
  if (!job.options.plan.empty()) complete_int8_layers(job);
  if (!job.plan.magnitudes.empty()) job.candidate.statistics = statistics_of(job.plan.magnitudes);
  if (!job.samples) {
    job.result.warnings.emplace_back("The model was not checked, because no samples were given. Add --data.");
    Session session(quantized_model(job, job.measurable), job.options.engine);
    job.kernels = session.inspect(example_feed(job.options.data, job.measurable, 0));
    job.result.int8_mac_share = int8_mac_share(job.kernels);
    return;
  }
  add_padded_references(job);
  equalize_as_planned(job);
  if ((job.target.finish || job.target.write) && job.plan.magnitudes.empty()) gather_again(job);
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

void complete_records(QuantizeJob& job) {
  const std::map<std::string, Histogram>& seen = job.candidate.statistics.tensors;
  const bool calibrated = job.options.plan.empty() && job.options.from_cache.empty();
  for (const TensorSpec& input : job.model.graph.inputs) {
    const auto found = seen.find(input.name);
    if (calibrated && found != seen.end() && found->second.min < found->second.max)
      record_range(job.model, input.name, found->second.min, found->second.max);
  }
  job.plan.metadata = records_of(job.model);
  job.measurable.metadata.merge(records_of(job.model));
  job.plan.outputs = job.options.outputs;
  job.plan.fed_defaults = job.fed_defaults;
  if (!job.target.types_by_magnitude) return;
  for (const auto& [tensor, histogram] : seen) {
    if (histogram.min <= histogram.max) job.plan.magnitudes[tensor] = std::max(-histogram.min, histogram.max) + 0.0F;
  }
}

}  // namespace octile
