#pragma once

// The matrix product behind every convolution but the depthwise one.
//
// Tile      A few rows by two vectors of filters, summed in registers over the whole depth.
// Step      One word of a row is broadcast and multiplied with a word of each filter. A `Dot` says what a word holds
//           and which instruction multiplies it, so that one loop serves floats, shorts and bytes.
// Prefetch  Weights are read once a run and come from memory. While the tiles work on one panel, they fetch the next
//           between them at an even pace.

#include "engine/cpu/kernel_set.h"
#include "engine/cpu/simd/vectors.h"

namespace octile::cpu {
namespace {

inline constexpr int kPanel = 2 * kLanes;
inline constexpr int kTileRows = kVectorBytes == 64 ? 8 : 6;
inline constexpr int kCacheLine = 64;

struct Prefetcher {
  const std::byte* next = nullptr;
  std::int64_t step = 0;
};

template <typename Dot, int kRows, int kVectors>
[[gnu::always_inline]] inline void multiply_tile(const Product& product, std::int64_t first_row,
                                                 Prefetcher& prefetcher) {
  constexpr int kUnroll = 2;
  Ints sums[kRows][kVectors];
  const std::byte* rows[kRows];
  unrolled<kRows>([&](auto row) {
    rows[row] = product.rows.data + product.rows.offsets[first_row + row];
    unrolled<kVectors>([&](auto v) { sums[row][v] = read<Ints>(product.initial + v * kLanes); });
  });

  const std::byte* weights = product.weights;
  const auto step = [&](std::int64_t at) {
    Ints filters[kVectors];
    unrolled<kVectors>([&](auto v) { filters[v] = read<Ints>(weights + v * kVectorBytes); });
    weights += 2 * kVectorBytes;
    unrolled<kRows>([&](auto row) {
      const Ints word = Ints{} + read<std::int32_t>(rows[row] + at);
      unrolled<kVectors>([&](auto v) { sums[row][v] = Dot::add(sums[row][v], word, filters[v]); });
    });
  };

  for (int run = 0; run < product.rows.runs; ++run) {
    std::int64_t at = product.rows.run_offsets[run];
    const std::int64_t end = at + product.rows.run_words / kUnroll * kUnroll * kWordBytes;
    for (; at != end; at += kUnroll * kWordBytes) {
      __builtin_prefetch(prefetcher.next, 0, 2);
      if (kVectorBytes == kCacheLine) __builtin_prefetch(prefetcher.next + kCacheLine, 0, 2);
      prefetcher.next += prefetcher.step;
      unrolled<kUnroll>([&](auto word) { step(at + word * kWordBytes); });
    }
    if (product.rows.run_words % kUnroll != 0) step(at);
  }

  const std::int64_t pitch = product.sums_pitch;
  std::int32_t* const output = product.sums + first_row * pitch;
  unrolled<kRows>(
      [&](auto row) { unrolled<kVectors>([&](auto v) { write(output + row * pitch + v * kLanes, sums[row][v]); }); });
}

template <typename Dot, int kVectors>
[[gnu::flatten]] void multiply_rows(const Product& work) {
  const Product product = work;  // A copy that the stores cannot alias.
  const int tiles = (product.rows.count + kTileRows - 1) / kTileRows;
  const std::int64_t panel_bytes = std::int64_t{product.rows.runs} * product.rows.run_words * kPanel * kWordBytes;
  Prefetcher prefetcher{product.weights + panel_bytes,
                        std::min(2 * kVectorBytes, (4 * kVectorBytes + tiles - 1) / tiles)};
  for (int row = 0; row < product.rows.count;) {
    // The last two tiles share their rows evenly, because a very low tile waits for its weights.
    const int left = product.rows.count - row;
    const int rows = left >= 2 * kTileRows ? kTileRows : (left > kTileRows ? (left + 1) / 2 : left);
    unrolled<kTileRows>([&](auto less) {
      if (rows == kTileRows - less) multiply_tile<Dot, kTileRows - less, kVectors>(product, row, prefetcher);
    });
    row += rows;
  }
}

template <typename Dot>
void multiply(const Product& product) {
  (product.filters > kLanes ? multiply_rows<Dot, 2> : multiply_rows<Dot, 1>)(product);
}

template <typename Dot>
constexpr Multiplier multiplier(Element element, int multiply_adds_per_cycle) {
  return {.element = element,
          .panel = kPanel,
          .tile_rows = kTileRows,
          .multiply_adds_per_cycle = multiply_adds_per_cycle,
          .multiply = multiply<Dot>};
}

}  // namespace
}  // namespace octile::cpu
