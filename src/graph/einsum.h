#pragma once

#include <optional>
#include <string>

#include "graph/graph.h"

namespace octile {

/// The equation of an Einsum of two operands, with one character for each axis.
struct EinsumLabels {
  std::string left;
  std::string right;
  std::string result;
};

/// Spells out an ellipsis and an implied result. Nothing for any other node, or unless the operands' ranks are known
/// and fit.
std::optional<EinsumLabels> einsum_labels(const Graph& graph, const Node& node);

}  // namespace octile
