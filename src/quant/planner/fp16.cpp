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

/// `energies` weigh the channels that were observed, or the whole tensor if none were.
bool fits_fp16(const Histogram& seen, const std::vector<double>& energies) {
  if (seen.non_finite > 0 || !(seen.min < seen.max) || std::max(-seen.min, seen.max) > kLargestSafe) return false;
  double variation = 0;
  double noise = 0;
  for (std::size_t i = 0; i < energies.size(); ++i) {
    const float low = seen.channel_min.empty() ? seen.min : seen.channel_min[i];
    const float high = seen.channel_max.empty() ? seen.max : seen.channel_max[i];
    variation += energies[i] * std::pow(high - low, 2);
    noise += energies[i] * std::pow(std::max(std::max(-low, high) * kRelativeError, kLeastError), 2);
  }
  return variation >= noise * kLeastRangeOverError * kLeastRangeOverError;
}

std::int64_t channels_of(const Histogram& seen) { return std::max<std::int64_t>(std::ssize(seen.channel_min), 1); }

}  // namespace

std::optional<bool> suits_fp16(const Graph& graph, const Node& node, const Statistics& statistics) {
  const std::optional<WeightLayout> layout = weight_layout(graph, node);
  if (!layout || layout->input != 1 || graph.constant(node.inputs[1])->type() != DataType::Float32) return std::nullopt;
  const auto found = statistics.tensors.find(node.inputs[0]);
  if (found == statistics.tensors.end()) return std::nullopt;
  const Histogram& seen = found->second;
  return fits_fp16(seen, energies_by_channel(node, *graph.constant(node.inputs[1]), *layout, channels_of(seen)));
}

std::vector<std::string> find_fp16_tensors(const Statistics& statistics) {
  std::vector<std::string> tensors;
  for (const auto& [tensor, seen] : statistics.tensors) {
    if (fits_fp16(seen, std::vector<double>(channels_of(seen), 1))) tensors.push_back(tensor);
  }
  return tensors;
}

}  // namespace octile
