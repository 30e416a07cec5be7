#include "train/editor.h"

#include "core/tensors.h"
#include "data/batches.h"
#include "graph/edit.h"
#include "train/protocol.h"

namespace octile::train {

std::string GraphEditor::constant(const std::string& wanted, Tensor value) {
  return add_constant(graph, names_, wanted, std::move(value));
}

std::string GraphEditor::add(const std::string& op, std::vector<std::string> inputs, Attributes attributes) {
  const std::string output = name(inputs.at(0) + "/" + op);
  graph.nodes.push_back({.name = output,
                         .op = op,
                         .inputs = std::move(inputs),
                         .outputs = {output},
                         .attributes = std::move(attributes)});
  return output;
}

std::string GraphEditor::add_training(const std::string& op, std::vector<std::string> inputs, Attributes attributes) {
  const std::string output = add(op, std::move(inputs), std::move(attributes));
  graph.nodes.back().domain = kTrainingDomain;
  return output;
}

Graph GraphEditor::finish() const {
  Graph finished = graph;
  const GraphIndex index(graph);
  std::erase_if(finished.constants, [&](const auto& constant) { return index.consumers(constant.first).empty(); });
  return finished;
}

void free_batch_size(Graph& graph) {
  const std::int64_t batch = batch_size_for(graph.inputs, 1);
  NameSource names(graph);
  for (Node& node : graph.nodes) {
    const Tensor* target = node.is("Reshape") ? constant_input(graph, node, 1) : nullptr;
    const TensorSpec* given = target ? graph.spec(node.inputs[0]) : nullptr;
    if (!given || given->shape.empty() || given->shape[0] != batch || target->size() < 2) continue;
    Shape sizes = to_integers(*target);
    if (sizes[0] != batch) continue;
    sizes[0] = 0;
    node.attributes.erase("allowzero");
    node.inputs[1] = add_constant(graph, names, node.inputs[1], integer_list(sizes));
  }
}

}  // namespace octile::train
