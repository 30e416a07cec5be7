#pragma once

// Experiments that disturb one place of a float model at a time, so that an effect is its own and not inherited.
// In a very large model a few neighbours are disturbed together; see `places_per_rerun`.

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "quant/measuring/testbed.h"
#include "quant/plan.h"
#include "quant/planner/sharing.h"

namespace octile {

/// Gives as many samples as can be afforded, if each is to be rerun so many times.
using ProbeSamples = std::function<std::vector<Batch>(std::size_t reruns)>;

/// For each tensor whose range is in question: the harm to the outputs of a squared error that comes from clipping its
/// largest values, over that of one that comes from rounding.
std::map<std::string, double> measure_clipping_weights(const Testbed& testbed, const ProbeSamples& samples,
                                                       const Model& model, const std::vector<GridGroup>& groups,
                                                       const Statistics& statistics, ActivationFormat usual);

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

/// Of the nodes at these positions, which `plan` has in INT8.
std::vector<Sensitivity> measure_sensitivities(const Testbed& testbed, const ProbeSamples& samples, const Model& model,
                                               const Plan& plan, const std::vector<int>& positions);

}  // namespace octile
