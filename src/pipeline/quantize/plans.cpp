// A Plan that the user gave as the first candidate, and what every Plan records in the end.

#include <algorithm>

#include "core/error.h"
#include "pipeline/quantize/origins.h"
#include "pipeline/quantize/packing.h"
#include "pipeline/quantize/stages.h"
#include "pipeline/records.h"
#include "quant/methods/equalization.h"
#include "quant/plan/learned.h"
#include "quant/planner/fp16.h"

namespace octile {
namespace {

/// The layers that the user has set to INT8 by their precision alone.
std::vector<std::string> layers_without_grids(const Plan& plan) {
  std::vector<std::string> names;
  for (const LayerPlan& layer : plan.layers) {
    if (layer.int8 && layer.quantized_inputs.empty() && !layer.weights) names.push_back(layer.name);
  }
  return names;
}

Candidate with_grids_for(const std::vector<std::string>& names, const Workbench& bench, Candidate candidate) {
  for (const LayerPlan& layer : candidate.plan.layers) {
    if (layer.is_on_grids()) candidate.choices.int8_nodes.insert(layer.name);
  }
  candidate = with_plan(bench, candidate, candidate.plan);
  Plan& plan = candidate.plan = placed_again(bench, candidate);
  plan.magnitudes.clear();
  for (const std::string& name : names) {
    const auto layer = std::ranges::find(plan.layers, name, &LayerPlan::name);
    if (layer == plan.layers.end()) fail_plan_entry(name, "the model has no such layer that could be int8");
    if (!layer->int8) fail_plan_entry(name, "it cannot be int8, because " + layer->reason);
    candidate.remarks.notes.push_back(
        formatted("The layer '{}' was calibrated now, since the Plan makes it int8.", name));
  }
  return candidate;
}

Candidate from_plan(const Request& request, const Workbench& bench) {
  const Plan& plan = request.plan.value();
  require_own_plan(request, bench.model_hash);
  Basis basis{bench.measurable};
  equalize(basis.model, plan.equalizations);
  // As much of the statistics as a target that `types_by_magnitude` reads.
  for (const auto& [tensor, largest] : plan.magnitudes)
    basis.statistics.tensors[tensor] = {.min = -largest, .max = largest};
  Candidate candidate{std::make_shared<const Basis>(std::move(basis)), bench.choices, plan};
  const std::vector<std::string> open = layers_without_grids(plan);
  if (open.empty()) return candidate;
  if (!bench.samples) {
    fail_input("Cannot make '{}' int8, as the Plan '{}' asks: its input has yet to be calibrated. Add --data.",
               open.front(), request.options.plan.string());
  }
  return with_grids_for(open, bench, std::move(candidate));
}

}  // namespace

Candidate first_candidate(const Request& request, const Workbench& bench) {
  if (request.calibrates()) return from_statistics(request, bench);
  Candidate candidate = request.cache ? from_cache(request, bench) : from_plan(request, bench);
  const bool lacks_values = request.cache || candidate.basis->statistics.tensors.empty();
  const bool wants_values = bench.samples && (bench.target.finish || bench.target.write);
  return lacks_values && wants_values ? with_plan(bench, candidate, candidate.plan) : candidate;
}

Candidate with_records(const Request& request, const Workbench& bench, Candidate candidate) {
  const std::map<std::string, Histogram>& seen = candidate.basis->statistics.tensors;
  Model model = bench.model;
  for (const TensorSpec& input : model.graph.inputs) {
    const auto found = seen.find(input.name);
    if (request.calibrates() && found != seen.end() && found->second.min < found->second.max)
      record_range(model, input.name, found->second.min, found->second.max);
  }
  Plan& plan = candidate.plan;
  plan.metadata = records_of(model);
  plan.outputs = request.options.outputs;
  plan.fed_defaults = bench.fed_defaults;
  if (request.calibrates() && bench.target.mixes_formats)
    plan.fp16_tensors = find_fp16_tensors(candidate.basis->statistics);
  if (!bench.target.types_by_magnitude) return candidate;
  for (const auto& [tensor, histogram] : seen) {
    if (histogram.min <= histogram.max) plan.magnitudes[tensor] = std::max(-histogram.min, histogram.max) + 0.0F;
  }
  return candidate;
}

}  // namespace octile
