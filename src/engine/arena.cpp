#include "engine/arena.h"

#include <algorithm>
#include <map>

#include "core/tensors.h"

namespace octile {

ArenaPlan plan_arena(std::span<const Buffer> buffers, const std::vector<std::vector<int>>& touched) {
  std::vector<std::size_t> last_use(buffers.size(), 0);
  for (std::size_t time = 0; time < touched.size(); ++time) {
    for (const int buffer : touched[time]) last_use[buffer] = time;
  }

  // First fit in running order. Reusing the lowest addresses keeps the working set small enough for the caches.
  ArenaPlan plan{.offsets = std::vector<std::int64_t>(buffers.size(), -1)};
  std::map<std::int64_t, std::int64_t> live;  // Start to end.
  for (std::size_t time = 0; time < touched.size(); ++time) {
    for (const int buffer : touched[time]) {
      if (buffers[buffer].kind != Buffer::Kind::Scratch || plan.offsets[buffer] >= 0) continue;
      const std::int64_t size = round_up(buffers[buffer].bytes + kBufferSlack, kArenaAlignment);
      std::int64_t offset = 0;
      for (const auto& [start, end] : live) {
        if (start - offset >= size) break;
        offset = end;
      }
      live[offset] = offset + size;
      plan.offsets[buffer] = offset;
      plan.bytes = std::max(plan.bytes, offset + size);
    }
    for (const int buffer : touched[time]) {
      if (last_use[buffer] == time) live.erase(plan.offsets[buffer]);
    }
  }
  return plan;
}

ArenaPlan plan_arena(const Program& program) {
  std::vector<std::vector<int>> touched;
  for (const Step& step : program.steps) {
    std::vector<int>& buffers = touched.emplace_back();
    for (const Operand& operand : step.inputs) buffers.push_back(operand.buffer);
    for (const Operand& operand : step.outputs) buffers.push_back(operand.buffer);
  }
  return plan_arena(program.buffers, touched);
}

}  // namespace octile
