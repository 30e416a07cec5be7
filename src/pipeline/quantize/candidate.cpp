#include "pipeline/quantize/candidate.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/log.h"
#include "core/tensors.h"
#include "graph/recurrent.h"
#include "quant/methods/equalization.h"
#include "quant/model/layers.h"
#include "quant/model/measurable.h"
#include "quant/model/recurrent.h"
#include "quant/plan/qdq_writer.h"
#include "targets/deployment.h"
#include "targets/stock_guards.h"
#include "targets/targets.h"

namespace octile {
namespace {

Model finished(const Workbench& bench, const Model& float_model, const Plan& plan, const Statistics& statistics) {
  Model model = apply_plan(float_model, plan, bench.target.weights);
  for (const auto& [key, value] : plan.metadata) model.metadata[key] = value;
  if (bench.target.finish) bench.target.finish(model, statistics);
  guard_for_stock_runtime(model);
  return model;
}

Plan fresh_plan(const Workbench& bench, const Candidate& candidate) {
  const Basis& basis = *candidate.basis;
  Plan plan = make_plan(basis.model.graph, bench.target, basis.statistics, candidate.choices, &basis.grids);
  plan.model_hash = bench.model_hash;
  plan.equalizations = candidate.plan.equalizations;
  plan.tables = candidate.plan.tables;
  return plan;
}

}  // namespace

Model quantized_model(const Workbench& bench, const Candidate& candidate, const Model& float_model) {
  return finished(bench, float_model, candidate.plan, candidate.basis->statistics);
}

Plan placed_again(const Workbench& bench, const Candidate& candidate) {
  Plan placed = fresh_plan(bench, candidate);
  Plan plan = candidate.plan;
  std::map<std::string, QuantGrid> grids;
  std::map<std::string, const LayerPlan*> weighted;
  for (const TensorPlan& tensor : candidate.plan.tensors) grids[tensor.name] = tensor.grid;
  for (const LayerPlan& layer : candidate.plan.layers) {
    if (layer.int8 && layer.weights) weighted[layer.name] = &layer;
  }
  for (TensorPlan& tensor : placed.tensors) {
    const auto old = grids.find(tensor.name);
    if (old != grids.end() && old->second.format.is_wide() == tensor.grid.format.is_wide()) tensor.grid = old->second;
  }
  for (LayerPlan& layer : placed.layers) {
    if (!weighted.contains(layer.name)) continue;
    if (layer.int8) {
      const LayerPlan& earlier = *weighted.at(layer.name);
      layer.weights = earlier.weights;
      layer.recurrence = earlier.recurrence;
      if (layer.is_wide_alone() == earlier.is_wide_alone() && layer.per_token == earlier.per_token)
        layer.bias_correction = earlier.bias_correction;
      layer.widened_scales = earlier.widened_scales;
    } else {
      plan.learned.erase(layer.name);
    }
  }
  plan.tensors = std::move(placed.tensors);
  plan.layers = std::move(placed.layers);
  return plan;
}

Candidate with_choices(const Workbench& bench, Candidate candidate, Choices choices) {
  candidate.choices = std::move(choices);
  candidate.plan = candidate.plan.learned.empty() ? fresh_plan(bench, candidate) : placed_again(bench, candidate);
  candidate.judged.clear();
  return candidate;
}

Candidate with_plan(const Workbench& bench, Candidate candidate, Plan plan) {
  // What the search measured holds only for its own equalization.
  Choices& choices = candidate.choices;
  choices.clipping_weights.clear();
  choices.bias_corrections.clear();
  for (const LayerPlan& layer : plan.layers) {
    choices.float_nodes.erase(layer.name);
    if (!layer.is_on_grids()) choices.float_nodes[layer.name] = layer.reason;
    if (layer.per_token) choices.token_nodes.insert(layer.name);
    if (layer.wide) choices.wide_nodes.insert(layer.name);
    if (layer.is_wide_alone() && layer.input_scale == 0) choices.float_inputs.insert(layer.name);
  }
  Basis basis{bench.measurable};
  equalize(basis.model, plan.equalizations);
  const SampleSets& samples = bench.samples.value();
  basis.statistics.tensors = gather_histograms(basis.model, tensors_to_watch(basis.model.graph, bench.target, choices),
                                               subset_of(samples.dataset, samples.fitting), bench.gather);
  candidate.basis = std::make_shared<const Basis>(std::move(basis));
  candidate.plan = std::move(plan);
  candidate.judged.clear();
  return candidate;
}

Candidate judged(const Workbench& bench, Candidate candidate) {
  if (!candidate.judged.empty()) return candidate;
  Plan rest = candidate.plan;
  rest.equalizations.clear();
  Model model = finished(bench, candidate.basis->model, rest, candidate.basis->statistics);
  const Runnable run = share_untuned(with_pinned_inputs(std::move(model), bench.testbed.pinned), bench.testbed.engine);
  candidate.judged = measure_each(bench.testbed, bench.judging, run);
  return candidate;
}

Candidate keep_if_better(const std::string& title, Burden burden, const Workbench& bench, Candidate best,
                         Candidate proposed) {
  constexpr double kWorthANoteDb = 0.1;
  best = judged(bench, std::move(best));
  proposed = judged(bench, std::move(proposed));
  const auto [db, chance] = loss_change(best.judged, proposed.judged);
  const bool gains = db < -chance && merged(proposed.judged).loss() < merged(best.judged).loss();
  const double tolerated_db = chance + (burden == Burden::LittleHarm ? 1 : 0);
  const bool keep = burden == Burden::AskedFor || (burden == Burden::Gain ? gains : db <= tolerated_db);
  note("{} changes the error by {:+.1f} ± {:.1f} dB: {}", title, db, chance, keep ? "kept" : "not kept");
  if (!keep) return best;
  if (burden == Burden::AskedFor || db < -std::max(chance, kWorthANoteDb)) {
    proposed.remarks.notes.push_back(
        formatted("{} {} the error by {:.1f} dB.", title, db > 0 ? "raised" : "cut", std::abs(db)));
  }
  return proposed;
}

std::int64_t affordable_passes(const Workbench& bench, const Candidate& candidate, double per_sample) {
  constexpr double kCheapValues = 1e8;    // A few tenths of a second on one core.
  constexpr double kValuesPerNode = 1e4;  // Running a node alone costs as much.
  const double pass =
      candidate.values_per_sample + kValuesPerNode * static_cast<double>(bench.measurable.graph.nodes.size());
  const double samples = static_cast<double>(bench.samples.value().dataset.size);
  return static_cast<std::int64_t>(std::ceil(per_sample * std::max(samples, kCheapValues / pass)));
}

ProbeSamples probe_samples(const Workbench& bench, const Candidate& candidate, double per_sample) {
  // An effect on so many values shows in one sample. That on a few scores varies much from one to the next.
  constexpr std::int64_t kManyValues = 1 << 14;
  std::int64_t values = 1;
  for (const std::string& name : bench.testbed.judged) values += bench.judging.results.at(0).at(name).size();
  const std::int64_t least = values > kManyValues ? 1 : 4;
  const std::int64_t most = values > kManyValues * 64 ? 2 : std::clamp<std::int64_t>(kManyValues / values, 8, 32);
  // A rerun starts halfway through the model, on average.
  return [&bench, least, most, reruns = 2 * affordable_passes(bench, candidate, per_sample)](std::size_t each) {
    return first_batches(bench, std::clamp(reruns / static_cast<std::int64_t>(each + 1), least, most));
  };
}

std::vector<std::string> tensors_to_watch(const Graph& graph, const Target& target, const Choices& choices) {
  std::set<std::string> tensors;
  const auto add = [&](const Placement& placement) {
    for (const std::string& tensor : quantized_tensors(graph, placement)) tensors.insert(tensor);
    if (target.mixes_formats) tensors.insert(placement.streams.begin(), placement.streams.end());
  };
  add(place_chosen(graph, target, choices));
  add(place(graph, target));
  if (target.types_by_magnitude) {
    for (const Target& other : all_targets()) add(place(graph, other));
  }
  if (target.takes_ranges) {
    for (const std::string& tensor : float_activations(graph)) tensors.insert(tensor);
  }
  for (const Node& node : graph.nodes) {
    if (const std::optional<WeightLayout> layout = weight_layout(graph, node);
        layout && graph.constant(node.inputs[layout->input])->type() == DataType::Float32)
      tensors.insert(node.inputs[layout->data_input()]);
    if (!is_recurrent(node) || !recurrent_obstacle(graph, node).empty()) continue;
    for (const std::string& tensor : hidden_state_tensors(graph, node)) tensors.insert(tensor);
  }
  for (const TensorSpec& input : graph.inputs) {
    if (is_float(input.type)) tensors.insert(input.name);
  }
  return {tensors.begin(), tensors.end()};
}

}  // namespace octile
