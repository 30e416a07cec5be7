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

void print_trials(const Task& task, const std::string& problem, const std::vector<Trial>& trials) {
  std::string line = problem + ":";
  for (const Trial& trial : trials) {
    line += formatted(" [{}] {:.2f}", task.candidates[trial.candidate].name, trial.milliseconds * 1000);
  }
  std::fputs((line + " (microseconds)\n").c_str(), stderr);
}

}  // namespace

std::size_t find_fastest(const Task& task, const std::string& problem, const Memory& memory, const Machine& machine,
                         cudaStream_t stream, bool compares) {
  // A chain of launches costs what they cost inside a model, where each one's start overlaps the end of the last.
  const auto time = [&](Trial& trial, double chain, int rounds) {
    const std::vector<Launch> launches(static_cast<std::size_t>(chain), trial.launch);
    trial.milliseconds = time_launches(launches, machine, stream, rounds) / static_cast<double>(launches.size());
  };
  std::vector<Trial> trials;
  double chain = 0;
  for (std::size_t index = 0; index < task.candidates.size(); ++index) {
    try {
      Trial trial{index, task.candidates[index].bind(memory)};
      if (trials.empty()) {
        time(trial, 1, 1);
        if (!compares) return index;
        chain = std::clamp(kChainMilliseconds / trial.milliseconds, 2.0, 10.0);
      }
      time(trial, chain, 1);
      trials.push_back(trial);
    } catch (const Error&) {
      // A slice of a GPU may lack the room for a large block or cluster. It is an error only if nothing runs.
      if (trials.empty() && index + 1 == task.candidates.size()) throw;
    }
  }
  std::ranges::sort(trials, {}, &Trial::milliseconds);
  const std::span finalists = std::span(trials).first(std::min(kFinalists, trials.size()));
  chain = std::clamp(2 * kChainMilliseconds / trials[0].milliseconds, 3.0, 40.0);
  for (Trial& trial : finalists) time(trial, chain, 3);
  std::ranges::sort(finalists, {}, &Trial::milliseconds);
  if (std::getenv("OCTILE_LOG_TUNING") != nullptr) print_trials(task, problem, trials);
  return trials[0].candidate;
}

}  // namespace octile::cuda
