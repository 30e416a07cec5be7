#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/inference.h"
#include "graph/sizes/rules.h"

namespace octile {
namespace {

/// For what ONNX's rule lets pass, but no runtime would.
void expect(bool condition) {
  if (!condition) throw MustBeFixed{};
}

void equate(const Size& a, const Size& b) {
  expect(a.sample() == b.sample());
  if (a != b) throw MustBeEqual{a, b};
}

std::size_t axis_from_front(std::int64_t axis, const Sizes& shape) {
  expect(axis >= -std::ssize(shape) && axis < std::ssize(shape));
  return axis < 0 ? axis + shape.size() : axis;
}

/// Those that `input` lists, or else the first `count`.
Shape listed_axes(const SizedNode& node, std::size_t input, std::size_t count) {
  Shape axes(count);
  std::iota(axes.begin(), axes.end(), 0);
  if (node.has_input(input)) axes = fixed_shape(node.elements(input));
  expect(axes.size() == count);
  return axes;
}

Sizes broadcast_sizes(Sizes a, const Sizes& b) {
  if (a.size() < b.size()) a.insert(a.begin(), b.size() - a.size(), 1);
  for (auto own = a.end() - std::ssize(b); const Size& other : b) {
    if (*own == 1) {
      *own = other;
    } else if (other != 1 && own->sample() == other.sample()) {
      equate(*own, other);
    } else if (other != 1) {
      equate(own->sample() == 1 ? *own : other, 1);
    }
    ++own;
  }
  return a;
}

Sizes unchanged_sizes(const SizedNode& node) { return node.inputs[0].shape; }

Sizes combined_sizes(const SizedNode& node) {
  Sizes shape;
  for (const SizedInput& input : node.inputs) shape = broadcast_sizes(shape, input.shape);
  return shape;
}

Sizes product_sizes(const SizedNode& node) {
  const Sizes& left = node.inputs[0].shape;
  const Sizes& right = node.inputs[1].shape;
  expect(!left.empty() && !right.empty());
  equate(left.back(), right.rbegin()[right.size() > 1 ? 1 : 0]);
  const auto batch = [](const Sizes& x) { return x.size() < 2 ? Sizes() : Sizes(x.begin(), x.end() - 2); };
  Sizes shape = broadcast_sizes(batch(left), batch(right));
  if (left.size() > 1) shape.push_back(left.rbegin()[1]);
  if (right.size() > 1) shape.push_back(right.back());
  return shape;
}

Sizes window_sizes(const SizedNode& sized) {
  const Node& node = sized.node;
  Sizes shape = sized.inputs[0].shape;
  const Shape& sampled = sized.sampled_outputs[0];
  expect(shape.size() > 2 && sampled.size() == shape.size());
  const std::size_t rank = shape.size() - 2;
  Shape kernel = node.integers("kernel_shape");
  if (is_one_of(node, {"Conv", "ConvInteger", "ConvTranspose"})) {
    kernel = fixed_shape(sized.inputs[1].shape);
    expect(kernel.size() == shape.size());
    kernel.erase(kernel.begin(), kernel.begin() + 2);
    equate(shape[1], shape[1].sample());
    shape[1] = sampled[1];
  }
  const Shape strides = node.integers("strides", Shape(rank, 1));
  const Shape dilations = node.integers("dilations", Shape(rank, 1));
  const Shape pads = node.integers("pads", Shape(2 * rank));
  const Shape extra = node.integers("output_padding", Shape(rank));
  expect(kernel.size() == rank && strides.size() == rank && dilations.size() == rank && pads.size() == 2 * rank &&
         extra.size() == rank && std::ranges::min(strides) > 0);
  const bool same = node.attribute<std::string>("auto_pad", "").starts_with("SAME");
  for (std::size_t i = 0; i < rank; ++i) {
    Size& length = shape[2 + i];
    const Size overhang = Size(kernel[i] - 1) * dilations[i] + 1 - pads[i] - pads[rank + i];
    if (length.is_fixed() || node.attributes.contains("output_shape")) {
      length = sampled[2 + i];
    } else if (node.is("ConvTranspose")) {
      length = same ? length * strides[i] : (length - 1) * strides[i] + extra[i] + overhang;
    } else if (same || node.integer("ceil_mode", 0) == 0) {
      expect(same || length >= overhang);
      length = same ? ceil_div(length, strides[i]) : (length - overhang) / strides[i] + 1;
    } else {
      const Size last = ceil_div(length - overhang, strides[i]);
      length = last * strides[i] < length + pads[i] ? last + 1 : last;
    }
  }
  return shape;
}

Sizes concatenated_sizes(const SizedNode& node) {
  Sizes shape = node.inputs[0].shape;
  const std::size_t along = axis_from_front(node.node.integer("axis", 0), shape);
  for (const SizedInput& part : std::span(node.inputs).subspan(1)) {
    expect(part.shape.size() == shape.size());
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (axis != along) equate(shape[axis], part.shape[axis]);
    }
    shape[along] += part.shape[along];
  }
  return shape;
}

Sizes reshaped_sizes(const SizedNode& node) {
  const Sizes& from = node.inputs[0].shape;
  Sizes shape = node.elements(1);
  Size* open = nullptr;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 0) continue;
    if (shape[axis].fixed() < 0) {
      *(open = &shape[axis]) = 1;
    } else if (node.node.integer("allowzero", 0) == 0) {
      shape[axis] = from[axis_from_front(static_cast<std::int64_t>(axis), from)];
    }
  }
  if (open) {
    expect(element_count(shape) > 0);
    *open = element_count(from) / element_count(shape);
  }
  equate(element_count(from), element_count(shape));
  return shape;
}

Sizes flattened_sizes(const SizedNode& node) {
  const Sizes& from = node.inputs[0].shape;
  const std::int64_t axis = node.node.integer("axis", 1);
  const auto cut = axis == std::ssize(from) ? from.end() : from.begin() + axis_from_front(axis, from);
  return {element_count(Sizes(from.begin(), cut)), element_count(Sizes(cut, from.end()))};
}

Sizes sliced_sizes(const SizedNode& node) {
  Sizes shape;
  for (const SliceRange& range : slice_ranges(node)) shape.push_back(range.count);
  return shape;
}

Sizes expanded_sizes(const SizedNode& node) { return broadcast_sizes(node.inputs[0].shape, node.elements(1)); }

Sizes filled_sizes(const SizedNode& node) { return node.elements(0); }

Sizes gathered_sizes(const SizedNode& node) {
  const Sizes& data = node.inputs[0].shape;
  Sizes shape = node.inputs[1].shape;
  expect(!shape.empty());
  const std::int64_t used = node.node.integer("batch_dims", 0) + fixed_shape({shape.back()})[0];
  expect(used >= 0 && used <= std::ssize(data));
  shape.pop_back();
  shape.insert(shape.end(), data.begin() + used, data.end());
  return shape;
}

Sizes tiled_sizes(const SizedNode& node) {
  Sizes shape = node.inputs[0].shape;
  expect(node.elements(1).size() == shape.size());
  std::ranges::transform(shape, node.elements(1), shape.begin(), std::multiplies{});
  return shape;
}

Sizes padded_sizes(const SizedNode& node) {
  Sizes shape = node.inputs[0].shape;
  const Sizes& pads = node.elements(1);
  for (std::size_t i = 0; const std::int64_t axis : listed_axes(node, 3, pads.size() / 2)) {
    shape[axis_from_front(axis, shape)] += pads[i] + pads[pads.size() / 2 + i];
    ++i;
  }
  return shape;
}

Sizes range_sizes(const SizedNode& node) {
  const auto scalar = [&](std::size_t input) {
    expect(node.elements(input).size() == 1);
    return node.elements(input)[0];
  };
  const std::int64_t step = scalar(2).fixed();
  expect(step != 0);
  const int sign = step > 0 ? 1 : -1;
  return {ceil_div(larger((scalar(1) - scalar(0)) * sign, 0), Size(step) * sign)};
}

Sizes resized_sizes(const SizedNode& node) {
  constexpr int kFinestScale = 64;  // Such fractions multiply exactly in float.
  Sizes shape = node.inputs[0].shape;
  const bool by_sizes = node.has_input(3) && element_count(node.inputs[3].shape) != 0;
  expect(node.node.attribute<std::string>("keep_aspect_ratio_policy", "stretch") == "stretch" &&
         node.node.attribute<std::string>("coordinate_transformation_mode", "") != "tf_crop_and_resize" &&
         (by_sizes || (node.has_input(2) && node.inputs[2].constant)));
  const std::vector<float> scales = by_sizes ? std::vector<float>() : to_floats(*node.inputs[2].constant);
  Shape axes(shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  axes = node.node.integers("axes", axes);
  expect(axes.size() == (by_sizes ? node.elements(3).size() : scales.size()));
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::size_t axis = axis_from_front(axes[i], shape);
    const float parts = by_sizes ? 0 : scales[i] * kFinestScale;
    if (by_sizes) {
      shape[axis] = node.elements(3)[i];
    } else if (parts == std::floor(parts) && parts > 0 && parts <= kFinestScale * kFinestScale) {
      shape[axis] = shape[axis] * static_cast<int>(parts) / kFinestScale;
    } else {
      equate(shape[axis], shape[axis].sample());
      shape[axis] = node.sampled_outputs[0].at(axis);
    }
  }
  return shape;
}

Sizes shuffled_sizes(const SizedNode& node) {
  const Sizes& from = node.inputs[0].shape;
  const Size block = node.node.integer("blocksize", 0);
  expect(from.size() == 4 && block > 0);
  Sizes shape = node.node.is("DepthToSpace")
                    ? Sizes{from[0], from[1] / block / block, from[2] * block, from[3] * block}
                    : Sizes{from[0], from[1] * block * block, from[2] / block, from[3] / block};
  equate(element_count(from), element_count(shape));
  return shape;
}

Sizes top_sizes(const SizedNode& node) {
  Sizes shape = node.inputs[0].shape;
  expect(node.elements(1).size() == 1);
  shape[axis_from_front(node.node.integer("axis", -1), shape)] = node.elements(1)[0];
  return shape;
}

std::vector<Sizes> split_sizes(const SizedNode& node) {
  std::vector<Sizes> parts(node.sampled_outputs.size(), node.inputs[0].shape);
  const std::size_t axis = axis_from_front(node.node.integer("axis", 0), parts[0]);
  expect(!node.has_input(1) || node.elements(1).size() == parts.size());
  const Size length = parts[0][axis];
  Size taken;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    parts[i][axis] = node.has_input(1) ? node.elements(1)[i] : smaller(ceil_div(length, parts.size()), length - taken);
    taken += parts[i][axis];
  }
  equate(taken, length);
  return parts;
}

/// ONNX's own rules carry a named dimension through the operators that compute none.
std::vector<Sizes> sizes_by_name(const SizedNode& node, const std::map<std::string, std::int64_t>& opsets) {
  Graph graph;
  std::map<std::string, Size> named;
  MustBeFixed demand;
  for (const SizedInput& input : node.inputs) {
    if (!input.spec) continue;
    if (input.constant) {
      graph.constants[input.spec->name] = *input.constant;
      continue;
    }
    TensorSpec& spec = graph.inputs.emplace_back(*input.spec);
    spec.dim_names.assign(spec.shape.size(), "");
    for (std::size_t axis = 0; axis < spec.shape.size(); ++axis) {
      if (input.shape[axis].is_fixed()) continue;
      spec.shape[axis] = -1;
      named[spec.dim_names[axis] = std::to_string(input.shape[axis].hash())] = input.shape[axis];
    }
    for (const Sizes& sizes : {input.shape, input.elements.value_or(Sizes())})
      demand.sizes.insert(demand.sizes.end(), sizes.begin(), sizes.end());
  }
  if (!Inference(graph, opsets).infer(node.node).empty()) throw demand;
  std::vector<Sizes> shapes;
  for (const std::string& output : node.node.outputs) {
    Sizes& shape = shapes.emplace_back();
    if (output.empty()) continue;
    const TensorSpec* spec = graph.spec(output);
    if (!spec || !spec->has_rank) throw demand;
    for (std::size_t axis = 0; axis < spec->shape.size(); ++axis) {
      const auto size = axis < spec->dim_names.size() ? named.find(spec->dim_names[axis]) : named.end();
      if (spec->shape[axis] < 0 && size == named.end()) throw demand;
      shape.push_back(spec->shape[axis] < 0 ? size->second : spec->shape[axis]);
    }
  }
  return shapes;
}

/// For operators whose outputs all have one shape.
struct SizeRule {
  std::string_view ops;
  Sizes (*shape)(const SizedNode&);
};

constexpr std::array kSizeRules{
    SizeRule{" Cast DequantizeLinear QuantizeLinear Relu ", unchanged_sizes},
    SizeRule{
        " Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or Pow Sub Sum Where Xor ",
        combined_sizes},
    SizeRule{" AveragePool Conv ConvInteger ConvTranspose LpPool MaxPool ", window_sizes},
    SizeRule{" Concat ", concatenated_sizes},
    SizeRule{" ConstantOfShape ", filled_sizes},
    SizeRule{" DepthToSpace SpaceToDepth ", shuffled_sizes},
    SizeRule{" Expand ", expanded_sizes},
    SizeRule{" Flatten ", flattened_sizes},
    SizeRule{" GatherND ", gathered_sizes},
    SizeRule{" MatMul MatMulInteger ", product_sizes},
    SizeRule{" Pad ", padded_sizes},
    SizeRule{" Range ", range_sizes},
    SizeRule{" Reshape ", reshaped_sizes},
    SizeRule{" Resize ", resized_sizes},
    SizeRule{" Slice ", sliced_sizes},
    SizeRule{" Tile ", tiled_sizes},
    SizeRule{" TopK ", top_sizes},
};

}  // namespace

const Sizes& SizedNode::elements(std::size_t input) const {
  if (!has_input(input)) throw MustBeFixed{};
  const std::optional<Sizes>& known = inputs[input].elements;
  if (!known) throw MustBeFixed{};
  return *known;
}

SliceRange slice_range(const Size& start, const Size& end, std::int64_t step, const Size& length) {
  constexpr std::int64_t kFar = std::int64_t{1} << 48;  // Exporters write the largest integer for "to the end".
  const int low = step > 0 ? 0 : -1;
  const auto clamped = [&](Size index, int lowest) {
    if (index.is_fixed()) index = std::clamp(index.sample(), -kFar, kFar);
    return smaller(larger(index < 0 ? index + length : index, lowest), length + low);
  };
  const Size first = clamped(start, 0);
  const Size last = clamped(end, low);
  step = std::clamp(step, -kFar, kFar);
  const Size distance = larger(step > 0 ? last - first : first - last, 0);
  if (std::abs(step) > 1 && distance <= std::abs(step)) return {first, 1, distance > 0 ? 1 : 0};
  return {first, step, ceil_div(distance, std::abs(step))};
}

std::vector<SliceRange> slice_ranges(const SizedNode& node) {
  const Sizes& shape = node.inputs[0].shape;
  std::vector<SliceRange> ranges;
  for (const Size& length : shape) ranges.push_back({.count = length});
  const Sizes& starts = node.elements(1);
  const Shape steps = node.has_input(4) ? fixed_shape(node.elements(4)) : Shape(starts.size(), 1);
  expect(node.elements(2).size() == starts.size() && steps.size() == starts.size() &&
         std::ranges::count(steps, 0) == 0);
  for (std::size_t i = 0; const std::int64_t listed : listed_axes(node, 3, starts.size())) {
    const std::size_t axis = axis_from_front(listed, shape);
    ranges[axis] = slice_range(starts[i], node.elements(2)[i], steps[i], shape[axis]);
    ++i;
  }
  return ranges;
}

std::vector<Sizes> output_sizes(const SizedNode& node, const std::map<std::string, std::int64_t>& opsets) {
  if (node.node.is("Split")) return split_sizes(node);
  const std::string word = " " + node.node.op + " ";
  for (const SizeRule& rule : kSizeRules) {
    if (node.node.domain.empty() && rule.ops.find(word) != std::string_view::npos)
      return {node.sampled_outputs.size(), rule.shape(node)};
  }
  return sizes_by_name(node, opsets);
}

}  // namespace octile
