#pragma once

// Activation-aware scaling (Lin et al., arXiv 2306.00978). The weights of a block share a step, so those that meet a
// strong input are scaled up, and what makes that input is scaled down. Only constants change, and keep their names.

#include <map>
#include <span>
#include <string>
#include <vector>

#include "quant/measuring/walk.h"

namespace octile {

/// Factors for the inputs of the 4-bit products of `model`. The walk stands before the first node of a model with the
/// same weights.
std::vector<Equalization> plan_packed_scaling(const Model& model, std::span<const PackedPlan> plans, Walk walk);

struct AxisFactors {
  int axis = 0;
  std::vector<float> factors;
};

/// By the name of a constant. Each is applied only where it is needed, since a copy of all weights may not fit.
using Rescalings = std::multimap<std::string, AxisFactors>;

/// What the equalizations of a Plan with packed weights come to. Throws if one does not fit the model.
Rescalings rescalings_of(const Model& model, const Plan& plan);

Tensor rescaled(const Graph& graph, const std::string& constant, const Rescalings& rescalings);
void rescale_constants(Graph& graph, const Rescalings& rescalings);

}  // namespace octile
