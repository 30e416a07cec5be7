#include "core/collective.h"
#include "core/error.h"
#include "core/files.h"
#include "core/hash.h"
#include "pipeline/quantize/refinements.h"

namespace octile {
namespace {

constexpr const char* kPlanSection = "plan";

/// All that the user gave and that decides the Plan. Stored checkpoints hold this hash, so a new option may enter it
/// only where it is not at its default.
std::uint64_t hash_of_request(const Request& request, const Workbench& bench, std::uint64_t seed) {
  const QuantizeOptions& options = request.options;
  const RefinementOptions& weights = options.refinement;
  std::string text = formatted("{} {} {} {} {} {} {} {}\n", bench.model_hash, bench.samples.value().hash,
                               bench.target.name, options.calibrator, static_cast<int>(options.effort),
                               options.budget.has_value(), options.data.seed.value_or(0), bench.testbed.pad_mask);
  text += formatted("{} {} {} {} {} {} {}\n", weights.weight_bits, weights.activation_bits,
                    static_cast<int>(weights.rounding), weights.steps, weights.sparsity, weights.two_of_four,
                    weights.reestimate_batch_norm);
  if (weights.float8) text += "fp8\n";
  for (const Rule& rule : request.rules) text += formatted("rule {}={}\n", rule.selector, rule.setting);
  for (const std::string& output : options.outputs) text += formatted("output {}\n", output);
  if (request.imitation) {
    text += "only";
    for (const Method step : request.imitation->methods) text += formatted(" {}", static_cast<int>(step));
  }
  if (!options.plan.empty()) text += map_file(options.plan, "Plan").text();
  if (!options.from_cache.empty()) text += map_file(options.from_cache, "calibration cache").text();
  return hash_text(text, seed);
}

}  // namespace

Resumed open_checkpoint(const Request& request, const Workbench& bench, Candidate candidate,
                        const std::filesystem::path& path, std::uint64_t key, double interval_seconds,
                        std::uint64_t data) {
  key = hash_of_request(request, bench, key);
  require_agreement(key, "the model, the data or the options");
  train::Checkpoint checkpoint(path, key, interval_seconds, data);
  const TensorMap found = plan_as_arrays(candidate.plan);
  const TensorMap& stored = checkpoint.sections.emplace(kPlanSection, found).first->second;
  const std::uint64_t found_hash = hash_tensors(found);
  require_agreement(found_hash, "the Plan");
  if (hash_tensors(stored) != found_hash) {
    candidate = with_plan(bench, std::move(candidate), plan_from_arrays(stored, path.string()));
    candidate.remarks.notes.push_back(
        formatted("The ranges are those that '{}' began with. Calibrating again gave others, which were dropped.",
                  path.string()));
  }
  return {std::move(checkpoint), std::move(candidate)};
}

}  // namespace octile
