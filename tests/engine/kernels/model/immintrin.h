#pragma once

// A software model of the x86 intrinsics that the VNNI and AMX kernels use, written from their definitions in Intel's
// manual. It takes the place of the compiler's header, so that those kernels' sources are tested on any machine.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "core/tensors.h"

using __m128i [[gnu::vector_size(16)]] = long long;
using __m256i [[gnu::vector_size(32)]] = long long;
using __m512i [[gnu::vector_size(64)]] = long long;
using __m256 [[gnu::vector_size(32)]] = float;
using __m512 [[gnu::vector_size(64)]] = float;

namespace x86_model {

template <typename T, typename V>
struct Lanes {
  static constexpr int kCount = sizeof(V) / sizeof(T);
  explicit Lanes(const V& vector) { std::memcpy(at, &vector, sizeof vector); }
  T at[kCount];
};

/// A vector whose i-th element of type T is `element(i)`.
template <typename V, typename T, typename Element>
V tabulate(const Element& element) {
  T elements[sizeof(V) / sizeof(T)];
  for (int i = 0; i < static_cast<int>(sizeof(V) / sizeof(T)); ++i) elements[i] = static_cast<T>(element(i));
  V vector;
  std::memcpy(&vector, elements, sizeof vector);
  return vector;
}

template <typename Result, typename V>
Result to_halves(const V& floats, int /*rounding*/) {
  return tabulate<Result, std::uint16_t>([&](int i) { return octile::float_to_half(floats[i]); });
}

template <typename Result, typename V>
Result from_halves(const V& halves) {
  return tabulate<Result, float>(
      [lanes = Lanes<std::uint16_t, V>(halves)](int i) { return octile::half_to_float(lanes.at[i]); });
}

template <typename T>
T saturated(int value) {
  return static_cast<T>(std::clamp<int>(value, std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
}

template <typename V>
[[gnu::noinline]] V fused_multiply_add(V a, V b, V c) {
  return tabulate<V, float>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}

/// What does not fit becomes the lowest integer.
template <typename Result, typename V>
[[gnu::noinline]] Result round_to_integers(V a) {
  return tabulate<Result, std::int32_t>([&](int i) { return std::abs(a[i]) < 0x1p31F ? std::rint(a[i]) : -0x1p31F; });
}

template <typename Result, typename From, typename To, typename V>
[[gnu::noinline]] Result extend(V a) {
  const Lanes<From, V> from(a);
  return tabulate<Result, To>([&](int i) { return from.at[i]; });
}

/// Within each 128 bits: the elements of `a`, then those of `b`.
template <typename From, typename To, typename V>
[[gnu::noinline]] V pack(V a, V b) {
  constexpr int kHalf = 16 / sizeof(From);
  const Lanes<From, V> sources[] = {Lanes<From, V>(a), Lanes<From, V>(b)};
  return tabulate<V, To>(
      [&](int i) { return saturated<To>(sources[i / kHalf % 2].at[i / (2 * kHalf) * kHalf + i % kHalf]); });
}

template <typename V>
[[gnu::noinline]] V add_saturating(V a, V b) {
  const Lanes<std::int16_t, V> left(a);
  const Lanes<std::int16_t, V> right(b);
  return tabulate<V, std::int16_t>([&](int i) { return saturated<std::int16_t>(left.at[i] + right.at[i]); });
}

/// Adds to each 32-bit sum the products of the elements in its place, wrapping around.
template <typename A, typename B, typename V>
[[gnu::noinline]] V dot(V sums, V a, V b) {
  constexpr int kGroup = 4 / sizeof(A);
  const Lanes<std::uint32_t, V> start(sums);
  const Lanes<A, V> left(a);
  const Lanes<B, V> right(b);
  return tabulate<V, std::uint32_t>([&](int i) {
    std::uint32_t sum = start.at[i];
    for (int j = i * kGroup; j < (i + 1) * kGroup; ++j) sum += left.at[j] * right.at[j];
    return sum;
  });
}

/// Bytes outside the mask are not touched.
inline void copy_masked(void* to, const void* from, std::uint64_t mask, int bytes) {
  for (int i = 0; i < bytes; ++i) {
    if ((mask >> i & 1) != 0) static_cast<char*>(to)[i] = static_cast<const char*>(from)[i];
  }
}

template <typename V>
[[gnu::noinline]] V load_masked(std::uint64_t mask, const void* address) {
  V vector{};
  copy_masked(&vector, address, mask, sizeof vector);
  return vector;
}

template <typename V>
[[gnu::noinline]] void store_masked(void* address, std::uint64_t mask, V vector) {
  copy_masked(address, &vector, mask, sizeof vector);
}

[[gnu::noinline]] inline __m512 permute(__m512i indices, __m512 table) {
  return tabulate<__m512, float>(
      [&, lanes = Lanes<std::int32_t, __m512i>(indices)](int i) { return table[lanes.at[i] & 15]; });
}

struct TileState {
  std::uint8_t shapes[64];  ///< As LDTILECFG reads them; all zero until then.
  __m512i rows[8][16];
};
inline thread_local TileState tiles;

/// Only whole registers are modelled. Like the hardware, it faults on one that has not been configured.
inline __m512i* tile(int index) {
  if (tiles.shapes[0] != 1 || tiles.shapes[16 + 2 * index] != 64 || tiles.shapes[48 + index] != 16) std::abort();
  return tiles.rows[index];
}

}  // namespace x86_model

inline __m128i _mm_loadl_epi64(const void* address) {
  long long low = 0;
  std::memcpy(&low, address, sizeof low);
  return __m128i{low, 0};
}

#define _MM_FROUND_TO_NEAREST_INT 0

#define _mm256_cvtps_ph x86_model::to_halves<__m128i>
#define _mm256_cvtph_ps x86_model::from_halves<__m256>
#define _mm256_fmadd_ps x86_model::fused_multiply_add
#define _mm256_cvtps_epi32 x86_model::round_to_integers<__m256i>
#define _mm256_cvtepi8_epi32 x86_model::extend<__m256i, std::int8_t, std::int32_t>
#define _mm256_cvtepu8_epi32 x86_model::extend<__m256i, std::uint8_t, std::int32_t>
#define _mm256_cvtepi8_epi16 x86_model::extend<__m256i, std::int8_t, std::int16_t>
#define _mm256_cvtepu8_epi16 x86_model::extend<__m256i, std::uint8_t, std::int16_t>
#define _mm256_cvtepi16_epi32 x86_model::extend<__m256i, std::int16_t, std::int32_t>
#define _mm256_adds_epi16 x86_model::add_saturating
#define _mm256_packs_epi32 x86_model::pack<std::int32_t, std::int16_t>
#define _mm256_packus_epi16 x86_model::pack<std::int16_t, std::uint8_t>
#define _mm256_dpwssd_avx_epi32 x86_model::dot<std::int16_t, std::int16_t>
#define _mm256_dpbusd_avx_epi32 x86_model::dot<std::uint8_t, std::int8_t>

#define _mm_maskz_loadu_epi8 x86_model::load_masked<__m128i>
#define _mm256_maskz_loadu_epi8 x86_model::load_masked<__m256i>
#define _mm512_maskz_loadu_epi8 x86_model::load_masked<__m512i>
#define _mm_mask_storeu_epi8 x86_model::store_masked
#define _mm256_mask_storeu_epi8 x86_model::store_masked
#define _mm512_mask_storeu_epi8 x86_model::store_masked

#define _mm512_cvtps_ph x86_model::to_halves<__m256i>
#define _mm512_cvtph_ps x86_model::from_halves<__m512>
#define _mm512_permutexvar_ps x86_model::permute
#define _mm512_fmadd_ps x86_model::fused_multiply_add
#define _mm512_cvtps_epi32 x86_model::round_to_integers<__m512i>
#define _mm512_cvtepi8_epi32 x86_model::extend<__m512i, std::int8_t, std::int32_t>
#define _mm512_cvtepu8_epi32 x86_model::extend<__m512i, std::uint8_t, std::int32_t>
#define _mm512_cvtepi8_epi16 x86_model::extend<__m512i, std::int8_t, std::int16_t>
#define _mm512_cvtepu8_epi16 x86_model::extend<__m512i, std::uint8_t, std::int16_t>
#define _mm512_cvtepi16_epi32 x86_model::extend<__m512i, std::int16_t, std::int32_t>
#define _mm512_adds_epi16 x86_model::add_saturating
#define _mm512_packs_epi32 x86_model::pack<std::int32_t, std::int16_t>
#define _mm512_packus_epi16 x86_model::pack<std::int16_t, std::uint8_t>
#define _mm512_dpwssd_epi32 x86_model::dot<std::int16_t, std::int16_t>
#define _mm512_dpbusd_epi32 x86_model::dot<std::uint8_t, std::int8_t>

inline void _tile_loadconfig(const void* shapes) { std::memcpy(x86_model::tiles.shapes, shapes, 64); }
inline void _tile_storeconfig(void* shapes) { std::memcpy(shapes, x86_model::tiles.shapes, 64); }

inline void _tile_loadd(int index, const void* address, std::int64_t pitch) {
  for (int row = 0; row < 16; ++row) {
    std::memcpy(x86_model::tile(index) + row, static_cast<const char*>(address) + row * pitch, 64);
  }
}

inline void _tile_stored(int index, void* address, std::int64_t pitch) {
  for (int row = 0; row < 16; ++row) {
    std::memcpy(static_cast<char*>(address) + row * pitch, x86_model::tile(index) + row, 64);
  }
}

/// sums[m][n] += the unsigned bytes of a[m][k] times the signed bytes of b[k][n], for 32-bit elements k.
inline void _tile_dpbusd(int sums, int a, int b) {
  using namespace x86_model;
  for (int m = 0; m < 16; ++m) {
    const Lanes<std::uint32_t, __m512i> words(tile(a)[m]);
    for (int k = 0; k < 16; ++k) {
      const auto repeated = tabulate<__m512i, std::uint32_t>([&](int) { return words.at[k]; });
      tile(sums)[m] = dot<std::uint8_t, std::int8_t>(tile(sums)[m], repeated, tile(b)[k]);
    }
  }
}

/// The same for pairs of BF16 numbers, summed in FP32.
inline void _tile_dpbf16ps(int sums, int a, int b) {
  using namespace x86_model;
  const auto product = [](std::uint32_t left, std::uint32_t right) {
    return std::bit_cast<float>(left & 0xFFFF0000) * std::bit_cast<float>(right & 0xFFFF0000);
  };
  for (int m = 0; m < 16; ++m) {
    const Lanes<std::uint32_t, __m512i> left(tile(a)[m]);
    for (int k = 0; k < 16; ++k) {
      const Lanes<float, __m512i> start(tile(sums)[m]);
      const Lanes<std::uint32_t, __m512i> right(tile(b)[k]);
      tile(sums)[m] = tabulate<__m512i, float>([&](int n) {
        return start.at[n] + product(left.at[k] << 16, right.at[n] << 16) + product(left.at[k], right.at[n]);
      });
    }
  }
}
