#pragma once

// Has a decoder look up by position what it computed from the length of its past.

#include <vector>

#include "generation/attention_sites.h"

namespace octile {

/// `step` has the engine's attention, and computes all else as for the first tokens of a sequence. Throws if it mixes
/// tokens in any other way. Fills in the `rotation` of each site that has `cosines`.
void look_up_positions(Model& step, std::vector<AttentionSite>& sites, const Probes& probes);

}  // namespace octile
