#pragma once

#include "cli/flags.h"
#include "octile/train.h"

namespace octile::cli {

/// Bits, rounding and pruning.
FlagGroup refinement_flags(RefinementOptions& options);
/// `batch_names` is what the flag for the training batch is called.
FlagGroup recipe_flags(TrainingRecipe& recipe, const char* batch_names);

}  // namespace octile::cli
