#pragma once

#include <optional>

#include "graph/graph.h"
#include "quant/statistics/statistics.h"

namespace octile {

/// Whether the input of a layer that stays in float may be rounded to FP16: it is far from overflowing, and what the
/// rounding adds to the layer's sums is far below what its variation does. Nothing unless the layer has constant FP32
/// weights and its input was observed.
std::optional<bool> suits_fp16(const Graph& graph, const Node& node, const Statistics& statistics);

/// The observed tensors of which the same holds for all channels alike.
std::vector<std::string> find_fp16_tensors(const Statistics& statistics);

}  // namespace octile
