#pragma once

#include "engine/cuda/plan/task.h"
#include "engine/cuda/runtime/resources.h"

namespace octile::cuda {

/// Times the task's candidates and returns the position of the fastest. With OCTILE_LOG_TUNING set, it prints them all.
/// Unless it `compares`, the first that runs will do.
std::size_t find_fastest(const Task& task, const std::string& problem, const Memory& memory, const Machine& machine,
                         cudaStream_t stream, bool compares);

}  // namespace octile::cuda
