#include "quant/planner/fp16.h"

#include <algorithm>
#include <cmath>

#include "quant/model/layers.h"

namespace octile {
namespace {

constexpr float kLargestSafe = 65504.0F / 16;  ///< Leaves room for samples that calibration did not see.
/// The largest error of a rounding, relative to the value and among the subnormal numbers.
constexpr double kRelativeError = 0x1p-11;
constexpr double kLeastError = 0x1p-25;
/// Values around 0 have eight times this ratio of range to error, and an 8-bit grid has as much.
constexpr double kLeastRangeOverError = 512;

/// The sum of the squares of the weights that meet each channel of the input; all 1 where that is not known.
std::vector<double> energies_by_channel(const Node& node, const Tensor& weights, const WeightLayout& layout,
                                        std::int64_t channels) {
  const Shape& shape = weights.shape();
  const std::int64_t groups = node.is("Conv") ? node.integer("group", 1) : 1;
  const int axis = 1 - layout.axis;
  const bool known =
      layout.axis >= 0 && axis >= 0 && shape.size() > 1 && shape[axis] * groups == channels && shape[0] % groups == 0;
  std::vector<double> energies(channels, known ? 0 : 1);
  if (!known) return energies;
  for_each_run(shape, axis, [&](std::int64_t index, std::int64_t first, std::int64_t count) {
    double& energy = energies[first / (weights.size() / groups) * shape[axis] + index];
    for (const double weight : weights.values<float>().subspan(first, count)) energy += weight * weight;
  });
  return energies;
}

}  // namespace

std::optional<bool> suits_fp16(const Graph& graph, const Node& node, const Statistics& statistics) {
  const std::optional<WeightLayout> layout = weight_layout(graph, node);
  if (!layout || layout->input != 1 || graph.constant(node.inputs[1])->type() != DataType::Float32) return std::nullopt;
  const auto found = statistics.tensors.find(node.inputs[0]);
  if (found == statistics.tensors.end()) return std::nullopt;
  const Histogram& seen = found->second;
  if (seen.non_finite > 0 || !(seen.min < seen.max) || std::max(-seen.min, seen.max) > kLargestSafe) return false;

  const std::vector<float> lows = seen.channel_min.empty() ? std::vector{seen.min} : seen.channel_min;
  const std::vector<float> highs = seen.channel_max.empty() ? std::vector{seen.max} : seen.channel_max;
  const std::vector<double> energies =
      energies_by_channel(node, *graph.constant(node.inputs[1]), *layout, std::ssize(lows));
  double variation = 0;
  double noise = 0;
  for (std::size_t i = 0; i < lows.size(); ++i) {
    variation += energies[i] * std::pow(highs[i] - lows[i], 2);
    noise += energies[i] * std::pow(std::max(std::max(-lows[i], highs[i]) * kRelativeError, kLeastError), 2);
  }
  return variation >= noise * kLeastRangeOverError * kLeastRangeOverError;
}

}  // namespace octile
