#pragma once

// Cross-layer equalization. One grid serves all of a tensor's channels, so a narrow channel beside a wide one gets few
// levels. Scaling it up in the layers that make it, and down in those that read it, changes no float result.

#include <map>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "quant/plan.h"
#include "quant/statistics/statistics.h"

namespace octile {

/// Factors that even out the channels of the layers' inputs. With one scale for all of a layer's weights, it is their
/// channels that are evened out (Nagel et al., arXiv 1906.04721). The tensors in `left_alone` keep their values.
std::vector<Equalization> plan_equalizations(const Model& model, const Statistics& statistics, bool per_channel_weights,
                                             const std::vector<std::string>& left_alone = {});

/// Rescales copies of the constants. Where none can take an entry's factors, a new Mul between the tensor and the
/// layers that read it does. Returns the tensors whose values may change, with the factor of each channel where
/// they have channels. Throws if an entry does not fit the model.
std::map<std::string, std::vector<float>> equalize(Model& model, const std::vector<Equalization>& equalizations);

}  // namespace octile
