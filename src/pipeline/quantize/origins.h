#pragma once

// Where the first candidate gets its ranges, other than from a Plan.

#include "pipeline/quantize/candidate.h"

namespace octile {

/// Reuses the statistics that are saved and still valid, and gathers the rest.
Candidate from_statistics(const Request& request, const Workbench& bench);

/// Takes the scales of a TensorRT calibration cache.
Candidate from_cache(const Request& request, const Workbench& bench);

}  // namespace octile
