#pragma once

// How the levels of a grid are stored.

#include <array>
#include <stdexcept>
#include <string>
#include <string_view>

#include "core/tensors.h"

namespace octile {

struct Storage {
  DataType type = DataType::Int8;
  std::string_view name;  ///< In a Plan.
  int bits = 8;
  bool is_signed = true;
};

/// The integers first, from the narrowest.
inline constexpr std::array kStorages{
    Storage{DataType::Int8, "int8", 8, true},      Storage{DataType::UInt8, "uint8", 8, false},
    Storage{DataType::Int16, "int16", 16, true},   Storage{DataType::UInt16, "uint16", 16, false},
    Storage{DataType::Float8E4M3, "fp8", 8, true},
};

/// Of the activations for which 8 are too few.
constexpr int kWideBits = 16;
/// Of activations that stay in float.
constexpr int kFloatBits = 32;

struct Format {
  DataType type = DataType::Int8;  ///< One of `kStorages`.
  int bits = 8;                    ///< With fewer than the type has, only the levels of so many are used.

  [[nodiscard]] constexpr const Storage& storage() const {
    for (const Storage& row : kStorages) {
      if (row.type == type) return row;
    }
    throw std::logic_error("a grid has a type that stores no levels");
  }
  [[nodiscard]] constexpr bool is_signed() const { return storage().is_signed; }
  [[nodiscard]] constexpr bool is_narrowed() const { return bits < storage().bits; }
  [[nodiscard]] constexpr bool is_wide() const { return storage().bits == kWideBits; }
  /// Its levels are not evenly spaced.
  [[nodiscard]] constexpr bool is_float8() const { return type == DataType::Float8E4M3; }
  [[nodiscard]] constexpr int lowest() const {
    return is_float8() ? -static_cast<int>(kLargestFloat8) : is_signed() ? -(1 << (bits - 1)) : 0;
  }
  [[nodiscard]] constexpr int highest() const { return is_float8() ? -lowest() : lowest() + (1 << bits) - 1; }
  /// "int8", or "uint4" for a narrowed one.
  [[nodiscard]] std::string name() const {
    return (is_float8() ? "fp" : is_signed() ? "int" : "uint") + std::to_string(bits);
  }
  bool operator==(const Format&) const = default;
};

/// In the narrowest type that holds so many bits.
constexpr Format format_for(bool is_signed, int bits = 8) {
  for (const Storage& row : kStorages) {
    if (row.is_signed == is_signed && row.bits >= bits) return {row.type, bits};
  }
  throw std::logic_error("no type stores so many bits");
}

}  // namespace octile
