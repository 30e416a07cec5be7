// The element-wise steps that take most of the time in models, at the speed of memory: a scale and a shift for each
// channel, a gate, a residual, an activation, a conversion or a plain copy.
//
// A thread takes the same run in several rows. It starts them all on their way to shared memory, where they cost no
// registers, and meanwhile fetches what is the same in every row. Then a short loop finishes one row at a time.

#include "engine/cuda/kernels/activation.cuh"
#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/kernels/runs.cuh"

namespace octile::cuda {
namespace {

using Arguments = StreamArguments;

constexpr int kRowBytes = kBlockThreads * kStreamPiece;  ///< In shared memory.

template <int Run>
OCTILE_DEVICE void stage_rows(const Arguments& a, int operand, int offset, int rows, std::byte* slot, int slot_step) {
  with_storage(a.operands[operand].storage, [&]<Storage Type>(StorageConstant<Type> type) {
    if constexpr (constexpr int kBytes = Run * static_cast<int>(Type); kBytes <= kStreamPiece) {
      const View view = typed(a.operands[operand], type);
#pragma unroll 2
      for (int row = 0; row < rows; ++row)
        start_copy<kBytes>(slot + row * slot_step, address_of(view, offset + row * a.row_strides[operand]));
    }
  });
}

template <int Run>
OCTILE_DEVICE void load_fixed(const Arguments& a, int operand, int offset, float (&values)[Run]) {
  if (a.run_strides[operand] != 0) return load_run(a.operands[operand], offset, 1, Run, values);
  const float value = load_one(a.operands[operand], offset);
  for (float& each : values) each = value;
}

template <int Run>
OCTILE_DEVICE void take_runs(const Arguments& a, int thread) {
  extern __shared__ __align__(128) std::byte memory[];
  let_next_kernel_start();
  int offsets[Arguments::kOperands] = {};
  int rows = 0;
#pragma unroll 1
  for (int axis = 0, index = thread; axis < a.rank; ++axis) {
    const int along = split_off(index, a.lengths[axis]);
    if (axis == a.row_axis) rows = quotient(a.row_axis_length - 1 - along, a.lengths[axis]) + 1;
#pragma unroll
    for (int operand = 0; operand < Arguments::kOperands; ++operand)
      offsets[operand] += along * a.strides[axis][operand];
  }
  const bool joins = a.op != Elementwise::Op::Copy;
  const int slot_step = joins ? 2 * kRowBytes : kRowBytes;
  std::byte* slot = memory + threadIdx.x * kStreamPiece;
  await_previous_kernel();
  if (thread >= a.count) return;
  stage_rows<Run>(a, Arguments::kInputs, offsets[Arguments::kInputs], rows, slot, slot_step);
  if (joins) stage_rows<Run>(a, Arguments::kOthers, offsets[Arguments::kOthers], rows, slot + kRowBytes, slot_step);
  close_copy_group();

  float factors[Run];
  float addends[Run];
  float gains[Run];
#pragma unroll
  for (int i = 0; i < Run; ++i) {
    factors[i] = 1;
    addends[i] = -0.0F;
    gains[i] = a.op == Elementwise::Op::Sub ? -1 : 1;
  }
#pragma unroll
  for (int term = 0; term < Arguments::kMostTerms; ++term) {
    if (term >= a.terms) break;
    float values[Run];
    load_fixed(a, Arguments::kFirstTerm + term, offsets[Arguments::kFirstTerm + term], values);
#pragma unroll
    for (int i = 0; i < Run; ++i) {
      if (a.multiplies[term]) factors[i] *= values[i];
      if (a.multiplies[term] && term > 0) addends[i] *= values[i];
      if (!a.multiplies[term]) addends[i] += values[i];
    }
  }
  if (a.operands[Arguments::kGains].data != nullptr)
    load_fixed(a, Arguments::kGains, offsets[Arguments::kGains], gains);
  const float last_factor = a.last_factor.data != nullptr ? load_one(a.last_factor, 0) : 1;
  await_copy_groups<0>();

  const View& output = a.operands[Arguments::kOutput];
  int offset = offsets[Arguments::kOutput];
#pragma unroll 1
  for (int row = 0; row < rows; ++row, slot += slot_step, offset += a.row_strides[Arguments::kOutput]) {
    if (a.raw) {
      words_at<4>(address_of(output, offset)) = words_at<4>(slot);
      continue;
    }
    float values[Run];
    load_whole_run(a.operands[Arguments::kInputs], slot, values);
    if (a.copies) {
      store_run(output, offset, 1, Run, values);
      continue;
    }
    if (a.terms > 0) {
#pragma unroll
      for (int i = 0; i < Run; ++i) values[i] = fmaf(values[i], factors[i], addends[i]);
    }
    activate<Run>(a.first, values);
    if (joins) {
      float others[Run];
      load_whole_run(a.operands[Arguments::kOthers], slot + kRowBytes, others);
      if (a.op == Elementwise::Op::Mul) {
#pragma unroll
        for (int i = 0; i < Run; ++i) values[i] *= others[i];
      } else {
#pragma unroll
        for (int i = 0; i < Run; ++i) values[i] = fmaf(others[i], gains[i], values[i]);
      }
      activate<Run>(a.second, values);
    }
    if (a.last_factor.data != nullptr) transform<Run>(values, [&](float x) { return x * last_factor; });
    store_run<Rounding::Quick>(output, offset, 1, Run, values);
    if (a.levels.data == nullptr) continue;
    if (output.storage == Storage::Half) transform<Run>(values, [](float x) { return __half2float(__float2half(x)); });
    words_at<Run / 4>(a.levels.data + offset) = pack_bytes<Rounding::Exact>(a.levels, values);
  }
}

template <int Run>
__global__ void __launch_bounds__(kBlockThreads, Run == 16 ? 4 : 6) stream(const __grid_constant__ Arguments a) {
  take_runs<Run>(a, thread_number());
}

template <int Run>
__global__ void __launch_bounds__(kBlockThreads, Run == 16 ? 4 : 6) streams(const __grid_constant__ StreamBundle a) {
  int own = a.count - 1;
  while (a.first_blocks[own] > static_cast<int>(blockIdx.x)) --own;
  // Each line of the arguments would else miss the constant cache in turn, after the kernel before has ended.
  uint32_t seen = a.streams[own].count;
#pragma unroll
  for (int word = 0; word < sizeof(Arguments) / 4; word += 16)
    seen |= reinterpret_cast<const uint32_t*>(&a.streams[own])[word];
  if (seen == 0) __trap();
  take_runs<Run>(a.streams[own], thread_number() - a.first_blocks[own] * kBlockThreads);
}

}  // namespace

const void* stream_bundle_kernel(int run) {
  return reinterpret_cast<const void*>(run == 16 ? streams<16> : run == 8 ? streams<8> : streams<4>);
}

const void* stream_kernel(int run) {
  return reinterpret_cast<const void*>(run == 16 ? stream<16> : run == 8 ? stream<8> : stream<4>);
}

}  // namespace octile::cuda
