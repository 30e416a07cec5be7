// Steps over operands of any strides: element-wise arithmetic and copies, and Gather.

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

}  // namespace

const void* elementwise_kernel() { return reinterpret_cast<const void*>(elementwise); }
const void* gather_kernel() { return reinterpret_cast<const void*>(gather); }

}  // namespace octile::cuda
