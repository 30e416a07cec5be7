// Launches of reductions, Softmax and Gather in kernels/strided.cu, and of kernels/windows.cu.

#include <algorithm>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

Launch bind_lines(const Step& step, int lanes, const Memory& memory) {
  const auto* reduction = std::get_if<Reduction>(&step.operation);
  const int axis = reduction != nullptr ? reduction->axis : std::get<Softmax>(step.operation).axis;
  std::vector<StridedAxis> axes = axes_of(step, axis);
  const std::int64_t neighbours = axes[0].length;
  if (lanes == 0) axes[0] = {ceil_div(neighbours, kRun), {kRun, kRun}};
  const LineArguments a{.output = view_of(step.outputs[0], memory),
                        .input = view_of(step.inputs[0], memory),
                        .walk = walk_of(axes),
                        .length = static_cast<int>(step.inputs[0].shape[axis]),
                        .output_stride = static_cast<int>(step.outputs[0].strides[axis]),
                        .input_stride = static_cast<int>(step.inputs[0].strides[axis]),
                        .lanes = lanes,
                        .run_axis_length = static_cast<int>(neighbours),
                        .softmax = reduction == nullptr,
                        .op = reduction != nullptr ? reduction->op : Reduction::Op::Sum};
  return {a, 0, blocks_for(std::int64_t{a.walk.count} * std::max(lanes, 1))};
}

Launch bind_gather(const Step& step, const Memory& memory) {
  const Operand& output = step.outputs[0];
  const Operand& indices = step.inputs[1];
  GatherArguments a{.output = view_of(output, memory),
                    .input = view_of(step.inputs[0], memory),
                    .indices = view_of(indices, memory).data,
                    .bad_index = memory.bad_index,
                    .index_bytes = integer_bytes(indices),
                    .runs = raster(output.shape[0], output.shape[1], ceil_div(output.shape[2], kRun)),
                    .inner = static_cast<int>(output.shape[2]),
                    .table_length = static_cast<int>(step.inputs[0].shape[1]),
                    .index_stride = static_cast<int>(indices.strides[0])};
  std::ranges::copy(output.strides, a.output_strides);
  std::ranges::copy(step.inputs[0].strides, a.input_strides);
  return {a, 0, blocks_for(a.runs.count)};
}

/// Whether each pixel starts a piece of 16 bytes.
bool has_aligned_pixels(const Operand& operand) {
  const std::int64_t piece = 16 / element_size(operand.type);
  const auto aligned = [&](int axis) { return operand.shape[axis] == 1 || operand.strides[axis] % piece == 0; };
  return operand.offset % piece == 0 && aligned(0) && aligned(2) && aligned(3);
}

/// Whether whole pieces of 16 bytes can go from the input's pixels to the output's as they are.
bool moves_raw_pieces(const Step& step) {
  const Operand& input = step.inputs[0];
  const Operand& output = step.outputs[0];
  return input.type == output.type && input.grid == output.grid && input.grid.scale > 0 &&
         input.shape[1] * element_size(input.type) % 16 == 0 && has_aligned_pixels(input) && has_aligned_pixels(output);
}

Divisor runs_of(const Operand& output, bool raw) {
  return divisor(ceil_div(output.shape[1], raw ? 16 / element_size(output.type) : kRun));
}

/// `windows` is the number that a block takes, or 0 for blocks of kBlockThreads.
Launch bind_pooling(const Step& step, PoolingKernel kernel, int lane_bits, int windows, const Memory& memory) {
  const auto& pooling = std::get<Pooling>(step.operation);
  const PoolingArguments a{
      .output = image_of(step.outputs[0], memory),
      .input = image_of(step.inputs[0], memory),
      .taps = taps_of(pooling.window),
      .kernel_width = divisor(pooling.window.kernel[1]),
      .runs = divisor(ceil_div(step.outputs[0].shape[1], kernel >= PoolingKernel::ByteMaximum ? kByteRun : kRun)),
      .positions = raster_of(step.outputs[0]),
      .lane_bits = lane_bits,
      .maximum = pooling.kind == Pooling::Kind::Max,
      .count_padding = pooling.count_padding};
  const std::int64_t runs = std::int64_t{a.positions.count} * a.runs.value;
  if (windows == 0) return {a, static_cast<int>(kernel), blocks_for(runs << lane_bits)};
  return {a, static_cast<int>(kernel), {1, static_cast<int>(ceil_div(runs, windows))}, windows << lane_bits};
}

Launch bind_resample(const Step& step, const Operand& output, const Memory& memory) {
  const auto& resample = std::get<Resample>(step.operation);
  const auto is_nearest = [](const Resample::Tap& tap) { return tap.weight == 0; };
  const bool raw = &output == step.outputs.data() && moves_raw_pieces(step) &&
                   std::ranges::all_of(resample.rows, is_nearest) && std::ranges::all_of(resample.columns, is_nearest);
  const ResampleArguments a{.output = image_of(output, memory),
                            .input = image_of(step.inputs[0], memory),
                            .rows = upload(resample.rows, memory),
                            .columns = upload(resample.columns, memory),
                            .runs = runs_of(output, raw),
                            .positions = raster_of(output),
                            .pixels = divisor(raster_of(output).count)};
  return {a, static_cast<int>(raw), blocks_for(std::int64_t{a.positions.count} * a.runs.value)};
}

}  // namespace

Candidates line_candidates(const Step& step) {
  Candidates candidates;
  if (const auto* reduction = std::get_if<Reduction>(&step.operation)) {
    const StridedAxis innermost = axes_of(step, reduction->axis)[0];
    if (innermost.strides[0] == 1 && innermost.strides[1] == 1)
      candidates.push_back({"reduce runs", [&step](const Memory& memory) { return bind_lines(step, 0, memory); }});
  }
  for (const int lanes : {1, 32}) {
    candidates.push_back(
        {formatted("{} /{}", std::holds_alternative<Softmax>(step.operation) ? "softmax" : "reduce", lanes),
         [&step, lanes](const Memory& memory) { return bind_lines(step, lanes, memory); }});
  }
  return candidates;
}

Candidates gather_candidates(const Step& step) {
  return {{"gather", [&step](const Memory& memory) { return bind_gather(step, memory); }}};
}

Candidates pooling_candidates(const Step& step) {
  const auto& pooling = std::get<Pooling>(step.operation);
  const Window& window = pooling.window;
  Candidates candidates;
  const auto add = [&](std::string name, PoolingKernel kernel, int bits, int windows) {
    candidates.push_back({std::move(name), [=, &step](const Memory& memory) {
                            return bind_pooling(step, kernel, bits, windows, memory);
                          }});
  };
  if (pooling.kind == Pooling::Kind::Max && is_8bit(step.inputs[0].type) && moves_raw_pieces(step)) {
    add("byte maximum", PoolingKernel::ByteMaximum, 0, 0);
  }
  const std::int64_t taps = std::int64_t{window.kernel[0]} * window.kernel[1];
  // The last piece of a lone pixel could end past a caller's buffer.
  const Operand& input = step.inputs[0];
  if (pooling.kind == Pooling::Kind::Average && is_8bit(input.type) && has_aligned_pixels(input) &&
      raster_of(input).count > 1) {
    // Bits of the lanes, and windows.
    for (const auto& [bits, windows] : {std::pair(0, 256),
                                        {2, 64},
                                        {3, 32},
                                        {4, 16},
                                        {5, 8},
                                        {6, 4},
                                        {6, 8},
                                        {7, 2},
                                        {7, 8},
                                        {8, 1},
                                        {8, 4},
                                        {9, 2},
                                        {10, 1}}) {
      if (1 << bits <= taps && ceil_div(taps, 1 << bits) * ceil_div(32, windows) <= kByteMeanMostTaps)
        add(formatted("byte mean /{} x{}", 1 << bits, windows), PoolingKernel::ByteMean, bits, windows);
    }
  }
  for (const int bits : {0, 2, 3, 4, 5}) {
    if (1 << bits <= taps) add(formatted("pooling /{}", 1 << bits), PoolingKernel::Warps, bits, 0);
  }
  // Bits of the lanes, and windows.
  for (const auto& [bits, windows] :
       {std::pair(5, kPoolingMaxWindows), {6, 4}, {7, 4}, {8, 4}, {8, 2}, {9, 2}, {10, 1}}) {
    if (1 << bits <= taps) add(formatted("pooling /{} x{}", 1 << bits, windows), PoolingKernel::Blocks, bits, windows);
  }
  return candidates;
}

bool puts_resampled_in_planes(const Step& resampling, const Step& copy) {
  const Operand& between = resampling.outputs[0];
  const Operand& output = copy.outputs[0];
  const bool rounds_once = between.type == DataType::Float32 || same_format(between, output);
  return std::holds_alternative<Resample>(resampling.operation) && is_plain_copy(copy) &&
         is_same_view(between, copy.inputs[0]) && rounds_once && output.strides[3] == 1;
}

Candidates resample_candidates(const Step& step, const Operand& output) {
  return {{"resample", [&step, &output](const Memory& memory) { return bind_resample(step, output, memory); }}};
}

}  // namespace octile::cuda
