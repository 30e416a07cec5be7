#pragma once

// Types, shapes and the values of shape arithmetic, one node at a time, so that folding and inference share one sweep.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace octile {

/// One element of a shape that a model computes: a number, a dynamic dimension's symbol, or neither.
struct Extent {
  std::optional<std::int64_t> value;
  std::string symbol;
};
using Extents = std::vector<Extent>;

/// What is known about the tensors of one graph. It fills `graph.specs`, and sees constants that are added meanwhile.
class Inference {
 public:
  /// Starts afresh from the inputs and constants. `outer` is the enclosing graph's.
  Inference(Graph& graph, const std::map<std::string, std::int64_t>& opsets, const Inference* outer = nullptr);

  /// Infers the outputs of `node`, which must follow its producers. Returns why its inputs do not suit it, or "".
  /// Throws if an output is past the limits of model_limits.h.
  std::string infer(const Node& node);
  /// Gives a constant of the graph its spec.
  void declare_constant(const std::string& tensor);

  // These look in the enclosing graphs too.
  [[nodiscard]] const TensorSpec* spec(const std::string& tensor) const;
  [[nodiscard]] const Tensor* constant(const std::string& tensor) const;
  [[nodiscard]] const Opaque* other_type(const std::string& tensor) const;
  /// The elements of a short integer or Boolean vector or scalar, as far as they are known.
  [[nodiscard]] std::optional<Extents> extents(const std::string& tensor) const;

  [[nodiscard]] const std::map<std::string, std::int64_t>& opsets() const { return opsets_; }

 private:
  Graph& graph_;
  const std::map<std::string, std::int64_t>& opsets_;
  const Inference* outer_;
  NameMap<TensorSpec> declared_;  ///< Only their types count, for the outputs of unknown operators.
  NameMap<Extents> extents_;
};

/// Runs the ONNX library's rule for `node` and stores what it gives in `graph`. Returns its complaint, or "".
std::string apply_onnx_rule(const Node& node, const Inference& known, Graph& graph);

/// Stores in `graph` the static shapes that one of ONNX Runtime's own operators gives, where they are known.
void infer_foreign_shapes(const Node& node, const Inference& known, Graph& graph);

/// The same for the operators from outside the standard that the engine or its generator takes, with dynamic sizes too.
void infer_native_shapes(const Node& node, const Inference& known, Graph& graph);

/// The elements of the output of `node`, if it is arithmetic on shapes. The output's spec must be known.
std::optional<Extents> compute_extents(const Node& node, const Inference& known);

/// Whether `spec` is that of a tensor which could hold a shape, axes or a condition.
bool is_shape_like(const TensorSpec& spec);

}  // namespace octile
