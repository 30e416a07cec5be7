// Element-wise arithmetic, activations, Softmax and changes of type.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "core/tensors.h"
#include "engine/compiler/rules.h"

namespace octile::compiler {
namespace {

using Kind = Activation::Kind;
using enum Elementwise::Op;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <Integers::Op kOp>
void lower_integer_combination(Lowering& lowering) {
  Operand result = lowering.integer(0);
  if (kOp == Integers::Op::Div || kOp == Integers::Op::Mod) {
    const auto is_positive = [](const Size& divisor) { return divisor > 0; };
    require(std::ranges::all_of(lowering.sizes(1), is_positive) && lowering.node().integer("fmod", 0) == 0,
            "the engine divides integers only by positive constants");
  }
  for (std::size_t i = 1; i < lowering.node().inputs.size(); ++i)
    result = integer_arithmetic(lowering, kOp, {result, lowering.integer(i)});
  lowering.define(result);
}

/// Serves operators with any number of inputs.
template <Elementwise::Op kOp, Integers::Op kIntegerOp = Integers::Op::Copy>
void lower_combination(Lowering& lowering) {
  if (kIntegerOp != Integers::Op::Copy && !lowering.is_real(0)) return lower_integer_combination<kIntegerOp>(lowering);
  Operand result = lowering.real(0);
  for (std::size_t i = 1; i < lowering.node().inputs.size(); ++i) {
    const Operand other = lowering.real(i);
    require(broadcast_shape(result.shape, other.shape).has_value(), "its inputs do not broadcast");
    const auto is_large_scalar = [&](const Operand& x) {
      return lowering.exceeds_half(x) || (x.shape.empty() && lowering.is_large(x));
    };
    const bool large =
        kOp == Pow ||
        (kOp == Mul && (result.tensor == other.tensor || is_large_scalar(result) || is_large_scalar(other))) ||
        (kOp == Add && (lowering.is_large(result) || lowering.is_large(other)));
    result = lowering.flow().combine(kOp, result, other, large ? DataType::Float32 : lowering.float_type());
    if (large) lowering.mark_large(result);
  }
  lowering.define(result);
}

void define_activation(Lowering& lowering, Activation activation) {
  const Operand x = lowering.real(0);
  const bool large = activation.kind == Kind::Exp;
  const Operand result =
      lowering.flow().activate(x, std::move(activation), large ? DataType::Float32 : lowering.float_type());
  if (large) lowering.mark_large(result);
  lowering.define(result);
}

template <Kind kKind>
void lower_function(Lowering& lowering) {
  define_activation(lowering, {kKind});
}

/// For bounds that are levels of the input's grid, so that the result stays on it.
void define_exact_clip(Lowering& lowering, const Operand& x, float low, float high) {
  lowering.define(lowering.flow().add(Elementwise{.activation = {Kind::Clip, low, high}}, {x}, like(x, x.shape)));
}

void lower_relu(Lowering& lowering) {
  const Operand x = lowering.real(0);
  if (is_8bit(x.type)) return define_exact_clip(lowering, x, 0, kInfinity);
  define_activation(lowering, {Kind::Clip, 0, kInfinity});
}

void lower_clip(Lowering& lowering) {
  const auto bound = [&](std::size_t input, float otherwise) {
    if (!lowering.node().has_input(input)) return otherwise;
    require(lowering.constant(input).size() == 1, "its bounds are not scalars");
    return to_floats(lowering.constant(input))[0];
  };
  Operand x = lowering.stored(0);
  if (is_wide_integer(x.type)) {
    for (const std::size_t input : {1, 2}) {
      if (!lowering.node().has_input(input)) continue;
      x = integer_arithmetic(lowering, input == 1 ? Integers::Op::Max : Integers::Op::Min,
                             {x, lowering.integer(input)});
    }
    return lowering.define(x);
  }
  const float low = bound(1, -kInfinity);
  const float high = bound(2, kInfinity);
  if (lowering.is_real(0)) return define_activation(lowering, {Kind::Clip, low, high});
  const auto real = [&](float level) { return x.grid.scale * (level - static_cast<float>(x.grid.zero_point)); };
  define_exact_clip(lowering, x, real(low), real(high));
}

void lower_leaky_relu(Lowering& lowering) {
  define_activation(lowering, {Kind::LeakyRelu, lowering.node().attribute("alpha", 0.01F)});
}

void lower_hard_sigmoid(Lowering& lowering) {
  const Node& node = lowering.node();
  define_activation(lowering, {Kind::HardSigmoid, node.attribute("alpha", 0.2F), node.attribute("beta", 0.5F)});
}

void lower_hard_swish(Lowering& lowering) { define_activation(lowering, {Kind::HardSwish, 1.0F / 6, 0.5F}); }

void lower_gelu(Lowering& lowering) {
  const auto form = lowering.node().attribute<std::string>("approximate", "none");
  require(form == "none" || form == "tanh", "the engine has no '{}' form of Gelu", form);
  // (1 + tanh(y)) / 2 is sigmoid(2 * y).
  constexpr float kSlope = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  define_activation(lowering,
                    form == "none" ? Activation{Kind::Gelu} : Activation{Kind::Silu, kSlope, 0.044715F * kSlope});
}

/// Until fusion a PRelu is a Mul with that activation; `expand_prelus` replaces those that found no convolution.
void lower_prelu(Lowering& lowering) {
  const Operand x = lowering.real(0);
  const Operand slopes = lowering.real(1);
  require(broadcast_shape(x.shape, slopes.shape) == x.shape, "its slopes do not broadcast");
  Flow& flow = lowering.flow();
  const auto known = element_count(slopes.shape) == 1 ? flow.values(slopes) : std::nullopt;
  if (known) return define_activation(lowering, {Kind::LeakyRelu, known->front()});
  lowering.define(
      flow.add(Elementwise{Mul, {Kind::PRelu}}, {x, slopes}, {.type = lowering.float_type(), .shape = x.shape}));
}

void lower_neg(Lowering& lowering) {
  if (!lowering.is_real(0)) {
    const Operand zero = lowering.flow().constant(Tensor(DataType::Int32, {}));
    return lowering.define(integer_arithmetic(lowering, Integers::Op::Sub, {zero, lowering.integer(0)}));
  }
  const Operand x = lowering.real(0);
  lowering.define(lowering.flow().combine(Mul, x, lowering.flow().scalar(-1), lowering.float_type()));
}

void lower_reciprocal(Lowering& lowering) {
  const Operand x = lowering.real(0);
  lowering.define(lowering.flow().combine(Div, lowering.flow().scalar(1), x, lowering.float_type()));
}

void lower_batch_normalization(Lowering& lowering) {
  const Node& node = lowering.node();
  require(node.integer("training_mode", 0) == 0 && node.outputs.size() == 1, "it is in training mode");
  const Operand x = lowering.real(0);
  require(x.shape.size() >= 2, "its input has no channels");
  const auto parameter = [&](std::size_t input) {
    require(lowering.constant(input).size() == x.shape[1], "it lacks a parameter for each channel");
    return to_floats(lowering.constant(input));
  };
  std::vector<float> gain = parameter(1);
  std::vector<float> shift = parameter(2);
  const std::vector<float> mean = parameter(3);
  const std::vector<float> variance = parameter(4);
  for (std::size_t channel = 0; channel < gain.size(); ++channel) {
    gain[channel] /= std::sqrt(variance[channel] + node.attribute("epsilon", 1e-5F));
    shift[channel] -= gain[channel] * mean[channel];
  }
  Shape shape(x.shape.size() - 1, 1);
  shape[0] = std::ssize(gain);
  Flow& flow = lowering.flow();
  const Operand scaled = flow.combine(Mul, x, flow.constant(Tensor::from(shape, gain)), lowering.float_type());
  lowering.define(flow.combine(Add, scaled, flow.constant(Tensor::from(shape, shift)), lowering.float_type()));
}

void lower_softmax(Lowering& lowering) {
  const Operand x = lowering.real(0);
  const int axis = checked_axis(lowering.node().integer("axis", -1), x.shape.size());
  lowering.define(lowering.flow().add(Softmax{axis}, {x}, {.type = lowering.float_type(), .shape = x.shape}));
}

constexpr std::array kArithmeticRules{
    Rule{"Abs", lower_function<Kind::Abs>},
    Rule{"Add", lower_combination<Add, Integers::Op::Add>},
    Rule{"BatchNormalization", lower_batch_normalization},
    Rule{"Clip", lower_clip},
    Rule{"Div", lower_combination<Div, Integers::Op::Div>},
    Rule{"Erf", lower_function<Kind::Erf>},
    Rule{"Exp", lower_function<Kind::Exp>},
    Rule{"Gelu", lower_gelu},
    Rule{"HardSigmoid", lower_hard_sigmoid},
    Rule{"HardSwish", lower_hard_swish},
    Rule{"LeakyRelu", lower_leaky_relu},
    Rule{"Log", lower_function<Kind::Log>},
    Rule{"Max", lower_combination<Max, Integers::Op::Max>},
    Rule{"Min", lower_combination<Min, Integers::Op::Min>},
    Rule{"Mod", lower_integer_combination<Integers::Op::Mod>},
    Rule{"Mul", lower_combination<Mul, Integers::Op::Mul>},
    Rule{"Neg", lower_neg},
    Rule{"PRelu", lower_prelu},
    Rule{"Pow", lower_combination<Pow>},
    Rule{"Reciprocal", lower_reciprocal},
    Rule{"Relu", lower_relu},
    Rule{"Round", lower_function<Kind::Round>},
    Rule{"Sigmoid", lower_function<Kind::Sigmoid>},
    Rule{"Softmax", lower_softmax},
    Rule{"Sqrt", lower_function<Kind::Sqrt>},
    Rule{"Sub", lower_combination<Sub, Integers::Op::Sub>},
    Rule{"Sum", lower_combination<Add>},
    Rule{"Tanh", lower_function<Kind::Tanh>},
};

}  // namespace

Operand integer_arithmetic(Lowering& lowering, Integers::Op op, std::vector<Operand> operands) {
  std::optional<Sizes> shape = Sizes();
  for (const Operand& x : operands) shape = shape ? broadcast_shape(*shape, x.shape) : shape;
  require(shape.has_value(), "its inputs do not broadcast");
  const DataType type = lowering.output().type;
  require(is_wide_integer(type) || type == DataType::Bool, "the engine has no kernels that write {}", type_name(type));
  return lowering.flow().integers(op, std::move(operands), type == DataType::Bool ? DataType::UInt8 : type);
}

std::span<const Rule> arithmetic_rules() { return kArithmeticRules; }

}  // namespace octile::compiler
