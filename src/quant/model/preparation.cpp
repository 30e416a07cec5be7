#include "quant/model/preparation.h"

#include <algorithm>
#include <span>

#include "core/error.h"
#include "core/hash.h"
#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/quantized.h"
#include "graph/simplify.h"
#include "quant/model/operator_traits.h"

namespace octile {
namespace {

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
    if (!has_trait(node, Trait::Permutes) && !node.is("Cast")) return &node;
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

std::uint64_t hash_graph(const Graph& graph, Preparation preparation) {
  return hash_graph(graph, (preparation.folds_batch_norm ? 0 : 1) + (preparation.expands_fused ? 2 : 0));
}

std::optional<Preparation> preparation_of(const Graph& graph, std::uint64_t hash) {
  for (const bool expands : {false, true}) {
    for (const bool folds : {true, false}) {
      if (hash_graph(graph, Preparation{folds, expands}) == hash) return Preparation{folds, expands};
    }
  }
  return std::nullopt;
}

}  // namespace octile
