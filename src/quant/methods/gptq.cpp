#include "quant/methods/gptq.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/progress.h"
#include "graph/edit.h"
#include "graph/packed.h"
#include "quant/methods/moments.h"
#include "quant/model/blocks.h"
#include "quant/model/layers.h"
#include "quant/plan/learned.h"
#include "quant/plan/weights.h"

namespace octile {
namespace {

constexpr std::int64_t kShortRow = 64;

std::vector<std::int64_t> numbers(std::int64_t count, std::int64_t first = 0, std::int64_t step = 1) {
  std::vector<std::int64_t> all(count);
  for (std::int64_t i = 0; i < count; ++i) all[i] = first + i * step;
  return all;
}

/// Marks the weights that add the least to the result: their magnitude times that of their input, which unlike the
/// magnitude alone does not depend on how channels happen to be scaled.
std::vector<bool> choose_pruned(const RowsToRound& problem, const Pruning& pruning, std::int64_t taps) {
  const std::int64_t width = problem.weights.columns();
  std::vector<bool> pruned(problem.weights.rows() * width);
  for (std::int64_t row = 0; row < problem.weights.rows(); ++row) {
    const float* weights = problem.weights[row];
    const auto prune = [&](std::vector<std::int64_t> among, std::int64_t count) {
      std::ranges::stable_sort(among, {},
                               [&](std::int64_t i) { return weights[i] * weights[i] * problem.moments.gram[i][i]; });
      for (const std::int64_t i : std::span(among).first(count)) pruned[row * width + i] = true;
    };
    if (!pruning.two_of_four) prune(numbers(width), std::llround(pruning.share * static_cast<double>(width)));
    for (std::int64_t i = 0; pruning.two_of_four && i < width / 4; ++i)
      prune(numbers(4, i / taps * 4 * taps + i % taps, taps), 2);
  }
  return pruned;
}

/// With a bias to take the mean error, only deviations from the mean matter.
void centre(const InputMoments& moments) {
  const float* mean = moments.mean_input[0];
  for (std::int64_t j = 0; j < moments.gram.columns(); ++j) {
    for (std::int64_t i = 0; i <= j; ++i) moments.gram[j][i] -= mean[i] * mean[j];
  }
  for (std::int64_t row = 0; row < moments.cross.rows(); ++row) {
    for (std::int64_t i = 0; i < moments.cross.columns(); ++i)
      moments.cross[row][i] -= moments.mean_drift[0][row] * mean[i];
  }
}

/// An error that is the same all over a region survives the pooling and the kernels after it, where others cancel. So
/// inputs that are equal on all the taps of a channel count more than the samples alone would make them.
void stress_flat_inputs(const InputMoments& moments, std::int64_t taps) {
  constexpr float kStress = 2;
  for (std::int64_t first = 0; taps > 1 && first < moments.gram.rows(); first += taps) {
    float power = 0;
    for (const std::int64_t i : numbers(taps, first)) power += moments.gram[i][i] / static_cast<float>(taps);
    for (const std::int64_t j : numbers(taps, first)) {
      for (std::int64_t i = first; i <= j; ++i) moments.gram[j][i] += kStress * power;
    }
  }
}

/// With gram = L Lᵀ and z = L⁻¹ cross, the squared error of a row whose weights are off by e is |Lᵀ e + z|² plus a
/// constant. Returns L above the rows of z, with the inputs in `order`.
Matrix factored(const Algebra& algebra, const InputMoments& moments, const std::vector<std::int64_t>& order) {
  const std::int64_t width = std::ssize(order);
  const Matrix panel(width + moments.cross.rows(), width);
  double trace = 0;
  for (std::int64_t i = 0; i < width; ++i) trace += moments.gram[i][i];
  // The fewer vectors there are for each weight, the less their chance correlations may be trusted.
  const double share = 0.01 + 0.1 * static_cast<double>(width) / static_cast<double>(moments.count + 1);
  const float damping = std::max(static_cast<float>(share * trace / static_cast<double>(width)), 1e-30F);
  for (std::int64_t i = 0; i < width; ++i) {
    for (std::int64_t j = 0; j <= i; ++j)
      panel[i][j] = moments.gram[std::max(order[i], order[j])][std::min(order[i], order[j])];
    panel[i][i] += damping;
  }
  for (std::int64_t row = 0; row < moments.cross.rows(); ++row) {
    for (std::int64_t j = 0; j < width; ++j) panel[width + row][j] = moments.cross[row][order[j]];
  }
  algebra.factor(panel, damping);
  return panel;
}

/// The mean of the float result minus the quantized one, for each row.
std::vector<float> mean_errors(const RowsToRound& problem, const Matrix& rounded) {
  std::vector<float> errors;
  for (std::int64_t row = 0; row < rounded.rows(); ++row) {
    double error = problem.moments.mean_drift[0][row];
    for (std::int64_t i = 0; i < rounded.columns(); ++i) {
      error += (problem.weights[row][i] - rounded[row][i]) * problem.moments.mean_input[0][i];
    }
    errors.push_back(static_cast<float>(error));
  }
  return errors;
}

/// Of one row's results, less a constant.
double squared_error(const RowsToRound& problem, const Matrix& rounded, std::int64_t row) {
  const auto error = [&](std::int64_t i) { return double{problem.weights[row][i] - rounded[row][i]}; };
  const InputMoments& moments = problem.moments;
  double sum = 0;
  for (std::int64_t i = 0; i < rounded.columns(); ++i) {
    double term = moments.gram[i][i] * error(i) + (row < moments.cross.rows() ? 2 * moments.cross[row][i] : 0);
    for (std::int64_t j = 0; j < i; ++j) term += 2 * moments.gram[i][j] * error(j);
    sum += term * error(i);
  }
  return sum;
}

/// With few weights in a row, their error is much a matter of luck, which each slightly wider scale tries anew.
void choose_scales(const Algebra& algebra, RowsToRound& problem) {
  constexpr int kTrials = 24;
  constexpr float kGrowth = 1.007F;
  const Matrix best(problem.scales.tensor().clone());
  std::vector<double> least(best.rows(), HUGE_VAL);
  for (int trial = 0; trial < kTrials; ++trial) {
    const Matrix rounded = round_rows(algebra, problem);
    for (std::int64_t row = 0; row < best.rows(); ++row) {
      if (const double error = squared_error(problem, rounded, row); error < least[row]) {
        least[row] = error;
        best[row][0] = problem.scales[row][0];
      }
      problem.scales[row][0] *= kGrowth;
    }
  }
  problem.scales = best;
}

bool is_finite(const InputMoments& moments) {
  return moments.count > 0 && are_usable_weights(moments.gram.tensor()) &&
         (moments.cross.rows() == 0 || are_usable_weights(moments.cross.tensor()));
}

bool suits_gptq(const Graph& graph, const Node& node, const Plan& plan) {
  const LayerPlan* layer = find_int8_layer(plan, node.name);
  const auto layout = weight_layout(graph, node);
  if (!layer || !layer->weights || !layout || layout->input != 1 || layout->axis < 0) return false;
  const Tensor& weights = *constant_input(graph, node, 1);
  return !node.is("ConvTranspose") && node.integer("transA", 0) == 0 &&
         weights.size() / weights.shape()[layout->axis] <= kLongestGptqRow;
}

class Rounder {
 public:
  Rounder(Walk start, const GptqOptions& options, Plan& plan)
      : graph_(start.model().graph),
        index_(graph_),
        algebra_(start.testbed().threads),
        exact_(start),
        rounded_(options.inherits ? std::optional(std::move(start)) : std::nullopt),
        moves_scales_(options.moves_scales),
        plan_(plan) {}

  /// Returns whether it was pruned.
  bool round_layer(int position, const Pruning& pruning) {
    exact_.advance(position, {});
    if (rounded_) rounded_->advance(position, plan_);
    const Node& node = graph_.nodes[position];
    LayerPlan& layer = *find_int8_layer(plan_, node.name);
    WeightPlan& grid = *layer.weights;
    const bool is_transposed = weight_layout(graph_, node)->axis == 1;
    const Tensor& given = *constant_input(graph_, node, 1);
    const Tensor by_output = is_transposed ? transposed(given, {1, 0}) : given;
    const Shape& shape = by_output.shape();
    const Matrix weights(by_output.reshaped({shape[0], given.size() / shape[0]}));
    const auto input = std::ranges::find(plan_.tensors, node.inputs[0], &TensorPlan::name);
    const std::vector<InputMoments> moments =
        measure_moments(algebra_, node, weights, exact_,
                        {rounded_ ? &*rounded_ : nullptr, layer.quantized_inputs.empty() ? nullptr : &input->grid});
    if (!std::ranges::all_of(moments, is_finite)) return false;

    const bool prunes = pruning.is_wanted() && (pruning.two_of_four ? shape[1] % 4 == 0 : shape[1] > 1);
    const auto slot = rounded_ ? bias_slot(graph_, index_, position) : std::nullopt;
    const Matrix result(weights.rows(), weights.columns());
    std::vector<float> shifts;
    for (const InputMoments& group : moments) {
      const std::int64_t first = std::ssize(shifts);
      const std::int64_t rows = group.mean_drift.columns();
      RowsToRound problem{weights.block(first, 0, rows, weights.columns()), group, Matrix(rows, 1), weights.columns()};
      problem.format = grid.format;
      for (const std::int64_t row : numbers(rows, first)) {
        problem.scales[row - first][0] = grid.scales[grid.axis < 0 ? 0 : row];
        problem.limits.push_back(level_limits(grid, grid.axis < 0 ? 0 : row));
      }
      if (slot) centre(group);
      if (!rounded_) stress_flat_inputs(group, weights.columns() / shape[1]);
      if (prunes) problem.pruned = choose_pruned(problem, pruning, weights.columns() / shape[1]);
      if (moves_scales_ && grid.axis >= 0 && weights.columns() <= kShortRow) {
        choose_scales(algebra_, problem);
        std::copy_n(problem.scales[0], rows, &grid.scales[first]);
      }
      const Matrix part = round_rows(algebra_, problem);
      result.add(first, 0, part);
      for (const float error : mean_errors(problem, part)) shifts.push_back(error * node.attribute("alpha", 1.0F));
    }
    const Tensor on_grid = is_transposed ? transposed(result.tensor(), {1, 0}) : result.tensor().reshaped(shape);
    const Tensor levels = quantize_weights(on_grid, grid);
    plan_.learned[node.name][1] = grid.format.is_float8() ? viewed_as(levels, DataType::UInt8, levels.shape()) : levels;
    if (slot) set_bias(*slot, shifts);
    return prunes;
  }

 private:
  void set_bias(const BiasSlot& slot, std::vector<float> shifts) {
    const Node& holder = graph_.nodes[slot.node];
    const Tensor* bias = constant_input(graph_, holder, slot.input);
    for (std::int64_t channel = 0; bias && channel < slot.channels; ++channel)
      shifts[channel] += bias->values<float>()[channel];
    plan_.learned[holder.name][slot.input] = Tensor::from(bias ? bias->shape() : Shape{slot.channels}, shifts);
  }

  const Graph& graph_;
  GraphIndex index_;
  Algebra algebra_;
  Walk exact_;
  std::optional<Walk> rounded_;
  bool moves_scales_;
  Plan& plan_;
};

}  // namespace

/// Term j of the error depends only on the weights from j on, so they are rounded from the
/// last, which has the strongest input, and each is chosen to cancel its own term.
Matrix round_rows(const Algebra& algebra, const RowsToRound& problem) {
  constexpr std::int64_t kBand = 64;
  const std::int64_t rows = problem.weights.rows();
  const std::int64_t width = problem.weights.columns();
  std::vector<std::int64_t> order = numbers(width);
  std::ranges::stable_sort(order, {}, [&](std::int64_t i) { return problem.moments.gram[i][i]; });
  const Matrix panel = factored(algebra, problem.moments, order);
  const Matrix all_terms = panel.rows() > width ? panel.block(width, 0, rows, width) : Matrix(rows, width);

  Matrix rounded(rows, width);
  for (std::int64_t end = width; end > 0; end -= kBand) {
    const std::int64_t first = std::max<std::int64_t>(end - kBand, 0);
    const Matrix errors(end - first, rows);
    for (std::int64_t row = 0; row < rows; ++row) {
      float* terms = all_terms[row];
      for (std::int64_t j = end - 1; j >= first; --j) {
        const float weight = problem.weights[row][order[j]];
        const float scale = problem.scales[row][order[j] / problem.block];
        const float level = scale != 0 ? (weight + terms[j] / panel[j][j]) / scale : 0;
        const bool is_zero = !problem.pruned.empty() && problem.pruned[row * width + order[j]];
        const Range limits = problem.limits[row];
        const float chosen =
            is_zero ? 0 : nearest_level(std::clamp(level, limits.low, limits.high), problem.format) * scale;
        rounded[row][order[j]] = chosen;
        const float error = errors[j - first][row] = weight - chosen;
        for (std::int64_t i = first; i < j; ++i) terms[i] += error * panel[j][i];
      }
    }
    if (first > 0) all_terms.add(0, 0, algebra.by_columns(errors, panel.block(first, 0, end - first, first)));
  }
  return rounded;
}

GptqCounts round_by_gptq(Walk start, const GptqOptions& options, Plan& plan) {
  const Graph& graph = start.model().graph;
  if (options.inherits) absorb_bias_corrections(graph, plan);
  std::vector<int> positions;
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    const Node& node = graph.nodes[position];
    const bool is_done =
        !options.inherits && plan.learned.contains(node.name) && plan.learned.at(node.name).contains(1);
    if (!is_done && suits_gptq(graph, node, plan)) positions.push_back(position);
  }
  const std::set<std::string> inner = inner_layers(graph);
  Rounder rounder(std::move(start), options, plan);
  GptqCounts counts{.layers = std::ssize(positions)};
  Progress progress("Rounding", counts.layers);
  for (const int position : positions) {
    const bool may_prune = inner.contains(graph.nodes[position].name);
    counts.pruned_layers += rounder.round_layer(position, may_prune ? options.pruning : Pruning{}) ? 1 : 0;
    progress.advance();
  }
  return counts;
}

}  // namespace octile
