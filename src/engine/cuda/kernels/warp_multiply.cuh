#pragma once

// mma.sync: 16 rows by 8 columns over 32 bytes. Turing has only instructions of half that depth (and for integers half
// that height), which take the same registers.

#include <type_traits>

#include "engine/cuda/kernels/basics.cuh"

namespace octile::cuda {

#if __CUDA_ARCH__ >= 800
constexpr bool kCompilingForTuring = false;
#else
constexpr bool kCompilingForTuring = true;
#endif

// clang-format off
#define OCTILE_MMA_8X16(types, first, a, b)                                                                \
  asm("mma.sync.aligned.m8n8k16.row.col.s32." types ".s32 {%0,%1}, {%2}, {%3}, {%0,%1};"                   \
      : "+r"(sums[first]), "+r"(sums[first + 1]) : "r"(a), "r"(b))
#define OCTILE_MMA_16X32(form)                                                                             \
  asm("mma.sync.aligned." form " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                    \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                                         \
      : "r"(rows.at[0]), "r"(rows.at[1]), "r"(rows.at[2]), "r"(rows.at[3]), "r"(columns[0]), "r"(columns[1]))
// clang-format on

template <Multiplier Type>
OCTILE_DEVICE void multiply_as_turing(uint32_t* sums, const Words<4>& rows, const uint32_t* columns) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (Type == Multiplier::Int8) {
      OCTILE_MMA_8X16("s8.s8", 0, rows.at[2 * half], columns[half]);
      OCTILE_MMA_8X16("s8.s8", 2, rows.at[2 * half + 1], columns[half]);
    } else if constexpr (Type == Multiplier::UInt8) {
      OCTILE_MMA_8X16("u8.s8", 0, rows.at[2 * half], columns[half]);
      OCTILE_MMA_8X16("u8.s8", 2, rows.at[2 * half + 1], columns[half]);
    } else {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
          : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
          : "r"(rows.at[2 * half]), "r"(rows.at[2 * half + 1]), "r"(columns[half]));
    }
  }
}

/// FP32 as two TF32 numbers, whose sum is within 2^-22 of it.
struct SplitFloat {
  uint32_t high, low;
};

OCTILE_DEVICE SplitFloat split(uint32_t bits) {
  const uint32_t high = bits & 0xFFFFE000;
  return {high, __float_as_uint(__uint_as_float(bits) - __uint_as_float(high)) + 0x1000};  // The cores truncate.
}

OCTILE_DEVICE void multiply_tf32(uint32_t* sums, const Words<4>& rows, const Words<2>& pair) {
  const uint32_t* columns = pair.at;
  OCTILE_MMA_16X32("m16n8k8.row.col.f32.tf32.tf32.f32");
}

/// Multiplies floats to about their own precision, from Ampere on. The tensor cores round each sum towards zero, so
/// long ones must be added up outside. An operand that was halves needs no split.
template <bool SplitsRows = true, bool SplitsColumns = true>
OCTILE_DEVICE void multiply_split(uint32_t* sums, const Words<4>& rows, const uint32_t* columns) {
  const SplitFloat left[4] = {split(rows.at[0]), split(rows.at[1]), split(rows.at[2]), split(rows.at[3])};
  const SplitFloat right[2] = {split(columns[0]), split(columns[1])};
  const Words<4> high_rows = SplitsRows ? Words<4>{left[0].high, left[1].high, left[2].high, left[3].high} : rows;
  const Words<2> high_columns =
      SplitsColumns ? Words<2>{right[0].high, right[1].high} : Words<2>{columns[0], columns[1]};
  if (SplitsRows) multiply_tf32(sums, {left[0].low, left[1].low, left[2].low, left[3].low}, high_columns);
  if (SplitsColumns) multiply_tf32(sums, high_rows, {right[0].low, right[1].low});
  multiply_tf32(sums, high_rows, high_columns);
}

/// Names a family of tensor-core instructions.
template <Multiplier Type, bool Turing>
struct TensorCores {
  static OCTILE_DEVICE void multiply(uint32_t* sums, const Words<4>& rows, const uint32_t* columns) {
    if constexpr (Turing) {
      multiply_as_turing<Type>(sums, rows, columns);
    } else if constexpr (Type == Multiplier::Float) {
      uint32_t parts[4] = {};
      multiply_split(parts, rows, columns);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = __float_as_uint(__uint_as_float(sums[i]) + __uint_as_float(parts[i]));
    } else if constexpr (Type == Multiplier::Int8) {
      OCTILE_MMA_16X32("m16n8k32.row.col.s32.s8.s8.s32");
    } else if constexpr (Type == Multiplier::UInt8) {
      OCTILE_MMA_16X32("m16n8k32.row.col.s32.u8.s8.s32");
    } else {
      OCTILE_MMA_16X32("m16n8k16.row.col.f32.f16.f16.f32");
    }
  }
};

template <bool Turing, bool Integers, typename Work>
OCTILE_DEVICE void with_tensor_cores_of(Multiplier type, const Work& work) {
  if (type == Multiplier::UInt8) {
    work(TensorCores<Multiplier::UInt8, Turing>());
  } else if (Integers || type == Multiplier::Int8) {
    work(TensorCores<Multiplier::Int8, Turing>());
  } else {
    work(TensorCores<Multiplier::Half, Turing>());
  }
}

/// Calls `work` with the TensorCores for `type`. Later GPUs run Turing's instructions too, which is how they are
/// tested. With `Integers`, the code for halves is left out.
template <bool Integers = false, typename Work>
OCTILE_DEVICE void with_tensor_cores(Multiplier type, bool turing, const Work& work) {
  if constexpr (!kCompilingForTuring) {
    if (!turing) return with_tensor_cores_of<false, Integers>(type, work);
  }
  with_tensor_cores_of<true, Integers>(type, work);
}

/// Four 8 x 16-byte matrices; each lane gives the address of one row.
OCTILE_DEVICE Words<4> load_matrices(const std::byte* row) {
  Words<4> words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "r"(shared_address(row))
               : "memory");
  return words;
}

OCTILE_DEVICE Words<4> load_transposed_matrices(const std::byte* row) {
  Words<4> words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "r"(shared_address(row))
               : "memory");
  return words;
}

}  // namespace octile::cuda
