// What the CPU back end promises beyond its results, which ../kernels checks.

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>
#include <thread>
#include <vector>

#include "engine/cpu/cpu_backend.h"
#include "engine/cpu/kernel.h"
#include "engine/cpu/thread_pool.h"
#include "octile/error.h"

namespace {
std::atomic<std::int64_t> allocations{0};
}

// ASan has its own form without exceptions, which would not match this `delete`.
void* operator new(std::size_t bytes, const std::nothrow_t& /*quietly*/) noexcept {
  ++allocations;
  return std::malloc(std::max<std::size_t>(bytes, 1));
}
void* operator new(std::size_t bytes) {
  if (void* block = operator new(bytes, std::nothrow)) return block;
  throw std::bad_alloc();
}
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, std::size_t /*bytes*/) noexcept { std::free(block); }

namespace octile::cpu {
namespace {

/// Whether each of many small jobs ran each of its tasks once, and on a thread that the pool has.
bool runs_every_task_once(ThreadPool& pool) {
  for (int job = 0; job < 2000; ++job) {
    std::vector<int> runs(job % 23);
    pool.run(std::ssize(runs), [&](std::int64_t task, int thread) { runs[task] += thread < pool.threads() ? 1 : 2; });
    if (std::ranges::count(runs, 1) != std::ssize(runs)) return false;
  }
  return true;
}

TEST(ThreadPool, RunsEveryTaskOnce) {
  for (const int threads : {1, 2, 7}) {
    ThreadPool pool(threads);
    EXPECT_TRUE(runs_every_task_once(pool)) << threads << " threads";
  }
}

TEST(ThreadPool, ServesTwoCallersAtOnce) {
  ThreadPool pool(3);
  std::jthread other([&] { EXPECT_TRUE(runs_every_task_once(pool)); });
  EXPECT_TRUE(runs_every_task_once(pool));
}

TEST(ThreadPool, OthersTakeOverTheShareOfAStalledThread) {
  constexpr int kTasks = 20;
  ThreadPool pool(2);
  std::atomic<int> started = 0;
  std::atomic<int> by_others = 0;
  pool.run(kTasks, [&](std::int64_t /*task*/, int /*thread*/) {
    if (started++ > 0) {
      ++by_others;
      return;
    }
    while (by_others < kTasks - 1) std::this_thread::yield();
  });
  EXPECT_EQ(by_others, kTasks - 1);
}

Operand image(int buffer, std::int64_t side) {
  constexpr std::int64_t kChannels = 32;
  return {.type = DataType::UInt8,
          .shape = {1, kChannels, side, side},
          .buffer = buffer,
          .strides = {kChannels * side * side, 1, kChannels * side, kChannels}};
}

Convolution convolution_of(int kernel, int groups, std::uint64_t hash = 1) {
  return {.window = {.kernel = {kernel, kernel}, .pad = {kernel / 2, kernel / 2}},
          .groups = groups,
          .weights = Tensor(DataType::Int8, {32, 32 / groups, kernel, kernel}),
          .weights_hash = hash,
          .weight_scales = std::vector(32, 1.0F),
          .bias = std::vector(32, 0.0F)};
}

TEST(CpuBackend, AllocatesNothingInARun) {
  Program program{.buffers = std::vector(2, Buffer{.bytes = 32 * 24 * 24})};
  for (const Operation& operation : std::vector<Operation>{
           convolution_of(1, 1), convolution_of(3, 1), convolution_of(3, 32), Pooling{}, Elementwise{}, Softmax{1}}) {
    program.steps.push_back({.operation = operation, .inputs = {image(0, 24)}, .outputs = {image(1, 24)}});
  }
  for (const char* kernels : {"auto", "auto:direct"}) {
    KernelChoices choices;
    const std::unique_ptr<Executable> executable = make_backend(kernels, 2)->compile(program, choices);
    executable->run({}, nullptr);  // Starts the threads.
    const std::int64_t before = allocations;
    executable->run({}, nullptr);
    EXPECT_EQ(allocations, before) << kernels;
  }
}

TEST(CpuBackend, SharesPackedWeightsBetweenShapes) {
  const Machine machine{kernel_sets().back(), Algorithm::Direct};
  WeightCache shared;
  const auto kernel = [&](std::uint64_t hash, std::int64_t side) {
    StepCache cache(shared);
    return make_kernel(
        convolution_of(3, 1, hash),
        {.operation = convolution_of(3, 1, hash), .inputs = {image(0, side)}, .outputs = {image(1, side)}}, machine,
        cache);
  };
  const Kernel first = kernel(1, 8);
  EXPECT_EQ(first.weights, kernel(1, 13).weights);
  EXPECT_NE(first.weights, kernel(2, 8).weights);
}

TEST(CpuBackend, NamesTheChoicesForUnknownKernels) {
  for (const auto& [kernels, remedy] : {std::pair{"sse9", "portable"}, std::pair{"portable:fft", "winograd4"}}) {
    try {
      make_backend(kernels, 1);
      ADD_FAILURE() << kernels << " was accepted";
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), Error::Kind::BadInput);
      EXPECT_NE(std::string(error.what()).find(remedy), std::string::npos) << error.what();
    }
  }
}

}  // namespace
}  // namespace octile::cpu
