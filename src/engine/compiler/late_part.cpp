#include "engine/compiler/late_part.h"

#include <algorithm>
#include <set>

#include "engine/compiler/partition.h"
#include "graph/edit.h"

namespace octile::compiler {
namespace {

bool can_cross(const Graph& graph, const std::string& tensor) {
  const TensorSpec* spec = graph.spec(tensor);
  return spec && can_cross_between_parts(*spec) && !graph.other_types.contains(tensor);
}

/// Whether each node is late. Nothing if a late node needs a tensor that only ONNX Runtime can hold.
std::optional<std::vector<bool>> find_late_nodes(const Graph& graph, const GraphIndex& index,
                                                 const GeneralModel& whole) {
  std::vector<bool> late(graph.nodes.size());
  for (std::size_t position = 0; position < late.size(); ++position) {
    bool follows = false;
    bool starts = false;
    bool is_held = false;
    for (const std::string& tensor : tensors_read(graph.nodes[position])) {
      if (const int producer = index.producer(tensor); producer >= 0 && late[producer]) {
        follows = true;
      } else if (!graph.constant(tensor)) {
        is_held |= !can_cross(graph, tensor);
        starts |= whole.has_late_shape(tensor);
      }
    }
    if (follows && is_held) return std::nullopt;
    late[position] = follows || (starts && !is_held);
  }
  return late;
}

bool pays(const Graph& graph, const GraphIndex& index, const Node& node, bool on_host) {
  if (!is_one_of(node, {"Conv", "ConvTranspose", "Gemm", "MatMul"})) return node.is("MatMulInteger");
  const int producer = index.producer(node.inputs.at(1));
  return !on_host || (producer >= 0 && graph.nodes[producer].is("DequantizeLinear"));
}

}  // namespace

std::optional<LateSplit> split_off_late_part(const Model& part, const GeneralModel& whole, bool on_host) {
  const Graph& graph = part.graph;
  const GraphIndex index(graph);
  const std::optional<std::vector<bool>> found = find_late_nodes(graph, index, whole);
  if (!found) return std::nullopt;
  const std::vector<bool>& late = *found;

  LateSplit split{part, part};
  Graph& before = split.early.graph;
  Graph& after = split.late.graph;
  for (Graph* half : {&before, &after}) {
    half->nodes.clear();
    half->outputs.clear();
  }
  bool is_worth_it = false;
  for (std::size_t position = 0; position < late.size(); ++position) {
    const Node& node = graph.nodes[position];
    is_worth_it |= late[position] && pays(graph, index, node, on_host);
    if (!late[position]) before.nodes.push_back(node);
    // A layer must see the grids of what it reads.
    if (late[position] || node.is("DequantizeLinear")) after.nodes.push_back(node);
  }
  for (const TensorSpec& output : graph.outputs) {
    const int producer = index.producer(output.name);
    const bool is_late = producer >= 0 && late[producer];
    if (is_late && !can_cross(graph, output.name)) return std::nullopt;
    (is_late ? after : before).outputs.push_back({.name = output.name, .type = output.type});
  }
  if (!is_worth_it) return std::nullopt;

  remove_dead_nodes(after);
  after.inputs.clear();
  std::set<std::string> known;
  for (const Node& node : after.nodes) {
    for (const std::string& tensor : tensors_read(node)) {
      if (graph.constant(tensor) || !known.insert(tensor).second) continue;
      if (!can_cross(graph, tensor)) return std::nullopt;
      after.inputs.push_back({.name = tensor, .type = graph.spec(tensor)->type});
      if (index.producer(tensor) >= 0 && !index.is_output(tensor)) before.outputs.push_back(after.inputs.back());
    }
    known.insert(node.outputs.begin(), node.outputs.end());
  }
  after.specs.clear();
  remove_dead_nodes(before);
  return split;
}

}  // namespace octile::compiler
