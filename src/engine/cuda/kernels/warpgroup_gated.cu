// The instances of warpgroup_convolution.cuh for gated layers.

#include "engine/cuda/kernels/entry_points.h"

#ifdef OCTILE_WITHOUT_HOPPER
const void* octile::cuda::warpgroup_gated_kernel(int /*tile*/) { return nullptr; }
#else

#include "engine/cuda/kernels/warpgroup_convolution.cuh"

const void* octile::cuda::warpgroup_gated_kernel(int tile) { return kernel_of<Path::Gated, false>(tile); }

#endif
