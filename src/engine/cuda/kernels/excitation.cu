// Squeeze-and-excitation in one kernel: the mean of each channel, two small products, and the image times the gates
// that they give, with a residual if there is one. As four kernels it would be mostly waiting.
//
// The blocks of an image each take some of its pixels, and each computes all the gates. For the means they either read
// the whole image, or form a cluster and read each other's sums.
//
// One instance is for images that are all 8-bit, which it takes in runs of kByteRun and never converts. The other takes
// halves too, in runs of kRun.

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

template <int Run>
OCTILE_DEVICE std::byte* piece_of(const Pixels& image, int pixel, int run) {
  const int offset = pixel * image.pitch + run * Run;
  return Run == kByteRun ? image.view.data + offset : address_of(image.view, offset);
}

/// Leaves the sums of the unsigned levels of the pixels from `first` to `end` in `totals`, by channel.
OCTILE_DEVICE void add_up(const Arguments& a, const Share& share, int first, int end, uint32_t* partials, int* totals) {
  constexpr int kLoadsAtOnce = 8;
  const uint32_t flip = a.pooled.view.flip;
  Words<8> pairs{};  // Channels 0 and 2 of a word, then 1 and 3, in 16 bits each.
#pragma unroll 1
  for (int pixel = share.lane < share.lanes ? first + share.lane : end; pixel < end;
       pixel += kLoadsAtOnce * share.lanes) {
    Words<4> loaded[kLoadsAtOnce];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const int own = pixel + i * share.lanes;
      loaded[i] =
          own < end ? words_at<4>(piece_of<kByteRun>(a.pooled, own, share.run)) : Words<4>{flip, flip, flip, flip};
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

/// The same with the sums of real values.
OCTILE_DEVICE void add_up(const Arguments& a, const Share& share, int first, int end, uint32_t* partials,
                          float* totals) {
  constexpr int kLoadsAtOnce = 4;
  float sums[kRun] = {};
#pragma unroll 1
  for (int pixel = share.lane < share.lanes ? first + share.lane : end; pixel < end;
       pixel += kLoadsAtOnce * share.lanes) {
    float values[kLoadsAtOnce][kRun];
    with_storage(a.pooled.view.storage, [&](Storage storage) {
      const Pixels image{typed(a.pooled.view, storage), a.pooled.pitch};
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i)
        load_whole_run(image.view, piece_of<kRun>(image, min(pixel + i * share.lanes, end - 1), share.run), values[i]);
    });
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce * kRun; ++i)
      sums[i % kRun] += pixel + i / kRun * share.lanes < end ? values[i / kRun][i % kRun] : 0;
  }
  store_run(View{reinterpret_cast<std::byte*>(partials)}, own_thread() * kRun, 1, kRun, sums);
  __syncthreads();
  for (int channel = own_thread(); channel < a.channels; channel += kExcitationThreads) {
    float sum = 0;
#pragma unroll 8
    for (int lane = 0; lane < share.lanes; ++lane)
      sum += __uint_as_float(partials[lane * a.runs.value * kRun + channel]);
    totals[channel] = sum;
  }
}

OCTILE_DEVICE uint32_t level_of(const View& format, float value) {
  const float levels[4] = {exact_level(format, value)};
  return pack_levels(levels) & 0xFF;
}

/// Sets an element of a product's input: a half, or an unsigned level.
OCTILE_DEVICE void set_input(const SmallProduct& layer, std::byte* memory, int channel, float value) {
  if (layer.input.storage == Storage::Half) {
    reinterpret_cast<__half*>(memory + layer.input_at)[channel] = __float2half_rn(value);
  } else {
    memory[layer.input_at + channel] = static_cast<std::byte>(level_of(layer.input, value));
  }
}

template <typename Sum>
OCTILE_DEVICE void take_means(const Arguments& a, const Sum* totals, std::byte* memory) {
#if __CUDA_ARCH__ >= 900
  if (a.clustered) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
  if (!a.clustered) __syncthreads();
  const View& input = a.pooled.view;
  for (int channel = own_thread(); channel < a.channels; channel += kExcitationThreads) {
    Sum sum = a.clustered ? 0 : totals[channel];
#if __CUDA_ARCH__ >= 900
#pragma unroll 4
    for (int block = 0; a.clustered && block < gridDim.x; ++block)
      sum += *static_cast<const Sum*>(__cluster_map_shared_rank(totals + channel, block));
#endif
    constexpr bool kLevels = std::is_integral_v<Sum>;
    if constexpr (kLevels) sum -= static_cast<int>(input.zero) * a.pixels;
    const float share = (kLevels ? input.scale : 1) / static_cast<float>(a.pixels);
    set_input(a.layers[0], memory, channel, static_cast<float>(sum) * share);
  }
#if __CUDA_ARCH__ >= 900
  if (a.clustered) asm volatile("barrier.cluster.arrive;" ::: "memory");  // No block may end while another reads it.
#endif
}

OCTILE_DEVICE int add_products(const Words<4>& levels, const Words<4>& weights, int sum) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sum = add_dot(levels.at[i], weights.at[i], sum);
  return sum;
}

OCTILE_DEVICE float add_products(const Words<4>& halves, const Words<4>& weights, float sum) {
  float left[kRun];
  float right[kRun];
  unpack_halves(halves, left);
  unpack_halves(weights, right);
#pragma unroll
  for (int i = 0; i < kRun; ++i) sum = fmaf(left[i], right[i], sum);
  return sum;
}

struct FilterTerms {
  float scale, bias;
  int initial_sum;
};

OCTILE_DEVICE FilterTerms terms_of(const SmallProduct& layer, int filter) {
  filter = min(filter, static_cast<int>(layer.filters.value) - 1);
  const ColumnPair& pair = layer.columns[filter / 2];
  return {pair.scales[filter % 2], pair.biases[filter % 2], layer.initial_sums ? layer.initial_sums[filter] : 0};
}

/// Calls `finish(filter, value)` once for each filter. Teams of threads share the pieces of few filters.
template <typename Sum, typename Finish>
OCTILE_DEVICE void multiply_as(const SmallProduct& layer, const FilterTerms& first, std::byte* memory, Sum* partials,
                               const Finish& finish) {
  const int filters = static_cast<int>(layer.filters.value);
  const std::byte* const weights = layer.staged_at != 0 ? memory + layer.staged_at : layer.weights;
  const int teams = min(max(quotient(kExcitationThreads, layer.filters), 1), layer.pieces);
  __syncthreads();
  for (int index = own_thread(); index < teams * filters; index += kExcitationThreads) {
    int team = index;
    const int filter = split_off(team, layer.filters);
    Sum sum = 0;
#pragma unroll 8
    for (int piece = team; piece < layer.pieces; piece += teams) {
      sum = add_products(Words<4>(words_at<4>(memory + layer.input_at + piece * 16)),
                         Words<4>(words_at<4>(weights + (piece * filters + filter) * 16)), sum);
    }
    partials[index] = sum;
  }
  __syncthreads();
  for (int filter = own_thread(); filter < filters; filter += kExcitationThreads) {
    const FilterTerms terms = filter < kExcitationThreads ? first : terms_of(layer, filter);
    Sum sum = terms.initial_sum;
#pragma unroll 8
    for (int team = 0; team < teams; ++team) sum += partials[team * filters + filter];
    float value = fmaf(static_cast<float>(sum), terms.scale, terms.bias);
    activate<1>(layer.activation, &value);
    finish(filter, value);
  }
}

template <int Run, typename Finish>
OCTILE_DEVICE void multiply(const Arguments& a, const SmallProduct& layer, const FilterTerms& first, std::byte* memory,
                            const Finish& finish) {
  if (Run == kByteRun || layer.input.storage == Storage::Byte) {
    multiply_as(layer, first, memory, reinterpret_cast<int*>(memory + a.sums_at), finish);
  } else {
    multiply_as(layer, first, memory, reinterpret_cast<float*>(memory + a.sums_at), finish);
  }
}

/// A thread's pixels pass through a ring of its own slots in shared memory. The first arrive while the gates are
/// computed.
template <int Run>
struct PixelRing {
  static constexpr int kSlotBytes = kExcitationThreads * kByteRun;

  std::byte* slots;
  int run;
  int end;

  OCTILE_DEVICE std::byte* slot(uint32_t turn, int operand) const {
    return slots + (operand * kExcitationAhead + turn % kExcitationAhead) * kSlotBytes;
  }
  OCTILE_DEVICE void fetch(const Arguments& a, uint32_t turn, int pixel) const {
    const auto copy = [&](int operand, const Pixels& image) {
      if (Run == kRun && image.view.storage == Storage::Byte)
        return start_copy<8>(slot(turn, operand), piece_of<Run>(image, pixel, run));
      start_copy<16>(slot(turn, operand), piece_of<Run>(image, pixel, run));
    };
    if (pixel < end) copy(0, a.input);
    if (pixel < end && a.residual.view.data != nullptr) copy(1, a.residual);
    close_copy_group();
  }
};

/// The factors lead from the input's levels to the output's, and so do the residual's scale and the bounds.
OCTILE_DEVICE void scale_run(const Arguments& a, const std::byte* input, const std::byte* addends,
                             const float (&factors)[kByteRun], int pixel, int run) {
  const auto level = [](const View& view, const Words<4>& words, int i) {
    return unpack_level(words.at[i / 4] ^ view.flip, i % 4, view.zero);
  };
  Words<4> words = words_at<4>(input);
  float levels[kByteRun];
#pragma unroll
  for (int i = 0; i < kByteRun; ++i) levels[i] = fmaf(level(a.input.view, words, i), factors[i], a.output.view.zero);
  if (const View& residual = a.residual.view; residual.data != nullptr) {
    words = words_at<4>(addends);
#pragma unroll
    for (int i = 0; i < kByteRun; ++i) levels[i] = fmaf(level(residual, words, i), residual.scale, levels[i]);
  }
  if (a.activation.kind == Activation::Kind::Clip) clip<kByteRun>(a.activation, levels);
#pragma unroll
  for (int i = 0; i < 4; ++i) words.at[i] = pack_levels(levels + 4 * i) ^ a.output.view.flip;
  words_at<4>(piece_of<kByteRun>(a.output, pixel, run)) = words;
}

OCTILE_DEVICE void scale_run(const Arguments& a, const std::byte* input, const std::byte* addends,
                             const float (&factors)[kRun], int pixel, int run) {
  float values[kRun];
  float residual[kRun] = {};
  load_whole_run(a.input.view, input, values);
  if (a.residual.view.data != nullptr) load_whole_run(a.residual.view, addends, residual);
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = fmaf(values[i], factors[i], residual[i]);
  activate<kRun>(a.activation, values);
  store_run<Rounding::Quick>(a.output.view, pixel * a.output.pitch + run * kRun, 1, a.channels - run * kRun, values);
}

template <int Run>
OCTILE_DEVICE void scale_pixels(const Arguments& a, const Share& share, int first, const PixelRing<Run>& ring,
                                const float* gates) {
  float factors[Run];
  load_whole_run({}, reinterpret_cast<const std::byte*>(gates + share.run * Run), factors);
  uint32_t turn = 0;
#pragma unroll 1
  for (int pixel = first + share.lane; pixel < ring.end; pixel += share.lanes, ++turn) {
    await_copy_groups<kExcitationAhead - 1>();
    scale_run(a, ring.slot(turn, 0), ring.slot(turn, 1), factors, pixel, share.run);
    ring.fetch(a, turn, pixel + kExcitationAhead * share.lanes);
  }
}

template <int Run>
__global__ void __launch_bounds__(kExcitationThreads, 2) excitation(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) std::byte memory[];
  let_next_kernel_start();
  auto* const totals = reinterpret_cast<std::conditional_t<Run == kByteRun, int, float>*>(memory + a.totals_at);
#pragma unroll
  for (const SmallProduct& layer : a.layers) {
    const int filters = static_cast<int>(layer.filters.value);
    for (int at = own_thread() * 16; at < layer.pieces * filters * 16; at += kExcitationThreads * 16) {
      if (layer.staged_at != 0) start_copy<16>(memory + layer.staged_at + at, layer.weights + at);
      if (layer.staged_at == 0 && at % 128 == 0 && blockIdx.y == 0) fetch_to_l2(layer.weights + at);
    }
    // Zero times a stray NaN is not zero.
    if (own_thread() == 0) words_at<4>(memory + layer.input_at + (layer.pieces - 1) * 16) = {};
  }
  close_copy_group();
  for (int channel = own_thread(); channel < a.runs.value * Run; channel += kExcitationThreads) totals[channel] = 0;
  Share share{.lane = own_thread(), .lanes = quotient(kExcitationThreads, a.runs)};
  share.run = split_off(share.lane, a.runs);
  const int image = static_cast<int>(blockIdx.y);
  const int start = image * a.pixels;
  const int first = start + static_cast<int>(blockIdx.x) * a.block_pixels;
  const int end = min(first + a.block_pixels, start + a.pixels);
  const PixelRing<Run> ring{memory + a.pixels_at + own_thread() * kByteRun, share.run,
                            share.lane < share.lanes ? end : 0};
  const FilterTerms terms[2] = {terms_of(a.layers[0], own_thread()), terms_of(a.layers[1], own_thread())};
  __syncthreads();
  await_previous_kernel();

#pragma unroll
  for (int turn = 0; turn < kExcitationAhead; ++turn) ring.fetch(a, turn, first + share.lane + turn * share.lanes);
  if (a.has_means) {
    for (int channel = own_thread(); channel < a.channels; channel += kExcitationThreads)
      set_input(a.layers[0], memory, channel, load_one(a.pooled.view, image * a.pooled.pitch + channel));
  } else {
    add_up(a, share, a.clustered ? first : start, a.clustered ? end : start + a.pixels,
           reinterpret_cast<uint32_t*>(memory), totals);
    take_means(a, totals, memory);
  }
  await_copy_groups<kExcitationAhead>();
  multiply<Run>(a, a.layers[0], terms[0], memory,
                [&](int filter, float value) { set_input(a.layers[1], memory, filter, value); });
  auto* const gates = reinterpret_cast<float*>(memory + a.gates_at);
  multiply<Run>(a, a.layers[1], terms[1], memory, [&](int filter, float value) {
    const View& format = a.gates;
    if (format.storage == Storage::Byte) value = unpack_level(level_of(format, value), 0, format.zero) * format.scale;
    if (format.storage == Storage::Half) value = __half2float(__float2half_rn(value));
    gates[filter] = Run == kByteRun ? value * a.input.view.scale * a.output.view.inverse_scale : value;
  });
  __syncthreads();
  scale_pixels(a, share, first, ring, gates);
#if __CUDA_ARCH__ >= 900
  if (a.clustered) asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

}  // namespace

const void* excitation_kernel(int run) {
  return reinterpret_cast<const void*>(run == kByteRun ? excitation<kByteRun> : excitation<kRun>);
}

}  // namespace octile::cuda
