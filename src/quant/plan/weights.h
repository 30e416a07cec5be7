#pragma once

#include "graph/graph.h"
#include "quant/plan.h"
#include "quant/plan/grids.h"
#include "quant/target.h"

namespace octile {

/// Whether there are any, and all are finite.
bool are_usable_weights(const Tensor& weights);

/// Scales that hold every weight: one for each index along `axis`, or a single one if it is -1. A channel of zeros
/// takes the largest scale of the others. With fewer than 8 bits, a scale clips some weights if that lowers the error.
WeightPlan plan_weights(const Tensor& weights, int axis, const WeightFormat& format, float smallest_scale,
                        int bits = 8);

/// The lowest and the highest multiple of its scale that a weight of this channel can be.
Range level_limits(const WeightPlan& plan, std::int64_t channel);

/// Widens each scale until its channel's bias, in steps of `input_scale` times that scale, takes at most half the range
/// of INT32, which leaves the other half to the sum. Returns how many changed.
int make_room_for_bias(WeightPlan& plan, const Tensor& bias, float input_scale, bool power_of_two);

/// For an arithmetic node, the grid between the extremes of each constant that it reads.
std::map<std::string, QuantGrid> operand_grids(const Graph& graph, const Node& node, int bits);

/// The integers that stand for `weights`. Those that are already on the grid stay where they are.
Tensor quantize_weights(const Tensor& weights, const WeightPlan& plan);
Tensor dequantize_weights(const Tensor& integers, const WeightPlan& plan);

}  // namespace octile
