#pragma once

// Which constants of a model are learned, and how they start afresh.

#include <cstdint>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace octile::train {

struct Parameter {
  enum class Role : std::uint8_t { Weights, Table, Gain, Bias, Slope, Mean, Variance };
  int node = 0;
  int input = 0;
  Role role = Role::Weights;

  /// Whether it follows the batches' statistics instead of a gradient.
  [[nodiscard]] bool is_statistic() const { return role == Role::Mean || role == Role::Variance; }
};

/// The weights and biases of layers and normalizations, embedding tables and PRelu slopes. Each is given a constant of
/// its own: exporters merge constants that merely happen to be equal.
std::vector<Parameter> separate_parameters(Graph& graph);

/// Draws every parameter afresh. Each Conv before the last layer gets a BatchNormalization unless it has one, because
/// exporters fold those away and a deep network hardly learns without them.
void reinitialize(Graph& graph, std::uint64_t seed);

/// Replaces the layer that makes the first output by a random one with so many channels.
void replace_classifier(Model& model, std::int64_t classes, std::uint64_t seed);

/// `output`, or what enters the Softmax that makes it.
std::string scores_of(const Graph& graph, const std::string& output);

}  // namespace octile::train
