#pragma once

// Improves on a first Plan by measurement. Changes are worked out on calibration samples and judged on the kept-out
// ones. A change that lowers a layer's own error is kept unless the outputs get worse by more than chance, because one
// very sensitive layer can hide the gain of all the others. A change that costs speed, or room for values that
// calibration did not see, must gain.

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "quant/measuring/probes.h"
#include "quant/measuring/testbed.h"
#include "quant/planner/planner.h"
#include "quant/statistics/gather.h"

namespace octile {

enum class Refinement : std::uint8_t { Rounding, Equalization, Smoothing, Ranges, BiasCorrection, FloatLayers };

/// All that a Plan is made from.
struct Candidate {
  Model model;            ///< Float, after `equalizations`.
  Statistics statistics;  ///< Of that model.
  Choices choices;
  std::vector<Equalization> equalizations;
  std::optional<std::set<Refinement>> refinements;  ///< If set, `refine` tries only these.
};

/// What a search measures with.
struct SearchContext {
  const Target& target;
  const Testbed& testbed;
  const References& kept_out;
  const CalibrationSet& samples;
  const GatherOptions& gather;
  std::int64_t thoroughness = 1;  ///< Multiplies the number of samples that each step measures on.
  bool spares_layers = true;      ///< False if the caller chooses float layers itself, to meet a budget.
};

/// Tries balanced rounding, equalization, smoothing, ranges by measured effect and bias correction, and then keeps a
/// few layers in float if an output is still poor. Returns a sentence for each step.
std::vector<std::string> refine(const SearchContext& context, Candidate& candidate);

/// The nodes that may go to float, those first that do the most harm for what they cost.
std::vector<Sensitivity> rank_for_float(const SearchContext& context, const Candidate& candidate);

/// The first nodes of `ranking` that are worth their cost and fit the budget, until they promise `aim_db`.
std::vector<Sensitivity> choose_float_nodes(const std::vector<Sensitivity>& ranking, double start_db, double aim_db);

/// Keeps the most harmful layers in float, as many as it takes until no output has collapsed.
std::vector<std::string> repair(const SearchContext& context, Candidate& candidate);

}  // namespace octile
