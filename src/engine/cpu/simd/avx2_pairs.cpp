// Exact byte products on AVX2 for ../recurrence.cpp, whose time goes to streaming weights that shorts would double.
//
// vpmaddubsw adds two neighbouring products and saturates at 16 bits. Here the weights are its unsigned operand, so it
// is exact whenever two neighbouring inputs sum to at most 128 in magnitude, and in a hidden state most do.

#define OCTILE_VECTOR_BYTES 32
#include "engine/cpu/simd/multiply.h"

namespace octile::cpu {
namespace {

constexpr Shorts kOnes = Shorts{} + 1;

struct PairDot {
  /// In assembly and with the ones in memory, or a full tile would run out of registers.
  static Ints add(Ints sums, Ints inputs, Ints weights) {
    Ints products;
    asm("vpmaddubsw %2, %3, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+x"(sums), "=&x"(products)
        : "x"(inputs), "x"(weights), "m"(kOnes));
    return sums;
  }
};

void add_words(const PlacedWord* words, int count, const std::byte* panel, std::int32_t* sums) {
  Ints totals[] = {read<Ints>(sums), read<Ints>(sums + kLanes)};
  for (const PlacedWord* word = words; word != words + count; ++word) {
    const std::byte* const weights = panel + word->position * kPanel * kWordBytes;
    unrolled<2>([&](auto v) {
      totals[v] = PairDot::add(totals[v], Ints{} + word->inputs, read<Ints>(weights + v * kVectorBytes));
    });
  }
  unrolled<2>([&](auto v) { write(sums + v * kLanes, totals[v]); });
}

}  // namespace

constexpr PairKernels kAvx2Pairs{multiplier<PairDot>(Element::Byte, 32), add_words};

}  // namespace octile::cpu
