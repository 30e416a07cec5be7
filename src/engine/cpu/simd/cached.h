#pragma once

// Both products of attention over a cache: queries times a panel of keys, and weights times a panel of values.

#include "engine/cpu/kernel_set.h"
#include "engine/cpu/simd/vectors.h"

namespace octile::cpu {
namespace {

template <typename Stored>
Floats read_cached(const Stored* address) {
  if constexpr (std::is_same_v<Stored, float>) {
    return read<Floats>(address);
  } else {
    return to_floats(sizeof(Stored) == 1 ? widen<std::int8_t>(address) : widen_shorts(address));
  }
}

/// In tiles of kRows, and what is left in a lower one.
template <typename Stored, int kRows = kVectorBytes == 64 ? 8 : 5>
void multiply_cached_rows(CachedProduct work) {
  constexpr int kAhead = 2048 / sizeof(Stored);
  for (; work.count >= kRows; work.count -= kRows) {
    Floats sums[kRows][2]{};
    const auto* line = reinterpret_cast<const Stored*>(work.panel);
    for (std::int64_t i = 0; i < work.depth; ++i, line += 2 * kLanes) {
      __builtin_prefetch(line + kAhead, 0, 2);
      const Floats cached[] = {read_cached(line), read_cached(line + kLanes)};
      unrolled<kRows>([&](auto row) {
        const Floats factor = splat(work.rows[row * work.pitch + i]);
        unrolled<2>([&](auto v) { sums[row][v] = multiply_add(cached[v], factor, sums[row][v]); });
      });
    }
    unrolled<2 * kRows>(
        [&](auto i) { write(work.sums + i / 2 * work.sums_pitch + i % 2 * kLanes, sums[i / 2][i % 2]); });
    work.rows += kRows * work.pitch;
    work.sums += kRows * work.sums_pitch;
  }
  if constexpr (kRows > 1) {
    if (work.count > 0) multiply_cached_rows<Stored, (kRows > 4 ? 4 : kRows - 1)>(work);
  }
}

[[gnu::flatten]] inline void multiply_cached(const CachedProduct& work) {
  if (work.bits == 32) return multiply_cached_rows<float>(work);
  work.bits == 16 ? multiply_cached_rows<std::int16_t>(work) : multiply_cached_rows<std::int8_t>(work);
}

}  // namespace
}  // namespace octile::cpu
