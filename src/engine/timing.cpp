#include "engine/timing.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>

namespace octile {
namespace {

constexpr int kFewestRounds = 5;
constexpr double kWarmUpShare = 0.1;
/// A GPU gets this many runs at once, so that each launch overlaps the run before it, as in a server under load.
constexpr int kRunsInBurst = 30;
/// Beside a burst this long a launch is nothing.
constexpr double kLongestBurstMs = 100;
constexpr int kTransferTimings = 9;

double quantile(std::vector<double> samples, double fraction) {
  std::ranges::sort(samples);
  return samples[static_cast<std::size_t>(std::ceil(fraction * static_cast<double>(samples.size()))) - 1];
}

/// Calls `round` for `seconds`, and at least `fewest` times.
void repeat(double seconds, int fewest, const std::function<void()>& round) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  for (int done = 0; done < fewest || std::chrono::steady_clock::now() < end; ++done) round();
}

Values uploaded(Runner& runner, const TensorMap& feed) {
  Values values{.host = feed};
  for (const auto& [name, value] : feed) {
    if (runner.device_spec(name)) runner.on_device(values, name);
  }
  return values;
}

double transfer_ms(Runner& runner, Backend& backend, const TensorMap& feed, const std::vector<TensorSpec>& outputs) {
  Values results = uploaded(runner, feed);
  runner.run(results);
  std::vector<double> samples(kTransferTimings);
  for (double& sample : samples) {
    Values values = results;
    sample = backend.time([&] {
      uploaded(runner, feed);
      for (const TensorSpec& output : outputs) {
        if (runner.device_spec(output.name)) runner.on_host(values, output.name);
      }
    });
  }
  return quantile(samples, 0.5);
}

}  // namespace

Timing time_runs(Runner& runner, Backend& backend, const TensorMap& feed, const std::vector<TensorSpec>& outputs,
                 double seconds) {
  const Values inputs = uploaded(runner, feed);
  const auto mean_ms = [&](int runs) {
    const auto work = [&] {
      for (int i = 0; i < runs; ++i) {
        Values values = inputs;
        runner.run(values);
      }
    };
    return backend.time(work) / runs;
  };
  double warm_ms = 0;
  repeat(seconds * kWarmUpShare, 2, [&] { warm_ms = mean_ms(1); });

  const bool queues = !backend.uses_host_memory();
  const int burst = static_cast<int>(std::clamp<double>(kLongestBurstMs / warm_ms, 1, kRunsInBurst));
  std::vector<double> singles;
  std::vector<double> bursts;
  repeat(seconds, kFewestRounds, [&] {
    if (queues) bursts.push_back(mean_ms(burst));
    for (int i = 0; i < (queues ? burst : 1); ++i) singles.push_back(mean_ms(1));
  });
  return {.median_ms = quantile(queues ? bursts : singles, 0.5),
          .p99_ms = quantile(singles, 0.99),
          .transfer_ms = queues ? transfer_ms(runner, backend, feed, outputs) : 0,
          .memory_mb = static_cast<double>(runner.memory_bytes()) / 1e6,
          .runs = static_cast<int>(singles.size() + bursts.size() * burst)};
}

Replay time_passes(Session& session, const std::vector<TensorMap>& feeds, double seconds) {
  std::vector<double> runs;
  const auto pass_ms = [&] {
    for (const TensorMap& feed : feeds) {
      const auto start = std::chrono::steady_clock::now();
      session.run(feed);
      runs.push_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
    }
    return std::reduce(runs.end() - std::ssize(feeds), runs.end());
  };
  const auto take_timing = [&] {
    const std::vector<double> taken = std::exchange(runs, {});
    return Timing{
        .median_ms = quantile(taken, 0.5), .p99_ms = quantile(taken, 0.99), .runs = static_cast<int>(taken.size())};
  };
  session.run(feeds.front());
  Replay replay{.first_pass_ms = pass_ms()};
  replay.first_pass = take_timing();
  std::vector<double> passes;
  repeat(seconds, 1, [&] { passes.push_back(pass_ms()); });
  replay.later = take_timing();
  replay.later_pass_ms = quantile(passes, 0.5);
  return replay;
}

}  // namespace octile
