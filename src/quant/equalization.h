#pragma once

// Cross-layer equalization. One grid serves all of a tensor's channels, so a narrow channel beside a wide one gets few
// levels. Scaling it up in the layer that makes it, and down in the layers that read it, changes no float result.

#include <map>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "quant/plan.h"
#include "quant/statistics.h"

namespace octile {

/// Factors for each tensor of `statistics` that can be equalized and whose channels differ widely. With one scale for
/// all of a layer's weights, it is their channels that are evened out (Nagel et al., arXiv 1906.04721).
std::vector<Equalization> plan_equalizations(const Graph& graph, const Statistics& statistics,
                                             bool per_channel_weights);

/// Rescales copies of the constants. Returns the tensors whose values change, each with its entry. Throws if an entry
/// does not fit the graph.
std::map<std::string, const Equalization*> equalize(Graph& graph, const std::vector<Equalization>& equalizations);

}  // namespace octile
