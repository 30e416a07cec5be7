#include "graph/graph.h"

#include <algorithm>
#include <span>
#include <utility>

namespace octile {
namespace {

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

/// As `tensors_read`, but with repeats.
template <typename Visit>
void for_each_read(const Node& node, const Visit& visit) {
  for (const std::string& tensor : node.inputs) {
    if (!tensor.empty()) visit(tensor);
  }
  for (const auto& [key, value] : node.attributes) {
    if (const auto* body = std::get_if<std::shared_ptr<const Graph>>(&value)) {
      for (const std::string& tensor : captured_tensors(**body)) {
        if (!tensor.empty()) visit(tensor);
      }
    }
  }
}

}  // namespace

const Tensor* Graph::constant(const std::string& tensor) const {
  const auto found = constants.find(tensor);
  return found == constants.end() ? nullptr : &found->second;
}

const TensorSpec* Graph::spec(const std::string& tensor) const { return specs.find(tensor); }

std::vector<std::string> tensors_read(const Node& node) {
  std::vector<std::string> tensors;
  tensors.reserve(node.inputs.size());
  NameTable later;  // Most nodes read a few, for which a search is faster than a set.
  for_each_read(node, [&](const std::string& tensor) {
    constexpr std::size_t kFew = 8;
    const auto first = std::span(tensors).first(std::min(tensors.size(), kFew));
    if (std::ranges::find(first, tensor) != first.end()) return;
    if (tensors.size() < kFew || later.insert(tensor)) tensors.push_back(tensor);
  });
  return tensors;
}

GraphIndex::GraphIndex(const Graph& graph) {
  std::vector<std::pair<int, int>> writes;
  std::vector<std::pair<int, int>> reads;
  std::vector<int> last_readers;
  for (int position = 0; const Node& node : graph.nodes) {
    for_each_read(node, [&](const std::string& tensor) {
      const int number = tensors_.add(tensor);
      last_readers.resize(tensors_.size(), -1);
      if (std::exchange(last_readers[number], position) != position) reads.emplace_back(number, position);
    });
    for (const std::string& tensor : node.outputs) {
      if (!tensor.empty()) writes.emplace_back(tensors_.add(tensor), position);
    }
    ++position;
  }
  producers_ = {tensors_.size(), writes};
  consumers_ = {tensors_.size(), reads};
  for (const TensorSpec& output : graph.outputs) outputs_.add(output.name);
}

int GraphIndex::producer(const std::string& tensor) const {
  const std::span<const int> positions = producers_[tensors_.find(tensor)];
  return positions.empty() ? -1 : positions.back();
}

int GraphIndex::sole_consumer(const std::string& tensor) const {
  const std::span<const int> positions = consumers(tensor);
  return positions.size() == 1 && !is_output(tensor) ? positions[0] : -1;
}

NameSource::NameSource(const Graph& graph) { reserve_names(graph); }

void NameSource::reserve_names(const Graph& graph) {
  for (const TensorSpec& input : graph.inputs) used_.add(input.name);
  for (const auto& [name, value] : graph.constants) used_.add(name);
  for (const Node& node : graph.nodes) {
    used_.add(node.name);
    for (const std::string& output : node.outputs) used_.add(output);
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
  used_.add(numbered(free));
  return numbered(free);
}

}  // namespace octile
