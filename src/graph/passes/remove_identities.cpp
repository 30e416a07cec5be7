// Readers of a node that changes nothing can read its input. A graph output must keep its name, so there the input's
// producer takes the name instead; the node stays only if that input is itself an input or output of the graph.

#include <algorithm>
#include <utility>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/passes/passes.h"

namespace octile {
namespace {

bool all_equal(const Tensor* tensor, float wanted) {
  if (!tensor || !(is_float(tensor->type()) || tensor->type() == DataType::Int64 || tensor->type() == DataType::Bool)) {
    return false;
  }
  const Tensor numbers = cast(*tensor, DataType::Float64);
  return std::ranges::all_of(numbers.values<double>(), [&](double number) { return number == wanted; });
}

/// Whether the second operand is a single `neutral` that adds no axes to the first.
bool has_neutral_operand(const Graph& graph, const Node& node, const TensorSpec& input, float neutral) {
  const Tensor* operand = constant_input(graph, node, 1);
  return operand && operand->size() == 1 && operand->shape().size() <= input.shape.size() &&
         all_equal(operand, neutral);
}

bool is_identity(const Graph& graph, const GraphIndex& index, const Node& node) {
  if (!node.domain.empty() || !node.has_input(0)) return false;
  if (node.op == "Identity") return true;
  if (node.op == "Dropout") {
    const bool mask_used =
        node.outputs.size() > 1 && (index.is_output(node.outputs[1]) || !index.consumers(node.outputs[1]).empty());
    return !mask_used && (!node.has_input(2) || all_equal(constant_input(graph, node, 2), 0));
  }
  if (is_one_of(node, {"Concat", "Sum", "Mean", "Max", "Min"})) return node.inputs.size() == 1;
  if (node.op == "Transpose") return node.attributes.contains("perm") && std::ranges::is_sorted(node.integers("perm"));
  if (node.op == "Pad") return all_equal(constant_input(graph, node, 1), 0);

  const TensorSpec* input = graph.spec(node.inputs[0]);
  const TensorSpec* output = graph.spec(node.outputs.at(0));
  if (!input || !output) return false;
  if (node.op == "Cast") return input->type == output->type;
  if (is_one_of(node, {"Add", "Sub"})) return has_neutral_operand(graph, node, *input, 0);
  if (is_one_of(node, {"Mul", "Div"})) return has_neutral_operand(graph, node, *input, 1);
  if (!is_static(*input) || !is_static(*output) || input->shape != output->shape) return false;
  if (node.op == "Slice") return !node.has_input(4) || all_equal(constant_input(graph, node, 4), 1);
  return is_one_of(node, {"Reshape", "Flatten", "Squeeze", "Expand", "Tile"});
}

}  // namespace

bool remove_identities(Graph& graph) {
  const GraphIndex index(graph);
  Renames bypassed;
  Renames promoted;  // To the names of graph outputs.
  std::vector<bool> removed(graph.nodes.size());
  for (std::size_t position = 0; position < graph.nodes.size(); ++position) {
    Node& node = graph.nodes[position];
    const bool identity = is_identity(graph, index, node);
    rename_reads(node, bypassed);
    if (!identity) continue;
    const std::string& input = node.inputs[0];
    const std::string& output = node.outputs[0];
    const int producer = index.producer(input);
    if (!index.is_output(output)) {
      bypassed[output] = input;
    } else if (producer < 0 || index.is_output(input) || !promoted.emplace(input, output).second) {
      continue;
    }
    removed[position] = true;
    if (producer >= 0) {
      absorb(graph.nodes[producer], node);
    } else if (!index.consumers(output).empty()) {
      absorb(graph.nodes[index.consumers(output)[0]], node);
    }
  }
  if (std::ranges::count(removed, true) == 0) return false;
  for (std::size_t position = 0; Node& node : std::exchange(graph.nodes, {})) {
    if (removed[position++]) continue;
    rename_reads(node, promoted);
    for (std::string& output : node.outputs) {
      if (const auto found = promoted.find(output); found != promoted.end()) output = found->second;
    }
    graph.nodes.push_back(std::move(node));
  }
  return true;
}

}  // namespace octile
