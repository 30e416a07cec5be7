#pragma once

// Reads and writes short runs of elements of any type as real numbers, as one access where their place allows.

#include <cuda_fp16.h>

#include <type_traits>

#include "engine/cuda/kernels/basics.cuh"

namespace octile::cuda {

template <Storage Type>
using StorageConstant = std::integral_constant<Storage, Type>;

/// Branches once, so that the loads in `work` do not, and can be under way together.
template <typename Work>
OCTILE_DEVICE void with_storage(Storage storage, const Work& work) {
  if (storage == Storage::Byte) return work(StorageConstant<Storage::Byte>());
  if (storage == Storage::Half) return work(StorageConstant<Storage::Half>());
  work(StorageConstant<Storage::Float>());
}

OCTILE_DEVICE View typed(View view, Storage storage) {
  view.storage = storage;
  return view;
}

/// Rounds four values to even, saturates them to 0..255 and packs them. ptxas makes two instructions of it.
OCTILE_DEVICE uint32_t pack_levels(const float* levels) {
  uint32_t word;
  asm("{.reg .s32 a, b, c, d, high;\n"
      "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;\n"
      "cvt.pack.sat.u8.s32.b32 high, d, c, 0; cvt.pack.sat.u8.s32.b32 %0, b, a, high;}"
      : "=r"(word)
      : "f"(levels[0]), "f"(levels[1]), "f"(levels[2]), "f"(levels[3]));
  return word;
}

/// The same for E4M3.
OCTILE_DEVICE uint32_t pack_float8(const float* levels) {
  uint32_t word = 0;
#if __CUDA_ARCH__ >= 900
  asm("{.reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
      : "=r"(word)
      : "f"(levels[0]), "f"(levels[1]), "f"(levels[2]), "f"(levels[3]));
#endif
  return word;
}

/// Byte `index` of a flipped word, less the zero point. The byte becomes the mantissa of 2^23, which is quicker than
/// a conversion.
OCTILE_DEVICE float unpack_level(uint32_t word, int index, float zero) {
  return __uint_as_float(__byte_perm(word, 0x4B000000, 0x7650 + index)) - (0x1p23F + zero);
}

/// QuantizeLinear without the saturation. One Newton step makes the product with the reciprocal a true quotient.
OCTILE_DEVICE float exact_level(const View& view, float value) {
  constexpr float kRounder = 0x1.8p23F;
  const float estimate = fminf(fmaxf(value * view.inverse_scale, -1024.0F), 1024.0F);
  const float level = fmaf(fmaf(-estimate, view.scale, value), view.inverse_scale, estimate);
  return __fadd_rn(level, kRounder) - (kRounder - view.zero);
}

OCTILE_DEVICE uint32_t pack_halves(const float* values) {
  const __half2 pair = __floats2half2_rn(values[0], values[1]);
  return reinterpret_cast<const uint32_t&>(pair);
}

OCTILE_DEVICE std::byte* address_of(const View& view, int offset) {
  return view.data + static_cast<std::int64_t>(offset) * static_cast<int>(view.storage);
}

template <int Count>
OCTILE_DEVICE bool is_whole_run(const View& view, const std::byte* address, int stride, int count) {
  const uint32_t alignment = min(16, Count * static_cast<int>(view.storage));
  return stride == 1 && count >= Count && (reinterpret_cast<std::uintptr_t>(address) & (alignment - 1)) == 0;
}

template <int Count>
OCTILE_DEVICE void unpack_bytes(const View& view, const Words<Count / 4> words, float (&values)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] = unpack_level(words.at[i / 4] ^ view.flip, i % 4, view.zero) * view.scale;
}

template <int Count>
OCTILE_DEVICE void unpack_halves(const Words<Count / 2> words, float (&values)[Count]) {
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) {
    const float2 pair = __half22float2(reinterpret_cast<const __half2&>(words.at[i]));
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

template <int Count>
OCTILE_DEVICE void load_whole_run(const View& view, const std::byte* address, float (&values)[Count]) {
  if (view.storage == Storage::Byte) {
    unpack_bytes(view, words_at<Count / 4>(address), values);
  } else if (view.storage == Storage::Half) {
    unpack_halves(words_at<Count / 2>(address), values);
  } else {
    const Words<Count> words = words_at<Count>(address);
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = __uint_as_float(words.at[i]);
  }
}

/// Reads the first `count` of `Count` elements; the others become 0.
template <int Count>
OCTILE_DEVICE void load_run(const View& view, int offset, int stride, int count, float (&values)[Count]) {
  const std::byte* address = address_of(view, offset);
  if constexpr (Count > 1) {
    if (is_whole_run<Count>(view, address, stride, count)) return load_whole_run(view, address, values);
  }
  if (view.storage == Storage::Byte) {
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(address);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      values[i] = i < count ? unpack_level(bytes[i * stride] ^ view.flip, 0, view.zero) * view.scale : 0;
    }
  } else if (view.storage == Storage::Half) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      values[i] = i < count ? __half2float(reinterpret_cast<const __half*>(address)[i * stride]) : 0;
    }
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = i < count ? reinterpret_cast<const float*>(address)[i * stride] : 0;
  }
}

/// Reads `Rows` runs that are `row_stride` apart. Those from `rows` on repeat the first. Where the runs are whole, all
/// the loads start before it waits for one.
template <int Rows>
OCTILE_DEVICE void load_runs(const View& view, int offset, int row_stride, int rows, int stride, int count,
                             float (&values)[Rows][kRun]) {
  const auto start = [&](int row) { return offset + (row < rows ? row * row_stride : 0); };
  if (Rows > 1 && row_stride % kRun == 0 && is_whole_run<kRun>(view, address_of(view, offset), stride, count)) {
    return with_storage(view.storage, [&](Storage storage) {
      const View known = typed(view, storage);
#pragma unroll
      for (int row = 0; row < Rows; ++row) load_whole_run(known, address_of(known, start(row)), values[row]);
    });
  }
#pragma unroll
  for (int row = 0; row < Rows; ++row) load_run(view, start(row), stride, count, values[row]);
}

OCTILE_DEVICE float load_one(const View& view, int offset) {
  float value[1];
  load_run(view, offset, 1, 1, value);
  return value[0];
}

/// A sum's last bits are arbitrary anyway, so convolutions round with one multiply-add; copies divide exactly.
enum class Rounding { Exact, Quick };

template <Rounding Mode, int Count>
OCTILE_DEVICE Words<Count / 4> pack_bytes(const View& view, const float (&values)[Count]) {
  float levels[Count];
  Words<Count / 4> words;
#pragma unroll
  for (int i = 0; i < Count; ++i) levels[i] = fmaf(values[i], view.inverse_scale, view.zero);
  if (view.float8) {
#pragma unroll
    for (int i = 0; i < Count / 4; ++i) words.at[i] = pack_float8(&levels[4 * i]);
    return words;
  }
#pragma unroll
  for (int i = 0; i < Count && Mode == Rounding::Exact; ++i) levels[i] = exact_level(view, values[i]);
#pragma unroll
  for (int i = 0; i < Count / 4; ++i) words.at[i] = pack_levels(&levels[4 * i]) ^ view.flip;
  return words;
}

/// Writes the first `count` of `Count` elements.
template <Rounding Mode = Rounding::Exact, int Count>
OCTILE_DEVICE void store_run(const View& view, int offset, int stride, int count, const float (&values)[Count]) {
  std::byte* address = address_of(view, offset);
  const bool whole = is_whole_run<Count>(view, address, stride, count);
  if (view.storage == Storage::Byte) {
    const Words<Count / 4> words = pack_bytes<Mode>(view, values);
    if (whole) {
      words_at<Count / 4>(address) = words;
      return;
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (i < count) address[i * stride] = static_cast<std::byte>(words.at[i / 4] >> (i % 4 * 8));
    }
  } else if (view.storage == Storage::Half) {
    Words<Count / 2> words;
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) words.at[i] = pack_halves(&values[2 * i]);
    if (whole) {
      words_at<Count / 2>(address) = words;
      return;
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (i < count) reinterpret_cast<std::uint16_t*>(address)[i * stride] = words.at[i / 2] >> (i % 2 * 16);
    }
  } else if (whole) {
    Words<Count> words;
#pragma unroll
    for (int i = 0; i < Count; ++i) words.at[i] = __float_as_uint(values[i]);
    words_at<Count>(address) = words;
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (i < count) reinterpret_cast<float*>(address)[i * stride] = values[i];
    }
  }
}

OCTILE_DEVICE void store_one(const View& view, int offset, float value) {
  const float values[4] = {value};
  store_run(view, offset, 1, 1, values);
}

}  // namespace octile::cuda
