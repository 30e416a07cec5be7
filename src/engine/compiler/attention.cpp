// Attention is a MatrixProduct of a Softmax of a MatrixProduct. Whatever lies between the first product and the Softmax
// is brought to the form scale * product + mask. A rounding to 8 bits on the way ends the match.

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "core/tensors.h"
#include "engine/compiler/halves.h"
#include "engine/compiler/passes.h"
#include "engine/compiler/rewriter.h"

namespace octile::compiler {
namespace {

using enum Elementwise::Op;

/// Both inputs of a sum are searched, so the bound keeps long chains of arithmetic linear.
constexpr int kMostScoreOps = 8;
/// A score that is replaced by this or less gets a weight of 0, unless its whole row is replaced.
constexpr float kHidingFill = -1e4F;
/// Adding a score to this or less does not change it in Float32.
constexpr float kAbsorbingFill = -1e30F;
/// A score that this or less is added to gets a weight of 0 beside one that is left alone. It is the lowest half.
constexpr float kHidingAddend = -65504;

struct Scaled {
  Operand x;
  float factor = 1;
};

/// scale * product + mask
struct Scores {
  const Op* product = nullptr;
  float scale = 1;
  std::optional<Operand> mask;  ///< It broadcasts to the scores, but at the last its first axis may only divide theirs.
  std::optional<int> diagonal;  ///< Set if the mask does nothing but hide the keys beyond it.
  std::optional<Operand> head_scales;  ///< Further constant factors of the product, such as a learned temperature.
};

/// Whether `x` is not 0, or the opposite.
struct Condition {
  Operand x;
  bool negated = false;
};

/// Whether `op` reshapes or converts a float tensor without touching its matrices, which are its last two axes.
bool regroups_matrices(const Op& op) {
  const Sizes& from = op.inputs[0].shape;
  const Sizes& to = op.outputs[0].shape;
  return std::holds_alternative<Reshape>(op.movement) && is_float(op.inputs[0].type) && is_float(op.outputs[0].type) &&
         from.size() >= 2 && to.size() >= 2 && std::equal(from.end() - 2, from.end(), to.end() - 2);
}

/// Whether `op` does nothing but transpose each of a list of float matrices.
bool transposes_matrices(const Op& op) {
  const auto* select = std::get_if<Select>(&op.movement);
  return select && select->axes == std::vector{0, 2, 1} && is_float(op.outputs[0].type) &&
         op.inputs[0].shape == Sizes{op.outputs[0].shape[0], op.outputs[0].shape[2], op.outputs[0].shape[1]};
}

/// The diagonal beyond which every matrix of `mask` hides all keys, if it shows all the others.
std::optional<int> find_diagonal(Flow& flow, const Operand& mask, const Sizes& scores,
                                 const std::function<bool(float)>& shows, const std::function<bool(float)>& hides) {
  if (mask.shape.size() < 2 || !std::equal(scores.end() - 2, scores.end(), mask.shape.end() - 2)) return std::nullopt;
  // Where sizes vary, only one diagonal can be expected to stay: that on which the last query sees the last key.
  Size diagonal = scores.back() - scores.rbegin()[1];
  if (const auto values = flow.values(mask))
    diagonal = std::find_if_not(values->begin(), values->begin() + scores.back().fixed(), shows) - values->begin() - 1;
  if (!diagonal.is_fixed() || diagonal < 0) return std::nullopt;
  const auto is_causal = [=, last = diagonal.fixed()](const std::vector<float>& values, const Shape& shape) {
    const std::int64_t keys = shape.back();
    for (std::int64_t row = 0; row < std::ssize(values) / keys; ++row) {
      const auto line = values.begin() + row * keys;
      const auto end = line + std::min(keys, row % shape.rbegin()[1] + last + 1);
      if (!std::all_of(line, end, shows) || !std::all_of(end, line + keys, hides)) return false;
    }
    return true;
  };
  return flow.is_constant_that(mask, is_causal) ? std::optional(static_cast<int>(diagonal.fixed())) : std::nullopt;
}

/// `x`, B x H x L x D, with one of each run of heads that only repeat each other; nothing if none do.
std::optional<Operand> distinct_heads(const Rewriter& rewriter, const Operand& x) {
  const Op* op = rewriter.writer(x);
  if (!op || !op->moves() || std::holds_alternative<Concat>(op->movement)) return std::nullopt;
  Flow& flow = rewriter.flow();
  const Operand& source = op->inputs[0];
  const auto* select = std::get_if<Select>(&op->movement);
  const auto with_heads = [&](const Size& heads) { return like(x, {x.shape[0], heads, x.shape[2], x.shape[3]}); };
  if (select && select->axes[1] < 0) return flow.move(*select, {source}, with_heads(1));
  if (source.shape.size() == 4 && source.shape[0] == x.shape[0] && source.shape[1] == x.shape[1]) {
    const auto inner = !select || select->axes[1] == 1 ? distinct_heads(rewriter, source) : std::nullopt;
    return inner ? std::optional(flow.move(op->movement, {*inner}, with_heads(inner->shape[1]))) : std::nullopt;
  }
  const Op* repeat = select ? nullptr : rewriter.writer(source);
  const auto* broadcast = repeat ? std::get_if<Select>(&repeat->movement) : nullptr;
  Sizes shape = source.shape;
  if (!broadcast || shape.size() != 5 || broadcast->axes[2] >= 0 || shape[0] != x.shape[0] ||
      shape[1] * shape[2] != x.shape[1]) {
    return std::nullopt;
  }
  shape[2] = 1;
  return flow.move(Reshape{}, {flow.move(*broadcast, repeat->inputs, like(source, shape))}, with_heads(shape[1]));
}

/// `x`, 1 x B * H x L x D, before its samples and heads were made one axis; else as early as Reshapes lead back.
Operand before_joining(const Rewriter& rewriter, const Operand& x) {
  const Op* op = rewriter.writer(x);
  if (!op || !regroups_matrices(*op)) return x;
  const Sizes& shape = op->inputs[0].shape;
  return shape.size() == 4 && shape[0] != 1 ? op->inputs[0] : before_joining(rewriter, op->inputs[0]);
}

class AttentionMatcher {
 public:
  explicit AttentionMatcher(const Rewriter& rewriter) : rewriter_(rewriter), flow_(rewriter.flow()) {}

  /// Adds the Attention whose second product is `last`, if there is one.
  std::optional<Operand> add_attention(const Op& last, bool halves) {
    const Op* softmax = softmax_of(last.inputs[0]);
    const std::optional<Scores> scores = softmax ? read_scores(softmax->inputs[0], 0, true) : std::nullopt;
    const Operand& result = last.outputs[0];
    const Sizes& shape = last.inputs[0].shape;
    if (!scores || scores->product->outputs[0].shape != shape) return std::nullopt;
    if (!is_fixed({scores->product->inputs[0].shape[3], result.shape[3]})) return std::nullopt;
    const Scaled queries = unscaled(scores->product->inputs[0]);
    const Scaled keys = unscaled(scores->product->inputs[1]);
    const float scale = scores->scale * queries.factor * keys.factor;
    if (!std::isnormal(scale) || scale < 0) return std::nullopt;

    const auto fits = [&](const Operand& x, float factor) {
      return suits_halves(bound_of(rewriter_, x) / std::abs(factor));
    };
    const float temperature = scores->head_scales ? bound_of(rewriter_, *scores->head_scales) : 1;
    const bool in_halves = halves && fits(scores->product->inputs[0], queries.factor / temperature) &&
                           fits(scores->product->inputs[1], keys.factor) && fits(last.inputs[1], 1);
    const DataType type = in_halves ? DataType::Float16 : result.type;
    const Operand tempered =
        scores->head_scales ? flow_.combine(Mul, queries.x, *scores->head_scales, DataType::Float32) : queries.x;
    std::vector<Operand> inputs{converted(tempered, type), converted(transposed(keys.x), type),
                                converted(last.inputs[1], type)};
    if (scores->mask && !scores->diagonal && !is_zero(*scores->mask)) {
      const Operand mask = is_float(scores->mask->type) ? *scores->mask : converted(*scores->mask, DataType::Float32);
      Sizes whole = softmax->inputs[0].shape;
      if (whole == shape && mask.shape.size() == 4 && mask.shape[0] != 1) whole[0] = mask.shape[0];
      inputs.push_back(flow_.reshape(flow_.broadcast(mask, whole), whole == softmax->inputs[0].shape ? shape : whole));
    }
    return flow_.add(Attention{scale, scores->diagonal}, std::move(inputs), like(result, result.shape));
  }

 private:
  Operand converted(const Operand& x, DataType type) {
    return x.type == type ? x : flow_.move(Reshape{}, {x}, {.type = type, .shape = x.shape});
  }

  [[nodiscard]] Operand before_regrouping(const Operand& x) const {
    const Op* op = rewriter_.writer(x);
    return op && regroups_matrices(*op) ? before_regrouping(op->inputs[0]) : x;
  }

  /// Exporters transpose the keys with samples and heads as one axis, which no strides express. This goes around that.
  Operand transposed(const Operand& x) {
    const Op* op = rewriter_.writer(before_regrouping(x));
    if (!op || !transposes_matrices(*op)) return flow_.permute(x, {0, 1, 3, 2});
    return flow_.reshape(before_regrouping(op->inputs[0]), {x.shape[0], x.shape[1], x.shape[3], x.shape[2]});
  }

  [[nodiscard]] bool is_zero(const Operand& x) const {
    return flow_.is_constant_that(x, [](const std::vector<float>& values, const Shape& /*shape*/) {
      return std::ranges::count(values, 0.0F) == std::ssize(values);
    });
  }

  [[nodiscard]] Condition condition(const Operand& x) const {
    const Op* comparison = rewriter_.arithmetic(x, Equal);
    if (!comparison || flow_.scalar_value(comparison->inputs[1]) != 0) return {x};
    const Condition inner = condition(comparison->inputs[0]);
    return {inner.x, !inner.negated};
  }

  /// Whether `op` replaces NaN by 0, which Attention does for a row that is all masked.
  [[nodiscard]] bool is_nan_guard(const Op& op) const {
    if (!is_arithmetic(op, Keep)) return false;
    const Condition kept = condition(op.inputs[1]);
    const Op* test = kept.negated ? nullptr : rewriter_.arithmetic(kept.x, Equal);
    return test && same_value(test->inputs[0], op.inputs[0]) && same_value(test->inputs[1], op.inputs[0]);
  }

  [[nodiscard]] const Op* softmax_of(const Operand& weights) const {
    const Op* op = rewriter_.writer(weights);
    if (!op) return nullptr;
    if (regroups_matrices(*op) || is_nan_guard(*op)) return softmax_of(op->inputs[0]);
    const auto* softmax = std::get_if<Softmax>(&op->operation);
    return softmax && softmax->axis == std::ssize(weights.shape) - 1 ? op : nullptr;
  }

  /// What `op` multiplies or divides by a scalar.
  [[nodiscard]] std::optional<Scaled> scaling(const Op& op) const {
    const bool product = is_arithmetic(op, Mul);
    if (!product && !is_arithmetic(op, Div)) return std::nullopt;
    const int side = product && flow_.scalar_value(op.inputs[0]) ? 1 : 0;
    const std::optional<float> value = flow_.scalar_value(op.inputs[1 - side]);
    if (!value || op.inputs[side].shape != op.outputs[0].shape) return std::nullopt;
    return Scaled{op.inputs[side], product ? *value : 1 / *value};
  }

  /// Repeats the views that lead to `x` on the tensor before any scaling.
  Scaled unscaled(const Operand& x) {
    const Op* op = is_float(x.type) ? rewriter_.writer(x) : nullptr;
    if (!op) return {x};
    if (const std::optional<Scaled> scaled = scaling(*op)) {
      const Scaled inner = unscaled(scaled->x);
      return {inner.x, inner.factor * scaled->factor};
    }
    if (!op->moves() || std::holds_alternative<Concat>(op->movement)) return {x};
    const Scaled inner = unscaled(op->inputs[0]);
    if (inner.x.tensor == op->inputs[0].tensor) return {x};
    return {flow_.move(op->movement, {inner.x}, like(x, x.shape)), inner.factor};
  }

  /// A mask for scores of the shape `from`, as one for the shape `to`. It is not repeated for the outer axes along
  /// which it is the same, as a mask for the windows of an image is for each image.
  Operand regrouped(const Operand& mask, const Sizes& from, const Sizes& to, bool may_repeat) {
    const auto varying = std::ranges::find_if(mask.shape, [](const Size& length) { return length != 1; });
    const Sizes period(from.end() - std::max<std::ptrdiff_t>(mask.shape.end() - varying, 2), from.end());
    Sizes shape(to.end() - 2, to.end());
    while (shape.size() < to.size() && !is_multiple(element_count(shape), element_count(period)))
      shape.insert(shape.begin(), to.rbegin()[std::ssize(shape)]);
    const Size inner = element_count(shape) / shape[0];
    const bool repeats = may_repeat && shape.size() == to.size() && is_multiple(element_count(period), inner);
    if (!repeats && element_count(shape) != element_count(period))
      return flow_.reshape(flow_.broadcast(mask, from), to);
    shape[0] = element_count(period) / inner;
    return flow_.reshape(flow_.broadcast(flow_.reshape(mask, Sizes(varying, mask.shape.end())), period), shape);
  }

  /// `last` says that no arithmetic lies between `x` and the Softmax.
  std::optional<Scores> read_scores(const Operand& x, int depth, bool last) {
    const Op* op = depth < kMostScoreOps && is_float(x.type) ? rewriter_.writer(x) : nullptr;
    if (!op) return std::nullopt;
    if (std::holds_alternative<MatrixProduct>(op->operation)) return Scores{op};
    if (regroups_matrices(*op)) {
      std::optional<Scores> scores = read_scores(op->inputs[0], depth + 1, last);
      if (scores && scores->mask && !is_conversion(*op)) {
        const bool may_repeat = depth == 0 && x.shape == scores->product->outputs[0].shape;
        scores->mask = regrouped(*scores->mask, op->inputs[0].shape, x.shape, may_repeat);
      }
      return scores;
    }
    if (const std::optional<Scaled> scaled = scaling(*op)) {
      std::optional<Scores> scores = read_scores(scaled->x, depth + 1, false);
      if (scores) *scores = {scores->product, scores->scale * scaled->factor, scores->mask, {}, scores->head_scales};
      if (scores && scores->mask) scores->mask = compute_mask(Mul, *scores->mask, flow_.scalar(scaled->factor));
      return scores;
    }
    for (int side = 0; side < 2 && is_arithmetic(*op, Mul); ++side) {
      const Operand& factors = op->inputs[1 - side];
      if (x.shape.size() != 4 || op->inputs[side].shape != x.shape || !channel_values(flow_, factors, x.shape, 1))
        continue;
      std::optional<Scores> scores = read_scores(op->inputs[side], depth + 1, false);
      if (!scores || scores->mask || scores->head_scales || scores->product->outputs[0].shape != x.shape) break;
      scores->head_scales = factors;
      return scores;
    }
    for (int side = 0; side < 2 && is_arithmetic(*op, Add); ++side) {
      if (op->inputs[side].shape != x.shape) continue;
      if (auto scores = read_sum(op->inputs[side], op->inputs[1 - side], depth + 1, last)) return scores;
    }
    return std::nullopt;
  }

  std::optional<Scores> read_sum(const Operand& x, const Operand& addend, int depth, bool last) {
    const Op* visible = rewriter_.arithmetic(x, Keep);
    const Op* hidden = rewriter_.arithmetic(addend, Keep);
    if (visible && hidden) return read_choice(*visible, *hidden, depth, last);
    std::optional<Scores> scores = read_scores(x, depth, false);
    if (!scores || is_zero(addend)) return scores;
    const auto shows = [](float value) { return value == 0; };
    const auto hides = [](float value) { return value <= kHidingAddend; };
    scores->diagonal = scores->mask ? std::nullopt : find_diagonal(flow_, addend, x.shape, shows, hides);
    scores->mask = scores->mask ? compute_mask(Add, *scores->mask, addend) : addend;
    return scores;
  }

  /// The two halves of a Where between the scores and a fill.
  std::optional<Scores> read_choice(const Op& visible, const Op& hidden, int depth, bool last) {
    const Condition shows = condition(visible.inputs[1]);
    const Condition hides = condition(hidden.inputs[1]);
    std::optional<float> fill = flow_.scalar_value(hidden.inputs[0]);
    if (!fill || !same_value(shows.x, hides.x) || shows.negated == hides.negated) return std::nullopt;
    if (visible.inputs[0].shape != visible.outputs[0].shape) return std::nullopt;
    std::optional<Scores> scores = read_scores(visible.inputs[0], depth, false);
    if (!scores) return std::nullopt;
    if (last && !scores->mask && *fill <= kHidingFill) fill = std::min(*fill, std::numeric_limits<float>::lowest());
    if (!(*fill <= kAbsorbingFill)) return std::nullopt;
    const auto is_shown = [negated = shows.negated](float value) { return (value != 0) != negated; };
    scores->diagonal = scores->mask
                           ? std::nullopt
                           : find_diagonal(flow_, shows.x, visible.outputs[0].shape, is_shown, std::not_fn(is_shown));
    const Operand filled = compute_mask(Keep, flow_.scalar(*fill), hidden.inputs[1]);
    scores->mask =
        scores->mask ? compute_mask(Add, compute_mask(Keep, *scores->mask, visible.inputs[1]), filled) : filled;
    return scores;
  }

  Operand compute_mask(Elementwise::Op op, const Operand& a, const Operand& b) {
    return flow_.combine(op, a, b, DataType::Float32);
  }

  const Rewriter& rewriter_;
  Flow& flow_;
};

}  // namespace

void recognize_attention(Flow& flow, const Backend& backend, bool halves) {
  Rewriter::run(flow, [&](const Rewriter& rewriter, const Op& op) -> std::optional<Operand> {
    if (!std::holds_alternative<MatrixProduct>(op.operation)) return std::nullopt;
    std::optional<Operand> result = AttentionMatcher(rewriter).add_attention(op, halves);
    return result && backend.refusal(as_step(flow.ops.back())) ? std::nullopt : result;
  });
}

void separate_heads(Flow& flow) {
  Rewriter::run(flow, [&](const Rewriter& rewriter, const Op& op) -> std::optional<Operand> {
    const Sizes& joined = op.outputs[0].shape;
    if (!std::holds_alternative<Attention>(op.operation) || joined[0] != 1) return std::nullopt;
    const Sizes values = before_joining(rewriter, op.inputs[2]).shape;
    if (values.size() != 4 || values[0] == 1) return std::nullopt;
    Op apart = op;
    for (Operand& x : apart.inputs) {
      x = flow.move(Reshape{}, {before_joining(rewriter, x)}, like(x, {values[0], values[1], x.shape[2], x.shape[3]}));
    }
    return flow.reshape(add_like(flow, std::move(apart), {values[0], values[1], joined[2], joined[3]}), joined);
  });
}

void share_heads(Flow& flow) {
  Rewriter::run(flow, [&](const Rewriter& rewriter, const Op& op) -> std::optional<Operand> {
    if (!std::holds_alternative<Attention>(op.operation)) return std::nullopt;
    const std::optional<Operand> keys = distinct_heads(rewriter, op.inputs[1]);
    const std::optional<Operand> values = distinct_heads(rewriter, op.inputs[2]);
    if (!keys || !values || keys->shape[1] != values->shape[1]) return std::nullopt;
    Op shared = op;
    shared.inputs[1] = *keys;
    shared.inputs[2] = *values;
    return add_like(flow, std::move(shared), op.outputs[0].shape);
  });
}

}  // namespace octile::compiler
