// Each test compares work on several threads with the same on one. Under `make sanitize` they also show data races.

#include <gtest/gtest.h>

#include <numeric>
#include <thread>

#include "core/hash.h"
#include "core/parallel.h"
#include "data/batches.h"
#include "data/helpers.h"
#include "engine/cpu/thread_pool.h"
#include "engine/session/networks.h"
#include "graph/onnx_io.h"
#include "octile/engine.h"

namespace octile::testing {
namespace {

constexpr int kThreads = 3;

/// Starts them all before it waits for any.
void on_each_thread(const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) threads.emplace_back(work, thread);
}

TEST(Threads, ContextsCompileAndRunAtOnce) {
  const ScratchFolder folder;
  save_model(resnet(Quantization::Everywhere, -1, 1), folder / "model.onnx");
  // ThreadSanitizer cannot see how ONNX Runtime synchronizes.
  const EngineOptions options{.device = "cpu", .threads = 2, .allow_fallback = false};
  const auto result = [](Engine& engine, int batch) {
    return hash_tensor(
        engine.run({{"x", random_tensor(DataType::Float32, {batch, 3, 24, 24}, batch)}}).begin()->second);
  };
  Engine alone(folder / "model.onnx", options);
  const std::vector expected{result(alone, 1), result(alone, 2)};

  const Engine shared(folder / "model.onnx", options);
  on_each_thread([&](int thread) {
    Engine context = shared.new_context();
    for (int run = thread; run < thread + 6; ++run) EXPECT_EQ(result(context, 1 + run % 2), expected[run % 2]);
    context.save(folder / std::to_string(thread));
  });
}

TEST(Threads, ThePoolDoesEachTaskOnceForEveryCaller) {
  constexpr int kJobs = 300;
  cpu::ThreadPool pool(kThreads);
  on_each_thread([&](int /*thread*/) {
    std::vector<int> counts(17);
    for (int job = 0; job < kJobs; ++job) {
      pool.run(std::ssize(counts), [&](std::int64_t task, int /*worker*/) {
        ++counts[task];
        if (job % 10 == 0) std::this_thread::yield();
      });
    }
    EXPECT_EQ(counts, std::vector(counts.size(), kJobs));
  });
}

TEST(Threads, AParallelLoopGivesEachWorkerItsOwnNumber) {
  std::vector<std::int64_t> sums(kThreads);
  for_each_in_parallel(1000, kThreads, [&](std::int64_t item, int worker) { sums[worker] += item; });
  EXPECT_EQ(std::reduce(sums.begin(), sums.end()), 999 * 1000 / 2);
}

TEST(Threads, SamplesThatAreReadAheadComeWholeAndInOrder) {
  const ScratchFolder folder;
  save_npz({{"x", counting({40, 100})}}, folder / "spooled.npz");
  save_npz({{"x", counting({11, 100'000})}}, folder / "in_place.npz");
  const std::vector<std::pair<DataOptions, TensorSpec>> cases{
      {{.path = folder / "spooled.npz"}, spec("x", {-1, 100})},
      {{.path = folder / "in_place.npz"}, spec("x", {-1, 100'000})},
      {{.path = fixture("images"), .preprocess = "unit"}, spec("x", {-1, 3, 8, 8})}};
  for (const auto& [options, input] : cases) {
    std::string fed;
    for_each_batch(open_dataset(options, {input}, {}), {input}, 2, kThreads,
                   [&](const Batch& batch) { fed += bytes_of(batch.feed.at("x")); });
    const Dataset dataset = open_dataset(options, {input}, {});
    std::string expected;
    for (std::int64_t i = 0; i < dataset.size; ++i) expected += bytes_of(dataset.read(i).feed.at("x"));
    EXPECT_TRUE(fed == expected) << options.path;
  }
}

}  // namespace
}  // namespace octile::testing
