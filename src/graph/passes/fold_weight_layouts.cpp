// DequantizeLinear works on each element alone, so moving elements before or after it gives the same result, as long
// as the axis of its scales moves along.

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/passes/passes.h"

namespace octile {
namespace {

/// The axis of `to` that holds the same elements as `axis` of `from` after a reshape.
std::optional<std::int64_t> axis_after_reshape(const Shape& from, std::int64_t axis, const Shape& to) {
  const std::int64_t stride = dense_strides(from)[axis];
  const Shape strides = dense_strides(to);
  for (std::int64_t candidate = 0; candidate < std::ssize(to); ++candidate) {
    if (to[candidate] == from[axis] && strides[candidate] == stride) return candidate;
  }
  return std::nullopt;
}

/// Turns `node` into a DequantizeLinear of rearranged weights.
bool fold(Graph& graph, NameSource& names, const Node& dequantize, Node& node) {
  const Tensor* stored = constant_input(graph, dequantize, 0);
  const Tensor* scales = constant_input(graph, dequantize, 1);
  const TensorSpec* result = graph.spec(node.outputs[0]);
  if (!stored || !scales || !result || !is_static(*result) || element_size(stored->type()) == 0) return false;
  if (dequantize.integer("block_size", 0) != 0) return false;

  const std::int64_t rank = std::ssize(stored->shape());
  std::vector<std::int64_t> order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  order = node.integers("perm", order);
  Node folded = dequantize;
  if (scales->size() != 1) {
    std::int64_t axis = dequantize.integer("axis", 1);
    if (axis < 0) axis += rank;
    if (axis < 0 || axis >= rank) return false;
    const std::optional<std::int64_t> moved = node.op == "Transpose"
                                                  ? std::ranges::find(order, axis) - order.begin()
                                                  : axis_after_reshape(stored->shape(), axis, result->shape);
    if (!moved) return false;
    folded.attributes["axis"] = *moved;
  }
  folded.inputs[0] =
      add_constant(graph, names, node.outputs[0] + "_quantized",
                   node.op == "Transpose" ? transposed(*stored, order) : stored->reshaped(result->shape));
  folded.name = node.name;
  folded.outputs = node.outputs;
  folded.absorbed = node.absorbed;
  absorb(folded, dequantize);
  node = std::move(folded);
  return true;
}

}  // namespace

bool fold_weight_layouts(Graph& graph) {
  const GraphIndex index(graph);
  NameSource names(graph);
  bool changed = false;
  for (Node& node : graph.nodes) {
    if (!is_one_of(node, {"Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})) continue;
    const int producer = index.producer(node.inputs[0]);
    if (producer >= 0 && graph.nodes[producer].is("DequantizeLinear")) {
      changed |= fold(graph, names, graph.nodes[producer], node);
    }
  }
  return changed;
}

}  // namespace octile
