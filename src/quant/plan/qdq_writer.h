#pragma once

#include "graph/graph.h"
#include "quant/plan.h"
#include "quant/target.h"

namespace octile {

/// Changes no result of `model`.
void apply_equalizations(Model& model, const Plan& plan);

/// `model` with the Plan's equalizations, learned inputs and bias corrections: the float model that the grids are for.
Model planned_float_model(Model model, const Plan& plan);

/// The Q/DQ model that `plan` describes. A tensor `t` is read as `t_dequantized`; weights are copied for each layer
/// that needs its own. Throws, naming the entry, if the Plan does not fit the model.
Model apply_plan(const Model& float_model, const Plan& plan, const WeightFormat& format);

}  // namespace octile
