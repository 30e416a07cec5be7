// The tasks are cut into stretches that run one after the other. In a stretch, a task waits only for those whose
// results it reads or whose inputs it overwrites. A stretch writes little, so keeping its buffers apart costs little
// memory, and they stay in L2.

#include "engine/cuda/plan/order.h"

#include <algorithm>
#include <bitset>
#include <map>

#include "core/tensors.h"

namespace octile::cuda {
namespace {

constexpr int kMostTasks = 64;
constexpr std::int64_t kMostBytes = 32 << 20;

/// Of one stretch, by their positions in it.
using TaskSet = std::bitset<kMostTasks>;

struct Users {
  TaskSet readers;
  TaskSet writers;
};

/// Such steps write to inputs, which the caller may also have made outputs.
bool keeps_state(const Step& step) {
  return std::holds_alternative<CacheWrite>(step.operation) || std::holds_alternative<Sampling>(step.operation);
}

int end_of_stretch(const Program& program, std::span<const Task> tasks, int first) {
  std::int64_t bytes = 0;
  for (int end = first;; ++end) {
    if (end == std::ssize(tasks) || end == first + kMostTasks) return end;
    for (const int step : tasks[end].steps) {
      for (const Operand& output : program.steps[step].outputs) {
        if (std::ranges::count(tasks[end].buffers, output.buffer) > 0)
          bytes += element_count(output.shape) * element_size(output.type);
      }
    }
    if (bytes > kMostBytes) return std::max(end, first + 1);
  }
}

/// Two tasks that write to one buffer write different parts of it, unless the later also reads it.
TaskSet note_uses(const Program& program, const Task& task, int position, std::span<const int> homes,
                  std::map<int, Users>& users) {
  TaskSet earlier;
  for (const int step : task.steps) {
    for (const Operand& input : program.steps[step].inputs) {
      Users& others = users[homes[input.buffer]];
      earlier |= others.writers;
      others.readers.set(position);
    }
    for (const Operand& output : program.steps[step].outputs) {
      Users& others = users[homes[output.buffer]];
      earlier |= others.readers;
      others.writers.set(position);
    }
  }
  return earlier.reset(position);
}

std::vector<int> members_of(const TaskSet& set, int first, int count) {
  std::vector<int> members;
  for (int i = 0; i < count; ++i) {
    if (set[i]) members.push_back(first + i);
  }
  return members;
}

}  // namespace

Order order_of(const Program& program, std::span<const Task> tasks, std::span<const int> homes) {
  Order order;
  for (const Task& task : tasks) {
    for (int& buffer : order.held.emplace_back(task.buffers)) buffer = homes[buffer];
  }
  if (std::ranges::any_of(program.steps, keeps_state)) return order;
  std::vector<int> last_ones;  // Of the stretch before.
  for (int first = 0, count = 0; first < std::ssize(tasks); first += count) {
    count = end_of_stretch(program, tasks, first) - first;
    std::map<int, Users> users;
    std::vector<TaskSet> ancestors(count);
    TaskSet awaited;
    for (int i = 0; i < count; ++i) {
      const TaskSet needed = note_uses(program, tasks[first + i], i, homes, users);
      for (const int earlier : members_of(needed, 0, i)) ancestors[i] |= ancestors[earlier];
      order.predecessors.push_back(needed.none() ? last_ones : members_of(needed & ~ancestors[i], first, i));
      awaited |= ancestors[i] |= needed;
    }
    last_ones = members_of(~awaited, first, count);
    std::map<int, TaskSet> holders;
    for (int i = 0; i < count; ++i) {
      for (const int buffer : order.held[first + i]) holders[buffer].set(i);
    }
    for (const auto& [buffer, set] : holders) {
      int last = count - 1;
      while (!set[last] && (set & ~ancestors[last]).none()) --last;
      if (!set[last]) order.held[first + last].push_back(buffer);
    }
  }
  return order;
}

}  // namespace octile::cuda
