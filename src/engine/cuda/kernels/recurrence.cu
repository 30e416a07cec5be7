// Every step of an INT8 LSTM or GRU in one kernel. Time is a chain, so all that counts is the latency of a step.
//
// Cluster   A cluster of blocks carries eight samples through the sequence. Each block owns a share of the hidden units
//           and, after a step, copies their 8-bit state into the shared memory of the others. Before Hopper, and for
//           small layers, a cluster is one block.
// Warp      Eight units. The weights are mma.sync's left operand, arranged so that a thread gets all four gates of one
//           unit for two samples, and keeps their cell state in FP32 registers.
// Weights   Never move: the first steps of K sit in registers, the next in shared memory, and only a layer too large
//           for both reads the rest from L2.

#include "engine/cuda/kernels/activation.cuh"
#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/hopper.cuh"
#include "engine/cuda/kernels/runs.cuh"
#include "engine/cuda/kernels/warp_multiply.cuh"

namespace octile::cuda {
namespace {

using Arguments = RecurrenceArguments;
using Cores = TensorCores<Multiplier::Int8, kCompilingForTuring>;

constexpr int kGates = 4;
constexpr int kLookAhead = 6;  // Steps by which projections are called into L2.

/// A step of K: the fragments for gates 0 and 1, and for 2 and 3.
struct StepWeights {
  Words<4> pairs[2];

  static OCTILE_DEVICE StepWeights at(const std::byte* lane_weights, int step) {
    const std::byte* first = lane_weights + step * kRecurrenceStepBytes;
    return {words_at<4>(first), words_at<4>(first + kRecurrenceStepBytes / 2)};
  }
};

/// Two copies of the whole 8-bit state, as [32 units][sample][unit], and the barriers that announce them.
struct Exchange {
  std::byte* states;
  uint32_t barriers;
  int state_bytes, own_bytes;

  OCTILE_DEVICE std::byte* state(int time) const { return states + time % 2 * state_bytes; }

  /// A lone block is not launched as a cluster, and then the instructions for clusters are illegal.
  static OCTILE_DEVICE bool is_cluster() { return gridDim.x > 1; }

  OCTILE_DEVICE void synchronize_cluster() const {
#if __CUDA_ARCH__ >= 900
    if (is_cluster()) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
  }

  OCTILE_DEVICE void open() const {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x < 2) init_barrier(barriers + threadIdx.x * 8, 1);
    publish_to_copy_engine();
#endif
    synchronize_cluster();
  }

  /// Sends the block's share of the state for `time`. Nobody still reads the copy that it replaces: each block sent its
  /// share for the time before only after it had finished with that one.
  OCTILE_DEVICE void send(int time) const {
    if (!is_cluster()) return __syncthreads();
#if __CUDA_ARCH__ >= 900
    publish_to_copy_engine();
    __syncthreads();
    const uint32_t barrier = barriers + time % 2 * 8;
    const uint32_t share = shared_address(state(time)) + blockIdx.x * own_bytes;
    const uint32_t warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    if (is_elected()) {
      if (warp == 0) arrive_expecting(barrier, state_bytes - own_bytes);
      // A warp issues its bulk copies one after another, so the warps share them.
      for (uint32_t distance = warp + 1; distance < gridDim.x; distance += blockDim.x / 32) {
        send_to_block(blockIdx.x ^ distance, share, own_bytes, barrier);
      }
    }
    __syncwarp();
#endif
  }

  OCTILE_DEVICE void receive(int time) const {
#if __CUDA_ARCH__ >= 900
    if (is_cluster()) await_phase(barriers + time % 2 * 8, time / 2 % 2);
#endif
  }
};

/// One unit of one sample.
struct Cell {
  bool is_real = false;  ///< Padding reads a real cell's projections and never advances.
  int length = 0;
  int next_projection = 0;
  int first_output = 0;
  float hidden = 0;
  float memory = 0;
  uint32_t projections[kGates] = {};  ///< Still in their stored type, so that nothing waits for them early.
};

OCTILE_DEVICE int offset_at(const Strided& of, int first, int second, int third = 0) {
  return first * of.strides[0] + second * of.strides[1] + third * of.strides[2];
}

OCTILE_DEVICE int position_of(const Arguments& a, int time) { return a.reverse ? a.length - 1 - time : time; }

/// Loads the projections for `time`, and moves on to the next. One warp to a scheduler runs this between two steps, so
/// every instruction counts.
template <typename Element>
OCTILE_DEVICE void fetch_projections_as(const Arguments& a, int time, Cell& cell) {
  const int step = a.reverse ? -a.projections.strides[0] : a.projections.strides[0];
  const int ahead = time + kLookAhead < a.length ? kLookAhead * step : 0;
#pragma unroll
  for (int gate = 0; gate < kGates; ++gate) {
    const Element* source = reinterpret_cast<const Element*>(a.projections.view.data) + cell.next_projection +
                            min(gate, a.gates - 1) * a.units * a.projections.strides[2];
    cell.projections[gate] = *source;
    fetch_to_l2(source + ahead);
  }
  cell.next_projection += step;
}

OCTILE_DEVICE void fetch_projections(const Arguments& a, int time, Cell (&cells)[2]) {
  if (time >= a.length) return;
  if (a.projections.view.storage == Storage::Half) {
    fetch_projections_as<std::uint16_t>(a, time, cells[0]);
    fetch_projections_as<std::uint16_t>(a, time, cells[1]);
  } else {
    fetch_projections_as<uint32_t>(a, time, cells[0]);
    fetch_projections_as<uint32_t>(a, time, cells[1]);
  }
}

OCTILE_DEVICE void store_output(const Arguments& a, int position, const Cell& cell, float value) {
  const int offset = cell.first_output + position * a.output.strides[0];
  if (a.output.view.storage != Storage::Float) {
    if (cell.is_real) store_one(a.output.view, offset, value);
  } else if (cell.is_real) {
    reinterpret_cast<float*>(a.output.view.data)[offset] = value;
  }
}

OCTILE_DEVICE float quick_tanh(float x) { return fmaf(2, sigmoid(2 * x), -1); }

OCTILE_DEVICE void advance(const Arguments& a, const float (&recurrent)[kGates], float candidate_bias, Cell& cell) {
  float x[kGates];
#pragma unroll
  for (int gate = 0; gate < kGates; ++gate) {
    const uint32_t bits = cell.projections[gate];
    x[gate] =
        a.projections.view.storage == Storage::Half ? __half2float(__ushort_as_half(bits)) : __uint_as_float(bits);
  }
  const float first = sigmoid(x[0] + recurrent[0]);
  const float second = sigmoid(x[1] + recurrent[1]);
  if (a.gates == kGates) {  // Input, output, forget, candidate.
    cell.memory = fmaf(sigmoid(x[2] + recurrent[2]), cell.memory, first * quick_tanh(x[3] + recurrent[3]));
    cell.hidden = second * quick_tanh(cell.memory);
  } else {  // Update, reset, candidate.
    const float candidate = quick_tanh(fmaf(second, recurrent[2] + candidate_bias, x[2]));
    cell.hidden = fmaf(first, cell.hidden - candidate, candidate);
  }
}

/// Sums for [gate][sample]. Even and odd steps accumulate apart, which halves the chain of dependent instructions.
template <int Held>
OCTILE_DEVICE void multiply_state(const Arguments& a, const StepWeights* held, const std::byte* shared,
                                  const std::byte* global, const std::byte* state, int (&totals)[kGates][2]) {
  uint32_t sums[2][2 * kGates] = {};
  const auto add = [&](int parity, int step, const StepWeights& weights) {
    const Words<2> hidden = words_at<2>(state + step * 256 + threadIdx.x % 32 * 8);
    Cores::multiply(&sums[parity][0], weights.pairs[0], hidden.at);
    Cores::multiply(&sums[parity][4], weights.pairs[1], hidden.at);
  };
#pragma unroll
  for (int step = 0; step < Held; ++step) add(step % 2, step, held[step]);
  int step = Held;
#pragma unroll 4
  for (; step < a.near_steps; step += 2) {
    for (const int parity : {0, 1}) add(parity, step + parity, StepWeights::at(shared, step + parity - Held));
  }
#pragma unroll 2
  for (; step < a.steps; step += 2) {
    for (const int parity : {0, 1}) add(parity, step + parity, StepWeights::at(global, step + parity));
  }
#pragma unroll
  for (int i = 0; i < 2 * kGates; ++i) totals[i / 2][i % 2] = static_cast<int>(sums[0][i] + sums[1][i]);
}

template <int Held>
__global__ void __launch_bounds__(Held > 0 ? kRecurrenceHoldingThreads : 1024, 1)
    recurrence(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) std::byte memory[];
  const int lane = static_cast<int>(threadIdx.x) % 32;
  const int unit = thread_number() / 4;
  const Exchange exchange{memory + 16, shared_address(memory), static_cast<int>(gridDim.x * blockDim.x) * 2,
                          static_cast<int>(blockDim.x) * 2};
  const std::byte* global =
      a.weights + static_cast<std::int64_t>(unit / 8) * a.steps * kRecurrenceStepBytes + lane * 16;
  std::byte* shared = exchange.states + 2 * exchange.state_bytes +
                      threadIdx.x / 32 * (a.near_steps - Held) * kRecurrenceStepBytes + lane * 16;
  for (int at = 0; at < (a.near_steps - Held) * kRecurrenceStepBytes; at += 512) {
    start_copy<16>(shared + at, global + Held * kRecurrenceStepBytes + at);
  }
  close_copy_group();
  StepWeights held[Held + 1];
#pragma unroll
  for (int step = 0; step < Held; ++step) held[step] = StepWeights::at(global, step);
  const Words<kGates> scales = words_at<kGates>(a.scales + unit * kGates);
  exchange.open();
  await_copy_groups<0>();
  await_previous_kernel();

  Cell cells[2];
  const int own_byte = unit / 32 * 256 + lane % 4 * 64 + unit % 32;
  const auto publish = [&](int time) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int level = max(-128, min(127, __float2int_rn(cells[i].hidden * a.inverse_hidden_scale)));
      exchange.state(time)[own_byte + i * 32] = static_cast<std::byte>(level);
    }
    exchange.send(time);
  };
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    Cell& cell = cells[i];
    const int sample = static_cast<int>(blockIdx.y) * 8 + lane % 4 * 2 + i;
    cell.is_real = unit < a.units && sample < a.samples;
    cell.next_projection =
        offset_at(a.projections, position_of(a, 0), min(sample, a.samples - 1), min(unit, a.units - 1));
    if (!cell.is_real) continue;
    cell.first_output = offset_at(a.output, 0, sample, unit);
    cell.length = a.lengths[sample * a.lengths_stride];
    if (unit == 0 && !is_inside(cell.length, a.length + 1)) *a.bad_index = cell.length;
    cell.hidden = load_one(a.first_hidden.view, offset_at(a.first_hidden, sample, unit));
    cell.memory = load_one(a.first_memory.view, offset_at(a.first_memory, sample, unit));
  }
  fetch_projections(a, 0, cells);
  publish(0);

  for (int time = 0; time < a.length; ++time) {
    const int position = position_of(a, time);
    int totals[kGates][2];
    exchange.receive(time);
    multiply_state<Held>(a, held, shared, global, exchange.state(time), totals);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float recurrent[kGates];
      for (int gate = 0; gate < kGates; ++gate)
        recurrent[gate] = static_cast<float>(totals[gate][i]) * __uint_as_float(scales.at[gate]);
      Cell next = cells[i];
      advance(a, recurrent, __uint_as_float(scales.at[3]), next);
      cells[i].hidden = position < next.length ? next.hidden : cells[i].hidden;
      cells[i].memory = position < next.length ? next.memory : cells[i].memory;
    }
    if (time + 1 < a.length) publish(time + 1);
    fetch_projections(a, time + 1, cells);
#pragma unroll
    for (const Cell& cell : cells) store_output(a, position, cell, position < cell.length ? cell.hidden : 0);
  }
  let_next_kernel_start();
#pragma unroll
  for (const Cell& cell : cells) {
    store_output(a, a.length, cell, cell.length > 0 ? cell.hidden : 0);
    store_output(a, a.length + 1, cell, cell.length > 0 ? cell.memory : 0);
  }
  exchange.synchronize_cluster();  // Another block may still be reading this one's last copy.
}

}  // namespace

const void* recurrence_kernel(int held_steps) {
  constexpr int kSome = kRecurrenceHeldSteps[1];
  constexpr int kMost = kRecurrenceHeldSteps[2];
  return reinterpret_cast<const void*>(held_steps == 0       ? recurrence<0>
                                       : held_steps == kSome ? recurrence<kSome>
                                                             : recurrence<kMost>);
}

}  // namespace octile::cuda
