#pragma once

// What each operator does to sizes. The sample has been through ONNX's own rules, which have checked the node, and
// whatever these rules give is held to the sample's result.

#include <optional>
#include <vector>

#include "graph/generalize.h"

namespace octile {

/// Thrown for sizes that an operator needs to be equal, and that are so only in the sample.
struct MustBeEqual {
  Size a;
  Size b;
};

/// An input of a node. One that is omitted has no spec.
struct SizedInput {
  const TensorSpec* spec = nullptr;  ///< In the sample.
  Sizes shape;
  const Tensor* constant = nullptr;  ///< Null if it is computed or varies.
  std::optional<Sizes> elements;
};

struct SizedNode {
  const Node& node;
  std::vector<SizedInput> inputs;
  std::vector<Shape> sampled_outputs;

  [[nodiscard]] bool has_input(std::size_t index) const { return index < inputs.size() && inputs[index].spec; }
  /// Throws MustBeFixed if they have no expressions.
  [[nodiscard]] const Sizes& elements(std::size_t input) const;
};

/// The shape of each output. Throws MustBeFixed if there is no expression for one.
std::vector<Sizes> output_sizes(const SizedNode& node, const std::map<std::string, std::int64_t>& opsets);

/// The elements of the only output, which has few, if the node does arithmetic on sizes or moves them.
std::optional<Sizes> output_elements(const SizedNode& sized);

/// For each axis of a Slice's input.
std::vector<SliceRange> slice_ranges(const SizedNode& node);

}  // namespace octile
