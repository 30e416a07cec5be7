#pragma once

#include "engine/program.h"

namespace octile::cuda {

/// Has a convolution write over its residual where nothing reads that later. A residual stream then takes one tensor's
/// room in L2 instead of two. Every kernel's thread reads exactly the residual elements whose results it then writes.
Program with_residuals_in_place(Program program);

}  // namespace octile::cuda
