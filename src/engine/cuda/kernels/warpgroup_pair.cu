// Two pointwise INT8 layers in one kernel on sm_90a: the end of a bottleneck with the start of the next, or a narrow
// feed-forward block. Apart, both are bound by moving the wide tensor between them, which here is never read, and is
// written only if another layer needs it.
//
// Middle    A warpgroup finishes 64 of the first layer's filters at a time. The levels that a thread then holds are its
//           operands of the second layer, whose channels are packed in that order.
// Blocks    Persistent, with all the weights in shared memory. Each warpgroup loads and finishes tiles of its own.

#include "engine/cuda/kernels/entry_points.h"

#ifdef OCTILE_WITHOUT_HOPPER
const void* octile::cuda::warpgroup_pair_kernel(int /*tile*/, const Epilogue& /*first*/, const Epilogue& /*second*/) {
  return nullptr;
}
#else

#include <utility>

#include "engine/cuda/kernels/epilogue.cuh"
#include "engine/cuda/kernels/hopper.cuh"

namespace octile::cuda {
namespace {

using Arguments = WarpgroupPair;

constexpr int kSliceBytes = kPairSliceBytes;
constexpr int kBoxBytes = 64 * kSliceBytes;
constexpr int kChunkRun = kPathRun<Path::Levels, kPairChunk>;

OCTILE_DEVICE int first_row(const Arguments& a, int turn) { return (a.backwards ? a.row_tiles - 1 - turn : turn) * 64; }

OCTILE_DEVICE void load_tile(const Arguments& a, int row, uint32_t stages, const Ring& ring) {
  ring.claim(a.slices * kBoxBytes);
#pragma unroll 1
  for (int slice = 0; slice < a.slices; ++slice) {
    load_matrix_box(stages + (ring.stage * a.slices + slice) * kBoxBytes, &a.input_map, slice * kSliceBytes, row,
                    ring.full());
  }
}

/// Addresses are in units of 16 bytes.
template <Multiplier Type>
OCTILE_DEVICE void multiply_first(const Arguments& a, uint32_t input, uint32_t weights, Sums<1, kPairChunk>& sums) {
  int pair = 0;
#pragma unroll 1
  do {
    open_multiplies();
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      start_multiply<Type, kPairChunk>(sums[0], describe_rows<kSliceBytes>(input + 2 * step),
                                       describe_rows<kSliceBytes>(weights + 2 * step), pair + step);
    }
    close_multiplies();
    input += pair % 2 == 0 ? 4 : kBoxBytes / 16 - 4;
    weights += pair % 2 == 0 ? 4 : a.middle * (kSliceBytes / 16) - 4;
  } while (++pair < a.step_pairs);
  await_multiplies<0>();
}

/// L2 fetches the 256 bytes around these 16. The output may overwrite the residual, and reading the rest of a line that
/// is partly overwritten made the kernel five times slower.
OCTILE_DEVICE Words<4> load_with_line(const std::byte* address) {
  Words<4> words;
  asm volatile("ld.global.cg.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "l"(address)
               : "memory");
  return words;
}

/// A thread's two rows of a tile; -1 past the last.
OCTILE_DEVICE void find_pixels(const Arguments& a, int turn, int (&pixels)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row =
        first_row(a, turn) + static_cast<int>(threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4) + half * 8;
    pixels[half] = row < a.rows ? row : -1;
  }
}

/// A thread's runs of the middle tensor, in its two rows.
struct Runs {
  uint32_t output[2], residual[2];  ///< Offsets in the first chunk.
  bool stored[2];
  int channels;  ///< From the first of those on.
  Words<4> addends[2];

  OCTILE_DEVICE void load_addends(const Epilogue& epilogue, int first) {
    if (epilogue.residual_kind == Epilogue::Residual::None || first >= channels) return;
#pragma unroll
    for (int row = 0; row < 2; ++row)
      addends[row] = load_with_line(epilogue.residual.view.data + first + residual[row]);
  }
};

/// Those of the tile at `turn`, with their first addends on their way.
template <bool Rich>
OCTILE_DEVICE Runs start_runs(const Arguments& a, int turn) {
  int pixels[2];
  find_pixels(a, turn, pixels);
  const Epilogue& epilogue = a.layers[0].epilogue;
  Runs runs{.channels = epilogue.filters - quad_lane() * kChunkRun};
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    runs.output[row] = pixels[row] * epilogue.outputs[0].pitch + quad_lane() * kChunkRun;
    runs.residual[row] = max(pixels[row], 0) * epilogue.residual.pitch + quad_lane() * kChunkRun;
    runs.stored[row] = pixels[row] >= 0 && epilogue.outputs[0].view.data != nullptr;
  }
  if (!Rich && turn < a.row_tiles) runs.load_addends(epilogue, 0);
  return runs;
}

/// From the sums of the chunk that starts at filter `first` to the second layer's two steps of unsigned operands.
template <bool Rich>
OCTILE_DEVICE void finish_chunk(const PairLayer& layer, const std::byte* memory, int first,
                                const Sums<1, kPairChunk>& sums, Runs& runs, Words<4> (&steps)[2]) {
  const Epilogue& epilogue = layer.epilogue;
  float levels[2][kChunkRun];
  scale_sums<true, 1, kPairChunk>(
      sums, {.columns = reinterpret_cast<const ColumnPair*>(memory + layer.columns_at) + first / 2}, 0, levels);
  if constexpr (Rich) {
    bend_into_levels(epilogue, levels,
                     reinterpret_cast<const float*>(memory + layer.gains_at) + first + quad_lane() * kChunkRun);
  } else if (epilogue.residual_kind != Epilogue::Residual::None) {
#pragma unroll
    for (int row = 0; row < 2; ++row) add_levels(epilogue.residual.view, runs.addends[row], levels[row]);
    runs.load_addends(epilogue, first + kPairChunk);
  }
  clip_levels(epilogue, levels);
  const View& output = epilogue.outputs[0].view;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    Words<4> words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      steps[i / 2].at[i % 2 * 2 + row] = pack_levels(&levels[row][4 * i]);
      words.at[i] = steps[i / 2].at[i % 2 * 2 + row] ^ output.flip;
    }
    if (runs.stored[row] && first < runs.channels) words_at<4>(output.data + first + runs.output[row]) = words;
  }
}

template <bool Rich, int Columns>
OCTILE_DEVICE void multiply_tile(const Arguments& a, const std::byte* memory, uint32_t input, Runs& runs,
                                 Sums<1, kPairChunk>& middle, Sums<1, Columns>& sums) {
  const uint32_t shared = shared_address(memory);
#pragma unroll 1
  for (int first = 0; first < a.middle; first += kPairChunk) {
    const uint32_t inner = (shared + a.layers[0].weights_at + first * kSliceBytes) / 16;
    if (a.multiplier == Multiplier::UInt8) {
      multiply_first<Multiplier::UInt8>(a, input, inner, middle);
    } else {
      multiply_first<Multiplier::Int8>(a, input, inner, middle);
    }
    pin_registers<kPairChunk / 2>(middle[0]);
    Words<4> steps[2];
    finish_chunk<Rich>(a.layers[0], memory, first, middle, runs, steps);
    const uint32_t outer =
        (shared + a.layers[1].weights_at + (first & -kSliceBytes) * Columns + (first & kPairChunk)) / 16;
    pin_registers<8>(steps[0].at);
    open_multiplies();
#pragma unroll
    for (int step = 0; step < 2; ++step)
      start_multiply_of_registers<Columns>(sums[0], steps[step], describe_rows<kSliceBytes>(outer + 2 * step),
                                           first + step);
    close_multiplies();
    await_multiplies<0>();
    pin_registers<Columns / 2>(sums[0]);
  }
}

OCTILE_DEVICE void copy_tables(const PairLayer& layer, int filters, std::byte* memory) {
#pragma unroll 1
  for (int first = 0; first < filters / 2; first += static_cast<int>(blockDim.x)) {
    const int pair = first + static_cast<int>(threadIdx.x);
    if (pair < filters / 2) start_copy<16>(memory + layer.columns_at + pair * 16, layer.epilogue.columns + pair);
    if (pair < filters / 2 && layer.epilogue.gains != nullptr)
      start_copy<8>(memory + layer.gains_at + pair * 8, layer.epilogue.gains + pair * 2);
  }
}

/// A `Rich` first layer has no residual. Unless it is, the second is plain too.
template <bool Rich, Path Kind, int Columns, int MaxWarpgroups>
__global__ void __launch_bounds__(MaxWarpgroups * 128, 1) warpgroup_pair(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) std::byte memory[];
  let_next_kernel_start();
  const uint32_t shared = shared_address(memory);
  const int warpgroups = static_cast<int>(blockDim.x) / 128;
  const uint32_t weights_full = shared + a.barriers_at + warpgroups * kPairStages * 16;
  if (threadIdx.x <= warpgroups * kPairStages * 2) {
    init_barrier(shared + a.barriers_at + threadIdx.x * 8, threadIdx.x % 2 == 0 ? 1 : 4);
    publish_to_copy_engine();
  }
  copy_tables(a.layers[0], a.middle, memory);
  copy_tables(a.layers[1], Columns, memory);
  close_copy_group();
  await_copy_groups<0>();
  __syncthreads();
  // The shuffle tells the compiler that a warp agrees, which keeps the descriptors in uniform registers.
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / 32, 0);
  if (warp == 0 && is_elected()) {
    prefetch_map(&a.input_map);
    arrive_expecting(weights_full, a.layers[0].weight_bytes + a.layers[1].weight_bytes);
    for (const PairLayer& layer : a.layers)
      load_bytes(shared + layer.weights_at, layer.weights, layer.weight_bytes, weights_full);
  }

  const int team = warp / 4;
  const uint32_t stages = shared + team * kPairStages * a.slices * kBoxBytes;
  const int stride = warpgroups * static_cast<int>(gridDim.x);
  int turn = team * static_cast<int>(gridDim.x) + static_cast<int>(blockIdx.x);
  Ring ring{shared + a.barriers_at + team * kPairStages * 16, kPairStages};
  Destination<1> to{.columns = reinterpret_cast<const ColumnPair*>(memory + a.layers[1].columns_at),
                    .staging = memory + a.residual_at,
                    .thread = static_cast<int>(threadIdx.x),
                    .threads = static_cast<int>(blockDim.x),
                    .gains = reinterpret_cast<const float*>(memory + a.layers[1].gains_at)};
  Sums<1, kPairChunk> middle = {};
  Sums<1, Columns> sums = {};
  await_previous_kernel();
  if (turn < a.row_tiles && warp % 4 == 0 && is_elected()) load_tile(a, first_row(a, turn), stages, ring);
  Runs runs = start_runs<Rich>(a, turn);
  await_phase(weights_full, 0);
  for (; turn < a.row_tiles; turn += stride) {
    const Ring reading = ring;
    ring.advance();
    if (turn + stride < a.row_tiles && warp % 4 == 0 && is_elected())
      load_tile(a, first_row(a, turn + stride), stages, ring);
    find_pixels(a, turn, to.pixels[0]);
    stage_along<Kind, Rich, 1, Columns>(a.layers[1].epilogue, to);
    await_phase(reading.full(), reading.parity);
    __syncwarp();
    multiply_tile<Rich, Columns>(a, memory, (stages + reading.stage * a.slices * kBoxBytes) / 16, runs, middle, sums);
    arrive_once_per_warp(reading.empty());
    runs = start_runs<Rich>(a, turn + stride);
    await_copy_groups<0>();
    finish_along<Kind, Rich, 1, Columns>(a.layers[1].epilogue, sums, to);
  }
}

template <bool Rich, Path Kind, std::size_t... Tiles>
const void* kernel_of(int tile, std::index_sequence<Tiles...> /*all*/) {
  const void* const kernels[] = {reinterpret_cast<const void*>(
      warpgroup_pair<Rich, Kind, kPairTiles[Tiles].columns, kPairTiles[Tiles].max_warpgroups>)...};
  return kernels[tile];
}

}  // namespace

const void* warpgroup_pair_kernel(int tile, const Epilogue& first, const Epilogue& second) {
  constexpr auto kAll = std::make_index_sequence<std::size(kPairTiles)>();
  if (is_plain(first) && is_plain(second)) return kernel_of<false, Path::Levels>(tile, kAll);
  return second.path == Path::Levels ? kernel_of<true, Path::Levels>(tile, kAll)
                                     : kernel_of<true, Path::Halves>(tile, kAll);
}

}  // namespace octile::cuda

#endif
