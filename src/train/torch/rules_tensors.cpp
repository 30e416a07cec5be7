// The operators that compute element by element, reduce, or move data.

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/elu.h>
#include <ATen/ops/full.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/hardtanh.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/mish.h>
#include <ATen/ops/pad.h>
#include <ATen/ops/softplus.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/tensors.h"
#include "train/torch/interpreter.h"

namespace octile::train {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Shape all_axes(const at::Tensor& x) {
  Shape axes(x.dim());
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

at::Tensor host_integers(const Shape& shape, const Shape& values) {
  return to_torch(Tensor::from(shape, values), at::kCPU);
}

template <typename Combine>
at::Tensor fold_inputs(const Call& c, const Combine& combine) {
  at::Tensor result = c[0];
  for (std::size_t input = 1; input < c.node.inputs.size(); ++input) result = combine(result, c[input]);
  return result;
}

at::Tensor clip(Call& c) {
  if (c[0].is_floating_point()) return at::hardtanh(c[0], c.number(1, -kInfinity), c.number(2, kInfinity));
  return c.has(1) || c.has(2) ? c[0].clamp(c.optional(1), c.optional(2)) : c[0];
}

at::Tensor hard_sigmoid(Call& c) {
  return at::hardtanh(c[0].mul(c.node.attribute("alpha", 0.2F)).add_(c.node.attribute("beta", 0.5F)), 0, 1);
}

/// The axes are an attribute or, in later opsets, an input.
template <typename Reduce>
at::Tensor reduction(const Call& c, const Reduce& reduce) {
  const Shape axes = c.node.integers("axes", c.integers(1));
  if (axes.empty() && c.node.integer("noop_with_empty_axes", 0) != 0) return c[0];
  return reduce(c[0], axes.empty() ? all_axes(c[0]) : axes, c.node.integer("keepdims", 1) != 0);
}

at::Tensor shape(Call& c) {
  const Shape sizes = c[0].sizes().vec();
  const auto place = [&](std::int64_t index) {
    return sizes.begin() +
           std::clamp<std::int64_t>(index < 0 ? index + std::ssize(sizes) : index, 0, std::ssize(sizes));
  };
  const auto first = place(c.node.integer("start", 0));
  const Shape part(first, std::max(first, place(c.node.integer("end", std::ssize(sizes)))));
  return host_integers({std::ssize(part)}, part);
}

at::Tensor reshape(Call& c) {
  Shape sizes = c.integers(1);
  for (std::int64_t axis = 0; axis < std::ssize(sizes); ++axis) {
    if (sizes[axis] == 0 && c.node.integer("allowzero", 0) == 0) sizes[axis] = c[0].size(axis);
  }
  return c[0].reshape(sizes);
}

at::Tensor flatten(Call& c) {
  const Shape sizes = c[0].sizes().vec();
  const auto cut = sizes.begin() + c.axis(1);
  return c[0].reshape({element_count({sizes.begin(), cut}), element_count({cut, sizes.end()})});
}

at::Tensor transpose(Call& c) {
  const Shape axes = all_axes(c[0]);
  return c[0].permute(c.node.integers("perm", {axes.rbegin(), axes.rend()}));
}

at::Tensor unsqueeze(Call& c) {
  Shape axes = c.integers(1);
  at::Tensor result = c[0];
  for (std::int64_t& axis : axes) axis += axis < 0 ? result.dim() + std::ssize(axes) : 0;
  std::ranges::sort(axes);
  for (const std::int64_t axis : axes) result = result.unsqueeze(axis);
  return result;
}

at::Tensor concat(Call& c) {
  std::vector<at::Tensor> parts(c.node.inputs.size());
  for (std::size_t input = 0; input < parts.size(); ++input) parts[input] = c[input];
  return at::cat(parts, c.axis(0));
}

at::Tensor split(Call& c) {
  const std::int64_t axis = c.axis(0);
  const std::vector<at::Tensor> parts = c.has(1)
                                            ? c[0].split_with_sizes(c.integers(1), axis)
                                            : c[0].split(ceil_div(c[0].size(axis), std::ssize(c.node.outputs)), axis);
  c.later_outputs.assign(parts.begin() + 1, parts.end());
  return parts[0];
}

at::Tensor slice(Call& c) {
  at::Tensor result = c[0];
  const Shape starts = c.integers(1);
  const Shape ends = c.integers(2);
  const Shape axes = c.has(3) ? c.integers(3) : all_axes(result);
  const Shape steps = c.has(4) ? c.integers(4) : Shape(starts.size(), 1);
  for (std::size_t i = 0; i < starts.size(); ++i) {
    // Counted from the other end, position p is -1 - p.
    result = steps[i] > 0 ? result.slice(axes[i], starts[i], ends[i], steps[i])
                          : result.flip(axes[i]).slice(axes[i], -1 - starts[i], -1 - ends[i], -steps[i]);
  }
  return result;
}

at::Tensor positive_indices(const Call& c) { return c[1].to(at::kLong).remainder(c[0].size(c.axis(0))); }

at::Tensor gather(Call& c) {
  const std::int64_t axis = c.axis(0);
  Shape sizes = c[0].sizes().vec();
  const Shape picked = c[1].sizes().vec();
  sizes.insert(sizes.erase(sizes.begin() + axis), picked.begin(), picked.end());
  return c[0].index_select(axis, positive_indices(c).reshape({-1})).reshape(sizes);
}

at::Tensor expand(Call& c) {
  Shape sizes = c.integers(1);
  const at::Tensor x = c[0];
  if (x.dim() > std::ssize(sizes)) sizes.insert(sizes.begin(), x.dim() - std::ssize(sizes), 1);
  for (std::int64_t back = 1; back <= x.dim(); ++back) {
    if (x.size(-back) != 1) sizes[sizes.size() - back] = x.size(-back);
  }
  return x.expand(sizes);
}

at::Tensor pad(Call& c) {
  const std::int64_t rank = c[0].dim();
  const Shape given = c.integers(1);
  const Shape axes = c.has(3) ? c.integers(3) : all_axes(c[0]);
  Shape pads(2 * rank);  // In pairs, from the last axis.
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::int64_t back = rank - 1 - (axes[i] + rank) % rank;
    pads[2 * back] = given[i];
    pads[2 * back + 1] = given[i + axes.size()];
  }
  const std::string mode = c.text("mode", "constant");
  if (mode == "constant") return at::pad(c[0], pads, mode, c.number(2, 0));
  c.require(rank > 2 && std::count(pads.end() - 4, pads.end(), 0) == 4, "such padding of the batch or the channels");
  pads.resize(pads.size() - 4);
  return at::pad(c[0], pads, mode == "edge" ? "replicate" : mode == "wrap" ? "circular" : "reflect");
}

at::Tensor constant_of_shape(Call& c) {
  const at::Tensor value = to_torch(c.node.attribute("value", Tensor(DataType::Float32, {1})), at::kCPU);
  return at::full(c.integers(0), value.item(), value.options());
}

at::Tensor range(Call& c) {
  return at::arange(c.on_host(0).item(), c.on_host(1).item(), c.on_host(2).item(), c.on_host(0).options());
}

at::Tensor depth_to_space(Call& c) {
  const at::Tensor x = c[0];
  const std::int64_t side = c.node.integer("blocksize", 1);
  const at::Tensor blocks = c.text("mode", "DCR") == "DCR"
                                ? x.unflatten(1, {side, side, -1}).permute({0, 3, 4, 1, 5, 2})
                                : x.unflatten(1, {-1, side, side}).permute({0, 1, 4, 2, 5, 3});
  return blocks.flatten(4, 5).flatten(2, 3);
}

at::Tensor space_to_depth(Call& c) {
  const std::int64_t side = c.node.integer("blocksize", 1);
  return c[0].unflatten(3, {-1, side}).unflatten(2, {-1, side}).permute({0, 3, 5, 1, 2, 4}).flatten(1, 3);
}

at::Tensor cumulative_sum(Call& c) {
  c.require(c.node.integer("exclusive", 0) == 0 && c.node.integer("reverse", 0) == 0, "an exclusive or reversed sum");
  return c[0].cumsum(c.integers(1).at(0), c[0].scalar_type());
}

at::Tensor triangle(Call& c) {
  const auto diagonal = static_cast<std::int64_t>(c.number(1, 0));
  return c.node.integer("upper", 1) != 0 ? c[0].triu(diagonal) : c[0].tril(diagonal);
}

}  // namespace

Rules tensor_rules() {
  using T = const at::Tensor&;
  using Axes = const Shape&;
  return {
      {"Abs", [](Call& c) { return c[0].abs(); }},
      {"Add", [](Call& c) { return c[0].add(c[1]); }},
      {"And", [](Call& c) { return c[0].logical_and(c[1]); }},
      {"Cast", [](Call& c) { return c[0].to(torch_type(static_cast<DataType>(c.node.integer("to", 1)))); }},
      {"Ceil", [](Call& c) { return c[0].ceil(); }},
      {"Clip", clip},
      {"Concat", concat},
      {"ConstantOfShape", constant_of_shape},
      {"Cos", [](Call& c) { return c[0].cos(); }},
      {"CumSum", cumulative_sum},
      {"DepthToSpace", depth_to_space},
      {"Div", [](Call& c) { return c[0].is_floating_point() ? c[0].div(c[1]) : c[0].div(c[1], "trunc"); }},
      {"Elu", [](Call& c) { return at::elu(c[0], c.node.attribute("alpha", 1.0F)); }},
      {"Equal", [](Call& c) { return c[0].eq(c[1]); }},
      {"Erf", [](Call& c) { return c[0].erf(); }},
      {"Exp", [](Call& c) { return c[0].exp(); }},
      {"Expand", expand},
      {"Flatten", flatten},
      {"Floor", [](Call& c) { return c[0].floor(); }},
      {"Gather", gather},
      {"GatherElements", [](Call& c) { return c[0].gather(c.axis(0), positive_indices(c)); }},
      {"Gelu", [](Call& c) { return at::gelu(c[0], c.text("approximate", "none")); }},
      {"Greater", [](Call& c) { return c[0].gt(c[1]); }},
      {"GreaterOrEqual", [](Call& c) { return c[0].ge(c[1]); }},
      {"HardSigmoid", hard_sigmoid},
      {"HardSwish", [](Call& c) { return at::hardswish(c[0]); }},
      {"Identity", [](Call& c) { return c[0]; }},
      {"IsNaN", [](Call& c) { return c[0].isnan(); }},
      {"LeakyRelu", [](Call& c) { return at::leaky_relu(c[0], c.node.attribute("alpha", 0.01F)); }},
      {"Less", [](Call& c) { return c[0].lt(c[1]); }},
      {"LessOrEqual", [](Call& c) { return c[0].le(c[1]); }},
      {"Log", [](Call& c) { return c[0].log(); }},
      {"LogSoftmax", [](Call& c) { return c[0].log_softmax(c.axis(-1)); }},
      {"Max", [](Call& c) { return fold_inputs(c, [](T a, T b) { return a.maximum(b); }); }},
      {"Min", [](Call& c) { return fold_inputs(c, [](T a, T b) { return a.minimum(b); }); }},
      {"Mish", [](Call& c) { return at::mish(c[0]); }},
      {"Mul", [](Call& c) { return c[0].mul(c[1]); }},
      {"Neg", [](Call& c) { return c[0].neg(); }},
      {"Not", [](Call& c) { return c[0].logical_not(); }},
      {"Or", [](Call& c) { return c[0].logical_or(c[1]); }},
      {"PRelu", [](Call& c) { return c[0].where(c[0].gt(0), c[0].mul(c[1])); }},
      {"Pad", pad},
      {"Pow", [](Call& c) { return c[0].pow(c[1]).to(c[0].scalar_type()); }},
      {"Range", range},
      {"Reciprocal", [](Call& c) { return c[0].reciprocal(); }},
      {"ReduceL2",
       [](Call& c) { return reduction(c, [](T x, Axes axes, bool keep) { return x.norm(2, axes, keep); }); }},
      {"ReduceMax", [](Call& c) { return reduction(c, [](T x, Axes axes, bool keep) { return x.amax(axes, keep); }); }},
      {"ReduceMean",
       [](Call& c) { return reduction(c, [](T x, Axes axes, bool keep) { return x.mean(axes, keep); }); }},
      {"ReduceMin", [](Call& c) { return reduction(c, [](T x, Axes axes, bool keep) { return x.amin(axes, keep); }); }},
      {"ReduceSum", [](Call& c) { return reduction(c, [](T x, Axes axes, bool keep) { return x.sum(axes, keep); }); }},
      {"Relu", [](Call& c) { return c[0].relu(); }},
      {"Reshape", reshape},
      {"Shape", shape},
      {"Sigmoid", [](Call& c) { return c[0].sigmoid(); }},
      {"Sin", [](Call& c) { return c[0].sin(); }},
      {"Slice", slice},
      {"Softmax", [](Call& c) { return c[0].softmax(c.axis(-1)); }},
      {"Softplus", [](Call& c) { return at::softplus(c[0]); }},
      {"SpaceToDepth", space_to_depth},
      {"Split", split},
      {"Sqrt", [](Call& c) { return c[0].sqrt(); }},
      {"Squeeze", [](Call& c) { return c.has(1) ? c[0].squeeze(c.integers(1)) : c[0].squeeze(); }},
      {"Sub", [](Call& c) { return c[0].sub(c[1]); }},
      {"Sum", [](Call& c) { return fold_inputs(c, [](T a, T b) { return a.add(b); }); }},
      {"Tanh", [](Call& c) { return c[0].tanh(); }},
      {"Tile", [](Call& c) { return c[0].repeat(c.integers(1)); }},
      {"Transpose", transpose},
      {"Trilu", triangle},
      {"Unsqueeze", unsqueeze},
      {"Where", [](Call& c) { return c[1].where(c[0], c[2]); }},
  };
}

}  // namespace octile::train
