#include "generation/stepping.h"

#include <algorithm>

#include "core/tensors.h"
#include "engine/ort/ort_session.h"
#include "engine/program.h"
#include "generation/decoder.h"
#include "generation/node_list.h"
#include "generation/position_tables.h"
#include "graph/engine_operators.h"
#include "graph/fused.h"
#include "graph/packed.h"
#include "graph/qlinear.h"
#include "graph/quantized.h"
#include "graph/simplify.h"

namespace octile {
namespace {

constexpr const char* kSequences = "sequences";
constexpr const char* kNewTokens = "new tokens";

/// Each name stands for a dynamic dimension, and the others follow them.
TensorSpec spec_with(const std::string& name, DataType type, std::vector<std::string> dynamic,
                     const Shape& fixed = {}) {
  Shape shape(dynamic.size(), -1);
  shape.insert(shape.end(), fixed.begin(), fixed.end());
  dynamic.resize(shape.size());
  return {name, type, true, shape, dynamic};
}

TensorSpec spec_of(const CacheInput& cache) {
  return {cache.name,
          DataType::UInt8,
          true,
          {-1, cache.heads, -1, cache.entry_bytes},
          {kSequences, "", cache.holds_source ? "source capacity" : "capacity", ""}};
}

/// In the forms that the engine has kernels for.
Model plain_decoder(Model decoder) {
  decoder = one_branch(std::move(decoder));
  expand_quantized_operators(decoder);
  // The ranks of some operators' inputs show only once those before them are expanded.
  for (int round = 0; round < 2; ++round) expand_fused_operators(decoder);
  simplify(decoder, evaluate_constants);
  if (join_packed_weights(decoder)) simplify(decoder, evaluate_constants);
  return decoder;
}

/// For the first tokens of a sequence, with the names of stepping.h.
Model with_own_inputs(const Model& decoder) {
  const DecoderInputs inputs = read_decoder_inputs(decoder);
  Model model = without_past(decoder);
  Graph& graph = model.graph;
  NodeList added(graph);
  added.converted(kTokensInput, inputs.tokens.type, inputs.tokens.name);
  graph.inputs = {spec_with(kTokensInput, DataType::Int64, {kSequences, kNewTokens}),
                  spec_with(kPositionsInput, DataType::Int32, {kSequences, kNewTokens})};
  if (inputs.source) {
    added.add("Identity", {kSourceInput}, {}, inputs.source->name);
    graph.inputs.push_back(
        spec_with(kSourceInput, DataType::Float32, {kSequences, "source length"}, {inputs.source->shape[2]}));
  }
  graph.nodes.insert(graph.nodes.begin(), added.nodes.begin(), added.nodes.end());
  graph.outputs.resize(1);
  model.opsets[kEngineDomain] = 1;
  return model;
}

std::string add_own(NodeList& added, const char* op, std::vector<std::string> inputs,
                    decltype(Node::attributes) attributes) {
  std::string output = added.add(op, std::move(inputs), std::move(attributes));
  added.nodes.back().domain = kEngineDomain;
  return output;
}

/// Gives the site the inputs of its fused operator, with their heads apart.
void split_heads(NodeList& added, const Node& node, AttentionSite& site) {
  std::int64_t first = 0;
  for (std::size_t i = 0; std::string* part : {&site.queries, &site.keys, &site.values}) {
    const std::int64_t heads = i == 0 ? site.heads : site.cached_heads;
    const std::int64_t end = first + heads * site.depth;
    const std::string joined =
        node.has_input(1)
            ? node.inputs[i]
            : added.add("Slice", {node.inputs[0], added.list({first}), added.list({end}), added.list({2})});
    *part = added.add("Transpose", {added.add("Reshape", {joined, added.list({0, 0, heads, site.depth})})},
                      {{"perm", Shape{0, 2, 1, 3}}});
    first = end;
    ++i;
  }
}

/// Defines the result of `node` anew. Its rotation is added later.
void add_attention(NodeList& added, const Node& node, AttentionSite& site, const CacheInput& cache, int bits,
                   const Probe& probe) {
  const bool is_fused = is_fused_attention(node);
  if (is_fused) split_heads(added, node, site);
  std::string queries = site.queries;
  if (!is_fused && probe.shape(queries).size() == 3)
    queries =
        added.add("Reshape", {queries, added.joined({added.list({-1, site.heads}), added.lengths(queries, {1, 2})})});
  decltype(Node::attributes) attributes{{"bits", std::int64_t{bits}}, {"interleaved", std::int64_t{site.interleaved}}};
  const std::string positions =
      site.reads_source
          ? kSourceEndsInput
          : add_own(added, kCacheWrite, {kPositionsInput, cache.name, site.keys, site.values, ""}, attributes);
  attributes.insert({{"scale", site.scale}, {"cap", site.cap}, {"window", site.window}});
  const std::string biases = site.biases.size() > 0 ? added.constant(site.biases) : "";
  const std::string result = add_own(added, kCachedAttention, {positions, cache.name, queries, "", biases}, attributes);
  added.nodes.back().name = node.name;
  if (is_fused) {
    const std::string by_token = added.add("Transpose", {result}, {{"perm", Shape{0, 2, 1, 3}}});
    added.add("Reshape", {by_token, added.list({0, 0, site.heads * site.depth})}, {}, node.outputs[0]);
  } else if (probe.shape(node.outputs[0]).size() == 3) {
    added.add("Reshape", {result, added.joined({added.list({-1}), added.lengths(result, {2, 3})})}, {},
              node.outputs[0]);
  } else {
    added.add("Identity", {result}, {}, node.outputs[0]);
  }
}

void replace_attention(Stepping& stepping, std::vector<AttentionSite>& sites, int bits, const Probe& probe) {
  Graph& graph = stepping.step.graph;
  NodeList added(graph);
  for (std::size_t i = 0; const Node& node : graph.nodes) {
    if (i == sites.size() || sites[i].node != node.name) {
      added.nodes.push_back(node);
      continue;
    }
    add_attention(added, node, sites[i], stepping.caches[i], bits, probe);
    graph.inputs.push_back(spec_of(stepping.caches[i++]));
  }
  graph.nodes = std::move(added.nodes);
  if (stepping.memory) graph.inputs.push_back(spec_with(kSourceEndsInput, DataType::Int32, {kSequences}, {1}));
}

void add_rotations(Stepping& stepping, const std::vector<AttentionSite>& sites) {
  Graph& graph = stepping.step.graph;
  NodeList added(graph);
  std::map<const void*, std::string> tables{{nullptr, ""}};
  for (Node& node : graph.nodes) {
    if (node.domain != kEngineDomain) continue;
    const Tensor& table =
        sites[std::ranges::find(stepping.caches, node.inputs[1], &CacheInput::name) - stepping.caches.begin()].rotation;
    if (!tables.contains(table.data())) tables[table.data()] = added.constant(table);
    node.inputs[node.op == kCacheWrite ? 4 : 3] = tables.at(table.data());
  }
}

Model make_memory(Model model, const std::vector<AttentionSite>& sites, const std::vector<CacheInput>& caches,
                  int bits) {
  Graph& graph = model.graph;
  graph.inputs = {
      spec_with(kTokensInput, DataType::Int64, {}, {1, 1}),
      {kPositionsInput, DataType::Int32, true, {1, -1}, {"", "source length"}},
      {kSourceInput, DataType::Float32, true, {1, -1, graph.inputs.back().shape[2]}, {"", "source length", ""}}};
  graph.outputs.clear();
  NodeList added(graph);
  // Each write follows its own keys and values, which then need not all be held at once.
  std::multimap<int, std::size_t> writes;
  const GraphIndex index(graph);
  for (std::size_t i = 0; i < sites.size(); ++i) {
    if (sites[i].reads_source)
      writes.emplace(std::max(index.producer(sites[i].keys), index.producer(sites[i].values)), i);
  }
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    added.nodes.push_back(graph.nodes[position]);
    for (auto [write, end] = writes.equal_range(position); write != end; ++write) {
      const std::size_t i = write->second;
      graph.inputs.push_back(spec_of(caches[i]));
      graph.outputs.push_back(
          {add_own(added, kCacheWrite, {kPositionsInput, caches[i].name, sites[i].keys, sites[i].values},
                   {{"bits", std::int64_t{bits}}}),
           DataType::Int32});
    }
  }
  graph.nodes = std::move(added.nodes);
  remove_dead_nodes(graph);
  return model;
}

/// The last product has the most columns, so it gets only the last token. Returns the logits, B x V.
std::string last_logits(Graph& graph, NodeList& added, const Probe& probe) {
  const GraphIndex index(graph);
  const auto last_token = [&](const std::string& x) {
    return added.add("Slice", {x, added.list({-1}), added.list({INT64_MAX}), added.list({1})});
  };
  const std::string logits = graph.outputs[0].name;
  int head = index.producer(logits);
  while (head >= 0 && is_one_of(graph.nodes[head], {"Add", "Cast", "Div", "Identity", "Mul", "Tanh"})) {
    const Node& node = graph.nodes[head];
    const auto computed =
        std::ranges::count_if(node.inputs, [&](const std::string& input) { return !graph.constant(input); });
    head = computed == 1 ? index.producer(probe.computed_input(node)) : -1;
  }
  const bool has_head = head >= 0 && (graph.nodes[head].is("MatMul") || is_packed_product(graph.nodes[head]));
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    Node node = graph.nodes[position];
    if (has_head && position == head) node.inputs[0] = last_token(node.inputs[0]);
    added.nodes.push_back(std::move(node));
  }
  return added.add("Squeeze", {has_head ? logits : last_token(logits), added.list({1})});
}

void end_with_sampling(Stepping& stepping, const Probe& probe) {
  Graph& graph = stepping.step.graph;
  NodeList added(graph);
  const std::string logits = last_logits(graph, added, probe);
  const std::string positions =
      added.add("Slice", {kPositionsInput, added.list({-1}), added.list({INT64_MAX}), added.list({1})});
  add_own(added, kSample, {positions, logits, kSuppressedInput, kDrawsInput, kRecentInput}, {});
  added.nodes.back().outputs = {kNextTokensOutput, kNextPositionsOutput};
  graph.nodes = std::move(added.nodes);
  graph.inputs.insert(graph.inputs.end(), {spec_with(kSuppressedInput, DataType::UInt8, {}, {stepping.vocabulary}),
                                           spec_with(kDrawsInput, DataType::UInt8, {kSequences}, {sizeof(Draw)}),
                                           spec_with(kRecentInput, DataType::Int32, {kSequences}, {kRecentTokens})});
  graph.outputs = {{kNextTokensOutput, DataType::Int64}, {kNextPositionsOutput, DataType::Int32}};
}

}  // namespace

Stepping make_stepping(Model decoder, const ExportSettings& settings, const GeneratorOptions& options, Ending ending) {
  const int bits = options.cache_bits != 0 ? options.cache_bits : is_quantized(decoder.graph) ? 16 : 32;
  decoder = plain_decoder(std::move(decoder));
  const Probes probes = probe_decoder(decoder, options.context, settings.context);
  const Shape logits = probes.first.shape(decoder.graph.outputs[0].name);
  std::vector<AttentionSite> sites = find_attention_sites(decoder, probes);
  if (logits.size() != 3 || logits[1] != kProbedTokens)
    fail_generation(decoder,
                    "its first output does not have logits for each token. Export it with its language model's head");
  Stepping stepping{.step = with_own_inputs(decoder), .context = probes.context, .vocabulary = logits[2]};
  for (const AttentionSite& site : sites) {
    stepping.caches.push_back({formatted("generation/cache {}", stepping.caches.size()), site.cached_heads,
                               CacheForm{bits}.entry_bytes(site.depth), site.reads_source});
  }
  if (std::ranges::any_of(sites, &AttentionSite::reads_source))
    stepping.memory = make_memory(stepping.step, sites, stepping.caches, bits);
  replace_attention(stepping, sites, bits, probes.first);
  look_up_positions(stepping.step, sites, probes);
  add_rotations(stepping, sites);
  Graph& graph = stepping.step.graph;
  graph.outputs[0] = {graph.outputs[0].name, DataType::Float32};
  if (ending == Ending::NextToken) end_with_sampling(stepping, probes.first);
  remove_dead_nodes(graph);
  if (!GraphIndex(graph).consumers(kSourceInput).empty())
    fail_generation(decoder, "it reads its encoder's result outside attention. Run it with Engine");
  std::erase_if(graph.inputs, [](const TensorSpec& input) { return input.name == kSourceInput; });
  return stepping;
}

}  // namespace octile
