#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/backend.h"
#include "engine/compiler/constants.h"
#include "engine/compiler/partition.h"
#include "engine/compiler/placement.h"
#include "graph/generalize.h"
#include "octile/engine.h"

namespace octile::compiler {

/// A part of a model that runs in one piece.
struct Segment {
  Model model;
  std::optional<PlacedProgram> native;  ///< Nothing if it runs in ONNX Runtime.
};

struct CompiledModel {
  InputSizes inputs;              ///< The shapes that it serves, if its programs' premises hold too.
  GeneralModel general;           ///< What the segments were cut from.
  std::vector<Segment> segments;  ///< In the order in which they run.
  Fallbacks fallbacks;
};

/// Compiles for the sample's shapes, and for as many others as it can without leaving more nodes to ONNX Runtime. Reads
/// `float_precision` and `allow_fallback` of the options.
CompiledModel compile(const SampledModel& sampled, InputSizes inputs, const Backend& backend,
                      const EngineOptions& options, WeightCache& weights);

/// Why nodes would run in ONNX Runtime, also under the names of those that they have absorbed. `inputs` are fixed.
Fallbacks find_fallbacks(const SampledModel& sampled, InputSizes inputs, const Backend& backend,
                         const EngineOptions& options);

}  // namespace octile::compiler
