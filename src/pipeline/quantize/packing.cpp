// The candidate in which only weights are quantized.

#include "pipeline/quantize/packing.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "pipeline/quantize/stages.h"
#include "quant/methods/block_grids.h"
#include "quant/methods/packed_rounding.h"
#include "quant/model/operator_traits.h"
#include "quant/plan/packed_writer.h"
#include "quant/plan/qdq_writer.h"
#include "quant/planner/packing.h"

namespace octile {

bool fits_packed_weights(const Request& request) {
  const Rounding rounding = request.options.refinement.rounding;
  // The nearest of 8-bit levels are as close as an engine's arithmetic.
  return !request.plan &&
         (rounding == Rounding::Gptq ||
          (rounding == Rounding::Auto && request.choices.weight_bits < 8 && request.options.effort != Effort::Fast));
}

std::int64_t round_packed(const Request& request, const Model& model, const Model& measured, const Dataset* samples,
                          const Testbed& testbed, Plan& plan) {
  const RefinementOptions& options = request.options.refinement;
  if (request.plan) check_packed(measured.graph, plan.packed);
  const bool fits = samples && fits_packed_weights(request);
  if (fits) {
    // The factors are the eighth root of what is measured, so a part of the samples is enough.
    Dataset some = *samples;
    some.size = ceil_div(samples->size, 4);
    plan.equalizations = plan_packed_scaling(model, plan.packed, Walk(measured, some, testbed, options.cache_mb << 20));
  }
  const Rescalings rescalings = rescalings_of(model, plan);
  std::int64_t fitted = 0;
  if (fits) {
    fitted = round_packed_by_gptq(
        Walk(measured, *samples, testbed, options.cache_mb << 20), plan.packed, rescalings,
        [&](const PackedPlan& entry) { return entry.bits < 8 || options.rounding == Rounding::Gptq; });
  }
  for (PackedPlan& entry : plan.packed) {
    if (entry.levels.size() == 0)
      round_to_nearest(entry, rescaled(measured.graph, entry.name, rescalings), testbed.threads);
  }
  return fitted;
}

std::string packing_note(const Plan& plan, std::int64_t fitted) {
  std::vector<std::string> parts;
  for (const int bits : {4, 8}) {
    const auto count = std::ranges::count_if(
        plan.packed, [&](const PackedPlan& entry) { return entry.bits == bits && entry.tied_to.empty(); });
    if (count > 0) parts.push_back(formatted("{} in {} bits", counted(count, "tensor"), bits));
  }
  return formatted(
      "Only weights are quantized: {}{}. Activations stay in float, and get their scales as the model runs.",
      parts.empty() ? "none" : joined(parts, " and "),
      fitted > 0 ? formatted(", {} of them rounded by GPTQ", fitted) : "");
}

void require_own_plan(const Request& request, std::uint64_t model_hash) {
  if (!request.plan || request.plan->model_hash == model_hash) return;
  fail_input(
      "Cannot apply the Plan '{}': it was made for another model than '{}', or with BatchNorm folded. Quantize without "
      "--plan.",
      request.options.plan.string(), request.source.string());
}

Candidate packed_candidate(const Request& request, const Workbench& bench) {
  require_own_plan(request, bench.model_hash);
  Candidate candidate{nullptr, bench.choices,
                      request.plan.value_or(Plan{.target = bench.target.name, .model_hash = bench.model_hash})};
  Plan& plan = candidate.plan;
  if (!request.plan) plan_packing(bench.measurable.graph, bench.choices, plan);
  constexpr std::int64_t kMostSamples = 512;
  const std::optional<Dataset> samples =
      bench.samples ? std::optional(first_samples(bench, kMostSamples)) : std::nullopt;
  const std::int64_t fitted =
      round_packed(request, bench.measurable, bench.measurable, samples ? &*samples : nullptr, bench.testbed, plan);
  candidate.basis = std::make_shared<const Basis>(Basis{planned_float_model(bench.measurable, plan)});
  candidate.remarks.notes.push_back(packing_note(plan, fitted));
  const auto convolves = [](const Node& node) { return has_trait(node, Trait::Convolves); };
  if (!bench.samples && std::ranges::any_of(bench.model.graph.nodes, convolves))
    candidate.remarks.warnings.emplace_back(
        "Its convolutions are smaller, but no faster: INT8 kernels need the ranges of their inputs. Add --data.");
  return candidate;
}

}  // namespace octile
