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

/// Products of 4-bit levels are so small that a span's sums fit the shorts of vpmaddubsw.
struct NibbleDot {
  static Ints add(Ints sums, Ints levels, Ints inputs) {
    Ints products;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(levels), "x"(inputs));
    return sums;
  }
  static Ints widen(Ints sums) { return as<Ints>(_mm256_madd_epi16(as<__m256i>(sums), _mm256_set1_epi16(1))); }
};

/// Whole tiles of evenly spaced rows. With so few words, what a tile costs beside them counts: this finds its rows by
/// adding, and starts from the first word's products.
[[gnu::flatten]] void multiply_shallow_tiles(const Product& work, int rows) {
  const Product product = work;  // A copy that the stores cannot alias.
  const std::int64_t pitch = product.rows.pitch;
  const std::byte* tile = product.rows.data + product.rows.offsets[0];
  std::int32_t* output = product.sums;
  for (int done = 0; done < rows; done += kTileRows, tile += kTileRows * pitch) {
    Ints sums[kTileRows][2];
    const std::byte* weights = product.weights;
    const std::byte* halves[] = {tile, tile + 3 * pitch};
    const auto step = [&](const auto& accumulate) {
      const Ints filters[] = {read<Ints>(weights), read<Ints>(weights + kVectorBytes)};
      weights += 2 * kVectorBytes;
      unrolled<kTileRows>([&](auto row) {
        const Ints word = Ints{} + read<std::int32_t>(halves[row / 3] + row % 3 * pitch);
        unrolled<2>([&](auto v) { accumulate(sums[row][v], word, filters[v]); });
      });
      unrolled<2>([&](auto half) { halves[half] += kWordBytes; });
    };
    step([](Ints& sum, Ints a, Ints b) { sum = as<Ints>(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b))); });
    while (halves[0] != tile + product.rows.run_words * kWordBytes) {
      step([](Ints& sum, Ints a, Ints b) { sum = ShortDot::add(sum, a, b); });
    }
    unrolled<kTileRows>([&](auto row) {
      unrolled<2>([&](auto v) { write(output + v * kLanes, sums[row][v]); });
      output += product.sums_pitch;
    });
  }
}

void multiply_shorts(const Product& product) {
  constexpr int kShallowWords = 48;
  constexpr int kLeastRows = 4 * kTileRows;  // Fewer would wait for weights that nothing has prefetched.
  const Rows& rows = product.rows;
  if (rows.pitch == 0 || rows.run_words > kShallowWords || rows.count < kLeastRows || product.filters <= kLanes) {
    return multiply<ShortDot>(product);
  }
  const int whole = rows.count / kTileRows * kTileRows;
  multiply_shallow_tiles(product, whole);
  if (whole == rows.count) return;
  Product rest = product;
  rest.rows.offsets += whole;
  rest.rows.count -= whole;
  rest.sums += whole * product.sums_pitch;
  multiply<ShortDot>(rest);
}

}  // namespace

constexpr VectorKernels kAvx2Vectors = vector_kernels();
constexpr Multiplier kAvx2Shorts = [] {
  Multiplier shorts = main_multiplier<ShortDot, Element::Short>(25);
  shorts.multiply = multiply_shorts;
  return shorts;
}();
constexpr PackedMultiplier kAvx2Packed = packed_multiplier<ShortDot, NibbleDot>();

}  // namespace octile::cpu
