// The stage of the quantize job that measures the model that will be written, and sums up.

#include <algorithm>
#include <set>

#include "core/collective.h"
#include "core/error.h"
#include "core/hash.h"
#include "core/text.h"
#include "pipeline/input_ranges.h"
#include "pipeline/quantize/stages.h"
#include "pipeline/quantize/tasks.h"
#include "pipeline/samples.h"
#include "quant/model/measurable.h"
#include "quant/model/operator_traits.h"
#include "quant/statistics/diagnosis.h"
#include "quant/thresholds.h"

namespace octile {
namespace {

constexpr const char* kRemedy = ". Measure the task before deploying, and add --keep-float rules if it suffers.";

std::string collapse_warning(const OutputQuality& output, const std::string& name) {
  std::string level = formatted("its SQNR is {:.1f} dB", output.sqnr_db);
  if (!output.worst_slice.empty() && output.worst_slice_sqnr_db < kCollapsedSliceDb) {
    level += formatted(", and {:.1f} dB at {}", output.worst_slice_sqnr_db, output.worst_slice);
  } else if (output.sqnr_db >= kCollapsedDb) {
    level += " in the check, but far lower in other samples";
  }
  return formatted(
      "The output {} has collapsed: {}. Do not deploy this model. Check that the samples are like those in use, and "
      "relax any rule or Plan entry that forces INT8.",
      name, level);
}

/// "" if the output is good. Where the samples leave doubt, it counts as one standard error worse than they show.
std::string doubt_about(const OutputQuality& output, double standard_error_db, const std::string& name) {
  std::string level;
  if (output.sqnr_db < kDoubtfulDb) {
    level = formatted("keeps only {:.1f} dB", output.sqnr_db);
  } else if (!output.worst_slice.empty() && output.worst_slice_sqnr_db < kCollapsedDb) {
    // Columns with offsets of their own hide one another's noise in the whole.
    level = formatted("keeps only {:.1f} dB in {}", output.worst_slice_sqnr_db, output.worst_slice);
  } else if (output.sqnr_db - standard_error_db < kDoubtfulDb) {
    level = formatted("may keep only {:.1f} dB", output.sqnr_db - standard_error_db);
  } else {
    return "";
  }
  return formatted("The output {} {}, at which some results change{}", name, level, kRemedy);
}

/// One for each group of like outputs, about its worst.
std::vector<std::string> warnings_of_outputs(const std::vector<OutputQuality>& outputs,
                                             std::span<const double> errors_db) {
  std::vector<std::size_t> poor;
  std::vector<std::string> names;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].collapsed && doubt_about(outputs[i], errors_db[i], "").empty()) continue;
    poor.push_back(i);
    names.push_back(outputs[i].name);
  }
  std::vector<std::string> warnings;
  for (const std::vector<std::size_t>& group : like_names(names)) {
    const std::size_t worst = poor[std::ranges::min(
        group, {}, [&](std::size_t i) { return std::pair(!outputs[poor[i]].collapsed, outputs[poor[i]].sqnr_db); })];
    const OutputQuality& output = outputs[worst];
    const std::string name = name_of_group(output.name, group.size());
    warnings.push_back(output.collapsed ? collapse_warning(output, name) : doubt_about(output, errors_db[worst], name));
  }
  return warnings;
}

/// "" unless the task is harmed. An SQNR of probabilities hides that, since most of them are pinned to 0 or 1.
std::string harm_to(const TaskResult& task) {
  const auto count = static_cast<double>(task.count);
  const double changed = static_cast<double>(task.clear_changes) / count;
  if (task.kind != "boxes" && changed > kToleratedClearChanges) {
    return formatted(
        "The output '{}' picks another class than the float model in {:.0f} of {}, and {} of those had been clear",
        task.output, (1 - task.agreement) * count, counted(task.count, "decision"), task.clear_changes);
  }
  if (task.kind == "boxes" && changed > kToleratedBoxChanges)
    return formatted("The model loses or adds {} of {} boxes that it or the float model is sure of", task.clear_changes,
                     task.count);
  if (task.score_drift > kToleratedScoreDrift)
    return formatted("The boxes' scores move by {:.3f}, so some will cross any threshold that you set",
                     task.score_drift);
  return "";
}

/// The least of many slices is partly chance, so kept-out samples alone do not condemn an output: the judging ones
/// count too. A collapse on those alone does.
std::vector<OutputQuality> qualities_in_check(const Workbench& bench, const Candidate& candidate,
                                              std::span<const Comparison> certified) {
  std::vector<OutputQuality> outputs = qualities_of(certified);
  if (candidate.judged.empty()) return outputs;
  Comparison both = merged(candidate.judged);
  const std::vector<OutputQuality> in_judging = both.qualities();
  both.merge(merged(certified));
  const std::vector<OutputQuality> in_both = both.qualities();
  for (std::size_t i = 0; i < outputs.size(); ++i)
    outputs[i].collapsed =
        in_judging[i].collapsed || (outputs[i].collapsed && (bench.evaluation || in_both[i].collapsed));
  return outputs;
}

/// Other files are meant for CPUs with VNNI or for accelerators, and may saturate on this machine.
bool is_exact_on_every_cpu(const WeightFormat& weights) {
  return weights.stored_unsigned || weights.float8 || !weights.symmetric || weights.limit <= 64;
}

/// Runs `model` in ONNX Runtime with its default options, as most users will, and warns if it is refused there or comes
/// out worse than in the engine. Fails the result if it is of no use in the target's runtime.
void check_in_stock_runtime(const Workbench& bench, const Model& model, std::span<const Comparison> certified,
                            QuantizeResult& result) {
  constexpr std::size_t kMostNodes = 8192;  // It takes time that grows with their square to open a model.
  constexpr std::size_t kMostBatches = 8;
  constexpr double kToleratedLossDb = 3;
  if (model.graph.nodes.size() > kMostNodes) return;
  const bool is_target = bench.target.name.starts_with("ort");
  References some = bench.examination.references;
  const bool compares = is_exact_on_every_cpu(bench.target.weights);
  if (!some.stream) some.batches.resize(std::min(some.batches.size(), compares ? kMostBatches : 1));
  Testbed testbed = bench.testbed;
  testbed.runtime.stock = true;
  testbed.floats_on_gpu = false;
  std::vector<Comparison> by_sample;
  try {
    by_sample = measure_each(testbed, some, open_exact(testbed, model));
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::BadInput) throw;
    result.warnings.push_back(
        formatted("ONNX Runtime with its default options does not run the quantized model. {}", error.what()));
    result.passed = result.passed && !is_target;
    return;
  }
  // A tie that falls the other way in one sample says nothing of the runtime.
  certified = certified.first(by_sample.size());
  if (!compares || loss_change(certified, by_sample).db < kToleratedLossDb / 2) return;
  const std::vector<OutputQuality> in_stock = merged(by_sample).qualities();
  const std::vector<OutputQuality> in_engine = merged(certified).qualities();
  for (std::size_t i = 0; i < in_stock.size(); ++i) {
    if (result.outputs[i].collapsed ||
        in_stock[i].sqnr_db >= std::min(in_engine[i].sqnr_db - kToleratedLossDb, kAmpleDb))
      continue;
    result.warnings.push_back(formatted(
        "In ONNX Runtime with its default options, the output '{}' keeps {:.1f} dB in place of {:.1f}: one of its "
        "rewrites changes the result. Run the model there with ORT_DISABLE_ALL, or with Octile's engine.",
        in_stock[i].name, in_stock[i].sqnr_db, in_engine[i].sqnr_db));
    result.passed = result.passed && !(is_target && in_stock[i].collapsed);
  }
}

Verdict examine(const Request& request, const Workbench& bench, const Candidate& candidate) {
  const Model model = quantized_model(bench, candidate, bench.measurable);
  const EngineOptions& engine = request.options.engine;
  const auto session = std::make_shared<Session>(model, engine);
  Verdict verdict;
  QuantizeResult& result = verdict.result;
  if (!bench.samples) {
    result.warnings.emplace_back(kUncheckedWarning);
    if (!request.packs) verdict.kernels = session->inspect(example_feed(request.options.data, bench.measurable, 0));
    return verdict;
  }
  const References& references = bench.examination.references;
  verdict.kernels = session->inspect(references.batches.front().feed);
  verdict.kernel_choices = session->kernel_choices();
  const Model pinned = with_pinned_inputs(model, bench.testbed.pinned);
  const Runnable run = share_session(
      bench.testbed.pinned.empty() ? session : std::make_shared<Session>(pinned, engine, verdict.kernel_choices));
  std::vector<TensorMap> actual;
  const std::vector<Comparison> certified = measure_each(bench.testbed, references, run, &actual);
  result.outputs = qualities_in_check(bench, candidate, certified);
  result.tasks = compare_tasks(bench.measurable, bench.testbed, references, actual);
  result.passed = std::ranges::none_of(result.outputs, &OutputQuality::collapsed);
  if (bench.evaluation) {
    InputRangeCheck ranges(model, bench.testbed.pad_mask);
    for (const Batch& batch : references.batches) ranges.add(batch.feed);
    append(result.warnings, ranges.warnings());
  }
  for (const TaskResult& task : result.tasks) {
    if (const std::string harm = harm_to(task); !harm.empty()) result.warnings.push_back(harm + kRemedy);
  }
  append(result.warnings, warnings_of_outputs(result.outputs, merged(certified).standard_errors_db(certified)));
  check_in_stock_runtime(bench, pinned, certified, result);
  return verdict;
}

/// Explains an INT8 share that is lower than the Plan suggests.
std::vector<std::string> notes_of_fallbacks(const Plan& plan, const std::vector<LayerReport>& kernels) {
  std::set<std::string> quantized;
  for (const LayerPlan& layer : plan.layers) {
    if (layer.int8) quantized.insert(layer.name);
  }
  std::vector<const LayerReport*> layers;
  for (const LayerReport& layer : kernels) {
    if (layer.fallback && layer.multiply_adds > 0 && quantized.contains(layer.name)) layers.push_back(&layer);
  }
  if (layers.empty()) return {};
  return {formatted("Octile's engine leaves {} to ONNX Runtime, in float and no faster than before. For '{}', {}.",
                    counted(std::ssize(layers), "quantized layer"), layers.front()->name, layers.front()->reason)};
}

/// The engine simulates some vendors' grids in float, and FP8 on most devices, so its own precisions say nothing of the
/// accelerator's.
double int8_share_of(const Workbench& bench, const Plan& plan, std::vector<LayerReport> kernels) {
  std::set<std::string> quantized;
  for (const LayerPlan& layer : plan.layers) {
    if (layer.is_on_grids() && (layer.weights || layer.op == "MatMul" || layer.op == "Gemm"))
      quantized.insert(layer.name);
  }
  const auto is_quantized = [&](const std::string& node) { return quantized.contains(node); };
  const bool is_simulated = bench.target.is_simulated || bench.target.weights.float8;
  for (LayerReport& kernel : kernels) {
    if (is_simulated && std::ranges::any_of(kernel.nodes, is_quantized)) kernel.precision = "int8";
  }
  return int8_mac_share(kernels);
}

}  // namespace

void describe_layers(const Plan& plan, QuantizeResult& result) {
  result.weights_only = !plan.packed.empty();
  result.int8_layers = std::ssize(plan.packed);
  std::int64_t widened = 0;
  for (const LayerPlan& layer : plan.layers) {
    if (!layer.int8) result.float_layers.push_back({layer.name, layer.reason});
    if (layer.is_wide_alone()) result.wide_layers.push_back({layer.name, layer.reason});
    if (layer.weights && layer.weights->format.is_float8()) result.float8 = true;
    if (layer.is_on_grids() && (layer.recurrence || has_trait({.op = layer.op}, Trait::Weighted))) ++result.int8_layers;
    widened += layer.widened_scales > 0 ? 1 : 0;
  }
  if (widened == 0) return;
  result.notes.push_back(
      formatted("Weight scales were widened in {} so that each bias fits INT32; the Plan names them.",
                counted(widened, "layer")));
}

Verdict check(const Request& request, const Workbench& bench, const Candidate& candidate) {
  Verdict verdict = examine(request, bench, candidate);
  QuantizeResult& result = verdict.result;
  if (std::ranges::none_of(result.outputs, &OutputQuality::collapsed)) append(result.notes, candidate.remarks.repairs);
  for (const Remarks* earlier : {&candidate.remarks, &bench.remarks}) {
    result.notes.insert(result.notes.begin(), earlier->notes.begin(), earlier->notes.end());
    result.warnings.insert(result.warnings.begin(), earlier->warnings.begin(), earlier->warnings.end());
  }
  result.samples = bench.samples ? bench.samples->dataset.size : 0;
  result.check_samples = bench.examination.samples;
  result.checked_on = bench.examination.kind;
  result.int8_mac_share = int8_share_of(bench, candidate.plan, verdict.kernels);
  result.budget = candidate.budget;
  result.tuning = candidate.tuning;
  if (request.calibrates()) append(result.notes, find_outlier_channels(candidate.plan, candidate.basis->statistics));
  describe_layers(candidate.plan, result);
  if (!bench.target.is_simulated && !result.float8)
    append(result.notes, notes_of_fallbacks(candidate.plan, verdict.kernels));
  if (result.int8_layers == 0 && result.wide_layers.empty() && !result.tuning) {
    result.warnings.emplace_back(
        "No layer runs in INT8, so the model gains nothing. The Plan gives the reason for each layer.");
    result.passed = false;
  }
  if (result.budget && !result.budget->met) {
    result.warnings.emplace_back("The accuracy budget was missed. The closest model was written.");
    result.passed = false;
  }
  require_agreement(hash_text(std::filesystem::absolute(request.output).string()), "their output");
  return verdict;
}

}  // namespace octile
