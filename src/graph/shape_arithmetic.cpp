// The operators with which exporters compute shapes, on elements that may be only partly known.

#include <algorithm>
#include <limits>
#include <string_view>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/inference.h"

namespace octile {
namespace {

using Operands = std::vector<Extents>;
using Number = std::optional<std::int64_t>;

/// A Python-style index into `length` elements, clamped.
std::int64_t clamp_index(std::int64_t index, std::int64_t length) {
  return std::clamp<std::int64_t>(index < 0 ? index + length : index, 0, length);
}

Extents sub_range(const Extents& values, std::int64_t start, std::int64_t end) {
  start = clamp_index(start, std::ssize(values));
  return {values.begin() + start, values.begin() + std::max(start, clamp_index(end, std::ssize(values)))};
}

std::optional<Extents> shape_of(const Node& node, const TensorSpec* input) {
  if (!input || !input->has_rank) return std::nullopt;
  if (node.op == "Size") return Extents{{.value = is_static(*input) ? Number(element_count(input->shape)) : Number()}};
  Extents dimensions(input->shape.size());
  for (std::size_t axis = 0; axis < dimensions.size(); ++axis) {
    if (input->shape[axis] >= 0) {
      dimensions[axis].value = input->shape[axis];
    } else if (axis < input->dim_names.size()) {
      dimensions[axis].symbol = input->dim_names[axis];
    }
  }
  return sub_range(dimensions, node.integer("start", 0), node.integer("end", std::ssize(dimensions)));
}

std::optional<Extents> gather(const Extents& values, const Extents& indices) {
  Extents picked;
  for (const Extent& index : indices) {
    if (!index.value || *index.value < -std::ssize(values) || *index.value >= std::ssize(values)) return std::nullopt;
    picked.push_back(values[clamp_index(*index.value, std::ssize(values))]);
  }
  return picked;
}

std::optional<Extents> slice(const Operands& operands) {
  const auto only = [&](std::size_t index) {
    return operands[index].size() == 1 ? operands[index][0].value : Number();
  };
  const bool unit_step = operands.size() < 5 || operands[4].empty() || only(4) == 1;
  if (operands.size() < 3 || !only(1) || !only(2) || !unit_step) return std::nullopt;
  return sub_range(operands[0], *only(1), *only(2));
}

/// Gives nothing where the result could leave the range of Int32, the narrowest type that gets here.
Number combine(std::string_view op, std::int64_t a, std::int64_t b) {
  if (op == "Equal") return a == b;
  if (op == "Less") return a < b;
  if (op == "Greater") return a > b;
  constexpr std::int64_t kLargest = std::numeric_limits<std::int32_t>::max();
  const auto fits = [](std::int64_t value) { return value >= -kLargest && value <= kLargest; };
  if (!fits(a) || !fits(b)) return std::nullopt;
  Number result;
  if (op == "Add") result = a + b;
  if (op == "Sub") result = a - b;
  if (op == "Mul") result = a * b;
  if (op == "Div" && b != 0) result = a / b;
  if (op == "Mod" && a >= 0 && b > 0) result = a % b;
  return result && fits(*result) ? result : std::nullopt;
}

Extent element(const Node& node, const Operands& operands, std::size_t index, DataType type) {
  const auto at = [&](std::size_t input) -> const Extent& { return operands[input][index % operands[input].size()]; };
  const Number first = at(0).value;
  if (node.op == "Cast" && !first) return type == DataType::Bool ? Extent{} : at(0);
  if (!first) return {};
  if (node.op == "Cast" && type == DataType::Bool) return {.value = *first != 0};
  if (node.op == "Cast") return {.value = type == DataType::Int32 ? static_cast<std::int32_t>(*first) : *first};
  if (node.op == "Not") return {.value = *first == 0};
  if (node.op == "Where") return at(*first != 0 ? 1 : 2);
  return operands.size() == 2 && at(1).value ? Extent{.value = combine(node.op, *first, *at(1).value)} : Extent{};
}

}  // namespace

std::optional<Extents> compute_extents(const Node& node, const Inference& known) {
  if (node.inputs.empty()) return std::nullopt;
  if (is_one_of(node, {"Shape", "Size"})) return shape_of(node, known.spec(node.inputs[0]));
  if (is_one_of(node, {"Identity", "Reshape", "Squeeze", "Unsqueeze"})) return known.extents(node.inputs[0]);

  const TensorSpec& result = *known.spec(node.outputs[0]);
  Operands operands;
  for (const std::string& input : node.inputs) {
    const std::optional<Extents> values = input.empty() ? Extents{} : known.extents(input);
    if (!values) return std::nullopt;
    operands.push_back(*values);
  }
  if (node.op == "Gather") return gather(operands[0], operands[1]);
  if (node.op == "Slice") return slice(operands);
  Extents values;
  if (node.op == "Concat") {
    for (const Extents& part : operands) values.insert(values.end(), part.begin(), part.end());
  } else if (node.op == "ConstantOfShape") {
    const Tensor fill = node.attribute("value", Tensor());
    if (fill.size() == 1) values.assign(element_count(result.shape), {.value = to_integers(fill)[0]});
  } else if (is_one_of(node, {"Cast", "Not", "Where", "Equal", "Less", "Greater", "Add", "Sub", "Mul", "Div", "Mod"}) &&
             std::ranges::none_of(operands, &Extents::empty)) {
    for (std::int64_t i = 0; i < element_count(result.shape); ++i) {
      values.push_back(element(node, operands, i, result.type));
    }
  }
  return values;
}

}  // namespace octile
