#pragma once

#include <cstdint>
#include <filesystem>

#include "pipeline/quantize/candidate.h"
#include "train/checkpoint.h"

namespace octile {

/// Returns `best`, or what `keep_if_better` makes of a change to it.
using Refinement = Candidate (*)(const Request& request, const Workbench& bench, Candidate best);

Candidate correct_biases(const Request& request, const Workbench& bench, Candidate best);
Candidate try_gptq(const Request& request, const Workbench& bench, Candidate best, Burden burden = Burden::Gain);

/// For a method that seldom harms. Outputs that are poor anyway have little to lose, and likely a layer that hides
/// its gain.
Burden burden_while_poor(const Candidate& judged);

struct Resumed {
  train::Checkpoint checkpoint;
  Candidate candidate;
};

/// The checkpoint of a stage that learns, starting from `candidate`. What it learns holds only on that Plan's grids,
/// and another release or device may choose others. So the file keeps the Plan, and a job that resumes takes it from
/// there. `key` and `data` cover what the stage depends on besides the job's model, samples and options.
Resumed open_checkpoint(const Request& request, const Workbench& bench, Candidate candidate,
                        const std::filesystem::path& path, std::uint64_t key, double interval_seconds = 30,
                        std::uint64_t data = 0);

/// For the layers of `plan`, on as many samples as `candidate` can afford.
std::map<std::string, std::vector<float>> measure_biases(const Workbench& bench, const Candidate& candidate,
                                                         const Plan& plan);

}  // namespace octile
