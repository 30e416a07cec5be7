#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace octile {

/// Computes the outputs of a model that has no inputs. The engine supplies one (`evaluate_constants`).
using Evaluator = std::function<TensorMap(const Model&)>;

struct SimplifyOptions {
  bool fold_batch_norm = true;
};

/// Rewrites a model into a smaller one with the same inputs, outputs and (up to float rounding) results: folds
/// constants, BatchNorm, and constant scales, biases and pads into convolutions, and drops identities and dead nodes.
/// Dynamic dimensions stay dynamic, and a DequantizeLinear of a constant is kept. Leaves `graph.specs` filled.
void simplify(Model& model, const Evaluator& evaluate, const SimplifyOptions& options = {});

/// Fixes the inputs' shapes and folds all the arithmetic on shapes that this makes constant. Afterwards every tensor
/// whose shape does not depend on data has a static spec, the graph's outputs included.
void specialize(Model& model, const std::map<std::string, Shape>& input_shapes, const Evaluator& evaluate);

/// Makes `tensors` the model's outputs, and removes the nodes and inputs that they do not depend on.
void cut_at_outputs(Model& model, const std::vector<std::string>& tensors);

/// Removes the nodes, constants and specs that no output depends on.
void remove_dead_nodes(Graph& graph);

}  // namespace octile
