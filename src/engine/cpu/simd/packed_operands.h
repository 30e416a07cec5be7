#pragma once

// The operands of a product with packed weights: rows as levels for packed.h, or both as BF16 for a matrix unit.

#include "engine/cpu/simd/lines.h"
#include "engine/cpu/simd/packed.h"

namespace octile::cpu {
namespace {

template <typename Level>
void stage_levels_as(const float* values, const PackedPanel& panel, std::byte* row) {
  constexpr float kHighest = sizeof(Level) == 1 ? 127 : 32767;
  const int span = panel.span();
  const int spans = panel.blocks * (panel.block / span);
  const int zero_point = panel.has_zero_points ? 1 : 1 << (panel.bits - 1);
  auto* levels = reinterpret_cast<Level*>(row + spans * sizeof(SpanHeader));
  for (int index = 0; index < spans; ++index, values += span, levels += span) {
    Ints bits{};  // Magnitudes have the order of their bits, in which a NaN is the largest and so reaches the scale.
    for (int i = 0; i < span; i += kLanes) bits = at_least(bits, read<Ints>(values + i) & INT32_MAX);
    unrolled<4>([&](auto step) {
      if constexpr ((1 << step) < kLanes) {
        const auto partner = [](int lane) { return lane ^ 1 << decltype(step)::value; };
        bits = at_least(bits, as<Ints>(shuffled(as<Floats>(bits), as<Floats>(bits), partner)));
      }
    });
    const float largest = as<Floats>(bits)[0];
    const float gain = largest > 1e-30F ? kHighest / largest : 0;
    Floats sum{};
    for (int i = 0; i < span; i += kLanes) {
      Floats x = read<Floats>(values + i) * gain;
      if (sizeof(Level) == 2) x = shuffled(x, x, [](int lane) { return ((lane + 1) & 2) != 0 ? lane ^ 3 : lane; });
      const Ints rounded = round_to_ints(x);
      sum += to_floats(rounded);
      write(levels + i, __builtin_convertvector(rounded, Vector<Level, kLanes>));
    }
    write(row + index * sizeof(SpanHeader),
          SpanHeader{largest * (1 / kHighest), round_to_ints(fold_lanes<Fold::Sum>(sum))[0] * -zero_point});
  }
}

inline void stage_levels(const float* values, const PackedPanel& panel, Element element, std::byte* row) {
  (element == Element::Byte ? stage_levels_as<std::int8_t> : stage_levels_as<std::int16_t>)(values, panel, row);
}

/// Ties round away from zero.
inline Ints paired_brain_floats(Floats low, Floats high) {
  using Words = Vector<std::uint32_t>;
  return as<Ints>((as<Words>(low) + 0x8000) >> 16 | ((as<Words>(high) + 0x8000) & 0xFFFF0000));
}

inline void to_brain_floats(const float* values, std::int64_t count, std::byte* row) {
  for (std::int64_t i = 0; i < count; i += 2 * kLanes)
    write(row + 2 * i, paired_brain_floats(read<Floats>(values + i), read<Floats>(values + i + kLanes)));
}

template <int kBits>
[[gnu::flatten]] void unpack_brain_floats_of(const PackedPanel panel, std::byte* to) {
  constexpr int kSixteenBytes = kBits * kVectorBytes;
  const std::byte* weights = panel.data;
  for (int block = 0; block < panel.blocks; ++block) {
    const std::byte* const parameters = weights;
    weights += panel.has_zero_points ? 2 * kVectorBytes : kVectorBytes;
    for (int done = 0; done < panel.block; done += 32, weights += 2 * kSixteenBytes, to += 32 * kVectorBytes) {
      unrolled<2 * kSixteenBytes / 64 + 1>(
          [&](auto line) { __builtin_prefetch(weights + 2 * kPackedPrefetchBytes + line * 64, 0, 2); });
      for (int v = 0; v < 2; ++v) {
        const Floats scales = panel_scales(read<Ints>(parameters), v);
        const Ints zero_points = panel.has_zero_points ? panel_zero_points(read<Ints>(parameters + kVectorBytes), v)
                                                       : Ints{} + (1 << (kBits - 1));
        const Floats offsets = -scales * to_floats(zero_points);
        const auto weight = [&](int i) {
          const auto word = read<Ints>(weights + (i / (32 / kBits) * 2 + v) * kVectorBytes);
          const int shift = i % 4 * 8 + (kBits == 4 ? i & 4 : 0);
          return multiply_add(to_floats(word >> shift & ((1 << kBits) - 1)), scales, offsets);
        };
        unrolled<16>(
            [&](auto i) { write(to + (2 * i + v) * kVectorBytes, paired_brain_floats(weight(i), weight(i + 16))); });
      }
    }
  }
}

inline void unpack_brain_floats(const PackedPanel& panel, std::byte* weights) {
  (panel.bits == 4 ? unpack_brain_floats_of<4> : unpack_brain_floats_of<8>)(panel, weights);
}

}  // namespace
}  // namespace octile::cpu
