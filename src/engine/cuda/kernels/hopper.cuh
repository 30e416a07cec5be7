#pragma once

// Thin wrappers of sm_90a's barriers, bulk copies (TMA) and wgmma. Shared memory is named by its 32-bit address.

#include "engine/cuda/kernels/basics.cuh"

namespace octile::cuda {

OCTILE_DEVICE void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

/// Makes what this thread wrote to shared memory, fresh barriers included, visible to the copy engine.
OCTILE_DEVICE void publish_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// True in one thread of the warp. The compiler knows that, and issues copies without looping over the lanes.
OCTILE_DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

/// Does nothing if `barrier` is 0.
OCTILE_DEVICE void arrive_once_per_warp(uint32_t barrier) {
  asm volatile(
      "{.reg .pred p; setp.eq.u32 p, %1, 0; setp.ne.and.u32 p, %0, 0, p;\n"
      "@p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(barrier),
      "r"(threadIdx.x % 32)
      : "memory");
}

OCTILE_DEVICE void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

OCTILE_DEVICE void await_phase(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{.reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

/// A position in a ring of stages, each with a `full` and an `empty` barrier.
struct Ring {
  uint32_t barriers;
  int stages;
  int stage = 0;
  uint32_t parity = 0;

  OCTILE_DEVICE uint32_t full() const { return barriers + stage * 16; }
  OCTILE_DEVICE uint32_t empty() const { return full() + 8; }
  OCTILE_DEVICE void advance() {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }
  OCTILE_DEVICE void skip(int count) {
#pragma unroll 1
    for (stage += count; stage >= stages; stage -= stages) parity ^= 1;
  }
  /// Waits until the stage is free, and announces its bytes.
  OCTILE_DEVICE void claim(int bytes) const {
    await_phase(empty(), parity ^ 1);
    arrive_expecting(full(), bytes);
  }
};

OCTILE_DEVICE void prefetch_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

OCTILE_DEVICE void load_bytes(uint32_t shared, const void* global, int bytes, uint32_t barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared),
               "l"(global), "r"(bytes), "r"(barrier)
               : "memory");
}

/// Copies to the same place in another block of the cluster, and signals the same barrier there.
OCTILE_DEVICE void send_to_block(uint32_t block, uint32_t shared, int bytes, uint32_t barrier) {
  asm volatile(
      "{.reg .b32 target, signal;\n"
      "mapa.shared::cluster.u32 target, %1, %0; mapa.shared::cluster.u32 signal, %3, %0;\n"
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [target], [%1], %2, [signal];}" ::"r"(
          block),
      "r"(shared), "r"(bytes), "r"(barrier)
      : "memory");
}

OCTILE_DEVICE void load_matrix_box(uint32_t shared, const void* map, int column, int row, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          shared),
      "l"(map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

/// The same from one of many matrices, which are numbered along two axes.
OCTILE_DEVICE void load_matrix_box(uint32_t shared, const void* map, int column, int row, const Extent& matrix,
                                   uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(shared),
      "l"(map), "r"(column), "r"(row), "r"(matrix.x), "r"(matrix.y), "r"(barrier)
      : "memory");
}

/// Loads the map's number of pixels, walking from `corner` by the map's strides, each displaced by `tap`.
OCTILE_DEVICE void load_pixels(uint32_t shared, const void* map, int channel, const Position& corner, const Extent& tap,
                               uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(shared),
      "l"(map), "r"(channel), "r"(corner.x), "r"(corner.y), "r"(corner.image), "r"(barrier),
      "h"(static_cast<std::uint16_t>(tap.x)), "h"(static_cast<std::uint16_t>(tap.y))
      : "memory");
}

/// The same in volumes, of which `corner.image` is one.
OCTILE_DEVICE void load_voxels(uint32_t shared, const void* map, int channel, const Position& corner, int plane,
                               const Extent& tap, int plane_tap, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], {%8, %9, %10};" ::"r"(shared),
      "l"(map), "r"(channel), "r"(corner.x), "r"(corner.y), "r"(plane), "r"(corner.image), "r"(barrier),
      "h"(static_cast<std::uint16_t>(tap.x)), "h"(static_cast<std::uint16_t>(tap.y)),
      "h"(static_cast<std::uint16_t>(plane_tap))
      : "memory");
}

OCTILE_DEVICE void open_multiplies() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
OCTILE_DEVICE void close_multiplies() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
OCTILE_DEVICE void await_multiplies() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving uses of `count` registers across an asynchronous multiplication.
template <int Count>
OCTILE_DEVICE void pin_registers(uint32_t* registers) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

/// Describes K-major rows of `RowBytes`, swizzled at that width, that start `sixteenths` * 16 bytes into shared
/// memory. The swizzle depends on the address alone, so a matrix may start at any row.
template <int RowBytes>
OCTILE_DEVICE std::uint64_t describe_rows(uint32_t sixteenths) {
  constexpr std::uint64_t kSwizzle = RowBytes == 128 ? 1 : RowBytes == 64 ? 2 : 3;
  return kSwizzle << 62 | std::uint64_t{8 * RowBytes / 16} << 32 | sixteenths;
}

// clang-format off
#define OCTILE_SUMS_4(at) "+r"(sums[at]), "+r"(sums[at + 1]), "+r"(sums[at + 2]), "+r"(sums[at + 3])
#define OCTILE_SUMS_16(at) OCTILE_SUMS_4(at), OCTILE_SUMS_4(at + 4), OCTILE_SUMS_4(at + 8), OCTILE_SUMS_4(at + 12)
#define OCTILE_SUMS_32(at) OCTILE_SUMS_16(at), OCTILE_SUMS_16(at + 16)
#define OCTILE_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define OCTILE_NAMES_32 OCTILE_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define OCTILE_NAMES_48 OCTILE_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define OCTILE_NAMES_64 OCTILE_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define OCTILE_NAMES_80 OCTILE_NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define OCTILE_NAMES_96 OCTILE_NAMES_80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define OCTILE_WGMMA_AS(form, names, left, right, flag, options, ...)                                  \
  asm volatile("{.reg .pred adds; setp.ne.u32 adds, %" #flag ", 0;\n"                                  \
               "wgmma.mma_async.sync.aligned." form " {" names "}, %" #left ", %" #right ", adds" options ";}" \
               : __VA_ARGS__ : "l"(a), "l"(b), "r"(adds))
#define OCTILE_WGMMA(shape, names, left, right, flag, ...)                                             \
  if constexpr (Type == Multiplier::Int8) {                                                            \
    OCTILE_WGMMA_AS(shape "k32.s32.s8.s8", names, left, right, flag, "", __VA_ARGS__);                 \
  } else if constexpr (Type == Multiplier::UInt8) {                                                    \
    OCTILE_WGMMA_AS(shape "k32.s32.u8.s8", names, left, right, flag, "", __VA_ARGS__);                 \
  } else if constexpr (Type == Multiplier::Float8) {                                                   \
    OCTILE_WGMMA_AS(shape "k32.f32.e4m3.e4m3", names, left, right, flag, ", 1, 1", __VA_ARGS__);       \
  } else {                                                                                             \
    OCTILE_WGMMA_AS(shape "k16.f32.f16.f16", names, left, right, flag, ", 1, 1, 0, 0", __VA_ARGS__);   \
  }
#define OCTILE_HELD_WGMMA(shape, names, operands, flag, ...)                                           \
  asm volatile("{.reg .pred adds; setp.ne.u32 adds, %" #flag ", 0;\n"                                  \
               "wgmma.mma_async.sync.aligned." shape "k32.s32.u8.s8 {" names "}, " operands ", adds;}" \
               : __VA_ARGS__ : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b), "r"(adds));
// clang-format on

/// Starts multiplying the 64 rows that `a` describes by the `Columns` rows of `b`, over 32 bytes of each. The products
/// replace the sums, unless it `adds`.
template <Multiplier Type, int Columns>
OCTILE_DEVICE void start_multiply(uint32_t* sums, std::uint64_t a, std::uint64_t b, uint32_t adds) {
  if constexpr (Columns == 192) {
    OCTILE_WGMMA("m64n192", OCTILE_NAMES_96, 96, 97, 98, OCTILE_SUMS_32(0), OCTILE_SUMS_32(32), OCTILE_SUMS_32(64))
  } else if constexpr (Columns == 160) {
    OCTILE_WGMMA("m64n160", OCTILE_NAMES_80, 80, 81, 82, OCTILE_SUMS_32(0), OCTILE_SUMS_32(32), OCTILE_SUMS_16(64))
  } else if constexpr (Columns == 128) {
    OCTILE_WGMMA("m64n128", OCTILE_NAMES_64, 64, 65, 66, OCTILE_SUMS_32(0), OCTILE_SUMS_32(32))
  } else if constexpr (Columns == 96) {
    OCTILE_WGMMA("m64n96", OCTILE_NAMES_48, 48, 49, 50, OCTILE_SUMS_32(0), OCTILE_SUMS_16(32))
  } else if constexpr (Columns == 64) {
    OCTILE_WGMMA("m64n64", OCTILE_NAMES_32, 32, 33, 34, OCTILE_SUMS_32(0))
  } else {
    static_assert(Columns == 32);
    OCTILE_WGMMA("m64n32", OCTILE_NAMES_16, 16, 17, 18, OCTILE_SUMS_16(0))
  }
}

/// The same for unsigned bytes that are held as for mma.sync.
template <int Columns>
OCTILE_DEVICE void start_multiply_of_registers(uint32_t* sums, const Words<4>& a, std::uint64_t b, uint32_t adds) {
  if constexpr (Columns == 192) {
    OCTILE_HELD_WGMMA("m64n192", OCTILE_NAMES_96, "{%96,%97,%98,%99}, %100", 101, OCTILE_SUMS_32(0), OCTILE_SUMS_32(32),
                      OCTILE_SUMS_32(64))
  } else if constexpr (Columns == 128) {
    OCTILE_HELD_WGMMA("m64n128", OCTILE_NAMES_64, "{%64,%65,%66,%67}, %68", 69, OCTILE_SUMS_32(0), OCTILE_SUMS_32(32))
  } else if constexpr (Columns == 96) {
    OCTILE_HELD_WGMMA("m64n96", OCTILE_NAMES_48, "{%48,%49,%50,%51}, %52", 53, OCTILE_SUMS_32(0), OCTILE_SUMS_16(32))
  } else {
    static_assert(Columns == 64);
    OCTILE_HELD_WGMMA("m64n64", OCTILE_NAMES_32, "{%32,%33,%34,%35}, %36", 37, OCTILE_SUMS_32(0))
  }
}

/// Starts sums += 64 x 16 halves, held as for mma.sync, times the 64 columns of the 16 rows that `b` describes.
OCTILE_DEVICE void start_multiply_by_columns(uint32_t* sums, const Words<4>& a, std::uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" OCTILE_NAMES_32
               "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
               : OCTILE_SUMS_32(0)
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b));
}

}  // namespace octile::cuda
