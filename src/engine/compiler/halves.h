#pragma once

// Which FP32 tensors are safe in FP16 for every input. 8-bit grids and normalizations bound what follows them.

#include <string>
#include <unordered_map>

#include "engine/compiler/rewriter.h"

namespace octile::compiler {

using KnownBounds = std::unordered_map<std::string, float>;

/// A magnitude that no element of `x` can pass; infinite if none is found nearby.
float bound_of(const Rewriter& rewriter, const Operand& x, const KnownBounds& known = {});

constexpr float kLargestHalfBound = 60'000;

/// Whether values within `bound` neither overflow a half nor must lie near its subnormal numbers.
inline bool suits_halves(float bound) { return bound >= 1 && bound <= kLargestHalfBound; }

}  // namespace octile::compiler
