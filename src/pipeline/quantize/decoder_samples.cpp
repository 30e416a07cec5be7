#include "pipeline/quantize/decoder_samples.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/machine.h"
#include "core/tensors.h"
#include "data/data_files.h"
#include "generation/decoder.h"
#include "generation/probe.h"
#include "graph/edit.h"
#include "pipeline/quantize/packing.h"
#include "quant/model/preparation.h"
#include "quant/statistics/sample_sets.h"

namespace octile {
namespace {

/// A longer text is cut. Its logits take this many times the vocabulary.
constexpr std::int64_t kLongestPiece = 512;
constexpr std::int64_t kTokensToCheck = 2048;
/// Each source is encoded several times, and continued token by token.
constexpr std::int64_t kMostSourcesToFit = 128;
constexpr std::int64_t kSourceLengthToCheck = 24'000;

/// Without its padding, and with a batch axis.
Tensor content_of(const TensorMap& feed, const std::vector<TensorSpec>& inputs) {
  const Tensor& values = feed.at(inputs[0].name);
  if (inputs.size() == 1) return values;
  const Tensor kept = without_padding(values, feed.at(inputs[1].name));
  return kept.reshaped({1, kept.size()});
}

/// Samples whose one input is their content, in pieces for a decoder.
Dataset open_contents(const DataOptions& options, const Export& model, const Probes& probes) {
  const std::vector<TensorSpec> inputs = sample_inputs(model, array_names(options));
  Dataset dataset = open_dataset(options, inputs, {});
  dataset.read = [read = dataset.read, inputs](std::int64_t index) {
    Sample sample = read(index);
    sample.feed = {{inputs[0].name, content_of(sample.feed, inputs)}};
    if (sample.feed.begin()->second.size() == 0)
      fail_input("Cannot use {}: its mask hides every token. Leave it out.", sample.name);
    return sample;
  };
  if (model.encoder) return dataset;
  const auto pieces = std::make_shared<std::vector<Sample>>();
  const std::int64_t most = std::min(kLongestPiece, probes.context);
  const Shape logits = probes.first.shape(probes.first.graph.outputs[0].name);
  std::int64_t longest = 0;
  for (std::int64_t index = 0; index < dataset.size; ++index) {
    const Sample sample = dataset.read(index);
    const Tokens tokens = to_integers(sample.feed.begin()->second);
    for (const std::int64_t token : tokens) {
      if (!logits.empty() && (token < 0 || token >= logits.back()))
        fail_input("Cannot use {}: it holds {}, but the model's tokens are 0 to {}. Use the model's own tokenizer.",
                   sample.name, token, logits.back() - 1);
    }
    for (std::int64_t first = 0; first < std::ssize(tokens); first += most) {
      const Tokens piece(tokens.begin() + first, tokens.begin() + std::min(first + most, std::ssize(tokens)));
      pieces->push_back({sample.name, {{inputs[0].name, integer_list(piece)}}});
      longest = std::max(longest, std::ssize(piece));
    }
  }
  if (longest < 2)
    fail_input("Cannot use '{}': each sample is a single token. Give a row for each text.", options.path.string());
  return {.source = dataset.source, .size = std::ssize(*pieces), .read = [pieces](std::int64_t index) {
            return (*pieces)[index];
          }};
}

/// The first of these samples, until their lengths reach `enough`.
std::vector<Prompt> read_prompts(const Dataset& dataset, std::span<const std::int64_t> positions, bool are_sources,
                                 std::int64_t enough) {
  std::vector<Prompt> prompts;
  for (const std::int64_t position : positions) {
    if (enough <= 0 || (are_sources && std::ssize(prompts) == kMostSourcesToFit)) break;
    const Tensor content = dataset.read(position).feed.begin()->second;
    prompts.push_back(are_sources ? Prompt{.source = content} : Prompt{.tokens = to_integers(content)});
    enough -= std::ranges::max(content.shape());
  }
  return prompts;
}

bool feeds_every_input(const DataOptions& data, const Model& model) {
  if (!data.states.empty()) return true;
  const std::set<std::string> names = array_names(data);
  const auto is_given = [&](const TensorSpec& input) {
    std::error_code absent;
    return is_float(input.type) &&
           (names.contains(input.name) || std::filesystem::exists(data.path / input.name, absent));
  };
  if (std::ranges::any_of(model.graph.inputs, is_given)) return true;
  try {
    return !data.path.empty() &&
           open_dataset(data, model.graph.inputs, model.metadata).read(0).feed.size() == model.graph.inputs.size();
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::BadInput) throw;
    return false;
  }
}

}  // namespace

bool runs_own_steps(const Request& request, const Model& model) {
  if (!is_decoder(model.graph) || request.cache || !request.options.outputs.empty()) return false;
  if (!request.plan) return !feeds_every_input(request.options.data, model);
  return request.packs && !preparation_of(model.graph, request.plan->model_hash);
}

DecoderSamples read_decoder_samples(const Request& request, const Export& model) {
  const QuantizeOptions& options = request.options;
  const Probes probes = probe_decoder(one_branch(model.decoder), 0, model.settings.context);
  const bool are_sources = model.encoder.has_value();
  const std::int64_t thoroughness = options.effort == Effort::Max ? 4 : 1;
  const std::int64_t to_check = thoroughness * (are_sources ? kSourceLengthToCheck : kTokensToCheck);
  DecoderSamples samples;
  if (!options.data.path.empty()) {
    SampleSets sets =
        survey_samples(open_contents(options.data, model, probes), resolve_threads(options.engine.threads));
    // Nothing is chosen by measuring, so the judging samples are free for the check.
    if (sets.keeps_any_out()) sets.certifying.insert(sets.certifying.end(), sets.judging.begin(), sets.judging.end());
    samples.count = sets.dataset.size;
    // An encoder halves the length of audio features.
    if (fits_packed_weights(request))
      samples.fitting =
          read_prompts(sets.dataset, sets.fitting, are_sources, thoroughness * (are_sources ? 2 : 1) * kRowsToFitOn);
    samples.checking = read_prompts(sets.dataset, sets.certifying, are_sources, to_check);
    samples.checked_on = sets.keeps_any_out() || samples.fitting.empty() ? "kept-out samples" : "calibration samples";
  }
  if (!options.eval_data.path.empty()) {
    const Dataset evaluation = open_contents(options.eval_data, model, probes);
    std::vector<std::int64_t> all(evaluation.size);
    std::iota(all.begin(), all.end(), 0);
    samples.checking = read_prompts(evaluation, all, are_sources, 4 * to_check);
    samples.checked_on = "evaluation samples";
  }
  return samples;
}

}  // namespace octile
