#include "quant/preparation.h"

#include <algorithm>
#include <span>

#include "core/error.h"
#include "core/hash.h"
#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/quantized.h"
#include "graph/simplify.h"

namespace octile {
namespace {

bool is_16bit_float(DataType type) { return type == DataType::Float16 || type == DataType::BFloat16; }

bool widen(Tensor& tensor) {
  if (!is_16bit_float(tensor.type())) return false;
  tensor = cast(tensor, DataType::Float32);
  return true;
}

bool widen_contents(Graph& graph) {
  bool changed = false;
  for (auto& [name, constant] : graph.constants) changed |= widen(constant);
  for (Node& node : graph.nodes) {
    for (auto& [key, value] : node.attributes) {
      if (auto* tensor = std::get_if<Tensor>(&value)) changed |= widen(*tensor);
      const bool names_type = node.domain.empty() && (key == "to" || key == "dtype");
      if (names_type && is_16bit_float(static_cast<DataType>(node.integer(key, 0)))) {
        value = static_cast<std::int64_t>(DataType::Float32);
        changed = true;
      }
    }
    edit_bodies(node, [&](Graph& body) {
      changed |= widen_contents(body);
      for (auto* specs : {&body.inputs, &body.outputs}) {
        for (TensorSpec& spec : *specs) spec.type = is_16bit_float(spec.type) ? DataType::Float32 : spec.type;
      }
    });
  }
  graph.specs.clear();
  return changed;
}

Node cast_node(NameSource& names, const std::string& from, const std::string& to, DataType type) {
  Node node{.name = names.take(to + "/Cast"), .op = "Cast", .inputs = {from}, .outputs = {to}};
  node.attributes["to"] = static_cast<std::int64_t>(type);
  return node;
}

template <typename T>
std::uint64_t hash_value(const T& value, std::uint64_t seed) {
  if constexpr (std::is_arithmetic_v<T>) {
    return hash_bytes(std::as_bytes(std::span(&value, 1)), seed);
  } else if constexpr (std::is_same_v<T, std::string>) {
    return hash_text(value, seed);
  } else if constexpr (std::is_same_v<T, Tensor>) {
    return hash_tensor(value, seed);
  } else if constexpr (std::is_same_v<T, Opaque>) {
    return hash_text(value.bytes, seed);
  } else if constexpr (std::is_same_v<T, std::shared_ptr<const Graph>>) {
    return hash_graph(*value, seed);
  } else {
    for (const auto& element : value) seed = hash_value(element, seed);
    return seed;
  }
}

}  // namespace

void require_float_model(const Model& model) {
  for_each_node(model.graph, [&](const Node& node) {
    if (is_quantized(node)) {
      fail_input(
          "Cannot quantize '{}': it is already quantized ('{}' is a {}). Give the float model, or run this one as it "
          "is.",
          model.source, node.name, node.op);
    }
  });
}

bool widen_to_float32(Graph& graph) {
  const bool changed = widen_contents(graph);
  const GraphIndex index(graph);
  NameSource names(graph);
  Renames renames;
  std::vector<Node> first;
  std::vector<Node> last;
  for (const TensorSpec& input : graph.inputs) {
    if (!is_16bit_float(input.type)) continue;
    renames[input.name] = names.take(input.name + "_fp32");
    first.push_back(cast_node(names, input.name, renames[input.name], DataType::Float32));
  }
  for (const TensorSpec& output : graph.outputs) {
    if (!is_16bit_float(output.type) || renames.contains(output.name)) continue;
    const std::string& wide = renames[output.name] = names.take(output.name + "_fp32");
    if (const int producer = index.producer(output.name); producer >= 0) {
      std::ranges::replace(graph.nodes[producer].outputs, output.name, wide);
    } else {
      graph.constants[wide] = graph.constants.extract(output.name).mapped();
    }
    last.push_back(cast_node(names, wide, output.name, output.type));
  }
  for (Node& node : graph.nodes) rename_reads(node, renames);
  graph.nodes.insert(graph.nodes.begin(), first.begin(), first.end());
  graph.nodes.insert(graph.nodes.end(), last.begin(), last.end());
  return changed || !renames.empty();
}

Model with_outputs(Model model, const std::vector<std::string>& tensors) {
  Graph& graph = model.graph;
  std::vector<TensorSpec> outputs;
  std::map<std::string, const TensorSpec*> declared;
  for (const TensorSpec& output : graph.outputs) declared.emplace(output.name, &output);
  for (const std::string& tensor : tensors) {
    const TensorSpec* spec = declared.contains(tensor) ? declared.at(tensor) : graph.spec(tensor);
    outputs.push_back(spec ? *spec : TensorSpec{.name = tensor, .type = DataType::Float32});
  }
  graph.outputs = std::move(outputs);
  remove_dead_nodes(graph);
  return model;
}

const Node* source_of(const Graph& graph, const GraphIndex& index, const std::string& tensor) {
  for (int position = index.producer(tensor); position >= 0;) {
    const Node& node = graph.nodes[position];
    if (!is_one_of(node, {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast"})) return &node;
    position = index.producer(node.inputs[0]);
  }
  return nullptr;
}

std::uint64_t hash_graph(const Graph& graph, std::uint64_t seed) {
  for (const Node& node : graph.nodes) {
    seed = hash_value(node.outputs, hash_value(node.inputs, hash_text(node.op, hash_text(node.name, seed))));
    for (const auto& [key, value] : node.attributes) {
      seed = std::visit([&](const auto& held) { return hash_value(held, hash_text(key, seed)); }, value);
    }
  }
  for (const auto& [name, constant] : graph.constants) seed = hash_tensor(constant, hash_text(name, seed));
  return seed;
}

}  // namespace octile
