#pragma once

#include "engine/cuda/kernels/basics.cuh"

namespace octile::cuda {

template <int Count, typename Map>
OCTILE_DEVICE void transform(float* values, const Map& map) {
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] = map(values[i]);
}

OCTILE_DEVICE float approximate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

OCTILE_DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

OCTILE_DEVICE float approximate_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

constexpr float kLog2E = 1.4426950408889634F;

OCTILE_DEVICE float quick_exp(float x) { return power_of_two(x * kLog2E); }

OCTILE_DEVICE float sigmoid(float x) { return approximate_reciprocal(1 + quick_exp(-x)); }

/// relu(x) - |x| * erfc(|x| / sqrt(2)) / 2, with a minimax fit of the last factor's logarithm. The error is under 5e-7.
OCTILE_DEVICE float gelu(float x) {
  const float t = fminf(fabsf(x), 6.0F);
  float logarithm = -0.000478852657F;
  for (const float coefficient : {0.00712695345F, -0.0519446954F, -0.459848553F, -1.15086377F, -1.00002444F}) {
    logarithm = fmaf(logarithm, t, coefficient);
  }
  return fmaf(-t, power_of_two(logarithm), 0.5F * (x + fabsf(x)));
}

/// As `round_to_float8`.
OCTILE_DEVICE float nearest_float8(float x) {
  const float size = fabsf(x) > 448 ? 448 : fabsf(x);
  const float shift = fmaxf(__uint_as_float(__float_as_uint(size) & 0x7F800000), 0x1p-6F) * 0x1p20F;
  return copysignf(__fadd_rn(size, shift) - shift, x);
}

OCTILE_DEVICE float rare_activation(Activation::Kind kind, float x) {
  switch (kind) {
    case Activation::Kind::Tanh: return tanhf(x);
    case Activation::Kind::Erf: return erff(x);
    case Activation::Kind::Exp: return expf(x);
    case Activation::Kind::Log: return logf(x);
    case Activation::Kind::Sqrt: asm("sqrt.approx.f32 %0, %0;" : "+f"(x)); return x;
    case Activation::Kind::Round: return rintf(x);
    case Activation::Kind::RoundToFloat8: return nearest_float8(x);
    default: return fabsf(x);
  }
}

/// Lets a NaN through to where it can be seen, which fmaxf would not.
template <int Count>
OCTILE_DEVICE void clip(const Function& bounds, float* values) {
  transform<Count>(values, [&](float x) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bounds.alpha));
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bounds.beta));
    return x;
#else
    x = x < bounds.alpha ? bounds.alpha : x;
    return x > bounds.beta ? bounds.beta : x;
#endif
  });
}

/// LeakyRelu or HardSwish.
template <int Count>
OCTILE_DEVICE void bend_by_pieces(const Function& curve, float* values) {
  if (curve.kind == Activation::Kind::LeakyRelu) {
    transform<Count>(values, [&](float x) { return x < 0 ? curve.alpha * x : x; });
  } else {
    transform<Count>(values, [&](float x) { return x * __saturatef(fmaf(curve.alpha, x, curve.beta)); });
  }
}

/// Applies an activation for which `is_curve` holds.
template <int Count>
OCTILE_DEVICE void bend(const Function& curve, float* values) {
  const float linear = -kLog2E * curve.alpha;
  const float cubic = -kLog2E * curve.beta;
  const auto gated = [](float x, float slope) { return x * approximate_reciprocal(1 + power_of_two(x * slope)); };
  if (curve.kind == Activation::Kind::Silu) {
    transform<Count>(values, [&](float x) { return gated(x, fmaf(cubic * x, x, linear)); });
  } else if (curve.kind == Activation::Kind::Gelu) {
    transform<Count>(values, [](float x) { return gelu(x); });
  } else {
    bend_by_pieces<Count>(curve, values);
  }
}

/// Applies any activation but PRelu. No path calls a function, because a call makes ptxas serialize wgmma.
template <int Count>
OCTILE_DEVICE void activate(const Function& function, float* values) {
  const Activation::Kind kind = function.kind;
  if (kind == Activation::Kind::None) return;
  if (kind == Activation::Kind::Clip) {
    clip<Count>(function, values);
  } else if (is_curve(kind)) {
    bend<Count>(function, values);
  } else if (kind == Activation::Kind::HardSigmoid) {
    transform<Count>(values, [&](float x) { return __saturatef(fmaf(function.alpha, x, function.beta)); });
  } else if (kind == Activation::Kind::Sigmoid) {
    transform<Count>(values, [](float x) { return sigmoid(x); });
  } else {
    // Long code, so it is emitted once and the values rotate past it.
#pragma unroll 1
    for (int turn = 0; turn < Count; ++turn) {
      const float result = rare_activation(kind, values[0]);
#pragma unroll
      for (int i = 0; i + 1 < Count; ++i) values[i] = values[i + 1];
      values[Count - 1] = result;
    }
  }
}

}  // namespace octile::cuda
