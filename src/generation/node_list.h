#pragma once

#include <string>
#include <utility>
#include <vector>

#include "graph/edit.h"

namespace octile {

constexpr const char* kAddedPrefix = "generation/";

/// New nodes for a graph, with names that it does not use. Their constants go into the graph at once.
class NodeList {
 public:
  explicit NodeList(Graph& graph, std::string prefix = kAddedPrefix)
      : graph_(graph), names_(graph), prefix_(std::move(prefix)) {}

  /// Returns its output, which is `output` if that is given.
  std::string add(const std::string& op, std::vector<std::string> inputs, decltype(Node::attributes) attributes = {},
                  const std::string& output = "") {
    const std::string name = names_.take(prefix_ + op + std::to_string(++count_));
    nodes.push_back({.name = name,
                     .op = op,
                     .inputs = std::move(inputs),
                     .outputs = {output.empty() ? names_.take(name + "_output") : output},
                     .attributes = std::move(attributes)});
    return nodes.back().outputs[0];
  }
  std::string constant(Tensor value) {
    return add_constant(graph_, names_, prefix_ + "constant" + std::to_string(++count_), std::move(value));
  }
  std::string list(const std::vector<std::int64_t>& values) { return constant(integer_list(values)); }
  std::string joined(std::vector<std::string> lists) {
    return add("Concat", std::move(lists), {{"axis", std::int64_t{0}}});
  }
  /// A list of the lengths of these axes.
  std::string lengths(const std::string& x, const std::vector<std::int64_t>& axes) {
    return add("Gather", {add("Shape", {x}), list(axes)});
  }
  std::string converted(const std::string& x, DataType type, const std::string& output = "") {
    return add("Cast", {x}, {{"to", static_cast<std::int64_t>(type)}}, output);
  }

  std::vector<Node> nodes;

 private:
  Graph& graph_;
  NameSource names_;
  std::string prefix_;
  int count_ = 0;
};

}  // namespace octile
