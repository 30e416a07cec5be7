#pragma once

// What happens to a float model before it is calibrated.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace octile {

/// Throws if the model already has quantized operators.
void require_float_model(const Model& model);

/// `model` with these tensors as its outputs, and only what they need. `graph.specs` must be filled.
Model with_outputs(Model model, const std::vector<std::string>& tensors);

/// The node that computes the values of `tensor`, before any that only rearrange them. Null for an input.
const Node* source_of(const Graph& graph, const GraphIndex& index, const std::string& tensor);

/// Covers the nodes, their attributes and the constants.
std::uint64_t hash_graph(const Graph& graph, std::uint64_t seed = 0);

/// What was done to a model before its nodes and tensors were given the names that a Plan uses.
struct Preparation {
  bool folds_batch_norm = true;
  bool expands_fused = false;  ///< Only if the model has such operators.
};

/// `Plan::model_hash`, which also tells the preparation.
std::uint64_t hash_graph(const Graph& graph, Preparation preparation);
/// Nothing if the hash is that of another model.
std::optional<Preparation> preparation_of(const Graph& graph, std::uint64_t hash);

}  // namespace octile
