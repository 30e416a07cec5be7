// Models regroup pixels into patches or windows by Reshapes and Transposes in turn, and each Reshape that joins axes
// may need a copy. Seen as splitting the first tensor's axes into factors and ordering those, they all need one.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "core/tensors.h"
#include "engine/compiler/passes.h"
#include "engine/compiler/rewriter.h"

namespace octile::compiler {
namespace {

constexpr std::size_t kMostMovements = 12;

/// A part of one of the first tensor's axes.
struct Factor {
  Size length = 1;
  Size stride = 1;  ///< In that tensor, were it dense.
};

/// Those of a tensor in row-major order, and the number of them in each of its axes.
struct AxisFactors {
  std::vector<Factor> all;
  std::vector<std::ptrdiff_t> counts;
};

const Select* as_transposition(const Op& op) {
  const auto* select = std::get_if<Select>(&op.movement);
  const Sizes& from = op.inputs[0].shape;
  if (!select || select->axes.size() != from.size()) return nullptr;
  for (std::size_t axis = 0; const int source : select->axes) {
    if (source < 0 || std::ranges::count(select->axes, source) > 1 || op.outputs[0].shape[axis++] != from[source])
      return nullptr;
  }
  return select;
}

bool only_shuffles(const Op& op) {
  return (std::holds_alternative<Reshape>(op.movement) || as_transposition(op)) &&
         same_format(op.inputs[0], op.outputs[0]);
}

/// From `last` backwards.
std::vector<const Op*> shuffles_up_to(const Rewriter& rewriter, const Op* last) {
  std::vector<const Op*> movements;
  for (const Op* op = last; op && only_shuffles(*op) && movements.size() < kMostMovements;
       op = rewriter.private_writer(op->inputs[0]))
    movements.push_back(op);
  return movements;
}

Operand shuffled_again(Flow& flow, Operand x, const std::vector<const Op*>& movements) {
  for (const Op* movement : std::views::reverse(movements))
    x = flow.move(movement->movement, {x}, like(x, movement->outputs[0].shape));
  return x;
}

/// Nothing if an axis of `shape` would end inside a factor without dividing it.
std::optional<AxisFactors> regrouped(std::vector<Factor> all, const Sizes& shape) {
  AxisFactors result;
  auto next = all.begin();
  for (Size left : shape) {
    for (result.counts.push_back(0); left != 1; ++result.counts.back()) {
      const Size taken = is_multiple(left, next->length) ? next->length : left;
      if (!is_multiple(next->length, taken)) return std::nullopt;
      next->length /= taken;
      result.all.push_back({taken, next->stride * next->length});
      left /= taken;
      if (next->length == 1) ++next;
    }
  }
  return result;
}

AxisFactors transposed(const AxisFactors& factors, const std::vector<int>& order) {
  AxisFactors result;
  for (const int axis : order) {
    const auto first = factors.all.begin() + std::reduce(factors.counts.begin(), factors.counts.begin() + axis);
    result.all.insert(result.all.end(), first, first + factors.counts[axis]);
    result.counts.push_back(factors.counts[axis]);
  }
  return result;
}

/// `movements` run from the last to the first.
std::optional<Operand> shuffle_at_once(Flow& flow, const std::vector<const Op*>& movements) {
  const Operand& x = movements.back()->inputs[0];
  std::optional<AxisFactors> factors = regrouped({{element_count(x.shape), 1}}, x.shape);
  for (const Op* op : std::views::reverse(movements)) {
    if (!factors) return std::nullopt;
    const Select* select = as_transposition(*op);
    factors = select ? transposed(*factors, select->axes) : regrouped(factors->all, op->outputs[0].shape);
  }
  if (!factors || factors->all.empty() || factors->all.size() > kMaxRank) return std::nullopt;
  Sizes split(factors->all.size());
  std::vector<int> order;
  for (const Factor& factor : factors->all) {
    const auto is_outer = [&](const Factor& other) {
      return other.stride != factor.stride && is_multiple(other.stride, factor.stride);
    };
    order.push_back(static_cast<int>(std::ranges::count_if(factors->all, is_outer)));
    split[order.back()] = factor.length;
  }
  return flow.reshape(flow.permute(flow.reshape(x, split), order), movements.front()->outputs[0].shape);
}

}  // namespace

void hoist_activations(Flow& flow) {
  Rewriter::run(flow, [&](const Rewriter& rewriter, const Op& op) -> std::optional<Operand> {
    const Activation* activation = op.lone_activation();
    if (!activation || !is_float(op.inputs[0].type)) return std::nullopt;
    const std::vector<const Op*> movements = shuffles_up_to(rewriter, rewriter.private_writer(op.inputs[0]));
    const Op* source = movements.empty() ? nullptr : rewriter.private_writer(movements.back()->inputs[0]);
    if (!source || !std::holds_alternative<Convolution>(source->operation)) return std::nullopt;
    const Operand& x = source->outputs[0];
    return shuffled_again(flow, flow.add(op.operation, {x}, like(op.outputs[0], x.shape)), movements);
  });
}

void hoist_factors(Flow& flow) {
  Rewriter::run(flow, [&](const Rewriter& rewriter, const Op& op) -> std::optional<Operand> {
    const bool scales = is_arithmetic(op, Elementwise::Op::Mul) || is_arithmetic(op, Elementwise::Op::Div);
    const Operand& x = op.inputs[0];
    const std::optional<float> factor = scales ? flow.scalar_value(op.inputs[1]) : std::nullopt;
    if (!factor || !std::isnormal(*factor) || x.type != DataType::Float32 || x.shape != op.outputs[0].shape)
      return std::nullopt;
    const std::vector<const Op*> movements = shuffles_up_to(rewriter, rewriter.private_writer(x));
    const Op* source = rewriter.private_writer(movements.empty() ? x : movements.back()->inputs[0]);
    if (!source || !std::holds_alternative<MatrixProduct>(source->operation) ||
        source->inputs[0].shape[3].typical() >= source->outputs[0].shape[3].typical())
      return std::nullopt;
    Op product = *source;
    product.inputs[0] = flow.combine(op.elementwise()->op, product.inputs[0], flow.scalar(*factor), DataType::Float32);
    product.outputs[0] = like(op.outputs[0], {});
    return shuffled_again(flow, add_like(flow, std::move(product), source->outputs[0].shape), movements);
  });
}

void merge_shuffles(Flow& flow) {
  Rewriter::run(flow, [&](const Rewriter& rewriter, const Op& last) -> std::optional<Operand> {
    const std::vector<const Op*> movements = shuffles_up_to(rewriter, &last);
    const auto transposes = [](const Op* op) { return as_transposition(*op) != nullptr; };
    const auto after = std::ranges::find_if(movements, transposes);
    const auto between = std::find_if_not(after, movements.end(), transposes);
    return std::any_of(between, movements.end(), transposes) ? shuffle_at_once(flow, movements) : std::nullopt;
  });
}

}  // namespace octile::compiler
