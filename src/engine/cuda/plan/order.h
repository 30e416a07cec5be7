#pragma once

// Which tasks may run side by side. A small kernel leaves most of the GPU idle, and takes the time of its latencies.

#include <span>
#include <vector>

#include "engine/cuda/plan/task.h"

namespace octile::cuda {

/// For each task, the earlier ones that must have ended, without those that others of them wait for.
using Predecessors = std::vector<std::vector<int>>;

struct Order {
  Predecessors predecessors;
  /// For each task, the buffers that it touches, and those whose memory it must not reuse because a task that may run
  /// beside it does. That is what `plan_arena` takes.
  std::vector<std::vector<int>> held;
};

/// `homes` gives each buffer the one whose memory it has.
Order order_of(const Program& program, std::span<const Task> tasks, std::span<const int> homes);

}  // namespace octile::cuda
