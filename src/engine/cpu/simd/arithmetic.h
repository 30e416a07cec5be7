#pragma once

// Arithmetic on floats in working memory.

#include "core/tensors.h"
#include "engine/cpu/kernel_set.h"
#include "engine/cpu/simd/vectors.h"

namespace octile::cpu {
namespace {

inline constexpr float kInfinity = __builtin_inff();
inline constexpr float kLog2E = 1.44269504F;

/// Coefficients start at the constant term.
template <typename... Rest>
Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return multiply_add(polynomial(x, rest...), x, splat(first));
  }
}

inline Floats magnitude(Floats x) { return as<Floats>(as<Ints>(x) & INT32_MAX); }
inline Floats with_sign_of(Floats x, Floats sign) { return as<Floats>(as<Ints>(x) | (as<Ints>(sign) & INT32_MIN)); }

/// 2^n * e^r with |r| <= ln(2) / 2. Results too small to be normal are 0, because subnormal numbers are slow.
inline Floats exponential(Floats x) {
  constexpr float kLowest = -86.6F;
  const Floats bounded = clamped(x, kLowest, 89);
  const Ints n = round_to_ints(bounded * kLog2E);
  // ln(2) in two parts, the first so short that its product with n is exact.
  Floats r = multiply_add(to_floats(n), splat(-0.693359375F), bounded);
  r = multiply_add(to_floats(n), splat(2.12194440e-4F), r);
  const Floats twice = polynomial(r, 2, 2, 1, 2.0F / 6, 2.0F / 24, 2.0F / 120, 2.0F / 720, 2.0F / 5040);
  return x < kLowest ? Floats{} : twice * as<Floats>((n + 126) << 23);
}

/// 1 - erf(x) for x >= 0, within 1.5e-7 (Abramowitz and Stegun, 7.1.26).
inline Floats error_complement(Floats x) {
  const Floats t = 1.0F / polynomial(x, 1, 0.3275911F);
  return t * polynomial(t, 0.254829592F, -0.284496736F, 1.421413741F, -1.453152027F, 1.061405429F) *
         exponential(-x * x);
}

// Near zero these two subtract nearly equal numbers, so there they use their Taylor series.
inline Floats error_function(Floats x) {
  const Floats series =
      x * 1.12837917F * polynomial(x * x, 1, -1.0F / 3, 1.0F / 10, -1.0F / 42, 1.0F / 216, -1.0F / 1320);
  return magnitude(x) < 0.5F ? series : with_sign_of(1.0F - error_complement(magnitude(x)), x);
}

inline Floats hyperbolic_tangent(Floats x) {
  const Floats series = x * polynomial(x * x, 1, -1.0F / 3, 2.0F / 15, -17.0F / 315, 62.0F / 2835);
  return magnitude(x) < 0.25F ? series : with_sign_of(1.0F - 2.0F / (exponential(2.0F * magnitude(x)) + 1.0F), x);
}

/// Within 1e-7. The eighth root of the normal distribution's tail is close to a polynomial, which needs no division.
inline Floats gelu(Floats x) {
  const Floats distance = at_most(magnitude(x), splat(6));
  Floats tail = polynomial(distance, 0.917004049F, -0.0914577916F, -0.0319267251F, -0.000674186856F, 0.00150629529F,
                           3.33699172e-5F, -6.00162457e-5F, 7.44830777e-6F, -2.94393345e-7F);
  unrolled<3>([&](auto /*squaring*/) { tail *= tail; });
  return multiply_add(-distance, tail, at_least(x, Floats{}));
}

/// 2^x for x up to 127, within 2e-7 of itself, and 0 from -126.5 down.
inline Floats power_of_two(Floats x) {
  constexpr float kShift = 0x1.8p23F + 127;
  const Floats bounded = at_least(x, splat(-127));
  const Floats shifted = bounded + kShift;  // Its low bits hold the exponent of the nearest whole power.
  return as<Floats>(as<Ints>(shifted) << 23) * polynomial(bounded - (shifted - kShift), 1, 0.693146978F, 0.240222421F,
                                                          0.0555073375F, 0.00967151432F, 0.0013264729F);
}

/// 1 + 2^x, up to 2^126.
inline Floats one_more_than_power(Floats x) { return 1.0F + power_of_two(at_most(x, splat(126))); }

/// Calls `map` with the function of a vector that `function` is, if it is made of straight lines and products.
template <typename Map>
[[gnu::always_inline]] inline void with_simple_curve(const Function& function, Map map) {
  const float alpha = function.alpha;
  const float beta = function.beta;
  switch (function.kind) {
    using enum Activation::Kind;
    case Clip: return map([=](Floats x) { return clamped(x, alpha, beta); });
    case LeakyRelu: return map([=](Floats x) { return x < 0 ? x * alpha : x; });
    case HardSwish: return map([=](Floats x) { return x * clamped(polynomial(x, beta, alpha), 0, 1); });
    default: return;
  }
}

/// The same for all those that usually end a layer. Silu does not quite reach zero.
template <typename Map>
[[gnu::always_inline]] inline void with_curve(const Function& function, Map map) {
  if (function.kind == Activation::Kind::Gelu) return map([](Floats x) { return gelu(x); });
  if (function.kind != Activation::Kind::Silu) return with_simple_curve(function, map);
  const float alpha = -kLog2E * function.alpha;
  const float beta = -kLog2E * function.beta;
  if (beta == 0) return map([=](Floats x) { return x / one_more_than_power(x * alpha); });
  map([=](Floats x) { return x / one_more_than_power(x * polynomial(x * x, alpha, beta)); });
}

/// Within two units in the last place.
inline Floats logarithm(Floats x) {
  constexpr std::int32_t kRootOfHalf = 0x3F3504F3;
  const auto subnormal = x < 0x1p-126F;
  const Ints bits = as<Ints>(subnormal ? x * 0x1p24F : x) - kRootOfHalf;
  const Floats exponent = to_floats((bits >> 23) - (subnormal & 24));
  const auto mantissa = as<Floats>((bits & 0x7FFFFF) + kRootOfHalf);
  const Floats s = (mantissa - 1.0F) / (mantissa + 1.0F);
  const Floats result =
      multiply_add(exponent, splat(0.693147181F), s * polynomial(s * s, 2, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9));
  const Floats others = x == 0 ? splat(-kInfinity) : x > 0 ? x : splat(__builtin_nanf(""));
  return ((x > 0) & (x < kInfinity)) ? result : others;
}

template <typename Map>
void map_vectors(float* values, std::int64_t count, Map map) {
  for (std::int64_t i = 0; i < count; i += kLanes) write(values + i, map(read<Floats>(values + i)));
}

/// `size` without the bits that its sum with `shift` has no room for, and with the sign of `sign`.
inline Floats rounded_below(Floats size, Floats shift, Floats sign) {
  return with_sign_of(size < shift ? (size + shift) - shift : size, sign);
}

inline Floats nearest_float8(Floats x) {
  const Floats size = at_most(magnitude(x), splat(kLargestFloat8));
  return rounded_below(size, at_least(as<Floats>(as<Ints>(size) & 0x7F800000), splat(0x1p-6F)) * 0x1p20F, x);
}

inline void scale_negatives(const Function& function, float* values, std::int64_t count) {
  for (std::int64_t i = 0, channel = 0; i < count; i += kLanes) {
    const auto x = read<Floats>(values + i);
    write(values + i, x < 0 ? x * read<Floats>(function.slopes + channel) : x);
    channel = channel + kLanes == function.period ? 0 : channel + kLanes;
  }
}

inline void activate(const Function& function, float* values, std::int64_t count) {
  const float alpha = function.alpha;
  const float beta = function.beta;
  const auto map = [&](auto of_vector) { map_vectors(values, count, of_vector); };
  switch (function.kind) {
    using enum Activation::Kind;
    case None: return;
    case Clip:
    case LeakyRelu:
    case HardSwish:
    case Gelu: return with_curve(function, map);
    case PRelu: return scale_negatives(function, values, count);
    case Sigmoid: return map([](Floats x) { return 1.0F / (1.0F + exponential(-x)); });
    case Silu:
      return map([=](Floats x) { return x / (1.0F + exponential(x * multiply_add(x * -beta, x, splat(-alpha)))); });
    case HardSigmoid: return map([=](Floats x) { return clamped(polynomial(x, beta, alpha), 0, 1); });
    case Tanh: return map([](Floats x) { return hyperbolic_tangent(x); });
    case Erf: return map([](Floats x) { return error_function(x); });
    case Exp: return map([](Floats x) { return exponential(x); });
    case Abs: return map([](Floats x) { return magnitude(x); });
    case Round: return map([](Floats x) { return rounded_below(magnitude(x), splat(0x1p23F), x); });
    case RoundToFloat8: return map([](Floats x) { return nearest_float8(x); });
    case Log: return map([](Floats x) { return logarithm(x); });
    case Sqrt:
      for (std::int64_t i = 0; i < count; ++i) values[i] = __builtin_sqrtf(values[i]);
      return;
  }
}

template <typename Map>
void map_pairs(float* left, const float* right, std::int64_t count, Map map) {
  for (std::int64_t i = 0; i < count; i += kLanes) {
    write(left + i, map(read<Floats>(left + i), read<Floats>(right + i)));
  }
}

/// Calls `map` with the function of two vectors that `op` is. Pow has none.
template <typename Map>
[[gnu::always_inline]] inline void with_operation(Elementwise::Op op, Map map) {
  switch (op) {
    using enum Elementwise::Op;
    case Copy:
    case Pow: return;
    case Add: return map([](Floats a, Floats b) { return a + b; });
    case Sub: return map([](Floats a, Floats b) { return a - b; });
    case Mul: return map([](Floats a, Floats b) { return a * b; });
    case Div: return map([](Floats a, Floats b) { return a / b; });
    case Max: return map([](Floats a, Floats b) { return at_least(a, b); });
    case Min: return map([](Floats a, Floats b) { return at_most(a, b); });
    case Equal: return map([](Floats a, Floats b) { return a == b ? splat(1) : Floats{}; });
    case Less: return map([](Floats a, Floats b) { return a < b ? splat(1) : Floats{}; });
    case Keep: return map([](Floats a, Floats b) { return b != 0 ? a : Floats{}; });
  }
}

inline void combine(Elementwise::Op op, float* left, const float* right, std::int64_t count) {
  with_operation(op, [&](auto of_vectors) { map_pairs(left, right, count, of_vectors); });
  for (std::int64_t i = 0; op == Elementwise::Op::Pow && i < count; ++i)
    left[i] = right[i] == 2 ? left[i] * left[i] : __builtin_powf(left[i], right[i]);
}

inline void combine_in_place(Elementwise::Op op, const Block& first, const Block& second, const Block& result) {
  const Block left = first;  // Copies that the stores cannot alias.
  const Block right = second;
  const Block target = result;
  with_operation(op, [&](auto of_vectors) {
    for (std::int64_t row = 0; row < left.rows; ++row) {
      const float* const a = reinterpret_cast<const float*>(left.data) + row * left.row_stride;
      const float* const b = reinterpret_cast<const float*>(right.data) + row * right.row_stride;
      float* const to = reinterpret_cast<float*>(target.data) + row * target.row_stride;
      const auto sweep = [&](auto other) {
        for (std::int64_t i = 0; i < left.columns; i += kLanes)
          write(to + i, of_vectors(read<Floats>(a + i), other(i)));
      };
      if (right.column_stride == 0) {
        sweep([repeated = splat(*b)](std::int64_t /*i*/) { return repeated; });
      } else {
        sweep([b](std::int64_t i) { return read<Floats>(b + i); });
      }
    }
  });
}

inline void scale_columns(float* values, std::int64_t rows, std::int64_t pitch, const float* gains) {
  for (std::int64_t row = 0; row < rows; ++row) {
    map_pairs(values + row * pitch, gains, pitch, [](Floats x, Floats gain) { return x * gain; });
  }
}

inline void blend(float* first, const float* second, float weight, std::int64_t count) {
  map_pairs(first, second, count, [=](Floats a, Floats b) { return multiply_add(b - a, splat(weight), a); });
}

}  // namespace
}  // namespace octile::cpu
