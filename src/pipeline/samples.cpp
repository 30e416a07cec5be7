#include "pipeline/samples.h"

#include <algorithm>
#include <memory>
#include <ranges>

#include "core/error.h"
#include "core/files.h"
#include "core/log.h"
#include "core/progress.h"
#include "core/tensors.h"
#include "data/array.h"
#include "data/random_feed.h"
#include "graph/edit.h"
#include "graph/recurrent.h"
#include "pipeline/folder_labels.h"
#include "pipeline/runner.h"
#include "quant/model/layers.h"
#include "quant/model/operator_traits.h"

namespace octile {
namespace {

/// Whether an output may have a row for each thing found, which cannot be told from a row for each sample.
bool has_data_dependent_rows(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) { return has_trait(node, Trait::RowsFromData); });
}

/// Whether the node, or one in its sub-graphs, looks for NaN or infinity.
bool looks_for_gaps(const Node& node) {
  bool found = is_one_of(node, {"IsNaN", "IsInf"}) || node.op == "Imputer" || node.op.starts_with("TreeEnsemble") ||
               (node.is("Equal") && node.inputs[0] == node.inputs[1]);
  for_each_body(node, [&](const Graph& body) { found = found || std::ranges::any_of(body.nodes, looks_for_gaps); });
  return found;
}

/// The tensors whose missing values the model finds before a layer has mixed them with the others.
std::set<std::string> tensors_with_gaps(const Graph& graph) {
  std::set<std::string> tensors;
  const auto has_gaps = [&](const std::string& tensor) { return tensors.contains(tensor); };
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (!looks_for_gaps(node) && (is_layer(node) || node.is("Softmax") || std::ranges::none_of(node.outputs, has_gaps)))
      continue;
    for (const std::string& tensor : tensors_read(node)) tensors.insert(tensor);
  }
  return tensors;
}

Dataset with_recorded_states(Dataset dataset, Session& session, const DataOptions& options) {
  const auto recorded = std::make_shared<std::vector<std::map<std::string, Array>>>();
  const std::vector<TensorSpec>& inputs = session.model().graph.inputs;
  BatchRunner runner(session, inputs, options);
  Spool spool;
  Progress progress("Recording states", dataset.size);
  for_each_batch(dataset, inputs, 1, session.options().threads, [&](const Batch& batch) {
    std::map<std::string, Array>& states = recorded->emplace_back();
    for (const auto& [name, state] : runner.states()) states[name] = append_to(spool, state);
    runner.run(batch);
    progress.advance();
  });
  dataset.read = [read = dataset.read, recorded](std::int64_t index) {
    Sample sample = read(index);
    for (const auto& [name, state] : (*recorded)[index]) {
      sample.feed[name] = cast(read_whole(state), sample.feed[name].type());
    }
    return sample;
  };
  return dataset;
}

}  // namespace

std::set<std::string> input_names(const Graph& graph) {
  std::set<std::string> names;
  for (const TensorSpec& input : graph.inputs) names.insert(input.name);
  return names;
}

Dataset open_data(const DataOptions& options, const Model& model, const EngineOptions& engine, bool wants_labels) {
  Dataset dataset =
      open_dataset(options, model.graph.inputs, model.metadata, {wants_labels, tensors_with_gaps(model.graph)});
  return wants_labels ? with_model_class_order(std::move(dataset), model, engine) : dataset;
}

Dataset open_samples(const DataOptions& options, const Model& model, const EngineOptions& engine, bool wants_labels) {
  Dataset dataset = open_data(options, model, engine, wants_labels);
  if (options.states.empty()) return dataset;
  Session session(model, engine);
  return with_recorded_states(std::move(dataset), session, options);
}

std::int64_t usable_batch(Session& session, const Dataset& dataset, std::int64_t wanted) {
  const Graph& graph = session.model().graph;
  const bool fixed = batch_size_for(graph.inputs, 1) == batch_size_for(graph.inputs, 2);
  if (fixed || wanted <= 1) return batch_size_for(graph.inputs, 1);
  const Sample sample = dataset.read(0);
  if (!can_stack(sample, sample, graph.inputs) || has_data_dependent_rows(graph)) return 1;
  try {
    const Batch batch = stack_samples(std::vector(wanted, sample), graph.inputs);
    if (BatchRunner(session, graph.inputs, {}).run(batch).back().size() == graph.outputs.size()) return wanted;
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::BadInput) throw;
  }
  note("Running one sample at a time: the model declares a dynamic batch, but does not work on one of {}.", wanted);
  return 1;
}

TensorMap example_feed(const DataOptions& options, const Model& model, std::int64_t batch) {
  const std::vector<TensorSpec>& inputs = model.graph.inputs;
  if (options.path.empty()) return random_feed(options, inputs, model.metadata, batch);
  const std::int64_t rows = settle_batch(describe_inputs(inputs, options), batch);
  const Dataset dataset = open_data(options, model, {}, false);
  std::vector<Sample> samples{dataset.read(0)};
  while (std::ssize(samples) < rows && can_stack(samples.front(), samples.front(), inputs)) {
    Sample next = dataset.read(std::ssize(samples) % dataset.size);
    samples.push_back(can_stack(samples.front(), next, inputs) ? next : samples.front());
  }
  return stack_samples(std::move(samples), inputs).feed;
}

std::int64_t samples_in(const TensorMap& feed, const Graph& graph) {
  const std::set<std::string> time_major = time_major_inputs(graph);
  for (const TensorSpec& input : graph.inputs) {
    const Shape& shape = feed.at(input.name).shape();
    if (time_major.contains(input.name) && shape.size() > 1) return shape[1];
  }
  return rows_in(feed, describe_inputs(graph.inputs));
}

}  // namespace octile
