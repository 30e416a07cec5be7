// Launches of kernels/strided.cu and kernels/windows.cu.

#include <algorithm>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

using Axis = StridedAxis;

/// A kernel needs at least one.
std::vector<Axis> axes_of(const Step& step, int skipped = -1) {
  std::vector<Axis> axes = merged_axes(step, skipped);
  if (axes.empty()) axes.emplace_back();
  return axes;
}

Walk walk_of(const std::vector<Axis>& axes) {
  Walk walk{.count = 1};
  for (const Axis& axis : axes) {
    walk.lengths[walk.rank] = divisor(axis.length);
    for (int operand = 0; operand < 3; ++operand)
      walk.strides[operand][walk.rank] = static_cast<int>(axis.strides[operand]);
    walk.count *= static_cast<int>(axis.length);
    ++walk.rank;
  }
  return walk;
}

int integer_bytes(const Operand& operand) {
  return is_float(operand.type) || is_8bit(operand.type) ? 0 : static_cast<int>(element_size(operand.type));
}

Launch bind_elementwise(const Step& step, const Memory& memory) {
  const auto& elementwise = std::get<Elementwise>(step.operation);
  ElementwiseArguments a{.operands = {view_of(step.outputs[0], memory), view_of(step.inputs.front(), memory),
                                      view_of(step.inputs.back(), memory)},
                         .integer_bytes = integer_bytes(step.inputs[0]),
                         .op = elementwise.op,
                         .activation = function_of(elementwise.activation)};
  std::vector<Axis> axes = axes_of(step);
  // Runs follow the output's innermost axis, unless it is too short to fill them.
  a.run_axis = axes.size() > 1 && axes[0].length < kRun / 2 && axes[1].length >= kRun ? 1 : 0;
  Axis& run_axis = axes[a.run_axis];
  a.run_axis_length = static_cast<int>(run_axis.length);
  std::ranges::copy(run_axis.strides, a.run_strides);
  run_axis.length = ceil_div(run_axis.length, kRun);
  for (std::int64_t& stride : run_axis.strides) stride *= kRun;
  // In a transposition, neighbouring threads follow the input instead, so that both sides move whole sectors.
  const auto along_input = std::ranges::find(axes, 1, [](const Axis& axis) { return axis.strides[1]; });
  if (along_input != axes.end() && along_input - axes.begin() > a.run_axis) {
    std::rotate(axes.begin(), along_input, along_input + 1);
    ++a.run_axis;
  }
  a.walk = walk_of(axes);
  return {a, 0, blocks_for(a.walk.count)};
}

Launch bind_lines(const Step& step, int lanes, const Memory& memory) {
  const auto* reduction = std::get_if<Reduction>(&step.operation);
  const int axis = reduction != nullptr ? reduction->axis : std::get<Softmax>(step.operation).axis;
  const LineArguments a{.output = view_of(step.outputs[0], memory),
                        .input = view_of(step.inputs[0], memory),
                        .walk = walk_of(axes_of(step, axis)),
                        .length = static_cast<int>(step.inputs[0].shape[axis]),
                        .output_stride = static_cast<int>(step.outputs[0].strides[axis]),
                        .input_stride = static_cast<int>(step.inputs[0].strides[axis]),
                        .lanes = lanes,
                        .softmax = reduction == nullptr,
                        .op = reduction != nullptr ? reduction->op : Reduction::Op::Sum};
  return {a, 0, blocks_for(std::int64_t{a.walk.count} * lanes)};
}

Launch bind_gather(const Step& step, const Memory& memory) {
  const Operand& output = step.outputs[0];
  const Operand& indices = step.inputs[1];
  GatherArguments a{.output = view_of(output, memory),
                    .input = view_of(step.inputs[0], memory),
                    .indices = view_of(indices, memory).data,
                    .index_bytes = integer_bytes(indices),
                    .runs = raster(output.shape[0], output.shape[1], ceil_div(output.shape[2], kRun)),
                    .inner = static_cast<int>(output.shape[2]),
                    .table_length = static_cast<int>(step.inputs[0].shape[1]),
                    .index_stride = static_cast<int>(indices.strides[0])};
  std::ranges::copy(output.strides, a.output_strides);
  std::ranges::copy(step.inputs[0].strides, a.input_strides);
  return {a, 0, blocks_for(a.runs.count)};
}

/// Whether whole pieces of 16 bytes can go from the input's pixels to the output's as they are.
bool moves_raw_pieces(const Step& step) {
  const auto has_pieces = [](const Operand& operand) {
    const std::int64_t piece = 16 / element_size(operand.type);
    const auto aligned = [&](int axis) { return operand.shape[axis] == 1 || operand.strides[axis] % piece == 0; };
    return operand.shape[1] % piece == 0 && operand.offset % piece == 0 && aligned(0) && aligned(2) && aligned(3);
  };
  const Operand& input = step.inputs[0];
  const Operand& output = step.outputs[0];
  return input.type == output.type && input.grid == output.grid && input.grid.scale > 0 && has_pieces(input) &&
         has_pieces(output);
}

Divisor runs_of(const Operand& output, bool raw) {
  return divisor(ceil_div(output.shape[1], raw ? 16 / element_size(output.type) : kRun));
}

Launch bind_pooling(const Step& step, int lane_bits, bool raw, const Memory& memory) {
  const auto& pooling = std::get<Pooling>(step.operation);
  const PoolingArguments a{.output = image_of(step.outputs[0], memory),
                           .input = image_of(step.inputs[0], memory),
                           .taps = taps_of(pooling.window),
                           .kernel_width = divisor(pooling.window.kernel[1]),
                           .runs = runs_of(step.outputs[0], raw),
                           .positions = raster_of(step.outputs[0]),
                           .lane_bits = lane_bits,
                           .maximum = pooling.kind == Pooling::Kind::Max,
                           .count_padding = pooling.count_padding};
  return {a, static_cast<int>(raw), blocks_for((std::int64_t{a.positions.count} * a.runs.value) << lane_bits)};
}

Launch bind_resample(const Step& step, const Memory& memory) {
  const auto& resample = std::get<Resample>(step.operation);
  const auto is_nearest = [](const Resample::Tap& tap) { return tap.weight == 0; };
  const bool raw = moves_raw_pieces(step) && std::ranges::all_of(resample.rows, is_nearest) &&
                   std::ranges::all_of(resample.columns, is_nearest);
  const ResampleArguments a{.output = image_of(step.outputs[0], memory),
                            .input = image_of(step.inputs[0], memory),
                            .rows = upload(resample.rows, memory),
                            .columns = upload(resample.columns, memory),
                            .runs = runs_of(step.outputs[0], raw),
                            .positions = raster_of(step.outputs[0])};
  return {a, static_cast<int>(raw), blocks_for(std::int64_t{a.positions.count} * a.runs.value)};
}

}  // namespace

Candidates elementwise_candidates(const Step& step) {
  return {{"elementwise", [&step](const Memory& memory) { return bind_elementwise(step, memory); }}};
}

Candidates line_candidates(const Step& step) {
  Candidates candidates;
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
  if (pooling.kind == Pooling::Kind::Max && is_8bit(step.inputs[0].type) && moves_raw_pieces(step)) {
    candidates.push_back(
        {"byte maximum", [&step](const Memory& memory) { return bind_pooling(step, 0, true, memory); }});
  }
  for (const int bits : {0, 2, 3, 4, 5}) {
    if (1 << bits > window.kernel[0] * window.kernel[1]) break;
    candidates.push_back({formatted("pooling /{}", 1 << bits),
                          [&step, bits](const Memory& memory) { return bind_pooling(step, bits, false, memory); }});
  }
  return candidates;
}

Candidates resample_candidates(const Step& step) {
  return {{"resample", [&step](const Memory& memory) { return bind_resample(step, memory); }}};
}

}  // namespace octile::cuda
