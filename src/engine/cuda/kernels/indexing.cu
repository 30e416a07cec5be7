// Integer arithmetic, running sums, ranks and picks, over operands of any strides.

#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/runs.cuh"
#include "engine/cuda/kernels/walk.cuh"

namespace octile::cuda {
namespace {

using std::int64_t;
using std::uint64_t;

OCTILE_DEVICE int64_t integer_at(const IndexingArguments& a, int operand, int offset) {
  const View& view = a.operands[operand];
  if (a.wide[operand]) return load_integer(view.data, static_cast<int>(view.storage), offset);
  return truncated(load_one(view, offset));
}

OCTILE_DEVICE void set_integer(const IndexingArguments& a, int offset, int64_t value) {
  std::byte* const address = address_of(a.operands[0], offset);
  if (!a.wide[0]) {
    *reinterpret_cast<std::uint8_t*>(address) = static_cast<std::uint8_t>(value);
  } else if (a.operands[0].storage == Storage::Float) {
    *reinterpret_cast<std::int32_t*>(address) = static_cast<std::int32_t>(value);
  } else {
    *reinterpret_cast<int64_t*>(address) = value;
  }
}

__global__ void __launch_bounds__(kBlockThreads) integers(const __grid_constant__ IndexingArguments a) {
  let_next_kernel_start();
  const auto place = find_place<4>(a.walk, thread_number(), -1);
  await_previous_kernel();
  if (thread_number() >= a.walk.count) return;
  const auto input = [&](int operand) { return integer_at(a, operand, place.offsets[operand]); };
  set_integer(a, place.offsets[0], a.arithmetic(input(1), input(2), input(3)));
}

__global__ void __launch_bounds__(kBlockThreads) pick(const __grid_constant__ IndexingArguments a) {
  let_next_kernel_start();
  const auto place = find_place(a.walk, thread_number(), -1);
  await_previous_kernel();
  if (thread_number() >= a.walk.count) return;
  const int64_t index = integer_at(a, 1, place.offsets[1]);
  const int64_t wrapped = index < 0 ? index + a.length : index;
  const bool exists = wrapped >= 0 && wrapped < a.length;
  if (!exists) *a.bad_index = index;
  const int from = place.offsets[2] + (exists ? static_cast<int>(wrapped) : 0) * a.input_stride;
  if (a.wide[0]) return set_integer(a, place.offsets[0], integer_at(a, 2, from));
  store_one(a.operands[0], place.offsets[0], exists ? load_one(a.operands[2], from) : NAN);
}

/// A warp takes a line, 32 elements at a time.
template <typename Sum, typename Load, typename Store>
OCTILE_DEVICE void scan_line(int length, Load load, Store store) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  Sum before = 0;
  for (int first = 0; first < length; first += 32) {
    Sum sum = first + lane < length ? load(first + lane) : 0;
    for (int distance = 1; distance < 32; distance *= 2) {
      const Sum earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane >= distance) sum += earlier;
    }
    sum += before;
    if (first + lane < length) store(first + lane, sum);
    before = __shfl_sync(kAllLanes, sum, 31);
  }
}

__global__ void __launch_bounds__(kBlockThreads) scan(const __grid_constant__ IndexingArguments a) {
  let_next_kernel_start();
  const int line = static_cast<int>(blockIdx.x * (kBlockThreads / 32) + threadIdx.x / 32);
  const auto place = find_place(a.walk, line, -1);
  await_previous_kernel();
  if (line >= a.walk.count) return;
  const auto from = [&](int i) { return place.offsets[1] + i * a.input_stride; };
  const auto to = [&](int i) { return place.offsets[0] + i * a.output_stride; };
  if (a.wide[0]) {
    scan_line<uint64_t>(
        a.length, [&](int i) { return integer_at(a, 1, from(i)); },
        [&](int i, uint64_t sum) { set_integer(a, to(i), static_cast<int64_t>(sum)); });
  } else {
    scan_line<float>(
        a.length, [&](int i) { return load_one(a.operands[1], from(i)); },
        [&](int i, float sum) { store_one(a.operands[0], to(i), sum); });
  }
}

OCTILE_DEVICE int64_t key_at(const IndexingArguments& a, int line, int i) {
  const int offset = line + i * a.input_stride;
  return a.ranking.key(a.wide[1] ? integer_at(a, 1, offset) : Ranking::order_of(load_one(a.operands[1], offset)));
}

/// The first of a line, by one thread or by a warp.
__global__ void __launch_bounds__(kBlockThreads) rank_first(const __grid_constant__ IndexingArguments a) {
  let_next_kernel_start();
  const int line = static_cast<int>(blockIdx.x * (kBlockThreads / a.lanes) + threadIdx.x / a.lanes);
  const int lane = static_cast<int>(threadIdx.x) % a.lanes;
  const auto place = find_place(a.walk, line, -1);
  await_previous_kernel();
  if (line >= a.walk.count) return;
  int64_t best = key_at(a, place.offsets[1], 0);
  int index = 0;
  const auto consider = [&](int64_t key, int i) {
    if (key > best || (key == best && i > index)) return;
    best = key;
    index = i;
  };
  for (int i = lane; i < a.length; i += a.lanes) consider(key_at(a, place.offsets[1], i), i);
  for (int distance = 1; distance < a.lanes; distance *= 2) {
    const int64_t key = __shfl_xor_sync(kAllLanes, best, distance);
    consider(key, __shfl_xor_sync(kAllLanes, index, distance));
  }
  if (lane == 0) set_integer(a, place.offsets[0], index);
}

/// A block takes a line of reals. With its index after it, each key is unique. The block finds the key that ends the
/// wanted ones byte by byte, collects them, and places each by counting those before it.
__global__ void __launch_bounds__(kRankingThreads) rank_many(const __grid_constant__ IndexingArguments a) {
  __shared__ uint64_t chosen[kMostRanks];
  __shared__ int counts[256];
  __shared__ int digit, wanted, found;
  let_next_kernel_start();
  const auto place = find_place(a.walk, static_cast<int>(blockIdx.x), -1);
  const int thread = static_cast<int>(threadIdx.x);
  if (thread == 0) wanted = a.count, found = 0;
  await_previous_kernel();
  const auto unique_key = [&](int i) {
    return static_cast<uint64_t>(static_cast<uint32_t>(key_at(a, place.offsets[1], i)) ^ 0x80000000U) << 32 | i;
  };
  uint64_t prefix = 0;
  int shift = 64;
  for (bool settled = false; !settled;) {
    shift -= 8;
    if (thread < 256) counts[thread] = 0;
    __syncthreads();
    for (int i = thread; i < a.length; i += kRankingThreads) {
      const uint64_t head = unique_key(i) >> shift;
      if (head >> 8 == prefix) atomicAdd(&counts[head & 0xFF], 1);
    }
    __syncthreads();
    if (thread == 0) {
      int next = 0;
      int left = wanted;
      while (counts[next] < left) left -= counts[next++];
      digit = next;
      wanted = left;
    }
    __syncthreads();
    prefix = prefix << 8 | digit;
    settled = counts[digit] == wanted;
    __syncthreads();
  }
  for (int i = thread; i < a.length; i += kRankingThreads) {
    if (const uint64_t key = unique_key(i); key >> shift <= prefix) chosen[atomicAdd(&found, 1)] = key;
  }
  __syncthreads();
  for (int i = thread; i < a.count; i += kRankingThreads) {
    int rank = 0;
    for (int other = 0; other < a.count; ++other) rank += chosen[other] < chosen[i];
    set_integer(a, place.offsets[0] + rank * a.output_stride, static_cast<uint32_t>(chosen[i]));
  }
}

}  // namespace

const void* indexing_kernel(int variant) {
  constexpr void (*kKernels[])(IndexingArguments) = {integers, pick, scan, rank_first, rank_many};
  return reinterpret_cast<const void*>(kKernels[variant]);
}

}  // namespace octile::cuda
