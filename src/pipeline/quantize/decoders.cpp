// The quantize job for a decoder whose samples are token ids, or what its encoder takes. Only weights are quantized, so
// the file keeps the inputs and outputs of its export. Everything is measured on whole sequences, without a past.

#include <algorithm>

#include "core/collective.h"
#include "core/error.h"
#include "core/files.h"
#include "core/hash.h"
#include "core/machine.h"
#include "core/progress.h"
#include "core/tensors.h"
#include "core/text.h"
#include "generation/decoder.h"
#include "generation/decoding.h"
#include "graph/model_files.h"
#include "graph/onnx_io.h"
#include "graph/widening.h"
#include "pipeline/quantize/decoder_samples.h"
#include "pipeline/quantize/packing.h"
#include "pipeline/quantize/stages.h"
#include "pipeline/quantize/token_check.h"
#include "quant/measuring/walk.h"
#include "quant/methods/block_grids.h"
#include "quant/model/preparation.h"
#include "quant/plan/qdq_writer.h"
#include "quant/planner/packing.h"

namespace octile {
namespace {

/// The float export, and its models in the forms that are measured. All share their weights.
struct FloatExport {
  Export whole;
  Model decoder;  ///< It takes whole sequences, and returns their logits.
  std::optional<Model> encoder;
  std::uint64_t hash = 4;  ///< From a seed that no Preparation has.
};

FloatExport read_float_export(Model decoder) {
  FloatExport model{complete_export(std::move(decoder))};
  for (Model* part : {&model.whole.decoder, model.whole.encoder ? &*model.whole.encoder : nullptr}) {
    if (!part) continue;
    require_float_model(*part);
    model.hash = hash_graph(part->graph, model.hash);
    widen_to_float32(part->graph);
    fold_weight_views(part->graph);
  }
  record_settings(model.whole.decoder, model.whole.settings);
  model.decoder = without_past(one_branch(model.whole.decoder));
  infer_shapes(model.decoder);
  model.decoder = with_outputs(model.decoder, {model.decoder.graph.outputs[0].name});
  if (model.whole.encoder) infer_shapes(model.encoder.emplace(plain_encoder(*model.whole.encoder)));
  return model;
}

/// The decoder's, then the encoder's. Each is that of a model of its own, so no entry is `in_encoder`.
using PartPlans = std::array<Plan, 2>;

PartPlans plan_parts(const Request& request, const FloatExport& model, Remarks& remarks) {
  PartPlans plans;
  if (request.plan) {
    for (const PackedPlan& entry : request.plan->packed)
      plans[entry.in_encoder && model.encoder ? 1 : 0].packed.emplace_back(entry).in_encoder = false;
    for (const Equalization& entry : request.plan->equalizations)
      plans[entry.in_encoder && model.encoder ? 1 : 0].equalizations.emplace_back(entry).in_encoder = false;
    plans[0].layers = request.plan->layers;
    return plans;
  }
  Graph both = model.decoder.graph;
  if (model.encoder) std::ranges::copy(model.encoder->graph.nodes, std::back_inserter(both.nodes));
  Choices choices = request.choices;
  append(remarks.notes, apply_packing_rules(request.rules, both, both, choices));
  plan_packing(model.decoder.graph, choices, plans[0]);
  if (model.encoder) plan_packing(model.encoder->graph, choices, plans[1]);
  return plans;
}

Export with_packed_weights(const Export& whole, const PartPlans& plans) {
  Export packed{apply_plan(whole.decoder, plans[0], {}), std::nullopt, whole.settings};
  if (whole.encoder) packed.encoder = apply_plan(*whole.encoder, plans[1], {});
  return packed;
}

/// Gives each source the tokens that the model makes of it. With 8-bit weights those are nearly the float model's, and
/// take a fraction of its time and memory.
void continue_sources(const Request& request, const FloatExport& model, PartPlans plans, DecoderSamples& samples) {
  constexpr std::int64_t kNewTokens = 96;
  for (std::size_t part = 0; part < plans.size(); ++part) {
    plans[part].equalizations.clear();
    for (PackedPlan& entry : plans[part].packed) {
      entry.bits = 8;
      entry.levels = {};
      round_to_nearest(entry, *(part == 0 ? model.decoder : model.encoder.value()).graph.constant(entry.name),
                       resolve_threads(request.options.engine.threads));
    }
  }
  if (model.whole.settings.start.empty())
    fail_input(
        "Cannot quantize '{}' on samples: its decoder's first token is not known. Put the export's config.json beside "
        "it.",
        request.source.string());
  Decoding decoding(with_packed_weights(model.whole, plans), {request.options.engine});
  Progress progress("Generating", std::ssize(samples.fitting) + std::ssize(samples.checking));
  for (std::vector<Prompt>* prompts : {&samples.fitting, &samples.checking}) {
    for (Prompt& prompt : *prompts) {
      decoding.start({prompt}, {.max_new_tokens = kNewTokens});
      prompt.tokens = decoding.prompt_of(0);
      while (const std::optional<NewToken> made = decoding.next()) prompt.tokens.push_back(made->token);
      prompt.tokens.resize(std::min(std::ssize(prompt.tokens), decoding.stepper().context()));
      progress.advance();
    }
  }
}

/// Without its rewrites, ONNX Runtime reads the weights where they are.
OrtOptions frugal_runtime(const Request& request) {
  return {.threads = request.options.engine.threads,
          .optimize = false,
          .operator_libraries = request.options.engine.operator_libraries,
          .arena = false};
}

/// For the float decoder.
std::vector<TensorMap> feeds_of(const Request& request, const FloatExport& model, std::span<const Prompt> prompts) {
  const DecoderInputs inputs = read_decoder_inputs(model.whole.decoder);
  std::optional<OrtSession> encoder;
  if (model.encoder) encoder.emplace(*model.encoder, frugal_runtime(request));
  std::vector<TensorMap> feeds;
  for (const Prompt& prompt : prompts) {
    TensorMap& feed = feeds.emplace_back();
    feed[inputs.tokens.name] = cast(Tensor::from({1, std::ssize(prompt.tokens)}, prompt.tokens), inputs.tokens.type);
    if (encoder)
      feed[inputs.source.value().name] =
          encoder->run({{model.encoder.value().graph.inputs[0].name, prompt.source}}).begin()->second;
  }
  return feeds;
}

std::int64_t round_parts(const Request& request, const FloatExport& model, std::span<const Prompt> prompts,
                         PartPlans& plans) {
  Testbed testbed{.threads = resolve_threads(request.options.engine.threads), .runtime = frugal_runtime(request)};
  testbed.runtime.threads = 1;
  const auto round = [&](const Model& part, const Model& measured, const std::vector<TensorMap>& feeds, Plan& plan) {
    const Dataset samples{.size = std::ssize(feeds),
                          .read = [&](std::int64_t i) { return Sample{"a sample", feeds[i]}; }};
    return round_packed(request, part, measured, feeds.empty() ? nullptr : &samples, testbed, plan);
  };
  const std::int64_t fitted = round(model.whole.decoder, model.decoder, feeds_of(request, model, prompts), plans[0]);
  if (!model.encoder) return fitted;
  std::vector<TensorMap> sources;
  for (const Prompt& prompt : prompts) sources.push_back({{model.encoder->graph.inputs[0].name, prompt.source}});
  return fitted + round(model.whole.encoder.value(), *model.encoder, sources, plans[1]);
}

/// The float logits wait in a temporary file, so that the float weights can go before the engine gets the others.
void run_references(const Request& request, const FloatExport& model, std::span<const Prompt> prompts,
                    Activations& logits) {
  if (prompts.empty()) return;
  const OrtSession session(model.decoder, frugal_runtime(request));
  Progress progress("Running the float model", std::ssize(prompts));
  for (const TensorMap& feed : feeds_of(request, model, prompts)) {
    logits.set(logits.size(), session.run(feed).begin()->second);
    progress.advance();
  }
}

/// Keeps only the shapes of the packed weights. The other constants leave the file's memory, which they would hold.
void shed_weights(Graph& graph, const Plan& plan) {
  std::set<std::string> packed;
  for (const PackedPlan& entry : plan.packed) packed.insert(entry.name);
  for (auto& [name, value] : graph.constants)
    value = packed.contains(name) ? Tensor(value.type(), value.shape(), nullptr) : value.clone();
}

void check_decoder(const Request& request, Export packed, const DecoderSamples& samples, const Activations& references,
                   QuantizeResult& result) {
  const std::string output = packed.decoder.graph.outputs[0].name;
  Stepper stepper(std::move(packed), {request.options.engine}, Ending::AllLogits);
  TokenCheck check;
  Progress progress("Checking", std::ssize(samples.checking));
  for (std::int64_t i = 0; const Prompt& prompt : samples.checking) {
    check.add(prompt.tokens, references.at(i++), stepper.score(prompt));
    progress.advance();
  }
  check.report(output, result);
}

std::int64_t bytes_of_files(const std::filesystem::path& model) {
  std::uintmax_t bytes = 0;
  for (const std::filesystem::path& file : model_files(model)) bytes += std::filesystem::file_size(file);
  return static_cast<std::int64_t>(bytes);
}

}  // namespace

QuantizeResult quantize_decoder(Request request, Model decoder) {
  FloatExport model = read_float_export(std::move(decoder));
  if (model.encoder) request.encoder = model.encoder->source;
  request = for_weights_alone(std::move(request));
  require_own_plan(request, model.hash);
  Remarks remarks;
  PartPlans plans = plan_parts(request, model, remarks);
  DecoderSamples samples = read_decoder_samples(request, model.whole);
  if (model.encoder && !samples.checking.empty()) continue_sources(request, model, plans, samples);
  Activations references(std::make_shared<CacheBudget>(0));
  run_references(request, model, samples.checking, references);
  const std::int64_t fitted = round_parts(request, model, samples.fitting, plans);

  Workbench bench{.model = std::move(model.whole.decoder), .target = request.target};
  Export whole{.encoder = std::move(model.whole.encoder), .settings = model.whole.settings};
  Candidate candidate{.basis = std::make_shared<const Basis>(), .plan = plans[0]};
  Plan& plan = candidate.plan;
  std::tie(plan.target, plan.model_hash) = std::tie(request.target.name, model.hash);
  model = {};
  shed_weights(bench.model.graph, plans[0]);
  if (whole.encoder) shed_weights(whole.encoder->graph, plans[1]);
  whole.decoder = bench.model;
  const Export packed = with_packed_weights(whole, plans);
  for (const PackedPlan& entry : plans[1].packed) plan.packed.emplace_back(entry).in_encoder = true;
  for (LayerPlan layer : plans[1].layers) plan.layers.emplace_back(std::move(layer)).name.insert(0, "encoder:");
  for (const Equalization& entry : plans[1].equalizations) plan.equalizations.emplace_back(entry).in_encoder = true;

  Verdict verdict;
  QuantizeResult& result = verdict.result;
  result = {.samples = samples.count,
            .check_samples = std::ssize(samples.checking),
            .checked_on = samples.checked_on,
            .notes = remarks.notes};
  result.notes.push_back(packing_note(plan, fitted));
  describe_layers(plan, result);
  if (samples.checking.empty()) {
    result.warnings.emplace_back(kUncheckedWarning);
  } else {
    check_decoder(request, packed, samples, references, result);
  }
  require_agreement(hash_text(std::filesystem::absolute(request.output).string()), "their output");
  return publish(request, bench, candidate, verdict, [&](const Request& to, const Model&, QuantizeResult& written) {
    written.float_bytes = bytes_of_files(to.source);
    if (!packed.encoder) return;
    const FileSet files;
    const std::size_t before = files.bytes();
    save_model(*packed.encoder, written.files.emplace_back(own_encoder_file(to.output)));
    written.quantized_bytes += static_cast<std::int64_t>(files.bytes() - before);
    written.float_bytes += bytes_of_files(to.encoder);
  });
}

}  // namespace octile
