#pragma once

// Runs a graph with LibTorch's operators, which record what the gradient needs.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "graph/graph.h"

namespace octile::train {

using Values = std::map<std::string, at::Tensor>;

at::ScalarType torch_type(DataType type);
/// A copy. Four-dimensional floats are laid out with their channels last, in which convolutions are fastest.
at::Tensor to_torch(const Tensor& tensor, at::Device device);
Tensor from_torch(const at::Tensor& tensor);

/// What a run is for. By default, inference.
struct Pass {
  bool is_step = false;
  bool freezes_statistics = false;
  float share = 1;  ///< Of the step's loss.
};

class Interpreter;

/// One run of one node. Arithmetic on shapes stays on the host, so that a step never waits for the GPU.
class Call {
 public:
  Call(Interpreter& interpreter, const Node& running, const Values& values, Pass how);

  [[nodiscard]] bool has(std::size_t input) const { return node.has_input(input); }
  /// Where the node computes.
  [[nodiscard]] at::Tensor operator[](std::size_t input) const;
  [[nodiscard]] std::optional<at::Tensor> optional(std::size_t input) const;
  [[nodiscard]] at::Tensor on_host(std::size_t input) const;
  /// The elements of an input; none if it is omitted.
  [[nodiscard]] Shape integers(std::size_t input) const;
  [[nodiscard]] double number(std::size_t input, double otherwise) const;
  /// The attribute "axis", counted from the front of the first input.
  [[nodiscard]] std::int64_t axis(std::int64_t otherwise) const;
  [[nodiscard]] std::string text(std::string_view attribute, const char* otherwise) const;
  /// Refuses the node unless `condition` holds. `what` completes "the trainer does not support".
  void require(bool condition, std::string_view what) const;

  const Node& node;
  Pass pass;
  std::vector<at::Tensor> later_outputs;  ///< A rule returns the first.

 private:
  Interpreter& interpreter_;
  const Values& values_;
  bool runs_on_host_ = true;
};

using Rule = at::Tensor (*)(Call&);
using Rules = std::map<std::string_view, Rule>;
Rules tensor_rules();
Rules layer_rules();
/// Those of kTrainingDomain.
Rules training_rules();

class Interpreter {
 public:
  /// `variables` are the constants that will be changed in place. Throws if a node has no rule.
  Interpreter(const Graph& graph, const std::set<std::string>& variables, at::Device device);

  /// Runs only the nodes that `wanted` depends on.
  Values run(Values values, const std::vector<std::string>& wanted, Pass pass);

  [[nodiscard]] at::Tensor& constant(const std::string& name) { return on_device_.at(name); }
  /// Whether a run has copied between the host and the GPU, which a CUDA graph cannot hold.
  [[nodiscard]] bool has_copied() const { return has_copied_; }

 private:
  friend class Call;

  void run_node(std::size_t position, Values& values, Pass pass);

  std::vector<Node> nodes_;
  std::vector<Rule> rules_;
  at::Device device_;
  Values on_device_;
  Values on_host_;  ///< The constants that never change.
  bool has_copied_ = false;
};

}  // namespace octile::train
