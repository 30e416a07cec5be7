#pragma once

// What the jobs that compare two forms of a model have in common.

#include <optional>
#include <string>
#include <vector>

#include "engine/session.h"
#include "octile/evaluate.h"
#include "quant/measuring/testbed.h"

namespace octile {

struct Measuring {
  Model model;  ///< The part that can be run and compared.
  Testbed testbed;
  std::vector<std::string> notes;
};

/// Decides on which tensors of a float model quantization is judged. `model.graph.specs` must be filled. An empty
/// `pad_mask` stands for the one that the model records.
Measuring prepare_measuring(const Model& model, const EngineOptions& engine, const std::string& pad_mask);

/// `evaluate` for a model that is yet to be saved as `file`.
Evaluation evaluate_unsaved(Model model, const std::filesystem::path& file, const EvaluateOptions& options);

/// Makes `reference` end where `graph` does, if that was cut at tensors which are inside the reference.
std::optional<Model> cut_like(Model reference, const Graph& graph);

}  // namespace octile
