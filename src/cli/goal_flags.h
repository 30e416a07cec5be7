#pragma once

#include "cli/flags.h"
#include "octile/quantize.h"

namespace octile::cli {

/// The flags of `quantize` for an accuracy budget and for tuning.
FlagGroup goal_flags(QuantizeOptions& options);

}  // namespace octile::cli
