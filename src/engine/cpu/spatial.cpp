// Pooling and resampling: each output pixel comes from a few input pixels, all channels alike.

#include <algorithm>
#include <limits>

#include "engine/cpu/kernel.h"

namespace octile::cpu {
namespace {

/// The taps of a window that fall inside the input along one axis.
struct Reach {
  std::int64_t first = 0;  ///< In the input.
  std::int64_t taps = 0;
};

std::vector<Reach> reaches(const Window& window, int axis, std::int64_t inputs, std::int64_t outputs) {
  std::vector<Reach> all;
  all.reserve(outputs);
  for (std::int64_t output = 0; output < outputs; ++output) {
    const std::int64_t start = output * window.stride[axis] - window.pad[axis];
    const auto taps_before = [&](std::int64_t position) {
      return std::clamp<std::int64_t>(ceil_div(position - start, window.dilation[axis]), 0, window.kernel[axis]);
    };
    const std::int64_t taps = taps_before(inputs) - taps_before(0);
    all.push_back({taps > 0 ? start + taps_before(0) * window.dilation[axis] : 0, taps});
  }
  return all;
}

/// An item of work: one output row of one slice of the channels.
struct OutputRow {
  std::int64_t image, y, channel, channels;
};

OutputRow row_of(std::int64_t item, const Image& output, std::int64_t slice) {
  const std::int64_t slices = ceil_div(output.channels, slice);
  const std::int64_t row = item / slices;
  const std::int64_t channel = item % slices * slice;
  return {row / output.height, row % output.height, channel, std::min(slice, output.channels - channel)};
}

struct PoolingRows {
  void operator()(std::int64_t item, Workspace& workspace) const {
    const auto [image, y, channel, channels] = row_of(item, output, slice);
    const std::int64_t line_stride = input.bytes(pooling.window.dilation[0] * input.row_stride);
    for (std::int64_t x = 0; x < output.width; ++x) {
      const std::int64_t from = input.pixel(image, down[y].first, across[x].first) + channel;
      const std::int64_t to = output.pixel(image, y, x) + channel;
      if (as_stored) {
        vectors->max_of_rows(input.block(workspace, from, across[x].taps, tap_stride(), channels), down[y].taps,
                             line_stride, output.address(workspace, to));
      } else {
        pool(from, down[y].taps, across[x].taps, channels, workspace);
        vectors->store(workspace.second, channels, output.block(workspace, to, 1, 0, channels));
      }
    }
  }

  [[nodiscard]] std::int64_t tap_stride() const { return pooling.window.dilation[1] * input.pixel_stride; }

  /// Leaves the result in the workspace's second block.
  void pool(std::int64_t from, std::int64_t lines, std::int64_t taps, std::int64_t channels,
            Workspace& workspace) const {
    const bool maximum = pooling.kind == Pooling::Kind::Max;
    std::fill_n(workspace.second, channels, maximum ? -std::numeric_limits<float>::infinity() : 0.0F);
    for (std::int64_t line = 0; line < lines; ++line, from += pooling.window.dilation[0] * input.row_stride) {
      for (std::int64_t tap = 0; tap < taps; tap += taps_at_once) {
        const std::int64_t count = std::min(taps_at_once, taps - tap);
        vectors->load(input.block(workspace, from + tap * tap_stride(), count, tap_stride(), channels), workspace.first,
                      channels);
        vectors->fold_columns(maximum ? Fold::Max : Fold::Sum, workspace.first, count, channels, workspace.second);
      }
    }
    if (maximum) return;
    const std::int64_t whole = std::int64_t{pooling.window.kernel[0]} * pooling.window.kernel[1];
    std::fill_n(workspace.first, channels, static_cast<float>(pooling.count_padding ? whole : lines * taps));
    vectors->combine(Elementwise::Op::Div, workspace.second, workspace.first, channels);
  }

  const VectorKernels* vectors;
  Pooling pooling;
  Image input;
  Image output;
  std::vector<Reach> down;
  std::vector<Reach> across;
  bool as_stored;  ///< Whether maxima need no conversion.
  std::int64_t slice;
  std::int64_t taps_at_once = kBlockFloats / slice;
};

struct ResampledRows {
  void operator()(std::int64_t item, Workspace& workspace) const {
    const auto [image, y, channel, channels] = row_of(item, output, slice);
    const Resample::Tap row = resample.rows[y];
    for (std::int64_t x = 0; x < output.width; ++x) {
      const Resample::Tap column = resample.columns[x];
      const auto source = [&](std::int64_t input_y, std::int64_t input_x) {
        return input.block(workspace, input.pixel(image, input_y, input_x) + channel, 1, 0, channels);
      };
      const auto load_along_row = [&](std::int64_t input_y, float* values) {
        vectors->load(source(input_y, column.first), values, channels);
        if (column.weight == 0) return;
        vectors->load(source(input_y, column.second), workspace.second, channels);
        vectors->blend(values, workspace.second, column.weight, channels);
      };
      const Block target = output.block(workspace, output.pixel(image, y, x) + channel, 1, 0, channels);
      if (row.weight == 0 && column.weight == 0) {
        copy_block(*vectors, source(row.first, column.first), target, workspace);
        continue;
      }
      load_along_row(row.first, workspace.first);
      if (row.weight != 0) {
        float* const lower = workspace.first + kBlockFloats / 2;
        load_along_row(row.second, lower);
        vectors->blend(workspace.first, lower, row.weight, channels);
      }
      vectors->store(workspace.first, channels, target);
    }
  }

  const VectorKernels* vectors;
  Resample resample;
  Image input;
  Image output;
  std::int64_t slice;
};

}  // namespace

Kernel make_kernel(const Pooling& pooling, const Step& step, const Machine& machine) {
  const Image input(step.inputs[0]);
  const Image output(step.outputs[0]);
  const bool maximum = pooling.kind == Pooling::Kind::Max;
  const Operand& source = step.inputs[0];
  const bool as_stored = maximum && source.type != DataType::Float16 && same_format(source, step.outputs[0]) &&
                         source.grid.scale > 0 && input.channels * element_size(source.type) >= 16;
  const std::int64_t slice = as_stored ? input.channels : std::min<std::int64_t>(input.channels, 256);
  const std::int64_t taps = std::int64_t{pooling.window.kernel[0]} * pooling.window.kernel[1];
  return kernel_of_items(
      maximum ? "max pool" : "average pool", output.images * output.height * ceil_div(input.channels, slice),
      output.width * slice * (as_stored ? 1 : taps),
      PoolingRows{machine.set.vectors, pooling, input, output, reaches(pooling.window, 0, input.height, output.height),
                  reaches(pooling.window, 1, input.width, output.width), as_stored, slice});
}

Kernel make_kernel(const Resample& resample, const Step& step, const Machine& machine) {
  const Image output(step.outputs[0]);
  const std::int64_t slice = std::min(output.channels, kBlockFloats / 2 - kMaxLanes);
  return kernel_of_items("resample", output.images * output.height * ceil_div(output.channels, slice),
                         output.width * slice,
                         ResampledRows{machine.set.vectors, resample, Image(step.inputs[0]), output, slice});
}

}  // namespace octile::cpu
