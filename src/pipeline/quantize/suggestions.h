#pragma once

#include "analysis/report.h"
#include "pipeline/quantize/candidate.h"

namespace octile {

/// Commands that read the job's own samples as it did. `can_run`: whether all of the model's operators are defined.
Suggestions suggestions_for(const Request& request, const Workbench& bench, const Candidate& candidate, bool can_run);

}  // namespace octile
