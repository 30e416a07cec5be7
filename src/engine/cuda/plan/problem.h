#pragma once

// What a task's timed choice of kernel is stored under, and which choice serves sizes that have not been timed.

#include <cstdint>
#include <string>
#include <vector>

#include "engine/backend.h"
#include "engine/cuda/plan/task.h"

namespace octile::cuda {

/// Equal for tasks whose sizes are close enough to share a choice.
std::string problem_of(const Program& program, const Task& task);
/// The same with # for each size.
std::string kind_of(const Program& program, const Task& task);
/// The first of those sizes, for a task that starts with `step`.
std::int64_t problem_size(const Step& step);

struct TimedChoice {
  std::int64_t size = 0;
  std::string candidate;
};

/// The choices whose keys are `kind` with a number for each #.
std::vector<TimedChoice> choices_of_kind(const KernelChoices& choices, const std::string& kind);
/// The larger over the smaller.
double size_ratio(std::int64_t a, std::int64_t b);
/// The first of those whose size is nearest. There must be one.
const TimedChoice& nearest_choice(const std::vector<TimedChoice>& choices, std::int64_t size);
/// The candidate of that name, or else the last of those whose names begin most like it; for no name, the first.
std::size_t most_alike(const std::vector<Candidate>& candidates, std::string_view name);

}  // namespace octile::cuda
