#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"

namespace octile::train {

using Attributes = decltype(Node::attributes);

/// Writes the graph of a training task. Each method returns the name of the tensor that it made.
class GraphEditor {
 public:
  /// Starts with the constants of `source` and without its nodes, whose names stay reserved for them.
  explicit GraphEditor(const Graph& source) : graph{.constants = source.constants}, names_(source) {}

  /// A free name like `wanted`.
  std::string name(const std::string& wanted) { return names_.take(wanted); }
  std::string constant(const std::string& wanted, Tensor value);
  /// A standard operator.
  std::string add(const std::string& op, std::vector<std::string> inputs, Attributes attributes = {});
  /// One of kTrainingDomain.
  std::string add_training(const std::string& op, std::vector<std::string> inputs, Attributes attributes = {});
  /// The sum of at least one tensor.
  std::string sum(std::vector<std::string> terms) { return add("Sum", std::move(terms)); }

  /// The graph without the constants that nothing reads.
  [[nodiscard]] Graph finish() const;

  Graph graph;

 private:
  NameSource names_;
};

/// Lets each Reshape that spells out the model's fixed batch size take any. That may be wrong, so the caller must try
/// it.
void free_batch_size(Graph& graph);

}  // namespace octile::train
