// Counts floats by their leading bits, as core/histogram.h does, and widens each channel's extremes. A warp takes a
// stretch of one line at a time.

#include "core/histogram.h"
#include "engine/cuda/kernels/basics.cuh"
#include "engine/cuda/kernels/entry_points.h"

namespace octile::cuda {
namespace {

constexpr std::int64_t kStretch = 1024;

OCTILE_DEVICE void raise_to(std::int32_t* extreme, float value) {
  for (int distance = 1; distance < 32; distance *= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  const auto ordered = static_cast<std::int32_t>(ordered_bits(__float_as_uint(value)));
  if (threadIdx.x % 32 == 0 && ordered > *extreme) atomicMax(extreme, ordered);
}

__global__ void __launch_bounds__(kBlockThreads) histogram(const __grid_constant__ HistogramArguments a) {
  await_previous_kernel();
  const int lane = static_cast<int>(threadIdx.x) % 32;
  const std::int64_t stretches = (a.length + kStretch - 1) / kStretch;
  unsigned long long zeros = 0;
  for (std::int64_t task = thread_number() / 32; task < a.lines * stretches; task += gridDim.x * (kBlockThreads / 32)) {
    const std::int64_t line = task / stretches;
    const std::int64_t start = task % stretches * kStretch;
    const auto count = static_cast<int>(a.length - start < kStretch ? a.length - start : kStretch);
    const float* values = a.values + line * a.length + start;
    float low = INFINITY;
    float high = -INFINITY;
    for (int first = 0; first < count; first += 32) {
      const bool present = first + lane < count;
      const float value = present ? values[first + lane] : 0;
      if (present && isfinite(value)) {
        low = fminf(low, value);
        high = fmaxf(high, value);
      }
      zeros += __popc(__ballot_sync(kAllLanes, present && value == 0));
      // Saturated or constant regions would send a whole warp to one counter; their lanes are counted together.
      const uint32_t bin = __float_as_uint(value) >> Histogram::kBinShift;
      const uint32_t alike = __match_any_sync(kAllLanes, value == 0 ? kAllLanes : bin);
      if (value != 0 && lane == __ffs(alike) - 1) atomicAdd(&a.bins[bin], __popc(alike));
    }
    raise_to(&a.extremes[line % a.channels * 2], -low);
    raise_to(&a.extremes[line % a.channels * 2 + 1], high);
  }
  if (lane == 0 && zeros != 0) atomicAdd(&a.bins[1 << (32 - Histogram::kBinShift)], zeros);
}

}  // namespace

const void* histogram_kernel() { return reinterpret_cast<const void*>(histogram); }

}  // namespace octile::cuda
