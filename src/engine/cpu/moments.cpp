// The statistics of instance and group normalization.

#include <algorithm>
#include <cmath>

#include "engine/cpu/kernel.h"

namespace octile::cpu {
namespace {

constexpr std::int64_t kTileChannels = 64;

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
    vectors.find_moments(block, workspace.first, workspace.second);
    for (std::int64_t i = 0; i < block.columns; ++i) {
      auto* const pair = reinterpret_cast<float*>(
          output.address(workspace, image * strides[0] + (first + i) * strides[1] + span * strides[2]));
      pair[0] = workspace.first[i];
      pair[1] = workspace.second[i];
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
      for (std::int64_t span = 0; span < spans; ++span) {
        const float* pair = group + span * from[2];
        double of_span = 0;
        for (std::int64_t i = 0; i < size; ++i, pair += from[1]) of_span += term(pair[0], pair[1]);
        sum += static_cast<double>(std::min(factors.span, factors.pixels - span * factors.span)) * of_span;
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
