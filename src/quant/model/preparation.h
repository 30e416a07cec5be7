#pragma once

// What happens to a float model before it is calibrated.

#include <cstdint>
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

}  // namespace octile
