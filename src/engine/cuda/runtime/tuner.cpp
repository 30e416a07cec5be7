#include "engine/cuda/runtime/tuner.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "core/error.h"
#include "engine/cuda/runtime/launcher.h"

namespace octile::cuda {
namespace {

constexpr std::size_t kFinalists = 5;
constexpr double kChainMilliseconds = 0.15;

struct Trial {
  std::size_t candidate = 0;
  Launch launch;
  double milliseconds = 0;
};

void print_trials(const Task& task, const std::vector<Trial>& trials) {
  std::string line = task.problem + ":";
  for (const Trial& trial : trials) {
    line += formatted(" [{}] {:.2f}", task.candidates[trial.candidate].name, trial.milliseconds * 1000);
  }
  std::fputs((line + " (microseconds)\n").c_str(), stderr);
}

}  // namespace

std::size_t find_fastest(const Task& task, const Memory& memory, const Machine& machine, cudaStream_t stream) {
  std::vector<Trial> trials;
  trials.reserve(task.candidates.size());
  for (const Candidate& candidate : task.candidates) trials.push_back({trials.size(), candidate.bind(memory)});

  // A chain of launches costs what they cost inside a model, where each one's start overlaps the end of the last.
  const auto race = [&](std::span<Trial> field, double chain, int rounds) {
    for (Trial& trial : field) {
      const std::vector<Launch> launches(static_cast<std::size_t>(chain), trial.launch);
      trial.milliseconds = time_launches(launches, machine, stream, rounds) / static_cast<double>(launches.size());
    }
    std::ranges::sort(field, {}, &Trial::milliseconds);
  };
  const double first = time_launches({&trials[0].launch, 1}, machine, stream, 1);
  race(trials, std::clamp(kChainMilliseconds / first, 2.0, 10.0), 1);
  race(std::span(trials).first(std::min(kFinalists, trials.size())),
       std::clamp(2 * kChainMilliseconds / trials[0].milliseconds, 3.0, 40.0), 3);
  if (std::getenv("OCTILE_LOG_TUNING") != nullptr) print_trials(task, trials);
  return trials[0].candidate;
}

}  // namespace octile::cuda
