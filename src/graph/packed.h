#pragma once

// Weights of 4 or 8 bits with a scale for each block. Files spell them as a blocked DequantizeLinear or with ONNX
// Runtime's operators. The engine takes products as MatMulNBits, and lookups as standard arithmetic on the rows found.

#include <cstdint>
#include <span>
#include <string>

#include "graph/rewriting.h"

namespace octile {

constexpr auto kUInt4 = static_cast<DataType>(21);
constexpr auto kInt4 = static_cast<DataType>(22);

inline bool is_packed_product(const Node& node) { return node.op == "MatMulNBits" && node.domain == "com.microsoft"; }
inline bool is_packed_lookup(const Node& node) {
  return node.op == "GatherBlockQuantized" && node.domain == "com.microsoft";
}

/// A byte for each element of a tensor of 4-bit or 8-bit levels, as UInt8. Signed ones move up by half their range.
Tensor unsigned_levels(const Tensor& levels);
/// The same memory under another type and shape.
Tensor viewed_as(const Tensor& tensor, DataType type, Shape shape);
/// The reverse of `unsigned_levels`, to any of those four types.
Tensor stored_levels(const Tensor& levels, DataType type);

/// The names of a table's parts. Each has the table's rows first, then its blocks.
struct PackedTable {
  /// Int8 or UInt8, rows x blocks x block. For 4 bits UInt8, rows x blocks x half a block x 1, the earlier level low.
  std::string levels;
  bool has_4_bits = false;
  std::string scales;       ///< Float32, and of length 1 along the further axes of the levels.
  std::string zero_points;  ///< Likewise, or a scalar, or none.
  std::int64_t width = 0;   ///< Of a row.
};

/// Makes the site's node, a Gather along the first axis, the last of the nodes that look its rows up in `table`.
void look_up_packed(Site& site, const PackedTable& table);

/// Rewrites the products and lookups of the main graph into the engine's forms, and returns whether there were any.
/// Their scales must be constants.
bool join_packed_weights(Model& model);

}  // namespace octile
