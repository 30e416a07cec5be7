// Operators that are several steps here and one kernel in ONNX Runtime. They keep a model on its GPU.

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

/// Normalizes the axes from `first` on, then applies inputs 1 and 2 as gain and shift, in the shape `parameters` if
/// any.
void define_normalized(Lowering& lowering, const Operand& x, int first, const std::optional<Shape>& parameters,
                       bool center = true) {
  Flow& flow = lowering.flow();
  const Operand centered = center ? flow.combine(Sub, x, mean(flow, x, first), kInner) : x;
  const Operand variance = mean(flow, flow.combine(Mul, centered, centered, kInner), first);
  const Operand epsilon = flow.scalar(lowering.node().attribute("epsilon", 1e-5F));
  const Operand deviation = flow.activate(flow.combine(Add, variance, epsilon, kInner), {Kind::Sqrt}, kInner);
  Operand result = flow.combine(Div, centered, deviation, lowering.float_type());
  for (std::size_t input = 1; input <= 2 && lowering.node().has_input(input); ++input) {
    Operand parameter = lowering.real(input);
    if (parameters && element_count(*parameters) == element_count(parameter.shape)) {
      parameter = flow.reshape(parameter, *parameters);
    }
    require(broadcast_shape(x.shape, parameter.shape) == x.shape, "its parameters do not suit its input");
    result = flow.combine(input == 1 ? Mul : Add, result, parameter, lowering.float_type());
  }
  lowering.define(result);
}

template <bool kCenter>
void lower_layer_normalization(Lowering& lowering) {
  require(lowering.node().outputs.size() == 1, "it also returns its statistics");
  const Operand x = lowering.real(0);
  define_normalized(lowering, x, checked_axis(lowering.node().integer("axis", -1), x.shape.size()), std::nullopt,
                    kCenter);
}

void lower_instance_normalization(Lowering& lowering) {
  const Operand x = lowering.real(0);
  require(x.shape.size() > 2, "its input has no axis to normalize");
  Shape per_channel(x.shape.size() - 1, 1);
  per_channel[0] = x.shape[1];
  define_normalized(lowering, x, 2, per_channel);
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
void lower_softplus(Lowering& lowering) {
  const Operand x = lowering.real(0);
  Flow& flow = lowering.flow();
  const Operand bounded = flow.activate(x, {Kind::Clip, -std::numeric_limits<float>::infinity(), 20}, kInner);
  const Operand sum = flow.combine(Add, flow.activate(bounded, {Kind::Exp}, kInner), flow.scalar(1), kInner);
  lowering.define(flow.combine(Max, x, flow.activate(sum, {Kind::Log}, kInner), lowering.float_type()));
}

constexpr std::array kRules{
    Rule{"InstanceNormalization", lower_instance_normalization},
    Rule{"LayerNormalization", lower_layer_normalization<true>},
    Rule{"LogSoftmax", lower_log_softmax},
    Rule{"RMSNormalization", lower_layer_normalization<false>},
    Rule{"Softplus", lower_softplus},
};

}  // namespace

std::span<const Rule> composite_rules() { return kRules; }

}  // namespace octile::compiler
