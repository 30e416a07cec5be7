// Pooling, resizing and sampling. A thread takes one run of channels of one output pixel.

#include "engine/cuda/kernels/arithmetic.cuh"
#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/runs.cuh"

namespace octile::cuda {
namespace {

constexpr int kTapsAtOnce = 3;

/// Where the runs are whole, all the loads start before it waits for one.
template <int Count>
OCTILE_DEVICE void load_pixels(const Image& image, const Position (&places)[Count], int channel,
                               float (&values)[Count][kRun]) {
  const int count = image.channels - channel;
  if ((image.image_stride | image.row_stride | image.column_stride) % kRun == 0 &&
      is_whole_run<kRun>(image.view, address_of(image.view, channel), 1, count)) {
    return with_storage(image.view.storage, [&](Storage storage) {
      const View view = typed(image.view, storage);
#pragma unroll
      for (int i = 0; i < Count; ++i)
        load_whole_run(view, address_of(view, offset_of(image, places[i]) + channel), values[i]);
    });
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) load_run(image.view, offset_of(image, places[i]) + channel, 1, count, values[i]);
}

OCTILE_DEVICE void store_channels(const Image& image, const Position& at, int channel, const float (&values)[kRun]) {
  store_run(image.view, offset_of(image, at) + channel, 1, image.channels - channel, values);
}

/// Large windows are shared among the lanes of a team, which is a warp or a whole block. They lie far apart in it, so
/// that neighbouring threads read neighbouring channels.
template <bool WholeBlock>
__global__ void __launch_bounds__(WholeBlock ? kPoolingMaxThreads : kBlockThreads)
    pooling(const __grid_constant__ PoolingArguments a) {
  let_next_kernel_start();
  const int team_bits = WholeBlock ? __ffs(static_cast<int>(blockDim.x)) - 1 : 5;
  const int member = static_cast<int>(threadIdx.x) & ((1 << team_bits) - 1);
  const int lanes = 1 << a.lane_bits;
  const int windows = 1 << (team_bits - a.lane_bits);
  const int lane = member >> (team_bits - a.lane_bits);
  const int team = static_cast<int>(WholeBlock ? blockIdx.x : blockIdx.x * (kBlockThreads / 32) + threadIdx.x / 32);
  int pixel = team * windows + (member & (windows - 1));
  const int channel = split_off(pixel, a.runs) * kRun;
  const Position output = locate(pixel, a.positions);
  const int taps = pixel < a.positions.count ? a.taps.kernel.y * a.taps.kernel.x : 0;
  const auto fold = [&](float x, float y) { return a.maximum ? fmaxf(x, y) : x + y; };
  float results[kRun];
  for (float& result : results) result = a.maximum ? -INFINITY : 0;
  int inside = 0;
  await_previous_kernel();
  for (int first = lane; first < taps; first += kTapsAtOnce * lanes) {
    Position places[kTapsAtOnce];
    bool counts[kTapsAtOnce];
#pragma unroll
    for (int i = 0; i < kTapsAtOnce; ++i) {
      int y = first + i * lanes;
      const int x = split_off(y, a.kernel_width);
      const Position at = under_tap(output, a.taps, y, x);
      counts[i] = y < a.taps.kernel.y && is_inside(a.input, at);
      places[i] = counts[i] ? at : Position{at.image, 0, 0};
    }
    float values[kTapsAtOnce][kRun];
    load_pixels(a.input, places, channel, values);
#pragma unroll
    for (int tap = 0; tap < kTapsAtOnce; ++tap) {
      if (!counts[tap]) continue;
#pragma unroll
      for (int i = 0; i < kRun; ++i) results[i] = fold(results[i], values[tap][i]);
      ++inside;
    }
  }
  const auto fold_warp = [&] {
    for (int distance = windows; distance < 32; distance *= 2) {
      for (float& result : results) result = fold(result, __shfl_xor_sync(kAllLanes, result, distance));
      inside += __shfl_xor_sync(kAllLanes, inside, distance);
    }
  };
  fold_warp();
  if constexpr (WholeBlock) {
    constexpr int kSlots = kPoolingMaxThreads / 32 * kPoolingMaxWindows;
    __shared__ float partial_results[kRun][kSlots];
    __shared__ int partial_inside[kSlots];
    if (member % 32 < windows) {
      const int slot = member / 32 * windows + member % 32;
#pragma unroll
      for (int i = 0; i < kRun; ++i) partial_results[i][slot] = results[i];
      partial_inside[slot] = inside;
    }
    __syncthreads();
    if (member >= 32) return;
    for (float& result : results) result = a.maximum ? -INFINITY : 0;
    inside = 0;
    for (int slot = member; slot < static_cast<int>(blockDim.x) / 32 * windows; slot += 32) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) results[i] = fold(results[i], partial_results[i][slot]);
      inside += partial_inside[slot];
    }
    fold_warp();
  }
  if (lane != 0 || taps == 0) return;
  if (!a.maximum) {
    const float share = 1 / static_cast<float>(a.count_padding ? taps : inside);
    for (float& result : results) result *= share;
  }
  store_channels(a.output, output, channel, results);
}

/// 16 channels a thread, for operands on one grid. Bytes are compared as pairs of 16-bit numbers, for which there is an
/// instruction.
__global__ void __launch_bounds__(kBlockThreads) byte_maximum(const __grid_constant__ PoolingArguments a) {
  let_next_kernel_start();
  int pixel = thread_number();
  const int channel = split_off(pixel, a.runs) * 16;
  const Position output = locate(pixel, a.positions);
  await_previous_kernel();
  if (pixel >= a.positions.count) return;
  const uint32_t flip = a.input.view.flip;
  Words<4> even{};
  Words<4> odd{};
  for (int y = 0; y < a.taps.kernel.y; ++y) {
#pragma unroll 3
    for (int x = 0; x < a.taps.kernel.x; ++x) {
      const Position at = under_tap(output, a.taps, y, x);
      const Words<4> words = is_inside(a.input, at) ? words_at<4>(a.input.view.data + offset_of(a.input, at) + channel)
                                                    : Words<4>{flip, flip, flip, flip};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        even.at[i] = __vmaxu2(even.at[i], (words.at[i] ^ flip) & 0x00FF00FF);
        odd.at[i] = __vmaxu2(odd.at[i], (words.at[i] ^ flip) & 0xFF00FF00);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) even.at[i] = (even.at[i] | odd.at[i]) ^ flip;
  words_at<4>(a.output.view.data + offset_of(a.output, output) + channel) = even;
}

/// 16 channels a thread, summed as pairs of 16-bit numbers. A window's lanes lie far apart in the block, as in
/// `pooling`.
__global__ void __launch_bounds__(kPoolingMaxThreads) byte_mean(const __grid_constant__ PoolingArguments a) {
  __shared__ int totals[kByteRun + 1][kByteMeanMostWindows];
  let_next_kernel_start();
  const int lanes = 1 << a.lane_bits;
  const int windows = static_cast<int>(blockDim.x) >> a.lane_bits;
  const int window = static_cast<int>(threadIdx.x) & (windows - 1);
  const int lane = static_cast<int>(threadIdx.x) >> (__ffs(windows) - 1);
  int pixel = static_cast<int>(blockIdx.x) * windows + window;
  const int channel = split_off(pixel, a.runs) * kByteRun;
  const Position output = locate(pixel, a.positions);
  const int taps = pixel < a.positions.count ? a.taps.kernel.y * a.taps.kernel.x : 0;
  if (lanes > 1) {
    for (int i = lane; i <= kByteRun; i += lanes) totals[i][window] = 0;
    __syncthreads();
  }
  const View& input = a.input.view;
  Words<4> even{};
  Words<4> odd{};
  int sums[kByteRun + 1] = {};  // The last counts the taps that are inside.
  await_previous_kernel();
  constexpr int kLoadsAtOnce = 5;
#pragma unroll 1
  for (int first = lane; first < taps; first += kLoadsAtOnce * lanes) {
    Words<4> loaded[kLoadsAtOnce];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      int y = first + i * lanes;
      const int x = split_off(y, a.kernel_width);
      const Position at = under_tap(output, a.taps, y, x);
      const bool inside = y < a.taps.kernel.y && is_inside(a.input, at);
      loaded[i] = inside ? words_at<4>(input.data + offset_of(a.input, at) + channel)
                         : Words<4>{input.flip, input.flip, input.flip, input.flip};
      sums[kByteRun] += inside ? 1 : 0;
    }
#pragma unroll
    for (int i = 0; i < 4 * kLoadsAtOnce; ++i)
      add_byte_pairs(loaded[i / 4].at[i % 4] ^ input.flip, even.at[i % 4], odd.at[i % 4]);
  }
  for (int distance = windows; distance < 32; distance *= 2) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      even.at[i] += __shfl_xor_sync(kAllLanes, even.at[i], distance);
      odd.at[i] += __shfl_xor_sync(kAllLanes, odd.at[i], distance);
    }
    sums[kByteRun] += __shfl_xor_sync(kAllLanes, sums[kByteRun], distance);
  }
#pragma unroll
  for (int i = 0; i < kByteRun; ++i) sums[i] = (i % 2 == 0 ? even : odd).at[i / 4] >> (i % 4 / 2 * 16) & 0xFFFF;
  if (lanes > 1) {
    if (static_cast<int>(threadIdx.x % 32) < windows) {
#pragma unroll
      for (int i = 0; i <= kByteRun; ++i) atomicAdd(&totals[i][window], sums[i]);
    }
    __syncthreads();
    if (lane != 0) return;
#pragma unroll
    for (int i = 0; i <= kByteRun; ++i) sums[i] = totals[i][window];
  }
  if (taps == 0) return;
  const float share = input.scale / static_cast<float>(a.count_padding ? taps : sums[kByteRun]);
  float means[kByteRun];
#pragma unroll
  for (int i = 0; i < kByteRun; ++i)
    means[i] = static_cast<float>(sums[i] - static_cast<int>(input.zero) * sums[kByteRun]) * share;
  store_run(a.output.view, offset_of(a.output, output) + channel, 1, a.output.channels - channel, means);
}

/// Leaves `values` as they are if the weight is 0, even beside an infinity.
OCTILE_DEVICE void blend(float weight, float (&values)[kRun], const float (&others)[kRun]) {
  if (weight == 0) return;
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = fmaf(weight, others[i] - values[i], values[i]);
}

/// Neighbouring threads follow the output: to the next run of channels or, if it lies in planes, to the next pixel.
/// Those of a thread's rows that lie between the same two of the input share their loads.
__global__ void __launch_bounds__(kBlockThreads) resample(const __grid_constant__ ResampleArguments a) {
  let_next_kernel_start();
  const bool planar = a.output.channel_stride > 1;
  int outer = thread_number();
  const int inner = split_off(outer, planar ? a.pixels : a.runs);
  const int channel = (planar ? outer : inner) * kRun;
  const int pixel = planar ? inner : outer;
  Position output = locate(pixel, a.positions);
  output.y *= a.stack;
  const int end = min(output.y + a.stack, a.output.height);
  Resample::Tap next = a.rows[output.y];
  const Resample::Tap column = a.columns[output.x];
  await_previous_kernel();
  if (pixel >= a.positions.count || channel >= a.output.channels) return;
  const int image = output.image;
  const int stride = planar ? a.output.channel_stride : 1;
  float corners[4][kRun];
  Resample::Tap row{-1};
#pragma unroll 1
  for (; output.y < end; ++output.y) {
    const bool moves_on = next.first != row.first || next.second != row.second;
    row = next;
    next = a.rows[min(output.y + 1, end - 1)];
    if (moves_on) {
      load_pixels(a.input,
                  {{image, row.first, column.first},
                   {image, row.first, column.second},
                   {image, row.second, column.first},
                   {image, row.second, column.second}},
                  channel, corners);
      blend(column.weight, corners[0], corners[1]);
      blend(column.weight, corners[2], corners[3]);
    }
    float values[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = corners[0][i];
    blend(row.weight, values, corners[2]);
    const int offset = offset_of(a.output, output) + channel * stride;
    if (a.blends) {
      store_run<Rounding::Quick>(a.output.view, offset, stride, a.output.channels - channel, values);
    } else {
      store_run(a.output.view, offset, stride, a.output.channels - channel, values);
    }
  }
}

__global__ void __launch_bounds__(kBlockThreads) grid_sample(const __grid_constant__ GridSampleArguments a) {
  let_next_kernel_start();
  int pixel = thread_number();
  const int channel = split_off(pixel, a.runs) * kRun;
  const Position at = locate(pixel, a.positions);
  const int place = at.image * a.grid.strides[0] + at.y * a.grid.strides[1] + at.x * a.grid.strides[2];
  await_previous_kernel();
  if (pixel >= a.positions.count) return;
  const float x = load_one(a.grid.view, place);
  const float y = load_one(a.grid.view, place + a.grid.strides[3]);
  const GridSample::Neighbours columns = a.sample.around(x, a.input.width);
  const GridSample::Neighbours rows = a.sample.around(y, a.input.height);
  Position places[4];
#pragma unroll
  for (int corner = 0; corner < 4; ++corner)
    places[corner] = {at.image, rows.places[corner / 2], columns.places[corner % 2]};
  float corners[4][kRun];
  load_pixels(a.input, places, channel, corners);
  float values[kRun] = {};
#pragma unroll
  for (int i = 0; i < 4 * kRun; ++i) {
    const float weight = rows.weights[i / kRun / 2] * columns.weights[i / kRun % 2];
    if (weight != 0) values[i % kRun] = fmaf(weight, corners[i / kRun][i % kRun], values[i % kRun]);
  }
  store_channels(a.output, at, channel, values);
}

/// Nearest resizing between operands of one type and grid: 16 bytes a thread.
__global__ void __launch_bounds__(kBlockThreads) repeat_pixels(const __grid_constant__ ResampleArguments a) {
  let_next_kernel_start();
  int pixel = thread_number();
  const int byte = split_off(pixel, a.runs) * 16;
  const Position output = locate(pixel, a.positions);
  const Position source{output.image, a.rows[output.y].first, a.columns[output.x].first};
  await_previous_kernel();
  if (pixel >= a.positions.count) return;
  words_at<4>(address_of(a.output.view, offset_of(a.output, output)) + byte) =
      words_at<4>(address_of(a.input.view, offset_of(a.input, source)) + byte);
}

}  // namespace

const void* pooling_kernel(int variant) {
  switch (static_cast<PoolingKernel>(variant)) {
    case PoolingKernel::Warps: return reinterpret_cast<const void*>(pooling<false>);
    case PoolingKernel::Blocks: return reinterpret_cast<const void*>(pooling<true>);
    case PoolingKernel::ByteMean: return reinterpret_cast<const void*>(byte_mean);
    default: return reinterpret_cast<const void*>(byte_maximum);
  }
}

const void* resample_kernel(int raw) { return reinterpret_cast<const void*>(raw != 0 ? repeat_pixels : resample); }

const void* grid_sample_kernel() { return reinterpret_cast<const void*>(grid_sample); }

}  // namespace octile::cuda
