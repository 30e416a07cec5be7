#pragma once

// Placing a Q/DQ model's pairs again, for a target, without losing what was trained or calibrated.

#include <string>
#include <vector>

#include "quant/statistics/statistics.h"
#include "quant/target.h"
#include "targets/finding.h"
#include "targets/unquantize.h"

namespace octile {

struct Repair {
  Model model;
  GridCounts grids;
};

/// The activations for which the target wants a pair and the model offers no grid.
std::vector<std::string> tensors_without_grid(const Unquantized& original, const Target& target);

/// `statistics` are of `original.model`, and must cover `tensors_without_grid`. Weights keep their integers wherever
/// the target accepts their grids.
Repair repair(const Unquantized& original, const Target& target, const Statistics& statistics);

}  // namespace octile
