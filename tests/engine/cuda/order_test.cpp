// Which kernels may run side by side, and that they then touch no memory of one another's.

#include "engine/cuda/plan/order.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>

namespace octile::cuda {
namespace {

struct Work {
  std::vector<int> reads;
  int writes = 0;
  std::int64_t bytes = 64;
};

Order order_for(const std::vector<Work>& all) {
  Program program;
  std::vector<Task> tasks;
  for (const Work& work : all) {
    Task& task = tasks.emplace_back(Task{.steps = {static_cast<int>(program.steps.size())}, .buffers = work.reads});
    task.buffers.push_back(work.writes);
    Step& step = program.steps.emplace_back(Step{.operation = Elementwise{}});
    for (const int buffer : work.reads) step.inputs.push_back({.buffer = buffer});
    step.outputs.push_back({.type = DataType::UInt8, .shape = {work.bytes}, .buffer = work.writes});
  }
  std::vector<int> homes(all.size() + 1);
  std::iota(homes.begin(), homes.end(), 0);
  return order_of(program, tasks, homes);
}

TEST(CudaOrder, BranchesWaitOnlyForWhatTheyRead) {
  EXPECT_EQ(order_for({{{0}, 1}, {{1}, 2}, {{1}, 3}, {{3}, 4}, {{1, 2, 4}, 5}}).predecessors,
            (Predecessors{{}, {0}, {0}, {2}, {1, 3}}));
}

TEST(CudaOrder, AWriterWaitsForTheReadersOfWhatItOverwrites) {
  EXPECT_EQ(order_for({{{0}, 1}, {{1}, 2}, {{0, 1}, 1}}).predecessors, (Predecessors{{}, {0}, {1}}));
}

TEST(CudaOrder, LargeTasksRunAlone) {
  EXPECT_EQ(order_for({{{0}, 1, 1 << 30}, {{0}, 2, 1 << 30}}).predecessors, (Predecessors{{}, {0}}));
}

std::vector<Work> random_work(std::mt19937& random) {
  std::vector<Work> all;
  for (int buffer = 1; buffer <= 150; ++buffer) {
    const auto earlier = [&] { return std::max(0, buffer - 1 - static_cast<int>(random() % 6)); };
    all.push_back({{earlier(), earlier()}, buffer, std::int64_t{1} << random() % 23});
  }
  return all;
}

/// For each task, all that have ended when it starts.
std::vector<std::set<int>> ancestors_of(const Predecessors& predecessors) {
  std::vector<std::set<int>> ancestors;
  for (const std::vector<int>& direct : predecessors) {
    std::set<int> all(direct.begin(), direct.end());
    for (const int task : direct) all.insert(ancestors.at(task).begin(), ancestors.at(task).end());
    ancestors.push_back(all);
  }
  return ancestors;
}

TEST(CudaOrder, MemoryIsFreeOnlyOnceAllItsUsersHaveEnded) {
  std::mt19937 random(3);
  for (int draw = 0; draw < 10; ++draw) {
    const std::vector<Work> all = random_work(random);
    const Order order = order_for(all);
    const std::vector<std::set<int>> ancestors = ancestors_of(order.predecessors);
    std::vector<int> last_holder(all.size() + 1);
    for (int task = 0; task < std::ssize(all); ++task) {
      for (const int buffer : order.held[task]) last_holder[buffer] = task;
    }
    for (int task = 0; task < std::ssize(all); ++task) {
      for (const int buffer : {all[task].reads[0], all[task].reads[1], all[task].writes}) {
        ASSERT_TRUE(buffer == 0 || buffer == all[task].writes || ancestors[task].contains(buffer - 1));
        for (int later = last_holder[buffer] + 1; later < std::ssize(all); ++later)
          ASSERT_TRUE(ancestors[later].contains(task));
      }
    }
  }
}

}  // namespace
}  // namespace octile::cuda
