#pragma once

// INT8, FP8 and FP16 convolution on sm_90a as an implicit GEMM: M = pixels, N = filters, K = channel slices * taps.
//
// Roles     One warp loads the input and one the weights, by TMA, each into a ring of its own. One to four warpgroups
//           multiply, each its own rows of the tile. The weight loader never waits for the previous kernel.
// Blocks    Persistent. A block keeps one tile of filters, so weights that fit are loaded once (`resident`).
// Turns     Warpgroups that share a tile multiply together and then finish together, while the tensor cores idle. With
//           `turns` each has tiles of its own, and they pass the tensor cores round: one multiplies, the others finish.
// Halo      At stride 1 the padded input is taken as one long row of pixels. A tile and its halo are loaded once, and
//           a tap is only an offset into them, which spares L2 eight ninths of a 3x3 layer's input traffic. Results
//           at padding positions are dropped.
// Instances In a model each launch starts with cold instruction caches, and code that is jumped over still costs: one
//           kernel with every epilogue made ResNet-50 13% slower. So each epilogue has instances of its own.
// Requires  No padding of an input with a zero point, because TMA pads with zero bytes. The biases take it out.

#include <utility>

#include "engine/cuda/kernels/epilogue.cuh"
#include "engine/cuda/kernels/hopper.cuh"

namespace octile::cuda {
namespace {

using Arguments = WarpgroupConvolution;

OCTILE_DEVICE int first_row(const Arguments& a, int turn, int tile_rows) {
  return (a.backwards ? a.row_tiles - 1 - turn : turn) * tile_rows;
}

OCTILE_DEVICE void load_input(const Arguments& a, uint32_t shared, Ring ring, int first_filter, int warpgroup_rows,
                              int warpgroups) {
  prefetch_map(&a.input_map);
  const Extent taps = a.halo ? Extent{1, 1} : a.taps.kernel;
  const int channel = first_channel(a.groups, first_filter);
  await_previous_kernel();
  for (int turn = blockIdx.y; turn < a.row_tiles; turn += gridDim.y) {
    const int row = first_row(a, turn, warpgroup_rows * warpgroups);
    Position corner = under_tap(locate(row, a.positions), a.taps, 0, 0);
    const int plane = split_off(corner.image, a.output_planes) * a.plane_stride - a.plane_pad;
    for (int slice = 0, from = channel, plane_tap = 0; slice < a.slices; ++slice, from += a.slice_channels) {
      if (a.plane_taps > 0 && from * a.plane_taps == a.groups.depth) {
        from = 0;
        plane_tap += a.plane_dilation;
      }
      for (int y = 0; y < taps.y; ++y) {
        for (int x = 0; x < taps.x; ++x, ring.advance()) {
          ring.claim(a.input_load_bytes);
          const uint32_t stage = shared + ring.stage * a.input_stage_bytes;
          const Extent tap{y * a.taps.dilation.y, x * a.taps.dilation.x};
          if (a.matrix) {
#pragma unroll 1
            for (int done = 0; done < warpgroups * warpgroup_rows; done += warpgroup_rows)
              load_matrix_box(stage + done * a.slice_bytes, &a.input_map, from, row + done, ring.full());
          } else if (a.plane_taps > 0) {
            load_voxels(stage, &a.input_map, from, corner, plane, tap, plane_tap, ring.full());
          } else {
            load_pixels(stage, &a.input_map, from, corner, tap, ring.full());
          }
        }
      }
    }
  }
}

OCTILE_DEVICE void load_weights(const Arguments& a, uint32_t shared, Ring ring, int first_filter, int columns) {
  const int bytes = columns * a.slice_bytes;
  const int blocks = a.slices * a.taps.kernel.y * a.taps.kernel.x;
  const auto load = [&](int block, int stage) {
    const std::byte* source =
        a.weights + static_cast<std::int64_t>(block) * a.weight_block_pitch + first_filter * a.slice_bytes;
    load_bytes(shared + a.weights_at + stage * bytes, source, bytes, ring.full());
  };
  if (a.resident) {
    arrive_expecting(ring.full(), blocks * bytes);
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) load(block, block);
    return;
  }
  for (int turn = blockIdx.y; turn < a.row_tiles; turn += gridDim.y) {
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, ring.advance()) {
      ring.claim(bytes);
      load(block, ring.stage);
    }
  }
}

/// What a multiplying warpgroup carries from tile to tile. Addresses are in units of 16 bytes.
struct Feed {
  Ring input, weights;
  uint32_t input_at, weights_at;
  int successor = -1;  ///< The warpgroup that waits for the next turn, if one does.
};

// A barrier's number in a register would make the block reserve all sixteen.
#define OCTILE_AT_BARRIER_OF(team, action)                                                                   \
  asm volatile("{.reg .pred p; setp.eq.u32 p, %0, 0; @p " action " 2, 256; setp.eq.u32 p, %0, 1; @p " action \
               " 3, 256; setp.eq.u32 p, %0, 2; @p " action " 4, 256; setp.eq.u32 p, %0, 3; @p " action       \
               " 5, 256;}" ::"r"(team)                                                                       \
               : "memory")
OCTILE_DEVICE void await_turn(int team) { OCTILE_AT_BARRIER_OF(team, "bar.sync"); }
OCTILE_DEVICE void give_turn(int team) { OCTILE_AT_BARRIER_OF(team, "bar.arrive"); }

template <Multiplier Type, int SliceBytes, int Stack, int Columns>
OCTILE_DEVICE void multiply_slice(Sums<Stack, Columns>& sums, uint32_t left, uint32_t right) {
  open_multiplies();
#pragma unroll
  for (int k = 0; k < SliceBytes / 16; k += 2) {
#pragma unroll
    for (int block = 0; block < Stack; ++block) {
      start_multiply<Type, Columns>(sums[block], describe_rows<SliceBytes>(left + block * 64 * SliceBytes / 16 + k),
                                    describe_rows<SliceBytes>(right + k), 1);
    }
  }
  close_multiplies();
}

/// A stage is released one group of multiplications late, so that the tensor cores always have one queued.
template <Multiplier Type, int SliceBytes, bool Resident, int Stack, int Columns>
OCTILE_DEVICE void multiply_tile(const Arguments& a, Feed& feed, Sums<Stack, Columns>& sums) {
  constexpr int kWeightStage = Columns * SliceBytes / 16;
  uint32_t used_input = 0;
  uint32_t used_weights = 0;
  uint32_t right = feed.weights_at;
  int load = 0;
#pragma unroll 1
  do {
    const uint32_t left = feed.input_at + feed.input.stage * (static_cast<uint32_t>(a.input_stage_bytes) / 16);
    await_phase(feed.input.full(), feed.input.parity);
    int tap = 0;
    int offset = 0;
#pragma unroll 1
    do {
      if constexpr (!Resident) {
        right = feed.weights_at + feed.weights.stage * kWeightStage;
        await_phase(feed.weights.full(), feed.weights.parity);
      }
      const int next_offset = a.tap_offsets[++tap];
      multiply_slice<Type, SliceBytes, Stack, Columns>(sums, left + offset, right);
      offset = next_offset;
      if constexpr (Resident) {
        right += kWeightStage;
      } else {
        await_multiplies<1>();
        arrive_once_per_warp(used_input);
        arrive_once_per_warp(used_weights);
        used_input = 0;
        used_weights = feed.weights.empty();
        feed.weights.advance();
      }
    } while (tap < a.taps_per_load);
    if constexpr (Resident) {
      if (load + 1 == a.loads_per_tile && feed.successor >= 0) give_turn(feed.successor);
      await_multiplies<1>();
      arrive_once_per_warp(used_input);
    }
    used_input = feed.input.empty();
    feed.input.advance();
  } while (++load < a.loads_per_tile);
  await_multiplies<0>();
  pin_registers<Stack * Columns / 2>(sums[0]);
  arrive_once_per_warp(used_input);
  if constexpr (!Resident) arrive_once_per_warp(used_weights);
}

/// The output pixel of a position, or -1.
OCTILE_DEVICE int pixel_at(const Arguments& a, int position) {
  if (position >= a.positions.count) return -1;
  if (!a.halo) return position;
  const Position at = locate(position, a.positions);
  return at.y < a.output.y && at.x < a.output.x ? (at.image * a.output.y + at.y) * a.output.x + at.x : -1;
}

template <Multiplier Type, int Stack, int Columns, int SliceBytes = 128>
OCTILE_DEVICE void multiply_tile_of_type(const Arguments& a, Feed& feed, Sums<Stack, Columns>& sums) {
  if constexpr (SliceBytes > 32) {
    if (a.slice_bytes < SliceBytes) return multiply_tile_of_type<Type, Stack, Columns, SliceBytes / 2>(a, feed, sums);
  }
  if (a.resident) {
    multiply_tile<Type, SliceBytes, true, Stack, Columns>(a, feed, sums);
  } else {
    multiply_tile<Type, SliceBytes, false, Stack, Columns>(a, feed, sums);
  }
}

/// `team` is one of `teams` that take the block's tiles in turn.
template <Path Kind, bool Rich, bool Float8, int Stack, int Columns>
OCTILE_DEVICE void compute(const Arguments& a, Feed feed, Destination<Stack> to, int tile_rows, int row_in_tile,
                           int team, int teams) {
  const int blocks = static_cast<int>(gridDim.y);
  if (a.resident) await_phase(feed.weights.full(), 0);
  feed.input.skip(team * a.loads_per_tile);
  await_previous_kernel();
  for (int turn = static_cast<int>(blockIdx.y) + team * blocks; turn < a.row_tiles; turn += teams * blocks) {
    const int row = first_row(a, turn, tile_rows) + row_in_tile;
#pragma unroll
    for (int i = 0; i < 2 * Stack; ++i) to.pixels[i / 2][i % 2] = pixel_at(a, row + i / 2 * 64 + i % 2 * 8);
    stage_along<Kind, Rich, Stack, Columns>(a.epilogue, to);
    Sums<Stack, Columns> sums = {};
    pin_registers<Stack * Columns / 2>(sums[0]);
    if (teams > 1) {
      // The order also keeps a warpgroup from waiting for a phase of the ring that is two ahead, and looks like the
      // last.
      if (turn >= blocks) await_turn(team);
      feed.successor = turn + blocks < a.row_tiles ? (team + 1 < teams ? team + 1 : 0) : -1;
    }
    if constexpr (Float8) {
      multiply_tile_of_type<Multiplier::Float8, Stack, Columns>(a, feed, sums);
    } else if (a.multiplier == Multiplier::UInt8) {
      multiply_tile_of_type<Multiplier::UInt8, Stack, Columns>(a, feed, sums);
    } else if (Kind == Path::Levels || a.multiplier == Multiplier::Int8) {
      multiply_tile_of_type<Multiplier::Int8, Stack, Columns>(a, feed, sums);
    } else {
      multiply_tile_of_type<Multiplier::Half, Stack, Columns>(a, feed, sums);
    }
    if (teams > 1) feed.input.skip((teams - 1) * a.loads_per_tile);
    await_copy_groups<0>();
    finish_along<Kind, Rich, Stack, Columns, Float8>(a.epilogue, sums, to);
  }
}

template <Path Kind, bool Rich, bool Float8, int Stack, int Columns, int MaxWarpgroups, int LoaderThreads>
__global__ void __launch_bounds__(MaxWarpgroups * 128 + LoaderThreads, 1)
    warpgroup_convolution(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) std::byte memory[];
  let_next_kernel_start();
  const uint32_t shared = shared_address(memory);
  const int warpgroups = (static_cast<int>(blockDim.x) - LoaderThreads) / 128;
  const int sharing = a.turns ? 1 : warpgroups;  // A tile.
  const int first_filter = static_cast<int>(blockIdx.x) * Columns;
  const Ring input{shared + a.barriers_at, a.input_stages};
  const Ring weights{input.barriers + kBarrierBytes / 2, a.weight_stages};
  auto* columns = reinterpret_cast<ColumnPair*>(memory + a.columns_at);

  if (threadIdx.x < kBarrierBytes / 8) {
    init_barrier(input.barriers + threadIdx.x * 8, threadIdx.x % 2 == 0 ? 1 : sharing * 4);
    publish_to_copy_engine();
  }
  __syncthreads();

  // The shuffle tells the compiler that a warp agrees, which keeps the descriptors in uniform registers.
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / 32, 0);
  if (warp >= warpgroups * 4) {
    if constexpr (LoaderThreads == 128) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp % 4 >= 2 || !is_elected()) return;
    if (warp % 4 == 0) {
      load_input(a, shared, input, first_filter, Stack * 64, sharing);
    } else {
      load_weights(a, shared, weights, first_filter, Columns);
    }
    return;
  }
  if constexpr (LoaderThreads == 128)
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MaxWarpgroups == 2 ? 232 : 152));
  if (threadIdx.x < Columns / 2) columns[threadIdx.x] = a.epilogue.columns[first_filter / 2 + threadIdx.x];
  auto* gains = reinterpret_cast<float*>(columns + Columns / 2);
  if (Rich && a.epilogue.gains != nullptr && threadIdx.x < Columns / 2) {
    words_at<2>(gains + 2 * threadIdx.x) = words_at<2>(a.epilogue.gains + first_filter + 2 * threadIdx.x);
  }
  asm volatile("bar.sync 1, %0;" ::"r"(warpgroups * 128) : "memory");
  const int warpgroup_row = a.turns ? 0 : warp / 4 * Stack * 64;
  compute<Kind, Rich, Float8, Stack, Columns>(
      a, {input, weights, (shared + warpgroup_row * a.slice_bytes) / 16, (shared + a.weights_at) / 16},
      {.first_filter = first_filter,
       .columns = columns,
       .staging = memory + a.residual_at,
       .thread = static_cast<int>(threadIdx.x),
       .threads = warpgroups * 128,
       .gains = gains},
      sharing * Stack * 64, warpgroup_row + warp % 4 * 16 + threadIdx.x % 32 / 4, a.turns ? warp / 4 : 0,
      a.turns ? warpgroups : 1);
}

template <Path Kind, bool Rich, bool Float8, WarpgroupTile Tile>
const void* kernel_of_tile() {
  if constexpr (Kind == Path::Gated && Tile.columns % kGatedColumns != 0) {
    return nullptr;
  } else {
    return reinterpret_cast<const void*>(
        warpgroup_convolution<Kind, Rich, Float8, Tile.stack, Tile.columns, Tile.max_warpgroups, Tile.loader_threads>);
  }
}

template <Path Kind, bool Rich, bool Float8, std::size_t... Tiles>
const void* kernel_of(int tile, std::index_sequence<Tiles...> /*all*/) {
  const void* const kernels[] = {kernel_of_tile<Kind, Rich, Float8, kWarpgroupTiles[Tiles]>()...};
  return kernels[tile];
}

template <Path Kind, bool Rich, bool Float8 = false>
const void* kernel_of(int tile) {
  return kernel_of<Kind, Rich, Float8>(tile, std::make_index_sequence<std::size(kWarpgroupTiles)>());
}

}  // namespace
}  // namespace octile::cuda
