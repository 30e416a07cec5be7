// The analyze job: where a quantized model departs from the float one.

#include "octile/analyze.h"

#include <algorithm>

#include "analysis/layer_errors.h"
#include "core/error.h"
#include "core/files.h"
#include "data/inputs.h"
#include "graph/defaults.h"
#include "graph/fused.h"
#include "graph/onnx_io.h"
#include "graph/quantized.h"
#include "graph/simplify.h"
#include "graph/widening.h"
#include "pipeline/measuring.h"
#include "pipeline/runner.h"
#include "pipeline/samples.h"
#include "quant/measuring/references.h"
#include "quant/model/preparation.h"
#include "quant/plan/qdq_writer.h"
#include "targets/unquantize.h"

namespace octile {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kDefaultSamples = 32;
/// Effects are measured on as many samples as this many passes through the model allow, and on at least two.
constexpr std::int64_t kEffectPasses = 256;

Model simplified(Model model, bool fold_batch_norm) {
  simplify(model, evaluate_constants, {.fold_batch_norm = fold_batch_norm});
  return model;
}

/// What the quantizer may have been looking at. A Plan says so, and which channels were rescaled.
std::vector<FloatForm> float_forms(const Model& original, const Model& quantized, const fs::path& given_plan) {
  Model model = cut_like(original, quantized.graph).value_or(original);
  if (counterparts(quantized.graph.outputs, model.graph.outputs).empty() ||
      counterparts(quantized.graph.inputs, model.graph.inputs).empty()) {
    fail_input("Cannot compare '{}', which gives {}, with '{}', which gives {}. Compare two forms of one model.",
               quantized.source, specs_text(quantized.graph.outputs), model.source, specs_text(model.graph.outputs));
  }
  widen_to_float32(model.graph);
  const fs::path file = given_plan.empty() ? beside(quantized.source, ".plan.json") : given_plan;
  if (!given_plan.empty() || fs::exists(file)) {
    const Plan plan = load_plan(file);
    const std::optional<Preparation> preparation = preparation_of(original.graph, plan.model_hash);
    if (!preparation) {
      fail_input("Cannot analyze '{}': its Plan '{}' was made for another model than '{}'. Give that float model.",
                 quantized.source, file.string(), original.source);
    }
    if (preparation->expands_fused) expand_fused_operators(model);
    model = simplified(model, preparation->folds_batch_norm);
    apply_equalizations(model, plan);
    return {{model, true}};
  }
  fold_parameters(model);
  return {{model}, {simplified(model, true)}, {simplified(model, false)}};
}

}  // namespace

Analysis analyze(const fs::path& float_model, const fs::path& quantized, const AnalyzeOptions& options) {
  const Model model = load_model(quantized);
  const Model original = load_model_feeding(float_model, input_names(model.graph)).model;
  if (is_quantized(original.graph)) {
    fail_input("Cannot analyze against '{}': it is quantized. Give the float model first, then the quantized one.",
               float_model.string());
  }
  PairedModels models = pair_layers(float_forms(original, model, options.plan), model);
  models.reference.metadata = model.metadata;
  const Dataset dataset = open_samples(options.data, models.reference, options.engine);
  Measuring measuring = prepare_measuring(models.reference, options.engine, options.pad_mask);
  models.reference = std::move(measuring.model);

  std::vector<std::int64_t> positions(options.data.max_samples > 0 ? dataset.size
                                                                   : std::min(dataset.size, kDefaultSamples));
  for (std::int64_t i = 0; i < std::ssize(positions); ++i) positions[i] = i * dataset.size / std::ssize(positions);
  const std::vector<Batch> batches = read_batches(dataset, positions, models.reference, measuring.testbed.threads);
  const std::int64_t passes = kEffectPasses * std::max(std::ssize(positions), kDefaultSamples) / kDefaultSamples;
  const std::int64_t effect_batches = std::max<std::int64_t>(2 * passes / std::ssize(models.layers), 2);
  Analysis analysis = measure_layer_errors(models, measuring.testbed, batches, effect_batches);
  analysis.notes.insert(analysis.notes.end(), measuring.notes.begin(), measuring.notes.end());
  return analysis;
}

}  // namespace octile
