// AVX-512 with VNNI.

#define OCTILE_VECTOR_BYTES 64
#include "engine/cpu/simd/table.h"

namespace octile::cpu {
namespace {

struct ShortDot {
  static Ints add(Ints sums, Ints inputs, Ints weights) {
    return as<Ints>(_mm512_dpwssd_epi32(as<__m512i>(sums), as<__m512i>(inputs), as<__m512i>(weights)));
  }
};

struct ByteDot {
  static Ints add(Ints sums, Ints inputs, Ints weights) {
    return as<Ints>(_mm512_dpbusd_epi32(as<__m512i>(sums), as<__m512i>(inputs), as<__m512i>(weights)));
  }
};

}  // namespace

constexpr VectorKernels kAvx512Vectors = vector_kernels();
constexpr Multiplier kAvx512Shorts = multiplier<ShortDot, Element::Short>(60);
constexpr Multiplier kAvx512Bytes = main_multiplier<ByteDot, Element::Byte>(120);
constexpr PackedMultiplier kAvx512Packed = packed_multiplier<ShortDot, ByteDot, ByteDot>();

}  // namespace octile::cpu
