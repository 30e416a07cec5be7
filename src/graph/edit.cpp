#include "graph/edit.h"

#include <algorithm>
#include <utility>

namespace octile {
namespace {

using Body = std::shared_ptr<const Graph>;

void rename(std::string& name, const Renames& renames) {
  if (const auto found = renames.find(name); found != renames.end()) name = found->second;
}

template <typename Value>
void rename_keys(std::map<std::string, Value>& map, const Renames& renames) {
  for (const auto& [old_name, new_name] : renames) {
    if (auto entry = map.extract(old_name)) {
      entry.key() = new_name;
      map.insert(std::move(entry));
    }
  }
}

void rename_specs(Graph& graph, const Renames& renames) {
  for (const auto& [old_name, new_name] : renames) {
    const TensorSpec* spec = graph.spec(old_name);
    if (!spec) continue;
    (graph.specs[new_name] = *spec).name = new_name;
    graph.specs.erase(old_name);
  }
}

class UniqueNamer {
 public:
  explicit UniqueNamer(const Graph& graph) : names_(graph) {}

  /// `renames` holds what the enclosing graphs have renamed.
  void visit(Graph& graph, Renames renames) {
    name_nodes(graph);
    for (const TensorSpec& input : graph.inputs) define(input.name, renames);
    for (const auto& [name, value] : graph.constants) define(name, renames);
    for (const Node& node : graph.nodes) {
      for (const std::string& output : node.outputs) define(output, renames);
    }
    for (TensorSpec& input : graph.inputs) rename(input.name, renames);
    for (TensorSpec& output : graph.outputs) rename(output.name, renames);
    rename_keys(graph.constants, renames);
    rename_specs(graph, renames);
    rename_keys(graph.other_types, renames);
    for (Node& node : graph.nodes) {
      for (std::string& input : node.inputs) rename(input, renames);
      for (std::string& output : node.outputs) rename(output, renames);
      edit_bodies(node, [&](Graph& body) { visit(body, renames); });
    }
  }

 private:
  void name_nodes(Graph& graph) {
    for (int position = 0; Node& node : graph.nodes) {
      if (node.name.empty() || !nodes_.insert(node.name)) {
        node.name = names_.take((node.name.empty() ? node.op : node.name) + "_" + std::to_string(position));
      }
      ++position;
    }
  }

  void define(const std::string& tensor, Renames& renames) {
    if (!tensor.empty() && !tensors_.insert(tensor)) renames[tensor] = names_.take(tensor);
  }

  NameSource names_;
  NameTable nodes_;
  NameTable tensors_;
};

}  // namespace

bool is_one_of(const Node& node, std::initializer_list<std::string_view> ops) {
  return node.domain.empty() && std::ranges::find(ops, node.op) != ops.end();
}

bool is_random(const Node& node) {
  return is_one_of(
      node, {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"});
}

const Tensor* constant_input(const Graph& graph, const Node& node, std::size_t index) {
  return node.has_input(index) ? graph.constant(node.inputs[index]) : nullptr;
}

void for_each_body(const Node& node, const std::function<void(const Graph&)>& visit) {
  for (const auto& [key, value] : node.attributes) {
    if (const Body* body = std::get_if<Body>(&value)) visit(**body);
  }
}

void edit_bodies(Node& node, const std::function<void(Graph&)>& edit) {
  for (auto& [key, value] : node.attributes) {
    if (Body* body = std::get_if<Body>(&value)) {
      auto copy = std::make_shared<Graph>(**body);
      edit(*copy);
      *body = std::move(copy);
    }
  }
}

bool has_body(const Node& node) {
  return std::ranges::any_of(node.attributes,
                             [](const auto& entry) { return std::holds_alternative<Body>(entry.second); });
}

void for_each_node(const Graph& graph, const std::function<void(const Node&)>& visit) {
  for (const Node& node : graph.nodes) {
    visit(node);
    for_each_body(node, [&](const Graph& body) { for_each_node(body, visit); });
  }
}

void rename_reads(Node& node, const Renames& renames) {
  if (renames.empty()) return;
  for (std::string& input : node.inputs) rename(input, renames);
  edit_bodies(node, [&](Graph& body) {
    for (Node& inner : body.nodes) rename_reads(inner, renames);
    for (TensorSpec& output : body.outputs) rename(output.name, renames);
  });
}

void make_names_unique(Graph& graph) { UniqueNamer(graph).visit(graph, {}); }

void drop_empty_inputs(Graph& graph) {
  for (Node& node : graph.nodes) {
    // A Loop must list its first two.
    while (!node.inputs.empty() && node.inputs.back().empty() && !has_body(node)) node.inputs.pop_back();
    edit_bodies(node, drop_empty_inputs);
  }
}

void absorb(Node& survivor, const Node& folded) {
  survivor.absorbed.push_back(folded.name);
  survivor.absorbed.insert(survivor.absorbed.end(), folded.absorbed.begin(), folded.absorbed.end());
}

std::string add_constant(Graph& graph, NameSource& names, const std::string& wanted, Tensor value) {
  std::string name = names.take(wanted);
  graph.constants[name] = std::move(value);
  return name;
}

Tensor integer_list(const std::vector<std::int64_t>& values) { return Tensor::from({std::ssize(values)}, values); }

void set_input(Node& node, std::size_t index, std::string tensor) {
  if (node.inputs.size() <= index) node.inputs.resize(index + 1);
  node.inputs[index] = std::move(tensor);
}

}  // namespace octile
