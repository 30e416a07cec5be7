#pragma once

#include "engine/cpu/kernel.h"

namespace octile::cpu {

Kernel make_kernel(const Normalization& normalization, const Step& step, const Machine& machine);
Kernel make_kernel(const MatrixProduct& product, const Step& step, const Machine& machine);
Kernel make_kernel(const Attention& attention, const Step& step, const Machine& machine);

}  // namespace octile::cpu
