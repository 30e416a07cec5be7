#include "pipeline/commands/lint.h"

#include <algorithm>

#include "core/error.h"
#include "core/log.h"
#include "core/tensors.h"
#include "core/text.h"
#include "graph/model_files.h"
#include "graph/onnx_io.h"
#include "pipeline/measuring.h"
#include "pipeline/outputs.h"
#include "pipeline/publication.h"
#include "pipeline/records.h"
#include "pipeline/samples.h"
#include "quant/statistics/gather.h"
#include "targets/lint.h"
#include "targets/repair.h"
#include "targets/targets.h"

namespace octile {
namespace {

constexpr std::int64_t kMostComparedSamples = 128;

/// Also records the preprocessing in the model.
Statistics calibrate_missing(Unquantized& original, const Target& target, const LintOptions& options) {
  Model& model = original.model;
  std::vector<std::string> tensors = tensors_without_grid(original, target);
  if (options.data.path.empty()) {
    if (tensors.empty()) return {};
    fail_input("Cannot repair '{}' without samples: it has no grid for {}, such as '{}'. Give some with --data.",
               model.source, counted(std::ssize(tensors), "tensor"), tensors.front());
  }
  const Dataset dataset = open_samples(options.data, model, options.engine);
  for (const auto& [key, value] : dataset.metadata) model.metadata[key] = value;
  // The outputs' ranges show whether the last layers may run in FP16.
  for (const TensorSpec& output : model.graph.outputs) {
    if (is_float(output.type) && std::ranges::count(tensors, output.name) == 0) tensors.push_back(output.name);
  }
  return {.tensors = gather_histograms(model, tensors, dataset,
                                       {.engine = options.engine, .pad_mask = pad_mask_of(model, "")})};
}

bool has_no_errors(const std::vector<Finding>& findings) {
  return std::ranges::count(findings, Severity::Error, &Finding::severity) == 0;
}

LintResult::Fix fix(const Model& model, const Target& target, const LintOptions& options) {
  if (const std::string pairs = unjudged_pairs(model.graph, target); !pairs.empty()) {
    fail_input("Cannot repair '{}': it has {} pairs. Quantize its float model for this target.", model.source, pairs);
  }
  Unquantized original = unquantize(model);
  const Statistics statistics = calibrate_missing(original, target, options);
  const Repair repaired = repair(original, target, statistics);
  LintResult::Fix result{options.output, repaired.grids, lint_model(repaired.model, target)};
  if (!options.data.path.empty()) {
    EvaluateOptions comparison{{options.data, options.engine}, model.source};
    if (comparison.data.max_samples == 0) comparison.data.max_samples = kMostComparedSamples;
    result.distance = evaluate_unsaved(repaired.model, options.output, comparison);
  }
  const bool passed = has_no_errors(result.findings);
  if (!passed && holds_good_model(options.output)) {
    result.file = rejected_file(options.output);
    check_outputs(with_external_data(result.file), {model.source, options.engine, {options.data}});
    warn("{}", rejection_warning(options.output, result.file));
  }
  FileSet files;
  save_model(repaired.model, result.file);
  for (const std::string& warning : publish(files, {result.file, passed, {}, model_files(model.source)}))
    warn("{}", warning);
  return result;
}

}  // namespace

bool LintResult::accepted() const { return has_no_errors(fix ? fix->findings : findings); }

LintResult lint(const std::filesystem::path& model, const LintOptions& options) {
  const Target target = find_target(options.target);
  if (!options.output.empty())
    check_outputs(with_external_data(options.output), {model, options.engine, {options.data}});
  const Model quantized = load_model(model);
  LintResult result{target.name, lint_model(quantized, target)};
  if (!options.output.empty()) result.fix = fix(quantized, target, options);
  return result;
}

}  // namespace octile
