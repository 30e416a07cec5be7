#pragma once

#include "engine/program.h"

namespace octile::cuda {

/// Has a convolution write over its residual where nothing reads that later. A residual stream then takes one tensor's
/// room in L2 instead of two. Every kernel's thread reads exactly the residual elements whose results it then writes.
/// Returns, for each buffer, the one whose memory it takes.
std::vector<int> residuals_in_place(const Program& program);

}  // namespace octile::cuda
