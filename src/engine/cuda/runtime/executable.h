#pragma once

#include <memory>

#include "engine/backend.h"
#include "engine/cuda/runtime/device.h"

namespace octile::cuda {

/// Chooses a kernel for each task, uploads its weights and plans the arena. A run replays one CUDA graph.
std::unique_ptr<Executable> make_executable(std::shared_ptr<Device> device, const Program& program,
                                            KernelChoices& choices);

}  // namespace octile::cuda
