// AVX-VNNI adds exact dot products to AVX2, whose other kernels it shares.

#define OCTILE_VECTOR_BYTES 32
#include "engine/cpu/simd/multiply.h"
#include "engine/cpu/simd/packed.h"

namespace octile::cpu {
namespace {

struct ShortDot {
  static Ints add(Ints sums, Ints inputs, Ints weights) {
    return as<Ints>(_mm256_dpwssd_avx_epi32(as<__m256i>(sums), as<__m256i>(inputs), as<__m256i>(weights)));
  }
};

struct ByteDot {
  static Ints add(Ints sums, Ints inputs, Ints weights) {
#ifdef __AVXVNNI__
    // In assembly, or the compiler would move sums between registers and run out of them.
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(inputs), "x"(weights));
    return sums;
#else  // The tests' model of the instruction.
    return as<Ints>(_mm256_dpbusd_avx_epi32(as<__m256i>(sums), as<__m256i>(inputs), as<__m256i>(weights)));
#endif
  }
};

}  // namespace

constexpr Multiplier kAvxVnniShorts = multiplier<ShortDot, Element::Short>(30);
constexpr Multiplier kAvxVnniBytes = main_multiplier<ByteDot, Element::Byte>(60);
constexpr PackedMultiplier kAvxVnniPacked = packed_multiplier<ShortDot, ByteDot, ByteDot>();

}  // namespace octile::cpu
