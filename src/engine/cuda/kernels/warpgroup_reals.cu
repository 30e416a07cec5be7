// The instances of warpgroup_convolution.cuh that write halves or floats.

#include "engine/cuda/kernels/entry_points.h"

#ifdef OCTILE_WITHOUT_HOPPER
const void* octile::cuda::warpgroup_reals_kernel(int /*tile*/, const Epilogue& /*epilogue*/) { return nullptr; }
#else

#include "engine/cuda/kernels/warpgroup_convolution.cuh"

const void* octile::cuda::warpgroup_reals_kernel(int tile, const Epilogue& epilogue) {
  if (epilogue.path == Path::Floats) return kernel_of<Path::Floats, true>(tile);
  return is_rich(epilogue) ? kernel_of<Path::Halves, true>(tile) : kernel_of<Path::Halves, false>(tile);
}

#endif
