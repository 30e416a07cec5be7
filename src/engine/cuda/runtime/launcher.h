#pragma once

#include <span>

#include "engine/cuda/plan/order.h"
#include "engine/cuda/plan/task.h"
#include "engine/cuda/runtime/resources.h"

namespace octile::cuda {

/// Has the driver load the kernel, which it would otherwise do at its first launch.
void load_kernel(const Launch& launch);

/// Queues the kernels in order. From Hopper on, each may start before the one before it ends.
void enqueue(std::span<const Launch> launches, const Machine& machine, cudaStream_t stream);

/// Without `predecessors`, each kernel follows the last.
Graph record_launches(std::span<const Launch> launches, const Machine& machine, cudaStream_t stream,
                      const Predecessors& predecessors = {});

/// The least milliseconds of `rounds` replays of the launches as a graph.
double time_launches(std::span<const Launch> launches, const Machine& machine, cudaStream_t stream, int rounds,
                     const Predecessors& predecessors = {});

}  // namespace octile::cuda
