// The last stages of the quantize job: they measure the result, and report on it.

#include <algorithm>

#include "analysis/layer_errors.h"
#include "analysis/report.h"
#include "analysis/speed.h"
#include "core/error.h"
#include "core/files.h"
#include "engine/devices.h"
#include "pipeline/measuring.h"
#include "pipeline/quantize_goals.h"
#include "quant/equalization.h"
#include "quant/qdq_writer.h"

namespace octile {
namespace {

constexpr std::int64_t kMostReportSamples = 8;
/// The layers' errors may cost one pass through the model for this many samples, and at least kFewestPasses.
constexpr std::int64_t kSamplesPerPass = 6;
constexpr std::int64_t kFewestPasses = 32;
constexpr std::int64_t kPassesWithoutEffects = 4;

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

/// A few runs of the float model, where the check ran. A GPU would first tune it, which a fast job cannot afford.
void time_float_model(const QuantizeJob& job, bool on_gpu, ReportContents& contents) {
  if (job.references.batches.empty() || (on_gpu && job.options.effort == Effort::Fast)) return;
  EngineOptions engine = job.options.engine;
  engine.allow_fallback = true;
  engine.float_precision = on_gpu ? FloatPrecision::Fp16 : FloatPrecision::Fp32;
  contents.float_engine = on_gpu ? "FP16" : "FP32 in ONNX Runtime";
  contents.float_ms = total_ms(Session(job.measurable, engine).inspect(job.references.batches.front().feed));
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

void write_report(QuantizeJob& job, const std::filesystem::path& file) {
  Model reference = job.measurable;
  equalize(reference, job.plan.equalizations);
  const std::unique_ptr<Backend> backend = open_backend(job.options.engine);
  ReportContents contents{.source = job.source,
                          .output = job.output,
                          .result = job.result,
                          .graph = reference.graph,
                          .plan = job.plan,
                          .statistics = job.candidate.statistics,
                          .kernels = job.kernels,
                          .device = backend->description()};
  try {
    if (!job.result.tuning) time_float_model(job, !backend->uses_host_memory(), contents);
    if (job.options.effort != Effort::Fast && job.result.int8_layers > 0 && !job.references.batches.empty())
      contents.analysis = analyze_briefly(job, reference);
  } catch (const Error& error) {
    // The report is worth having without these figures.
    if (error.kind() != Error::Kind::BadInput) throw;
    job.result.notes.push_back(formatted("The report lacks some measurements. {}", error.what()));
  }
  write_file(file, render_report(contents));
  job.result.files.push_back(file);
}

}  // namespace octile
