// Operators that count, rank, or move elements by index.

#include <algorithm>
#include <numeric>

#include "core/tensors.h"
#include "engine/compiler/rewriter.h"
#include "engine/compiler/rules.h"
#include "graph/edit.h"

namespace octile::compiler {
namespace {

void lower_cumulative_sum(Lowering& lowering) {
  const Node& node = lowering.node();
  require(node.integer("exclusive", 0) == 0 && node.integer("reverse", 0) == 0, "it is exclusive or runs backwards");
  require(lowering.constant(1).size() == 1, "it has several axes");
  const Operand x = lowering.is_real(0) ? lowering.real(0) : lowering.integer(0);
  const int axis = checked_axis(to_integers(lowering.constant(1))[0], x.shape.size());
  const Operand result = lowering.flow().add(
      Scan{axis}, {x}, {.type = lowering.is_real(0) ? DataType::Float32 : lowering.input_type(0), .shape = x.shape});
  if (lowering.is_real(0)) lowering.mark_large(result);
  lowering.define(result);
}

Operand pick(Flow& flow, const Operand& table, const Operand& indices, int axis) {
  return flow.add(Pick{axis}, {indices, table}, like(table, indices.shape));
}

void lower_gather_elements(Lowering& lowering) {
  const Operand table = lowering.stored(0);
  const Operand indices = lowering.integer(1);
  const int axis = checked_axis(lowering.node().integer("axis", 0), table.shape.size());
  require(indices.shape.size() == table.shape.size(), "its indices differ in rank");
  for (int i = 0; i < std::ssize(table.shape); ++i)
    require(i == axis || indices.shape[i] <= table.shape[i], "its indices exceed its input");
  lowering.define(pick(lowering.flow(), table, indices, axis));
}

Operand rank(Flow& flow, const Operand& x, const Ranking& ranking, const Size& count) {
  Operand indices{.type = DataType::Int64, .shape = x.shape};
  indices.shape[ranking.axis] = count;
  return flow.add(ranking, {x}, indices);
}

template <bool kLargest>
void lower_extreme_index(Lowering& lowering) {
  require(lowering.node().integer("select_last_index", 0) == 0, "it takes the last of equal values");
  const Operand x = lowering.stored(0);
  const Operand indices =
      rank(lowering.flow(), x, {checked_axis(lowering.node().integer("axis", 0), x.shape.size()), kLargest}, 1);
  require(element_count(lowering.output().shape) == element_count(indices.shape), "its output has another size");
  lowering.define(lowering.flow().reshape(indices, lowering.output().shape));
}

void lower_top(Lowering& lowering) {
  const Operand x = lowering.real(0);
  const int axis = checked_axis(lowering.node().integer("axis", -1), x.shape.size());
  const Sizes count = lowering.sizes(1);
  require(count.size() == 1 && count[0] > 0 && count[0] <= x.shape[axis], "its count is out of range");
  const Operand indices = rank(lowering.flow(), x, {axis, lowering.node().integer("largest", 1) != 0}, count[0]);
  lowering.define(pick(lowering.flow(), x, indices, axis));
  lowering.define(indices, 1);
}

void lower_tile(Lowering& lowering) {
  Flow& flow = lowering.flow();
  Operand x = lowering.stored(0);
  const Sizes repeats = lowering.sizes(1);
  require(repeats.size() == x.shape.size() && x.shape.size() < kMaxRank, "its repeats do not suit its input");
  for (std::ptrdiff_t axis = 0; axis < std::ssize(repeats); ++axis) {
    if (repeats[axis] == 1) continue;
    require(repeats[axis] > 0, "its output is empty");
    Sizes joined = x.shape;
    joined[axis] *= repeats[axis];
    Sizes apart = x.shape;
    apart.insert(apart.begin() + axis, 1);
    x = flow.reshape(x, apart);
    apart[axis] = repeats[axis];
    x = flow.reshape(flow.broadcast(x, apart), joined);
  }
  lowering.define(x);
}

void lower_triangle(Lowering& lowering) {
  Flow& flow = lowering.flow();
  const Operand x = lowering.stored(0);
  const Sizes diagonal = lowering.node().has_input(1) ? lowering.sizes(1) : Sizes{0};
  require(x.shape.size() >= 2 && diagonal.size() == 1, "its input is not a matrix");
  const Sizes matrix(x.shape.end() - 2, x.shape.end());
  const auto triangle = [upper = lowering.node().integer("upper", 1) != 0](const Shape& at) {
    Tensor kept(DataType::UInt8, {at[0], at[1]});
    for (std::int64_t i = 0; std::uint8_t& keeps : kept.values<std::uint8_t>()) {
      const std::int64_t offset = i % at[1] - i / at[1];
      keeps = upper ? offset >= at[2] : offset <= at[2];
      ++i;
    }
    return kept;
  };
  const Operand kept = flow.computed(matrix, {matrix[0], matrix[1], diagonal[0]}, triangle);
  if (!lowering.is_real(0))
    return lowering.define(flow.integers(Integers::Op::Mul, {lowering.integer(0), kept}, lowering.integer(0).type));
  const bool large = lowering.is_large(x);
  const Operand result =
      flow.combine(Elementwise::Op::Keep, x, kept, large ? DataType::Float32 : lowering.float_type());
  if (large) lowering.mark_large(result);
  lowering.define(result);
}

/// Where the coordinates start, if they count up along `axis` of their shape, less its last axis, and only along that.
std::optional<std::int64_t> first_coordinate(Flow& flow, Operand x, int axis) {
  const Sizes box(x.shape.begin(), x.shape.end() - 1);
  const Op* op = flow.recent_writer(x);
  if (op && std::holds_alternative<Reshape>(op->movement) && op->inputs[0].shape == box) x = op->inputs[0];
  if (op = flow.recent_writer(x); op && is_broadcast(*op) && x.shape == box) x = op->inputs[0];
  if (!flow.is_constant(x)) return std::nullopt;
  const std::int64_t own_axis = axis - std::max<std::int64_t>(std::ssize(box) - std::ssize(x.shape), 0);
  if ((own_axis < 0 ? 1 : x.shape[own_axis]) != box[axis]) return std::nullopt;
  const Tensor& sample =
      flow.constants.contains(x.tensor) ? flow.constants.at(x.tensor) : flow.recipes.at(x.tensor).sample;
  const std::int64_t first = to_integers(sample)[0];
  const auto counts_up = [=](const std::vector<float>& values, const Shape& shape) {
    const std::int64_t length = own_axis < 0 ? 1 : shape[own_axis];
    const std::int64_t inner = own_axis < 0 ? 1 : dense_strides(shape)[own_axis];
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      if (values[i] != static_cast<float>(first + i / inner % length)) return false;
    }
    return first >= 0 && first + length <= 1 << 24;  // Such floats are exact.
  };
  return flow.is_constant_that(x, counts_up) ? std::optional(first) : std::nullopt;
}

/// The corner of the box that `indices` list in order. Exporters spell slice assignment so, and for a large tensor the
/// list is too long to be folded into a constant.
std::optional<Sizes> assigned_corner(Flow& flow, const Operand& indices, const Sizes& whole, const Sizes& updates) {
  const Op* joined = flow.recent_writer(indices);
  const auto* concat = joined ? std::get_if<Concat>(&joined->movement) : nullptr;
  const int depth = static_cast<int>(indices.shape.size()) - 1;
  if (!concat || concat->axis != depth || std::ssize(joined->inputs) != depth || indices.shape.back() != depth ||
      std::ssize(whole) < depth)
    return std::nullopt;
  Sizes box = whole;
  std::copy_n(indices.shape.begin(), depth, box.begin());
  if (box != updates) return std::nullopt;
  Sizes corner(whole.size(), 0);
  for (int axis = 0; axis < depth; ++axis) {
    const std::optional<std::int64_t> first = first_coordinate(flow, joined->inputs[axis], axis);
    if (!first || *first + box[axis] > whole[axis]) return std::nullopt;
    corner[axis] = *first;
  }
  return corner;
}

/// `x` with `updates` from `corner` on. They have the same lengths before `axis`.
Operand assigned(Flow& flow, const Operand& x, const Operand& updates, const Sizes& corner, int axis, DataType type) {
  if (axis == std::ssize(x.shape)) return updates;
  const auto part = [&](const Size& first, const Size& length) {
    Sizes starts(x.shape.size(), 0);
    Sizes shape = x.shape;
    starts[axis] = first;
    shape[axis] = length;
    return flow.slice(x, starts, Sizes(shape.size(), 1), shape);
  };
  const Size end = corner[axis] + updates.shape[axis];
  std::vector parts{assigned(flow, part(corner[axis], updates.shape[axis]), updates, corner, axis + 1, type)};
  if (corner[axis] > 0) parts.insert(parts.begin(), part(0, corner[axis]));
  if (x.shape[axis] > end) parts.push_back(part(end, x.shape[axis] - end));
  return parts.size() == 1 ? parts[0] : flow.move(Concat{axis}, parts, {.type = type, .shape = x.shape});
}

/// With constant indices, each row of the result comes from a known row of the data or of the updates.
void lower_scatter(Lowering& lowering) {
  require(lowering.node().attribute<std::string>("reduction", "none") == "none", "it adds to or merges with its input");
  Flow& flow = lowering.flow();
  const Operand x = lowering.real(0);
  const Operand updates = lowering.real(2);
  const DataType type = lowering.is_large(x) || lowering.is_large(updates) ? DataType::Float32 : lowering.float_type();
  if (!lowering.varying(1) && !lowering.model().graph.constant(lowering.node().inputs[1])) {
    if (const auto corner = assigned_corner(flow, lowering.integer(1), x.shape, updates.shape))
      return lowering.define(assigned(flow, x, updates, *corner, 0, type));
  }
  lowering.require_constant(1);
  const std::int64_t depth = lowering.input_shape(1).empty() ? 0 : lowering.input_shape(1).back().fixed();
  require(depth > 0 && depth <= std::ssize(x.shape), "its indices do not suit its input");
  const Sizes lengths(x.shape.begin(), x.shape.begin() + depth);
  const Size rows = element_count(lengths);
  const Size inner = dense_strides(x.shape)[depth - 1];
  const Size count = element_count(lowering.input_shape(1)) / depth;
  require(element_count(updates.shape) == count * inner, "its updates do not suit its indices");
  const Operand sources = lowering.derived(1, {rows}, lengths, [](const Tensor& indices, const Shape& at) {
    Shape from(element_count(at));
    std::iota(from.begin(), from.end(), 0);
    const Shape targets = to_integers(flat_positions(indices, at));
    for (std::int64_t next = std::ssize(from); const std::int64_t target : targets) {
      if (target >= std::ssize(from)) fail_input("An index of a ScatterND is out of range. Check the inputs' shapes.");
      from[target] = next++;
    }
    return integer_list(from);
  });
  const Operand both = flow.move(Concat{0}, {flow.reshape(x, {rows, inner}), flow.reshape(updates, {count, inner})},
                                 {.type = type, .shape = {rows + count, inner}});
  lowering.define(flow.reshape(gather(flow, both, 0, sources), x.shape));
}

constexpr std::array kIndexingRules{
    Rule{"ArgMax", lower_extreme_index<true>},
    Rule{"ArgMin", lower_extreme_index<false>},
    Rule{"CumSum", lower_cumulative_sum},
    Rule{"GatherElements", lower_gather_elements},
    Rule{"ScatterND", lower_scatter},
    Rule{"Tile", lower_tile},
    Rule{"TopK", lower_top},
    Rule{"Trilu", lower_triangle},
};

}  // namespace

std::span<const Rule> indexing_rules() { return kIndexingRules; }

}  // namespace octile::compiler
