// The instances of warpgroup_convolution.cuh that write 8-bit integers, or anything. Each file of them takes long to
// compile.

#include "engine/cuda/kernels/entry_points.h"

#ifdef OCTILE_WITHOUT_HOPPER
const void* octile::cuda::warpgroup_levels_kernel(int /*tile*/, const Epilogue& /*epilogue*/) { return nullptr; }
#else

#include "engine/cuda/kernels/warpgroup_convolution.cuh"

const void* octile::cuda::warpgroup_levels_kernel(int tile, const Epilogue& epilogue) {
  if (epilogue.path == Path::General) return kernel_of<Path::General, false>(tile);
  return is_rich(epilogue) ? kernel_of<Path::Levels, true>(tile) : kernel_of<Path::Levels, false>(tile);
}

#endif
