#pragma once

#include <cstdint>

#include "octile/train.h"

namespace octile::train {

/// The recipe of `options` with nothing left to choose. Throws if a value cannot be.
TrainingRecipe settled_recipe(const TrainOptions& options, bool has_labels);

/// What the learning rate is multiplied by in step `step` of `steps`.
double rate_factor(Schedule schedule, std::int64_t step, std::int64_t steps);

/// The numbers below `count` in an order that is the same on every machine.
std::vector<std::int64_t> shuffled(std::int64_t count, std::uint64_t seed);

}  // namespace octile::train
