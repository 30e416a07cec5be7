// 128-bit vectors in plain C++, which the compiler turns into SSE2, NEON or scalar code.

#define OCTILE_VECTOR_BYTES 16
#include "engine/cpu/simd/table.h"

namespace octile::cpu {
namespace {

struct ShortDot {
  static Ints add(Ints sums, Ints inputs, Ints weights) {
#ifdef __SSE2__
    return sums + __builtin_ia32_pmaddwd128(as<Shorts>(inputs), as<Shorts>(weights));
#else
    return sums + (inputs << 16 >> 16) * (weights << 16 >> 16) + (inputs >> 16) * (weights >> 16);
#endif
  }
};

}  // namespace

constexpr VectorKernels kPortableVectors = vector_kernels();
constexpr Multiplier kPortableShorts = main_multiplier<ShortDot, Element::Short>(10);
constexpr PackedMultiplier kPortablePacked = packed_multiplier<ShortDot>();

}  // namespace octile::cpu
