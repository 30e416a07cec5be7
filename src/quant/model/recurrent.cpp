#include "quant/model/recurrent.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/recurrent.h"
#include "quant/plan/weights.h"

namespace octile {
namespace {

/// A cell makes states within +-1. A first state of this size already takes two of their eight bits.
constexpr float kLargestState = 4;

/// The largest magnitude of a hidden state. The statistics must cover `hidden_state_tensors`.
float hidden_peak(const Graph& graph, const Node& node, const Statistics& statistics) {
  float peak = 0;
  for (const std::string& tensor : hidden_state_tensors(graph, node)) {
    const Histogram& seen = statistics.tensors.at(tensor);
    peak = std::max({peak, -seen.min, seen.max});
  }
  if (const Tensor* first = constant_input(graph, node, RecurrentInput::kFirstHidden)) {
    for (const float value : to_floats(*first)) peak = std::max(peak, std::abs(value));
  }
  return peak;
}

}  // namespace

std::string recurrent_obstacle(const Graph& graph, const Node& node) {
  if (std::string reason = why_not_standard_cell(node); !reason.empty()) return reason;
  for (const int input : {RecurrentInput::kWeights, RecurrentInput::kRecurrentWeights}) {
    const Tensor* weights = constant_input(graph, node, input);
    if (!weights || weights->type() != DataType::Float32 || weights->shape().size() != 3) {
      return "it has no constant FP32 or FP16 weights";
    }
    if (!are_usable_weights(*weights)) return "its weights are empty or not finite";
  }
  const bool computed =
      node.has_input(RecurrentInput::kBiases) && !constant_input(graph, node, RecurrentInput::kBiases);
  return computed ? "its biases are not constant" : "";
}

Model with_hidden_states(Model model) {
  NameSource names(model.graph);
  for (Node& node : model.graph.nodes) {
    if (!is_recurrent(node) || node.outputs.empty() || !node.outputs[0].empty()) continue;
    node.outputs[0] = names.take(node.name + "_hidden_states");
  }
  return model;
}

std::vector<std::string> hidden_state_tensors(const Graph& graph, const Node& node) {
  std::vector<std::string> tensors{node.outputs.at(0)};
  if (node.has_input(RecurrentInput::kFirstHidden) && !constant_input(graph, node, RecurrentInput::kFirstHidden)) {
    tensors.push_back(node.inputs[RecurrentInput::kFirstHidden]);
  }
  return tensors;
}

std::string hidden_state_obstacle(const Graph& graph, const Node& node, const Statistics& statistics, bool forced) {
  const auto is_seen = [&](const std::string& tensor) { return statistics.tensors.contains(tensor); };
  if (!std::ranges::all_of(hidden_state_tensors(graph, node), is_seen)) return "its hidden state has no statistics";
  const float peak = hidden_peak(graph, node, statistics);
  if (std::isfinite(peak) && (forced || peak <= kLargestState)) return "";
  return formatted("its first hidden state reaches {:.4g}, which would leave the later ones too few levels", peak);
}

void plan_recurrence(LayerPlan& layer, const Graph& graph, const Node& node, const Statistics& statistics,
                     const Target& target, bool per_row) {
  const auto plan_input = [&](int input) {
    WeightPlan plan = plan_weights(*constant_input(graph, node, input), per_row ? kRecurrentRowAxis : -1,
                                   target.weights, target.smallest_scale);
    plan.input = input;
    return plan;
  };
  const float peak = hidden_peak(graph, node, statistics);
  layer.weights = plan_input(RecurrentInput::kWeights);
  layer.recurrence = {plan_input(RecurrentInput::kRecurrentWeights),
                      std::max((peak > 0 ? peak : 1) / 127, target.smallest_scale)};
}

}  // namespace octile
