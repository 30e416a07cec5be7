#pragma once

// Any rounding can change what a TopK or an NMS selects, and nothing after it can then be compared value by value. If
// no layer follows, the tensors that enter the selection stand in for its results. Otherwise the selection is *pinned*:
// the model under test is given the float model's results for it. So are random numbers.

#include <string>
#include <vector>

#include "graph/graph.h"

namespace octile {

/// The part of a model on which quantization can be measured.
struct MeasurablePart {
  Model model;  ///< Without trailing custom operators, and with `judged` and `pinned` among its outputs.
  std::vector<std::string> judged;  ///< The outputs or their stand-ins, then what enters the pinned selections.
  std::vector<TensorSpec> pinned;
  std::vector<std::string> notes;
};

/// `unknown_nodes` are those that nothing can run. Throws, listing them all, if a layer with weights comes after one.
/// `model.graph.specs` must be filled.
MeasurablePart measurable_part(const Model& model, const std::vector<std::string>& unknown_nodes);

/// `model` with those of `pinned` that it computes as inputs instead.
Model with_pinned_inputs(Model model, const std::vector<TensorSpec>& pinned);
/// `feed` for such a model. `exact` are the float model's results for it.
TensorMap with_pinned_values(TensorMap feed, const std::vector<TensorSpec>& pinned, const TensorMap& exact);

}  // namespace octile
