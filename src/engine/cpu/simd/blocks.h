#pragma once

// Conversions between operands and working memory.

#include "core/tensors.h"
#include "engine/cpu/kernel_set.h"
#include "engine/cpu/simd/vectors.h"

namespace octile::cpu {
namespace {

/// A block whose rows follow one another on both sides is one long row.
inline Block joined(Block block, std::int64_t pitch) {
  if (pitch == block.columns && block.row_stride == block.columns * block.column_stride) {
    block.columns *= block.rows;
    block.rows = 1;
  }
  return block;
}

/// Converts a block to rows that are `pitch` apart, kWidth elements at a time by `many(from, to)` where that reads
/// nothing past the block's end, and by `one(element)` elsewhere.
template <typename From, int kWidth, typename To, typename Many, typename One>
void convert_rows(const Block& source, To* to, std::int64_t pitch, Many many, One one) {
  const Block block = joined(source, pitch);
  const auto* from = reinterpret_cast<const From*>(block.data);
  const From* const end = from + (block.rows - 1) * block.row_stride + block.columns;
  if (block.column_stride == 1 && block.columns >= kWidth) {
    // The last vector of a row overlaps the one before it.
    const std::int64_t last = block.columns - kWidth;
    for (std::int64_t row = 0; row < block.rows; ++row, from += block.row_stride, to += pitch) {
      std::int64_t i = 0;
      for (; i + kWidth < last; i += 2 * kWidth) {
        many(from + i, to + i);
        many(from + i + kWidth, to + i + kWidth);
      }
      if (i < last) many(from + i, to + i);
      many(from + last, to + last);
    }
    return;
  }
  std::int64_t row = 0;
  if constexpr (sizeof(From) == 1 && kWidth == 16) {
    // Four pixels of an image at a time.
    const bool colours = block.columns == 3 && block.column_stride == 1 && block.row_stride == 4 && pitch == 3;
    for (; colours && row + 4 < block.rows; row += 4, from += 16, to += 12) {
      const auto pixels = read<Vector<From, 16>>(from);
      const auto dense = __builtin_shufflevector(pixels, pixels, 0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0);
      many(reinterpret_cast<const From*>(&dense), to);
    }
  }
  for (; row < block.rows; ++row, from += block.row_stride, to += pitch) {
    if (block.column_stride == 1 && end - from >= kWidth) {
      many(from, to);
    } else if (block.column_stride == 0) {
      const auto repeated = one(*from) - Vector<To>{};
      for (std::int64_t i = 0; i < block.columns; i += kVectorBytes / sizeof(To)) write(to + i, repeated);
    } else {
      for (std::int64_t i = 0; i < block.columns; ++i) to[i] = one(from[i * block.column_stride]);
    }
  }
}

template <typename T, bool kScaled>
void load_levels(const Block& block, float* values, std::int64_t pitch) {
  const int zero_point = block.grid.zero_point;
  const float scale = kScaled ? block.grid.scale : 1.0F;
  convert_rows<T, kLanes>(
      block, values, pitch,
      [=](const T* from, float* to) { write(to, to_floats(widen<T>(from) - zero_point) * (kScaled ? scale : 1.0F)); },
      [=](T level) { return static_cast<float>(level - zero_point) * scale; });
}

/// For floats whose columns are contiguous. The last square in each direction overlaps the one before it.
inline void load_turned(const Block& source, float* values, std::int64_t pitch) {
  const Block block = source;
  for (std::int64_t next_column = 0; next_column < block.columns; next_column += kLanes) {
    const std::int64_t column = std::max<std::int64_t>(std::min(next_column, block.columns - kLanes), 0);
    for (std::int64_t next_row = 0; next_row < block.rows; next_row += kLanes) {
      const std::int64_t row = std::min(next_row, block.rows - kLanes);
      const float* const first = reinterpret_cast<const float*>(block.data) + row;
      Floats square[kLanes];
      unrolled<kLanes>([&](auto i) {
        square[i] = read<Floats>(first + std::min(column + i, block.columns - 1) * block.column_stride);
      });
      transpose(square);
      unrolled<kLanes>([&](auto i) { write(values + (row + i) * pitch + column, square[i]); });
    }
  }
}

/// From three planes of floats to pixels without gaps. The last vectors overlap those before them.
inline void load_colours(const Block& source, float* values) {
  const Block block = source;
  for (std::int64_t next = 0; next < block.rows; next += kLanes) {
    const std::int64_t pixel = std::min(next, block.rows - kLanes);
    const auto plane = [&](int i) {
      return read<Floats>(reinterpret_cast<const float*>(block.data) + i * block.column_stride + pixel);
    };
    unrolled<3>([&](auto v) {
      constexpr int kFirst = v * kLanes;
      const Floats two =
          shuffled(plane(0), plane(1), [](int lane) { return (kFirst + lane) / 3 + (kFirst + lane) % 3 % 2 * kLanes; });
      write(values + 3 * pixel + kFirst, shuffled(two, plane(2), [](int lane) {
              return (kFirst + lane) % 3 == 2 ? kLanes + (kFirst + lane) / 3 : lane;
            }));
    });
  }
}

inline void load(const Block& block, float* values, std::int64_t pitch) {
  if (block.type == DataType::UInt8) return load_levels<std::uint8_t, true>(block, values, pitch);
  if (block.type == DataType::Int8) return load_levels<std::int8_t, true>(block, values, pitch);
  if (block.type == DataType::Float16) {
    return convert_rows<std::uint16_t, kLanes>(
        block, values, pitch, [](const std::uint16_t* from, float* to) { write(to, from_halves(read<Halves>(from))); },
        half_to_float);
  }
  if (block.row_stride == 1 && block.column_stride > 1 && block.rows >= kLanes) {
    if (pitch >= kLanes) return load_turned(block, values, pitch);
    if (pitch == 3 && block.columns == 3) return load_colours(block, values);
  }
  convert_rows<float, kLanes>(
      block, values, pitch, [](const float* from, float* to) { write(to, read<Floats>(from)); },
      [](float value) { return value; });
}

template <typename T>
void stage_shorts(const Block& block, std::int16_t* staged, std::int64_t pitch) {
  const auto zero_point = static_cast<std::int16_t>(block.grid.zero_point);
  convert_rows<T, 2 * kLanes>(
      block, staged, pitch, [=](const T* from, std::int16_t* to) { write(to, widen_to_shorts<T>(from) - zero_point); },
      [=](T level) { return static_cast<std::int16_t>(level - zero_point); });
}

inline void round_to_shorts(const Block& block, std::int16_t* staged, std::int64_t pitch) {
  const auto levels = [inverse = splat(1 / block.grid.scale)](Floats x) {
    return as<Shorts>(round_to_ints(clamped(x * inverse, INT16_MIN, INT16_MAX)));
  };
  const auto many = [=](const float* from, std::int16_t* to) {
    [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      write(to, __builtin_shufflevector(levels(read<Floats>(from)), levels(read<Floats>(from + kLanes)), 2 * kLane...));
    }(std::make_integer_sequence<int, 2 * kLanes>{});
  };
  convert_rows<float, 2 * kLanes>(block, staged, pitch, many, [=](float x) { return levels(splat(x))[0]; });
}

template <int kWidth>
void stage_bytes(const Block& block, std::uint8_t* staged, std::int64_t pitch) {
  const std::uint8_t flip = block.type == DataType::Int8 ? 0x80 : 0;
  convert_rows<std::uint8_t, kWidth>(
      block, staged, pitch,
      [=](const std::uint8_t* from, std::uint8_t* to) { write(to, read<Vector<std::uint8_t, kWidth>>(from) ^ flip); },
      [=](std::uint8_t level) { return static_cast<std::uint8_t>(level ^ flip); });
}

inline void stage(const Block& block, Element element, std::byte* staged, std::int64_t pitch) {
  const bool is_signed = block.type == DataType::Int8;
  if (element == Element::Byte) {
    auto* const bytes = reinterpret_cast<std::uint8_t*>(staged);
    if (joined(block, pitch).columns < kVectorBytes) return stage_bytes<16>(block, bytes, pitch);
    stage_bytes<kVectorBytes>(block, bytes, pitch);
  } else if (element == Element::Short) {
    const auto copy = block.type == DataType::Float32 ? round_to_shorts
                      : is_signed                     ? stage_shorts<std::int8_t>
                                                      : stage_shorts<std::uint8_t>;
    copy(block, reinterpret_cast<std::int16_t*>(staged), pitch);
  } else if (is_signed || block.type == DataType::UInt8) {
    const auto copy = is_signed ? load_levels<std::int8_t, false> : load_levels<std::uint8_t, false>;
    copy(block, reinterpret_cast<float*>(staged), pitch);
  } else {
    load(block, reinterpret_cast<float*>(staged), pitch);
  }
}

/// Writes a block from rows that are `pitch` apart. `convert(values, count)` makes a vector of at least `count`
/// elements.
template <typename To, typename Convert>
void store_rows(const float* values, std::int64_t pitch, const Block& target, Convert convert) {
  constexpr std::int64_t kBytes = sizeof(convert(values, 0));
  constexpr std::int64_t kWidth = kBytes / sizeof(To);
  const Block block = joined(target, pitch);
  auto* to = reinterpret_cast<To*>(block.data);
  for (std::int64_t row = 0; row < block.rows; ++row, to += block.row_stride, values += pitch) {
    for (std::int64_t i = 0; i < block.columns; i += kWidth) {
      const int count = static_cast<int>(std::min(kWidth, block.columns - i));
      const auto vector = convert(values + i, count);
      if (block.column_stride == 1) {
        count == kWidth ? write(to + i, vector) : write_some(to + i, vector, count * sizeof(To));
        continue;
      }
      To elements[kVectorBytes / sizeof(To)];
      write(elements, vector);
#pragma GCC unroll 4
      for (int j = 0; j < count; ++j) to[(i + j) * block.column_stride] = elements[j];
    }
  }
}

/// A true quotient, as in ONNX: a product with the reciprocal alone would break some ties the other way. Only those up
/// to 512 are right.
inline auto divider(float scale) {
  return [=, inverse = splat(1 / scale)](Floats x) {
    if constexpr (kLanes < 16) return x / scale;  // Only the widest vectors divide slowly.
    const Floats estimate = at_most(x * inverse, splat(512));
    return multiply_add(multiply_add(estimate, splat(-scale), x), inverse, estimate);
  };
}

inline void store(const float* values, std::int64_t pitch, const Block& block) {
  if (block.type == DataType::Float32) {
    return store_rows<float>(values, pitch, block, [](const float* from, int) { return read<Floats>(from); });
  }
  if (block.type == DataType::Float16) {
    return store_rows<std::uint16_t>(values, pitch, block,
                                     [](const float* from, int) { return to_halves(read<Floats>(from)); });
  }
  const std::uint8_t flip = block.type == DataType::Int8 ? 0x80 : 0;
  const Shorts zero_point = splat_shorts(block.grid.zero_point + flip);
  const auto quotient = divider(block.grid.scale);
  store_rows<std::uint8_t>(values, pitch, block, [=](const float* from, int count) {
    const auto levels = [&](int at) {
      return at < count ? round_to_ints(at_most(quotient(read<Floats>(from + at)), splat(512))) : Ints{};
    };
    return narrow(levels(0), levels(kLanes), levels(2 * kLanes), levels(3 * kLanes), zero_point) ^ flip;
  });
}

inline void store_colours(const float* values, std::int64_t pitch, const Block& block) {
  const Grid grid = block.grid;
  const auto lowest = static_cast<float>((block.type == DataType::Int8 ? -128 : 0) - grid.zero_point);
  const auto quotient = divider(grid.scale);
  Block rest = block;
  // The last pixel is left to `store`, because its fourth byte may not exist.
  for (; rest.columns > kLanes; rest.columns -= kLanes, rest.data += kVectorBytes, values += kLanes) {
    Ints pixels = read<Ints>(rest.data) >> 24 << 24;
    unrolled<3>([&](auto row) {
      const Floats steps = quotient(read<Floats>(values + row * pitch));
      const Ints levels = round_to_ints(at_most(at_least(splat(lowest), steps), splat(lowest + 255)));
      pixels |= ((levels + grid.zero_point) & 0xFF) << (8 * row);
    });
    write(rest.data, pixels);
  }
  Floats last[3];
  unrolled<3>([&](auto row) { last[row] = read_some<Floats>(values + row * pitch, rest.columns * kWordBytes); });
  store(reinterpret_cast<const float*>(last), kLanes, rest);
}

/// Calls `copy(from, to, column, is_last)` with the starts of each row, for pieces of eight columns. The last piece of
/// a row overlaps the one before it.
template <typename Copy>
void copy_in_eights(const Block& source, const Block& target, Copy copy) {
  const auto of_type = [&]<typename T>(T /*element*/) {
    const Block from = source;  // Copies that the stores cannot alias.
    const Block to = target;
    for (std::int64_t row = 0; row < from.rows; ++row) {
      const T* const first = reinterpret_cast<const T*>(from.data) + row * from.row_stride;
      T* const result = reinterpret_cast<T*>(to.data) + row * to.row_stride;
      for (std::int64_t column = 0; column < from.columns - 8; column += 8)
        copy(first, result, column, std::false_type{});
      copy(first, result, from.columns - 8, std::true_type{});
    }
  };
  source.type == DataType::Float32 ? of_type(float{}) : of_type(std::uint8_t{});
}

inline void copy_every_other(const Block& source, const Block& target) {
  copy_in_eights(source, target, []<typename T>(const T* from, T* to, std::int64_t column, auto is_last) {
    // Nothing after the last element may be read.
    constexpr int kBack = is_last ? 1 : 0;
    Vector<T, 16> pairs;
    std::memcpy(&pairs, from + 2 * column - kBack, sizeof pairs);
    const auto singles = __builtin_shufflevector(pairs, pairs, kBack, 2 + kBack, 4 + kBack, 6 + kBack, 8 + kBack,
                                                 10 + kBack, 12 + kBack, 14 + kBack);
    std::memcpy(to + column, &singles, sizeof singles);
  });
}

inline void interleave(const Block& source, std::int64_t partner, const Block& target) {
  copy_in_eights(source, target, [=]<typename T>(const T* from, T* to, std::int64_t column, bool /*is_last*/) {
    Vector<T, 8> runs[2];
    unrolled<2>([&](auto i) { std::memcpy(&runs[i], from + column + i * partner, sizeof runs[i]); });
    const auto pairs = __builtin_shufflevector(runs[0], runs[1], 0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15);
    std::memcpy(to + 2 * column, &pairs, sizeof pairs);
  });
}

}  // namespace
}  // namespace octile::cpu
