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
};

std::span<const Rule> weighted_rules();
std::span<const Rule> window_rules();
std::span<const Rule> arithmetic_rules();
std::span<const Rule> movement_rules();
std::span<const Rule> logic_rules();
std::span<const Rule> attention_rules();
std::span<const Rule> composite_rules();
std::span<const Rule> recurrent_rules();

/// `input` times a matrix of weights whose output channels are along `output_axis`. The last op is its Convolution.
Operand multiply(Lowering& lowering, const Operand& input, const StoredConstant& weights, int output_axis);

/// MatMul of two tensors that need not be constant.
Operand multiply_matrices(Flow& flow, const Operand& left, const Operand& right, DataType type);

/// The window of a convolution or pooling node whose operands have the given shapes, of rank 3 or 4.
Window read_window(const Node& node, const Shape& kernel, const Shape& input, const Shape& output);
/// A list attribute with one value for each of the node's one or two spatial axes, as {height, width}.
std::array<int, 2> read_pair(const Node& node, std::string_view key, std::size_t spatial_axes, int otherwise);

}  // namespace octile::compiler
