#include "graph/onnx/rule_hazards.h"

#include <algorithm>
#include <utility>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/model_limits.h"

namespace octile {
namespace {

/// These rules add a dimension for each element of a shape, even for billions whose values are unknown.
bool has_endless_shape(const Node& node, const Inference& known) {
  if (!is_one_of(node, {"AffineGrid", "Col2Im", "ConstantOfShape", "Expand", "Reshape"})) return false;
  if (node.inputs.empty()) return false;
  const auto is_long = [&](const std::string& input) {
    const TensorSpec* spec = known.spec(input);
    // A sparse tensor has no spec, but the rules read its length all the same.
    return spec ? spec->shape.size() == 1 && spec->shape[0] > 2 * kMaxTensorRank : known.other_type(input) != nullptr;
  };
  return std::any_of(node.inputs.begin() + (node.is("ConstantOfShape") ? 0 : 1), node.inputs.end(), is_long);
}

bool exceeds(std::int64_t value, std::int64_t magnitude) { return value < -magnitude || value > magnitude; }

/// Sums of such amounts wrap around, and can give a shape that looks right.
bool has_endless_padding(const Node& node, const Inference& known) {
  const Tensor* given = node.is("Pad") && node.has_input(1) ? known.constant(node.inputs[1]) : nullptr;
  const bool is_input = given && given->type() == DataType::Int64;
  return std::ranges::any_of(is_input ? to_integers(*given) : node.integers("pads"),
                             [](std::int64_t amount) { return exceeds(amount, kMaxTensorElements); });
}

}  // namespace

std::string rule_hazard(const Node& node, const Inference& known) {
  if (!node.domain.empty()) return "";
  if (has_endless_shape(node, known)) return "its shape has too many dimensions";
  if (has_endless_padding(node, known)) return "its padding is out of range";
  if (exceeds(node.integer("axis", 0), kMaxTensorRank)) return "its axis is out of range";
  if (exceeds(node.integer("blocksize", 0), 1 << 18)) return "its block size is out of range";
  if (exceeds(node.integer("num_outputs", 0), std::ssize(node.outputs))) return "it has fewer outputs than it says";
  if (exceeds(node.integer("num_scan_inputs", 0), std::ssize(node.inputs))) return "it has fewer inputs than it says";
  if (!std::in_range<std::uint8_t>(node.integer("batch_dims", 0))) return "its batch dimensions are out of range";
  const Tensor* depth = node.is("OneHot") ? known.constant(node.inputs[1]) : nullptr;
  return depth && depth->size() == 0 ? "its depth is empty" : "";
}

}  // namespace octile
