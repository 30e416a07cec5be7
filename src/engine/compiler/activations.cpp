// Exporters write an activation as a product in any order and with its constants anywhere. So the product is brought
// to the form [x *] (gain * f(slope * x + intercept) + offset), and the numbers are compared. Sigmoid and Tanh may take
// a cubic of x instead.

#include <array>
#include <cmath>
#include <numbers>

#include "engine/compiler/passes.h"
#include "engine/compiler/rewriter.h"

namespace octile::compiler {
namespace {

using Kind = Activation::Kind;
using enum Elementwise::Op;

/// No activation takes more ops than this, and the bound keeps long chains of arithmetic linear.
constexpr std::size_t kMostOps = 12;

/// slope * base + intercept
struct Affine {
  Operand base;
  float slope = 1;
  float intercept = 0;
};

/// Coefficients, from the constant term.
using Cubic = std::array<float, 4>;

/// Nothing if the product has a higher degree.
std::optional<Cubic> multiplied(const Cubic& a, const Cubic& b) {
  Cubic product{};
  for (std::size_t i = 0; i < a.size(); ++i) {
    for (std::size_t j = 0; j < b.size(); ++j) {
      if (a[i] == 0 || b[j] == 0) continue;
      if (i + j >= product.size()) return std::nullopt;
      product[i + j] += a[i] * b[j];
    }
  }
  return product;
}

std::optional<Cubic> combined(const Op& op, const Cubic& a, const Cubic& b) {
  if (is_arithmetic(op, Add)) return Cubic{a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]};
  if (is_arithmetic(op, Mul)) return multiplied(a, b);
  if (b != Cubic{b[0]}) return std::nullopt;
  if (is_arithmetic(op, Div)) return multiplied(a, {1 / b[0]});
  const std::optional<Cubic> square = multiplied(a, a);
  if (!is_arithmetic(op, Pow) || !square || (b[0] != 2 && b[0] != 3)) return std::nullopt;
  return b[0] == 2 ? square : multiplied(*square, a);
}

/// Reads the expression behind one op, through results that nothing else uses.
class ActivationMatcher {
 public:
  ActivationMatcher(const Flow& flow, const FlowIndex& index) : flow_(flow), index_(index) {}

  /// The op that does the same as `last` and the ops in `covered`.
  std::optional<Op> match(const Op& last) {
    if (!is_product(last)) return std::nullopt;
    tolerance_ = last.outputs[0].type == DataType::Float16 ? 5e-4F : 2e-5F;
    add_factors(last);
    if (factors_.empty() || factors_.size() > 2) return std::nullopt;
    const std::vector<int> product = covered_;
    for (std::size_t gate = 0; gate < factors_.size(); ++gate) {
      covered_ = product;
      if (std::optional<Op> op = match_gate(last, gate)) return op;
    }
    return std::nullopt;
  }

  [[nodiscard]] const std::vector<int>& covered() const { return covered_; }

 private:
  [[nodiscard]] bool is_product(const Op& op) const {
    return is_arithmetic(op, Mul) || (is_arithmetic(op, Div) && flow_.scalar_value(op.inputs[1]));
  }
  [[nodiscard]] bool near(float value, float wanted) const { return std::abs(value - wanted) <= tolerance_; }

  /// The op that writes `operand` for one reader alone.
  [[nodiscard]] const Op* private_writer(const Operand& operand) const {
    const int writer = index_.writer(operand.tensor);
    const bool usable = writer >= 0 && index_.uses(operand.tensor).size() == 1 && covered_.size() < kMostOps;
    return usable ? &flow_.ops[writer] : nullptr;
  }
  void cover(const Operand& operand) { covered_.push_back(index_.writer(operand.tensor)); }

  void add_factors(const Op& product) {
    for (std::size_t i = 0; i < 2; ++i) {
      const Operand& factor = product.inputs[i];
      const Op* writer = private_writer(factor);
      if (const std::optional<float> value = flow_.scalar_value(factor)) {
        coefficient_ *= i == 1 && is_arithmetic(product, Div) ? 1 / *value : *value;
      } else if (writer && is_product(*writer)) {
        cover(factor);
        add_factors(*writer);
      } else {
        factors_.push_back(factor);
      }
    }
  }

  /// Undoes arithmetic with scalars.
  Affine peel(const Operand& operand) {
    Affine affine{operand};
    while (const Op* op = private_writer(affine.base)) {
      if (!is_product(*op) && !is_arithmetic(*op, Add)) break;
      const int side = flow_.scalar_value(op->inputs[1]) ? 1 : 0;
      const std::optional<float> value = flow_.scalar_value(op->inputs[side]);
      if (!value) break;
      cover(affine.base);
      affine.base = op->inputs[1 - side];
      if (is_arithmetic(*op, Add)) affine.intercept += affine.slope * *value;
      if (is_arithmetic(*op, Mul)) affine.slope *= *value;
      if (is_arithmetic(*op, Div)) affine.slope /= *value;
    }
    return affine;
  }

  std::optional<Cubic> as_cubic_of(const Operand& x, const Operand& operand) {
    if (same_value(operand, x)) return Cubic{0, 1};
    if (const std::optional<float> value = flow_.scalar_value(operand)) return Cubic{*value};
    const Op* op = private_writer(operand);
    if (!op || !op->elementwise() || op->inputs.size() != 2) return std::nullopt;
    cover(operand);
    const std::optional<Cubic> left = as_cubic_of(x, op->inputs[0]);
    const std::optional<Cubic> right = as_cubic_of(x, op->inputs[1]);
    return left && right ? combined(*op, *left, *right) : std::nullopt;
  }

  /// x * (gain * function + offset), for a Sigmoid or a Tanh. (1 + tanh(y)) / 2 is sigmoid(2 * y).
  std::optional<Activation> identify_silu(const Operand& x, const Op& function, float gain, float offset) {
    const bool is_tanh = function.lone_activation()->kind == Kind::Tanh;
    if (is_tanh ? !near(gain, 0.5F) || !near(offset, 0.5F) : !near(gain, 1) || offset != 0) return std::nullopt;
    const std::optional<Cubic> inner = as_cubic_of(x, function.inputs[0]);
    if (!inner || (*inner)[0] != 0 || (*inner)[2] != 0) return std::nullopt;
    const float factor = is_tanh ? 2 : 1;
    return Activation{Kind::Silu, factor * (*inner)[1], factor * (*inner)[3]};
  }

  std::optional<Op> match_gate(const Op& last, std::size_t gate) {
    const Affine outer = peel(factors_[gate]);
    const Op* function = private_writer(outer.base);
    if (!function || !function->lone_activation()) return std::nullopt;
    cover(outer.base);
    const Activation& f = *function->lone_activation();
    const bool gates_input = factors_.size() == 2;
    const bool is_silu = gates_input && (f.kind == Kind::Sigmoid || f.kind == Kind::Tanh);
    const Affine inner = is_silu ? Affine{factors_[1 - gate]} : peel(function->inputs[0]);
    if (inner.base.shape != last.outputs[0].shape) return std::nullopt;
    if (gates_input && !same_value(inner.base, factors_[1 - gate])) return std::nullopt;
    const float gain = coefficient_ * outer.slope;
    const float offset = coefficient_ * outer.intercept;
    const std::optional<Activation> activation =
        is_silu ? identify_silu(inner.base, *function, gain, offset) : identify(f, inner, gain, offset);
    if (!activation) return std::nullopt;
    Op op = last;
    op.operation = Elementwise{.activation = *activation};
    op.inputs = {inner.base};
    return op;
  }

  [[nodiscard]] std::optional<Activation> identify(const Activation& f, const Affine& inner, float gain,
                                                   float offset) const {
    const bool gates_input = factors_.size() == 2;
    const Kind hard = gates_input ? Kind::HardSwish : Kind::HardSigmoid;
    if (f.kind == Kind::Clip && f.alpha == 0 && near(gain * f.beta, 1) && f.beta > 0 && offset == 0) {
      return Activation{hard, inner.slope / f.beta, inner.intercept / f.beta};
    }
    if (f.kind == Kind::HardSigmoid && near(gain, 1) && offset == 0) {
      return Activation{hard, f.alpha * inner.slope, f.alpha * inner.intercept + f.beta};
    }
    if (!gates_input || inner.intercept != 0) return std::nullopt;
    if (f.kind == Kind::Erf && near(gain, 0.5F) && near(offset, 0.5F) &&
        near(inner.slope, 1 / std::numbers::sqrt2_v<float>)) {
      return Activation{Kind::Gelu};
    }
    return std::nullopt;
  }

  const Flow& flow_;
  const FlowIndex& index_;
  float tolerance_ = 0;  ///< The constants were rounded to the model's type.
  float coefficient_ = 1;
  std::vector<Operand> factors_;
  std::vector<int> covered_;
};

}  // namespace

void recognize_activations(Flow& flow, const Backend& backend) {
  const FlowIndex index(flow);
  for (Op& last : flow.ops) {
    ActivationMatcher matcher(flow, index);
    std::optional<Op> op = matcher.match(last);
    if (!op || backend.refusal(as_step(*op))) continue;
    for (const int position : matcher.covered()) {
      Op& part = flow.ops[position];
      op->nodes.insert(op->nodes.begin(), part.nodes.begin(), part.nodes.end());
      part.outputs.clear();
    }
    last = *std::move(op);
  }
  flow.drop_removed_ops();
}

}  // namespace octile::compiler
