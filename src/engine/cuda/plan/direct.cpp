// Launches of the convolution kernels that use no tensor cores: kernels/depthwise.cu and kernels/direct_convolution.cu.

#include <algorithm>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/epilogue.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

constexpr int kWordChannels = 4;

int depthwise_side(const Window& window) { return std::max({window.kernel[0], window.kernel[1], 3}) | 1; }

/// [kernel row][word of four taps][channel][tap], filled up with zeros.
Bytes pack_kernel_rows(const Convolution& convolution, std::int64_t padded_channels) {
  const auto [height, width] = convolution.window.kernel;
  const std::int64_t side = depthwise_side(convolution.window);
  const std::int64_t words = ceil_div(side, 4);
  Bytes packed(side * words * padded_channels * 4);
  for (std::int64_t at = 0; const std::int8_t weight : convolution.weights.values<std::int8_t>()) {
    const std::int64_t word = at / width % height * words + at % width / 4;
    packed[(word * padded_channels + at / width / height) * 4 + at % width % 4] = static_cast<std::byte>(weight);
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
  const auto pack = [&] { return pack_kernel_rows(convolution, columns.count); };
  const DepthwiseConvolution a{
      .epilogue = bind_epilogue(step, levels ? Epilogue::Path::Levels : Epilogue::Path::General, columns, memory),
      .input = input,
      .weights = reinterpret_cast<const std::uint32_t*>(upload_weights(step, columns, "kernel rows", pack, memory)),
      .side = depthwise_side(convolution.window),
      .initial_sums = upload_corrections(step, columns, static_cast<int>(input.view.zero), memory),
      .padding = padding_of(step.inputs[0]),
      .backwards = backwards,
      .pad = taps.pad,
      .output = extent_of(step.outputs[0]),
      .channel_words = divisor(columns.count / kWordChannels),
      .patches = raster(output[0], ceil_div(output[2], kDepthwiseRows[rows_index]),
                        ceil_div(output[3], depthwise_columns(depthwise_side(convolution.window), taps.stride.x)))};
  return {a, (levels ? 2 + 2 * rows_index : 0) + taps.stride.x - 1,
          blocks_for(std::int64_t{a.patches.count} * a.channel_words.value)};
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

Launch bind_direct(const Step& step, const Memory& memory) {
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
  return {a, 0, blocks_for(std::int64_t{a.positions.count} * a.runs.value)};
}

}  // namespace

Candidates depthwise_candidates(const Step& step, bool backwards) {
  const auto& convolution = std::get<Convolution>(step.operation);
  const Window& window = convolution.window;
  const Operand& input = step.inputs[0];
  // The last word of a lone pixel could end past a caller's buffer.
  const bool whole_words = input.shape[1] % kWordChannels == 0 || raster_of(input).count > 1;
  const bool is_depthwise = convolution.weights.shape()[0] == convolution.groups && convolution.weights.shape()[1] == 1;
  if (!is_8bit(input.type) || !is_depthwise || depthwise_side(window) > 7 || !whole_words ||
      window.dilation[0] * window.dilation[1] != 1 || window.stride[0] != window.stride[1] || window.stride[0] > 2) {
    return {};
  }
  const bool levels = step.inputs.size() == 1 && suits(step, Epilogue::Path::Levels, kWordChannels);
  Candidates candidates;
  for (int index = 0; index < std::ssize(kDepthwiseRows); ++index) {
    if (!levels && index != general_depthwise_rows(depthwise_side(window))) continue;
    candidates.push_back({formatted("depthwise {} rows", kDepthwiseRows[index]), [=, &step](const Memory& memory) {
                            return bind_depthwise(step, index, levels, backwards, memory);
                          }});
  }
  return candidates;
}

Candidates direct_candidates(const Step& step) {
  return {{"direct", [&step](const Memory& memory) { return bind_direct(step, memory); }}};
}

}  // namespace octile::cuda
