#pragma once

// Which FP32 tensors are safe in FP16 for every input. 8-bit grids and normalizations bound what follows them.

#include "engine/compiler/rewriter.h"

namespace octile::compiler {

/// A magnitude that no element of `x` can pass; infinite if none is found nearby.
float bound_of(const Rewriter& rewriter, const Operand& x);

/// Whether values within `bound` neither overflow a half nor must lie near its subnormal numbers.
inline bool suits_halves(float bound) { return bound >= 1 && bound <= 60'000; }

}  // namespace octile::compiler
