// The statistics of instance and group normalization.

#include <algorithm>
#include <array>
#include <cmath>

#include "engine/cpu/kernel.h"

namespace octile::cpu {
namespace {

constexpr std::int64_t kTileChannels = 64;

using PerChannel = std::array<float, kTileChannels + kMaxLanes>;

/// The means and the variances of the columns of `block`. It sums the differences from the first row, so that a large
/// mean does not drown the variance.
std::array<PerChannel, 2> column_moments(const VectorKernels& vectors, const Block& block, Workspace& workspace) {
  const std::int64_t most_rows = std::min(block.rows, kBlockFloats / block.columns);
  Block part = block;
  part.rows = most_rows;
  part.row_stride = 0;
  const float* const origins = workspace.second;
  vectors.load(part, workspace.second, block.columns);
  part.row_stride = block.row_stride;
  PerChannel sums{};
  PerChannel squares{};
  for (std::int64_t done = 0; done < block.rows; done += most_rows) {
    part.data = block.data + done * block.row_stride * element_size(block.type);
    part.rows = std::min(most_rows, block.rows - done);
    vectors.load(part, workspace.first, block.columns);
    vectors.combine(Elementwise::Op::Sub, workspace.first, origins, part.rows * block.columns);
    vectors.fold_columns(Fold::Sum, workspace.first, part.rows, block.columns, sums.data());
    vectors.combine(Elementwise::Op::Mul, workspace.first, workspace.first, part.rows * block.columns);
    vectors.fold_columns(Fold::Sum, workspace.first, part.rows, block.columns, squares.data());
  }
  for (std::int64_t i = 0; i < block.columns; ++i) {
    const float shift = sums[i] / static_cast<float>(block.rows);
    sums[i] = origins[i] + shift;
    squares[i] = std::max(squares[i] / static_cast<float>(block.rows) - shift * shift, 0.0F);
  }
  return {sums, squares};
}

}  // namespace

Kernel make_kernel(const Moments& moments, const Step& step, const Machine& machine) {
  const Operand& input = step.inputs[0];
  const std::int64_t channels = input.shape[1];
  const std::int64_t pixels = input.shape[2] * input.shape[3];
  const std::int64_t spans = step.outputs[0].shape[2];
  const std::int64_t tiles = ceil_div(channels, kTileChannels);
  const auto run = [=, &vectors = *machine.set.vectors, source = Place(input), pitch = pixel_pitch(input),
                    output = Place(step.outputs[0]),
                    strides = step.outputs[0].strides](std::int64_t item, Workspace& workspace) {
    const std::int64_t first = item % tiles * kTileChannels;
    const std::int64_t span = item / tiles % spans;
    const std::int64_t image = item / tiles / spans;
    const Block block = source.block(workspace, (image * pixels + span * moments.span) * pitch + first,
                                     std::min(moments.span, pixels - span * moments.span), pitch,
                                     std::min(kTileChannels, channels - first));
    const auto [means, variances] = column_moments(vectors, block, workspace);
    for (std::int64_t i = 0; i < block.columns; ++i) {
      auto* const pair = reinterpret_cast<float*>(
          output.address(workspace, image * strides[0] + (first + i) * strides[1] + span * strides[2]));
      pair[0] = means[i];
      pair[1] = variances[i];
    }
  };
  return kernel_of_items("moments", input.shape[0] * spans * tiles, moments.span * std::min(channels, kTileChannels),
                         run);
}

Kernel make_kernel(const GroupFactors& factors, const Step& step, const Machine& /*machine*/) {
  const Operand& input = step.inputs[0];
  const std::int64_t size = input.shape[1] / factors.groups;
  const std::int64_t spans = input.shape[2];
  const auto run = [=, source = Place(input), from = input.strides, output = Place(step.outputs[0]),
                    to = step.outputs[0].strides](std::int64_t item, Workspace& workspace) {
    const std::int64_t image = item / factors.groups;
    const std::int64_t first = item % factors.groups * size;
    const auto* const group = reinterpret_cast<float*>(source.address(workspace, image * from[0] + first * from[1]));
    // The mean of `term(mean, variance)` over the group's elements.
    const auto mean_of = [&](const auto& term) {
      double sum = 0;
      for (std::int64_t i = 0; i < size * spans; ++i) {
        const float* const pair = group + i / spans * from[1] + i % spans * from[2];
        const std::int64_t pixels = std::min(factors.span, factors.pixels - i % spans * factors.span);
        sum += static_cast<double>(pixels) * term(pair[0], pair[1]);
      }
      return sum / static_cast<double>(size * factors.pixels);
    };
    const double mean = mean_of([](double own, double /*spread*/) { return own; });
    const double variance = mean_of([&](double own, double spread) { return spread + (own - mean) * (own - mean); });
    auto* const results = reinterpret_cast<float*>(output.address(workspace, image * to[1]));
    for (std::int64_t channel = first; channel < first + size; ++channel) {
      results[channel] = static_cast<float>(factors.scales[channel] / std::sqrt(variance + factors.epsilon));
      results[to[0] + channel] = static_cast<float>(factors.biases[channel] - mean * results[channel]);
    }
  };
  return kernel_of_items("group factors", input.shape[0] * factors.groups, 16 * size * spans, run);
}

}  // namespace octile::cpu
