#include "pipeline/quantize/workbench.h"

#include <algorithm>

#include "analysis/speed.h"
#include "core/collective.h"
#include "core/error.h"
#include "core/text.h"
#include "data/data_files.h"
#include "data/feeder.h"
#include "engine/devices.h"
#include "graph/defaults.h"
#include "graph/edit.h"
#include "graph/fused.h"
#include "graph/simplify.h"
#include "graph/widening.h"
#include "pipeline/measuring.h"
#include "pipeline/quantize/precisions.h"
#include "pipeline/quantize/stages.h"
#include "pipeline/records.h"
#include "pipeline/samples.h"
#include "quant/model/preparation.h"
#include "quant/model/recurrent.h"

namespace octile {
namespace {

constexpr std::int64_t kMostEvaluationSamples = 128;

Workbench bench_without_samples(const Request& request, FedModel loaded) {
  const QuantizeOptions& options = request.options;
  Workbench bench{.original = loaded.model, .model = std::move(loaded.model), .fed_defaults = loaded.fed_defaults};
  if (!options.outputs.empty()) cut_at_outputs(bench.model, options.outputs);
  if (widen_to_float32(bench.model.graph)) {
    bench.remarks.notes.emplace_back(
        "The model's 16-bit float layers were widened to FP32; its inputs and outputs keep their types.");
  }
  Preparation preparation{.expands_fused = true};
  if (request.plan) preparation = preparation_of(bench.original.graph, request.plan->model_hash).value_or(preparation);
  preparation.folds_batch_norm &= options.fold_batch_norm;
  preparation.expands_fused = preparation.expands_fused && expand_fused_operators(bench.model);
  if (preparation.expands_fused)
    bench.remarks.notes.emplace_back(
        "ONNX Runtime's fused operators were written as standard ones, so that they can be quantized.");
  simplify(bench.model, evaluate_constants, {.fold_batch_norm = preparation.folds_batch_norm});
  drop_empty_inputs(bench.model.graph);
  if (request.target.adapt && !request.imitation) request.target.adapt(bench.model);
  // Of the model as given, so that a Plan outlives changes to the simplifier that keep the names it uses.
  bench.model_hash = hash_graph(bench.original.graph, preparation);

  Measuring part = prepare_measuring(with_hidden_states(bench.model), options.engine, options.pad_mask);
  bench.measurable = std::move(part.model);
  bench.testbed = std::move(part.testbed);
  // Several processes must make the same choices, whatever their GPUs.
  bench.testbed.engine = options.engine;
  if (world().size() > 1) bench.testbed.engine = {"cpu", options.engine.threads};
  bench.testbed.engine.operator_libraries = options.engine.operator_libraries;
  bench.gather = {options.engine, options.batch, bench.testbed.pad_mask};
  bench.thoroughness = options.effort == Effort::Max ? 4 : 1;
  bench.target = request.target;
  bench.choices = request.choices;
  append(bench.remarks.notes, part.notes);
  append(bench.remarks.notes,
         request.packs
             ? apply_packing_rules(request.rules, bench.original.graph, bench.measurable.graph, bench.choices)
             : apply_rules(request.rules, bench.original.graph, bench.measurable.graph, bench.target, bench.choices));
  if (options.refinement.steps > 0 && !request.may_learn())
    bench.remarks.warnings.emplace_back("--steps had no effect: it is for learned rounding, which --rounding chooses.");
  return bench;
}

std::vector<std::string> warnings_about(const SampleSets& samples) {
  std::vector<std::string> warnings;
  for (const std::vector<std::size_t>& group : like_names(samples.constant_inputs)) {
    warnings.push_back(
        formatted("The input {} is the same in every sample. If it varies in use, vary it here; a state needs --state.",
                  name_of_group(samples.constant_inputs[group[0]], group.size())));
  }
  if (!samples.keeps_any_out()) {
    warnings.push_back(formatted("With only {}, none was kept out and the check is optimistic. Give a few hundred.",
                                 counted(samples.dataset.size, "sample")));
  }
  return warnings;
}

/// As a stream, if the samples are steps of one.
References references_on(const Workbench& bench, const Runnable& float_model, const Dataset& dataset,
                         std::span<const std::int64_t> positions) {
  const Testbed& testbed = bench.testbed;
  References references =
      run_references(testbed, float_model, read_batches(dataset, positions, bench.model, testbed.threads));
  if (testbed.pinned.empty() && references.batches.size() == positions.size())
    references.stream = find_stream(float_model, dataset, positions, references.results);
  return references;
}

References with_padded_copies(const Testbed& testbed, const Runnable& float_model, References references) {
  if (references.stream) return references;
  References padded = run_references(testbed, float_model, padded_copies(references.batches));
  std::ranges::move(padded.batches, std::back_inserter(references.batches));
  std::ranges::move(padded.results, std::back_inserter(references.results));
  return references;
}

/// ONNX Runtime gives these references on any device, so that the check also sees a fault of the engine.
Examination examination_for(const Workbench& bench, const Runnable& in_runtime) {
  if (bench.evaluation) {
    std::vector<std::int64_t> positions(std::min(bench.evaluation->size, kMostEvaluationSamples));
    for (std::int64_t i = 0; i < std::ssize(positions); ++i)
      positions[i] = i * bench.evaluation->size / std::ssize(positions);
    return {references_on(bench, in_runtime, *bench.evaluation, positions), std::ssize(positions),
            "evaluation samples"};
  }
  const SampleSets& samples = bench.samples.value();
  References references = references_on(bench, in_runtime, samples.dataset, samples.certifying);
  return {with_padded_copies(bench.testbed, in_runtime, std::move(references)), std::ssize(samples.certifying),
          samples.keeps_any_out() ? "kept-out samples" : "calibration samples"};
}

/// A GPU keeps working memory for each set of shapes, and the float model's many stages need much of it.
bool suits_gpu(const Testbed& testbed, std::span<const Batch> batches) {
  return !open_backend(testbed.engine)->uses_host_memory() && std::ranges::all_of(batches, [&](const Batch& batch) {
    return have_same_shapes(batch.feed, batches[0].feed);
  });
}

std::vector<std::string> notes_about(const Examination& examination) {
  const References& references = examination.references;
  if (references.stream) {
    return {formatted("The samples are steps of a stream, so the model was measured with its own '{}' fed back.",
                      references.stream->states.begin()->second)};
  }
  std::int64_t samples = 0;
  for (const Batch& batch : references.batches) samples += std::ssize(batch.samples);
  if (samples <= examination.samples) return {};
  return {
      "The samples differ in size, so they were also measured padded with zeros, as in a batch. If they are padded in "
      "use, pad some in calibration too."};
}

/// An output of a few values shows neither its variation nor its rarer errors in a few samples. So the last of the
/// fitting samples then join the judging ones.
std::vector<std::int64_t> judging_positions(const SampleSets& samples, const Testbed& testbed, const References& some) {
  constexpr std::size_t kEnoughSamples = 32;
  constexpr std::int64_t kFewValues = 512;
  std::vector<std::int64_t> positions = samples.judging;
  const auto is_small = [&](const std::string& name) { return some.results.at(0).at(name).size() <= kFewValues; };
  if (!samples.keeps_any_out() || positions.size() >= kEnoughSamples || std::ranges::none_of(testbed.judged, is_small))
    return positions;
  const auto more =
      std::span(samples.fitting).last(std::min(kEnoughSamples - positions.size(), samples.fitting.size()));
  positions.insert(positions.end(), more.begin(), more.end());
  return positions;
}

Workbench with_samples(const Request& request, Workbench bench) {
  const QuantizeOptions& options = request.options;
  if (options.data.path.empty())
    fail_input("Cannot quantize '{}' without samples. Give some with --data.", request.source.string());
  const bool wants_labels = options.budget && options.eval_data.path.empty();
  Testbed& testbed = bench.testbed;
  const SampleSets& samples = bench.samples.emplace(
      survey_samples(open_samples(options.data, bench.original, options.engine, wants_labels), testbed.threads));
  for (const auto& [key, value] : samples.dataset.metadata)
    bench.original.metadata[key] = bench.model.metadata[key] = value;
  if (!options.eval_data.path.empty())
    bench.evaluation = open_samples(options.eval_data, bench.original, options.engine, true);
  append(bench.remarks.warnings, warnings_about(samples));

  Runnable float_model = open_exact(testbed, bench.measurable);
  bench.examination = examination_for(bench, float_model);
  append(bench.remarks.notes, notes_about(bench.examination));
  testbed.floats_on_gpu = suits_gpu(testbed, bench.examination.references.batches);
  if (testbed.floats_on_gpu) float_model = open_exact(testbed, bench.measurable);
  if (request.packs) return bench;
  const std::vector<std::int64_t> judging = judging_positions(samples, testbed, bench.examination.references);
  bench.judging = with_padded_copies(testbed, float_model, references_on(bench, float_model, samples.dataset, judging));
  if (judging.size() > samples.judging.size()) testbed.background = variation_in(testbed, bench.judging);
  return bench;
}

std::span<const std::int64_t> first_positions(const Workbench& bench, std::int64_t count) {
  const std::vector<std::int64_t>& all = bench.samples.value().fitting;
  return std::span(all).first(std::min(count * bench.thoroughness, std::ssize(all)));
}

}  // namespace

Dataset first_samples(const Workbench& bench, std::int64_t count) {
  return subset_of(bench.samples.value().dataset, first_positions(bench, count));
}

std::vector<Batch> first_batches(const Workbench& bench, std::int64_t count) {
  std::vector<Batch> all =
      read_batches(bench.samples.value().dataset, first_positions(bench, count), bench.model, bench.testbed.threads);
  std::ranges::move(padded_copies(all, bench.judging.batches), std::back_inserter(all));
  return all;
}

FedModel read_float_model(const Request& request) {
  const DataOptions& data = request.options.data;
  const Plan none;
  const Plan& plan = request.plan ? *request.plan : none;
  FedModel loaded = load_model_feeding(
      request.source, request.plan ? std::set(plan.fed_defaults.begin(), plan.fed_defaults.end()) : array_names(data));
  Model& model = loaded.model;
  for (const auto& [key, value] : plan.metadata) model.metadata[key] = value;
  record_pad_mask(model, pad_mask_of(model, request.options.pad_mask));
  require_float_model(model);
  // Samples bring their own record of the preprocessing. Without any, it comes from the options alone.
  if (data.path.empty() && !data.preprocess.empty()) {
    const Feeder feeder(data, model.graph.inputs, model.metadata);
    if (feeder.recipe()) model.metadata[kRecipeKey] = record_recipe(*feeder.recipe());
  }
  return loaded;
}

Workbench prepare(const Request& request, FedModel loaded) {
  Workbench bench = bench_without_samples(request, std::move(loaded));
  if (request.calibrates() || !request.options.data.path.empty()) bench = with_samples(request, std::move(bench));
  if (request.options.budget) require_usable_budget(request, bench);
  if (!request.options.tune_for.empty()) require_tunable(request, bench);
  return bench;
}

}  // namespace octile
