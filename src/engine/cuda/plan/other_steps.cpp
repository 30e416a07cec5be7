// Launches of kernels/strided.cu, kernels/chain.cu and kernels/windows.cu.

#include <algorithm>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

using Axis = StridedAxis;

/// Below this a step takes as long as its launch, and timing another kernel for it would only slow the first run.
constexpr std::int64_t kLeastElementsForRows = 1 << 18;

int integer_bytes(const Operand& operand) {
  return is_float(operand.type) || is_8bit(operand.type) ? 0 : static_cast<int>(element_size(operand.type));
}

/// Whether the step's inputs are bytes that it can read in whole, aligned runs of kByteRun.
bool has_byte_runs(const Step& step) {
  const std::vector<Axis> axes = axes_of(step);
  const auto is_aligned = [](const Operand& input) { return is_8bit(input.type) && input.offset % kByteRun == 0; };
  const auto keeps_alignment = [](const Axis& axis) {
    return axis.strides[1] % kByteRun == 0 && axis.strides[2] % kByteRun == 0;
  };
  return std::ranges::all_of(step.inputs, is_aligned) && axes[0].length % kByteRun == 0 &&
         std::ranges::count(axes[0].strides, 1) == std::ssize(axes[0].strides) &&
         std::all_of(axes.begin() + 1, axes.end(), keeps_alignment);
}

ElementwiseArguments operands_and_links(const Step& step, bool as_chain, const Memory& memory) {
  const auto& elementwise = std::get<Elementwise>(step.operation);
  ElementwiseArguments a{.operands = {view_of(step.outputs[0], memory)},
                         .integer_bytes = integer_bytes(step.inputs[0]),
                         .links = {{elementwise.op, false, function_of(elementwise.activation)}},
                         .link_count = as_chain ? 1 : 0};
  for (std::size_t i = 0; i < kMaxInputs; ++i)
    a.operands[1 + i] = view_of(step.inputs[std::min(i, step.inputs.size() - 1)], memory);
  for (const Elementwise::Link& link : elementwise.chain)
    a.links[a.link_count++] = {link.op, link.product, function_of(link.activation)};
  return a;
}

/// The first of `axes` that is an input's innermost one, although that input also varies along the output's.
std::ptrdiff_t turned_axis(const std::vector<Axis>& axes) {
  const auto is_turned = [&](const Axis& axis) {
    for (int input = 1; input <= kMaxInputs; ++input) {
      if (axis.strides[input] == 1 && axes[0].strides[input] > 1) return true;
    }
    return false;
  };
  return std::ranges::find_if(axes, is_turned) - axes.begin();
}

Launch bind_tiles(const Step& step, const Memory& memory) {
  ElementwiseArguments a = operands_and_links(step, true, memory);
  std::vector<Axis> axes = axes_of(step);
  const auto turned = axes.begin() + turned_axis(axes);
  std::rotate(axes.begin() + 1, turned, turned + 1);
  a.run_axis_length = static_cast<int>(axes[0].length);
  a.row_axis_length = static_cast<int>(axes[1].length);
  std::ranges::copy(axes[0].strides, a.run_strides);
  std::ranges::copy(axes[1].strides, a.row_strides);
  for (Axis& axis : std::span(axes).first(2)) {
    axis.length = ceil_div(axis.length, kChainTile);
    for (std::int64_t& stride : axis.strides) stride *= kChainTile;
  }
  a.walk = walk_of(axes);
  return {a, kChainTile, {1, a.walk.count}};
}

/// `rows` is 0 for the kernels that take no chain.
Launch bind_elementwise(const Step& step, bool bytes, int rows, const Memory& memory) {
  const int run = bytes ? kByteRun : kRun;
  ElementwiseArguments a = operands_and_links(step, rows > 0, memory);
  std::vector<Axis> axes = axes_of(step);
  // Runs follow the output's innermost axis, unless it is too short to fill them.
  a.run_axis = axes.size() > 1 && axes[0].length < kRun / 2 && axes[1].length >= kRun ? 1 : 0;
  Axis& run_axis = axes[a.run_axis];
  a.run_axis_length = static_cast<int>(run_axis.length);
  std::ranges::copy(run_axis.strides, a.run_strides);
  run_axis.length = ceil_div(run_axis.length, run);
  for (std::int64_t& stride : run_axis.strides) stride *= run;
  // In a transposition, neighbouring threads follow the input instead, so that both sides move whole sectors.
  const auto along_input = std::ranges::find(axes, 1, [](const Axis& axis) { return axis.strides[1]; });
  if (along_input != axes.end() && along_input - axes.begin() > a.run_axis) {
    std::rotate(axes.begin(), along_input, along_input + 1);
    ++a.run_axis;
  }
  if (rows > 1 && a.run_axis + 1 < std::ssize(axes)) {
    Axis& row_axis = axes[a.run_axis + 1];
    a.row_axis_length = static_cast<int>(row_axis.length);
    row_axis.length = a.row_step = static_cast<int>(ceil_div(row_axis.length, rows));
    for (int i = 0; i <= kMaxInputs; ++i) a.row_strides[i] = static_cast<int>(row_axis.strides[i] * a.row_step);
  }
  a.walk = walk_of(axes);
  return {a, rows > 0 ? rows : static_cast<int>(bytes), blocks_for(a.walk.count)};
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

bool turns_an_input(const Step& step) {
  const std::vector<Axis> axes = axes_of(step);
  return integer_bytes(step.inputs[0]) == 0 && turned_axis(axes) < std::ssize(axes);
}

Candidates elementwise_candidates(const Step& step) {
  Candidates candidates;
  const auto add = [&](std::string name, bool bytes, int rows) {
    candidates.push_back(
        {std::move(name), [=, &step](const Memory& memory) { return bind_elementwise(step, bytes, rows, memory); }});
  };
  const bool chained = !std::get<Elementwise>(step.operation).chain.empty();
  add("elementwise", false, chained ? 1 : 0);
  if (!chained && has_byte_runs(step)) add("elementwise bytes", true, 0);
  const bool is_large = element_count(step.outputs[0].shape) >= kLeastElementsForRows;
  if (chained || (is_large && integer_bytes(step.inputs[0]) == 0 && axes_of(step).size() > 1))
    add(formatted("elementwise *{}", kChainRows), false, kChainRows);
  if (turns_an_input(step))
    candidates.push_back({"elementwise tiles", [&step](const Memory& memory) { return bind_tiles(step, memory); }});
  return candidates;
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
    for (const int bits : {0, 2, 3, 4, 5, 6, 7, 8}) {
      const int windows = 1 << (kByteMeanBlockBits - bits);
      if (1 << bits <= taps && ceil_div(taps, 1 << bits) * ceil_div(32, windows) <= kByteMeanMostTaps)
        add(formatted("byte mean /{}", 1 << bits), PoolingKernel::ByteMean, bits, windows);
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

Candidates resample_candidates(const Step& step) {
  return {{"resample", [&step](const Memory& memory) { return bind_resample(step, memory); }}};
}

}  // namespace octile::cuda
