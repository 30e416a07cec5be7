#include "graph/graph.h"

#include <algorithm>
#include <span>

namespace octile {
namespace {

template <typename Map>
const typename Map::mapped_type* find_value(const Map& map, const std::string& key) {
  const auto found = map.find(key);
  return found == map.end() ? nullptr : &found->second;
}

std::vector<std::string> captured_tensors(const Graph& body) {
  std::set<std::string> local;
  for (const TensorSpec& input : body.inputs) local.insert(input.name);
  for (const auto& [name, value] : body.constants) local.insert(name);
  std::vector<std::string> captured;
  for (const Node& node : body.nodes) {
    for (const std::string& tensor : tensors_read(node)) {
      if (!local.contains(tensor)) captured.push_back(tensor);
    }
    local.insert(node.outputs.begin(), node.outputs.end());
  }
  for (const TensorSpec& output : body.outputs) {
    if (!local.contains(output.name)) captured.push_back(output.name);
  }
  return captured;
}

}  // namespace

const Tensor* Graph::constant(const std::string& tensor) const { return find_value(constants, tensor); }

const TensorSpec* Graph::spec(const std::string& tensor) const { return find_value(specs, tensor); }

std::vector<std::string> tensors_read(const Node& node) {
  std::vector<std::string> tensors;
  std::set<std::string> later;  // Most nodes read a few, for which a search is faster than a set.
  const auto add = [&](const std::string& tensor) {
    constexpr std::size_t kFew = 8;
    const auto first = std::span(tensors).first(std::min(tensors.size(), kFew));
    if (tensor.empty() || std::ranges::find(first, tensor) != first.end()) return;
    if (tensors.size() < kFew || later.insert(tensor).second) tensors.push_back(tensor);
  };
  std::ranges::for_each(node.inputs, add);
  for (const auto& [key, value] : node.attributes) {
    if (const auto* body = std::get_if<std::shared_ptr<const Graph>>(&value)) {
      std::ranges::for_each(captured_tensors(**body), add);
    }
  }
  return tensors;
}

GraphIndex::GraphIndex(const Graph& graph) {
  producers_.reserve(graph.nodes.size());
  consumers_.reserve(graph.nodes.size() + graph.constants.size());
  for (int position = 0; const Node& node : graph.nodes) {
    for (const std::string& tensor : tensors_read(node)) consumers_[tensor].push_back(position);
    for (const std::string& tensor : node.outputs) {
      if (!tensor.empty()) producers_[tensor] = position;
    }
    ++position;
  }
  for (const TensorSpec& output : graph.outputs) outputs_.insert(output.name);
}

int GraphIndex::producer(const std::string& tensor) const {
  const int* position = find_value(producers_, tensor);
  return position ? *position : -1;
}

const std::vector<int>& GraphIndex::consumers(const std::string& tensor) const {
  static const std::vector<int> kNone;
  const std::vector<int>* positions = find_value(consumers_, tensor);
  return positions ? *positions : kNone;
}

int GraphIndex::sole_consumer(const std::string& tensor) const {
  const std::vector<int>& positions = consumers(tensor);
  return positions.size() == 1 && !is_output(tensor) ? positions[0] : -1;
}

NameSource::NameSource(const Graph& graph) { reserve_names(graph); }

void NameSource::reserve_names(const Graph& graph) {
  for (const TensorSpec& input : graph.inputs) used_.insert(input.name);
  for (const auto& [name, value] : graph.constants) used_.insert(name);
  for (const Node& node : graph.nodes) {
    used_.insert(node.name);
    used_.insert(node.outputs.begin(), node.outputs.end());
    for (const auto& [key, value] : node.attributes) {
      if (const auto* body = std::get_if<std::shared_ptr<const Graph>>(&value)) reserve_names(**body);
    }
  }
}

std::string NameSource::take(const std::string& wanted) {
  const auto numbered = [&](std::size_t number) {
    return number == 1 ? wanted : wanted + "_" + std::to_string(number);
  };
  // By doubling and bisection, because a constant that all layers share is asked for by each.
  std::size_t free = 1;
  while (used_.contains(numbered(free))) free *= 2;
  for (std::size_t step = free / 4; step > 0; step /= 2) {
    if (!used_.contains(numbered(free - step))) free -= step;
  }
  return *used_.insert(numbered(free)).first;
}

}  // namespace octile
