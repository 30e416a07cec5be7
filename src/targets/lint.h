#pragma once

#include <vector>

#include "quant/planner/planner.h"
#include "quant/target.h"
#include "targets/finding.h"
#include "targets/unquantize.h"

namespace octile {

/// What `target` would reject in a quantized model, or run badly. Acceptance comes first, then placement.
std::vector<Finding> lint_model(Model quantized, const Target& target);

/// The terms on which a model's own placement is judged and repaired: the layers that it leaves in float stay so, and
/// the products of two activations that it quantizes stay quantized.
struct Terms {
  Target target;
  Choices choices;
};
Terms terms_for(const Unquantized& original, Target target);

/// "16-bit" or "FP8" if the graph has pairs whose places lint cannot judge for the target; else "".
std::string unjudged_pairs(const Graph& graph, const Target& target);

}  // namespace octile
