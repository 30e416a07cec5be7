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

/// Both loads are under way before either is used, and each moves twice as much.
__global__ void __launch_bounds__(kBlockThreads) byte_elementwise(const __grid_constant__ ElementwiseArguments a) {
  let_next_kernel_start();
  const auto place = find_place(a.walk, thread_number(), -1);
  await_previous_kernel();
  if (thread_number() >= a.walk.count) return;
  const auto left = words_at<kByteRun / 4>(a.operands[1].data + place.offsets[1]);
  const auto right = words_at<kByteRun / 4>(a.operands[2].data + place.offsets[2]);
  float values[kByteRun];
  unpack_bytes(a.operands[1], left, values);
  if (a.links[0].op != Elementwise::Op::Copy) {
    float others[kByteRun];
    unpack_bytes(a.operands[2], right, others);
    combine(a.links[0].op, values, others);
  }
  activate<kByteRun>(a.links[0].activation, values);
  store_run(a.operands[0], place.offsets[0], 1, kByteRun, values);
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
  const auto same = [](float x) { return x; };
  const auto plus = [](float x, float y) { return x + y; };
  const int input = place.offsets[1];
  const float sign = !a.softmax && a.op == Reduction::Op::Min ? -1 : 1;
  const auto signed_value = [sign](float x) { return sign * x; };
  float result =
      a.softmax || a.op == Reduction::Op::Max || a.op == Reduction::Op::Min
          ? sign * fold_line(a, input, lane, -INFINITY, signed_value, [](float x, float y) { return fmaxf(x, y); })
          : fold_line(a, input, lane, 0, same, plus);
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

}  // namespace

const void* elementwise_kernel(int bytes) {
  return reinterpret_cast<const void*>(bytes != 0 ? byte_elementwise : elementwise);
}
const void* gather_kernel() { return reinterpret_cast<const void*>(gather); }
const void* line_kernel() { return reinterpret_cast<const void*>(lines); }

}  // namespace octile::cuda
