// The first stages of the quantize job: reads the Plan, the model and the samples.

#include "core/error.h"
#include "core/text.h"
#include "data/data_files.h"
#include "data/feeder.h"
#include "engine/session.h"
#include "graph/defaults.h"
#include "graph/simplify.h"
#include "graph/widening.h"
#include "pipeline/measuring.h"
#include "pipeline/quantize/job.h"
#include "pipeline/records.h"
#include "pipeline/samples.h"
#include "quant/model/preparation.h"
#include "quant/model/recurrent.h"
#include "targets/targets.h"

namespace octile {
namespace {

std::vector<Rule> rules_of(const QuantizeOptions& options) {
  std::vector<Rule> rules = options.config.empty() ? std::vector<Rule>{} : read_rules(options.config);
  for (const std::string& selector : options.keep_float) rules.push_back({selector, "float"});
  for (const std::string& text : options.overrides) rules.push_back(parse_rule(text));
  return rules;
}

Calibrator calibrator_of(const QuantizeOptions& options) {
  const std::optional<Calibrator> calibrator = parse_calibrator(options.calibrator);
  if (calibrator && calibrator->kind != Calibrator::Kind::Fixed) return *calibrator;
  fail_input("There is no calibrator '{}'. Choose auto, minmax, percentile, percentile:P, entropy, mse or octav.",
             options.calibrator);
}

void read_plan(QuantizeJob& job) {
  job.plan = load_plan(job.options.plan);
  const QuantizeOptions defaults;
  const bool other_target =
      job.options.target != defaults.target && find_target(job.options.target).name != job.plan.target;
  if (other_target || !job.rules.empty() || job.options.calibrator != defaults.calibrator) {
    fail_input(
        "Cannot combine the Plan '{}' with another target, a calibrator or rules. Edit the Plan, or drop --plan.",
        job.options.plan.string());
  }
  if (job.options.outputs.empty()) job.options.outputs = job.plan.outputs;
  if (!job.plan.outputs.empty() && job.options.outputs != job.plan.outputs) {
    fail_input("Cannot combine the Plan '{}', which cuts the model at {}, with other outputs. Drop --outputs.",
               job.options.plan.string(), joined(job.plan.outputs));
  }
}

/// Reads the model as the Plan had it, or else as the data feeds it.
void read_model(QuantizeJob& job) {
  QuantizeOptions& options = job.options;
  const std::vector<std::string>& planned = job.plan.fed_defaults;
  FedModel loaded = load_model_feeding(
      job.source, options.plan.empty() ? array_names(options.data) : std::set(planned.begin(), planned.end()));
  job.original = std::move(loaded.model);
  job.fed_defaults = std::move(loaded.fed_defaults);
  for (const auto& [key, value] : job.plan.metadata) job.original.metadata[key] = value;
  options.pad_mask = job.gather.pad_mask = pad_mask_of(job.original, options.pad_mask);
  record_pad_mask(job.original, options.pad_mask);
  if (!options.plan.empty() && options.fold_batch_norm)
    options.fold_batch_norm = job.plan.model_hash != hash_graph(job.original.graph, 1);
}

/// Samples bring their own record. Without any, it comes from the options alone.
void record_preprocessing(const DataOptions& data, Model& model) {
  if (!data.path.empty() || data.preprocess.empty()) return;
  const Feeder feeder(data, model.graph.inputs, model.metadata);
  if (feeder.recipe()) model.metadata[kRecipeKey] = record_recipe(*feeder.recipe());
}

}  // namespace

void read_options(QuantizeJob& job) {
  job.rules = rules_of(job.options);
  job.candidate.choices.calibrator = calibrator_of(job.options);
  if (!job.options.statistics.empty() && !(job.options.plan.empty() && job.options.from_cache.empty()))
    fail_input("Cannot combine --statistics with --plan or --from-cache, which calibrate nothing. Drop it.");
  if (!job.options.plan.empty()) read_plan(job);
  job.target = find_target(job.options.plan.empty() ? job.options.target : job.plan.target);
}

void prepare_model(QuantizeJob& job) {
  read_model(job);
  require_float_model(job.original);
  record_preprocessing(job.options.data, job.original);
  job.model = job.original;
  if (!job.options.outputs.empty()) cut_at_outputs(job.model, job.options.outputs);
  if (widen_to_float32(job.model.graph)) {
    job.result.notes.emplace_back(
        "The model's 16-bit float layers were widened to FP32; its inputs and outputs keep their types.");
  }
  simplify(job.model, evaluate_constants, {.fold_batch_norm = job.options.fold_batch_norm});
  // Of the model as given, so that a Plan outlives changes to the simplifier that keep the names it uses.
  job.model_hash = hash_graph(job.original.graph, job.options.fold_batch_norm ? 0 : 1);

  Measuring part = prepare_measuring(with_hidden_states(job.model), job.options.engine, job.options.pad_mask);
  job.measurable = job.candidate.model = std::move(part.model);
  job.testbed = std::move(part.testbed);
  append(job.result.notes, part.notes);
  append(job.result.notes,
         apply_rules(job.rules, job.original.graph, job.measurable.graph, job.target, job.candidate.choices));
}

void prepare_samples(QuantizeJob& job) {
  if (job.options.data.path.empty())
    fail_input("Cannot quantize '{}' without samples. Give some with --data.", job.source.string());
  const bool wants_labels = job.options.budget && job.options.eval_data.path.empty();
  job.samples = survey_samples(open_samples(job.options.data, job.original, job.options.engine, wants_labels),
                               job.testbed.threads);
  for (const auto& [key, value] : job.samples->dataset.metadata)
    job.original.metadata[key] = job.model.metadata[key] = value;
  if (!job.options.eval_data.path.empty())
    job.evaluation = open_samples(job.options.eval_data, job.original, job.options.engine, true);
  for (const std::string& input : job.samples->constant_inputs) {
    job.result.warnings.push_back(formatted(
        "The input '{}' is the same in every sample. If it varies in use, vary it here; a state needs --state.",
        input));
  }

  const bool has_kept_out = !job.samples->kept_out.empty();
  const std::vector<std::int64_t>& checked = has_kept_out ? job.samples->kept_out : job.samples->calibration;
  job.references = run_references(job.testbed, job.measurable,
                                  read_batches(job.samples->dataset, checked, job.model, job.testbed.threads));
  if (has_kept_out)
    observe_variation(job.testbed, job.measurable, job.references, job.samples->dataset, job.samples->calibration);
  job.result.samples = job.samples->dataset.size;
  job.result.check_samples = std::ssize(checked);
  job.result.checked_on = has_kept_out ? "kept-out samples" : "calibration samples";
  if (!has_kept_out) {
    job.result.warnings.push_back(
        formatted("With only {}, none was kept out and the check is optimistic. Give a few hundred.",
                  counted(job.result.samples, "sample")));
  }
}

}  // namespace octile
