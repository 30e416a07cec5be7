// Exporters write an activation as a product in any order and with its constants anywhere. So the product is brought
// to the form [x *] (gain * f(slope * x + intercept) + offset), and the numbers are compared.

#include <cmath>
#include <numbers>

#include "engine/compiler/passes.h"
#include "engine/compiler/rewriter.h"

namespace octile::compiler {
namespace {

using Kind = Activation::Kind;
using enum Elementwise::Op;

/// No activation takes more ops than this, and the bound keeps long chains of arithmetic linear.
constexpr std::size_t kMostOps = 8;

/// slope * base + intercept
struct Affine {
  Operand base;
  float slope = 1;
  float intercept = 0;
};

/// Reads the expression behind one op, through results that nothing else uses.
class Matcher {
 public:
  Matcher(const Flow& flow, const FlowIndex& index) : flow_(flow), index_(index) {}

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

  std::optional<Op> match_gate(const Op& last, std::size_t gate) {
    const Affine outer = peel(factors_[gate]);
    const Op* function = private_writer(outer.base);
    if (!function || !function->lone_activation()) return std::nullopt;
    cover(outer.base);
    const Affine inner = peel(function->inputs[0]);
    const bool gates_input = factors_.size() == 2;
    if (inner.base.shape != last.outputs[0].shape) return std::nullopt;
    if (gates_input && !same_value(inner.base, factors_[1 - gate])) return std::nullopt;
    const std::optional<Activation> activation =
        identify(*function->lone_activation(), inner, coefficient_ * outer.slope, coefficient_ * outer.intercept);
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
    if (f.kind == Kind::Sigmoid && near(gain, 1) && offset == 0 && near(inner.slope, 1)) return Activation{Kind::Silu};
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
    Matcher matcher(flow, index);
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
