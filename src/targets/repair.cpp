#include "targets/repair.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "graph/recurrent.h"
#include "quant/model/layers.h"
#include "quant/model/recurrent.h"
#include "quant/plan/qdq_writer.h"
#include "targets/lint.h"

namespace octile {
namespace {

using GridMap = std::map<std::string, QuantGrid>;

bool is_narrower(const QuantGrid& a, const QuantGrid& b) {
  const auto magnitude = [](const QuantGrid& grid) { return std::max(-range_of(grid).low, range_of(grid).high); };
  return magnitude(a) < magnitude(b);
}

void widen(GridMap& grids, const std::string& tensor, QuantGrid grid) {
  const auto [found, is_new] = grids.try_emplace(tensor, grid);
  if (!is_new && is_narrower(found->second, grid)) found->second = grid;
}

/// Each activation's widest grid. One that has none takes that of its neighbours across data movement.
GridMap inherited_grids(const Unquantized& original) {
  const Graph& graph = original.model.graph;
  GridMap grids;
  for (const auto& [tensor, pairs] : original.pairs) {
    for (const Pair& pair : pairs) {
      if (pair.grid.scale > 0 && std::isfinite(pair.grid.scale)) widen(grids, tensor, pair.grid);
    }
  }
  const auto moves = [](const Node& node) { return commutes_with_quantize(node) && node.outputs.size() == 1; };
  for (const Node& node : graph.nodes) {
    if (!commutes_with_quantize(node) || node.is("Concat") || !grids.contains(node.inputs[0])) continue;
    for (const std::string& output : node.outputs) grids.try_emplace(output, grids.at(node.inputs[0]));
  }
  const GraphIndex index(graph);
  for (int position = static_cast<int>(graph.nodes.size()) - 1; position >= 0; --position) {
    const Node& node = graph.nodes[position];
    if (!moves(node) || !grids.contains(node.outputs[0])) continue;
    for (const int input : activation_inputs(graph, node)) {
      // Another reader might need values that this one drops.
      if (index.sole_consumer(node.inputs[input]) == position)
        grids.try_emplace(node.inputs[input], grids.at(node.outputs[0]));
    }
  }
  return grids;
}

/// The same levels in the target's format, if it has them.
std::optional<QuantGrid> equivalent_grid(const QuantGrid& grid, const Target& target) {
  using Kind = ActivationFormat::Kind;
  const int levels_below_zero = grid.zero_point - grid.format.lowest();
  const Kind kind = target.activations.kind;
  if (grid.scale < target.smallest_scale) return std::nullopt;
  if (kind == Kind::Asymmetric || (kind == Kind::SignedOrUnsigned && levels_below_zero == 0)) {
    return QuantGrid{{DataType::UInt8}, grid.scale, levels_below_zero};
  }
  if (levels_below_zero == 128) return QuantGrid{{DataType::Int8}, grid.scale, 0};
  return std::nullopt;
}

/// Stands in for the statistics that a grid once came from.
Histogram extremes_of(const QuantGrid& grid) {
  Histogram histogram;
  add_to_histogram(histogram, Tensor::from<float>({2}, {range_of(grid).low, range_of(grid).high}), -1);
  return histogram;
}

void keep_weight_scales(WeightPlan& plan, const Grids& trained, const Target& target) {
  const int centre = trained.type == DataType::UInt8 ? 128 : 0;
  const bool symmetric = std::ranges::all_of(trained.zero_points, [&](int zero_point) { return zero_point == centre; });
  // As int8 they could saturate on x86, which uint8 weights never do.
  const bool stays_unsigned = trained.type == DataType::UInt8 && target.weights.limit < 127;
  if (!(symmetric || stays_unsigned) || (trained.axis >= 0 && trained.axis != plan.axis)) return;
  if (!std::ranges::all_of(trained.scales, [](float scale) { return scale >= 0; })) return;
  plan.format = format_for(!stays_unsigned);
  plan.zero_points = stays_unsigned ? trained.zero_points : std::vector<int>{};
  plan.axis = trained.axis;
  plan.scales = trained.scales;
  for (float& scale : plan.scales) scale = std::max(scale, target.smallest_scale);
  plan.limit = 128;  // The values are on the grid already, so this admits -128 and nothing else new.
}

QuantGrid hidden_grid(const Model& model, const std::string& node) {
  return {.scale = find_hidden_scale(model, node).value_or(RecurrencePlan{}.hidden_scale)};
}

/// A hidden state keeps its scale, so the planner needs only to know that it has a range.
void add_hidden_ranges(const Model& model, Statistics& ranges, Choices& choices) {
  for (const Node& node : model.graph.nodes) {
    if (!is_recurrent(node) || choices.float_nodes.contains(node.name)) continue;
    choices.int8_nodes.insert(node.name);
    for (const std::string& tensor : hidden_state_tensors(model.graph, node)) {
      ranges.tensors.try_emplace(tensor, extremes_of(hidden_grid(model, node.name)));
    }
  }
}

}  // namespace

std::vector<std::string> tensors_without_grid(const Unquantized& original, const Target& target) {
  const Graph& graph = original.model.graph;
  const Terms terms = terms_for(original, target);
  const GridMap known = inherited_grids(original);
  std::vector<std::string> missing;
  const Placement placement = place_chosen(graph, terms.target, terms.choices);
  for (const GridGroup& group : share_grids(graph, placement, {}, target.activations)) {
    std::ranges::copy_if(group.sinks, std::back_inserter(missing),
                         [&](const auto& sink) { return !known.contains(sink); });
  }
  return missing;
}

Repair repair(const Unquantized& original, const Target& target, const Statistics& statistics) {
  const Graph& graph = original.model.graph;
  Terms terms = terms_for(original, target);
  const GridMap known = inherited_grids(original);
  Statistics ranges = statistics;
  for (const auto& [tensor, grid] : known) ranges.tensors[tensor] = extremes_of(grid);
  add_hidden_ranges(original.model, ranges, terms.choices);
  Plan plan = make_plan(graph, terms.target, ranges, terms.choices);

  Repair result;
  GridMap restored;
  for (const GridGroup& group : arrange(graph, terms.target, ranges, terms.choices).groups) {
    if (group.sinks.empty() ||
        !std::ranges::all_of(group.sinks, [&](const auto& sink) { return known.contains(sink); })) {
      result.grids.calibrated += static_cast<int>(group.members.size());
      continue;
    }
    const QuantGrid& first = known.at(group.sinks.front());
    const bool agree = std::ranges::all_of(group.sinks, [&](const auto& sink) { return known.at(sink) == first; });
    const std::optional<QuantGrid> kept = agree ? equivalent_grid(first, target) : std::nullopt;
    const Histogram both_ends = histogram_of(group, ranges);
    for (const std::string& member : group.members) {
      restored[member] =
          kept.value_or(grid_for({both_ends.min, both_ends.max}, group.within(activation_format(target, terms.choices)),
                                 target.smallest_scale));
      ++(kept ? result.grids.kept : result.grids.converted);
    }
  }
  for (TensorPlan& tensor : plan.tensors) {
    if (restored.contains(tensor.name)) tensor.grid = restored.at(tensor.name);
  }
  for (LayerPlan& layer : plan.layers) {
    if (layer.weights)
      keep_weight_scales(*layer.weights, original.operands.at({layer.name, layer.weights->input}), target);
    if (auto& recurrence = layer.recurrence) {
      keep_weight_scales(recurrence->weights, original.operands.at({layer.name, recurrence->weights.input}), target);
      recurrence->hidden_scale = hidden_grid(original.model, layer.name).scale;
    }
  }

  result.model = apply_plan(original.model, plan, target.weights);
  if (target.finish) target.finish(result.model, statistics);
  return result;
}

}  // namespace octile
