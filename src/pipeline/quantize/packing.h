#pragma once

// What the jobs that quantize weights alone have in common.

#include <functional>
#include <span>
#include <vector>

#include "pipeline/quantize/candidate.h"

namespace octile {

/// Of the rows that meet a layer, so many show its inputs well enough for GPTQ.
constexpr std::int64_t kRowsToFitOn = 8192;

/// Whether any weights of the request are rounded by GPTQ, given samples.
bool fits_packed_weights(const Request& request);

/// Gives levels to the entries for `model` that have none. Those that `fits_packed_weights` are scaled and rounded by
/// what `samples` make of `measured`, which has the same weights, unless they are null. Returns how many were rounded
/// so.
std::int64_t round_packed(const Request& request, const Model& model, const Model& measured, const Dataset* samples,
                          const Testbed& testbed, Plan& plan);

/// Says what `plan` stores.
std::string packing_note(const Plan& plan, std::int64_t fitted);

/// Throws if a Plan that was given is for a model with another hash.
void require_own_plan(const Request& request, std::uint64_t model_hash);

}  // namespace octile
