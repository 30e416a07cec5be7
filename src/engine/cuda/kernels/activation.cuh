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

OCTILE_DEVICE float sigmoid(float x) {
  float power = x * -1.4426950408889634F;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return approximate_reciprocal(1 + power);
}

OCTILE_DEVICE float rare_activation(Activation::Kind kind, float x) {
  switch (kind) {
    case Activation::Kind::Tanh: return tanhf(x);
    case Activation::Kind::Gelu: return 0.5F * x * (1 + erff(x * 0.70710678118654752F));
    case Activation::Kind::Erf: return erff(x);
    case Activation::Kind::Exp: return expf(x);
    case Activation::Kind::Log: return logf(x);
    case Activation::Kind::Sqrt: asm("sqrt.approx.f32 %0, %0;" : "+f"(x)); return x;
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

/// Applies an activation for which `is_curve` holds.
template <int Count>
OCTILE_DEVICE void bend(const Function& curve, float* values) {
  if (curve.kind == Activation::Kind::Silu) {
    transform<Count>(values, [](float x) { return x * sigmoid(x); });
  } else if (curve.kind == Activation::Kind::LeakyRelu) {
    transform<Count>(values, [&](float x) { return x < 0 ? curve.alpha * x : x; });
  } else {
    transform<Count>(values, [&](float x) { return x * __saturatef(fmaf(curve.alpha, x, curve.beta)); });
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
