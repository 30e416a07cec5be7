// Operators that only move elements. Their results keep the format of their inputs, so an 8-bit tensor stays one.

#include <algorithm>
#include <numeric>

#include "core/tensors.h"
#include "engine/compiler/rules.h"
#include "graph/edit.h"

namespace octile::compiler {
namespace {

std::vector<int> in_order(std::size_t rank) {
  std::vector<int> axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

void define_reshaped(Lowering& lowering, const Operand& x) {
  const Sizes& shape = lowering.output().shape;
  require(element_count(shape) == element_count(x.shape), "it cannot make {} out of {}", shape_text(shape),
          shape_text(x.shape));
  lowering.define(lowering.flow().reshape(x, shape));
}

void lower_reshape(Lowering& lowering) {
  if (lowering.node().has_input(1)) lowering.require_constant(1);
  define_reshaped(lowering, lowering.stored(0));
}

void lower_transpose(Lowering& lowering) {
  const Operand x = lowering.stored(0);
  const std::vector<int> all = in_order(x.shape.size());
  const std::vector<std::int64_t> perm = lowering.node().integers("perm", {all.rbegin(), all.rend()});
  require(std::ranges::is_permutation(perm, all), "its permutation does not suit its input");
  lowering.define(lowering.flow().permute(x, {perm.begin(), perm.end()}));
}

void lower_expand(Lowering& lowering) {
  const Operand x = lowering.stored(0);
  const std::optional<Sizes> shape = broadcast_shape(x.shape, lowering.sizes(1));
  require(shape == lowering.output().shape, "its input does not broadcast");
  lowering.define(lowering.flow().broadcast(x, *shape));
}

Shape progression(std::int64_t first, std::int64_t step, std::int64_t count) {
  Shape positions(count);
  for (std::int64_t i = 0; i < count; ++i) positions[i] = first + i * step;
  return positions;
}

/// As a view, unless it runs backwards.
Operand take_range(Flow& flow, const Operand& x, int axis, const SliceRange& range) {
  require(range.count > 0, "its output is empty");
  if (range.step <= 0 && range.count != 1) {
    const auto list = [step = range.step](const Shape& at) { return integer_list(progression(at[0], step, at[1])); };
    return gather(flow, x, axis, flow.computed({range.count}, {range.first, range.count}, list));
  }
  Sizes starts(x.shape.size(), 0);
  Sizes steps(x.shape.size(), 1);
  Sizes shape = x.shape;
  starts[axis] = range.first;
  steps[axis] = range.count == 1 ? 1 : range.step;
  shape[axis] = range.count;
  return flow.slice(x, starts, steps, shape);
}

/// Takes the positions in a constant along one axis: as a view if they are fixed and ascend evenly.
Operand take(Flow& flow, const Operand& x, int axis, const Operand& list) {
  const auto fixed = flow.constants.find(list.tensor);
  if (fixed == flow.constants.end()) return gather(flow, x, axis, list);
  const Shape positions = to_integers(fixed->second);
  const std::int64_t step = positions.size() > 1 ? positions[1] - positions[0] : 1;
  const auto uneven = [&](std::int64_t a, std::int64_t b) { return b - a != step; };
  if (step <= 0 || std::ranges::adjacent_find(positions, uneven) != positions.end()) return gather(flow, x, axis, list);
  return take_range(flow, x, axis, {positions[0], step, positions.size()});
}

void lower_slice(Lowering& lowering) {
  Operand x = lowering.stored(0);
  const Sizes starts = lowering.sizes(1);
  const Sizes ends = lowering.sizes(2);
  const Shape axes =
      lowering.node().has_input(3) ? to_integers(lowering.constant(3)) : progression(0, 1, std::ssize(starts));
  const Shape steps = lowering.node().has_input(4) ? to_integers(lowering.constant(4)) : Shape(starts.size(), 1);
  require(ends.size() == starts.size() && axes.size() == starts.size() && steps.size() == starts.size(),
          "its bounds differ in length");
  for (std::size_t i = 0; i < starts.size(); ++i) {
    const int axis = checked_axis(axes[i], x.shape.size());
    require(steps[i] != 0, "its step is 0");
    x = take_range(lowering.flow(), x, axis, slice_range(starts[i], ends[i], steps[i], x.shape[axis]));
  }
  lowering.define(x);
}

void lower_split(Lowering& lowering) {
  const Node& node = lowering.node();
  if (node.has_input(1)) lowering.require_constant(1);
  const Operand x = lowering.stored(0);
  const int axis = checked_axis(node.integer("axis", 0), x.shape.size());
  Size start = 0;
  for (std::size_t i = 0; i < node.outputs.size(); ++i) {
    const Sizes& shape = lowering.output(i).shape;
    require(shape.size() == x.shape.size() && start + shape[axis] <= x.shape[axis], "its parts exceed its input");
    lowering.define(take_range(lowering.flow(), x, axis, {start, 1, shape[axis]}), i);
    start += shape[axis];
  }
}

/// For a constant second input that indexes axes of these lengths.
Operand constant_positions(Lowering& lowering, const Sizes& lengths) {
  const Size count = element_count(lowering.input_shape(1)) / lengths.size();
  Operand positions = lowering.derived(1, {count}, lengths, flat_positions);
  const auto fixed = lowering.flow().constants.find(positions.tensor);
  require(
      fixed == lowering.flow().constants.end() || std::ranges::max(to_integers(fixed->second)) < element_count(lengths),
      "one of its indices is out of range");
  return positions;
}

void lower_gather(Lowering& lowering) {
  Flow& flow = lowering.flow();
  const Operand x = lowering.stored(0);
  const int axis = checked_axis(lowering.node().integer("axis", 0), x.shape.size());
  const Operand indices = lowering.indices(1);
  if (!lowering.weights(1) && !lowering.varying(1)) return define_reshaped(lowering, gather(flow, x, axis, indices));
  if (indices.shape[0] != 1 || (lowering.varying(1) && !lowering.varying(1)->elements))
    return define_reshaped(lowering, take(flow, x, axis, constant_positions(lowering, {x.shape[axis]})));
  const Size index = lowering.sizes(1)[0];
  require(index >= -x.shape[axis] && index < x.shape[axis], "its index {} is out of range", index.text());
  define_reshaped(lowering, take_range(flow, x, axis, {index < 0 ? index + x.shape[axis] : index, 1, 1}));
}

void lower_gather_nd(Lowering& lowering) {
  const Operand x = lowering.stored(0);
  lowering.require_constant(1);
  const std::int64_t depth = lowering.input_shape(1).empty() ? 0 : lowering.input_shape(1).back().fixed();
  require(lowering.node().integer("batch_dims", 0) == 0, "it has batch axes");
  require(depth > 0 && depth <= std::ssize(x.shape), "its indices do not suit its input");
  const Operand positions = constant_positions(lowering, {x.shape.begin(), x.shape.begin() + depth});
  const Size inner = dense_strides(x.shape)[depth - 1];
  Flow& flow = lowering.flow();
  define_reshaped(lowering, take(flow, flow.reshape(x, {element_count(x.shape) / inner, inner}), 0, positions));
}

Operand concatenate(Lowering& lowering, const std::vector<Operand>& parts, int axis) {
  Operand result = like(parts[0], parts[0].shape);
  Size length = 0;
  for (const Operand& part : parts) {
    require(part.shape.size() == result.shape.size(), "its inputs differ in rank");
    result.shape[axis] = part.shape[axis];
    require(part.shape == result.shape, "its inputs differ in shape");
    length += part.shape[axis];
    if (!same_format(part, parts[0])) result = {.type = lowering.float_type(), .shape = result.shape};
  }
  result.shape[axis] = length;
  return parts.size() == 1 ? parts[0] : lowering.flow().move(Concat{axis}, parts, result);
}

void lower_concat(Lowering& lowering) {
  std::vector<Operand> parts{lowering.stored(0)};
  for (std::size_t i = 1; i < lowering.node().inputs.size(); ++i) {
    parts.push_back(lowering.stored(i));
    require(lowering.is_real(i) || parts[i].type == parts[0].type, "its inputs differ in type");
    if (!lowering.is_real(i)) parts[i].grid = parts[0].grid;
  }
  lowering.define(
      concatenate(lowering, parts, checked_axis(lowering.node().integer("axis", 0), parts[0].shape.size())));
}

/// The constant that a Pad fills in, in the format of `x` where that can hold it.
Operand padding_value(Lowering& lowering, const Operand& x) {
  if (is_wide_integer(x.type)) {
    const Shape given = lowering.node().has_input(2) ? to_integers(lowering.constant(2)) : Shape();
    return lowering.flow().constant(cast(Tensor::from<std::int64_t>({}, {given.empty() ? 0 : given[0]}), x.type));
  }
  const std::vector<float> given =
      lowering.node().has_input(2) ? to_floats(lowering.constant(2)) : std::vector<float>();
  float value = given.empty() ? 0 : given[0];
  if (lowering.is_real(0) && (!is_8bit(x.type) || value != 0)) return lowering.flow().scalar(value);
  if (lowering.is_real(0)) value = static_cast<float>(x.grid.zero_point);
  return lowering.flow().constant(cast(Tensor::from<float>({}, {value}), x.type), x.grid);
}

/// A mirrored or repeated border that starts at `first`, outside the input.
Operand copied_border(Flow& flow, const Operand& x, int axis, bool reflect, const Size& first, const Size& count) {
  const Size& length = x.shape[axis];
  require(!reflect || count < length, "it reflects more than its input");
  const int inward = reflect ? 1 : 0;
  if (count == 1) return take_range(flow, x, axis, {first < 0 ? inward : length - 1 - inward, 1, 1});
  const auto list = [reflect](const Shape& at) {
    Shape positions = progression(at[0], 1, at[1]);
    for (std::int64_t& position : positions) {
      const std::int64_t edge = std::clamp<std::int64_t>(position, 0, at[2] - 1);
      position = reflect ? 2 * edge - position : edge;
    }
    return integer_list(positions);
  };
  return gather(flow, x, axis, flow.computed({count}, {first, count, length}, list));
}

void lower_pad(Lowering& lowering) {
  const auto mode = lowering.node().attribute<std::string>("mode", "constant");
  require(mode == "constant" || mode == "reflect" || mode == "edge", "the engine has no '{}' padding", mode);
  Operand x = lowering.stored(0);
  const Sizes pads = lowering.sizes(1);
  const Shape axes =
      lowering.node().has_input(3) ? to_integers(lowering.constant(3)) : progression(0, 1, std::ssize(x.shape));
  require(pads.size() == 2 * axes.size(), "its pads do not suit its input");
  require(std::ranges::all_of(pads, [](const Size& pad) { return pad >= 0; }), "it crops");
  require(lowering.output().shape.size() == x.shape.size(), "its output differs in rank");
  Flow& flow = lowering.flow();
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const int axis = checked_axis(axes[i], x.shape.size());
    const auto border = [&](const Size& first, const Size& count) {
      if (mode != "constant") return copied_border(flow, x, axis, mode == "reflect", first, count);
      Sizes shape = x.shape;
      shape[axis] = count;
      return flow.broadcast(padding_value(lowering, x), shape);
    };
    std::vector<Operand> parts;
    if (pads[i] > 0) parts.push_back(border(-pads[i], pads[i]));
    parts.push_back(x);
    if (const Size& after = pads[axes.size() + i]; after > 0) parts.push_back(border(x.shape[axis], after));
    x = concatenate(lowering, parts, axis);
  }
  lowering.define(x);
}

void define_shuffled(Lowering& lowering, const Operand& x, const Sizes& split, const std::vector<int>& order) {
  require(element_count(split) == element_count(x.shape), "its block size does not divide its input");
  define_reshaped(lowering, lowering.flow().permute(lowering.flow().reshape(x, split), order));
}

std::int64_t block_size(const Lowering& lowering, const Operand& x) {
  const std::int64_t block = lowering.node().integer("blocksize", 0);
  require(x.shape.size() == 4 && block > 0 && block <= element_count(x.shape),
          "its block size does not suit its input");
  return block;
}

void lower_depth_to_space(Lowering& lowering) {
  const Operand x = lowering.stored(0);
  const std::int64_t block = block_size(lowering, x);
  const Size channels = x.shape[1] / block / block;
  if (lowering.node().attribute<std::string>("mode", "DCR") == "DCR") {
    define_shuffled(lowering, x, {x.shape[0], block, block, channels, x.shape[2], x.shape[3]}, {0, 3, 4, 1, 5, 2});
  } else {
    define_shuffled(lowering, x, {x.shape[0], channels, block, block, x.shape[2], x.shape[3]}, {0, 1, 4, 2, 5, 3});
  }
}

void lower_space_to_depth(Lowering& lowering) {
  const Operand x = lowering.stored(0);
  const std::int64_t block = block_size(lowering, x);
  const Sizes split{x.shape[0], x.shape[1], x.shape[2] / block, block, x.shape[3] / block, block};
  define_shuffled(lowering, x, split, {0, 3, 5, 1, 2, 4});
}

constexpr std::array kMovementRules{
    Rule{"Concat", lower_concat},
    Rule{"DepthToSpace", lower_depth_to_space},
    Rule{"Expand", lower_expand},
    Rule{"Flatten", lower_reshape},
    Rule{"Gather", lower_gather},
    Rule{"GatherND", lower_gather_nd},
    Rule{"Identity", lower_reshape},
    Rule{"Pad", lower_pad},
    Rule{"Reshape", lower_reshape},
    Rule{"Slice", lower_slice},
    Rule{"SpaceToDepth", lower_space_to_depth},
    Rule{"Split", lower_split},
    Rule{"Squeeze", lower_reshape},
    Rule{"Transpose", lower_transpose},
    Rule{"Unsqueeze", lower_reshape},
};

}  // namespace

Operand gather(Flow& flow, const Operand& x, int axis, const Operand& indices) {
  const Size inner = dense_strides(x.shape)[axis];
  const Size outer = element_count(x.shape) / inner / x.shape[axis];
  const Operand rows = flow.reshape(x, {outer, x.shape[axis], inner});
  Sizes shape = x.shape;
  shape[axis] = indices.shape[0];
  const Operand result = like(x, {outer, shape[axis], inner});
  if (!is_wide_integer(x.type)) return flow.reshape(flow.add(Gather{}, {rows, indices}, result), shape);
  const Operand places = flow.broadcast(flow.reshape(indices, {shape[axis], 1}), result.shape);
  return flow.reshape(flow.add(Pick{1}, {places, rows}, result), shape);
}

Tensor flat_positions(const Tensor& indices, const Shape& shape) {
  Shape positions(indices.size() / std::ssize(shape));
  const std::int64_t past_the_end = element_count(shape);
  for (std::size_t i = 0; const std::int64_t index : to_integers(indices)) {
    const std::int64_t length = shape[i % shape.size()];
    std::int64_t& position = positions[i++ / shape.size()];
    const bool inside = position < past_the_end && index >= -length && index < length;
    position = inside ? position * length + (index < 0 ? index + length : index) : past_the_end;
  }
  return integer_list(positions);
}

std::span<const Rule> movement_rules() { return kMovementRules; }

}  // namespace octile::compiler
