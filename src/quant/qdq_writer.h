#pragma once

#include "graph/graph.h"
#include "quant/plan.h"
#include "quant/target.h"

namespace octile {

/// The Q/DQ model that `plan` describes. A tensor `t` is read as `t_dequantized`; weights are copied for each layer
/// that needs its own. Throws, naming the entry, if the Plan does not fit the model.
Model apply_plan(const Model& float_model, const Plan& plan, const WeightFormat& format);

}  // namespace octile
