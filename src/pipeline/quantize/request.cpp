#include "pipeline/quantize/request.h"

#include <algorithm>

#include "core/error.h"
#include "core/files.h"
#include "core/text.h"
#include "generation/export.h"
#include "graph/model_files.h"
#include "pipeline/quantize/stages.h"
#include "targets/targets.h"
#include "train/trainer.h"

namespace octile {
namespace {

namespace fs = std::filesystem;

std::vector<Rule> rules_of(const QuantizeOptions& options) {
  std::vector<Rule> rules = options.config.empty() ? std::vector<Rule>{} : read_rules(options.config);
  for (const std::string& selector : options.keep_float) rules.push_back({selector, "float"});
  for (const std::string& text : options.overrides) rules.push_back(parse_rule(text));
  return rules;
}

Choices choices_of(const QuantizeOptions& options) {
  const std::optional<Calibrator> calibrator = parse_calibrator(options.calibrator);
  if (!calibrator || calibrator->kind == Calibrator::Kind::Fixed) {
    fail_input("There is no calibrator '{}'. Choose auto, minmax, percentile, percentile:P, entropy, mse or octav.",
               options.calibrator);
  }
  const int weights = options.refinement.weight_bits;
  const int activations = options.refinement.activation_bits;
  if (std::min(weights, activations) < 2 || weights > 8 ||
      (activations > 8 && activations != kWideBits && activations != kFloatBits)) {
    fail_input(
        "Cannot use {} bits for weights and {} for activations. Give 2 to 8 for each, or 16 or 32 for activations.",
        weights, activations);
  }
  if (options.refinement.float8 && (weights != 8 || activations != 8))
    fail_input("Cannot combine FP8 with other bits than 8. Drop one of them.");
  return {.calibrator = *calibrator, .weight_bits = weights, .activation_bits = activations};
}

Plan read_plan(const QuantizeOptions& options, bool has_rules) {
  Plan plan = load_plan(options.plan);
  const QuantizeOptions defaults;
  const bool other_target = options.target != defaults.target && find_target(options.target).name != plan.target;
  if (other_target || has_rules || options.calibrator != defaults.calibrator) {
    fail_input(
        "Cannot combine the Plan '{}' with another target, a calibrator or rules. Edit the Plan, or drop --plan.",
        options.plan.string());
  }
  if (!plan.outputs.empty() && !options.outputs.empty() && options.outputs != plan.outputs) {
    fail_input("Cannot combine the Plan '{}', which cuts the model at {}, with other outputs. Drop --outputs.",
               options.plan.string(), joined(plan.outputs));
  }
  return plan;
}

CalibrationCache read_cache(const Request& request) {
  const std::string file = request.options.from_cache.string();
  const ActivationFormat& format = request.target.activations;
  if (format.kind == ActivationFormat::Kind::Asymmetric || format.power_of_two) {
    fail_input("Cannot use the calibration cache '{}' for the target '{}', whose grids differ. Calibrate with --data.",
               file, request.target.name);
  }
  const auto calibrates = [](const Rule& rule) { return parse_calibrator(rule.setting).has_value(); };
  if (request.plan || request.choices.calibrator.kind != Calibrator::Kind::Auto ||
      std::ranges::any_of(request.rules, calibrates)) {
    fail_input(
        "Cannot combine the calibration cache '{}' with a Plan or a calibrator: it has fixed the scales. "
        "Drop one of them.",
        file);
  }
  return load_cache(file);
}

void check_refinement(const Request& request) {
  const RefinementOptions& options = request.options.refinement;
  if (!(options.sparsity >= 0 && options.sparsity < 1) || options.steps < 0 || options.cache_mb < 0 ||
      options.cache_mb > (1 << 30)) {
    fail_input(
        "Cannot use this sparsity, number of steps or size of cache. None may be negative, and the sparsity must be "
        "under 1.");
  }
  if (request.prunes() && options.rounding != Rounding::Auto && options.rounding != Rounding::Gptq) {
    fail_input(
        "Cannot combine pruning with that --rounding: GPTQ does both at once. To train a pruned model, use 'octile "
        "train --qat'.");
  }
  const bool refines = options.weight_bits != 8 || options.activation_bits != 8 || options.float8 || request.prunes() ||
                       options.rounding != Rounding::Auto || options.reestimate_batch_norm;
  if (refines && request.plan) {
    fail_input(
        "Cannot combine the Plan '{}' with other bits, rounding or pruning: it is applied as it is. Drop --plan.",
        request.options.plan.string());
  }
  if (refines && !request.options.from_cache.empty()) {
    fail_input(
        "Cannot combine --from-cache with other bits, rounding or pruning, which need samples. Use --data instead.");
  }
  if (request.asks_to_learn() && options.float8)
    fail_input("Cannot learn the rounding of FP8 weights. Use --rounding gptq.");
  if (request.asks_to_learn()) train::require_trainer();
}

/// Refuses what the target's own files cannot express.
void check_target(const Request& request) {
  const Target& target = request.target;
  if (target.takes_ranges && request.choices.has_low_bits())
    fail_input("The files of the target '{}' hold only 8-bit grids. Drop --bits.", target.name);
  const bool asks_for_wide = request.choices.activation_bits == kWideBits ||
                             std::ranges::count(request.rules, "int16", &Rule::setting) > 0 ||
                             (request.plan && std::ranges::any_of(request.plan->layers, &LayerPlan::wide));
  if (asks_for_wide && !target.has_wide_activations && !target.mixes_formats)
    fail_input("The target '{}' has no 16-bit activations. Keep those layers in float instead.", target.name);
  const bool asks_for_tokens = std::ranges::count(request.rules, "per-token", &Rule::setting) > 0 ||
                               (request.plan && std::ranges::any_of(request.plan->layers, &LayerPlan::per_token));
  if (asks_for_tokens && !target.mixes_formats)
    fail_input("The target '{}' has no grids for each token. Keep those layers in float instead.", target.name);
}

}  // namespace

bool Request::may_learn() const {
  return asks_to_learn() || (!packs && options.refinement.rounding == Rounding::Auto && options.effort == Effort::Max &&
                             choices.has_low_bits() && !prunes());
}

fs::path Request::plan_file() const { return beside(output, ".plan.json"); }
fs::path Request::report_file() const { return beside(output, ".report.html"); }
fs::path Request::rounding_checkpoint() const { return beside(output, ".rounding-checkpoint.npz"); }
std::string Request::file_prefix() const { return imitation ? imitation->folder / "" : beside(output, "."); }

bool Request::keeps_plan() const {
  std::error_code absent;
  return fs::equivalent(plan_file(), options.plan, absent);
}

std::vector<fs::path> outputs_of(const Request& request) {
  std::vector<fs::path> outputs = with_external_data(request.output);
  if (!request.keeps_plan()) outputs.insert(outputs.end(), {request.plan_file(), learned_file(request.plan_file())});
  outputs.push_back(request.report_file());
  if (request.calibrates()) outputs.push_back(request.statistics_file);
  for (const std::string& name : target_file_names(request.target.name))
    outputs.emplace_back(request.file_prefix() + name);
  if (request.imitation) std::ranges::copy(request.imitation->other_outputs, std::back_inserter(outputs));
  if (!request.encoder.empty())
    std::ranges::copy(with_external_data(own_encoder_file(request.output)), std::back_inserter(outputs));
  if (request.may_learn()) outputs.push_back(request.rounding_checkpoint());
  return outputs;
}

JobInputs inputs_of(const Request& request) {
  const QuantizeOptions& options = request.options;
  JobInputs inputs{request.source, options.engine, {options.data, options.eval_data}, {options.config}};
  if (request.plan) inputs.files.push_back(options.plan);
  if (request.plan && has_learned_values(*request.plan)) inputs.files.push_back(learned_file(options.plan));
  if (request.cache) inputs.files.insert(inputs.files.end(), {options.from_cache, origin_file(options.from_cache)});
  if (!request.encoder.empty()) std::ranges::copy(model_files(request.encoder), std::back_inserter(inputs.files));
  return inputs;
}

Request for_weights_alone(Request request) {
  const QuantizeOptions& options = request.options;
  const RefinementOptions& refinement = options.refinement;
  const bool has_samples = !options.data.path.empty();
  const auto refuse = [&](bool is_asked, std::string_view what) {
    if (!is_asked) return;
    fail_input(
        "Cannot use {} where only weights are quantized, as for a decoder's tokens, with --bits w4 or w8, and without "
        "samples. {}",
        what, has_samples ? "Drop it." : "Drop it, or give a few hundred real samples with --data.");
  };
  const auto sets_grids = [](const Rule& rule) { return rule.setting != "float" && rule.setting != "int8"; };
  refuse(!request.target.quantizes_tables, formatted("the target '{}'", request.target.name));
  refuse(refinement.float8 || (refinement.weight_bits != 4 && refinement.weight_bits != 8) ||
             (refinement.activation_bits != kFloatBits && refinement.activation_bits != refinement.weight_bits),
         "other bits than w4 or w8");
  refuse(options.budget || !options.tune_for.empty(), "a budget or --tune-for");
  refuse(options.calibrator != QuantizeOptions().calibrator || !options.statistics.empty() || request.cache,
         "a calibrator, statistics or a cache");
  refuse(std::ranges::any_of(request.rules, sets_grids), "other settings than float and int8");
  refuse(request.asks_to_learn() || request.prunes() || refinement.reestimate_batch_norm,
         "learned rounding, pruning or BatchNorm's statistics");
  refuse(!has_samples && refinement.rounding == Rounding::Gptq, "GPTQ");
  request.packs = true;
  check_outputs(outputs_of(request), inputs_of(request));
  return request;
}

Request parse_request(const fs::path& model, const fs::path& output, const QuantizeOptions& options,
                      std::optional<Imitation> imitation) {
  Request request{
      .source = find_decoder_file(model), .output = output, .options = options, .imitation = std::move(imitation)};
  request.statistics_file = options.statistics.empty() ? beside(output, ".stats") : options.statistics;
  request.rules = rules_of(options);
  request.choices = choices_of(options);
  if (!options.statistics.empty() && !(options.plan.empty() && options.from_cache.empty()))
    fail_input("Cannot combine --statistics with --plan or --from-cache, which calibrate nothing. Drop it.");
  if (!options.plan.empty()) request.plan = read_plan(options, !request.rules.empty());
  if (request.plan && options.outputs.empty()) request.options.outputs = request.plan->outputs;
  request.target = find_target(request.plan ? request.plan->target : options.target);
  const auto is_float8 = [](const TensorPlan& tensor) { return tensor.grid.format.is_float8(); };
  if (request.plan ? std::ranges::any_of(request.plan->tensors, is_float8) : options.refinement.float8)
    request.target = in_float8(std::move(request.target));
  // Dipoorlet's files have a range for every tensor.
  if (request.imitation) request.target.spread = Spread::Everywhere;
  check_refinement(request);
  if (!options.from_cache.empty()) request.cache = read_cache(request);
  check_target(request);
  const bool has_nothing_to_calibrate = request.calibrates() && options.data.path.empty() && !request.imitation;
  if (options.refinement.activation_bits == kFloatBits || has_nothing_to_calibrate ||
      (request.plan && !request.plan->packed.empty()))
    return for_weights_alone(std::move(request));
  if ((options.budget || !options.tune_for.empty()) && !request.calibrates())
    fail_input("--max-drop and --tune-for choose by calibrating and measuring. Give --data, and no Plan or cache.");
  check_outputs(outputs_of(request), inputs_of(request));
  return request;
}

}  // namespace octile
