// The instances of warpgroup_convolution.cuh that multiply FP8, and whose bytes are FP8.

#include "engine/cuda/kernels/entry_points.h"

#ifdef OCTILE_WITHOUT_HOPPER
const void* octile::cuda::warpgroup_float8_kernel(int /*tile*/, const Epilogue& /*epilogue*/) { return nullptr; }
#else

#include "engine/cuda/kernels/warpgroup_convolution.cuh"

const void* octile::cuda::warpgroup_float8_kernel(int tile, const Epilogue& epilogue) {
  if (epilogue.path == Path::Levels) return kernel_of<Path::Levels, true, true>(tile);
  if (epilogue.path == Path::Floats) return kernel_of<Path::Floats, true, true>(tile);
  if (epilogue.path == Path::General) return kernel_of<Path::General, false, true>(tile);
  return is_rich(epilogue) ? kernel_of<Path::Halves, true, true>(tile) : kernel_of<Path::Halves, false, true>(tile);
}

#endif
