#include "quant/model/measurable.h"

#include <algorithm>
#include <ranges>

#include "core/error.h"
#include "core/tensors.h"
#include "core/text.h"
#include "graph/edit.h"
#include "graph/simplify.h"
#include "quant/model/layers.h"
#include "quant/model/operator_traits.h"
#include "quant/model/preparation.h"

namespace octile {
namespace {

bool has_any(const NameTable& table, const std::vector<std::string>& tensors) {
  return std::ranges::any_of(tensors, [&](const std::string& tensor) { return table.contains(tensor); });
}

void add_all(NameTable& table, const std::vector<std::string>& tensors) {
  for (const std::string& tensor : tensors) {
    if (!tensor.empty()) table.add(tensor);
  }
}

void add_once(std::vector<std::string>& names, const std::string& name) {
  if (std::ranges::find(names, name) == names.end()) names.push_back(name);
}

bool holds_floats(const Graph& graph, const std::string& tensor) {
  const TensorSpec* spec = graph.spec(tensor);
  return spec && is_float(spec->type);
}

/// Whether `test` holds for `node` or for a node in its sub-graphs.
bool does_anywhere(const Node& node, bool (*test)(const Node&)) {
  bool found = test(node);
  for_each_body(node,
                [&](const Graph& body) { for_each_node(body, [&](const Node& inner) { found |= test(inner); }); });
  return found;
}

bool selects(const Node& node) { return has_trait(node, Trait::Selects); }

bool rounds(const Graph& graph, const Node& node) {
  if (node.is("Cast")) return holds_floats(graph, node.inputs[0]) && !holds_floats(graph, node.outputs[0]);
  return has_trait(node, Trait::RoundsToWhole);
}

/// The tensors whose values set the size of another, as predicted durations do in speech synthesis.
NameTable find_sizes(const Graph& graph) {
  NameTable sizes;
  for (const Node& node : std::views::reverse(graph.nodes)) {
    const bool passes_on = has_any(sizes, node.outputs) && !has_trait(node, Trait::ReadsOnlyShape) && !is_layer(node);
    if (passes_on || has_trait(node, Trait::MakesFromSizes)) {
      add_all(sizes, node.inputs);
    } else if (has_trait(node, Trait::TakesSizes)) {
      add_all(sizes, {node.inputs.begin() + 1, node.inputs.end()});
    }
  }
  return sizes;
}

NameTable find_tensors_before_layers(const Graph& graph) {
  NameTable tensors;
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (is_layer(node) || has_any(tensors, node.outputs)) add_all(tensors, tensors_read(node));
  }
  return tensors;
}

/// What quantization does to each tensor.
struct Influence {
  NameTable inexact;      ///< Rounding changes them.
  NameTable discrete;     ///< They cannot be compared.
  NameTable unreachable;  ///< They cannot even be computed.
  std::vector<const Node*> pinned;
};

Influence trace_influence(const Graph& graph, const std::vector<std::string>& unknown_nodes) {
  const NameTable sizes = find_sizes(graph);
  const NameTable before_layers = find_tensors_before_layers(graph);
  const auto is_tensor = [&](const std::string& name) { return name.empty() || graph.spec(name); };
  Influence influence;
  for (const Node& node : graph.nodes) {
    const std::vector<std::string> reads = tensors_read(node);
    const bool is_unreachable =
        has_any(influence.unreachable, reads) || std::ranges::count(unknown_nodes, node.name) > 0;
    const bool is_discrete = is_unreachable || has_any(influence.discrete, reads);
    const bool is_inexact = has_any(influence.inexact, reads) && !has_trait(node, Trait::ReadsOnlyShape);
    const bool draws = does_anywhere(node, is_random);
    const bool chooses =
        is_inexact && (does_anywhere(node, selects) || (rounds(graph, node) && has_any(sizes, node.outputs)));
    // After a choice that is not pinned, the float model's results need not even have the right shape.
    const bool can_pin = !is_discrete && std::ranges::all_of(node.outputs, is_tensor);
    if (can_pin && (draws || (chooses && has_any(before_layers, node.outputs)))) {
      influence.pinned.push_back(&node);
      continue;
    }
    if (is_unreachable) add_all(influence.unreachable, node.outputs);
    if (is_discrete || draws || chooses) add_all(influence.discrete, node.outputs);
    if (is_inexact || is_layer(node)) add_all(influence.inexact, node.outputs);
  }
  return influence;
}

void require_only_trailing_custom_nodes(const Model& model, const std::vector<std::string>& unknown_nodes,
                                        const NameTable& unreachable) {
  std::vector<std::string> custom;
  const Node* layer = nullptr;
  for (const Node& node : model.graph.nodes) {
    if (std::ranges::count(unknown_nodes, node.name) > 0)
      custom.push_back(formatted("'{}' ({}::{})", node.name, node.domain, node.op));
    if (!layer && is_layer(node) && unreachable.contains(node.outputs[0])) layer = &node;
  }
  if (!layer) return;
  fail_input(
      "Cannot calibrate '{}': the layer '{}' comes after custom operators: {}. Give their ONNX Runtime library with "
      "--operator-library, or cut the model before them with --outputs.",
      model.source, layer->name, joined(custom));
}

/// The float tensors on which the pinned selections are made. For a mask, those that it was made from.
std::vector<std::string> grounds_of_selections(const Graph& graph, const Influence& influence) {
  NameTable read;
  for (const Node* node : influence.pinned) {
    if (!has_trait(*node, Trait::ReadsOnlyShape)) add_all(read, tensors_read(*node));
  }
  std::vector<std::string> grounds;
  for (const Node& node : std::views::reverse(graph.nodes)) {
    for (const std::string& tensor : node.outputs) {
      if (!read.contains(tensor) || !influence.inexact.contains(tensor)) continue;
      if (holds_floats(graph, tensor)) {
        grounds.push_back(tensor);
      } else {
        add_all(read, tensors_read(node));
      }
    }
  }
  std::ranges::reverse(grounds);
  return grounds;
}

void add_pinned(const Graph& graph, const Influence& influence, MeasurablePart& part) {
  if (influence.pinned.empty()) return;
  for (const std::string& tensor : grounds_of_selections(graph, influence)) add_once(part.judged, tensor);
  for (const Node* node : influence.pinned) {
    for (const std::string& tensor : node->outputs) {
      if (tensor.empty()) continue;
      part.pinned.push_back({.name = tensor, .type = graph.spec(tensor)->type});
      std::erase(part.judged, tensor);
    }
  }
  const std::size_t others = influence.pinned.size() - 1;
  part.notes.push_back(formatted(
      "For the check, '{}'{} selected or drew what it does in the float model, so that later results can be compared. "
      "In use it may not. Measure the task's result.",
      influence.pinned.front()->name, others > 0 ? formatted(" (and {} more)", others) : ""));
}

}  // namespace

MeasurablePart measurable_part(const Model& model, const std::vector<std::string>& unknown_nodes) {
  const Graph& graph = model.graph;
  const Influence influence = trace_influence(graph, unknown_nodes);
  const NameTable& discrete = influence.discrete;
  const NameTable& unreachable = influence.unreachable;
  require_only_trailing_custom_nodes(model, unknown_nodes, unreachable);

  MeasurablePart part;
  std::vector<std::string> outputs;
  std::vector<std::string> replaced;
  for (const TensorSpec& output : graph.outputs) {
    if (!unreachable.contains(output.name)) add_once(outputs, output.name);
    if (discrete.contains(output.name)) {
      replaced.push_back(output.name);
    } else if (element_size(output.type) > 0) {
      add_once(part.judged, output.name);
    }
  }
  std::vector<std::string> stand_ins;
  for (const Node& node : graph.nodes) {
    if (replaced.empty() || !has_any(discrete, node.outputs)) continue;
    for (const std::string& tensor : tensors_read(node)) {
      if (!influence.inexact.contains(tensor) || unreachable.contains(tensor) || !holds_floats(graph, tensor)) continue;
      if (has_any(unreachable, node.outputs) || !discrete.contains(tensor)) add_once(outputs, tensor);
      if (!discrete.contains(tensor)) add_once(stand_ins, tensor);
    }
  }
  for (const std::string& tensor : stand_ins) add_once(part.judged, tensor);
  if (!replaced.empty()) {
    part.notes.push_back(formatted(
        "'{}' cannot be compared value by value after a selection or a custom operator, so the check used '{}'.",
        joined(replaced, "', '"), joined(stand_ins, "', '")));
  }
  const auto is_unchecked = [&](const Node& node) { return is_layer(node) && has_any(discrete, node.outputs); };
  if (const std::int64_t layers = std::ranges::count_if(graph.nodes, is_unchecked); layers > 0) {
    part.notes.push_back(formatted("The check does not cover {} after the selection. Measure the task's result.",
                                   counted(layers, "layer")));
  }
  add_pinned(graph, influence, part);
  for (const std::string& tensor : part.judged) add_once(outputs, tensor);
  for (const TensorSpec& tensor : part.pinned) add_once(outputs, tensor.name);
  part.model = with_outputs(model, outputs);
  return part;
}

Model with_pinned_inputs(Model model, const std::vector<TensorSpec>& pinned) {
  if (pinned.empty()) return model;
  Graph& graph = model.graph;
  const GraphIndex index(graph);
  NameSource names(graph);
  for (const TensorSpec& tensor : pinned) {
    const int producer = index.producer(tensor.name);
    if (producer < 0) continue;
    std::ranges::replace(graph.nodes[producer].outputs, tensor.name, names.take(tensor.name));
    graph.inputs.push_back(tensor);
  }
  remove_dead_nodes(graph);
  return model;
}

TensorMap with_pinned_values(TensorMap feed, const std::vector<TensorSpec>& pinned, const TensorMap& exact) {
  for (const TensorSpec& tensor : pinned) feed[tensor.name] = exact.at(tensor.name);
  return feed;
}

}  // namespace octile
