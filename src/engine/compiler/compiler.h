#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/backend.h"
#include "engine/compiler/constants.h"
#include "engine/compiler/partition.h"
#include "engine/compiler/placement.h"
#include "graph/graph.h"
#include "octile/engine.h"

namespace octile::compiler {

/// A part of a model that runs in one piece.
struct Segment {
  Model model;                          ///< Its inputs and outputs are also the program's, in the same order.
  std::optional<PlacedProgram> native;  ///< Nothing if it runs in ONNX Runtime.
};

struct CompiledModel {
  std::vector<Segment> segments;  ///< In the order in which they run.
  Fallbacks fallbacks;
};

/// Compiles a specialized model. Reads `float_precision` and `allow_fallback` of the options.
CompiledModel compile(const Model& model, const Backend& backend, const EngineOptions& options, WeightCache& weights);

}  // namespace octile::compiler
