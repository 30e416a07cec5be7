#include "quant/model/blocks.h"

#include <algorithm>
#include <ranges>

#include "graph/edit.h"
#include "graph/recurrent.h"
#include "quant/model/layers.h"

namespace octile {
namespace {

using Names = std::set<std::string>;

bool has_weights(const Graph& graph, const Node& node) { return is_recurrent(node) || weight_layout(graph, node); }

bool reads_only_shape(const Node& node) { return is_one_of(node, {"Shape", "Size"}); }

bool holds_any(const Names& names, const std::vector<std::string>& tensors) {
  return std::ranges::any_of(tensors,
                             [&](const std::string& tensor) { return !tensor.empty() && names.contains(tensor); });
}

/// The tensors whose values depend on a layer.
Names after_layers(const Graph& graph) {
  Names after;
  for (const Node& node : graph.nodes) {
    if (has_weights(graph, node) || (!reads_only_shape(node) && holds_any(after, tensors_read(node)))) {
      after.insert(node.outputs.begin(), node.outputs.end());
    }
  }
  return after;
}

/// The tensors on whose values a layer depends.
Names before_layers(const Graph& graph) {
  Names before;
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (!has_weights(graph, node) && (reads_only_shape(node) || !holds_any(before, node.outputs))) continue;
    for (const std::string& tensor : tensors_read(node)) before.insert(tensor);
  }
  return before;
}

/// The position of the last node that reads `tensor`; the number of nodes for an output, and -1 if nothing does.
int last_read(const Graph& graph, const GraphIndex& index, const std::string& tensor) {
  if (index.is_output(tensor)) return static_cast<int>(graph.nodes.size());
  return tensor.empty() || index.consumers(tensor).empty() ? -1 : index.consumers(tensor).back();
}

/// For each position up to the end: how many activations are alive before it. Masks and shapes do not count.
std::vector<int> count_alive(const Graph& graph) {
  const GraphIndex index(graph);
  Names activations = after_layers(graph);
  for (const Node& node : graph.nodes) {
    if (has_weights(graph, node) && !graph.constant(node.inputs[0])) activations.insert(node.inputs[0]);
  }
  std::vector<int> alive(graph.nodes.size() + 2);
  for (const std::string& tensor : activations) {
    const int last = last_read(graph, index, tensor);
    if (last < 0) continue;
    ++alive[index.producer(tensor) + 1];
    --alive[last + 1];
  }
  for (std::size_t position = 1; position < alive.size(); ++position) alive[position] += alive[position - 1];
  return alive;
}

/// Where a block that ends with the layer at `layer` is best cut, no later than at `next`.
int best_end(const Graph& graph, const std::vector<int>& alive, int layer, int next) {
  const int fewest = *std::min_element(alive.begin() + layer + 1, alive.begin() + next + 1);
  int end = static_cast<int>(std::find(alive.begin() + layer + 1, alive.end(), fewest) - alive.begin());
  for (int position = end; position < next; ++position) {
    const bool follows = is_one_of(
        graph.nodes[position], {"Add", "Sub", "Mul", "Div", "BatchNormalization", "Relu", "Clip", "LeakyRelu", "PRelu",
                                "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Gelu", "Erf", "MaxPool"});
    if (!follows) break;
    if (alive[position + 1] == fewest) end = position + 1;
  }
  return end;
}

}  // namespace

std::set<std::string> inner_layers(const Graph& graph) {
  const Names after = after_layers(graph);
  const Names before = before_layers(graph);
  Names inner;
  for (const Node& node : graph.nodes) {
    if (weight_layout(graph, node) && holds_any(after, node.inputs) && holds_any(before, node.outputs))
      inner.insert(node.name);
  }
  return inner;
}

std::vector<Block> find_blocks(const Graph& graph, const std::vector<int>& layers, int most_layers) {
  const std::vector<int> alive = count_alive(graph);
  std::vector<int> ends;
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const int next = i + 1 < layers.size() ? layers[i + 1] : static_cast<int>(graph.nodes.size());
    ends.push_back(best_end(graph, alive, layers[i], next));
  }
  std::vector<Block> blocks;
  for (std::size_t first = 0; first < layers.size();) {
    std::size_t last = first;
    for (std::size_t i = first; i < std::min(first + most_layers, layers.size()); ++i) {
      if (alive[ends[i]] < alive[ends[last]]) last = i;
    }
    blocks.push_back({layers[first], ends[last]});
    first = last + 1;
  }
  return blocks;
}

std::vector<std::string> tensors_alive(const Graph& graph, const GraphIndex& index, int position) {
  std::vector<std::string> tensors;
  tensors.reserve(graph.inputs.size() + position);
  for (const TensorSpec& input : graph.inputs) tensors.push_back(input.name);
  for (const Node& node : graph.nodes | std::views::take(position)) {
    tensors.insert(tensors.end(), node.outputs.begin(), node.outputs.end());
  }
  std::erase_if(tensors, [&](const std::string& tensor) { return last_read(graph, index, tensor) < position; });
  return tensors;
}

}  // namespace octile
