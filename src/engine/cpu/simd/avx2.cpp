// AVX2 multiplies bytes only with vpmaddubsw, which saturates. Widened to shorts they go through vpmaddwd, which is
// exact and needs no second multiplication to widen its result.

#define OCTILE_VECTOR_BYTES 32
#include "engine/cpu/simd/table.h"

namespace octile::cpu {
namespace {

struct ShortDot {
  /// In assembly, or the compiler would gather the products first and run out of registers.
  static Ints add(Ints sums, Ints inputs, Ints weights) {
    Ints products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(inputs), "x"(weights));
    return sums;
  }
};

}  // namespace

constexpr VectorKernels kAvx2Vectors = vector_kernels();
constexpr Multiplier kAvx2Shorts = multiplier<ShortDot>(Element::Short, 25);

}  // namespace octile::cpu
