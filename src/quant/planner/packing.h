#pragma once

// Chooses the weights that are stored in few bits where activations stay in float.

#include "quant/planner/planner.h"

namespace octile {

/// Adds entries without levels to `plan.packed`, and the layers that stay in float to `plan.layers`.
void plan_packing(const Graph& graph, const Choices& choices, Plan& plan);

/// Has layers and lookups read a constant where they read a copy, a cast or a transposition of one, in sub-graphs too.
void fold_weight_views(Graph& graph);

}  // namespace octile
