#include "generation/probe.h"

#include <algorithm>
#include <limits>

#include "core/tensors.h"
#include "engine/ort/ort_session.h"
#include "generation/decoder.h"
#include "graph/edit.h"
#include "graph/generalize.h"

namespace octile {
namespace {

/// Tables of positions are made for the whole context at once. Without a past, so is a square of masks.
constexpr std::int64_t kLongestDefault = 32768;
constexpr std::int64_t kLongestDefaultWithoutPast = 1024;
constexpr std::int64_t kUnknownContext = 4096;

Probe run_probe(const Model& decoder, std::int64_t tokens, std::int64_t past) {
  const DecoderInputs inputs = read_decoder_inputs(decoder);
  std::map<std::string, Shape> shapes{{inputs.tokens.name, {1, tokens}}};
  for (const TensorSpec& cache : inputs.caches) shapes[cache.name] = {1, cache.shape[1], past, cache.shape[3]};
  if (inputs.source) {
    const Shape& declared = inputs.source->shape;
    if (declared[2] < 1) fail_generation(decoder, "the width of its encoder's result is not declared. Export it again");
    shapes[inputs.source->name] = {1, declared[1] > 0 ? declared[1] : 3, declared[2]};
  }
  return {tokens, past, sample_model(with_past_length(decoder, past), shapes, evaluate_constants).folded.graph};
}

/// How many positions the constant has from which `node` takes those of the probe; 0 if it does not.
std::int64_t positions_in_table(const Graph& graph, const Node& node, const Probe& probe) {
  if (is_fused_attention(node) && node.has_input(7)) return probe.shape(node.inputs[7]).at(0);
  const Tensor* table = is_one_of(node, {"Gather", "Slice"}) ? graph.constant(node.inputs[0]) : nullptr;
  if (!table || table->shape().size() < 2 || graph.constant(node.outputs[0])) return 0;
  if (node.is("Slice")) {
    const Shape part = probe.shape(node.outputs[0]);
    const auto axis = std::ranges::find(part, probe.tokens);
    return axis == part.end() ? 0 : table->shape()[axis - part.begin()];
  }
  const Tensor* indices = probe.value(node.inputs[1]);
  if (!indices || indices->size() != probe.tokens || node.integer("axis", 0) != 0) return 0;
  const Shape rows = to_integers(*indices);
  return rows.back() - rows.front() == probe.tokens - 1 ? table->shape()[0] - rows.front() : 0;
}

}  // namespace

Shape Probe::shape(const std::string& tensor) const {
  const TensorSpec* spec = graph.spec(tensor);
  return spec && is_static(*spec) ? spec->shape : Shape();
}

std::string Probe::computed_input(const Node& node) const {
  const auto found =
      std::ranges::find_if(node.inputs, [&](const std::string& input) { return !input.empty() && !value(input); });
  return found == node.inputs.end() ? "" : *found;
}

Probes probe_decoder(const Model& decoder, std::int64_t asked, std::int64_t configured) {
  constexpr std::int64_t kShortest = 16;
  constexpr std::int64_t kNoLimit = std::numeric_limits<std::int64_t>::max();
  Probes probes{.first = run_probe(decoder, kProbedTokens, 0)};
  std::int64_t limit = kNoLimit;
  for (const Node& node : decoder.graph.nodes) {
    if (const std::int64_t positions = positions_in_table(decoder.graph, node, probes.first); positions > 0)
      limit = std::min(limit, positions);
  }
  if (asked > limit)
    fail_generation(decoder, formatted("it has {} positions, not {}. Ask for a shorter context", limit, asked));
  const bool has_past = !read_decoder_inputs(decoder).caches.empty();
  const bool is_square = !has_past && std::ranges::none_of(decoder.graph.nodes, is_fused_attention);
  const std::int64_t own = configured > 0 ? std::min(configured, limit) : limit < kNoLimit ? limit : kUnknownContext;
  probes.context = asked > 0 ? asked : std::min(own, is_square ? kLongestDefaultWithoutPast : kLongestDefault);
  if (probes.context < kShortest)
    fail_generation(decoder,
                    formatted("its context of {} tokens is under {}. Ask for a longer one", probes.context, kShortest));
  probes.middle = has_past ? run_probe(decoder, kProbedTokens, (probes.context - kProbedTokens) / 2) : probes.first;
  probes.last = has_past ? run_probe(decoder, 1, probes.context - 1) : run_probe(decoder, probes.context, 0);
  return probes;
}

}  // namespace octile
