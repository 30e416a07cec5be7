#pragma once

// Index arithmetic, launch order and shared-memory access for every kernel.

#include <cstdint>

#include "engine/cuda/arguments.h"

#define OCTILE_DEVICE __device__ __forceinline__

namespace octile::cuda {

using std::uint32_t;

constexpr uint32_t kAllLanes = 0xFFFFFFFF;

OCTILE_DEVICE int quotient(int number, const Divisor& divisor) {
  return static_cast<int>((__umulhi(number, divisor.multiplier) + number) >> divisor.shift);
}

/// Returns the remainder and leaves the quotient in `number`.
OCTILE_DEVICE int split_off(int& number, const Divisor& divisor) {
  const int whole = quotient(number, divisor);
  const int rest = number - whole * static_cast<int>(divisor.value);
  number = whole;
  return rest;
}

struct Position {
  int image, y, x;
};

OCTILE_DEVICE Position locate(int index, const Raster& raster) {
  const int x = split_off(index, raster.width);
  const int y = split_off(index, raster.height);
  return {index, y, x};
}

OCTILE_DEVICE int offset_of(const Image& image, const Position& at) {
  return at.image * image.image_stride + at.y * image.row_stride + at.x * image.column_stride;
}

OCTILE_DEVICE bool is_inside(int index, int length) {
  return static_cast<uint32_t>(index) < static_cast<uint32_t>(length);
}

OCTILE_DEVICE bool is_inside(const Image& image, const Position& at) {
  return is_inside(at.y, image.height) && is_inside(at.x, image.width);
}

/// The input pixel under tap (y, x) of the window of `output`.
OCTILE_DEVICE Position under_tap(const Position& output, const Taps& taps, int y, int x) {
  return {output.image, output.y * taps.stride.y + y * taps.dilation.y - taps.pad.y,
          output.x * taps.stride.x + x * taps.dilation.x - taps.pad.x};
}

OCTILE_DEVICE int first_channel(const Groups& groups, int filter) {
  return quotient(filter, groups.filters) * groups.depth & -groups.alignment;
}

OCTILE_DEVICE int thread_number() { return static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x); }

/// Programmatic dependent launch: the next kernel may start and fetch its weights while this one works.
OCTILE_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Must come before any access to activations, and every block must get here.
OCTILE_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

OCTILE_DEVICE void fetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

OCTILE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// `Count` words that move as one access (two for eight words).
template <int Count>
struct alignas(Count >= 4 ? 16 : Count * 4) Words {
  uint32_t at[Count];
};

template <int Count>
OCTILE_DEVICE Words<Count>& words_at(const void* address) {
  return *static_cast<Words<Count>*>(const_cast<void*>(address));
}

/// Copies 4, 8 or 16 bytes to shared memory, without waiting where the GPU can.
template <int Bytes>
OCTILE_DEVICE void start_copy(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(shared)), "l"(global), "n"(Bytes)
                 : "memory");
  }
#else
  words_at<Bytes / 4>(shared) = words_at<Bytes / 4>(global);
#endif
}

/// The same for 16 bytes, which are zeros unless `exists`. Only then is `global` read.
OCTILE_DEVICE void start_copy_or_zero(void* shared, const void* global, bool exists) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{.reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, absent;}" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(static_cast<uint32_t>(exists))
      : "memory");
#else
  words_at<4>(shared) = exists ? words_at<4>(global) : Words<4>{};
#endif
}

/// The same for the first `bytes` of 16. The rest become zeros. It needs Ampere or later.
OCTILE_DEVICE void start_partial_copy(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global), "r"(bytes)
               : "memory");
}

OCTILE_DEVICE void close_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/// Waits until at most `Pending` of this thread's groups of copies are under way.
template <int Pending>
OCTILE_DEVICE void await_copy_groups() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

/// Maps a float's bits to an integer of the same order, and back.
OCTILE_DEVICE uint32_t ordered_bits(uint32_t bits) { return bits ^ (static_cast<int>(bits) >> 31 & 0x7FFFFFFF); }

}  // namespace octile::cuda
