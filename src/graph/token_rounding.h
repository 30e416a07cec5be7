#pragma once

// How standard operators spell the rounding of each token, that is, each row along the last axis, to 256 levels that
// span its own range and zero:
//
//   low = Min(ReduceMin(x), 0)    step = (Max(ReduceMax(x), kLeastTokenPeak) - low) / 255    first = Round(low / step)
//   result = (DequantizeLinear(QuantizeLinear(x / step - first, 1), 1) + first) * step

#include <cstdint>
#include <string>

#include "graph/graph.h"

namespace octile {

constexpr std::int64_t kTokenRoundingOpset = 18;
/// Keeps the step of a row of zeros positive.
constexpr float kLeastTokenPeak = 1e-12F;

/// Appends those nodes, and returns their result.
std::string append_token_rounding(Graph& graph, NameSource& names, const std::string& tensor);

/// What they give for a Float32 tensor.
Tensor rounded_by_token(const Tensor& x);

/// The x of which `tensor` is that result; empty if it is none.
std::string token_rounding_source(const Graph& graph, const GraphIndex& index, const std::string& tensor);

}  // namespace octile
