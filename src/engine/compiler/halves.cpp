#include "engine/compiler/halves.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/magnitude.h"
#include "core/tensors.h"
#include "engine/compiler/passes.h"
#include "engine/packed_weights.h"
#include "graph/fp16_verdicts.h"

namespace octile::compiler {
namespace {

constexpr float kUnbounded = std::numeric_limits<float>::infinity();
constexpr int kMostVisits = 64;
/// Unlike a bound, the largest weight is really reached, so it may be this much smaller.
constexpr float kWeightHeadroom = 1024;

template <typename Weight>
float largest_filter_sum(const Convolution& convolution) {
  const Tensor converted = cast(convolution.weights, data_type_of<Weight>());
  const std::span<const Weight> weights = converted.values<Weight>();
  const std::size_t depth = weights.size() / convolution.bias.size();
  float largest = 0;
  for (std::size_t filter = 0; filter < convolution.bias.size(); ++filter) {
    decltype(+Weight{}) sum = 0;
    for (const Weight weight : weights.subspan(filter * depth, depth)) sum += std::abs(weight);
    largest = std::max(largest, static_cast<float>(sum) * std::abs(convolution.weight_scales[filter]));
  }
  return largest;
}

float after(const Activation& activation, float bound) {
  switch (activation.kind) {
    using enum Activation::Kind;
    case None:
    case Abs:
    case Gelu:
    case HardSwish:
    case Silu: return bound;
    case Erf:
    case HardSigmoid:
    case Sigmoid:
    case Tanh: return 1;
    case RoundToFloat8: return kLargestFloat8;
    case LeakyRelu: return bound * std::max(1.0F, std::abs(activation.alpha));
    case Clip: {
      const auto clipped = [&](float x) { return std::abs(std::min(std::max(x, activation.alpha), activation.beta)); };
      return std::max(clipped(-bound), clipped(bound));
    }
    default: return kUnbounded;
  }
}

class Bounds {
 public:
  Bounds(const Rewriter& rewriter, const KnownBounds& known) : rewriter_(rewriter), known_(known) {}

  float of(const Operand& x) {
    if (is_8bit(x.type)) return 255 * std::abs(x.grid.scale);
    if (x.type == DataType::Float8E4M3) return kLargestFloat8 * x.grid.scale;
    if (const auto found = known_.find(x.tensor); found != known_.end()) return found->second;
    if (const auto values = rewriter_.flow().values(x)) return largest_magnitude(*values);
    if (const auto recipe = rewriter_.flow().recipes.find(x.tensor); recipe != rewriter_.flow().recipes.end()) {
      // With room for other shapes, whose sines may come closer to 1.
      const float bound = 2 * largest_magnitude(to_floats(recipe->second.sample));
      const auto stays_within = [=](const auto& values, const Shape&) { return largest_magnitude(values) <= bound; };
      return rewriter_.flow().is_constant_that(x, stays_within) ? bound : kUnbounded;
    }
    const Op* op = ++visits_ <= kMostVisits ? rewriter_.writer(x) : nullptr;
    if (!op) return kUnbounded;
    if (!op->moves())
      return std::visit([&](const auto& operation) { return result_of(operation, *op); }, op->operation);
    float largest = 0;
    for (const Operand& input : op->inputs) largest = std::max(largest, of(input));
    return std::isnan(largest) ? kUnbounded : largest;
  }

 private:
  float result_of(const Convolution& convolution, const Op& op) {
    const float input = of(op.inputs[0]);
    if (std::isinf(input)) return kUnbounded;
    const auto filter_sum =
        is_8bit(convolution.weights.type()) ? largest_filter_sum<std::int8_t> : largest_filter_sum<float>;
    const float sum = input * filter_sum(convolution) + largest_magnitude(convolution.bias);
    const float residual = op.inputs.size() > 1 ? of(op.inputs[1]) : 0;
    return convolution.residual_after_activation ? after(convolution.activation, sum) + residual
                                                 : after(convolution.activation, sum + residual);
  }

  float result_of(const PackedProduct& product, const Op& op) {
    const float input = of(op.inputs[0]);
    if (std::isinf(input) || op.inputs.size() > 1) return kUnbounded;
    float largest = 0;
    for (std::int64_t column = 0; column < std::ssize(product.bias); ++column) {
      const PackedRow row = packed_row(product, column);
      float sum = 0;
      for (std::int64_t block = 0; block < std::ssize(row.scales); ++block) {
        int levels = 0;
        for (int i = 0; i < product.block; ++i)
          levels += std::abs(row.level(block * product.block + i) - row.zero_point(block));
        sum += static_cast<float>(levels) * std::abs(row.scales[block]);
      }
      largest = std::max(largest, input * sum * std::abs(product.factors[column]) + std::abs(product.bias[column]));
    }
    return after(product.activation, largest);
  }

  /// Whether `divisor` is the L2 norm of `x` along an axis, or a floor if that is more.
  [[nodiscard]] bool is_at_least_norm(const Operand& divisor, const Operand& x) const {
    const auto is = [](const Op* op, Activation::Kind kind) {
      return op && op->lone_activation() && op->lone_activation()->kind == kind;
    };
    const Op* op = rewriter_.writer(divisor);
    if (op && is_broadcast(*op)) op = rewriter_.writer(op->inputs[0]);
    if (is(op, Activation::Kind::Clip) && op->lone_activation()->beta == kUnbounded)
      op = rewriter_.writer(op->inputs[0]);
    const Op* sum = is(op, Activation::Kind::Sqrt) ? rewriter_.writer(op->inputs[0]) : nullptr;
    const auto* reduction = sum ? std::get_if<Reduction>(&sum->operation) : nullptr;
    return reduction && reduction->op == Reduction::Op::SumOfSquares && same_value(sum->inputs[0], x);
  }

  float result_of(const Elementwise& elementwise, const Op& op) {
    using enum Elementwise::Op;
    float bound = kUnbounded;
    if (elementwise.op == Copy) bound = of(op.inputs[0]);
    if (elementwise.op == Add || elementwise.op == Sub) bound = of(op.inputs[0]) + of(op.inputs[1]);
    if (elementwise.op == Mul) bound = of(op.inputs[0]) * of(op.inputs[1]);
    if (elementwise.op == Div) {
      const std::optional<float> divisor = rewriter_.flow().scalar_value(op.inputs[1]);
      if (divisor) bound = of(op.inputs[0]) / std::abs(*divisor);
      if (is_at_least_norm(op.inputs[1], op.inputs[0])) bound = 1;
    }
    return after(elementwise.activation, std::isnan(bound) ? kUnbounded : bound);
  }

  static float result_of(const Normalization& normalization, const Op& /*op*/) {
    return std::sqrt(static_cast<float>(normalization.scales.size())) * largest_magnitude(normalization.scales) +
           largest_magnitude(normalization.biases);
  }

  float result_of(const Attention& /*attention*/, const Op& op) { return of(op.inputs[2]); }
  float result_of(const Pooling& /*pooling*/, const Op& op) { return of(op.inputs[0]); }
  float result_of(const Resample& /*resample*/, const Op& op) { return of(op.inputs[0]); }
  float result_of(const GridSample& /*sample*/, const Op& op) { return of(op.inputs[0]); }
  static float result_of(const auto& /*operation*/, const Op& /*op*/) { return kUnbounded; }

  const Rewriter& rewriter_;
  const KnownBounds& known_;
  int visits_ = 0;
};

bool gains_from_halves(const Op& op) {
  const auto* convolution = std::get_if<Convolution>(&op.operation);
  if (!convolution || op.inputs[0].type != DataType::Float32 || has_levels(convolution->weights.type())) return false;
  const float largest = largest_magnitude(convolution->weights.values<float>());
  return suits_halves(largest) || suits_halves(largest * kWeightHeadroom);
}

}  // namespace

float bound_of(const Rewriter& rewriter, const Operand& x, const KnownBounds& known) {
  return Bounds(rewriter, known).of(x);
}

void multiply_in_halves(Flow& flow, const Model& model, const Backend& backend) {
  Rewriter::run(flow, [&](const Rewriter& rewriter, const Op& op) -> std::optional<Operand> {
    if (!gains_from_halves(op)) return std::nullopt;
    const std::optional<bool> verdict = find_fp16_verdict(model, op.name);
    if (!(verdict ? *verdict : suits_halves(bound_of(rewriter, op.inputs[0])))) return std::nullopt;
    Op halved = op;
    halved.inputs[0] = flow.move(Reshape{}, {op.inputs[0]}, {.type = DataType::Float16, .shape = op.inputs[0].shape});
    if (backend.refusal(as_step(halved))) return std::nullopt;
    return add_like(flow, std::move(halved), op.outputs[0].shape);
  });
}

}  // namespace octile::compiler
