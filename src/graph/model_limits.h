#pragma once

// Sizes above which a model is refused before memory is set aside for it. docs/formats.md states them.

#include <cstdint>
#include <string>

#include "octile/tensor.h"

namespace octile {

constexpr std::int64_t kMaxTensorRank = 32;
constexpr std::int64_t kMaxTensorElements = std::int64_t{1} << 36;
/// Protobuf reads 100 levels of messages, and each sub-graph takes three.
constexpr int kMaxGraphDepth = 30;
constexpr int kMaxCallDepth = 64;
constexpr std::int64_t kMaxInlinedNodes = 1'000'000;
constexpr std::int64_t kMaxInlinedBytes = std::int64_t{1} << 30;
/// Of all sparse constants, once they are dense.
constexpr std::int64_t kMaxSparseBytes = std::int64_t{1} << 30;

/// Which limit a shape passes, as in "40 dimensions, over the limit of 32"; empty if none. Dimensions that are dynamic
/// or 0 count as 1, so that no product of some of the others can overflow.
std::string shape_excess(const Shape& shape);

}  // namespace octile
