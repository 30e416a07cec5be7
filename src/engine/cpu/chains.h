#pragma once

// Exact products with AVX2's saturating byte multiplication, and with most additions in 16 bits.
//
// vpmaddubsw multiplies four unsigned bytes by a word of four signed ones and leaves two 16-bit sums. The unsigned
// bytes are at most 255, so a 16-bit sum cannot overflow while the positive bytes that went into it add up to at most
// 128, and the negative ones to at least -128. Most values of a trained model are far below their maximum, so a few
// words can share their 16-bit sums. Such a set is a chain. A word that is too large even on its own is split into two
// halves.

#include <array>
#include <bit>
#include <cstdint>

#include "engine/cpu/kernel_set.h"

namespace octile::cpu {

using Word = std::array<std::int8_t, kWordBytes>;

/// Four 16-bit fields: the sums of the positive bytes in each half of a word, then those of the negative bytes.
using Load = std::uint64_t;

inline Load load_of(Word word) {
  constexpr Load kEvenBytes = 0x00FF'00FF'00FF'00FF;
  const auto bytes = std::bit_cast<std::uint32_t>(word);
  const std::uint32_t signs = bytes >> 7 & 0x0101'0101;
  const std::uint32_t negative = signs * 0xFF;
  const Load magnitudes = (bytes & ~negative) | Load{(~bytes & negative) + signs} << 32;
  return (magnitudes & kEvenBytes) + (magnitudes >> 8 & kEvenBytes);
}

inline int field_of(Load load, int index) { return static_cast<int>(load >> (16 * index) & 0xFFFF); }

/// Whether every field is at most 128: adding this constant carries a larger one into its top bit.
inline bool is_safe(Load load) { return ((load + 0x7F7F'7F7F'7F7F'7F7F) & 0x8000'8000'8000'8000) == 0; }

/// Takes half of each byte out of `word`, and returns that. Both are then safe.
inline Word split_off_half(Word& word) {
  Word half;
  for (int i = 0; i < kWordBytes; ++i) {
    half[i] = static_cast<std::int8_t>(word[i] / 2);
    word[i] = static_cast<std::int8_t>(word[i] - half[i]);
  }
  return half;
}

constexpr int kLinkBytes = kWordBytes + sizeof(std::uint16_t);

/// For one vector of sums, as measured on Zen 3: widening them costs half as much as a link.
constexpr double chain_cycles(int length) { return 0.36 + 0.72 * length; }

}  // namespace octile::cpu
