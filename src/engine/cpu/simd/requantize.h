#pragma once

// From a convolution's sums to its output.

#include <functional>

#include "engine/cpu/kernel_set.h"
#include "engine/cpu/simd/arithmetic.h"

namespace octile::cpu {
namespace {

/// Like `widen`, but reads only `count` values if that is less than a vector.
template <typename T>
Ints widen_some(const std::uint8_t* address, int count) {
  if (count >= kLanes) return widen<T>(address);
  std::uint8_t few[kVectorBytes]{};
  copy_few<kLanes>(few, address, count);
  return widen<T>(few);
}

template <typename Sum>
Floats read_sums(const Sum* sums, int count = kLanes) {
  if constexpr (std::is_same_v<Sum, float>) {
    return read<Floats>(sums);
  } else if constexpr (sizeof(Sum) == 1) {
    return to_floats(widen_some<Sum>(reinterpret_cast<const std::uint8_t*>(sums), count));
  } else {
    return to_floats(read<Ints>(sums));
  }
}

struct NoCurve {};

enum class Range : std::uint8_t {
  Plain,  ///< Unsigned from real zero, as after a Relu: saturation alone clamps it from below.
  Any,
  Partial,  ///< Any, and fewer channels than the vectors have lanes.
};

/// kVectors vectors of channels of every pixel. Two or four pixels fill one vector of bytes.
template <typename Sum, typename Residual, int kVectors, Range kRange, typename Curve>
[[gnu::flatten]] void requantize_channels(const Requantization& work, int channel, Curve curve) {
  constexpr int kPixels = 4 / kVectors;
  constexpr int kChannels = kVectors * kLanes;
  const Requantization at = work;  // A copy that the stores below cannot alias.
  const int count = kRange == Range::Partial ? at.channels - channel : kChannels;
  const Floats scales[] = {read<Floats>(at.scales + channel), read<Floats>(at.scales + channel + kLanes)};
  const Floats biases[] = {read<Floats>(at.biases + channel), read<Floats>(at.biases + channel + kLanes)};
  const Floats residual_scale = splat(at.residual_scale);
  const Floats highest = splat(static_cast<float>(at.highest - at.zero_point));
  const Shorts zero_point = splat_shorts(at.zero_point);
  const Bytes lowest = splat_bytes(at.lowest);
  const Bytes flip = splat_bytes(at.signed_output ? 0x80 : 0);

  // A step of 0 does one pixel several times over.
  const auto finish = [&](std::int64_t first, int step) {
    const auto levels = [&](int index) {
      const std::int64_t pixel = first + index / kVectors * step;
      const int vector = index % kVectors;
      Floats x = read_sums(static_cast<const Sum*>(at.sums) + pixel * at.sums_pitch + channel + vector * kLanes, count);
      x = multiply_add(x, scales[vector], biases[vector]);
      if constexpr (!std::is_same_v<Curve, NoCurve>) x = curve(x) * read<Floats>(at.gains + channel + vector * kLanes);
      if constexpr (!std::is_void_v<Residual>) {
        const std::uint8_t* residual = at.residual + pixel * at.residual_pitch + channel + vector * kLanes;
        x = multiply_add(to_floats(widen_some<Residual>(residual, count)), residual_scale, x);
      }
      return round_to_ints(at_most(highest, x));
    };
    const Bytes all = narrow<kRange != Range::Plain>(levels(0), levels(1), levels(2), levels(3), zero_point);
    std::uint8_t bytes[kVectorBytes];
    write(bytes, kRange == Range::Plain ? all : at_least(all, lowest) ^ flip);
    unrolled<kPixels>([&](auto i) {
      std::uint8_t* output = at.output + (first + i * step) * at.output_pitch + channel;
      if constexpr (kRange == Range::Partial) {
        copy_few<kChannels>(output, bytes + i * kChannels, count);
      } else {
        std::memcpy(output, bytes + i * kChannels, kChannels);
      }
    });
  };
  std::int64_t pixel = 0;
  for (; pixel + kPixels <= at.pixels; pixel += kPixels) finish(pixel, 1);
  for (; pixel < at.pixels; ++pixel) finish(pixel, 0);
}

template <typename Sum, typename Residual, typename Curve = NoCurve>
void requantize_as(const Requantization& work, Curve curve = {}) {
  int channel = 0;
  if constexpr (std::is_same_v<Curve, NoCurve>) {
    const bool plain = !work.signed_output && work.zero_point == 0 && work.lowest == 0;
    for (; plain && channel + 2 * kLanes <= work.channels; channel += 2 * kLanes)
      requantize_channels<Sum, Residual, 2, Range::Plain>(work, channel, curve);
  }
  for (; channel + 2 * kLanes <= work.channels; channel += 2 * kLanes)
    requantize_channels<Sum, Residual, 2, Range::Any>(work, channel, curve);
  if (channel + kLanes <= work.channels) {
    requantize_channels<Sum, Residual, 1, Range::Any>(work, channel, curve);
    channel += kLanes;
  }
  if (channel < work.channels) requantize_channels<Sum, Residual, 1, Range::Partial>(work, channel, curve);
}

template <typename Sum>
void requantize_with_residual(const Requantization& work) {
  if (work.residual == nullptr) return requantize_as<Sum, void>(work);
  work.signed_residual ? requantize_as<Sum, std::int8_t>(work) : requantize_as<Sum, std::uint8_t>(work);
}

inline void requantize(const Requantization& work) {
  const bool floats = work.sums_type == DataType::Float32;
  if (work.gains != nullptr) {
    return with_curve(work.curve, [&](auto curve) {
      floats ? requantize_as<float, void>(work, curve) : requantize_as<std::int32_t, void>(work, curve);
    });
  }
  if (floats) return requantize_as<float, void>(work);
  if (work.sums_type == DataType::Int8) return requantize_with_residual<std::int8_t>(work);
  if (work.sums_type == DataType::UInt8) return requantize_with_residual<std::uint8_t>(work);
  requantize_with_residual<std::int32_t>(work);
}

template <typename Sum, bool kRowGrids = false, typename Curve>
[[gnu::flatten]] void rescale_as(const Requantization& work, Curve curve, float* values, std::int64_t pitch) {
  const Requantization at = work;
  // Pixel by pixel, because `values` may be a wide output whose rows share their sets of the cache.
  for (std::int64_t pixel = 0; pixel < at.pixels; ++pixel, values += pitch) {
    const Sum* sums = static_cast<const Sum*>(at.sums) + pixel * at.sums_pitch;
    const Floats step = splat(kRowGrids ? at.row_grids[pixel * at.row_grids_pitch] : 1);
    const Floats first = splat(kRowGrids ? at.row_grids[pixel * at.row_grids_pitch + 1] : 0);
#pragma GCC unroll 2
    for (int channel = 0; channel < at.channels; channel += kLanes) {
      Floats x = read_sums(sums + channel);
      if constexpr (kRowGrids) x = multiply_add(x, step, first * read<Floats>(at.weight_sums + channel));
      write(values + channel,
            curve(multiply_add(x, read<Floats>(at.scales + channel), read<Floats>(at.biases + channel))));
    }
  }
}

inline void rescale(const Requantization& work, float* values, std::int64_t pitch) {
  const auto apply = [&](auto curve) {
    if (work.row_grids != nullptr) return rescale_as<std::int32_t, true>(work, curve, values, pitch);
    work.sums_type == DataType::Float32 ? rescale_as<float>(work, curve, values, pitch)
                                        : rescale_as<std::int32_t>(work, curve, values, pitch);
  };
  work.curve.kind == Activation::Kind::None ? apply(std::identity()) : with_curve(work.curve, apply);
}

inline void add_sums(const std::int32_t* sums, float* totals, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += kLanes) write(totals + i, read<Floats>(totals + i) + read_sums(sums + i));
}

}  // namespace
}  // namespace octile::cpu
