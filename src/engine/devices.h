#pragma once

#include <memory>

#include "engine/backend.h"
#include "octile/engine.h"

namespace octile {

/// The back end that `options.device`, `kernels` and `threads` ask for. Loads the CUDA plug-in only if it is needed.
std::unique_ptr<Backend> open_backend(const EngineOptions& options);

/// Those that CUDA shows; 0 in a build without it. Throws if their driver cannot be used.
int count_gpus();

}  // namespace octile
