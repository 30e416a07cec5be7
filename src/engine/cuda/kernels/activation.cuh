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

/// Applies any activation but PRelu. No path calls a function, because a call makes ptxas serialize wgmma.
template <int Count>
OCTILE_DEVICE void activate(const Function& function, float* values) {
  const float alpha = function.alpha;
  const float beta = function.beta;
  const Activation::Kind kind = function.kind;
  if (kind == Activation::Kind::None) return;
  if (kind == Activation::Kind::Clip) {
    // Comparisons, unlike fmaxf, let a NaN through to where it can be seen.
    transform<Count>(values, [&](float x) {
      x = x < alpha ? alpha : x;
      return x > beta ? beta : x;
    });
  } else if (kind == Activation::Kind::Silu) {
    transform<Count>(values, [](float x) { return x * sigmoid(x); });
  } else if (kind == Activation::Kind::LeakyRelu) {
    transform<Count>(values, [&](float x) { return x < 0 ? alpha * x : x; });
  } else if (kind == Activation::Kind::HardSwish) {
    transform<Count>(values, [&](float x) { return x * __saturatef(fmaf(alpha, x, beta)); });
  } else if (kind == Activation::Kind::HardSigmoid) {
    transform<Count>(values, [&](float x) { return __saturatef(fmaf(alpha, x, beta)); });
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
