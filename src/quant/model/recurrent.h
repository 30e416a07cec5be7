#pragma once

// LSTM and GRU layers: two sets of weights, and a hidden state whose grid lies inside the node.

#include <string>
#include <vector>

#include "graph/graph.h"
#include "quant/plan.h"
#include "quant/statistics/statistics.h"
#include "quant/target.h"

namespace octile {

/// The axis of both sets of weights that counts rows. Two directions share each row's scale.
constexpr int kRecurrentRowAxis = 1;

/// Why the form or the weights of a recurrent layer keep it in float, or "".
std::string recurrent_obstacle(const Graph& graph, const Node& node);

/// `model`, in which every recurrent layer returns the hidden state of each position, so that it can be observed.
Model with_hidden_states(Model model);

/// The computed tensors that hold a recurrent layer's hidden states: its first output and the state that it is given.
std::vector<std::string> hidden_state_tensors(const Graph& graph, const Node& node);

/// Why no grid suits the layer's hidden states, or "". With `forced`, only if they are unknown.
std::string hidden_state_obstacle(const Graph& graph, const Node& node, const Statistics& statistics, bool forced);

/// Fills in the layer's weights and the scale that holds every hidden state that was seen.
void plan_recurrence(LayerPlan& layer, const Graph& graph, const Node& node, const Statistics& statistics,
                     const Target& target, bool per_row);

}  // namespace octile
