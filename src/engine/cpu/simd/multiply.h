#pragma once

// The matrix product behind every convolution but the depthwise one.
//
// Tile      A few rows by two vectors of filters, summed in registers over the whole depth.
// Step      One word of a row is broadcast and multiplied with a word of each filter. A `Dot` says what a word holds
//           and which instruction multiplies it, so that one loop serves floats, shorts and bytes.
// Finish    Where it can, a tile goes from the registers straight to the output.
// Prefetch  Weights are read once a run and come from memory. While the tiles work on one panel, they fetch the next
//           between them at an even pace.

#include "engine/cpu/kernel_set.h"
#include "engine/cpu/simd/depthwise.h"
#include "engine/cpu/simd/requantize.h"

namespace octile::cpu {
namespace {

inline constexpr int kPanel = 2 * kLanes;
inline constexpr int kTileRows = kVectorBytes == 64 ? 8 : 6;
inline constexpr int kCacheLine = 64;

struct Prefetcher {
  const std::byte* next = nullptr;
  std::int64_t step = 0;
};

inline Prefetcher prefetcher_of(const Product& product) {
  const int tiles = (product.rows.count + kTileRows - 1) / kTileRows;
  const std::int64_t panel_bytes = std::int64_t{product.rows.runs} * product.rows.run_words * kPanel * kWordBytes;
  return {product.weights + panel_bytes, std::min(2 * kVectorBytes, (4 * kVectorBytes + tiles - 1) / tiles)};
}

template <typename Dot, int kRows, int kVectors>
[[gnu::always_inline]] inline void multiply_tile(const Product& product, std::int64_t first_row, Prefetcher& prefetcher,
                                                 Ints (&sums)[kRows][kVectors]) {
  constexpr int kUnroll = 2;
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
}

/// The rows from `first` on, into the product's sums.
template <typename Dot, int kVectors>
[[gnu::flatten, gnu::noinline]] void multiply_rows(const Product& work, int first, Prefetcher prefetcher) {
  const Product product = work;  // A copy that the stores cannot alias.
  const std::int64_t pitch = product.sums_pitch;
  for (int row = first; row < product.rows.count;) {
    // The last two tiles share their rows evenly, because a very low tile waits for its weights.
    const int left = product.rows.count - row;
    const int rows = left >= 2 * kTileRows ? kTileRows : (left > kTileRows ? (left + 1) / 2 : left);
    unrolled<kTileRows>([&](auto less) {
      if (rows != kTileRows - less) return;
      Ints sums[kTileRows - less][kVectors];
      multiply_tile<Dot>(product, row, prefetcher, sums);
      std::int32_t* const output = product.sums + row * pitch;
      unrolled<kTileRows - less>(
          [&](auto i) { unrolled<kVectors>([&](auto v) { write(output + i * pitch + v * kLanes, sums[i][v]); }); });
    });
    row += rows;
  }
}

template <typename Dot>
void multiply(const Product& product) {
  (product.filters > kLanes ? multiply_rows<Dot, 2> : multiply_rows<Dot, 1>)(product, 0, prefetcher_of(product));
}

/// Only whole tiles are finished in registers, or there would be code for each height times each kind of end.
template <typename Dot, typename Sum>
void multiply_and_finish(const Product& work, const Requantization& end) {
  const auto multiply_panel = [&](const auto& make, int channel) __attribute__((flatten, noinline)) {
    Product panel = work;
    panel.weights += std::int64_t{channel} * work.rows.runs * work.rows.run_words * kWordBytes;
    panel.initial += channel;
    const Product product = panel;  // A copy that the stores cannot alias.
    const auto finisher = make();
    // With 16 registers, its constants must stay in memory.
    if constexpr (kVectorBytes < 64) asm("" : : "r"(&finisher) : "memory");
    constexpr int kVectors = decltype(finisher)::kWidth;
    const int spare = product.rows.count % kTileRows;
    const int whole = product.rows.count - spare - (spare > 0 && spare < kTileRows / 2 ? kTileRows : 0);
    Prefetcher prefetcher = prefetcher_of(product);
    int row = 0;
    for (; row < whole; row += kTileRows) {
      Ints sums[kTileRows][kVectors];
      multiply_tile<Dot>(product, row, prefetcher, sums);
      finisher.template finish<kTileRows>(row, [&](int pixel, int vector) {
        return std::is_integral_v<Sum> ? to_floats(sums[pixel][vector]) : as<Floats>(sums[pixel][vector]);
      });
    }
    if (spare == 0) return;
    multiply_rows<Dot, kVectors>(panel, row, prefetcher);
    finish_stored(make(), row, work.rows.count, reinterpret_cast<const Sum*>(work.sums) + row * work.sums_pitch,
                  work.sums_pitch);
  };
  if constexpr (std::is_integral_v<Sum>) {
    if (end.floats == nullptr) return with_rounders<Sum>(end, multiply_panel);
  }
  with_rescalers(end, multiply_panel);
}

template <typename Dot, Element kElement>
constexpr Multiplier multiplier(int multiply_adds_per_cycle) {
  return {.element = kElement,
          .panel = kPanel,
          .tile_rows = kTileRows,
          .multiply_adds_per_cycle = multiply_adds_per_cycle,
          .multiply = multiply<Dot>};
}

/// For the first choice of an instruction set for its element, which gets the rest of the kernels too.
template <typename Dot, Element kElement>
constexpr Multiplier main_multiplier(int multiply_adds_per_cycle) {
  Multiplier all = multiplier<Dot, kElement>(multiply_adds_per_cycle);
  // Slower multipliers have little to gain from it.
  if constexpr (kElement == Element::Byte) all.multiply_and_finish = multiply_and_finish<Dot, std::int32_t>;
  if constexpr (kElement == Element::Float && kVectorBytes == 64)
    all.multiply_and_finish = multiply_and_finish<Dot, float>;
  all.stack_rows = stack_rows<kElement>;
  all.depthwise = depthwise<Dot>;
  return all;
}

}  // namespace
}  // namespace octile::cpu
