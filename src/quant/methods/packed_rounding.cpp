#include "quant/methods/packed_rounding.h"

#include <algorithm>

#include "core/progress.h"
#include "quant/methods/block_grids.h"
#include "quant/methods/gptq.h"
#include "quant/plan/weights.h"

namespace octile {
namespace {

/// Only the gram and the count.
InputMoments moments_of_rows(const Algebra& algebra, const Walk& walk, const std::string& tensor, std::int64_t width) {
  constexpr std::int64_t kRowsAtOnce = 2048;
  InputMoments moments{.gram = Matrix(width, width)};
  std::vector<float> rows;
  for (std::int64_t sample = 0; sample < walk.size(); ++sample) {
    const Tensor values = walk.unpadded(tensor, sample);
    std::ranges::copy(values.values<float>(), std::back_inserter(rows));
    const std::int64_t count = std::ssize(rows) / width;
    if (count == 0 || (count < kRowsAtOnce && sample + 1 < walk.size())) continue;
    rows.resize(count * width);
    algebra.add_gram(moments.gram, Matrix(Tensor::from({count, width}, rows)));
    moments.count += count;
    rows.clear();
  }
  return moments;
}

/// Makes it that of the inputs which the rescaled weights of `plan` meet.
void follow_rescalings(const Matrix& gram, const PackedPlan& plan, const Rescalings& rescalings) {
  for (auto [entry, end] = rescalings.equal_range(plan.name); entry != end; ++entry) {
    const auto& [axis, factors] = entry->second;
    for (std::int64_t i = 0; axis == plan.axis && i < gram.rows(); ++i) {
      for (std::int64_t j = 0; j <= i; ++j) gram[i][j] /= factors[i] * factors[j];
    }
  }
}

std::vector<double> diagonal_of(const Matrix& gram) {
  std::vector<double> diagonal(gram.rows());
  for (std::int64_t i = 0; i < gram.rows(); ++i) diagonal[i] = gram[i][i];
  return diagonal;
}

}  // namespace

std::int64_t round_packed_by_gptq(Walk walk, std::span<PackedPlan> plans, const Rescalings& rescalings,
                                  const std::function<bool(const PackedPlan&)>& wanted) {
  const Graph& graph = walk.model().graph;
  const int threads = walk.testbed().threads;
  std::map<std::string, PackedPlan*> open;
  for (PackedPlan& plan : plans) {
    if (plan.block > 0 && plan.levels.size() == 0 && wanted(plan)) open[plan.name] = &plan;
  }
  // Lookups of the same numbers are best served by the nearest levels.
  for (const PackedPlan& plan : plans) {
    if (plan.is_table) open.erase(plan.tied_to.empty() ? plan.name : plan.tied_to);
  }
  std::vector<std::pair<int, PackedPlan*>> layers;
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    const Node& node = graph.nodes[position];
    const auto plan = (node.is("MatMul") || node.is("Gemm")) && node.integer("transA", 0) == 0
                          ? open.find(node.inputs[1])
                          : open.end();
    if (plan == open.end() || plan->second->axis != node.integer("transB", 0) ||
        graph.constant(plan->first)->shape()[plan->second->axis] > kLongestGptqRow)
      continue;
    layers.emplace_back(position, open.extract(plan).mapped());
  }
  const Algebra algebra(threads);
  Progress progress("Rounding", std::ssize(layers));
  std::string measured;
  RowsToRound problem;
  std::int64_t rounded = 0;
  for (const auto& [position, plan] : layers) {
    const std::string& input = graph.nodes[position].inputs[0];
    problem.weights = rows_of_blocks(rescaled(graph, plan->name, rescalings), *plan);
    if (std::exchange(measured, input) != input) {
      walk.advance(position, {});
      problem.moments = moments_of_rows(algebra, walk, input, problem.weights.columns());
      follow_rescalings(problem.moments.gram, *plan, rescalings);
    }
    progress.advance();
    if (problem.moments.count == 0 || !are_usable_weights(problem.moments.gram.tensor())) continue;
    const auto middle = static_cast<float>(1 << (plan->bits - 1));
    problem.block = plan->block;
    problem.scales = block_scales(problem.weights, *plan, importance_of(diagonal_of(problem.moments.gram)), threads);
    problem.limits.assign(problem.weights.rows(), {-middle, middle - 1});
    set_levels(*plan, round_rows(algebra, problem), problem.scales, threads);
    plan->is_learned = true;
    ++rounded;
  }
  return rounded;
}

}  // namespace octile
