#pragma once

// The stages of the quantize job that trade speed against accuracy, and those that report on the result.

#include "pipeline/quantize/job.h"

namespace octile {

// quantize_tuning.cpp

/// Refuses, before any long work, a budget or a device that the model, the samples or the target do not allow.
void check_goals(const QuantizeJob& job);
/// Keeps in float the layers that are slower in INT8, and those that the budget needs. Does nothing without either.
void pursue_goals(QuantizeJob& job);

// quantize_budget.cpp

/// Like `adopt_candidate`, after its float nodes have changed. Layers that are still in INT8 keep the weights and grids
/// that `refined` has learned.
void adopt_float_nodes(QuantizeJob& job, const Plan& refined);
void check_budget(const QuantizeJob& job);
/// Sets `job.result.budget`. Candidates run as `engine` says.
void meet_budget(QuantizeJob& job, const EngineOptions& engine);

// quantize_report.cpp

/// Measures the quantized model and the float one on all of the evaluation data.
void evaluate_result(QuantizeJob& job, const Model& quantized);
void write_report(QuantizeJob& job, const Model& quantized, const std::filesystem::path& file);

}  // namespace octile
