// Operators that take several steps.

#include <algorithm>
#include <limits>

#include "core/tensors.h"
#include "engine/compiler/rules.h"

namespace octile::compiler {
namespace {

using Kind = Activation::Kind;
using enum Elementwise::Op;

/// What lies between the steps of one operator is not rounded to Float16.
constexpr DataType kInner = DataType::Float32;

Operand reduce(Flow& flow, Reduction::Op op, const Operand& x, int axis) {
  Operand result{.type = kInner, .shape = x.shape};
  result.shape[axis] = 1;
  return flow.add(Reduction{op, axis}, {x}, result);
}

/// The mean over the axes from `first` on.
Operand mean(Flow& flow, Operand x, int first) {
  for (int axis = first; axis < std::ssize(x.shape); ++axis) x = reduce(flow, Reduction::Op::Mean, x, axis);
  return x;
}

template <bool kCenter>
void lower_layer_normalization(Lowering& lowering) {
  require(lowering.node().outputs.size() == 1, "it also returns its statistics");
  Flow& flow = lowering.flow();
  const Operand x = lowering.real(0);
  const int first = checked_axis(lowering.node().integer("axis", -1), x.shape.size());
  const Operand centered = kCenter ? flow.combine(Sub, x, mean(flow, x, first), kInner) : x;
  const Operand variance = mean(flow, flow.combine(Mul, centered, centered, kInner), first);
  const Operand epsilon = flow.scalar(lowering.node().attribute("epsilon", 1e-5F));
  const Operand deviation = flow.activate(flow.combine(Add, variance, epsilon, kInner), {Kind::Sqrt}, kInner);
  Operand result = flow.combine(Div, centered, deviation, lowering.float_type());
  for (std::size_t input = 1; input <= 2 && lowering.node().has_input(input); ++input) {
    const Operand parameter = lowering.real(input);
    require(broadcast_shape(x.shape, parameter.shape) == x.shape, "its parameters do not suit its input");
    result = flow.combine(input == 1 ? Mul : Add, result, parameter, lowering.float_type());
  }
  lowering.define(result);
}

/// Spans short enough that a GPU has a block for each, and long enough that merging them is little work.
Size span_for(const Sizes& image) {
  constexpr std::int64_t kSpansInAll = 512;
  constexpr std::int64_t kLeastElements = 4096;
  constexpr std::int64_t kMostPixels = 1 << 14;  // Longer sums in FP32 would lose digits.
  const Size pixels = image[2] * image[3];
  const std::int64_t least = std::max<std::int64_t>(ceil_div(kLeastElements, image[1].fixed()), 32);
  // The sum only stands in for the larger of the two, which would take a program for each.
  const Size share = ceil_div(image[0] * pixels, kSpansInAll);
  return share.is_fixed() ? std::min<Size>({larger(share, least), pixels, kMostPixels})
                          : smaller(share + least, kMostPixels);
}

/// Normalizes each group of channels in each sample, with a scale and a bias for each channel.
Operand normalize_groups(Lowering& lowering, const Operand& x, std::int64_t groups, std::vector<float> scales,
                         std::vector<float> biases) {
  Flow& flow = lowering.flow();
  const Size& samples = x.shape[0];
  const Size& channels = x.shape[1];
  const Size pixels = element_count(x.shape) / samples / channels;
  const Operand image = x.shape.size() == 4 ? x : flow.reshape(x, {samples, channels, 1, pixels});
  const Size span = span_for(image.shape);
  const auto fit_moments = [span](Operation& step, Variables variables) { step = Moments{span.at(variables).value()}; };
  const auto fit_factors = [pixels, span](Operation& step, Variables variables) {
    std::get<GroupFactors>(step).pixels = pixels.at(variables).value();
    std::get<GroupFactors>(step).span = span.at(variables).value();
  };
  const Operand moments = flow.add_fitted(Moments{}, {span}, fit_moments, {image},
                                          {.type = kInner, .shape = {samples, channels, ceil_div(pixels, span), 2}});
  const float epsilon = lowering.node().attribute("epsilon", 1e-5F);
  const Operand factors =
      flow.add_fitted(GroupFactors{groups, 1, 1, epsilon, std::move(scales), std::move(biases)}, {pixels, span},
                      fit_factors, {moments}, {.type = kInner, .shape = {2, samples, channels}});
  const auto part = [&](std::int64_t index) {
    Sizes shape{samples, channels};
    shape.resize(x.shape.size(), 1);
    return flow.reshape(flow.slice(factors, {index, 0, 0}, {1, 1, 1}, {1, samples, channels}), shape);
  };
  const Operand scaled = flow.combine(Mul, x, part(0), kInner);
  return flow.combine(Add, scaled, part(1), lowering.float_type());
}

/// A constant with a value for each group or for each channel, as one for each channel.
std::optional<std::vector<float>> channel_parameters(Lowering& lowering, std::size_t input, std::int64_t groups,
                                                     std::int64_t channels) {
  const Operand parameter = lowering.real(input);
  const std::int64_t count = element_count(parameter.shape).fixed();
  require(count == groups || count == channels, "its parameters do not suit its input");
  const std::optional<std::vector<float>> values = lowering.flow().values(parameter);
  if (!values) return std::nullopt;
  std::vector<float> spread;
  for (const float value : *values) spread.insert(spread.end(), channels / count, value);
  return spread;
}

/// Exporters spell GroupNorm as an InstanceNorm of the image reshaped to N x groups x rest. That shape would cost a
/// transposition each way, so this finds the image again.
Operand before_grouping(const Flow& flow, const Operand& x) {
  const Op* writer = flow.recent_writer(x);
  if (!writer || !std::holds_alternative<Reshape>(writer->movement)) return x;
  const Operand& source = writer->inputs[0];
  const bool groups_channels = source.shape.size() > 2 && source.shape[0] == x.shape[0] &&
                               is_multiple(source.shape[1], x.shape[1]) && same_format(source, x) &&
                               same_format(writer->outputs[0], x);
  return groups_channels ? source : x;
}

void lower_instance_normalization(Lowering& lowering) {
  const Operand x = lowering.real(0);
  require(x.shape.size() > 2, "its input has no axis to normalize");
  Flow& flow = lowering.flow();
  const Operand image = before_grouping(flow, x);
  const std::int64_t groups = x.shape[1].fixed();
  const std::int64_t channels = image.shape[1].fixed();
  const auto scales = channel_parameters(lowering, 1, groups, channels);
  const auto biases = channel_parameters(lowering, 2, groups, channels);
  if (scales && biases)
    return lowering.define(flow.reshape(normalize_groups(lowering, image, groups, *scales, *biases), x.shape));

  Operand result = normalize_groups(lowering, x, groups, std::vector<float>(groups, 1), std::vector<float>(groups));
  Sizes per_channel(x.shape.size() - 1, 1);
  per_channel[0] = groups;
  for (const std::size_t input : {1, 2}) {
    require(element_count(lowering.real(input).shape) == groups, "its parameters do not suit its input");
    result = flow.combine(input == 1 ? Mul : Add, result, flow.reshape(lowering.real(input), per_channel),
                          lowering.float_type());
  }
  lowering.define(result);
}

/// Until opset 21 its parameters were for each group.
void lower_group_normalization(Lowering& lowering) {
  const Operand x = lowering.real(0);
  const std::int64_t groups = lowering.node().integer("num_groups", 0);
  require(x.shape.size() >= 2 && groups > 0 && x.shape[1] % groups == 0, "its groups do not suit its input");
  const auto scales = channel_parameters(lowering, 1, groups, x.shape[1].fixed());
  const auto biases = channel_parameters(lowering, 2, groups, x.shape[1].fixed());
  require(scales && biases, "its parameters are not constants");
  lowering.define(normalize_groups(lowering, x, groups, *scales, *biases));
}

void lower_log_softmax(Lowering& lowering) {
  const Operand x = lowering.real(0);
  const int axis = checked_axis(lowering.node().integer("axis", -1), x.shape.size());
  Flow& flow = lowering.flow();
  const Operand shifted = flow.combine(Sub, x, reduce(flow, Reduction::Op::Max, x, axis), kInner);
  const Operand sum = reduce(flow, Reduction::Op::Sum, flow.activate(shifted, {Kind::Exp}, kInner), axis);
  lowering.define(flow.combine(Sub, shifted, flow.activate(sum, {Kind::Log}, kInner), lowering.float_type()));
}

/// max(x, log(1 + exp(min(x, 20)))): from 20 on the logarithm is x in Float32, and soon after exp would overflow.
Operand softplus(Flow& flow, const Operand& x, DataType type) {
  const Operand bounded = flow.activate(x, {Kind::Clip, -std::numeric_limits<float>::infinity(), 20}, kInner);
  const Operand sum = flow.combine(Add, flow.activate(bounded, {Kind::Exp}, kInner), flow.scalar(1), kInner);
  return flow.combine(Max, x, flow.activate(sum, {Kind::Log}, kInner), type);
}

void lower_softplus(Lowering& lowering) {
  lowering.define(softplus(lowering.flow(), lowering.real(0), lowering.float_type()));
}

void lower_mish(Lowering& lowering) {
  const Operand x = lowering.real(0);
  Flow& flow = lowering.flow();
  lowering.define(
      flow.combine(Mul, flow.activate(softplus(flow, x, kInner), {Kind::Tanh}, kInner), x, lowering.float_type()));
}

void lower_softsign(Lowering& lowering) {
  const Operand x = lowering.real(0);
  Flow& flow = lowering.flow();
  lowering.define(flow.combine(Div, x, flow.combine(Add, flow.activate(x, {Kind::Abs}, kInner), flow.scalar(1), kInner),
                               lowering.float_type()));
}

/// gain * (max(x, 0) + depth * (exp(min(x, 0) / width) - 1))
void define_exponential_unit(Lowering& lowering, float gain, float depth, float width) {
  require(width > 0, "its alpha is not positive");
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const Operand x = lowering.real(0);
  Flow& flow = lowering.flow();
  const auto times = [&](const Operand& y, float factor) {
    return factor == 1 ? y : flow.combine(Mul, y, flow.scalar(factor), kInner);
  };
  const Operand power =
      flow.activate(flow.activate(times(x, 1 / width), {Kind::Clip, -kInfinity, 0}, kInner), {Kind::Exp}, kInner);
  const Operand below = times(flow.combine(Sub, power, flow.scalar(1), kInner), gain * depth);
  lowering.define(flow.combine(Add, below, times(flow.activate(x, {Kind::Clip, 0, kInfinity}, kInner), gain),
                               lowering.float_type()));
}

void lower_elu(Lowering& lowering) {
  define_exponential_unit(lowering, 1, lowering.node().attribute("alpha", 1.0F), 1);
}

void lower_celu(Lowering& lowering) {
  const float alpha = lowering.node().attribute("alpha", 1.0F);
  define_exponential_unit(lowering, 1, alpha, alpha);
}

void lower_selu(Lowering& lowering) {
  const Node& node = lowering.node();
  define_exponential_unit(lowering, node.attribute("gamma", 1.05070102F), node.attribute("alpha", 1.67326319F), 1);
}

constexpr std::array kCompositeRules{
    Rule{"Celu", lower_celu},
    Rule{"Elu", lower_elu},
    Rule{"GroupNormalization", lower_group_normalization},
    Rule{"InstanceNormalization", lower_instance_normalization},
    Rule{"LayerNormalization", lower_layer_normalization<true>},
    Rule{"LogSoftmax", lower_log_softmax},
    Rule{"Mish", lower_mish},
    Rule{"RMSNormalization", lower_layer_normalization<false>},
    Rule{"Selu", lower_selu},
    Rule{"Softplus", lower_softplus},
    Rule{"Softsign", lower_softsign},
};

}  // namespace

std::span<const Rule> composite_rules() { return kCompositeRules; }

}  // namespace octile::compiler
