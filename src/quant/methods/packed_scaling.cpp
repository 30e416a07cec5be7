#include "quant/methods/packed_scaling.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "core/progress.h"
#include "graph/edit.h"
#include "quant/methods/block_grids.h"
#include "quant/model/lanes.h"
#include "quant/model/layers.h"
#include "quant/plan/learned.h"

namespace octile {
namespace {

using Role = LaneConstant::Role;
/// By the tensor in which they start: all the constants that some lanes pass.
using Sites = std::map<std::string, std::vector<LaneConstant>>;
/// By the name of a product's weights: the mean square of each of its inputs, up to a factor.
using InputPowers = std::map<std::string, std::vector<double>>;

const std::string& name_of(const Graph& graph, const LaneConstant& constant) {
  return graph.nodes[constant.node].inputs[constant.input];
}

/// Those whose constants serve nothing else.
Sites free_sites(const Model& model, std::span<const PackedPlan> plans) {
  const Graph& graph = model.graph;
  const GraphIndex index(graph);
  const Lanes lanes = trace_lanes_through_gates(model);
  std::set<std::string> tied;
  for (const PackedPlan& plan : plans) {
    if (!plan.in_encoder) tied.insert(plan.tied_to);
  }
  const auto is_free = [&](const LaneConstant& constant) {
    const Node& node = graph.nodes[constant.node];
    const std::string& name = name_of(graph, constant);
    return !lanes.fixed[constant.lanes[0]] && !is_one_of(node, {"Conv", "BatchNormalization"}) &&
           !tied.contains(name) && index.sole_consumer(name) == constant.node &&
           std::ranges::count(node.inputs, name) == 1;
  };
  // Along the last axis no lane is parted from its neighbours, so the first stands for all.
  std::map<int, std::vector<LaneConstant>> by_first_lane;
  for (const LaneConstant& constant : lanes.constants) by_first_lane[constant.lanes[0]].push_back(constant);
  Sites sites;
  for (const auto& [lane, constants] : by_first_lane) {
    if (std::ranges::all_of(constants, is_free)) sites[graph.nodes[constants[0].node].outputs[0]] = constants;
  }
  return sites;
}

void measure_inputs(Walk& walk, InputPowers& powers) {
  const std::vector<Node>& nodes = walk.model().graph.nodes;
  Progress progress("Scaling", std::ssize(powers));
  for (int position = 0; position < std::ssize(nodes); ++position) {
    const Node& node = nodes[position];
    const auto found = is_one_of(node, {"MatMul", "Gemm"}) ? powers.find(node.inputs[1]) : powers.end();
    if (found == powers.end()) continue;
    walk.advance(position, {});
    std::vector<double>& power = found->second;
    for (std::int64_t sample = 0; sample < walk.size(); ++sample) {
      const Tensor rows = walk.unpadded(node.inputs[0], sample);
      for (std::size_t i = 0; const double value : rows.values<float>()) power[i++ % power.size()] += value * value;
    }
    progress.advance();
  }
}

/// How large each column is within its rows.
std::vector<double> column_powers(const Matrix& rows) {
  std::vector<double> powers(rows.columns());
  for (std::int64_t row = 0; row < rows.rows(); ++row) {
    const double total = std::inner_product(rows[row], rows[row] + rows.columns(), rows[row], 0.0);
    for (std::int64_t i = 0; i < rows.columns() && total > 0; ++i) powers[i] += rows[row][i] * rows[row][i] / total;
  }
  return powers;
}

/// A block's error is its step squared times the power of its inputs, and the step follows the largest of 32 weights,
/// which moves about as their 6-norm does. These exponents minimize that product. No factor is over 1, so an activation
/// that fitted FP16 still does.
std::vector<float> factors_for(std::span<const float> inputs, std::span<const float> weights) {
  constexpr float kLeast = 1.0F / 32;
  std::vector<float> factors(inputs.size());
  std::ranges::transform(inputs, weights, factors.begin(),
                         [](float input, float weight) { return std::pow(weight, 0.375F) / std::pow(input, 0.125F); });
  const float largest = std::ranges::max(factors);
  for (float& factor : factors) factor = std::max(factor / largest, kLeast);
  return factors;
}

}  // namespace

std::vector<Equalization> plan_packed_scaling(const Model& model, std::span<const PackedPlan> plans, Walk walk) {
  std::map<std::string, std::vector<const PackedPlan*>> readers;
  InputPowers powers;
  for (const auto& [tensor, constants] : free_sites(model, plans)) {
    for (const LaneConstant& constant : constants) {
      const auto plan = std::ranges::find(plans, name_of(model.graph, constant), &PackedPlan::name);
      if (constant.role != Role::Reads || plan == plans.end() || plan->bits != 4) continue;
      readers[tensor].push_back(&*plan);
      powers[plan->name].resize(constant.lanes.size());
    }
  }
  measure_inputs(walk, powers);

  std::vector<Equalization> equalizations;
  for (const auto& [tensor, of_site] : readers) {
    std::vector<double> inputs(powers.at(of_site[0]->name).size());
    std::vector<double> weights(inputs.size());
    for (const PackedPlan* plan : of_site) {
      const Matrix rows = rows_of_blocks(*model.graph.constant(plan->name), *plan);
      std::ranges::transform(inputs, powers.at(plan->name), inputs.begin(), std::plus());
      std::ranges::transform(weights, column_powers(rows), weights.begin(), std::plus());
    }
    equalizations.push_back({tensor, factors_for(importance_of(inputs), importance_of(weights))});
  }
  return equalizations;
}

Rescalings rescalings_of(const Model& model, const Plan& plan) {
  if (plan.equalizations.empty()) return {};
  const Sites sites = free_sites(model, plan.packed);
  Rescalings rescalings;
  for (const auto& [tensor, factors, in_encoder] : plan.equalizations) {
    if (in_encoder) continue;
    const auto site = sites.find(tensor);
    if (site == sites.end() || site->second[0].lanes.size() != factors.size())
      fail_plan_entry(tensor, "no constants can take its factors");
    std::vector<float> inverses(factors.size());
    std::ranges::transform(factors, inverses.begin(), [](float factor) { return 1 / factor; });
    for (const LaneConstant& constant : site->second)
      rescalings.insert(
          {name_of(model.graph, constant), {constant.axis, constant.role == Role::Reads ? inverses : factors}});
  }
  return rescalings;
}

Tensor rescaled(const Graph& graph, const std::string& constant, const Rescalings& rescalings) {
  if (!rescalings.contains(constant)) return *graph.constant(constant);
  Tensor result = graph.constant(constant)->clone();
  const std::span<float> values = result.values<float>();
  for (auto [entry, end] = rescalings.equal_range(constant); entry != end; ++entry) {
    const AxisFactors& along = entry->second;
    for_each_run(result.shape(), along.axis, [&](std::int64_t index, std::int64_t first, std::int64_t count) {
      for (float& value : values.subspan(first, count)) value *= along.factors[index];
    });
  }
  return result;
}

void rescale_constants(Graph& graph, const Rescalings& rescalings) {
  for (auto& [name, value] : graph.constants) value = rescaled(graph, name, rescalings);
}

}  // namespace octile
