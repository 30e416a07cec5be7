#include "generation/decoder.h"

#include <algorithm>

#include "core/tensors.h"
#include "generation/node_list.h"
#include "graph/simplify.h"
#include "graph/widening.h"

namespace octile {
namespace {

constexpr const char* kBranchInput = "use_cache_branch";

bool mentions(const TensorSpec& spec, std::string_view word) { return spec.name.find(word) != std::string::npos; }
bool is_tokens(const TensorSpec& input) { return input.name.ends_with("input_ids") && is_wide_integer(input.type); }

void erase_inputs(Graph& graph, const std::vector<TensorSpec>& gone) {
  std::erase_if(graph.inputs,
                [&](const TensorSpec& input) { return std::ranges::count(gone, input.name, &TensorSpec::name) > 0; });
}

void widen_whole(Graph& graph) {
  for (auto* specs : {&graph.inputs, &graph.outputs}) {
    for (TensorSpec& spec : *specs) spec.type = is_float(spec.type) ? DataType::Float32 : spec.type;
  }
  widen_to_float32(graph);
}

void inline_branch(Graph& graph, const char* wanted) {
  NodeList inlined(graph, "branch/");
  for (Node& node : std::exchange(graph.nodes, {})) {
    const auto branch = node.attribute<std::shared_ptr<const Graph>>(wanted, nullptr);
    if (!node.is("If") || node.inputs[0] != kBranchInput || branch->outputs.size() != node.outputs.size()) {
      inlined.nodes.push_back(std::move(node));
      continue;
    }
    graph.constants.insert(branch->constants.begin(), branch->constants.end());
    std::ranges::copy(branch->nodes, std::back_inserter(inlined.nodes));
    for (std::size_t i = 0; i < node.outputs.size(); ++i)
      inlined.add("Identity", {branch->outputs[i].name}, {}, node.outputs[i]);
  }
  graph.nodes = std::move(inlined.nodes);
}

void define_ones(NodeList& added, const TensorSpec& mask, const std::string& shape) {
  added.add("Expand", {added.constant(cast(integer_list({1}), mask.type)), shape}, {}, mask.name);
}

}  // namespace

void fail_generation(const Model& model, const std::string& cause) {
  fail_input("Cannot generate with '{}': {}.", model.source, cause);
}

bool is_decoder(const Graph& graph) {
  return std::ranges::any_of(graph.inputs, is_tokens) &&
         std::ranges::any_of(graph.outputs,
                             [](const TensorSpec& output) { return output.name.starts_with("present"); });
}

DecoderInputs read_decoder_inputs(const Model& model) {
  if (!is_decoder(model.graph))
    fail_generation(model,
                    "it has no input 'input_ids', or no outputs named 'present'. Export a decoder with its cache, as "
                    "Optimum's tasks that end in -with-past do");
  DecoderInputs inputs;
  for (const TensorSpec& input : model.graph.inputs) {
    if (is_tokens(input) && input.shape.size() == 2) {
      inputs.tokens = input;
    } else if (is_float(input.type) && input.shape.size() == 4 && mentions(input, "past")) {
      inputs.caches.push_back(input);
    } else if (is_float(input.type) && input.shape.size() == 3 && mentions(input, "encoder")) {
      inputs.source = input;
    } else if ((mentions(input, "mask") && input.shape.size() == 2) ||
               (mentions(input, "position") && input.shape.size() <= 2) || mentions(input, "logits_to_keep") ||
               input.name == kBranchInput) {
      inputs.others.push_back(input);
    } else {
      fail_generation(
          model,
          formatted(
              "its input '{}' is not the tokens, a cache, a mask, positions or an encoder's result. Run it with Engine",
              input.name));
    }
  }
  if (!inputs.source &&
      std::ranges::any_of(model.graph.inputs, [](const TensorSpec& input) { return mentions(input, "encoder"); }))
    fail_generation(model, "it cannot read its encoder's result. Give decoder_model_merged.onnx or decoder_model.onnx");
  if (std::ranges::any_of(inputs.tokens.shape, [](std::int64_t length) { return length > 1; }) ||
      inputs.tokens.shape.at(1) == 1)
    fail_generation(model, "its number of tokens is fixed. Export it with dynamic axes");
  return inputs;
}

Model one_branch(Model decoder) {
  Graph& graph = decoder.graph;
  const DecoderInputs inputs = read_decoder_inputs(decoder);
  // Only the first branch projects an encoder's result, and only the other shows long distances with a single query.
  inline_branch(graph, inputs.source ? "else_branch" : "then_branch");
  for (Node& node : graph.nodes) {
    if (is_fused_attention(node) && node.inputs.size() > 4) node.inputs[3] = node.inputs[4] = "";
  }
  const auto logits = std::ranges::find(graph.outputs, "logits", &TensorSpec::name);
  if (logits != graph.outputs.end()) std::iter_swap(graph.outputs.begin(), logits);
  remove_dead_nodes(graph);
  const GraphIndex index(graph);
  std::erase_if(graph.inputs,
                [&](const TensorSpec& input) { return !is_tokens(input) && index.consumers(input.name).empty(); });
  widen_whole(graph);
  return decoder;
}

Model with_past_length(Model decoder, std::int64_t past) {
  Graph& graph = decoder.graph;
  const DecoderInputs inputs = read_decoder_inputs(decoder);
  NodeList added(graph, "sizes/");  // Probes know these names, so nothing that is added later may take them.
  const auto scalar = [&](std::int64_t value) { return added.constant(integer_list({value}).reshaped({})); };
  const std::string shape = added.add("Shape", {inputs.tokens.name});
  const std::string whole = added.add("Add", {shape, added.list({0, past})});
  for (const TensorSpec& input : inputs.others) {
    if (mentions(input, "mask")) {
      define_ones(added, input,
                  inputs.source && mentions(input, "encoder") ? added.lengths(inputs.source->name, {0, 1}) : whole);
    } else if (mentions(input, "position")) {
      const std::string range = added.add("Range", {scalar(past), added.add("Gather", {whole, scalar(1)}), scalar(1)});
      added.converted(input.shape.size() == 2 ? added.add("Expand", {range, shape}) : range, input.type, input.name);
    } else {
      graph.constants[input.name] = Tensor(input.type, Shape(input.shape.size(), 1));
    }
  }
  graph.nodes.insert(graph.nodes.begin(), added.nodes.begin(), added.nodes.end());
  erase_inputs(graph, inputs.others);
  return decoder;
}

Model without_past(Model decoder) {
  const DecoderInputs inputs = read_decoder_inputs(decoder);
  decoder = with_past_length(std::move(decoder), 0);
  Graph& graph = decoder.graph;
  NodeList added(graph);
  for (const TensorSpec& cache : inputs.caches) {
    if (cache.shape[1] < 1 || cache.shape[3] < 1)
      fail_generation(
          decoder,
          formatted("its cache '{}' is not batch x heads x length x width. Export it again with Optimum", cache.name));
    for (Node& node : graph.nodes) {
      if (node.is("Concat") && node.inputs.size() == 2 && node.inputs[0] == cache.name)
        node = {.name = node.name, .op = "Identity", .inputs = {node.inputs[1]}, .outputs = node.outputs};
    }
    const std::string batch = added.lengths(inputs.tokens.name, {0});
    added.add("ConstantOfShape", {added.joined({batch, added.list({cache.shape[1], 0, cache.shape[3]})})}, {},
              cache.name);
  }
  graph.nodes.insert(graph.nodes.begin(), added.nodes.begin(), added.nodes.end());
  erase_inputs(graph, inputs.caches);
  remove_dead_nodes(graph);
  return decoder;
}

Model plain_encoder(Model encoder) {
  Graph& graph = encoder.graph;
  std::vector<TensorSpec> masks;
  std::ranges::copy_if(graph.inputs, std::back_inserter(masks),
                       [](const TensorSpec& input) { return mentions(input, "mask"); });
  erase_inputs(graph, masks);
  if (graph.inputs.size() != 1 || graph.inputs[0].shape.size() < 2 || graph.outputs.empty())
    fail_generation(encoder, "an encoder must have one input beside its mask. Run it with Engine");
  NodeList added(graph);
  for (const TensorSpec& mask : masks) define_ones(added, mask, added.lengths(graph.inputs[0].name, {0, -1}));
  graph.nodes.insert(graph.nodes.begin(), added.nodes.begin(), added.nodes.end());
  graph.outputs.resize(1);
  remove_dead_nodes(graph);
  widen_whole(graph);
  return encoder;
}

}  // namespace octile
