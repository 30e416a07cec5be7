#pragma once

// The product of staged rows and a panel of 4-bit or 8-bit weights, which are unpacked in registers.
//
// Tile      A few rows by two vectors of filters, as in multiply.h. Its integer sums last for one span of the
//           depth, and are then scaled into floats.
// Levels    Stay unsigned. Their zero point comes in as the sum that a span starts from.
// Prefetch  For one row, memory is all that takes time. The first tile fetches a few pages ahead, into the next panel.

#include "engine/cpu/kernel_set.h"
#include "engine/cpu/simd/vectors.h"

namespace octile::cpu {
namespace {

inline constexpr int kPackedTileRows = kVectorBytes == 64 ? 8 : 4;
inline constexpr int kPackedPrefetchBytes = 4096;

/// Those of the first or the second vector of filters.
inline Floats panel_scales(Ints words, int vector) {
  constexpr std::int32_t kSignAndHalf = INT32_MIN | 0x0FFFE000;
  return as<Floats>(((vector == 0 ? words << 16 : words) >> 3 & kSignAndHalf) | kPanelScaleBits);
}

inline Ints panel_zero_points(Ints words, int vector) { return vector == 0 ? words & 0xFFFF : words >> 16; }

/// Sixteen levels of each filter.
template <typename Dot, int kBits, typename Level, int kRows>
[[gnu::always_inline]] inline void add_sixteen(Ints (&sums)[kRows][2], const std::byte* weights,
                                               const std::byte* inputs, std::int64_t pitch) {
  constexpr int kPieces = 8 / kBits * sizeof(Level);  // Words of inputs to a word of weights.
  constexpr std::int32_t kMask = ((1 << kBits) - 1) * (sizeof(Level) == 1 ? 0x01010101U : 0x00010001U);
  unrolled<kBits / 2>([&](auto word) {
    const Ints packed[] = {read<Ints>(weights + 2 * word * kVectorBytes),
                           read<Ints>(weights + (2 * word + 1) * kVectorBytes)};
    unrolled<kPieces>([&](auto piece) {
      constexpr int kShift = piece / sizeof(Level) * 4 + piece % sizeof(Level) * 8;
      const auto piece_of = [](Ints words) {
        // The top of a short needs no mask.
        if constexpr (sizeof(Level) == 2 && kShift + kBits == 16)
          return as<Ints>(as<Vector<std::uint16_t>>(words) >> kShift);
        return words >> kShift & kMask;
      };
      const Ints levels[] = {piece_of(packed[0]), piece_of(packed[1])};
      unrolled<kRows>([&](auto row) {
        const Ints input = Ints{} + read<std::int32_t>(inputs + row * pitch + (word * kPieces + piece) * kWordBytes);
        unrolled<2>([&](auto v) { sums[row][v] = Dot::add(sums[row][v], levels[v], input); });
      });
    });
  });
}

template <typename Dot, int kBits, typename Level, int kRows>
[[gnu::flatten, gnu::noinline]] void multiply_packed_tile(const PackedPanel panel, const PackedRows rows,
                                                          bool is_first) {
  constexpr int kSixteenBytes = kBits * kVectorBytes;
  constexpr bool kSumsShorts = requires { Dot::widen(Ints{}); };
  const int span = panel.span();
  const std::byte* weights = panel.data;
  const std::byte* headers = rows.data;
  const std::byte* inputs = headers + panel.blocks * (panel.block / span) * sizeof(SpanHeader);
  Floats totals[kRows][2]{};
  for (int block = 0; block < panel.blocks; ++block) {
    const std::byte* const parameters = weights;
    weights += panel.has_zero_points ? 2 * kVectorBytes : kVectorBytes;
    if (is_first) __builtin_prefetch(parameters + kPackedPrefetchBytes, 0, 2);
    for (int done = 0; done < panel.block; done += span, headers += sizeof(SpanHeader)) {
      const auto start = [&](int row, int v) {
        const auto sum = read<std::int32_t>(headers + row * rows.pitch + offsetof(SpanHeader, start));
        return panel.has_zero_points ? panel_zero_points(read<Ints>(parameters + kVectorBytes), v) * sum : Ints{} + sum;
      };
      Ints sums[kRows][2]{};
      if (!kSumsShorts) unrolled<2 * kRows>([&](auto i) { sums[i / 2][i % 2] = start(i / 2, i % 2); });
      const std::byte* const end = inputs + span * sizeof(Level);
      do {
        if (is_first) {
          unrolled<kSixteenBytes / 64>(
              [&](auto line) { __builtin_prefetch(weights + kPackedPrefetchBytes + line * 64, 0, 2); });
        }
        add_sixteen<Dot, kBits, Level>(sums, weights, inputs, rows.pitch);
        weights += kSixteenBytes;
      } while ((inputs += 16 * sizeof(Level)) != end);
      unrolled<2>([&](auto v) {
        const Floats scales = panel_scales(read<Ints>(parameters), v);
        unrolled<kRows>([&](auto row) {
          if constexpr (kSumsShorts) sums[row][v] = Dot::widen(sums[row][v]) + start(row, v);
          totals[row][v] =
              multiply_add(to_floats(sums[row][v]), scales * read<float>(headers + row * rows.pitch), totals[row][v]);
        });
      });
    }
  }
  unrolled<2 * kRows>(
      [&](auto i) { write(rows.sums + i / 2 * rows.sums_pitch + i % 2 * kLanes, totals[i / 2][i % 2]); });
}

/// In tiles of kRows, and what is left in ever lower ones.
template <typename Dot, int kBits, typename Level, int kRows = kPackedTileRows>
void multiply_packed_rows(const PackedPanel& panel, PackedRows rows, bool is_first) {
  for (; rows.count >= kRows;
       rows.count -= kRows, rows.data += kRows * rows.pitch, rows.sums += kRows * rows.sums_pitch)
    multiply_packed_tile<Dot, kBits, Level, kRows>(panel, rows, std::exchange(is_first, false));
  if constexpr (kRows > 1) multiply_packed_rows<Dot, kBits, Level, kRows / 2>(panel, rows, is_first);
}

template <typename Dot, int kBits, typename Level>
constexpr PackedMultiplier::Multiply packed_multiply() {
  if constexpr (std::is_void_v<Dot>) {
    return nullptr;
  } else {
    return [](const PackedPanel& panel, const PackedRows& rows) {
      multiply_packed_rows<Dot, kBits, Level>(panel, rows, true);
    };
  }
}

/// The last two take unsigned levels of 4 and of 8 bits, then signed bytes.
template <typename ShortDot, typename NibbleDot = void, typename ByteDot = void>
constexpr PackedMultiplier packed_multiplier() {
  return {.shorts = {packed_multiply<ShortDot, 4, std::int16_t>(), packed_multiply<ShortDot, 8, std::int16_t>()},
          .bytes = {packed_multiply<NibbleDot, 4, std::int8_t>(), packed_multiply<ByteDot, 8, std::int8_t>()}};
}

}  // namespace
}  // namespace octile::cpu
