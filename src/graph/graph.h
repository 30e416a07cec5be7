#pragma once

// The IR: an ONNX model as plain data, free of protobuf. Tensors are referred to by name, and "" is an omitted
// optional input or output. Copying a Model is cheap, because constants share their elements.

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <variant>
#include <vector>

#include "core/name_table.h"
#include "octile/tensor.h"

namespace octile {

struct Graph;

/// A serialized ONNX message that Octile carries without looking inside.
struct Opaque {
  std::string bytes;
};

using Attribute = std::variant<std::int64_t, float, std::string, Tensor, std::vector<std::int64_t>, std::vector<float>,
                               std::vector<std::string>, std::shared_ptr<const Graph>, Opaque>;

struct Node {
  std::string name;  ///< Unique and not empty once a model is loaded.
  std::string op;
  std::string domain;  ///< "" for the standard ONNX operators.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::map<std::string, Attribute, std::less<>> attributes;
  std::vector<std::string> absorbed;  ///< Names of the original nodes that were folded into this one.

  /// Whether this is the standard operator `standard_op`.
  [[nodiscard]] bool is(std::string_view standard_op) const { return domain.empty() && op == standard_op; }
  [[nodiscard]] bool has_input(std::size_t index) const { return index < inputs.size() && !inputs[index].empty(); }

  /// The attribute's value, or `otherwise` if it is absent or of another type.
  template <typename T>
  [[nodiscard]] T attribute(std::string_view key, T otherwise) const {
    const auto found = attributes.find(key);
    const T* value = found == attributes.end() ? nullptr : std::get_if<T>(&found->second);
    return value ? *value : otherwise;
  }
  [[nodiscard]] std::int64_t integer(std::string_view key, std::int64_t otherwise) const {
    return attribute(key, otherwise);
  }
  [[nodiscard]] std::vector<std::int64_t> integers(std::string_view key,
                                                   std::vector<std::int64_t> otherwise = {}) const {
    return attribute(key, std::move(otherwise));
  }
};

struct Graph {
  std::string name;
  std::vector<Node> nodes;         ///< In topological order.
  std::vector<TensorSpec> inputs;  ///< Without the constants.
  std::vector<TensorSpec> outputs;
  std::map<std::string, Tensor> constants;    ///< Initializers, and the values of Constant nodes.
  NameMap<TensorSpec> specs;                  ///< After `infer_shapes`: every tensor of known type, constants included.
  std::map<std::string, Opaque> other_types;  ///< The ONNX types of sequences, maps and optionals, which have no spec.

  [[nodiscard]] const Tensor* constant(const std::string& tensor) const;
  [[nodiscard]] const TensorSpec* spec(const std::string& tensor) const;
};

struct Model {
  Graph graph;
  std::map<std::string, std::int64_t> opsets;  ///< Version by domain.
  std::int64_t ir_version = 0;
  std::map<std::string, std::string> metadata;
  std::string source;  ///< The file it was read from, for messages.
};

/// The tensors that `node` reads: its inputs and what its sub-graphs capture from outside, without "" or repeats.
std::vector<std::string> tensors_read(const Node& node);

/// Who writes and who reads each tensor, as positions in `Graph::nodes`. Stale once the nodes change.
class GraphIndex {
 public:
  explicit GraphIndex(const Graph& graph);

  /// -1 for an input or a constant.
  [[nodiscard]] int producer(const std::string& tensor) const;
  /// In order, each once, captures by sub-graphs included.
  [[nodiscard]] std::span<const int> consumers(const std::string& tensor) const {
    return consumers_[tensors_.find(tensor)];
  }
  [[nodiscard]] bool is_output(const std::string& tensor) const { return outputs_.contains(tensor); }
  /// The only node that reads `tensor`, or -1 if there are several or none, or if it is a graph output.
  [[nodiscard]] int sole_consumer(const std::string& tensor) const;

 private:
  NameTable tensors_;
  ListsByNumber<int> producers_;
  ListsByNumber<int> consumers_;
  NameTable outputs_;
};

/// Hands out node and tensor names that `graph` and its sub-graphs do not use.
class NameSource {
 public:
  explicit NameSource(const Graph& graph);

  /// `wanted` if it is free, else `wanted` with a number.
  std::string take(const std::string& wanted);

 private:
  void reserve_names(const Graph& graph);

  NameTable used_;
};

}  // namespace octile
