// Steps over operands of any strides: element-wise arithmetic and copies, Gather, reductions and Softmax.

#include "engine/cuda/kernels/activation.cuh"
#include "engine/cuda/kernels/arithmetic.cuh"
#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/runs.cuh"
#include "engine/cuda/kernels/walk.cuh"

namespace octile::cuda {
namespace {

__global__ void __launch_bounds__(kBlockThreads) elementwise(const __grid_constant__ ElementwiseArguments a) {
  let_next_kernel_start();
  const auto place = find_place(a.walk, thread_number(), a.run_axis);
  const int count = a.run_axis_length - place.along * kRun;
  await_previous_kernel();
  if (thread_number() >= a.walk.count) return;
  float values[kRun];
  if (a.integer_bytes == 0) {
    load_run(a.operands[1], place.offsets[1], a.run_strides[1], count, values);
  } else {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      values[i] = i < count ? static_cast<float>(load_integer(a.operands[1].data, a.integer_bytes,
                                                              place.offsets[1] + i * a.run_strides[1]))
                            : 0;
    }
  }
  if (a.links[0].op != Elementwise::Op::Copy) {
    float others[kRun];
    load_run(a.operands[2], place.offsets[2], a.run_strides[2], count, others);
    combine(a.links[0].op, values, others);
  }
  activate<kRun>(a.links[0].activation, values);
  store_run(a.operands[0], place.offsets[0], a.run_strides[0], count, values);
}

__global__ void __launch_bounds__(kBlockThreads) gather(const __grid_constant__ GatherArguments a) {
  let_next_kernel_start();
  const Position at = locate(thread_number(), a.runs);
  await_previous_kernel();
  if (thread_number() >= a.runs.count) return;
  const std::int64_t index = load_integer(a.indices, a.index_bytes, at.y * a.index_stride);
  const std::int64_t wrapped = index < 0 ? index + a.table_length : index;
  const bool exists = wrapped >= 0 && wrapped < a.table_length;
  const int row = exists ? static_cast<int>(wrapped) : 0;
  const int first = at.x * kRun;
  float values[kRun];
  load_run(a.input, at.image * a.input_strides[0] + row * a.input_strides[1] + first * a.input_strides[2],
           a.input_strides[2], a.inner - first, values);
  if (!exists) {
    if (at.image == 0 && at.x == 0) *a.bad_index = index;
    for (float& value : values) value = NAN;
  }
  store_run(a.output, at.image * a.output_strides[0] + at.y * a.output_strides[1] + first * a.output_strides[2],
            a.output_strides[2], a.inner - first, values);
}

/// Folds `map` of a line's values with `fold`, and leaves the result in all its lanes.
template <typename Map, typename Fold>
OCTILE_DEVICE float fold_line(const LineArguments& a, int offset, int lane, float result, Map map, Fold fold) {
  for (int first = lane; first < a.length; first += a.lanes * 4) {
    float values[4];
    const int count = a.lanes == 1 ? a.length - first : (a.length - first + 31) / 32;
    load_run(a.input, offset + first * a.input_stride, a.lanes * a.input_stride, count, values);
#pragma unroll
    for (int i = 0; i < 4; ++i) result = i < count ? fold(result, map(values[i])) : result;
  }
  for (int distance = 1; distance < a.lanes; distance *= 2) {
    result = fold(result, __shfl_xor_sync(kAllLanes, result, distance));
  }
  return result;
}

__global__ void __launch_bounds__(kBlockThreads) lines(const __grid_constant__ LineArguments a) {
  let_next_kernel_start();
  const int line =
      a.lanes == 1 ? thread_number() : static_cast<int>(blockIdx.x * (kBlockThreads / 32) + threadIdx.x / 32);
  const int lane = static_cast<int>(threadIdx.x) & (a.lanes - 1);
  const auto place = find_place(a.walk, line, -1);
  await_previous_kernel();
  if (line >= a.walk.count) return;
  const auto term = [&](float x) { return a.op == Reduction::Op::SumOfSquares ? x * x : x; };
  const auto plus = [](float x, float y) { return x + y; };
  const int input = place.offsets[1];
  const float sign = !a.softmax && a.op == Reduction::Op::Min ? -1 : 1;
  const auto signed_value = [sign](float x) { return sign * x; };
  float result =
      a.softmax || a.op == Reduction::Op::Max || a.op == Reduction::Op::Min
          ? sign * fold_line(a, input, lane, -INFINITY, signed_value, [](float x, float y) { return fmaxf(x, y); })
          : fold_line(a, input, lane, 0, term, plus);
  if (!a.softmax) {
    if (a.op == Reduction::Op::Mean) result /= static_cast<float>(a.length);
    if (lane == 0) store_one(a.output, place.offsets[0], result);
    return;
  }
  const auto weight = [result](float x) { return expf(x - result); };
  const float share = 1 / fold_line(a, input, lane, 0, weight, plus);
  for (int i = lane; i < a.length; i += a.lanes) {
    store_one(a.output, place.offsets[0] + i * a.output_stride,
              weight(load_one(a.input, input + i * a.input_stride)) * share);
  }
}

/// A reduction across the innermost axis.
__global__ void __launch_bounds__(kBlockThreads) runs_of_lines(const __grid_constant__ LineArguments a) {
  constexpr int kLoadsAtOnce = 4;
  let_next_kernel_start();
  const auto place = find_place(a.walk, thread_number(), 0);
  const int count = a.run_axis_length - place.along * kRun;
  await_previous_kernel();
  if (thread_number() >= a.walk.count) return;
  const bool picks = a.op == Reduction::Op::Max || a.op == Reduction::Op::Min;
  const float sign = a.op == Reduction::Op::Min ? -1 : 1;
  float results[kRun];
  for (float& result : results) result = picks ? -INFINITY : 0;
  for (int first = 0; first < a.length; first += kLoadsAtOnce) {
    float values[kLoadsAtOnce][kRun];
    load_runs(a.input, place.offsets[1] + first * a.input_stride, a.input_stride, a.length - first, 1, count, values);
#pragma unroll
    for (int row = 0; row < kLoadsAtOnce; ++row) {
      if (first + row >= a.length) break;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float x = values[row][i];
        results[i] =
            picks ? fmaxf(results[i], sign * x) : fmaf(x, a.op == Reduction::Op::SumOfSquares ? x : 1, results[i]);
      }
    }
  }
  const float divisor = a.op == Reduction::Op::Mean ? static_cast<float>(a.length) : sign;
  if (divisor != 1) transform<kRun>(results, [&](float x) { return x / divisor; });
  store_run(a.output, place.offsets[0], 1, count, results);
}

}  // namespace

const void* elementwise_kernel() { return reinterpret_cast<const void*>(elementwise); }
const void* gather_kernel() { return reinterpret_cast<const void*>(gather); }
const void* line_kernel(bool runs) { return reinterpret_cast<const void*>(runs ? runs_of_lines : lines); }

}  // namespace octile::cuda
