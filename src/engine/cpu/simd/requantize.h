#pragma once

// From a convolution's sums to its output.

#include <functional>

#include "engine/cpu/kernel_set.h"
#include "engine/cpu/simd/arithmetic.h"

namespace octile::cpu {
namespace {

template <typename Sum>
Floats read_sums(const Sum* sums, int count = kLanes) {
  if constexpr (std::is_same_v<Sum, float>) {
    return read<Floats>(sums);
  } else if constexpr (sizeof(Sum) == 1) {
    return to_floats(widen_some<Sum>(sums, count));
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

/// Finishes kVectors vectors of channels of any pixels, wherever their sums come from.
template <typename Residual, int kVectors, Range kRange, typename Curve>
class Rounder {
 public:
  static constexpr int kWidth = kVectors;
  static constexpr int kGroup = 4 / kVectors;  ///< So many pixels fill one vector of bytes.

  Rounder(const Requantization& work, int channel, Curve curve)
      : residual_scale_(splat(work.residual_scale)),
        zero_point_(splat_shorts(work.zero_point)),
        lowest_(splat_bytes(work.lowest)),
        flip_(splat_bytes(work.signed_output ? 0x80 : 0)),
        residual_(std::is_void_v<Residual> ? nullptr : work.residual + channel),
        residual_pitch_(work.residual_pitch),
        output_(work.output + channel),
        output_pitch_(work.output_pitch),
        channels_(std::min(work.channels - channel, kChannels)),
        curve_(curve) {
    unrolled<kVectors>([&](auto v) {
      const int first = channel + v * kLanes;
      scales_[v] = read<Floats>(work.scales + first);
      biases_[v] = read<Floats>(work.biases + first);
      if constexpr (kCurved) gains_[v] = read<Floats>(work.gains + first);
      highest_[v] = work.ceilings != nullptr ? read<Floats>(work.ceilings + first)
                                             : splat(static_cast<float>(work.highest - work.zero_point));
    });
  }

  /// How many channels there are from a vector on.
  [[nodiscard]] int channels_from(int vector) const {
    return kRange == Range::Partial && vector == kVectors - 1 ? channels_ - vector * kLanes : kLanes;
  }

  /// kPixels pixels from `first` on. `sums(pixel, vector)` counts them from 0.
  template <int kPixels, typename Sums>
  [[gnu::always_inline]] void finish(std::int64_t first, const Sums& sums) const {
    std::uint8_t* output = output_ + first * output_pitch_;
    unrolled<(kPixels + kGroup - 1) / kGroup>([&](auto group) {
      constexpr int kFirst = group * kGroup;
      constexpr int kCount = std::min(kGroup, kPixels - kFirst) * kVectors;
      Floats x[kCount];
      Ints steps[4]{};
      unrolled<kCount>([&](auto i) {
        x[i] = multiply_add(sums(kFirst + i / kVectors, i % kVectors), scales_[i % kVectors], biases_[i % kVectors]);
      });
      if constexpr (kCurved) curve_(x);
      unrolled<kCount>([&](auto i) { steps[i] = steps_of(x[i], first + kFirst + i / kVectors, i % kVectors); });
      Bytes bytes = narrow<kRange != Range::Plain>(steps[0], steps[1], steps[2], steps[3], zero_point_);
      if constexpr (kRange != Range::Plain) bytes = at_least(bytes, lowest_) ^ flip_;
      unrolled<kCount / kVectors>([&](auto i) {
        const auto own = piece_of<kChannels, i>(bytes);
        kRange == Range::Partial ? write_some(output, own, channels_) : write(output, own);
        output += output_pitch_;
      });
    });
  }

 private:
  static constexpr int kChannels = kVectors * kLanes;
  static constexpr bool kCurved = !std::is_same_v<Curve, NoCurve>;

  [[nodiscard]] Ints steps_of(Floats x, std::int64_t pixel, int vector) const {
    if constexpr (kCurved) x *= gains_[vector];
    if constexpr (!std::is_void_v<Residual>) {
      const std::uint8_t* residual = residual_ + pixel * residual_pitch_ + vector * kLanes;
      x = multiply_add(to_floats(widen_some<Residual>(residual, channels_from(vector))), residual_scale_, x);
    }
    return round_to_ints(at_most(highest_[vector], x));
  }

  Floats scales_[kVectors]{};
  Floats biases_[kVectors]{};
  Floats gains_[kVectors]{};
  Floats highest_[kVectors]{};
  Floats residual_scale_;
  Shorts zero_point_;
  Bytes lowest_;
  Bytes flip_;
  const std::uint8_t* residual_;
  std::int64_t residual_pitch_;
  std::uint8_t* output_;
  std::int64_t output_pitch_;
  int channels_;
  Curve curve_;
};

/// Pixels `begin` to `end`, from sums in memory that start at the first of them.
template <typename Finisher, typename Sum>
void finish_stored(const Finisher& finisher, std::int64_t begin, std::int64_t end, const Sum* sums,
                   std::int64_t pitch) {
  constexpr int kGroup = Finisher::kGroup;
  const auto stored = [&](int pixel, int vector) {
    return read_sums(sums + pixel * pitch + vector * kLanes, finisher.channels_from(vector));
  };
  for (; begin + kGroup <= end; begin += kGroup, sums += kGroup * pitch)
    finisher.template finish<kGroup>(begin, stored);
  for (; begin < end; ++begin, sums += pitch) finisher.template finish<1>(begin, stored);
}

/// Calls `use(make, channel)` for each two vectors of the channels, where `make()` gives their Rounder.
template <typename Residual, typename Use, typename Curve = NoCurve>
void for_each_rounder(const Requantization& work, Use use, Curve curve = {}) {
  for (int channel = 0; channel < work.channels; channel += 2 * kLanes) {
    const auto with = [&]<int kVectors, Range kRange>() {
      use([&] { return Rounder<Residual, kVectors, kRange, Curve>(work, channel, curve); }, channel);
    };
    const int left = work.channels - channel;
    if (left < kLanes) return with.template operator()<1, Range::Partial>();
    if (left == kLanes) return with.template operator()<1, Range::Any>();
    if (left < 2 * kLanes) return with.template operator()<2, Range::Partial>();
    if constexpr (std::is_same_v<Curve, NoCurve>) {
      if (!work.signed_output && work.zero_point == 0 && work.lowest == 0) {
        with.template operator()<2, Range::Plain>();
        continue;
      }
    }
    with.template operator()<2, Range::Any>();
  }
}

/// Calls `map` with the curve of a work that has gains, as a function that changes an array of vectors.
template <typename Map>
void with_rounded_curve(const Requantization& work, Map map) {
  const auto map_each = [&](auto curve) {
    map([=]<int kCount>(Floats(&x)[kCount]) { unrolled<kCount>([&](auto i) { x[i] = curve(x[i]); }); });
  };
#if OCTILE_VECTOR_BYTES == 64
  constexpr int kLast = CurvePieces::kTerms - 1;
  if (work.curve.kind != Activation::Kind::Silu && work.curve.kind != Activation::Kind::Gelu)
    return with_simple_curve(work.curve, map_each);
  Floats terms[CurvePieces::kTerms];
  unrolled<CurvePieces::kTerms>([&](auto i) { terms[i] = read<Floats>(work.pieces->terms[i]); });
  // Each step is taken for all the vectors, or the machine could not look far enough ahead to fill its pipes.
  map([=, reach = as<Ints>(splat(work.pieces->reach)),
       stretch = splat(work.pieces->stretch)]<int kCount>(Floats(&x)[kCount]) {
    Floats distances[kCount];
    __m512i pieces[kCount];
    Floats sums[kCount];
    const auto term = [&](int power, int i) { return _mm512_permutexvar_ps(pieces[i], terms[power]); };
    unrolled<kCount>([&](auto i) { distances[i] = as<Floats>(at_most(as<Ints>(magnitude(x[i])), reach)); });
    unrolled<kCount>(
        [&](auto i) { pieces[i] = as<__m512i>(as<Ints>(multiply_add(distances[i], stretch, splat(2))) >> 21); });
    unrolled<kCount>([&](auto i) { sums[i] = term(kLast, i); });
    unrolled<kLast>([&](auto done) {
      unrolled<kCount>([&](auto i) { sums[i] = multiply_add(sums[i], distances[i], term(kLast - 1 - done, i)); });
    });
    unrolled<kCount>([&](auto i) { x[i] = sums[i] + at_least(x[i], Floats{}); });
  });
#else
  with_curve(work.curve, map_each);
#endif
}

/// Like `for_each_rounder`, for whatever may follow sums of this type.
template <typename Sum, typename Use>
void with_rounders(const Requantization& work, Use use) {
  if constexpr (sizeof(Sum) > 1) {
    if (work.gains != nullptr)
      return with_rounded_curve(work, [&](auto curve) { for_each_rounder<void>(work, use, curve); });
  }
  if constexpr (std::is_integral_v<Sum>) {
    if (work.residual != nullptr)
      return work.signed_residual ? for_each_rounder<std::int8_t>(work, use)
                                  : for_each_rounder<std::uint8_t>(work, use);
  }
  for_each_rounder<void>(work, use);
}

template <typename Sum>
void requantize_as(const Requantization& work) {
  with_rounders<Sum>(work, [&](const auto& make, int channel) __attribute__((flatten, noinline)) {
    finish_stored(make(), 0, work.pixels, static_cast<const Sum*>(work.sums) + channel, work.sums_pitch);
  });
}

/// Like a Rounder, for an output of floats that is at most clipped.
template <int kVectors, bool kAdds>
class Rescaler {
 public:
  static constexpr int kWidth = kVectors;
  static constexpr int kGroup = 1;

  Rescaler(const Requantization& work, int channel)
      : clips_(work.curve.kind == Activation::Kind::Clip),
        low_(work.curve.alpha),
        high_(work.curve.beta),
        addends_(kAdds ? work.addends + channel : nullptr),
        addends_pitch_(work.residual_pitch),
        output_(work.floats + channel),
        output_pitch_(work.output_pitch),
        last_bytes_(std::min(work.channels - channel - (kVectors - 1) * kLanes, kLanes) * kWordBytes) {
    unrolled<kVectors>([&](auto v) {
      scales_[v] = read<Floats>(work.scales + channel + v * kLanes);
      biases_[v] = read<Floats>(work.biases + channel + v * kLanes);
    });
  }

  [[nodiscard]] static int channels_from(int /*vector*/) { return kLanes; }

  template <int kPixels, typename Sums>
  [[gnu::always_inline]] void finish(std::int64_t first, const Sums& sums) const {
    unrolled<kPixels>([&](auto pixel) {
      unrolled<kVectors>([&](auto v) {
        constexpr bool kLast = v == kVectors - 1;
        Floats x = multiply_add(sums(pixel, v), scales_[v], biases_[v]);
        if constexpr (kAdds) {
          const float* const addends = addends_ + (first + pixel) * addends_pitch_ + v * kLanes;
          x += kLast ? read_some<Floats>(addends, last_bytes_) : read<Floats>(addends);
        }
        if (clips_) x = clamped(x, low_, high_);
        float* const output = output_ + (first + pixel) * output_pitch_ + v * kLanes;
        kLast ? write_some(output, x, last_bytes_) : write(output, x);
      });
    });
  }

 private:
  Floats scales_[kVectors]{};
  Floats biases_[kVectors]{};
  bool clips_;
  float low_;
  float high_;
  const float* addends_;
  std::int64_t addends_pitch_;
  float* output_;
  std::int64_t output_pitch_;
  int last_bytes_;
};

/// Like `with_rounders`.
template <typename Use>
void with_rescalers(const Requantization& work, Use use) {
  for (int channel = 0; channel < work.channels; channel += 2 * kLanes) {
    const auto with = [&]<int kVectors>() {
      work.addends != nullptr ? use([&] { return Rescaler<kVectors, true>(work, channel); }, channel)
                              : use([&] { return Rescaler<kVectors, false>(work, channel); }, channel);
    };
    work.channels - channel > kLanes ? with.template operator()<2>() : with.template operator()<1>();
  }
}

template <typename Sum, bool kRowGrids = false, typename Curve>
[[gnu::flatten]] void rescale_as(const Requantization& work, Curve curve) {
  const Requantization at = work;  // A copy that the stores cannot alias.
  // Pixel by pixel, because the rows of a wide output share their sets of the cache.
  for (std::int64_t pixel = 0; pixel < at.pixels; ++pixel) {
    const Sum* const sums = static_cast<const Sum*>(at.sums) + pixel * at.sums_pitch;
    float* const output = at.floats + pixel * at.output_pitch;
    const Floats step = splat(kRowGrids ? at.row_grids[pixel * at.row_grids_pitch] : 1);
    const Floats first = splat(kRowGrids ? at.row_grids[pixel * at.row_grids_pitch + 1] : 0);
    const auto values = [&](int channel, const auto& read_addends) {
      Floats x = read_sums(sums + channel);
      if constexpr (kRowGrids) x = multiply_add(x, step, first * read<Floats>(at.weight_sums + channel));
      x = multiply_add(x, read<Floats>(at.scales + channel), read<Floats>(at.biases + channel));
      return curve(at.addends != nullptr ? x + read_addends(at.addends + pixel * at.residual_pitch + channel) : x);
    };
    int channel = 0;
#pragma GCC unroll 2
    for (; channel + kLanes <= at.channels; channel += kLanes) write(output + channel, values(channel, read<Floats>));
    if (const int bytes = (at.channels - channel) * kWordBytes; bytes > 0)
      write_some(output + channel, values(channel, [=](const float* from) { return read_some<Floats>(from, bytes); }),
                 bytes);
  }
}

inline void rescale(const Requantization& work) {
  const auto apply = [&](auto curve) {
    if (work.row_grids != nullptr) return rescale_as<std::int32_t, true>(work, curve);
    work.sums_type == DataType::Float32 ? rescale_as<float>(work, curve) : rescale_as<std::int32_t>(work, curve);
  };
  work.curve.kind == Activation::Kind::None ? apply(std::identity()) : with_curve(work.curve, apply);
}

inline void requantize(const Requantization& work) {
  if (work.floats != nullptr) return rescale(work);
  if (work.sums_type == DataType::Float32) return requantize_as<float>(work);
  if (work.sums_type == DataType::Int8) return requantize_as<std::int8_t>(work);
  if (work.sums_type == DataType::UInt8) return requantize_as<std::uint8_t>(work);
  requantize_as<std::int32_t>(work);
}

inline void add_sums(const std::int32_t* sums, float* totals, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += kLanes) write(totals + i, read<Floats>(totals + i) + read_sums(sums + i));
}

}  // namespace
}  // namespace octile::cpu
