#pragma once

// The stage of the quantize job that improves the weights of a Plan: GPTQ, pruning, learned rounding, and the
// statistics of BatchNormalization nodes.

#include <functional>

#include "pipeline/quantize/job.h"

namespace octile {

/// Checks `job.options.refinement` before any work is done, and passes its widths on to the planner.
void read_refinement_options(QuantizeJob& job);

/// Follows the search. Changes only `job.plan`, and checks it again.
void refine_weights(QuantizeJob& job);

/// `decide`, with a stage of the caller's that may change `job.plan` before the summary.
void decide(QuantizeJob& job, const std::function<void()>& last_stage);

}  // namespace octile
