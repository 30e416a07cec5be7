#pragma once

// Runs of consecutive nodes as models of their own. Their inputs and outputs have types, but no shapes.

#include <functional>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace octile {

/// The nodes from `first` to before `end` as a model of their own, which returns `outputs`.
Model part_of(const Model& model, int first, int end, const std::vector<std::string>& outputs);

/// Cuts `model` wherever `wants_cut(first, end)` holds for the nodes since the last cut, unless a tensor would have to
/// pass the cut that `can_pass` refuses. Each part returns what later parts read, and the model's outputs.
std::vector<Model> cut_into_parts(const Model& model, const std::function<bool(int, int)>& wants_cut,
                                  const std::function<bool(const std::string&)>& can_pass);

}  // namespace octile
