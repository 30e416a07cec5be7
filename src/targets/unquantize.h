#pragma once

// A Q/DQ model taken apart into the float model that it stands for and a record of what was quantized. Lint compares
// the record with the target's placement on the float model, and repair writes a new Q/DQ model from both.

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "graph/graph.h"
#include "targets/qdq.h"

namespace octile {

struct Pair {
  std::string node;  ///< The Q.
  QuantGrid grid;
};

struct Unquantized {
  /// FP32, with specs. Weights have their quantized values. Where a grid cut off negative values, a Relu now does.
  Model model;
  std::map<std::string, std::vector<Pair>> pairs;         ///< By the activation that they quantize.
  std::map<std::pair<std::string, int>, Grids> operands;  ///< The inputs that came from a DQ, by node and position.
  std::set<std::string> token_readers;                    ///< The nodes whose first input had a grid for each token.

  [[nodiscard]] const Grids* operand(const Node& node, int position) const;
};

/// Makes constants of the scales, zero points and weights that exporters compute from constants, and fills the specs.
/// Unlike `simplify`, it leaves every Q, DQ and layer as it was written.
void fold_parameters(Model& model);

/// Makes constants of the weights that have a scale for each block. Returns their bits, by name.
std::map<std::string, int> unpack_blocks(Model& model);

/// QLinear operators count as their Q/DQ form. Q and DQ nodes that form no 8-bit pair, such as those at an integer
/// input or output of the model, stay.
Unquantized unquantize(Model quantized);

/// The positions of the float inputs of `node` that are not constants.
std::vector<int> activation_inputs(const Graph& graph, const Node& node);

}  // namespace octile
