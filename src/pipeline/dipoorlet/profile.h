#pragma once

// Dipoorlet's measure of the result: the cosine of each sample, averaged.

#include <string>
#include <vector>

#include "pipeline/quantize/candidate.h"

namespace octile {

struct Cosines {
  std::string tensor;
  float mean = 1;
  float least = 1;
};

/// Of one process's samples; empty if it had none.
struct RankProfile {
  std::vector<Cosines> layers;
  std::vector<Cosines> outputs;
};

/// Compares the Q/DQ model with the float one on every sample. All processes call it, and get the profile of each.
std::vector<RankProfile> profile_ranks(const Workbench& bench, const Candidate& candidate);

}  // namespace octile
