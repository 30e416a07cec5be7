// LayerNorm and RMSNorm reach this pass as arithmetic, whether the model spells them out or a rule did.

#include <algorithm>
#include <numeric>

#include "engine/compiler/passes.h"
#include "engine/compiler/rewriter.h"

namespace octile::compiler {
namespace {

using enum Elementwise::Op;

/// A gain and a shift, and the same again if the next layer's scales were moved here.
constexpr int kMostAffineOps = 4;

struct Match {
  Operand input;
  int axis = 0;
  Normalization normalization;
};

class NormalizationMatcher {
 public:
  explicit NormalizationMatcher(const Rewriter& rewriter) : rewriter_(rewriter), flow_(rewriter.flow()) {}

  [[nodiscard]] std::optional<Match> match(const Op& op, int affine_ops = 0) const {
    if (is_arithmetic(op, Div)) return match_quotient(op.inputs[0], radicand(op.inputs[1]));
    const bool product = is_arithmetic(op, Mul);
    if (!product && !is_arithmetic(op, Add)) return std::nullopt;
    for (const int side : {0, 1}) {
      const Operand& other = op.inputs[1 - side];
      std::optional<Match> found;
      if (flow_.constants.contains(other.tensor)) {
        found = match_affine(op.inputs[side], other, product, affine_ops);
      } else if (product) {
        found = match_quotient(op.inputs[side], reciprocal_radicand(other));
      }
      if (found) return found;
    }
    return std::nullopt;
  }

 private:
  [[nodiscard]] std::optional<Match> match_affine(const Operand& x, const Operand& constant, bool product,
                                                  int affine_ops) const {
    // A gain for only some readers is cheaper as a second output than as a second normalization.
    if (product && affine_ops == 0 && !rewriter_.has_one_reader(x)) return std::nullopt;
    const Op* writer = rewriter_.writer(rewriter_.before_casts(x));
    std::optional<Match> found = writer && affine_ops < kMostAffineOps ? match(*writer, affine_ops + 1) : std::nullopt;
    const auto values = found ? channel_values(flow_, constant, x.shape, found->axis) : std::nullopt;
    if (!values) return std::nullopt;
    std::vector<float>& scales = found->normalization.scales;
    std::vector<float>& biases = found->normalization.biases;
    for (std::size_t i = 0; i < values->size(); ++i) {
      if (product) scales[i] *= (*values)[i];
      biases[i] = product ? biases[i] * (*values)[i] : biases[i] + (*values)[i];
    }
    return found;
  }

  /// The v of sqrt(v).
  [[nodiscard]] const Operand* radicand(const Operand& x) const {
    const Op* op = rewriter_.writer(rewriter_.before_casts(x));
    if (op && op->lone_activation() && op->lone_activation()->kind == Activation::Kind::Sqrt) return op->inputs.data();
    return base(x, 0.5F);
  }

  /// The v of 1 / sqrt(v).
  [[nodiscard]] const Operand* reciprocal_radicand(const Operand& x) const {
    const Op* division = rewriter_.arithmetic(x, Div);
    return division && flow_.scalar_value(division->inputs[0]) == 1 ? radicand(division->inputs[1]) : base(x, -0.5F);
  }

  /// The v of pow(v, exponent).
  [[nodiscard]] const Operand* base(const Operand& x, float exponent) const {
    const Op* product = exponent == 2 ? rewriter_.arithmetic(x, Mul) : nullptr;
    if (product && same_value(product->inputs[0], product->inputs[1])) return product->inputs.data();
    const Op* power = rewriter_.arithmetic(x, Pow);
    return power && flow_.scalar_value(power->inputs[1]) == exponent ? power->inputs.data() : nullptr;
  }

  [[nodiscard]] const Op* mean(const Operand& x) const {
    const Op* op = rewriter_.writer(rewriter_.before_casts(x));
    const auto* reduction = op ? std::get_if<Reduction>(&op->operation) : nullptr;
    return reduction && reduction->op == Reduction::Op::Mean ? op : nullptr;
  }

  /// Looks through a subtraction of the mean along `axis`.
  [[nodiscard]] Match uncentered(const Operand& x, int axis) const {
    const Op* difference = rewriter_.arithmetic(x, Sub);
    const Op* average = difference ? mean(difference->inputs[1]) : nullptr;
    const bool centered =
        average && std::get<Reduction>(average->operation).axis == axis &&
        same_value(rewriter_.before_casts(average->inputs[0]), rewriter_.before_casts(difference->inputs[0]));
    return {rewriter_.before_casts(centered ? difference->inputs[0] : x), axis, {.center = centered}};
  }

  /// x / sqrt(variance), where the variance must be the mean square of x plus a constant.
  [[nodiscard]] std::optional<Match> match_quotient(const Operand& x, const Operand* variance) const {
    const Op* sum = variance ? rewriter_.arithmetic(*variance, Add) : nullptr;
    if (!sum) return std::nullopt;
    const int side = mean(sum->inputs[0]) ? 0 : 1;
    const Op* average = mean(sum->inputs[side]);
    const std::optional<float> epsilon = flow_.scalar_value(sum->inputs[1 - side]);
    const Operand* squared = average ? base(average->inputs[0], 2) : nullptr;
    if (!squared || !epsilon || average->inputs[0].shape != x.shape) return std::nullopt;

    Match found = uncentered(x, std::get<Reduction>(average->operation).axis);
    if (!x.shape[found.axis].is_fixed()) return std::nullopt;
    const Match measured = uncentered(*squared, found.axis);
    if (!same_value(found.input, measured.input) || found.normalization.center != measured.normalization.center) {
      return std::nullopt;
    }
    found.normalization.epsilon = *epsilon;
    found.normalization.scales.assign(x.shape[found.axis].fixed(), 1);
    found.normalization.biases.assign(x.shape[found.axis].fixed(), 0);
    return found;
  }

  const Rewriter& rewriter_;
  const Flow& flow_;
};

/// Swapping twice restores the order.
Operand swap_with_last_axis(Flow& flow, const Operand& x, int axis) {
  std::vector<int> order(x.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[axis], order.back());
  return order.back() == std::ssize(order) - 1 ? x : flow.permute(x, order);
}

}  // namespace

void recognize_normalizations(Flow& flow, const Backend& backend) {
  Rewriter::run(flow, [&](const Rewriter& rewriter, const Op& op) -> std::optional<Operand> {
    std::optional<Match> found = NormalizationMatcher(rewriter).match(op);
    if (!found || found->input.shape != op.outputs[0].shape) return std::nullopt;
    const Operand rows = swap_with_last_axis(flow, found->input, found->axis);
    const Operand result = flow.add(std::move(found->normalization), {rows}, like(op.outputs[0], rows.shape));
    if (backend.refusal(as_step(flow.ops.back()))) return std::nullopt;
    return swap_with_last_axis(flow, result, found->axis);
  });
}

}  // namespace octile::compiler
