// What the quantize job measures only to report it.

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
#include "pipeline/quantize/stages.h"
#include "pipeline/quantize/suggestions.h"
#include "quant/plan/qdq_writer.h"

namespace octile {
namespace {

constexpr std::int64_t kMostReportSamples = 8;
/// The passes through the model that the layers' errors may take, for each of the job's samples.
constexpr double kPassesForReport = 0.2;
constexpr std::int64_t kPassesWithoutEffects = 4;
constexpr std::size_t kMostTimedFeeds = 16;

/// On a few samples, so that it adds little to the job.
Analysis analyze_briefly(const Workbench& bench, const Candidate& candidate) {
  const PairedModels models =
      pair_layers({{candidate.basis->model, true}}, apply_plan(bench.measurable, candidate.plan, {}));
  const std::vector<Batch>& batches = bench.examination.references.batches;
  const std::int64_t passes = affordable_passes(bench, candidate, kPassesForReport);
  const std::int64_t affordable = passes / (kPassesWithoutEffects + std::ssize(models.layers) / 2);
  const std::int64_t count = std::min(std::clamp<std::int64_t>(affordable, 1, kMostReportSamples), std::ssize(batches));
  return measure_layer_errors(models, bench.testbed, std::span(batches).first(count), std::min(affordable, count));
}

/// The first samples of the check; only one if they all have the same shapes.
std::vector<TensorMap> feeds_to_time(const Examination& examination) {
  std::vector<TensorMap> feeds;
  std::int64_t samples = 0;
  for (const Batch& batch : examination.references.batches) {
    if (samples >= examination.samples || feeds.size() == kMostTimedFeeds) break;  // Padded copies may follow.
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
void add_float_run(const Request& request, const Model& model, EngineOptions engine, const OrtOptions& stock,
                   const TensorMap& feed, std::vector<RunModel>& runs, MeasuredSpeed& speed) {
  const bool on_gpu = !speed.device.starts_with("cpu");
  if (on_gpu && request.options.effort == Effort::Fast) return;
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
std::optional<MeasuredSpeed> measure_speed(const Request& request, const Workbench& bench, const Verdict& verdict,
                                           const Model& quantized) {
  const std::string runtime = bench.target.name.substr(0, bench.target.name.find(':'));
  const std::vector<TensorMap> feeds = feeds_to_time(bench.examination);
  if (feeds.empty() || (runtime != "octile" && runtime != "ort")) return std::nullopt;
  if (const std::optional<TuningResult>& tuning = verdict.result.tuning; tuning && feeds.size() == 1) {
    return MeasuredSpeed{"Octile",
                         tuning->device,
                         {tuning->chosen_ms, tuning->chosen_ms},
                         tuning->float_engine,
                         {tuning->float_ms, tuning->float_ms}};
  }
  EngineOptions engine = request.options.engine;
  if (verdict.result.tuning) engine.device = request.options.tune_for;
  OrtOptions stock{.threads = engine.threads, .operator_libraries = engine.operator_libraries};
  stock.stock = true;
  MeasuredSpeed speed{"ONNX Runtime", formatted("cpu ({})", counted(resolve_threads(engine.threads), "thread"))};
  std::vector<RunModel> runs;
  if (runtime == "ort") {
    runs.push_back(run_in(std::make_shared<OrtSession>(quantized, stock)));
  } else {
    const auto session = std::make_shared<Session>(quantized, engine, verdict.kernel_choices);
    speed = {"Octile", session->device_description()};
    runs.push_back(run_in(session));
  }
  add_float_run(request, cut_like(bench.original, quantized.graph).value_or(bench.original), engine, stock,
                feeds.front(), runs, speed);
  const std::vector<SampleTime> times = time_on_samples(runs, feeds);
  speed.quantized = times.front();
  speed.reference = times.back();
  return speed;
}

void evaluate_result(const Request& request, const Workbench& bench, const Model& quantized, QuantizeResult& result) {
  const QuantizeOptions& options = request.options;
  try {
    result.evaluation =
        evaluate_unsaved(quantized, request.output,
                         {{options.eval_data, options.engine, options.batch}, request.source, bench.testbed.pad_mask});
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::BadInput) throw;
    result.warnings.push_back(formatted("The accuracy was not measured. {}", error.what()));
  }
}

}  // namespace

WriteMore reporter(const Workbench& bench, const Candidate& candidate, const Verdict& verdict) {
  return [&](const Request& request, const Model& quantized, QuantizeResult& result) {
    if (bench.evaluation) evaluate_result(request, bench, quantized, result);
    if (!request.options.report) return;
    const bool is_for_engine = bench.target.name == QuantizeOptions().target;
    const bool can_run = unknown_operators(bench.model, bench.testbed.runtime).empty();
    const std::string device = is_for_engine ? open_backend(request.options.engine)->description() : "";
    ReportContents contents{.source = request.source,
                            .output = request.output,
                            .result = result,
                            .graph = candidate.basis->model.graph,
                            .plan = candidate.plan,
                            .statistics = candidate.basis->statistics,
                            .kernels = verdict.kernels,
                            .device = device};
    contents.suggestions = suggestions_for(request, bench, candidate, can_run);
    try {
      if (request.options.effort != Effort::Fast && result.int8_layers > 0 && bench.samples)
        contents.analysis = analyze_briefly(bench, candidate);
      if (can_run) contents.speed = measure_speed(request, bench, verdict, quantized);
    } catch (const Error& error) {
      // The report is worth having without these figures.
      if (error.kind() != Error::Kind::BadInput) throw;
      result.notes.push_back(formatted("The report lacks some measurements. {}", error.what()));
    }
    write_file(request.report_file(), render_report(contents));
    result.files.push_back(request.report_file());
  };
}

}  // namespace octile
