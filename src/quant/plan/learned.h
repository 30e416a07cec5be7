#pragma once

// The float model as a Plan changes it.

#include <string>

#include "graph/graph.h"
#include "quant/plan.h"

namespace octile {

[[noreturn]] void fail_plan_entry(const std::string& name, const std::string& fault);

/// Throws unless the layer's weights and their scales fit `node`.
void check_layer_plan(const Graph& graph, const Node& node, const LayerPlan& layer);

/// Gives each node its learned inputs, as float constants of its own, and then adds the bias corrections. `graph` must
/// be equalized already.
void apply_learned(Graph& graph, const Plan& plan);

/// Turns the bias corrections into learned biases, which leaves the model that `plan` describes as it is.
void absorb_bias_corrections(const Graph& graph, Plan& plan);

/// The value that an input of `node` has under `plan`, if that is a constant. Learned weights may be integers.
const Tensor* planned_input(const Graph& graph, const Plan& plan, const Node& node, int input);

/// The entry of `node`, or null unless it runs in INT8.
const LayerPlan* find_int8_layer(const Plan& plan, const std::string& node);
LayerPlan* find_int8_layer(Plan& plan, const std::string& node);

/// The grid of an input of the layer, if that input is its weights or its recurrent weights.
const WeightPlan* weights_at(const LayerPlan& layer, int input);

}  // namespace octile
