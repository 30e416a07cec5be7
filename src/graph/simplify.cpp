#include "graph/simplify.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/generalize.h"
#include "graph/onnx_io.h"
#include "graph/passes/passes.h"

namespace octile {
namespace {

/// What `simplify` folds ends up in a file; what `specialize` folds only saves work in every run.
constexpr FoldOptions kStoredFolds{.largest_growth = std::size_t{1} << 20, .room = std::size_t{1} << 26};
constexpr FoldOptions kSpecializedFolds{.largest_growth = std::size_t{1} << 28,
                                        .room = std::size_t{1} << 30,
                                        .reject_misfits = true,
                                        .foreign_shapes = true};

/// Weights may go through a chain of nodes. Without any bound, a few that each double a constant would fill the memory.
FoldOptions with_room_for_weights(FoldOptions options, const Graph& graph) {
  constexpr std::size_t kMostCopies = 16;
  for (const auto& [name, value] : graph.constants) options.room += kMostCopies * value.byte_size();
  return options;
}

/// Establishes for a model that was built in memory what the reader guarantees and the passes rely on.
void prepare(Model& model) {
  if (std::ranges::any_of(model.graph.nodes, has_body)) make_names_unique(model.graph);
  upgrade_opset(model, kMinimumOpset);
  remove_dead_nodes(model.graph);
}

void fix_shape(const Model& model, TensorSpec& input, const Shape& shape) {
  const auto fits = [](std::int64_t declared, std::int64_t given) { return declared < 0 || declared == given; };
  if (input.has_rank && !std::ranges::equal(input.shape, shape, fits)) {
    fail_input("Cannot run '{}': its input '{}' has the shape {}, not {}. Give data of that shape.", model.source,
               input.name, shape_text(input.shape), shape_text(shape));
  }
  input = {.name = input.name, .type = input.type, .has_rank = true, .shape = shape};
}

}  // namespace

void simplify(Model& model, const Evaluator& evaluate, const SimplifyOptions& options) {
  Graph& graph = model.graph;
  const std::vector<std::function<bool(Graph&)>> passes{
      remove_identities,   expand_einsums,
      fold_weight_layouts, sink_transposes,
      fold_pads,           [&](Graph& edited) { return fold_scales_and_shifts(edited, options.fold_batch_norm); },
  };
  const FoldOptions folds = with_room_for_weights(kStoredFolds, graph);
  const auto refresh = [&] {
    fold_constants(model, evaluate, folds);
    remove_dead_nodes(graph);
  };
  prepare(model);
  refresh();
  // Each pass handles whole chains, so a few rounds reach the fixed point.
  for (bool changed = true; std::exchange(changed, false);) {
    for (const auto& pass : passes) {
      if (!pass(graph)) continue;
      changed = true;
      refresh();
    }
  }
  for (TensorSpec& output : graph.outputs) {
    if (const TensorSpec* inferred = graph.spec(output.name); inferred && !output.has_rank) output = *inferred;
  }
}

SampledModel sample_model(Model model, const std::map<std::string, Shape>& input_shapes, const Evaluator& evaluate) {
  for (TensorSpec& input : model.graph.inputs) {
    if (const auto shape = input_shapes.find(input.name); shape != input_shapes.end()) {
      fix_shape(model, input, shape->second);
    }
  }
  prepare(model);
  SampledModel sampled{std::move(model)};
  FoldOptions folds = with_room_for_weights(kSpecializedFolds, sampled.folded.graph);
  folds.visited = &sampled.nodes;
  fold_constants(sampled.folded, evaluate, folds);
  return sampled;
}

void tidy_specialized(Graph& graph) {
  const auto is_empty = [&](const std::string& tensor) {
    return graph.spec(tensor) && std::ranges::count(graph.spec(tensor)->shape, 0) > 0;
  };
  for (Node& node : graph.nodes) {
    if (node.is("Concat") && !std::ranges::all_of(node.inputs, is_empty)) std::erase_if(node.inputs, is_empty);
  }
  remove_identities(graph);
  remove_dead_nodes(graph);
  for (TensorSpec& output : graph.outputs) {
    if (const TensorSpec* inferred = graph.spec(output.name)) output = *inferred;
  }
}

void specialize(Model& model, const std::map<std::string, Shape>& input_shapes, const Evaluator& evaluate) {
  model = sample_model(model, input_shapes, evaluate).folded;
  tidy_specialized(model.graph);
}

void cut_at_outputs(Model& model, const std::vector<std::string>& tensors) {
  infer_shapes(model);
  Graph& graph = model.graph;
  const GraphIndex whole(graph);
  std::vector<TensorSpec> outputs;
  for (const std::string& tensor : tensors) {
    const TensorSpec* spec = graph.spec(tensor);
    if (!spec && whole.producer(tensor) < 0) {
      const auto node = std::ranges::find(graph.nodes, tensor, &Node::name);
      fail_input("Cannot cut '{}' at '{}': it has no tensor of that name. {}", model.source, tensor,
                 node == graph.nodes.end() ? "Give the name of a node's output."
                                           : formatted("That node's output is '{}'.", node->outputs.at(0)));
    }
    if (std::ranges::count(outputs, tensor, &TensorSpec::name) > 0) continue;
    outputs.push_back(spec ? *spec : TensorSpec{.name = tensor});
  }
  graph.outputs = std::move(outputs);
  remove_dead_nodes(graph);
  const GraphIndex rest(graph);
  std::erase_if(graph.inputs, [&](const TensorSpec& input) {
    return rest.consumers(input.name).empty() && !rest.is_output(input.name);
  });
}

void remove_dead_nodes(Graph& graph) {
  NameTable live;
  for (const TensorSpec& input : graph.inputs) live.add(input.name);
  for (const TensorSpec& output : graph.outputs) live.add(output.name);
  const auto is_live = [&](const std::string& tensor) { return !tensor.empty() && live.contains(tensor); };
  for (Node& node : std::views::reverse(graph.nodes)) {
    if (std::ranges::none_of(node.outputs, is_live)) {
      node.outputs.clear();
      continue;
    }
    for (const std::string& tensor : tensors_read(node)) live.add(tensor);
    for (const std::string& tensor : node.outputs) live.add(tensor);
  }
  const auto is_dead = [&](const auto& entry) { return !is_live(entry.first); };
  std::erase_if(graph.constants, is_dead);
  graph.specs.keep_only(live);
  std::erase_if(graph.other_types, is_dead);
  std::erase_if(graph.nodes, [](const Node& node) { return node.outputs.empty(); });
}

}  // namespace octile
