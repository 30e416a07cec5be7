#pragma once

// Where Q/DQ pairs go, from the structure of a float graph and a target's rules. No statistics are needed.

#include <map>
#include <set>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "quant/target.h"

namespace octile {

struct NodePlacement {
  std::vector<int> quantized_inputs;  ///< The activations that it reads as 8-bit, by position. Empty: it is float.
  bool moves_data = false;            ///< Its result can stay on the grid of those inputs.
  std::string reason;                 ///< Empty for a float node that has no weights and was not asked to be float.
  bool forces_one_grid = false;       ///< As in OperatorRule.
  std::vector<std::string> results;   ///< What its kernel writes, after any fused functions, if those must be integers.
};

struct Placement {
  std::vector<NodePlacement> nodes;       ///< One for each of `Graph::nodes`.
  std::set<std::string> for_all_readers;  ///< Tensors whose float values nothing may see.
  /// Float tensors that an engine will store, but whose range follows from no grid: sums of branches, and what pools
  /// read.
  std::vector<std::string> streams;
};

/// `float_nodes` maps the names of nodes that must stay in float to the reason. `graph.specs` must be filled.
Placement place(const Graph& graph, const Target& target, const std::map<std::string, std::string>& float_nodes = {});

/// Every tensor that needs a grid, in graph order.
std::vector<std::string> quantized_tensors(const Graph& graph, const Placement& placement);

}  // namespace octile
