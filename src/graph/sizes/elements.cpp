// The operators with which exporters compute shapes, on elements that are expressions.

#include <algorithm>
#include <numeric>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/sizes/rules.h"

namespace octile {
namespace {

/// The elements of a view of `source`, in row-major order.
Sizes viewed(const Sizes& source, std::int64_t offset, const Shape& shape, const Shape& strides) {
  Sizes elements(element_count(shape));
  for (std::int64_t i = 0; i < std::ssize(elements); ++i) {
    std::int64_t position = offset;
    for (std::int64_t axis = std::ssize(shape), rest = i; axis-- > 0; rest /= shape[axis])
      position += rest % shape[axis] * strides[axis];
    elements[i] = source.at(position);
  }
  return elements;
}

Sizes broadcast_elements(const SizedNode& node, std::size_t input) {
  const Shape& from = node.inputs[input].spec->shape;
  const Shape& to = node.sampled_outputs[0];
  Shape strides = dense_strides(from);
  for (std::size_t axis = 0; axis < from.size(); ++axis) strides[axis] *= from[axis] == 1 ? 0 : 1;
  strides.insert(strides.begin(), to.size() - from.size(), 0);
  return viewed(node.elements(input), 0, to, strides);
}

Sizes sliced_elements(const SizedNode& node) {
  Shape strides = dense_strides(node.inputs[0].spec->shape);
  std::int64_t offset = 0;
  for (auto stride = strides.begin(); const SliceRange& range : slice_ranges(node)) {
    offset += range.first.fixed() * *stride;
    *stride++ *= range.step;
  }
  return viewed(node.elements(0), offset, node.sampled_outputs[0], strides);
}

Sizes transposed_elements(const SizedNode& node) {
  const Shape own = dense_strides(node.inputs[0].spec->shape);
  Shape strides(own.rbegin(), own.rend());
  for (std::size_t i = 0; const std::int64_t axis : node.node.integers("perm")) strides.at(i++) = own.at(axis);
  return viewed(node.elements(0), 0, node.sampled_outputs[0], strides);
}

std::optional<Sizes> gathered_elements(const SizedNode& node) {
  const Sizes& values = node.elements(0);
  if (node.inputs[0].shape.size() != 1 || !is_fixed(node.elements(1))) return std::nullopt;
  Sizes picked;
  for (const std::int64_t index : sample_shape(node.elements(1))) {
    if (index < -std::ssize(values) || index >= std::ssize(values)) return std::nullopt;
    picked.push_back(values[index < 0 ? index + std::ssize(values) : index]);
  }
  return picked;
}

Sizes dimensions_of(const SizedNode& node) {
  const Sizes& shape = node.inputs[0].shape;
  if (node.node.is("Size")) return {element_count(shape)};
  const std::int64_t rank = std::ssize(shape);
  const SliceRange range = slice_range(node.node.integer("start", 0), node.node.integer("end", rank), 1, rank);
  return {shape.begin() + range.first.fixed(), shape.begin() + (range.first + range.count).fixed()};
}

/// Unlike `==`, it answers for the sample and assumes the same of other shapes.
bool coincide(const Size& a, const Size& b) { return a <= b && a >= b; }

std::optional<Size> combined(std::string_view op, const Size& a, const Size& b, bool integers) {
  if (op == "Add") return a + b;
  if (op == "Sub") return a - b;
  if (op == "Mul" || op == "And") return a * b;
  if (op == "Min") return smaller(a, b);
  if (op == "Max" || op == "Or") return larger(a, b);
  if (op == "Equal") return coincide(a, b);
  if (op == "Less") return a < b;
  if (op == "LessOrEqual") return a <= b;
  if (op == "Greater") return a > b;
  if (op == "GreaterOrEqual") return a >= b;
  if (op == "Div" && b.sample() != 0 && (integers || is_multiple(a, b))) return a / b;
  if (op == "Mod" && a >= 0 && b > 0) return a % b;
  return std::nullopt;
}

std::optional<Sizes> computed_elements(const SizedNode& sized) {
  const Node& node = sized.node;
  if (!is_one_of(node, {"Abs", "Add", "And", "Cast", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual",
                        "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Sub", "Where"})) {
    return std::nullopt;
  }
  std::vector<Sizes> operands;
  operands.reserve(sized.inputs.size());
  for (std::size_t i = 0; i < sized.inputs.size(); ++i) operands.push_back(broadcast_elements(sized, i));
  Sizes results = operands[0];
  for (std::size_t i = 0; i < results.size(); ++i) {
    Size& result = results[i];
    if (node.is("Where")) {
      result = operands[result == 0 ? 2 : 1][i];
    } else if (operands.size() == 1) {
      if (node.is("Neg") || (node.is("Abs") && result < 0)) result = -result;
      if (node.is("Not")) result = 1 - result;
      if (node.integer("to", 0) == static_cast<int>(DataType::Bool)) result = !coincide(result, 0);
    } else {
      const auto value = combined(node.op, result, operands[1][i], !is_float(sized.inputs[0].spec->type));
      if (!value || operands.size() > 2) return std::nullopt;
      result = *value;
    }
  }
  return results;
}

}  // namespace

std::optional<Sizes> output_elements(const SizedNode& sized) {
  const Node& node = sized.node;
  if (is_one_of(node, {"Shape", "Size"})) return dimensions_of(sized);
  const auto is_known = [](const SizedInput& input) { return !input.spec || input.elements; };
  if (!sized.has_input(0) || !std::ranges::all_of(sized.inputs, is_known)) return std::nullopt;
  if (is_one_of(node, {"Ceil", "Flatten", "Floor", "Identity", "Reshape", "Squeeze", "Unsqueeze"}))
    return sized.elements(0);
  if (node.is("Expand")) return broadcast_elements(sized, 0);
  if (node.is("Gather")) return gathered_elements(sized);
  if (node.is("Slice")) return sliced_elements(sized);
  if (node.is("Transpose")) return transposed_elements(sized);
  if (node.is("ReduceProd") && sized.inputs.size() == 1 && sized.inputs[0].shape.size() == 1)
    return Sizes{element_count(sized.elements(0))};
  if (!node.is("Concat")) return computed_elements(sized);
  if (sized.inputs[0].shape.size() > 1 && node.integer("axis", 0) != 0) return std::nullopt;
  Sizes joined;
  for (std::size_t i = 0; i < sized.inputs.size(); ++i)
    std::ranges::copy(sized.elements(i), std::back_inserter(joined));
  return joined;
}

}  // namespace octile
