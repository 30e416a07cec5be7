#pragma once

// A Plan's activation grids as differentiable nodes, in the places where `apply_plan` puts its Q/DQ pairs.

#include <map>
#include <set>
#include <string>
#include <vector>

#include "quant/plan.h"
#include "train/editor.h"

namespace octile::train {

/// For each tensor with a grid, the first of those that must keep the same one because data only moves between them.
using GridFamilies = std::map<std::string, std::string>;
GridFamilies find_grid_families(const Graph& graph, const Plan& plan);

struct SimulationOptions {
  bool skips_8_bits = false;  ///< Leaves out the 8-bit grids, whose rounding is noise that no weight can undo.
  bool learns_scales = true;
  bool drops = false;             ///< In a step, rounds each element only half of the time.
  std::set<std::string> settled;  ///< Families whose scales must stay.
};

/// A scale as `first * exp(exponent)`, so that one learning rate suits scales of any size and none turns negative.
struct LearnedScale {
  std::string exponent;  ///< The parameter.
  std::string value;
};
LearnedScale add_learned_scale(GraphEditor& editor, const std::string& wanted, Tensor first);

class Simulation {
 public:
  /// All but `options` must outlive it.
  Simulation(GraphEditor& editor, const Plan& plan, const GridFamilies& families, SimulationOptions options);

  /// Appends a node of the float model, with the rounding of its inputs and results.
  void append(Node node);

  /// By family.
  [[nodiscard]] const std::map<std::string, LearnedScale>& learned_scales() const { return learned_; }

 private:
  [[nodiscard]] const TensorPlan* simulated(const std::string& tensor) const;
  std::string rounded(const TensorPlan& tensor, const std::string& input);

  GraphEditor& editor_;
  const Plan& plan_;
  const GridFamilies& families_;
  SimulationOptions options_;
  std::map<std::string, LearnedScale> learned_;
  std::map<std::string, std::string> rounded_;
};

/// Gives each family of `learned` the scale that `values` holds for it.
void adopt_scales(const std::map<std::string, LearnedScale>& learned, const TensorMap& values,
                  const GridFamilies& families, Plan& plan);

/// One value for each scale of `plan`, shaped to broadcast against weights of this rank.
Tensor along_axis(const std::vector<float>& values, const WeightPlan& plan, std::size_t rank);

}  // namespace octile::train
