#include "engine/arena.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <map>

#include "core/error.h"
#include "core/tensors.h"

namespace octile {
namespace {

std::int64_t room_for(const Buffer& buffer) { return round_up(buffer.bytes + kBufferSlack, kArenaAlignment); }

/// First fit. Reusing the lowest addresses keeps the working set small enough for the caches.
class FreeSpace {
 public:
  std::int64_t take(std::int64_t size) {
    const auto fits = [&](const auto& gap) { return gap.second - gap.first >= size; };
    const auto gap = std::ranges::find_if(gaps_, fits);
    if (gap == gaps_.end()) fail_machine("Out of memory: the model's tensors are too large. Use a smaller batch.");
    const auto [start, end] = *gap;
    gaps_.erase(gap);
    if (start + size < end) gaps_[start + size] = end;
    return start;
  }

  void give_back(std::int64_t start, std::int64_t size) {
    const auto after = gaps_.extract(start + size);
    const std::int64_t end = after ? after.mapped() : start + size;
    const auto next = gaps_.lower_bound(start);
    const bool joins_before = next != gaps_.begin() && std::prev(next)->second == start;
    gaps_[joins_before ? std::prev(next)->first : start] = end;
  }

 private:
  std::map<std::int64_t, std::int64_t> gaps_{{0, std::numeric_limits<std::int64_t>::max()}};  ///< Start to end.
};

}  // namespace

ArenaPlan plan_arena(std::span<const Buffer> buffers, const std::vector<std::vector<int>>& touched) {
  std::vector<std::size_t> last_use(buffers.size(), 0);
  for (std::size_t time = 0; time < touched.size(); ++time) {
    for (const int buffer : touched[time]) last_use[buffer] = time;
  }

  ArenaPlan plan{.offsets = std::vector<std::int64_t>(buffers.size(), -1)};
  FreeSpace space;
  for (std::size_t time = 0; time < touched.size(); ++time) {
    for (const int buffer : touched[time]) {
      if (buffers[buffer].kind != Buffer::Kind::Scratch || plan.offsets[buffer] >= 0) continue;
      plan.offsets[buffer] = space.take(room_for(buffers[buffer]));
      plan.bytes = std::max(plan.bytes, plan.offsets[buffer] + room_for(buffers[buffer]));
    }
    for (const int buffer : touched[time]) {
      if (last_use[buffer] != time || plan.offsets[buffer] < 0) continue;
      space.give_back(plan.offsets[buffer], room_for(buffers[buffer]));
      last_use[buffer] = touched.size();  // A kernel may touch it twice.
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
