// The inner loops of ../chained.cpp and ../input_chains.cpp.
//
// Tile      One filter by up to eight vectors of pixels. A chain's words stay in registers while it visits them all.
// Cost      A chain of n words takes 2n + 1 instructions for 32n products. Widened operands take 4n, and the usual
//           saturating sequence 3n.

#define OCTILE_VECTOR_BYTES 32
#include "engine/cpu/kernel_set.h"
#include "engine/cpu/simd/vectors.h"

namespace octile::cpu {
namespace {

static_assert(kLanes == kChainLanes);

/// Only with kStreams does a chain prefetch more than one line.
template <int kLength, int kVectors, bool kStreams = false>
[[gnu::flatten]] const std::byte* multiply_filters(const ChainedProduct& work) {
  constexpr int kChainBytes = kLength * (kWordBytes + sizeof(std::uint16_t));
  const ChainedProduct product = work;
  const __m256i ones = _mm256_set1_epi16(1);
  const std::byte* chain = product.chains;
  const std::byte* ahead = product.prefetch;
  std::int32_t* output = product.sums;
  for (int filter = 0; filter < product.filters; ++filter, output += product.sums_pitch) {
    for (std::int64_t at = 0; at < product.upcoming.bytes; at += kMaxVectorBytes) {
      __builtin_prefetch(product.upcoming.first + filter * product.upcoming.pitch + at, 0, 2);
    }
    Ints sums[kVectors];
    if (product.initial != nullptr) {
      unrolled<kVectors>([&](auto v) { sums[v] = Ints{} + product.initial[filter]; });
    } else {
      unrolled<kVectors>([&](auto v) { sums[v] = read<Ints>(output + v * kLanes); });
    }
    const int count = read<std::uint16_t>(chain);
    chain += sizeof(std::uint16_t);
    for (const std::byte* const end = chain + count * kChainBytes; chain != end; chain += kChainBytes) {
      __builtin_prefetch(ahead);
      for (std::int64_t at = kMaxVectorBytes; kStreams && at < product.prefetch_step; at += kMaxVectorBytes)
        __builtin_prefetch(ahead + at);
      ahead += product.prefetch_step;
      __m256i words[kLength];
      const std::byte* inputs[kLength];
      unrolled<kLength>([&](auto link) {
        words[link] = _mm256_set1_epi32(read<std::int32_t>(chain + link * kWordBytes));
        inputs[link] = product.tile + read<std::uint16_t>(chain + kLength * kWordBytes + link * sizeof(std::uint16_t));
      });
      unrolled<kVectors>([&](auto v) {
        Shorts partial{};
        unrolled<kLength>([&](auto link) {
          partial += as<Shorts>(_mm256_maddubs_epi16(read<__m256i>(inputs[link] + v * kVectorBytes), words[link]));
        });
        sums[v] += as<Ints>(_mm256_madd_epi16(as<__m256i>(partial), ones));
      });
    }
    unrolled<kVectors>([&](auto v) { write(output + v * kLanes, sums[v]); });
  }
  return chain;
}

const std::byte* multiply(const ChainedProduct& product) {
  const int vectors = (product.pixels + kLanes - 1) / kLanes;
  const std::byte* (*chosen)(const ChainedProduct&) = nullptr;
  unrolled<kMaxChainLength - 1>([&](auto longer) {
    constexpr int kLength = 2 + decltype(longer)::value;
    constexpr int kMostVectors = kMaxChainPixels / kLanes;
    unrolled<kMostVectors>([&](auto more) {
      if (product.length == kLength && vectors == 1 + more) chosen = multiply_filters<kLength, 1 + more>;
    });
    if (product.length == kLength && vectors == kMostVectors && product.prefetch_step > kMaxVectorBytes) {
      chosen = multiply_filters<kLength, kMostVectors, true>;
    }
  });
  return chosen(product);
}

/// Writes word i of eight rows as the vector at `output + i * pitch`, for `words` rounded up to a multiple of four.
[[gnu::always_inline]] inline void transpose(const std::byte* const (&rows)[kLanes], std::int64_t start, int words,
                                             std::int32_t* output, std::int64_t pitch) {
  for (std::int64_t at = start; at < start + words * kWordBytes; at += 4 * kWordBytes, output += 4 * pitch) {
    const auto pair = [&](int row) {
      return _mm256_set_m128i(read<__m128i>(rows[row + 4] + at), read<__m128i>(rows[row] + at));
    };
    const __m256i first[] = {_mm256_unpacklo_epi32(pair(0), pair(1)), _mm256_unpacklo_epi32(pair(2), pair(3))};
    const __m256i last[] = {_mm256_unpackhi_epi32(pair(0), pair(1)), _mm256_unpackhi_epi32(pair(2), pair(3))};
    write(output, _mm256_unpacklo_epi64(first[0], first[1]));
    write(output + pitch, _mm256_unpackhi_epi64(first[0], first[1]));
    write(output + 2 * pitch, _mm256_unpacklo_epi64(last[0], last[1]));
    write(output + 3 * pitch, _mm256_unpackhi_epi64(last[0], last[1]));
  }
}

void transpose_rows(const Rows& source, std::byte* tile) {
  const Rows rows = source;
  for (int first = 0; first < rows.count; first += kLanes) {
    const std::byte* starts[kLanes];
    unrolled<kLanes>([&](auto i) { starts[i] = rows.data + rows.offsets[std::min(first + i, rows.count - 1)]; });
    std::int32_t* output = reinterpret_cast<std::int32_t*>(tile) + first;
    for (int run = 0; run < rows.runs; ++run, output += rows.run_words * kChainPixels) {
      transpose(starts, rows.run_offsets[run], rows.run_words, output, kChainPixels);
    }
  }
}

void transpose_sums(const ChainedProduct& product, std::int32_t* by_pixel, std::int64_t pitch) {
  for (int first = 0; first < product.filters; first += kLanes) {
    const std::byte* starts[kLanes];
    unrolled<kLanes>(
        [&](auto i) { starts[i] = reinterpret_cast<std::byte*>(product.sums + (first + i) * kChainPixels); });
    transpose(starts, 0, product.pixels, by_pixel + first, pitch);
  }
}

}  // namespace

constexpr ChainKernels kAvx2Chains{transpose_rows, multiply, transpose_sums};

}  // namespace octile::cpu
