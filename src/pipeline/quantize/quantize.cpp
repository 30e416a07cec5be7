// The quantize job: puts its stages in order, sums up and writes the files.

#include "octile/quantize.h"

#include <algorithm>
#include <set>

#include "core/collective.h"
#include "core/error.h"
#include "core/files.h"
#include "core/hash.h"
#include "core/text.h"
#include "graph/model_files.h"
#include "graph/onnx_io.h"
#include "pipeline/publication.h"
#include "pipeline/quantize/goals.h"
#include "pipeline/quantize/job.h"
#include "pipeline/quantize/refinement.h"
#include "pipeline/quantize/stock_check.h"
#include "targets/targets.h"

namespace octile {
namespace {

namespace fs = std::filesystem;

fs::path plan_file(const QuantizeJob& job) { return beside(job.output, ".plan.json"); }
fs::path report_file(const QuantizeJob& job) { return beside(job.output, ".report.html"); }

/// Whether the Plan that was given already is where the output's belongs.
bool keeps_plan(const QuantizeJob& job) {
  std::error_code absent;
  return fs::equivalent(plan_file(job), job.options.plan, absent);
}

/// With its external data, which is as large as the constants.
std::int64_t size_of(const fs::path& file, const Model& model) {
  std::uintmax_t constants = 0;
  for (const auto& [name, constant] : model.graph.constants) constants += constant.byte_size();
  return static_cast<std::int64_t>(std::max(fs::file_size(file), constants));
}

/// Explains an INT8 share that is lower than the Plan suggests.
void note_fallbacks(QuantizeJob& job) {
  std::set<std::string> quantized;
  for (const LayerPlan& layer : job.plan.layers) {
    if (layer.int8) quantized.insert(layer.name);
  }
  std::vector<const LayerReport*> layers;
  for (const LayerReport& layer : job.kernels) {
    if (layer.fallback && layer.multiply_adds > 0 && quantized.contains(layer.name)) layers.push_back(&layer);
  }
  if (layers.empty()) return;
  job.result.notes.push_back(
      formatted("Octile's engine leaves {} to ONNX Runtime, in float and no faster than before. For '{}', {}.",
                counted(std::ssize(layers), "quantized layer"), layers.front()->name, layers.front()->reason));
}

void summarize(QuantizeJob& job) {
  const std::set<std::string> weighted{"Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU"};
  int widened = 0;
  for (const LayerPlan& layer : job.plan.layers) {
    if (!layer.int8) job.result.float_layers.push_back({layer.name, layer.reason});
    if (layer.int8 && weighted.contains(layer.op)) ++job.result.int8_layers;
    widened += layer.reason.ends_with("fits INT32") ? 1 : 0;
  }
  if (widened > 0) {
    job.result.notes.push_back(
        formatted("Weight scales were widened in {} so that each bias fits INT32; the Plan names them.",
                  counted(widened, "layer")));
  }
  note_fallbacks(job);
  if (job.collapsed.empty()) append(job.result.notes, job.repairs);
  warn_of_poor_outputs(job);
  const bool has_purpose = job.result.int8_layers > 0 || job.result.tuning;
  if (!has_purpose) {
    job.result.warnings.emplace_back(
        "No layer runs in INT8, so the model gains nothing. The Plan gives the reason for each layer.");
  }
  const bool missed = job.result.budget && !job.result.budget->met;
  if (missed) job.result.warnings.emplace_back("The accuracy budget was missed. The closest model was written.");
  const bool deploys = check_in_stock_runtime(job);
  job.result.passed = job.collapsed.empty() && has_purpose && !missed && deploys;
}

bool calibrates(const QuantizeOptions& options) { return options.plan.empty() && options.from_cache.empty(); }

Publication publication_of(const QuantizeJob& job) {
  Publication publication{.output = job.output, .passed = job.result.passed, .inputs = model_files(job.source)};
  std::ranges::copy(inputs_of(job).files, std::back_inserter(publication.inputs));
  if (keeps_plan(job)) publication.inputs.push_back(learned_file(plan_file(job)));
  // Ranges hold only for the float model that was written with them.
  const std::vector<std::string> own = target_file_names(job.target.name);
  if (own.empty() || !fs::exists(file_prefix(job) + own.front())) return publication;
  for (const std::string& name : all_target_file_names()) {
    if (std::ranges::count(own, name) == 0) publication.stale.emplace_back(file_prefix(job) + name);
  }
  return publication;
}

}  // namespace

QuantizeJob new_job(const fs::path& model, const fs::path& output, const QuantizeOptions& options) {
  return {.source = model,
          .output = output,
          .statistics_file = options.statistics.empty() ? beside(output, ".stats") : options.statistics,
          .options = options,
          .gather = {options.engine, options.batch, options.pad_mask}};
}

void decide(QuantizeJob& job) {
  decide(job, [] {});
}

void decide(QuantizeJob& job, const std::function<void()>& last_stage) {
  const QuantizeOptions& options = job.options;
  read_options(job);
  read_refinement_options(job);
  check_target(job);
  check_outputs(outputs_of(job), inputs_of(job));
  prepare_model(job);
  job.result.float_bytes = size_of(job.source, job.original);
  if (calibrates(options) || !options.data.path.empty()) prepare_samples(job);
  check_goals(job);
  if (calibrates(options)) {
    find_plan(job);
  } else if (!options.from_cache.empty()) {
    plan_from_cache(job);
  } else {
    follow_plan(job);
  }
  refine_weights(job);
  last_stage();
  if (is_first_rank()) pursue_goals(job);
  complete_records(job);
  if (job.evaluation) check_on_evaluation_samples(job);
  summarize(job);
  require_agreement(hash_text(fs::absolute(job.output).string()), "their output");
}

std::vector<fs::path> outputs_of(const QuantizeJob& job) {
  std::vector<fs::path> outputs = with_external_data(job.output);
  if (!keeps_plan(job)) outputs.insert(outputs.end(), {plan_file(job), learned_file(plan_file(job))});
  outputs.push_back(report_file(job));
  if (calibrates(job.options)) outputs.push_back(job.statistics_file);
  for (const std::string& name : target_file_names(job.target.name.empty() ? job.options.target : job.target.name))
    outputs.emplace_back(file_prefix(job) + name);
  outputs.insert(outputs.end(), job.other_outputs.begin(), job.other_outputs.end());
  outputs.insert(outputs.end(), job.checkpoints.begin(), job.checkpoints.end());
  return outputs;
}

JobInputs inputs_of(const QuantizeJob& job) {
  const QuantizeOptions& options = job.options;
  JobInputs inputs{job.source, options.engine, {options.data, options.eval_data}, {options.config}};
  if (!options.plan.empty()) inputs.files.push_back(options.plan);
  if (!options.plan.empty() && !job.plan.learned.empty()) inputs.files.push_back(learned_file(options.plan));
  if (!options.from_cache.empty())
    inputs.files.insert(inputs.files.end(), {options.from_cache, origin_file(options.from_cache)});
  return inputs;
}

void divert(QuantizeJob& job, const fs::path& output) {
  job.result.warnings.push_back(rejection_warning(job.output, output));
  job.output = output;
  check_outputs(outputs_of(job), inputs_of(job));
}

void write_files(QuantizeJob& job, const std::function<void(const Model&)>& write_more) {
  if (!job.result.passed && holds_good_model(job.output)) divert(job, rejected_file(job.output));
  const Model model = quantized_model(job, job.model);
  FileSet files;
  save_model(model, job.output);
  job.result.quantized_bytes = static_cast<std::int64_t>(files.bytes());
  job.result.files = {job.output};
  write_target_files(job, model);
  if (!keeps_plan(job)) {
    save_plan(job.plan, plan_file(job));
    job.result.files.push_back(plan_file(job));
    if (!job.plan.learned.empty()) job.result.files.push_back(learned_file(plan_file(job)));
  }
  if (calibrates(job.options)) job.result.files.push_back(job.statistics_file);
  for (const fs::path& checkpoint : job.checkpoints) files.retire(checkpoint);
  if (write_more) write_more(model);
  append(job.result.warnings, publish(files, publication_of(job)));
}

QuantizeResult quantize(const fs::path& model, const fs::path& output, const QuantizeOptions& options) {
  QuantizeJob job = new_job(model, output, options);
  decide(job);
  if (!is_first_rank()) return std::move(job.result);
  write_files(job, [&](const Model& quantized) {
    if (job.evaluation) evaluate_result(job, quantized);
    if (options.report) write_report(job, quantized, report_file(job));
  });
  return std::move(job.result);
}

}  // namespace octile
