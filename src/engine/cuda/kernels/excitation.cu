// Squeeze-and-excitation in one kernel: the mean of each channel, two small products, and the image times the gates
// that they give, with a residual if there is one. As four kernels it would be mostly waiting.
//
// The blocks of an image each take some of its pixels, and each computes all the gates. For the means they either read
// the whole image, or form a cluster and read each other's sums.

#include "engine/cuda/kernels/activation.cuh"
#include "engine/cuda/kernels/arithmetic.cuh"
#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/runs.cuh"

namespace octile::cuda {
namespace {

using Arguments = ExcitationArguments;

/// A thread takes one run of channels in every `lanes`-th pixel.
struct Share {
  int run, lane, lanes;
};

OCTILE_DEVICE int own_thread() { return static_cast<int>(threadIdx.x); }

OCTILE_DEVICE std::byte* piece_of(const Pixels& image, int pixel, int run) {
  return image.view.data + (pixel * image.pitch + run * kByteRun);
}

/// Leaves the sums of the unsigned levels of the pixels from `first` to `end` in `totals`, by channel.
OCTILE_DEVICE void add_up(const Arguments& a, const Share& share, int first, int end, uint32_t* partials, int* totals) {
  constexpr int kLoadsAtOnce = 8;
  const uint32_t flip = a.input.view.flip;
  Words<8> pairs{};  // Channels 0 and 2 of a word, then 1 and 3, in 16 bits each.
#pragma unroll 1
  for (int pixel = share.lane < share.lanes ? first + share.lane : end; pixel < end;
       pixel += kLoadsAtOnce * share.lanes) {
    Words<4> loaded[kLoadsAtOnce];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const int own = pixel + i * share.lanes;
      loaded[i] = own < end ? words_at<4>(piece_of(a.input, own, share.run)) : Words<4>{flip, flip, flip, flip};
    }
#pragma unroll
    for (int i = 0; i < 4 * kLoadsAtOnce; ++i)
      add_byte_pairs(loaded[i / 4].at[i % 4] ^ flip, pairs.at[i % 4 * 2], pairs.at[i % 4 * 2 + 1]);
  }
  words_at<8>(partials + own_thread() * 8) = pairs;
  __syncthreads();
  // Few channels have many lanes, so several threads share one pair of them.
  const int words = static_cast<int>(a.runs.value) * 8;
  const int teams = max(share.lanes / 8, 1);
  for (int index = own_thread(); index < teams * words; index += kExcitationThreads) {
    const int team = quotient(index / 8, a.runs);
    const int word = index - team * words;
    int sums[2] = {};
#pragma unroll 4
    for (int lane = team; lane < share.lanes; lane += teams) {
      const uint32_t pair = partials[lane * words + word];
      sums[0] += static_cast<int>(pair & 0xFFFF);
      sums[1] += static_cast<int>(pair >> 16);
    }
    for (const int i : {0, 1}) atomicAdd(totals + word / 2 * 4 + word % 2 + i * 2, sums[i]);
  }
}

OCTILE_DEVICE uint32_t level_of(const View& format, float value) {
  const float levels[4] = {exact_level(format, value)};
  return pack_levels(levels) & 0xFF;
}

OCTILE_DEVICE void take_means(const Arguments& a, const int* totals, std::uint8_t* levels) {
#if __CUDA_ARCH__ >= 900
  if (a.clustered) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
  if (!a.clustered) __syncthreads();
  const View& input = a.input.view;
  for (int channel = own_thread(); channel < a.channels; channel += kExcitationThreads) {
    int sum = a.clustered ? 0 : totals[channel];
#if __CUDA_ARCH__ >= 900
#pragma unroll 4
    for (int block = 0; a.clustered && block < gridDim.x; ++block)
      sum += *static_cast<const int*>(__cluster_map_shared_rank(totals + channel, block));
#endif
    const float share = input.scale / static_cast<float>(a.pixels);
    levels[channel] = level_of(a.means.view, static_cast<float>(sum - static_cast<int>(input.zero) * a.pixels) * share);
  }
#if __CUDA_ARCH__ >= 900
  if (a.clustered) asm volatile("barrier.cluster.arrive;" ::: "memory");  // No block may end while another reads it.
#endif
}

/// Calls `finish(filter, value)` once for each filter, when no thread reads `levels` any more. `sums` start as the
/// layer's initial ones.
template <typename Finish>
OCTILE_DEVICE void multiply(const SmallProduct& layer, const std::byte* memory, const std::uint8_t* levels, int* sums,
                            const Finish& finish) {
  const int filters = static_cast<int>(layer.filters.value);
  const std::byte* const weights = layer.staged_at != 0 ? memory + layer.staged_at : layer.weights;
  const int teams = max(quotient(kExcitationThreads, layer.filters), 1);
  const ColumnPair first_column = layer.columns[min(own_thread(), filters - 1) / 2];
  __syncthreads();
  for (int index = own_thread(); index < teams * filters; index += kExcitationThreads) {
    int team = index;
    const int filter = split_off(team, layer.filters);
    int sum = 0;
#pragma unroll 8
    for (int piece = team; piece < layer.pieces; piece += teams) {
      const Words<4> left = words_at<4>(levels + piece * 16);
      const Words<4> right = words_at<4>(weights + (piece * filters + filter) * 16);
#pragma unroll
      for (int i = 0; i < 4; ++i) sum = add_dot(left.at[i], right.at[i], sum);
    }
    if (team < layer.pieces) atomicAdd(sums + filter, sum);
  }
  __syncthreads();
  for (int filter = own_thread(); filter < filters; filter += kExcitationThreads) {
    const ColumnPair column = filter < kExcitationThreads ? first_column : layer.columns[filter / 2];
    const bool odd = filter % 2 != 0;
    float value = fmaf(static_cast<float>(sums[filter]), odd ? column.scales[1] : column.scales[0],
                       odd ? column.biases[1] : column.biases[0]);
    activate<1>(layer.activation, &value);
    finish(filter, value);
  }
}

/// A thread's pixels pass through a ring of its own slots in shared memory. The first arrive while the gates are
/// computed.
struct PixelRing {
  static constexpr int kSlotBytes = kExcitationThreads * kByteRun;

  std::byte* slots;
  int run;
  int end;

  OCTILE_DEVICE std::byte* slot(uint32_t turn, int operand) const {
    return slots + (operand * kExcitationAhead + turn % kExcitationAhead) * kSlotBytes;
  }
  OCTILE_DEVICE void fetch(const Arguments& a, uint32_t turn, int pixel) const {
    if (pixel < end) start_copy<16>(slot(turn, 0), piece_of(a.input, pixel, run));
    if (pixel < end && a.residual.view.data != nullptr) start_copy<16>(slot(turn, 1), piece_of(a.residual, pixel, run));
    close_copy_group();
  }
};

OCTILE_DEVICE void scale_pixels(const Arguments& a, const Share& share, int first, const PixelRing& ring,
                                const float* gates) {
  float factors[kByteRun];
  load_whole_run({}, reinterpret_cast<const std::byte*>(gates + share.run * kByteRun), factors);
  uint32_t turn = 0;
#pragma unroll 1
  for (int pixel = first + share.lane; pixel < ring.end; pixel += share.lanes, ++turn) {
    await_copy_groups<kExcitationAhead - 1>();
    const auto level = [](const View& view, const Words<4>& words, int i) {
      return unpack_level(words.at[i / 4] ^ view.flip, i % 4, view.zero);
    };
    Words<4> words = words_at<4>(ring.slot(turn, 0));
    float levels[kByteRun];
#pragma unroll
    for (int i = 0; i < kByteRun; ++i) levels[i] = fmaf(level(a.input.view, words, i), factors[i], a.output.view.zero);
    if (const View& residual = a.residual.view; residual.data != nullptr) {
      words = words_at<4>(ring.slot(turn, 1));
#pragma unroll
      for (int i = 0; i < kByteRun; ++i) levels[i] = fmaf(level(residual, words, i), residual.scale, levels[i]);
    }
    if (a.activation.kind == Activation::Kind::Clip) clip<kByteRun>(a.activation, levels);
#pragma unroll
    for (int i = 0; i < 4; ++i) words.at[i] = pack_levels(levels + 4 * i) ^ a.output.view.flip;
    words_at<4>(piece_of(a.output, pixel, share.run)) = words;
    ring.fetch(a, turn, pixel + kExcitationAhead * share.lanes);
  }
}

__global__ void __launch_bounds__(kExcitationThreads, 2) excitation(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) std::byte memory[];
  let_next_kernel_start();
  auto* const totals = reinterpret_cast<int*>(memory + a.totals_at);
  auto* const levels = reinterpret_cast<std::uint8_t*>(memory + a.levels_at);
  int* const sums[2] = {reinterpret_cast<int*>(memory + a.sums_at) + a.runs.value * kByteRun,
                        reinterpret_cast<int*>(memory + a.sums_at)};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const SmallProduct& layer = a.layers[i];
    const int filters = static_cast<int>(layer.filters.value);
    for (int at = own_thread() * 16; at < layer.pieces * filters * 16; at += kExcitationThreads * 16) {
      if (layer.staged_at != 0) start_copy<16>(memory + layer.staged_at + at, layer.weights + at);
      if (layer.staged_at == 0 && at % 128 == 0 && blockIdx.y == 0) fetch_to_l2(layer.weights + at);
    }
    for (int filter = own_thread(); filter < filters; filter += kExcitationThreads)
      sums[i][filter] = layer.initial_sums[filter];
  }
  close_copy_group();
  for (int channel = own_thread(); channel < a.runs.value * kByteRun; channel += kExcitationThreads)
    totals[channel] = 0;
  Share share{.lane = own_thread(), .lanes = quotient(kExcitationThreads, a.runs)};
  share.run = split_off(share.lane, a.runs);
  const int image = static_cast<int>(blockIdx.y);
  const int start = image * a.pixels;
  const int first = start + static_cast<int>(blockIdx.x) * a.block_pixels;
  const int end = min(first + a.block_pixels, start + a.pixels);
  const PixelRing ring{memory + a.pixels_at + own_thread() * kByteRun, share.run, share.lane < share.lanes ? end : 0};
  await_previous_kernel();

#pragma unroll
  for (int turn = 0; turn < kExcitationAhead; ++turn) ring.fetch(a, turn, first + share.lane + turn * share.lanes);
  if (const View& means = a.means.view; means.data != nullptr) {
    for (int channel = own_thread(); channel < a.channels; channel += kExcitationThreads)
      levels[channel] = static_cast<std::uint8_t>(means.data[image * a.means.pitch + channel]) ^ means.flip;
  } else {
    add_up(a, share, a.clustered ? first : start, a.clustered ? end : start + a.pixels,
           reinterpret_cast<uint32_t*>(memory), totals);
    take_means(a, totals, levels);
  }
  await_copy_groups<kExcitationAhead>();
  multiply(a.layers[0], memory, levels, sums[0],
           [&](int filter, float value) { levels[filter] = level_of(a.layers[0].output, value); });
  // The gates take the place of their sums, as the factors from the input's levels to the output's.
  auto* const gates = reinterpret_cast<float*>(sums[1]);
  multiply(a.layers[1], memory, levels, sums[1], [&](int filter, float value) {
    const View& format = a.layers[1].output;
    if (format.storage == Storage::Byte) value = unpack_level(level_of(format, value), 0, format.zero) * format.scale;
    if (format.storage == Storage::Half) value = __half2float(__float2half_rn(value));
    gates[filter] = value * a.input.view.scale * a.output.view.inverse_scale;
  });
  __syncthreads();
  scale_pixels(a, share, first, ring, gates);
#if __CUDA_ARCH__ >= 900
  if (a.clustered) asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

}  // namespace

const void* excitation_kernel() { return reinterpret_cast<const void*>(excitation); }

}  // namespace octile::cuda
