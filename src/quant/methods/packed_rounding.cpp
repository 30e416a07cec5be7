#include "quant/methods/packed_rounding.h"

#include <algorithm>

#include "core/progress.h"
#include "quant/methods/block_grids.h"
#include "quant/methods/gptq.h"
#include "quant/plan/weights.h"
#include "quant/statistics/sample_sets.h"

namespace octile {
namespace {

/// Only the gram and the count.
InputMoments moments_of_rows(const Algebra& algebra, const Walk& walk, const std::string& tensor, std::int64_t width) {
  constexpr std::int64_t kRowsAtOnce = 2048;
  const std::string& mask = walk.testbed().pad_mask;
  InputMoments moments{.gram = Matrix(width, width)};
  std::vector<float> rows;
  for (std::int64_t sample = 0; sample < walk.size(); ++sample) {
    Tensor values = walk.tensors().at(tensor)->at(sample);
    if (!mask.empty()) values = without_padding(values, walk.tensors().at(mask)->at(sample));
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

/// Each input's mean square. Those that the samples left silent still count a little.
std::vector<float> importance_of(const Matrix& gram) {
  constexpr double kFloor = 0.01;
  double trace = 0;
  for (std::int64_t i = 0; i < gram.rows(); ++i) trace += gram[i][i];
  std::vector<float> importance(gram.rows(), 1);
  for (std::int64_t i = 0; i < gram.rows() && trace > 0; ++i)
    importance[i] = static_cast<float>(kFloor + gram[i][i] * static_cast<double>(gram.rows()) / trace);
  return importance;
}

}  // namespace

std::int64_t round_packed_by_gptq(Walk walk, std::span<PackedPlan> plans,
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
    problem.weights = rows_of_blocks(*graph.constant(plan->name), *plan);
    if (std::exchange(measured, input) != input) {
      walk.advance(position, {});
      problem.moments = moments_of_rows(algebra, walk, input, problem.weights.columns());
    }
    progress.advance();
    if (problem.moments.count == 0 || !are_usable_weights(problem.moments.gram.tensor())) continue;
    const auto middle = static_cast<float>(1 << (plan->bits - 1));
    problem.block = plan->block;
    problem.scales = block_scales(problem.weights, *plan, importance_of(problem.moments.gram), threads);
    problem.limits.assign(problem.weights.rows(), {-middle, middle - 1});
    set_levels(*plan, round_rows(algebra, problem), problem.scales, threads);
    plan->is_learned = true;
    ++rounded;
  }
  return rounded;
}

}  // namespace octile
