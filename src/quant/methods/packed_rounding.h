#pragma once

// GPTQ for weights in blocks, whose layers read floats. The scales too follow what the inputs make of each weight.

#include <functional>
#include <span>

#include "quant/measuring/walk.h"
#include "quant/methods/packed_scaling.h"

namespace octile {

/// Gives levels to each of `plans` that is `wanted`, has none, and belongs to a product of the walk's model, which must
/// stand before the first node. Returns their number.
std::int64_t round_packed_by_gptq(Walk walk, std::span<PackedPlan> plans, const Rescalings& rescalings,
                                  const std::function<bool(const PackedPlan&)>& wanted);

}  // namespace octile
