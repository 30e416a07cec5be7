#pragma once

// The rules that lower nodes, by family. To add an operator, write a rule and give it a row in its family's table.

#include <span>
#include <string_view>

#include "engine/compiler/lowering.h"

namespace octile::compiler {

/// `lower` adds the node's ops and defines its outputs, or throws Unsupported.
struct Rule {
  std::string_view op;
  void (*lower)(Lowering&);
  std::string_view domain = {};
};

std::span<const Rule> weighted_rules();
std::span<const Rule> rounding_rules();
std::span<const Rule> window_rules();
std::span<const Rule> arithmetic_rules();
std::span<const Rule> movement_rules();
std::span<const Rule> logic_rules();
std::span<const Rule> attention_rules();
std::span<const Rule> composite_rules();
std::span<const Rule> recurrent_rules();
std::span<const Rule> dynamic_rules();
std::span<const Rule> indexing_rules();
std::span<const Rule> packed_rules();
std::span<const Rule> generation_rules();

/// Along one axis, which `indices` replace.
Operand gather(Flow& flow, const Operand& x, int axis, const Operand& indices);
/// The row-major position of each tuple of `indices` in a tensor of `shape`. An index out of range gives a position
/// past the end.
Tensor flat_positions(const Tensor& indices, const Shape& shape);
/// Arithmetic of the node's output type on Int32, Int64 or truth values, whose shapes it checks.
Operand integer_arithmetic(Lowering& lowering, Integers::Op op, std::vector<Operand> operands);

/// `input` times a matrix of weights whose output channels are along `output_axis`. The last op is its Convolution.
Operand multiply(Lowering& lowering, const Operand& input, const StoredConstant& weights, int output_axis);

/// MatMul of two tensors that need not be constant.
Operand multiply_matrices(Flow& flow, const Operand& left, const Operand& right, DataType type);

/// A window whose padding may follow the size of its input, as automatic padding does under a stride.
struct SizedWindow {
  Window window;  ///< For the sample.
  Sizes pad;

  /// Throws MustBeFixed if the padding varies.
  [[nodiscard]] Window fixed() const;
  /// For a Convolution or a Pooling. Empty if the padding is fixed.
  [[nodiscard]] Refit refit() const;
};

/// The window of a convolution or pooling node whose operands have the given shapes, of rank 3 or 4.
SizedWindow read_window(const Node& node, const Shape& kernel, const Sizes& input, const Sizes& output);
/// A list attribute with one value for each of the node's one or two spatial axes, as {height, width}.
std::array<int, 2> read_pair(const Node& node, std::string_view key, std::size_t spatial_axes, int otherwise);

}  // namespace octile::compiler
