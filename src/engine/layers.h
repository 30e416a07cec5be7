#pragma once

// The rows of `inspect`.

#include <vector>

#include "engine/backend.h"
#include "engine/compiler/partition.h"
#include "engine/compiler/placement.h"
#include "engine/session.h"

namespace octile {

/// One row for each kernel of the executable that was made from `placed`, without times.
std::vector<LayerReport> describe_kernels(const compiler::PlacedProgram& placed, const Executable& executable);

/// One row for each node of a model that ONNX Runtime ran on `feed` in `ms` milliseconds.
std::vector<LayerReport> describe_fallback(Model model, const TensorMap& feed, const compiler::Fallbacks& fallbacks,
                                           double ms);

}  // namespace octile
