#include "pipeline/measuring.h"

#include <algorithm>

#include "core/machine.h"
#include "graph/simplify.h"
#include "pipeline/class_scores.h"
#include "pipeline/records.h"
#include "quant/model/measurable.h"
#include "quant/model/preparation.h"
#include "quant/thresholds.h"

namespace octile {

Measuring prepare_measuring(const Model& model, const EngineOptions& engine, const std::string& pad_mask) {
  Testbed testbed{.pad_mask = pad_mask_of(model, pad_mask), .threads = resolve_threads(engine.threads)};
  testbed.runtime.operator_libraries = engine.operator_libraries;
  MeasurablePart part = measurable_part(model, unknown_operators(model, testbed.runtime));
  testbed.pinned = std::move(part.pinned);
  testbed.judged = std::move(part.judged);
  const GraphIndex index(part.model.graph);
  for (const std::string& tensor : testbed.judged) {
    const Node* source = source_of(part.model.graph, index, tensor);
    const TensorSpec* spec = part.model.graph.spec(tensor);
    const std::int64_t classes = spec && spec->shape.size() == 2 ? spec->shape[1] : 0;
    if (source && (source->is("Softmax") || source->is("Sigmoid"))) {
      testbed.probabilities.insert(tensor);
    } else if (classes >= kManyClasses && scores_classes(part.model, tensor, classes) == ScoresClasses::Yes) {
      testbed.class_scores.insert(tensor);
    }
  }
  return {std::move(part.model), std::move(testbed), std::move(part.notes)};
}

std::optional<Model> cut_like(Model reference, const Graph& graph) {
  const GraphIndex index(reference.graph);
  const auto is_output = [&](const TensorSpec& spec) { return index.is_output(spec.name); };
  const auto is_computed = [&](const TensorSpec& spec) { return index.producer(spec.name) >= 0; };
  if (std::ranges::all_of(graph.outputs, is_output) || !std::ranges::all_of(graph.outputs, is_computed))
    return std::nullopt;
  std::vector<std::string> names(graph.outputs.size());
  std::ranges::transform(graph.outputs, names.begin(), &TensorSpec::name);
  cut_at_outputs(reference, names);
  return reference;
}

}  // namespace octile
