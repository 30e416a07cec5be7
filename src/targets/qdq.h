#pragma once

// Reading the QuantizeLinear (Q) and DequantizeLinear (DQ) nodes of a model, whichever tool wrote them.

#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "quant/plan.h"

namespace octile {

inline bool is_quantize(const Node& node) { return node.is("QuantizeLinear"); }
inline bool is_dequantize(const Node& node) { return node.is("DequantizeLinear"); }

/// The parameters of a Q or DQ node: one grid, or one for each index along an axis.
struct Grids {
  DataType type = DataType::UInt8;  ///< Of the integers.
  std::vector<float> scales;
  std::vector<int> zero_points;  ///< One for each scale.
  int axis = -1;                 ///< -1 for a single grid.

  [[nodiscard]] QuantGrid first() const {
    return {format_for(type == DataType::Int8), scales.front(), zero_points.front()};
  }
};

/// Nothing unless they are constants that fit the node's input, unblocked, and for 8-bit or 32-bit integers.
/// `graph.specs` must be filled.
std::optional<Grids> grids_of(const Graph& graph, const Node& node);

/// The node that writes `tensor` if it is the standard operator `op`, else null.
const Node* made_by(const Graph& graph, const GraphIndex& index, const std::string& tensor, std::string_view op);

/// Whether it is a Conv or a ConvTranspose whose data and weights both come from a DQ.
bool is_int8_convolution(const Graph& graph, const GraphIndex& index, const Node& node);

/// The constant behind a DQ node, stored as integers or as floats before a Q; null for an activation.
const Tensor* constant_behind(const Graph& graph, const GraphIndex& index, const Node& dequantize);

/// The FP32 values that a DQ node gives, if it has grids and a constant behind it.
std::optional<Tensor> dequantized_constant(const Graph& graph, const GraphIndex& index, const Node& dequantize);

/// The axis of output channels in the second input of a Conv, ConvTranspose, Gemm or MatMul, which has this rank.
int output_channel_axis(const Node& layer, int rank);

/// Whether an operator only selects and rearranges values, so that it gives the same result before and after a Q.
bool commutes_with_quantize(const Node& node);

}  // namespace octile
