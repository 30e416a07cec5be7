// Launches of the convolution kernels that use no tensor cores: the depthwise ones and kernels/direct_convolution.cu.

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/epilogue.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

constexpr int kWordChannels = 4;

int depthwise_side(const Window& window) { return std::max({window.kernel[0], window.kernel[1], 3}) | 1; }

/// [line][word of four taps][channel][tap], filled up with zeros. `place` gives a weight's line, and its tap there.
Bytes pack_lines(const Convolution& convolution, std::int64_t padded_channels, std::int64_t lines, std::int64_t words,
                 const std::function<Extent(Extent)>& place) {
  const auto [height, width] = convolution.window.kernel;
  Bytes packed(lines * words * padded_channels * 4);
  for (std::int64_t at = 0; const std::int8_t weight : convolution.weights.values<std::int8_t>()) {
    const auto [line, tap] = place({static_cast<int>(at / width % height), static_cast<int>(at % width)});
    packed[((line * words + tap / 4) * padded_channels + at / width / height) * 4 + tap % 4] =
        static_cast<std::byte>(weight);
    ++at;
  }
  return packed;
}

Launch bind_depthwise(const Step& step, int rows_index, bool levels, bool backwards, const Memory& memory) {
  const auto& convolution = std::get<Convolution>(step.operation);
  const Taps taps = taps_of(convolution.window);
  const Columns columns = columns_of(step, kWordChannels, 0);
  const Image input = image_of(step.inputs[0], memory);
  const Shape& output = step.outputs[0].shape;
  const int side = depthwise_side(convolution.window);
  const auto pack = [&] { return pack_lines(convolution, columns.count, side, ceil_div(side, 4), std::identity()); };
  const DepthwiseConvolution a{
      .epilogue = bind_epilogue(step, levels ? Epilogue::Path::Levels : Epilogue::Path::General, columns, memory),
      .input = input,
      .weights = reinterpret_cast<const std::uint32_t*>(upload_weights(step, columns, "kernel rows", pack, memory)),
      .side = side,
      .initial_sums = upload_corrections(step, columns, static_cast<int>(input.view.zero), memory),
      .padding = padding_of(step.inputs[0]),
      .backwards = backwards,
      .pad = taps.pad,
      .output = extent_of(step.outputs[0]),
      .channel_words = divisor(columns.count / kWordChannels),
      .patches = raster(output[0], ceil_div(output[2], kDepthwiseRows[rows_index]),
                        ceil_div(output[3], depthwise_columns(side, taps.stride.x)))};
  return {a, (levels ? 2 + 2 * rows_index : 0) + taps.stride.x - 1,
          blocks_for(std::int64_t{a.patches.count} * a.channel_words.value)};
}

Launch bind_sliding(const Step& step, int outputs, bool levels, const Memory& memory) {
  const auto& convolution = std::get<Convolution>(step.operation);
  const Columns columns = columns_of(step, kWordChannels, 0);
  SlidingDepthwise a{
      .epilogue = bind_epilogue(step, levels ? Epilogue::Path::Levels : Epilogue::Path::General, columns, memory),
      .input = image_of(step.inputs[0], memory),
      .padding = padding_of(step.inputs[0]),
      .turned = convolution.window.kernel[0] > convolution.window.kernel[1],
      .taps = taps_of(convolution.window),
      .output = extent_of(step.outputs[0]),
      .channel_words = divisor(columns.count / kWordChannels)};
  auto& [kernel, stride, dilation, pad] = a.taps;
  if (a.turned) {
    for (Extent* extent : {&kernel, &stride, &dilation, &pad, &a.output}) std::swap(extent->y, extent->x);
    std::swap(a.input.height, a.input.width);
    std::swap(a.input.row_stride, a.input.column_stride);
  }
  a.spacing = std::lcm(stride.x, dilation.x);
  const int row_lines = std::min(a.spacing / dilation.x, kernel.x);
  a.row_lines = divisor(row_lines);
  a.lines = kernel.y * row_lines;
  a.line_words = static_cast<int>(ceil_div(kernel.x, 4 * row_lines));
  a.output_spacing = divisor(a.spacing / stride.x);
  a.patches = raster(step.outputs[0].shape[0], a.output.y, ceil_div(a.output.x, outputs * a.spacing / stride.x));
  const auto pack = [&] {
    return pack_lines(convolution, columns.count, a.lines, a.line_words, [&](Extent tap) {
      if (a.turned) std::swap(tap.y, tap.x);
      return Extent{tap.y * row_lines + tap.x % row_lines, tap.x / row_lines};
    });
  };
  a.weights = reinterpret_cast<const std::uint32_t*>(
      upload_weights(step, columns, formatted("lines {}", row_lines), pack, memory));
  a.initial_sums = upload_corrections(step, columns, static_cast<int>(a.input.view.zero), memory);
  return {a, outputs, blocks_for(std::int64_t{a.patches.count} * a.output_spacing.value * a.channel_words.value)};
}

/// [tap][channel of the group][filter], as floats.
Bytes pack_by_filter(const Tensor& weights, int padded_filters) {
  const Shape& shape = weights.shape();
  const std::int64_t taps = shape[2] * shape[3];
  Bytes packed(taps * shape[1] * padded_filters * sizeof(float));
  for (std::int64_t at = 0; const float weight : to_floats(weights)) {
    const std::int64_t row = at % taps * shape[1] + at / taps % shape[1];
    reinterpret_cast<float*>(packed.data())[row * padded_filters + at / taps / shape[1]] = weight;
    ++at;
  }
  return packed;
}

Launch bind_direct(const Step& step, int pixels, const Memory& memory) {
  const auto& convolution = std::get<Convolution>(step.operation);
  const Columns columns = columns_of(step, kRun, 0);
  const auto pack = [&] { return pack_by_filter(convolution.weights, columns.count); };
  DirectConvolution a{
      .epilogue = bind_epilogue(step, Epilogue::Path::General, columns, memory),
      .input = image_of(step.inputs[0], memory),
      .weights = reinterpret_cast<const float*>(upload_weights(step, columns, "by filter", pack, memory)),
      .groups = groups_of(step),
      .taps = taps_of(convolution.window),
      .runs = divisor(columns.count / kRun),
      .positions = raster_of(step.outputs[0])};
  a.input.view.scale = 1;
  a.groups.alignment = 1;
  const Shape& shape = step.outputs[0].shape;
  return {a, pixels, blocks_for(shape[0] * ceil_div(shape[2], pixels) * shape[3] * a.runs.value)};
}

Launch bind_half_depthwise(const Step& step, const Memory& memory) {
  const auto& convolution = std::get<Convolution>(step.operation);
  const Columns columns = columns_of(step, kWordChannels, 0);
  const Shape& shape = step.outputs[0].shape;
  const auto pack = [&] { return pack_by_filter(convolution.weights, columns.count); };
  const HalfDepthwise a{
      .epilogue = bind_epilogue(step, Epilogue::Path::General, columns, memory),
      .input = image_of(step.inputs[0], memory),
      .weights = reinterpret_cast<const float*>(upload_weights(step, columns, "by filter", pack, memory)),
      .taps = taps_of(convolution.window),
      .output = extent_of(step.outputs[0]),
      .quads = divisor(columns.count / kWordChannels),
      .stacks = raster(shape[0], ceil_div(shape[2], kHalfDepthwiseRows), shape[3])};
  return {a, 0, blocks_for(std::int64_t{a.stacks.count} * a.quads.value)};
}

Candidates half_depthwise_candidates(const Step& step) {
  const Window& window = std::get<Convolution>(step.operation).window;
  if (std::ranges::count(std::array{3, 5, 7}, window.kernel[0]) == 0 || window.stride[0] > 2 || window.dilation[0] > 1)
    return {};
  return {{"depthwise halves", [&step](const Memory& memory) { return bind_half_depthwise(step, memory); }}};
}

}  // namespace

Candidates depthwise_candidates(const Step& step, bool backwards) {
  const auto& convolution = std::get<Convolution>(step.operation);
  const Window& window = convolution.window;
  const Operand& input = step.inputs[0];
  // The last word of a lone pixel could end past a caller's buffer.
  const bool whole_words = input.shape[1] % kWordChannels == 0 || raster_of(input).count > 1;
  const bool is_depthwise = convolution.weights.shape()[0] == convolution.groups && convolution.weights.shape()[1] == 1;
  constexpr int kWidestSpacing = 1 << 10;  // Beyond it, the threads' pixels could lie past any index.
  const auto is_far = [&](int axis) {
    return std::int64_t{window.stride[axis]} * window.dilation[axis] > kWidestSpacing;
  };
  if (!is_depthwise || !whole_words || is_far(0) || is_far(1)) return {};
  if (!is_8bit(input.type)) return input.type == DataType::Float16 ? half_depthwise_candidates(step) : Candidates{};
  const bool levels = step.inputs.size() == 1 && suits(step, Epilogue::Path::Levels, kWordChannels);
  const bool is_small = depthwise_side(window) <= 7 && window.dilation == std::array{1, 1} &&
                        window.stride[0] == window.stride[1] && window.stride[0] <= 2;
  Candidates candidates;
  for (const int outputs : {4, 8}) {
    if ((is_small && window.kernel[0] == window.kernel[1]) || (outputs > 4 && !levels)) break;
    candidates.push_back({formatted("depthwise {} sliding", outputs),
                          [=, &step](const Memory& memory) { return bind_sliding(step, outputs, levels, memory); }});
  }
  for (int index = 0; is_small && index < std::ssize(kDepthwiseRows); ++index) {
    if (!levels && index != general_depthwise_rows(depthwise_side(window))) continue;
    candidates.push_back({formatted("depthwise {} rows", kDepthwiseRows[index]), [=, &step](const Memory& memory) {
                            return bind_depthwise(step, index, levels, backwards, memory);
                          }});
  }
  return candidates;
}

Candidates direct_candidates(const Step& step) {
  Candidates candidates{{"direct", [&step](const Memory& memory) { return bind_direct(step, 1, memory); }}};
  if (is_narrow(step) && step.inputs[0].type == DataType::Float32 && step.outputs[0].shape[2] > 1) {
    // First, because calibration takes the first without timing them.
    candidates.insert(candidates.begin(), {formatted("direct *{}", kDirectPixels), [&step](const Memory& memory) {
                                             return bind_direct(step, kDirectPixels, memory);
                                           }});
  }
  return candidates;
}

}  // namespace octile::cuda
