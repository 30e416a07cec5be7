// The quantize job: puts its stages in order, sums up and writes the files.

#include "octile/quantize.h"

#include <algorithm>
#include <set>

#include "core/collective.h"
#include "core/error.h"
#include "core/hash.h"
#include "core/text.h"
#include "graph/onnx_io.h"
#include "pipeline/quantize_goals.h"
#include "pipeline/quantize_job.h"
#include "pipeline/quantize_refinement.h"
#include "pipeline/samples.h"

namespace octile {
namespace {

namespace fs = std::filesystem;

fs::path beside(fs::path output, const char* extension) { return output.replace_extension(extension); }

/// With its external data, which is as large as the constants.
std::int64_t size_of(const fs::path& file, const Model& model) {
  std::uintmax_t constants = 0;
  for (const auto& [name, constant] : model.graph.constants) constants += constant.byte_size();
  return static_cast<std::int64_t>(std::max(fs::file_size(file), constants));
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
  warn_of_poor_outputs(job);
  const bool has_purpose = job.result.int8_layers > 0 || job.result.tuning;
  if (!has_purpose) {
    job.result.warnings.emplace_back(
        "No layer runs in INT8, so the model gains nothing. The Plan gives the reason for each layer.");
  }
  const bool missed = job.result.budget && !job.result.budget->met;
  if (missed) job.result.warnings.emplace_back("The accuracy budget was missed. The closest model was written.");
  job.result.passed = job.collapsed.empty() && has_purpose && !missed;
}

bool calibrates(const QuantizeOptions& options) { return options.plan.empty() && options.from_cache.empty(); }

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
  for (const fs::path& file : {job.output, beside(job.output, ".plan.json"), beside(job.output, ".plan.npz"),
                               beside(job.output, ".report.html"), job.statistics_file}) {
    if (!is_first_rank()) break;
    check_output(file, {job.source, options.data.path, options.eval_data.path, options.config, options.from_cache});
  }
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
  if (job.evaluation) check_on_evaluation_samples(job);
  summarize(job);
  require_agreement(hash_text(job.output.string()), "their output");
}

void write_files(QuantizeJob& job) {
  const Model model = quantized_model(job, job.model);
  job.result.files = {job.output};
  write_target_files(job, model);  // First, as it can still refuse.
  save_model(model, job.output);
  job.result.quantized_bytes = size_of(job.output, model);
  const fs::path plan_file = beside(job.output, ".plan.json");
  std::error_code absent;
  if (!fs::equivalent(plan_file, job.options.plan, absent)) {
    save_plan(job.plan, plan_file);
    job.result.files.push_back(plan_file);
    if (!job.plan.learned.empty()) job.result.files.push_back(learned_file(plan_file));
  }
  if (calibrates(job.options)) job.result.files.push_back(job.statistics_file);
}

QuantizeResult quantize(const fs::path& model, const fs::path& output, const QuantizeOptions& options) {
  QuantizeJob job = new_job(model, output, options);
  decide(job);
  if (!is_first_rank()) return std::move(job.result);
  write_files(job);
  if (job.evaluation) evaluate_written(job);
  if (options.report) write_report(job, beside(output, ".report.html"));
  return std::move(job.result);
}

}  // namespace octile
