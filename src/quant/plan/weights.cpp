#include "quant/plan/weights.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <span>

#include "quant/model/layers.h"
#include "quant/model/operator_traits.h"

namespace octile {
namespace {

/// Rounds `exact` to `levels` so that the errors sum to at most a half. Neighbouring inputs of a kernel are much alike,
/// so such errors cancel in the result (Guo et al., arXiv 2202.07471). The weights nearest to a tie give way.
void balance(std::span<const float> exact, std::span<float> levels, Range limits) {
  float excess = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) excess += levels[i] - exact[i];
  const float direction = excess > 0 ? 1.0F : -1.0F;
  for (auto moves = static_cast<int>(round_to_even(std::abs(excess))); moves > 0; --moves) {
    float* worst = nullptr;
    float worst_error = 0;
    for (std::size_t i = 0; i < exact.size(); ++i) {
      const float error = (levels[i] - exact[i]) * direction;
      const float moved = levels[i] - direction;
      if (error > worst_error && moved >= limits.low && moved <= limits.high) {
        worst = &levels[i];
        worst_error = error;
      }
    }
    if (worst) *worst -= direction;
  }
}

int zero_point_of(const WeightPlan& plan, std::int64_t channel) {
  return plan.zero_points.empty() ? 0 : plan.zero_points[channel];
}

/// `scale(value - zero point, the channel's scale)`, in place.
Tensor scaled_by_channel(Tensor tensor, const WeightPlan& plan, auto scale) {
  const std::span<float> values = tensor.values<float>();
  for_each_run(tensor.shape(), plan.axis, [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
    const auto zero_point = static_cast<float>(zero_point_of(plan, channel));
    for (float& value : values.subspan(first, count)) value = scale(value - zero_point, plan.scales[channel]);
  });
  return tensor;
}

/// Narrows each scale to the one with the least |error|^2.5, a little harsher on clipping than the squared error.
void narrow_scales(const Tensor& weights, WeightPlan& plan, bool power_of_two, float smallest_scale) {
  constexpr int kCandidates = 24;
  const std::span<const float> values = weights.values<float>();
  const std::vector<float> widest = plan.scales;
  std::vector<double> least(widest.size(), std::numeric_limits<double>::infinity());
  for (int candidate = 0; candidate < kCandidates; candidate += power_of_two ? 8 : 1) {
    const float factor = std::exp2(static_cast<float>(-candidate) / 8);
    std::vector<double> errors(widest.size());
    for_each_run(weights.shape(), plan.axis, [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
      const Range limits = level_limits(plan, channel);
      const float inverse = 1 / (widest[channel] * factor);
      float sum = 0;
      for (const float value : values.subspan(first, count)) {
        const float error =
            std::abs(round_to_even(std::clamp(value * inverse, limits.low, limits.high)) - value * inverse);
        sum += error * error * std::sqrt(error);
      }
      errors[channel] += sum * factor * factor * std::sqrt(factor);
    });
    for (std::size_t channel = 0; channel < widest.size(); ++channel) {
      if (errors[channel] >= least[channel] || widest[channel] * factor < smallest_scale) continue;
      least[channel] = errors[channel];
      plan.scales[channel] = widest[channel] * factor;
    }
  }
}

}  // namespace

Range level_limits(const WeightPlan& plan, std::int64_t channel) {
  const Format format = plan.format;
  const int limit = format.is_signed() && !format.is_float8() ? plan.limit : format.highest();
  const int zero_point = zero_point_of(plan, channel);
  return {static_cast<float>(std::max(format.lowest(), -limit) - zero_point),
          static_cast<float>(std::min(format.highest(), limit) - zero_point)};
}

bool are_usable_weights(const Tensor& weights) {
  if (weights.type() != DataType::Float32) return true;
  return weights.size() > 0 && std::ranges::all_of(weights.values<float>(), [](float w) { return std::isfinite(w); });
}

WeightPlan plan_weights(const Tensor& weights, int axis, const WeightFormat& format, float smallest_scale, int bits) {
  std::vector<Range> ranges(axis < 0 ? 1 : weights.shape()[axis]);
  const std::span<const float> values = weights.values<float>();
  for_each_run(weights.shape(), axis, [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
    Range range = ranges[channel];
    for (const float value : values.subspan(first, count))
      range = {std::min(range.low, value), std::max(range.high, value)};
    ranges[channel] = range;
  });
  float widest = 0;
  for (const Range& range : ranges) widest = std::max({widest, -range.low, range.high});

  WeightPlan plan{.axis = axis, .format = format_for(format.symmetric, bits), .limit = format.limit};
  if (format.float8) plan.format = {DataType::Float8E4M3};
  for (Range range : ranges) {
    if (range.low == range.high) range.high = widest > 0 ? widest : 1.0F;
    if (format.symmetric) {
      const float scale = std::max(std::max(-range.low, range.high) / level_limits(plan, 0).high, smallest_scale);
      plan.scales.push_back(format.power_of_two ? power_of_two_above(scale) : scale);
    } else {
      const QuantGrid grid =
          grid_for(range, {ActivationFormat::Kind::Asymmetric, format.power_of_two, bits}, smallest_scale);
      plan.scales.push_back(grid.scale);
      plan.zero_points.push_back(grid.zero_point);
    }
  }
  if (plan.format.is_narrowed()) narrow_scales(weights, plan, format.power_of_two, smallest_scale);
  return plan;
}

int make_room_for_bias(WeightPlan& plan, const Tensor& bias, float input_scale, bool power_of_two) {
  constexpr double kRoom = 1 << 30;
  const std::vector<float> before = plan.scales;
  for (std::size_t channel = 0; const float value : bias.values<float>()) {
    const auto needed = static_cast<float>(std::abs(value) / (kRoom * input_scale));
    float& scale = plan.scales[channel++ % plan.scales.size()];
    if (needed > scale && std::isfinite(needed)) scale = power_of_two ? power_of_two_above(needed) : needed;
  }
  int changed = 0;
  for (std::size_t i = 0; i < before.size(); ++i) changed += before[i] != plan.scales[i] ? 1 : 0;
  return changed;
}

std::map<std::string, QuantGrid> operand_grids(const Graph& graph, const Node& node, int bits) {
  std::map<std::string, QuantGrid> grids;
  if (!has_trait(node, Trait::JoinsOperands) && !node.is("PRelu")) return grids;
  for (const std::string& input : node.inputs) {
    const Tensor* constant = graph.constant(input);
    if (!constant || constant->type() != DataType::Float32) continue;
    Range range;
    widen_to(constant->values<float>(), range.low, range.high);
    if (range.low == range.high) range.high = 1;
    grids[input] = grid_for(range, {.kind = ActivationFormat::Kind::Asymmetric, .bits = bits});
  }
  return grids;
}

Tensor quantize_weights(const Tensor& weights, const WeightPlan& plan) {
  const Shape& shape = weights.shape();
  const std::int64_t kernel = plan.balanced && shape.size() > 2 && plan.axis < 2 ? dense_strides(shape)[1] : 1;
  const std::span<const float> values = weights.values<float>();
  if (plan.format.is_float8()) return cast(scaled_by_channel(weights.clone(), plan, std::divides()), plan.format.type);
  Tensor integers(plan.format.type, shape);
  auto* const bytes = static_cast<std::uint8_t*>(integers.data());
  std::vector<float> exact;
  std::vector<float> levels;
  for_each_run(shape, plan.axis, [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
    const int zero_point = zero_point_of(plan, channel);
    const Range limits = level_limits(plan, channel);
    const float scale = plan.scales[channel];
    exact.resize(count);
    levels.resize(count);
    for (std::int64_t i = 0; i < count; ++i) {
      exact[i] = std::clamp(values[first + i] / scale, limits.low, limits.high);
      levels[i] = round_to_even(exact[i]);
    }
    for (std::int64_t i = 0; kernel > 1 && i < count; i += kernel) {
      balance(std::span(exact).subspan(i, kernel), std::span(levels).subspan(i, kernel), limits);
    }
    for (std::int64_t i = 0; i < count; ++i) {
      bytes[first + i] = static_cast<std::uint8_t>(static_cast<int>(levels[i]) + zero_point);
    }
  });
  return integers;
}

Tensor dequantize_weights(const Tensor& integers, const WeightPlan& plan) {
  return scaled_by_channel(cast(integers, DataType::Float32), plan, std::multiplies());
}

}  // namespace octile
