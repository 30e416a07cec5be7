#pragma once

#include "engine/cpu/kernel_set.h"

namespace octile::cpu {

/// Whether it is a Gelu, or a Silu that tends to a Relu on both sides.
bool has_pieces(const Activation& activation);

/// Within 3e-7 of the reach, which suits a result that is rounded to 8 bits.
CurvePieces fit_pieces(const Activation& activation);

}  // namespace octile::cpu
