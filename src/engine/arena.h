#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/program.h"

namespace octile {

constexpr std::int64_t kArenaAlignment = 256;

/// For memory that has proved too small, so that sizes which keep rising do not replace it each time.
constexpr std::int64_t with_room_to_grow(std::int64_t bytes) { return bytes + bytes / 8; }

struct ArenaPlan {
  std::vector<std::int64_t> offsets;  ///< In bytes, by buffer; -1 for one that is not scratch or is never touched.
  std::int64_t bytes = 0;
};

/// Places scratch buffers, with their slack, so that those alive at the same time do not overlap. `touched[i]` lists
/// the buffers that the i-th kernel reads or writes.
ArenaPlan plan_arena(std::span<const Buffer> buffers, const std::vector<std::vector<int>>& touched);

/// The same for a back end that runs one kernel a step.
ArenaPlan plan_arena(const Program& program);

}  // namespace octile
