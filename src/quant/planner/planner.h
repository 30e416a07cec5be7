#pragma once

// From statistics and choices to a Plan. Nothing here runs a model, so trying other choices is cheap.

#include <map>
#include <set>
#include <string>
#include <vector>

#include "quant/plan.h"
#include "quant/planner/placement.h"
#include "quant/planner/sharing.h"
#include "quant/statistics/calibrators.h"

namespace octile {

/// What the user asked for and what measurements have added. Keys are names of nodes unless stated.
struct Choices {
  Calibrator calibrator;
  std::map<std::string, std::string> float_nodes;  ///< With the reason.
  std::set<std::string> int8_nodes;                ///< Never kept in float for accuracy or speed.
  std::set<std::string> wide_nodes;    ///< Their activations have 16 bits. `float_nodes` may have the reason.
  std::set<std::string> float_inputs;  ///< As wide layers between float tensors, they do not round their input.
  std::set<std::string> token_nodes;   ///< Unless they are wide or float, each token that they read has its own grid.
  std::set<std::string> per_tensor_nodes;
  std::map<std::string, Calibrator> input_calibrators;
  std::map<std::string, double> clipping_weights;  ///< By tensor; see Calibrator.
  std::map<std::string, std::vector<float>> bias_corrections;
  bool balanced_rounding = false;
  bool zero_points = false;  ///< For lopsided tensors, where the target `mixes_formats`.
  int weight_bits = 8;       ///< Of the layers between the first and the last ones, except `int8_nodes`.
  int activation_bits = 8;

  [[nodiscard]] bool has_low_bits() const { return weight_bits < 8 || activation_bits < 8; }
};

ActivationFormat activation_format(const Target& target, const Choices& choices);

bool is_per_token(const Graph& graph, const Target& target, const Choices& choices, const Node& node);

/// `place`, with the user's choices and without the layers that no grid suits, such as those that decode coordinates.
Placement place_chosen(const Graph& graph, const Target& target, const Choices& choices);

struct Arrangement {
  Placement placement;
  std::vector<GridGroup> groups;
  std::vector<std::string> dead_tensors;  ///< They were always zero or empty, so their readers stay in float.
};

Arrangement arrange(const Graph& graph, const Target& target, const Statistics& statistics, Choices choices);

/// Grids and their clipped shares, by the tensor and all that else decides them. It holds for one set of statistics.
using GridMemo = std::map<std::string, std::pair<QuantGrid, double>>;

/// Leaves `model_hash` and `equalizations` to the caller. With a `memo`, no grid is searched for twice.
Plan make_plan(const Graph& graph, const Target& target, const Statistics& statistics, const Choices& choices,
               GridMemo* memo = nullptr);

}  // namespace octile
