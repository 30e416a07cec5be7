#pragma once

// Smoothing (Xiao et al., arXiv 2211.10438). A few outlier channels of a layer's input take most of its grid. Dividing
// them where they are quantized, and multiplying the weights that read them, shares the burden between the two.

#include <string>
#include <vector>

#include "quant/measuring/testbed.h"
#include "quant/model/lanes.h"
#include "quant/planner/planner.h"

namespace octile {

/// A tensor whose channels may be scaled on their way to the layers that read it.
struct SmoothingSite {
  std::string tensor;
  std::vector<LaneConstant> readers;  ///< Their lanes are the tensor's channels.
  bool folds = false;                 ///< The constants that make it can take the factors. Otherwise a Mul does.
};

/// The 8-bit inputs of matrix products, and those of convolutions that equalization cannot reach.
std::vector<SmoothingSite> find_smoothing_sites(const Model& model, const Target& target, const Choices& choices);

/// For each site that gains enough: the factors of the strength that leaves its readers the least error on `unseen`,
/// which should be samples that `statistics` does not cover.
std::vector<Equalization> plan_smoothing(const Testbed& testbed, std::span<const Batch> unseen, const Model& model,
                                         const std::vector<SmoothingSite>& sites, const Statistics& statistics,
                                         const Target& target, const Choices& choices);

}  // namespace octile
