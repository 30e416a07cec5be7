#pragma once

// From a convolution's sums to its output.

#include "engine/cpu/kernel_set.h"
#include "engine/cpu/simd/vectors.h"

namespace octile::cpu {
namespace {

template <typename Sum>
Floats read_sums(const Sum* sums) {
  if constexpr (std::is_same_v<Sum, float>) {
    return read<Floats>(sums);
  } else {
    return to_floats(read<Ints>(sums));
  }
}

/// Like `widen`, but reads only `count` values if that is less than a vector.
template <typename T>
Ints widen_some(const std::uint8_t* address, int count) {
  if (count >= kLanes) return widen<T>(address);
  std::uint8_t few[kVectorBytes]{};
  if (count > 0) copy_few(few, address, count);
  return widen<T>(few);
}

/// Two vectors of channels of every pixel, or `count` channels unless kWhole. Two pixels fill one vector of bytes.
/// kPlain is for unsigned outputs that start at real zero, as after a Relu: saturation alone clamps them from below.
template <typename Sum, typename Residual, bool kWhole, bool kPlain>
[[gnu::flatten]] void requantize_channels(const Requantization& work, int channel, int count) {
  const Floats scales[] = {read<Floats>(work.scales + channel), read<Floats>(work.scales + channel + kLanes)};
  const Floats biases[] = {read<Floats>(work.biases + channel), read<Floats>(work.biases + channel + kLanes)};
  const Floats residual_scale = splat(work.residual_scale);
  const Floats highest = splat(static_cast<float>(work.highest - work.zero_point));
  const Shorts zero_point = splat_shorts(work.zero_point);
  const Bytes lowest = splat_bytes(work.lowest);
  const Bytes flip = splat_bytes(work.signed_output ? 0x80 : 0);
  const Requantization at = work;  // A copy that the stores below cannot alias.

  const auto levels = [&](std::int64_t pixel, int half) {
    const int first = channel + half * kLanes;
    Floats x = read_sums(static_cast<const Sum*>(at.sums) + pixel * at.sums_pitch + first);
    x = multiply_add(x, scales[half], biases[half]);
    if constexpr (!std::is_void_v<Residual>) {
      const std::uint8_t* residual = at.residual + pixel * at.residual_pitch + first;
      const Ints level = widen_some<Residual>(residual, kWhole ? kLanes : count - half * kLanes);
      x = multiply_add(to_floats(level), residual_scale, x);
    }
    return round_to_ints(at_most(highest, x));
  };
  const auto finish = [&](std::int64_t first, std::int64_t second) {
    const Bytes both =
        narrow<!kPlain>(levels(first, 0), levels(first, 1), levels(second, 0), levels(second, 1), zero_point);
    std::uint8_t bytes[kVectorBytes];
    write(bytes, kPlain ? both : at_least(both, lowest) ^ flip);
    unrolled<2>([&](auto half) {
      std::uint8_t* output = at.output + (half == 0 ? first : second) * at.output_pitch + channel;
      if constexpr (kWhole) {
        std::memcpy(output, bytes + half * 2 * kLanes, 2 * kLanes);
      } else {
        copy_few(output, bytes + half * 2 * kLanes, count);
      }
    });
  };
  for (std::int64_t pixel = 0; pixel + 1 < at.pixels; pixel += 2) finish(pixel, pixel + 1);
  if (at.pixels % 2 != 0) finish(at.pixels - 1, at.pixels - 1);
}

template <typename Sum, typename Residual>
void requantize_as(const Requantization& work) {
  const bool plain = !work.signed_output && work.zero_point == 0 && work.lowest == 0;
  const auto whole =
      plain ? requantize_channels<Sum, Residual, true, true> : requantize_channels<Sum, Residual, true, false>;
  int channel = 0;
  for (; channel + 2 * kLanes <= work.channels; channel += 2 * kLanes) whole(work, channel, 2 * kLanes);
  if (channel < work.channels) requantize_channels<Sum, Residual, false, false>(work, channel, work.channels - channel);
}

/// Float sums come without a residual.
inline void requantize(const Requantization& work) {
  if (work.float_sums) return requantize_as<float, void>(work);
  if (work.residual == nullptr) return requantize_as<std::int32_t, void>(work);
  if (work.signed_residual) return requantize_as<std::int32_t, std::int8_t>(work);
  requantize_as<std::int32_t, std::uint8_t>(work);
}

template <typename Sum>
void rescale_as(const Requantization& work, float* values, std::int64_t pitch) {
  const Requantization at = work;
  for (int channel = 0; channel < at.channels; channel += kLanes) {
    const auto scales = read<Floats>(at.scales + channel);
    const auto biases = read<Floats>(at.biases + channel);
    const Sum* sums = static_cast<const Sum*>(at.sums) + channel;
    for (std::int64_t pixel = 0; pixel < at.pixels; ++pixel) {
      write(values + pixel * pitch + channel, multiply_add(read_sums(sums + pixel * at.sums_pitch), scales, biases));
    }
  }
}

inline void rescale(const Requantization& work, float* values, std::int64_t pitch) {
  (work.float_sums ? rescale_as<float> : rescale_as<std::int32_t>)(work, values, pitch);
}

}  // namespace
}  // namespace octile::cpu
