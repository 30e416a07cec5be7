// Pooling and resampling: each output pixel comes from a few input pixels, all channels alike.

#include <algorithm>
#include <cstring>

#include "engine/cpu/kernel.h"

namespace octile::cpu {
namespace {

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
    const Window& window = pooling.window;
    PoolingRow row{.lines = input.block(workspace, input.pixel(image, down[y].first, 0) + channel, down[y].taps,
                                        window.dilation[0] * input.row_stride, channels),
                   .pixel_stride = input.pixel_stride,
                   .tap_stride = window.dilation[1] * input.pixel_stride,
                   .windows = across,
                   .divisor = pooling.count_padding ? std::int64_t{window.kernel[0]} * window.kernel[1] : 0};
    if (as_stored)
      return vectors->max_as_stored(row, output.address(workspace, output.pixel(image, y, 0)),
                                    output.bytes(output.pixel_stride));
    const std::int64_t pitch = round_up(channels, vectors->lanes);
    for (std::int64_t x = 0; x < output.width; x += kBlockFloats / pitch) {
      const std::int64_t pixels = std::min(kBlockFloats / pitch, output.width - x);
      row.windows = std::span(across).subspan(x, pixels);
      vectors->pool(row, pooling.kind == Pooling::Kind::Max ? Fold::Max : Fold::Sum, workspace.first, pitch);
      vectors->store(
          workspace.first, pitch,
          output.block(workspace, output.pixel(image, y, x) + channel, pixels, output.pixel_stride, channels));
    }
  }

  const VectorKernels* vectors;
  Pooling pooling;
  Image input;
  Image output;
  std::vector<Reach> down;
  std::vector<Reach> across;
  bool as_stored;  ///< Whether maxima need no conversion.
  std::int64_t slice;
};

/// Neighbouring columns of a resampling's output, and the input columns that they read.
struct Stretch {
  std::int64_t x = 0;
  std::int64_t first = 0;
  std::int64_t inputs = 0;
  std::vector<Resample::Tap> taps;  ///< Counted from `first`.
};

/// Each has at most `most` outputs and, unless it has only one, inputs.
std::vector<Stretch> stretches_of(const std::vector<Resample::Tap>& taps, std::int64_t most) {
  std::vector<Stretch> stretches;
  for (std::int64_t x = 0; x < std::ssize(taps);) {
    std::int32_t low = INT32_MAX;
    std::int32_t high = 0;
    Stretch stretch{x};
    for (; x < std::min(std::ssize(taps), stretch.x + most); ++x) {
      const auto [least, largest] = std::minmax(taps[x].first, taps[x].weight == 0 ? taps[x].first : taps[x].second);
      if (x > stretch.x && std::max(high, largest) - std::min(low, least) >= most) break;
      low = std::min(low, least);
      high = std::max(high, largest);
    }
    stretch.first = low;
    stretch.inputs = high - low + 1;
    for (std::int64_t i = stretch.x; i < x; ++i)
      stretch.taps.push_back({taps[i].first - low, taps[i].second - low, taps[i].weight});
    stretches.push_back(std::move(stretch));
  }
  return stretches;
}

/// Blends two input rows first, which are the shorter ones where an image grows.
struct ResampledRows {
  void operator()(std::int64_t item, Workspace& workspace) const {
    const auto [image, y, channel, channels] = row_of(item, output, slice);
    const Resample::Tap row = rows[y];
    const std::int64_t pitch = round_up(channels, vectors->lanes);
    auto* const upper = reinterpret_cast<float*>(workspace.scratch);
    for (const Stretch& stretch : stretches) {
      const auto load = [&](std::int64_t input_y, float* values) {
        vectors->load(input.block(workspace, input.pixel(image, input_y, stretch.first) + channel, stretch.inputs,
                                  input.pixel_stride, channels),
                      values, pitch);
      };
      load(row.first, upper);
      if (row.weight != 0) {
        float* const lower = upper + stretch.inputs * pitch;
        load(row.second, lower);
        vectors->blend(upper, lower, row.weight, stretch.inputs * pitch);
      }
      vectors->resample(upper, pitch, stretch.taps, workspace.first);
      vectors->store(workspace.first, pitch,
                     output.block(workspace, output.pixel(image, y, stretch.x) + channel, std::ssize(stretch.taps),
                                  output.pixel_stride, channels));
    }
  }

  const VectorKernels* vectors;
  std::vector<Resample::Tap> rows;
  std::vector<Stretch> stretches;
  Image input;
  Image output;
  std::int64_t slice;
};

/// Where every output pixel has the bytes of an input pixel.
Kernel repeating_kernel(const Resample& resample, const Image& input, const Image& output) {
  const auto run = [=](std::int64_t item, Workspace& workspace) {
    const OutputRow row = row_of(item, output, output.channels);
    const std::byte* const from = input.address(workspace, input.pixel(row.image, resample.rows[row.y].first, 0));
    std::byte* to = output.address(workspace, output.pixel(row.image, row.y, 0));
    for (const Resample::Tap& tap : resample.columns) {
      std::memcpy(to, from + input.bytes(tap.first * input.pixel_stride), input.bytes(input.channels));
      to += output.bytes(output.pixel_stride);
    }
  };
  return kernel_of_items("resample", output.images * output.height, output.width * output.channels, run);
}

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
  const Image input(step.inputs[0]);
  const Image output(step.outputs[0]);
  const auto blends = [](const auto& taps) {
    return std::ranges::any_of(taps, [](const Resample::Tap& tap) { return tap.weight != 0; });
  };
  if (!blends(resample.rows) && !blends(resample.columns) && same_format(step.inputs[0], step.outputs[0]))
    return repeating_kernel(resample, input, output);
  const std::int64_t slice = piece_length(output.channels, 128, machine.set.vectors->lanes);
  const std::vector<Stretch> stretches = stretches_of(resample.columns, kBlockFloats / slice);
  Kernel kernel = kernel_of_items("resample", output.images * output.height * ceil_div(output.channels, slice),
                                  output.width * slice,
                                  ResampledRows{machine.set.vectors, resample.rows, stretches, input, output, slice});
  kernel.scratch_bytes = 2 * std::ranges::max(stretches, {}, &Stretch::inputs).inputs * slice * kWordBytes;
  return kernel;
}

Kernel make_kernel(const GridSample& sample, const Step& step, const Machine& machine) {
  const Image input(step.inputs[0]);
  const Image output(step.outputs[0]);
  const VectorKernels* vectors = machine.set.vectors;
  const std::int64_t slice = piece_length(output.channels, kBlockFloats / 4, vectors->lanes);
  const auto run = [=, grid = Place(step.inputs[1]), strides = step.inputs[1].strides](std::int64_t item,
                                                                                       Workspace& workspace) {
    const auto [image, y, channel, channels] = row_of(item, output, slice);
    const std::int64_t pitch = round_up(channels, vectors->lanes);
    for (std::int64_t x = 0; x < output.width; ++x) {
      const std::int64_t at = image * strides[0] + y * strides[1] + x * strides[2];
      vectors->load(grid.block(workspace, at, 2, strides[3], 1), workspace.first, 1);
      const GridSample::Neighbours columns = sample.around(workspace.first[0], static_cast<int>(input.width));
      const GridSample::Neighbours rows = sample.around(workspace.first[1], static_cast<int>(input.height));
      std::array<float, 4> weights{};
      std::int64_t count = 0;
      for (int corner = 0; corner < 4; ++corner) {
        const float weight = rows.weights[corner / 2] * columns.weights[corner % 2];
        if (weight == 0) continue;
        const std::int64_t pixel = input.pixel(image, rows.places[corner / 2], columns.places[corner % 2]);
        vectors->load(input.block(workspace, pixel + channel, 1, 0, channels), workspace.first + count * pitch, pitch);
        weights[count++] = weight;
      }
      vectors->weigh_rows(floats_like({.rows = count, .columns = pitch}, workspace.first, pitch), weights.data(),
                          workspace.second);
      vectors->store(workspace.second, pitch,
                     output.block(workspace, output.pixel(image, y, x) + channel, 1, 0, channels));
    }
  };
  return kernel_of_items("grid sample", output.images * output.height * ceil_div(output.channels, slice),
                         4 * output.width * slice, run);
}

}  // namespace octile::cpu
