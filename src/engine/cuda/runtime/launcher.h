#pragma once

#include <span>

#include "engine/cuda/plan/task.h"
#include "engine/cuda/runtime/resources.h"

namespace octile::cuda {

/// Queues the kernels in order. With Hopper's kernels each may start before the one before it ends.
/// Has the driver load the kernel, which it would otherwise do at its first launch.
void load_kernel(const Launch& launch);

void enqueue(std::span<const Launch> launches, const Machine& machine, cudaStream_t stream);

Graph record_launches(std::span<const Launch> launches, const Machine& machine, cudaStream_t stream);

/// The least milliseconds of `rounds` replays of the launches as a graph.
double time_launches(std::span<const Launch> launches, const Machine& machine, cudaStream_t stream, int rounds);

}  // namespace octile::cuda
