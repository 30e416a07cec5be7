#pragma once

// Improves on a first Plan by measurement. Changes are worked out on calibration samples, and each is kept only if the
// error on the kept-out samples falls. Only a range that is widened to protect rare peaks needs no such proof.

#include <string>
#include <vector>

#include "quant/gather.h"
#include "quant/planner.h"
#include "quant/testbed.h"

namespace octile {

/// All that a Plan is made from.
struct Candidate {
  Model model;            ///< Float, after `equalizations`.
  Statistics statistics;  ///< Of that model.
  Choices choices;
  std::vector<Equalization> equalizations;
};

/// What a search measures with.
struct SearchContext {
  const Target& target;
  const Testbed& testbed;
  const References& kept_out;
  const CalibrationSet& samples;
  const GatherOptions& gather;
  std::int64_t thoroughness = 1;  ///< Multiplies the number of samples that each step measures on.
};

/// Tries balanced rounding, equalization, ranges by measured effect and bias correction, and then keeps a few layers
/// in float if an output is still poor. Returns a sentence for each step.
std::vector<std::string> refine(const SearchContext& context, Candidate& candidate);

/// Keeps the most harmful layers in float, as many as it takes until no output has collapsed.
std::vector<std::string> repair(const SearchContext& context, Candidate& candidate);

}  // namespace octile
