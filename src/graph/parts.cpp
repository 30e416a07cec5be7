#include "graph/parts.h"

#include <algorithm>
#include <set>

namespace octile {
namespace {

/// A tensor without a spec reaches here only if a layer reads or writes it, and so is float.
TensorSpec spec_of(const Graph& graph, const std::string& tensor) {
  const TensorSpec* spec = graph.spec(tensor);
  return {.name = tensor, .type = spec ? spec->type : DataType::Float32};
}

/// The position of the last node that needs `tensor`; past the end for an output.
int last_use(const Graph& graph, const GraphIndex& index, const std::string& tensor) {
  if (index.is_output(tensor)) return static_cast<int>(graph.nodes.size());
  return index.consumers(tensor).empty() ? -1 : index.consumers(tensor).back();
}

}  // namespace

Model part_of(const Model& model, int first, int end, const std::vector<std::string>& outputs) {
  const Graph& graph = model.graph;
  Model part{
      .graph = {.name = graph.name}, .opsets = model.opsets, .ir_version = model.ir_version, .source = model.source};
  part.graph.nodes.assign(graph.nodes.begin() + first, graph.nodes.begin() + end);
  std::set<std::string> known;
  for (const Node& node : part.graph.nodes) {
    for (const std::string& tensor : tensors_read(node)) {
      if (!known.insert(tensor).second) continue;
      if (const Tensor* constant = graph.constant(tensor)) {
        part.graph.constants[tensor] = *constant;
      } else {
        part.graph.inputs.push_back(spec_of(graph, tensor));
      }
    }
    known.insert(node.outputs.begin(), node.outputs.end());
  }
  for (const std::string& tensor : outputs) part.graph.outputs.push_back(spec_of(graph, tensor));
  return part;
}

std::vector<Model> cut_into_parts(const Model& model, const std::function<bool(int, int)>& wants_cut,
                                  const std::function<bool(const std::string&)>& can_pass) {
  const Graph& graph = model.graph;
  const GraphIndex index(graph);
  const int count = static_cast<int>(graph.nodes.size());
  std::vector<Model> parts;
  int first = 0;
  int uncut_until = 0;
  for (int position = 0; position < count; ++position) {
    for (const std::string& output : graph.nodes[position].outputs) {
      if (output.empty() || can_pass(output) || index.is_output(output)) continue;
      uncut_until = std::max(uncut_until, last_use(graph, index, output));
    }
    if (position + 1 < count && (position < uncut_until || !wants_cut(first, position + 1))) continue;

    std::vector<std::string> outputs;
    for (int member = first; member <= position; ++member) {
      for (const std::string& output : graph.nodes[member].outputs) {
        if (!output.empty() && last_use(graph, index, output) > position) outputs.push_back(output);
      }
    }
    parts.push_back(part_of(model, first, position + 1, outputs));
    first = position + 1;
  }
  return parts;
}

}  // namespace octile
