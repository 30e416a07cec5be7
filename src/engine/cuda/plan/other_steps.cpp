// Launches of kernels/lines.cu, of Gather in kernels/strided.cu, and of kernels/windows.cu.

#include <algorithm>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

const Reduction* reduction_of(const Step& step) { return std::get_if<Reduction>(&step.operation); }

int line_axis(const Step& step) {
  return reduction_of(step) ? reduction_of(step)->axis : std::get<Softmax>(step.operation).axis;
}

Launch bind_lines(const Step& step, bool in_runs, int lane_bits, const Memory& memory) {
  const StridedAxis line = axis_of(step, line_axis(step));
  std::vector<StridedAxis> axes = axes_of(step, line_axis(step));
  LineArguments a{.output = view_of(step.outputs[0], memory),
                  .input = view_of(step.inputs[0], memory),
                  .factors = step.inputs.size() > 1 ? view_of(step.inputs[1], memory) : View{},
                  .length = static_cast<int>(line.length),
                  .lane_bits = lane_bits,
                  .run_axis_length = static_cast<int>(axes[0].length),
                  .factor_run_stride = static_cast<int>(axes[0].strides[2]),
                  .softmax = !reduction_of(step),
                  .op = reduction_of(step) ? reduction_of(step)->op : Reduction::Op::Sum};
  std::copy_n(line.strides.begin(), std::size(a.strides), a.strides);
  if (in_runs) axes[0] = {ceil_div(axes[0].length, kRun), {kRun, kRun, kRun * axes[0].strides[2]}};
  a.walk = walk_of(axes);
  // A block's runs should fill whole sectors.
  const int threads = std::clamp((in_runs ? 8 : 1) << lane_bits, kBlockThreads, kLineMostThreads);
  return {a,
          static_cast<int>(in_runs),
          {1, static_cast<int>(ceil_div(a.walk.count, threads >> lane_bits))},
          threads,
          in_runs && lane_bits > 0 ? threads * kRun * static_cast<int>(sizeof(float)) : 0};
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

bool blends(const Resample& resample) {
  const auto has_weight = [](const Resample::Tap& tap) { return tap.weight != 0; };
  return std::ranges::any_of(resample.rows, has_weight) || std::ranges::any_of(resample.columns, has_weight);
}

bool repeats_raw_pieces(const Step& step, const Operand& output) {
  return &output == step.outputs.data() && moves_raw_pieces(step) && !blends(std::get<Resample>(step.operation));
}

Launch bind_resample(const Step& step, const Operand& output, int stack, const Memory& memory) {
  const auto& resample = std::get<Resample>(step.operation);
  const bool raw = repeats_raw_pieces(step, output);
  const Raster positions = raster(output.shape[0], ceil_div(output.shape[2], stack), output.shape[3]);
  const ResampleArguments a{.output = image_of(output, memory),
                            .input = image_of(step.inputs[0], memory),
                            .rows = upload(resample.rows, memory),
                            .columns = upload(resample.columns, memory),
                            .runs = runs_of(output, raw),
                            .positions = positions,
                            .pixels = divisor(positions.count),
                            .stack = stack,
                            .blends = blends(resample)};
  return {a, static_cast<int>(raw), blocks_for(std::int64_t{a.positions.count} * a.runs.value)};
}

Launch bind_grid_sample(const Step& step, const Memory& memory) {
  const GridSampleArguments a{.output = image_of(step.outputs[0], memory),
                              .input = image_of(step.inputs[0], memory),
                              .grid = strided_of(step.inputs[1], memory),
                              .sample = std::get<GridSample>(step.operation),
                              .runs = runs_of(step.outputs[0], false),
                              .positions = raster_of(step.outputs[0])};
  return {a, 0, blocks_for(std::int64_t{a.positions.count} * a.runs.value)};
}

}  // namespace

Candidates line_candidates(const Step& step) {
  const std::int64_t length = step.inputs[0].shape[line_axis(step)];
  const StridedAxis innermost = axes_of(step, line_axis(step))[0];
  Candidates candidates;
  const auto add = [&](const char* name, bool in_runs, int bits) {
    if (bits > 0 && 1 << bits >= length) return;
    candidates.push_back({formatted("{} /{}", name, 1 << bits),
                          [=, &step](const Memory& memory) { return bind_lines(step, in_runs, bits, memory); }});
  };
  if (reduction_of(step) && innermost.strides[0] == 1 && innermost.strides[1] == 1) {
    for (const int bits : {0, 2, 4, 6, 7}) add("reduce runs", true, bits);
  }
  for (const int bits : {0, 2, 3, 4, 5, 7, 9}) add(reduction_of(step) ? "reduce" : "softmax", false, bits);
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
  Candidates candidates;
  for (const int stack : {1, 4, 8}) {
    if (stack > 1 && (repeats_raw_pieces(step, output) || output.shape[2] <= step.inputs[0].shape[2])) break;
    candidates.push_back(
        {stack == 1 ? "resample" : formatted("resample *{}", stack),
         [&step, &output, stack](const Memory& memory) { return bind_resample(step, output, stack, memory); }});
  }
  return candidates;
}

Candidates grid_sample_candidates(const Step& step) {
  return {{"grid sample", [&step](const Memory& memory) { return bind_grid_sample(step, memory); }}};
}

}  // namespace octile::cuda
