#include "quant/statistics/diagnosis.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/text.h"

namespace octile {
namespace {

const Histogram* seen(const Statistics& statistics, const std::string& tensor) {
  const auto found = statistics.tensors.find(tensor);
  return found == statistics.tensors.end() ? nullptr : &found->second;
}

bool looks_like_colour_image(const TensorSpec& input) {
  return input.shape.size() == 4 && (input.shape[1] == 3 || input.shape[3] == 3);
}

}  // namespace

std::vector<std::string> describe_inputs(const Graph& graph, const Statistics& statistics) {
  std::vector<std::string> names;
  for (const TensorSpec& input : graph.inputs) {
    const Histogram* histogram = seen(statistics, input.name);
    if (histogram && histogram->min <= histogram->max) names.push_back(input.name);
  }
  std::vector<std::string> sentences;
  for (const std::vector<std::size_t>& group : like_names(names)) {
    float low = HUGE_VALF;
    float high = -HUGE_VALF;
    for (const std::size_t member : group) {
      low = std::min(low, seen(statistics, names[member])->min);
      high = std::max(high, seen(statistics, names[member])->max);
    }
    const TensorSpec& first = *std::ranges::find(graph.inputs, names[group[0]], &TensorSpec::name);
    sentences.push_back(
        formatted("The input {} ranged from {:.4g} to {:.4g}; check that against the model's training.{}",
                  name_of_group(first.name, group.size()), low, high,
                  looks_like_colour_image(first) ? " Only labels can reveal a wrong channel order." : ""));
  }
  return sentences;
}

std::vector<std::string> find_non_finite(const Graph& graph, const Statistics& statistics) {
  for (const Node& node : graph.nodes) {
    for (const std::string& output : node.outputs) {
      const Histogram* histogram = seen(statistics, output);
      if (!histogram || histogram->non_finite == 0) continue;
      return {formatted(
          "The float model makes NaN or infinity, first seen at the node '{}' ({}). They were left out of the "
          "ranges; make sure that they lie only in padding.",
          node.name, counted(static_cast<std::int64_t>(histogram->non_finite), "value"))};
    }
  }
  return {};
}

std::vector<std::string> find_outlier_channels(const Plan& plan, const Statistics& statistics) {
  constexpr float kOutlierRatio = 32;
  std::vector<std::string> tensors;
  for (const TensorPlan& tensor : plan.tensors) {
    const Histogram* histogram = seen(statistics, tensor.name);
    if (!histogram) continue;
    std::vector<float> peaks;
    for (std::size_t channel = 0; channel < histogram->channel_max.size(); ++channel) {
      const float peak = std::max(-histogram->channel_min[channel], histogram->channel_max[channel]);
      if (peak > 0) peaks.push_back(peak);
    }
    std::ranges::sort(peaks);
    if (!peaks.empty() && peaks.back() > kOutlierRatio * peaks[peaks.size() / 2]) tensors.push_back(tensor.name);
  }
  if (tensors.empty()) return {};
  return {
      formatted("Outlier channels, over {} times the median, take most of the range in {}, first in '{}'. If accuracy "
                "suffers, keep their readers in float.",
                kOutlierRatio, counted(std::ssize(tensors), "tensor"), tensors.front())};
}

}  // namespace octile
