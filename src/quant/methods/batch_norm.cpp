#include "quant/methods/batch_norm.h"

#include <algorithm>
#include <cmath>

#include "core/progress.h"
#include "graph/edit.h"
#include "quant/model/layers.h"
#include "quant/plan/learned.h"

namespace octile {
namespace {

constexpr int kMean = 3;
constexpr int kVariance = 4;

struct ChannelSums {
  double count = 0;
  double sum = 0;
  double squares = 0;

  [[nodiscard]] double mean() const { return sum / count; }
  [[nodiscard]] double variance() const { return std::max(squares / count - mean() * mean(), 0.0); }
};

std::vector<ChannelSums> channel_sums(const Activations& activations, std::int64_t channels) {
  std::vector<ChannelSums> all(channels);
  for (std::int64_t sample = 0; sample < activations.size(); ++sample) {
    const Tensor tensor = activations.at(sample);
    for_each_run(tensor.shape(), tensor.shape().size() > 1 ? 1 : -1,
                 [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
                   ChannelSums& sums = all[channel];
                   sums.count += static_cast<double>(count);
                   for (const double value : tensor.values<float>().subspan(first, count)) {
                     sums.sum += value;
                     sums.squares += value * value;
                   }
                 });
  }
  return all;
}

void reestimate(const Node& node, const Walk& exact, const Walk& rounded, Plan& plan) {
  Tensor means = constant_input(exact.model().graph, node, kMean)->clone();
  Tensor variances = constant_input(exact.model().graph, node, kVariance)->clone();
  const std::vector<ChannelSums> wanted = channel_sums(*exact.tensors().at(node.inputs[0]), means.size());
  const std::vector<ChannelSums> found = channel_sums(*rounded.tensors().at(node.inputs[0]), means.size());
  const double epsilon = node.attribute("epsilon", 1e-5F);
  for (std::int64_t channel = 0; channel < means.size(); ++channel) {
    const double ratio = (found[channel].variance() + epsilon) / (wanted[channel].variance() + epsilon);
    if (!std::isnormal(ratio)) continue;
    float& mean = means.values<float>()[channel];
    float& variance = variances.values<float>()[channel];
    mean = static_cast<float>(found[channel].mean() + (mean - wanted[channel].mean()) * std::sqrt(ratio));
    variance = static_cast<float>(std::max((variance + epsilon) * ratio - epsilon, 0.0));
  }
  plan.learned[node.name][kMean] = std::move(means);
  plan.learned[node.name][kVariance] = std::move(variances);
}

}  // namespace

bool is_plain_batch_norm(const Graph& graph, const Node& node) {
  return node.is("BatchNormalization") && !constant_input(graph, node, 0) &&
         std::ranges::all_of(std::initializer_list<int>{1, 2, kMean, kVariance}, [&](int input) {
           const Tensor* value = constant_input(graph, node, input);
           return value && value->type() == DataType::Float32;
         });
}

std::int64_t reestimate_batch_norms(Walk start, Plan& plan) {
  const Graph& graph = start.model().graph;
  absorb_bias_corrections(graph, plan);
  const std::int64_t count =
      std::ranges::count_if(graph.nodes, [&](const Node& node) { return is_plain_batch_norm(graph, node); });
  Walk rounded = start;
  Progress progress("Re-estimating", count);
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    if (!is_plain_batch_norm(graph, graph.nodes[position])) continue;
    start.advance(position, {});
    rounded.advance(position, plan);
    reestimate(graph.nodes[position], start, rounded, plan);
    progress.advance();
  }
  return count;
}

}  // namespace octile
