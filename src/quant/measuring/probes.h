#pragma once

// Experiments that disturb one place of a float model at a time, so that an effect is its own and not inherited.
// In a very large model a few neighbours are disturbed together; see `places_per_rerun`.

#include <map>
#include <span>
#include <string>
#include <vector>

#include "quant/measuring/testbed.h"
#include "quant/planner/planner.h"

namespace octile {

/// For each tensor whose range is in question: the harm to the outputs of a squared error that comes from clipping its
/// largest values, over that of one that comes from rounding.
std::map<std::string, double> measure_clipping_weights(const Testbed& testbed, std::span<const Batch> batches,
                                                       const Model& model, const std::vector<GridGroup>& groups,
                                                       const Statistics& statistics, ActivationFormat format);

/// For each INT8 layer of `plan` that can take one: the mean by which quantizing it alone shifts each output channel,
/// with the sign that undoes it.
std::map<std::string, std::vector<float>> measure_bias_corrections(const Testbed& testbed,
                                                                   std::span<const Batch> batches, const Model& model,
                                                                   const Plan& plan);

struct Sensitivity {
  std::string node;
  double harm = 0;           ///< `Comparison::loss` when this node alone is quantized.
  double multiply_adds = 0;  ///< Its shares of those of all probed nodes,
  double elements = 0;       ///< and of their results' elements.
};

/// Covers the INT8 nodes of `plan` that compute, as opposed to moving data.
std::vector<Sensitivity> measure_sensitivities(const Testbed& testbed, std::span<const Batch> batches,
                                               const Model& model, const Plan& plan, const Placement& placement);

}  // namespace octile
