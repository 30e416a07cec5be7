#pragma once

#include <optional>

#include "engine/cpu/kernel.h"

namespace octile::cpu {

/// For clip(x * factors + terms + residual) to 8 bits, where the factors and terms are the same for many
/// rows: a gate, or a normalization before a layer. Nothing for any other step.
std::optional<Kernel> affine_kernel(const Elementwise& elementwise, const Step& step, const Machine& machine);

}  // namespace octile::cpu
