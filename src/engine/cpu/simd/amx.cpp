// The matrix product on AMX.
//
// Tile      32 rows by 32 filters: registers 0 to 3 hold the sums, 4 and 5 hold 16 rows of 64 inputs each, and 6 and 7
//           the weights. That is one load for each multiplication, the fewest that eight registers allow.
// Weights   The same panels as for VNNI: 16 words of 16 filters are one register, loaded with the panel's pitch.

#include <immintrin.h>

#include <cstdint>

#include "engine/cpu/kernel_set.h"

namespace octile::cpu {
namespace {

constexpr int kSide = 16;  ///< Rows of a register, and words in each.
constexpr int kRowBytes = kSide * kWordBytes;
constexpr int kPanelPitch = 2 * kRowBytes;

struct alignas(64) TileShapes {
  std::uint8_t palette = 1;
  std::uint8_t reserved[15]{};
  std::uint16_t row_bytes[16]{kRowBytes, kRowBytes, kRowBytes, kRowBytes, kRowBytes, kRowBytes, kRowBytes, kRowBytes};
  std::uint8_t rows[16]{kSide, kSide, kSide, kSide, kSide, kSide, kSide, kSide};
};
constexpr TileShapes kShapes;

/// The tile intrinsics do not tell the compiler which memory they touch.
void memory_barrier() { asm volatile("" ::: "memory"); }

/// Other libraries on this thread may have set shapes of their own. Reading them is far cheaper than setting them.
void configure_tiles() {
  TileShapes current;
  _tile_storeconfig(&current);
  asm volatile("" : : "r"(&current) : "memory");
  if (__builtin_memcmp(&current, &kShapes, sizeof current) != 0) _tile_loadconfig(&kShapes);
}

/// Spreads the fetching of the next panel over the steps of this one.
struct Prefetcher {
  const std::byte* next = nullptr;
  int lines = 0;

  void advance() {
    for (int line = 0; line < lines; ++line, next += kRowBytes) __builtin_prefetch(next, 0, 2);
  }
};

// The intrinsics take only literal numbers of registers.
#define OCTILE_TILE_DOT(sums, inputs, weights) \
  if constexpr (kElement == Element::Byte) {   \
    _tile_dpbusd(sums, inputs, weights);       \
  } else {                                     \
    _tile_dpbf16ps(sums, inputs, weights);     \
  }

/// kTall and kWide say whether the second 16 rows and the second 16 filters are wanted.
template <Element kElement, bool kTall, bool kWide>
void multiply_tile(const Product& product, int first_row, Prefetcher& prefetcher) {
  const std::int64_t pitch = product.rows.offsets[1] - product.rows.offsets[0];
  _tile_loadd(0, product.initial, 0);
  if (kWide) _tile_loadd(1, product.initial + kSide, 0);
  if (kTall) _tile_loadd(2, product.initial, 0);
  if (kTall && kWide) _tile_loadd(3, product.initial + kSide, 0);

  const std::byte* weights = product.weights;
  for (int run = 0; run < product.rows.runs; ++run) {
    const std::byte* input = product.rows.data + product.rows.offsets[first_row] + product.rows.run_offsets[run];
    for (int word = 0; word < product.rows.run_words;
         word += kSide, input += kRowBytes, weights += kSide * kPanelPitch) {
      _tile_loadd(4, input, pitch);
      _tile_loadd(6, weights, kPanelPitch);
      OCTILE_TILE_DOT(0, 4, 6)
      if (kWide) _tile_loadd(7, weights + kRowBytes, kPanelPitch);
      if (kWide) {
        OCTILE_TILE_DOT(1, 4, 7)
      }
      if (kTall) _tile_loadd(5, input + kSide * pitch, pitch);
      if (kTall) {
        OCTILE_TILE_DOT(2, 5, 6)
      }
      if (kTall && kWide) {
        OCTILE_TILE_DOT(3, 5, 7)
      }
      prefetcher.advance();
    }
  }

  const std::int64_t sums_pitch = product.sums_pitch * kWordBytes;
  std::int32_t* const upper = product.sums + first_row * product.sums_pitch;
  std::int32_t* const lower = upper + kSide * product.sums_pitch;
  _tile_stored(0, upper, sums_pitch);
  if (kWide) _tile_stored(1, upper + kSide, sums_pitch);
  if (kTall) _tile_stored(2, lower, sums_pitch);
  if (kTall && kWide) _tile_stored(3, lower + kSide, sums_pitch);
}

template <Element kElement, bool kWide>
void multiply_rows(const Product& product) {
  const int tiles = (product.rows.count + 2 * kSide - 1) / (2 * kSide);
  const std::int64_t panel_bytes = std::int64_t{product.rows.runs} * product.rows.run_words * kPanelPitch;
  // BF16 weights have just been unpacked, and no panel follows them.
  Prefetcher prefetcher{product.weights + panel_bytes, kElement == Element::Byte ? (2 * kSide + tiles - 1) / tiles : 0};
  int row = 0;
  for (; product.rows.count - row > kSide; row += 2 * kSide)
    multiply_tile<kElement, true, kWide>(product, row, prefetcher);
  if (row < product.rows.count) multiply_tile<kElement, false, kWide>(product, row, prefetcher);
}

template <Element kElement>
void multiply(const Product& product) {
  configure_tiles();
  (product.filters > kSide ? multiply_rows<kElement, true> : multiply_rows<kElement, false>)(product);
  memory_barrier();
}

template <Element kElement>
constexpr Multiplier tiles(int multiply_adds_per_cycle) {
  return {.element = kElement,
          .panel = 2 * kSide,
          .tile_rows = 2 * kSide,
          .granule = kSide,
          .multiply_adds_per_cycle = multiply_adds_per_cycle,
          .multiply = multiply<kElement>};
}

}  // namespace

constexpr Multiplier kAmxTiles = tiles<Element::Byte>(600);
constexpr Multiplier kAmxBrainFloats = tiles<Element::BrainFloat>(300);

}  // namespace octile::cpu
