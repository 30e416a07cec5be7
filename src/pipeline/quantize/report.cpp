// The last stages of the quantize job: they measure the result, and report on it.

#include <algorithm>

#include "analysis/layer_errors.h"
#include "analysis/report.h"
#include "analysis/speed.h"
#include "core/error.h"
#include "core/files.h"
#include "core/machine.h"
#include "core/text.h"
#include "engine/devices.h"
#include "engine/ort/ort_session.h"
#include "pipeline/measuring.h"
#include "pipeline/quantize/goals.h"
#include "pipeline/quantize/suggestions.h"
#include "quant/methods/equalization.h"
#include "quant/plan/qdq_writer.h"

namespace octile {
namespace {

constexpr std::int64_t kMostReportSamples = 8;
/// The layers' errors may cost one pass through the model for this many samples, and at least kFewestPasses.
constexpr std::int64_t kSamplesPerPass = 6;
constexpr std::int64_t kFewestPasses = 32;
constexpr std::int64_t kPassesWithoutEffects = 4;
constexpr std::size_t kMostTimedFeeds = 16;

/// On a few samples, so that it adds little to the job. `reference` is the equalized float model.
Analysis analyze_briefly(const QuantizeJob& job, const Model& reference) {
  const PairedModels models = pair_layers({{reference, true}}, apply_plan(job.measurable, job.plan, {}));
  const std::int64_t passes = std::max(job.result.samples / kSamplesPerPass, kFewestPasses);
  const std::int64_t affordable = passes / (kPassesWithoutEffects + std::ssize(models.layers) / 2);
  const std::int64_t count =
      std::min(std::clamp<std::int64_t>(affordable, 2, kMostReportSamples), std::ssize(job.references.batches));
  return measure_layer_errors(models, job.testbed, std::span(job.references.batches).first(count),
                              std::min(affordable, count));
}

/// The first samples of the check; only one if they all have the same shapes.
std::vector<TensorMap> feeds_to_time(const QuantizeJob& job) {
  std::vector<TensorMap> feeds;
  std::int64_t samples = 0;
  for (const Batch& batch : job.references.batches) {
    if (samples >= job.result.check_samples || feeds.size() == kMostTimedFeeds) break;  // Padded copies may follow.
    feeds.push_back(batch.feed);
    samples += std::ssize(batch.samples);
  }
  if (std::ranges::all_of(feeds, [&](const TensorMap& feed) { return have_same_shapes(feed, feeds.front()); }))
    feeds.resize(std::min<std::size_t>(feeds.size(), 1));
  return feeds;
}

template <typename AnySession>
RunModel run_in(std::shared_ptr<AnySession> session) {
  return [session](const TensorMap& feed) { static_cast<void>(session->run(feed)); };
}

/// The float model as the user has it now, if the runtime takes it. A GPU would first tune it, which a fast job cannot
/// afford.
void add_float_run(const QuantizeJob& job, const Model& model, EngineOptions engine, const OrtOptions& stock,
                   const TensorMap& feed, std::vector<RunModel>& runs, MeasuredSpeed& speed) {
  const bool on_gpu = !speed.device.starts_with("cpu");
  if (on_gpu && job.options.effort == Effort::Fast) return;
  engine.allow_fallback = true;
  engine.float_precision = FloatPrecision::Fp16;
  try {
    const RunModel run =
        on_gpu ? run_in(std::make_shared<Session>(model, engine)) : run_in(std::make_shared<OrtSession>(model, stock));
    run(feed);
    runs.push_back(run);
    speed.float_engine = on_gpu ? "FP16" : "the float model in ONNX Runtime";
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::BadInput) throw;
  }
}

/// Nothing for a target whose runtime is not here: another one's time says nothing of it.
std::optional<MeasuredSpeed> measure_speed(const QuantizeJob& job, const Model& quantized) {
  const std::string runtime = job.target.name.substr(0, job.target.name.find(':'));
  const std::vector<TensorMap> feeds = feeds_to_time(job);
  if (feeds.empty() || (runtime != "octile" && runtime != "ort")) return std::nullopt;
  if (const std::optional<TuningResult>& tuning = job.result.tuning; tuning && feeds.size() == 1) {
    return MeasuredSpeed{"Octile",
                         tuning->device,
                         {tuning->chosen_ms, tuning->chosen_ms},
                         tuning->float_engine,
                         {tuning->float_ms, tuning->float_ms}};
  }
  EngineOptions engine = job.options.engine;
  if (job.result.tuning) engine.device = job.options.tune_for;
  OrtOptions stock{.threads = engine.threads, .operator_libraries = engine.operator_libraries};
  stock.stock = true;
  MeasuredSpeed speed{"ONNX Runtime", formatted("cpu ({})", counted(resolve_threads(engine.threads), "thread"))};
  std::vector<RunModel> runs;
  if (runtime == "ort") {
    runs.push_back(run_in(std::make_shared<OrtSession>(quantized, stock)));
  } else {
    const auto session = std::make_shared<Session>(quantized, engine);
    speed = {"Octile", session->device_description()};
    runs.push_back(run_in(session));
  }
  add_float_run(job, cut_like(job.original, quantized.graph).value_or(job.original), engine, stock, feeds.front(), runs,
                speed);
  const std::vector<SampleTime> times = time_on_samples(runs, feeds);
  speed.quantized = times.front();
  speed.reference = times.back();
  return speed;
}

}  // namespace

void evaluate_result(QuantizeJob& job, const Model& quantized) {
  const QuantizeOptions& options = job.options;
  try {
    job.result.evaluation = evaluate_unsaved(
        quantized, job.output, {{options.eval_data, options.engine, options.batch}, job.source, options.pad_mask});
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::BadInput) throw;
    job.result.warnings.push_back(formatted("The accuracy was not measured. {}", error.what()));
  }
}

void write_report(QuantizeJob& job, const Model& quantized, const std::filesystem::path& file) {
  Model reference = job.measurable;
  equalize(reference, job.plan.equalizations);
  const bool is_for_engine = job.target.name == QuantizeOptions().target;
  const bool can_run = unknown_operators(job.model, job.testbed.runtime).empty();
  ReportContents contents{.source = job.source,
                          .output = job.output,
                          .result = job.result,
                          .graph = reference.graph,
                          .plan = job.plan,
                          .statistics = job.candidate.statistics,
                          .kernels = job.kernels,
                          .device = is_for_engine ? open_backend(job.options.engine)->description() : ""};
  contents.suggestions = suggestions_for(job, can_run);
  try {
    if (job.options.effort != Effort::Fast && job.result.int8_layers > 0 && !job.references.batches.empty())
      contents.analysis = analyze_briefly(job, reference);
    if (can_run) contents.speed = measure_speed(job, quantized);
  } catch (const Error& error) {
    // The report is worth having without these figures.
    if (error.kind() != Error::Kind::BadInput) throw;
    job.result.notes.push_back(formatted("The report lacks some measurements. {}", error.what()));
  }
  write_file(file, render_report(contents));
  job.result.files.push_back(file);
}

}  // namespace octile
