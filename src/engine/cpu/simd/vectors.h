#pragma once

// The vector types of one instruction set, and the few operations that the compiler's operators do not cover.
//
// The headers of this folder are compiled once for each value of OCTILE_VECTOR_BYTES: 16 (portable), 32 (AVX2) and 64
// (AVX-512). All that they define has internal linkage, so that the linker cannot pick a copy with instructions that
// the machine lacks. For the same reason they use nothing from the standard library that is too large to be inlined.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if OCTILE_VECTOR_BYTES > 16
#include <immintrin.h>
#else
#include "core/tensors.h"
#endif

namespace octile::cpu {
namespace {

inline constexpr int kVectorBytes = OCTILE_VECTOR_BYTES;
inline constexpr int kLanes = kVectorBytes / 4;

template <typename T, int kCount>
struct VectorOf {
  using Type [[gnu::vector_size(kCount * sizeof(T))]] = T;
};
template <typename T, int kCount = kVectorBytes / sizeof(T)>
using Vector = typename VectorOf<T, kCount>::Type;

using Floats = Vector<float>;
using Ints = Vector<std::int32_t>;
using Shorts = Vector<std::int16_t>;
using Bytes = Vector<std::uint8_t>;
using Halves = Vector<std::uint16_t, kLanes>;

template <typename V>
V read(const void* address) {
  V vector;
  std::memcpy(&vector, address, sizeof vector);
  return vector;
}

template <typename V>
void write(void* address, V vector) {
  std::memcpy(address, &vector, sizeof vector);
}

template <typename To, typename From>
To as(From vector) {
  return __builtin_bit_cast(To, vector);
}

inline Floats splat(float value) { return value - Floats{}; }
inline Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

/// Both return `value` if it is a NaN.
template <typename V>
V at_least(V value, V bound) {
  return bound > value ? bound : value;
}
template <typename V>
V at_most(V value, V bound) {
  return bound < value ? bound : value;
}

inline Floats clamped(Floats x, float low, float high) { return at_most(at_least(x, splat(low)), splat(high)); }

/// Calls `body` with each integral constant below kCount, so that arrays of vectors stay in registers.
template <int kCount, typename Body>
[[gnu::always_inline]] inline void unrolled(const Body& body) {
  if constexpr (kCount > 0) {
    unrolled<kCount - 1>(body);
    body(std::integral_constant<int, kCount - 1>{});
  }
}

/// Lane i is lane `source(i)` of `a` followed by `b`.
template <typename Source>
[[gnu::always_inline]] inline Floats shuffled(Floats a, Floats b, Source /*source*/) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(a, b, Source{}(kLane)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

inline Ints lane_numbers() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Ints{kLane...};
  }(std::make_integer_sequence<int, kLanes>{});
}

/// Transposes a square, by exchanging the corners of ever smaller squares.
template <int kSide = kLanes / 2>
[[gnu::always_inline]] inline void transpose(Floats (&rows)[kLanes]) {
  unrolled<kLanes>([&](auto row) {
    if constexpr ((row & kSide) == 0) {
      const Floats upper = rows[row];
      const Floats lower = rows[row + kSide];
      rows[row] = shuffled(upper, lower, [](int lane) { return (lane & kSide) == 0 ? lane : kLanes + lane - kSide; });
      rows[row + kSide] =
          shuffled(upper, lower, [](int lane) { return (lane & kSide) == 0 ? lane + kSide : kLanes + lane; });
    }
  });
  if constexpr (kSide > 1) transpose<kSide / 2>(rows);
}

// Each instruction set defines:
//   multiply_add(a, b, c)   a * b + c, fused where the machine can.
//   round_to_ints(x)        To nearest, ties to even. Below -2^22 any large negative number; above 2^22 undefined.
//   widen<T>(address)       One vector of Ints from 8-bit values; widen_to_shorts likewise.
//   widen_shorts(address)   One vector of Ints from signed 16-bit values.
//   to_halves(x)            To nearest, ties to even; from_halves is the way back.
//   narrow(a, b, c, d, z)   All their lanes in order, plus z, saturated to unsigned bytes. Unless kShifted, z is 0.

#if OCTILE_VECTOR_BYTES == 64

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Ints round_to_ints(Floats x) { return as<Ints>(_mm512_cvtps_epi32(x)); }
inline Halves to_halves(Floats x) { return as<Halves>(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
inline Floats from_halves(Halves x) { return _mm512_cvtph_ps(as<__m256i>(x)); }

template <typename T>
Ints widen(const void* address) {
  const auto bytes = read<__m128i>(address);
  return as<Ints>(std::is_signed_v<T> ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
}

template <typename T>
Shorts widen_to_shorts(const void* address) {
  const auto bytes = read<__m256i>(address);
  return as<Shorts>(std::is_signed_v<T> ? _mm512_cvtepi8_epi16(bytes) : _mm512_cvtepu8_epi16(bytes));
}

inline Ints widen_shorts(const void* address) { return as<Ints>(_mm512_cvtepi16_epi32(read<__m256i>(address))); }

template <bool kShifted = true>
Bytes narrow(Ints a, Ints b, Ints c, Ints d, Shorts zero_point) {
  const auto pair = [&](Ints x, Ints y) {
    const auto shorts = _mm512_packs_epi32(as<__m512i>(x), as<__m512i>(y));
    return kShifted ? _mm512_adds_epi16(shorts, as<__m512i>(zero_point)) : shorts;
  };
  const auto mixed = as<Ints>(_mm512_packus_epi16(pair(a, b), pair(c, d)));
  return as<Bytes>(__builtin_shufflevector(mixed, mixed, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
}

#elif OCTILE_VECTOR_BYTES == 32

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Ints round_to_ints(Floats x) { return as<Ints>(_mm256_cvtps_epi32(x)); }
inline Halves to_halves(Floats x) { return as<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
inline Floats from_halves(Halves x) { return _mm256_cvtph_ps(as<__m128i>(x)); }

template <typename T>
Ints widen(const void* address) {
  const __m128i bytes = _mm_loadl_epi64(static_cast<const __m128i*>(address));
  return as<Ints>(std::is_signed_v<T> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
}

template <typename T>
Shorts widen_to_shorts(const void* address) {
  const auto bytes = read<__m128i>(address);
  return as<Shorts>(std::is_signed_v<T> ? _mm256_cvtepi8_epi16(bytes) : _mm256_cvtepu8_epi16(bytes));
}

inline Ints widen_shorts(const void* address) { return as<Ints>(_mm256_cvtepi16_epi32(read<__m128i>(address))); }

template <bool kShifted = true>
Bytes narrow(Ints a, Ints b, Ints c, Ints d, Shorts zero_point) {
  const auto pair = [&](Ints x, Ints y) {
    const auto shorts = _mm256_packs_epi32(as<__m256i>(x), as<__m256i>(y));
    return kShifted ? _mm256_adds_epi16(shorts, as<__m256i>(zero_point)) : shorts;
  };
  const auto mixed = as<Ints>(_mm256_packus_epi16(pair(a, b), pair(c, d)));
  return as<Bytes>(__builtin_shufflevector(mixed, mixed, 0, 4, 1, 5, 2, 6, 3, 7));
}

#else

inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
inline Halves to_halves(Floats x) {
  return Halves{float_to_half(x[0]), float_to_half(x[1]), float_to_half(x[2]), float_to_half(x[3])};
}
inline Floats from_halves(Halves x) {
  return Floats{half_to_float(x[0]), half_to_float(x[1]), half_to_float(x[2]), half_to_float(x[3])};
}

/// Floats near 1.5 * 2^23 are one apart, so adding that number rounds.
inline Ints round_to_ints(Floats x) {
  const Floats shift = splat(0x1.8p23F);
  return as<Ints>(at_least(x, splat(-0x1p22F)) + shift) - as<Ints>(shift);
}

template <typename T>
Ints widen(const void* address) {
  return __builtin_convertvector(__builtin_convertvector(read<Vector<T, 4>>(address), Vector<std::int16_t, 4>), Ints);
}

template <typename T>
Shorts widen_to_shorts(const void* address) {
  return __builtin_convertvector(read<Vector<T, 8>>(address), Shorts);
}

inline Ints widen_shorts(const void* address) {
  return __builtin_convertvector(read<Vector<std::int16_t, 4>>(address), Ints);
}

template <bool kShifted = true>
Bytes narrow(Ints a, Ints b, Ints c, Ints d, Shorts zero_point) {
  const auto pair = [&](Ints x, Ints y) {
    const auto levels = [&](Ints v) { return as<Shorts>(at_most(at_least(v + zero_point[0], Ints{}), Ints{} + 255)); };
    return as<Bytes>(__builtin_shufflevector(levels(x), levels(y), 0, 2, 4, 6, 8, 10, 12, 14));
  };
  return __builtin_shufflevector(pair(a, b), pair(c, d), 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
}

#endif

inline Shorts splat_shorts(int value) { return Shorts{} + static_cast<std::int16_t>(value); }
inline Bytes splat_bytes(int value) { return Bytes{} + static_cast<std::uint8_t>(value); }

/// Copies fewer than kLimit bytes without a call.
template <int kLimit>
void copy_few(void* to, const void* from, int count) {
  int done = 0;
  unrolled<6>([&](auto step) {
    constexpr int kPiece = 32 >> step;
    if (kPiece >= kLimit || (count & kPiece) == 0) return;
    std::memcpy(static_cast<char*>(to) + done, static_cast<const char*>(from) + done, kPiece);
    done += kPiece;
  });
}

/// The first `count` bytes of a vector, which is at least one and may be all. Nothing after them is touched.
template <typename V>
V read_some(const void* address, int count) {
#if OCTILE_VECTOR_BYTES == 64
  const std::uint64_t mask = ~std::uint64_t{0} >> (64 - count);
  if constexpr (sizeof(V) == 16) {
    return as<V>(_mm_maskz_loadu_epi8(mask, address));
  } else if constexpr (sizeof(V) == 32) {
    return as<V>(_mm256_maskz_loadu_epi8(mask, address));
  } else {
    return as<V>(_mm512_maskz_loadu_epi8(mask, address));
  }
#else
  if (count == sizeof(V)) return read<V>(address);
  V vector{};
  copy_few<sizeof(V)>(&vector, address, count);
  return vector;
#endif
}

template <typename V>
void write_some(void* address, V vector, int count) {
#if OCTILE_VECTOR_BYTES == 64
  const std::uint64_t mask = ~std::uint64_t{0} >> (64 - count);
  if constexpr (sizeof(V) == 16) {
    _mm_mask_storeu_epi8(address, mask, as<__m128i>(vector));
  } else if constexpr (sizeof(V) == 32) {
    _mm256_mask_storeu_epi8(address, mask, as<__m256i>(vector));
  } else {
    _mm512_mask_storeu_epi8(address, mask, as<__m512i>(vector));
  }
#else
  count == sizeof(V) ? write(address, vector) : copy_few<sizeof(V)>(address, &vector, count);
#endif
}

/// Like `widen`, but reads only `count` values if that is less than a vector.
template <typename T>
Ints widen_some(const void* address, int count) {
  if (__builtin_constant_p(count) && count >= kLanes) return widen<T>(address);
  const auto few = read_some<Vector<T, kLanes>>(address, std::min(count, kLanes));
  return widen<T>(&few);
}

/// Bytes `kIndex * kCount` onwards.
template <int kCount, int kIndex>
Vector<std::uint8_t, kCount> piece_of(Bytes bytes) {
  return [&]<int... kByte>(std::integer_sequence<int, kByte...>) {
    return __builtin_shufflevector(bytes, bytes, kIndex * kCount + kByte...);
  }(std::make_integer_sequence<int, kCount>{});
}

}  // namespace
}  // namespace octile::cpu
