#pragma once

// Arithmetic on the values of one thread, and sums over threads.

#include "engine/cuda/kernels/basics.cuh"

namespace octile::cuda {

/// left = left op right.
template <int Count>
OCTILE_DEVICE void combine(Elementwise::Op op, float (&left)[Count], const float (&right)[Count]) {
  const auto each = [&](auto operation) {
#pragma unroll
    for (int i = 0; i < Count; ++i) left[i] = operation(left[i], right[i]);
  };
  switch (op) {
    case Elementwise::Op::Add: return each([](float x, float y) { return x + y; });
    case Elementwise::Op::Sub: return each([](float x, float y) { return x - y; });
    case Elementwise::Op::Mul: return each([](float x, float y) { return x * y; });
    case Elementwise::Op::Div: return each([](float x, float y) { return x / y; });
    case Elementwise::Op::Max: return each([](float x, float y) { return x < y || y != y ? y : x; });
    case Elementwise::Op::Min: return each([](float x, float y) { return x > y || y != y ? y : x; });
    case Elementwise::Op::Equal: return each([](float x, float y) { return x == y ? 1.0F : 0.0F; });
    case Elementwise::Op::Less: return each([](float x, float y) { return x < y ? 1.0F : 0.0F; });
    case Elementwise::Op::Keep: return each([](float x, float y) { return y != 0 ? x : 0.0F; });
    default: break;
  }
  // A power is long code, so it is emitted once and the values rotate past it.
  float exponents[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) exponents[i] = right[i];
#pragma unroll 1
  for (int turn = 0; turn < Count; ++turn) {
    const float power = exponents[0] == 2 ? left[0] * left[0] : powf(left[0], exponents[0]);
#pragma unroll
    for (int i = 0; i + 1 < Count; ++i) {
      left[i] = left[i + 1];
      exponents[i] = exponents[i + 1];
    }
    left[Count - 1] = power;
  }
}

OCTILE_DEVICE int add_dot(uint32_t unsigned_bytes, uint32_t signed_bytes, int sum) {
  asm("dp4a.u32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(unsigned_bytes), "r"(signed_bytes), "r"(sum));
  return sum;
}

/// Adds bytes 0 and 2 to the halves of `even`, and bytes 1 and 3 to those of `odd`.
OCTILE_DEVICE void add_byte_pairs(uint32_t word, uint32_t& even, uint32_t& odd) {
  even += word & 0x00FF00FF;
  odd += __byte_perm(word, 0, 0x4341);
}

OCTILE_DEVICE float warp_sum(float x) {
  for (int distance = 1; distance < 32; distance *= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

/// Sums with different `Turn`s may follow each other without a barrier.
template <int Turn>
OCTILE_DEVICE float block_sum(float value) {
  value = warp_sum(value);
  __shared__ float partials[32];
  if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? partials[threadIdx.x % 32] : 0);
}

}  // namespace octile::cuda
