#pragma once

#include <cstdint>

#include "quant/measuring/walk.h"

namespace octile {

/// Quantizing shifts and stretches what reaches a BatchNormalization node. This moves each node's mean and variance by
/// as much, so that on the samples its result has the float model's mean and variance again. Returns how many nodes
/// there are. `start` is before the first node.
std::int64_t reestimate_batch_norms(Walk start, Plan& plan);

/// Whether it is a BatchNormalization node whose four parameters are float constants.
bool is_plain_batch_norm(const Graph& graph, const Node& node);

}  // namespace octile
