#include "engine/ort/preparation.h"

#include <algorithm>
#include <utility>

#include "graph/edit.h"
#include "graph/operators.h"

namespace octile {

void lower_opset(Model& model) {
  constexpr std::int64_t kAlwaysAccepted = 22;
  const auto opset = model.opsets.find("");
  if (opset == model.opsets.end() || opset->second <= kAlwaysAccepted) return;
  std::int64_t needed = kAlwaysAccepted;
  for_each_node(model.graph, [&](const Node& node) {
    if (node.domain.empty()) needed = std::max(needed, operator_version(node.op, opset->second));
  });
  opset->second = needed;
}

TensorMap feed_large_constants(Graph& graph, bool optimize) {
  constexpr std::size_t kLarge = std::size_t{1} << 16;
  constexpr std::size_t kMostToCopy = std::size_t{1} << 30;
  std::size_t total = 0;
  for (const auto& [name, value] : graph.constants) total += value.byte_size();
  const GraphIndex index(graph);
  const auto is_gather = [&](int position) { return graph.nodes[position].is("Gather"); };
  TensorMap moved;
  for (const auto& [name, value] : graph.constants) {
    if (value.byte_size() < kLarge) continue;
    if (optimize && total <= kMostToCopy && !std::ranges::all_of(index.consumers(name), is_gather)) continue;
    graph.inputs.push_back({.name = name, .type = value.type(), .has_rank = true, .shape = value.shape()});
    moved[name] = value;
  }
  for (const auto& [name, value] : moved) graph.constants.erase(name);
  return moved;
}

TensorMap hide_shapes_and_constants(Graph& graph) {
  for (TensorSpec& input : graph.inputs) input = {.name = input.name, .type = input.type};
  for (const auto& [name, value] : graph.constants) graph.inputs.push_back({.name = name, .type = value.type()});
  return std::exchange(graph.constants, {});
}

}  // namespace octile
