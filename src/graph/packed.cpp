#include "graph/packed.h"

#include <algorithm>
#include <bit>
#include <map>
#include <optional>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/simplify.h"

namespace octile {
namespace {

/// ONNX Runtime gives this to the products that it joins with a blocked DequantizeLinear.
constexpr std::int64_t kRoundsInputTo8Bits = 4;

bool is_4bit(DataType type) { return type == kInt4 || type == kUInt4; }
int middle_of(DataType type) { return type == kInt4 ? 8 : type == DataType::Int8 ? 128 : 0; }

/// A matrix whose blocks lie along its rows.
struct BlockRows {
  int bits = 8;
  std::int64_t block = 0;
  Tensor levels;       ///< Unsigned, with a byte for each.
  Tensor scales;       ///< Rows x blocks, as is the next.
  Tensor zero_points;  ///< Unsigned, with a byte for each.

  [[nodiscard]] bool is_centered() const {
    return std::ranges::count(zero_points.values<std::uint8_t>(), 1 << (bits - 1)) == zero_points.size();
  }
};

Tensor filled_bytes(const Shape& shape, int value) {
  Tensor bytes(DataType::UInt8, shape);
  std::ranges::fill(bytes.values<std::uint8_t>(), value);
  return bytes;
}

/// Cuts each row of a matrix of bytes, or fills it up with zeros.
Tensor with_width(const Tensor& matrix, std::int64_t width) {
  const Shape& shape = matrix.shape();
  if (shape[1] == width) return matrix;
  Tensor result(DataType::UInt8, {shape[0], width});
  for (std::int64_t row = 0; row < shape[0]; ++row) {
    std::copy_n(&matrix.values<std::uint8_t>()[row * shape[1]], std::min(width, shape[1]),
                &result.values<std::uint8_t>()[row * width]);
  }
  return result;
}

/// Whole bytes for each row, as ONNX Runtime's operators have them.
Tensor bytes_of_rows(const Tensor& levels, int bits) {
  if (bits == 8) return levels;
  const Tensor pairs = stored_levels(with_width(levels, round_up(levels.shape()[1], 2)), kUInt4);
  return viewed_as(pairs, DataType::UInt8, {pairs.shape()[0], pairs.shape()[1] / 2});
}

Tensor rows_of_bytes(const Tensor& bytes, int bits) {
  return bits == 8 ? bytes : unsigned_levels(viewed_as(bytes, kUInt4, {bytes.shape()[0], 2 * bytes.shape()[1]}));
}

/// Whether constants have the form of a matrix with blocks along `axis`.
bool has_blocks(const Tensor* levels, const Tensor* scales, std::int64_t block, std::int64_t axis) {
  if (!levels || !scales || levels->shape().size() != 2 || levels->size() == 0 || block < 1) return false;
  Shape blocks = levels->shape();
  blocks[axis] = (blocks[axis] - 1) / block + 1;
  return (is_4bit(levels->type()) || is_8bit(levels->type())) && is_float(scales->type()) && scales->shape() == blocks;
}

/// The weights that a DequantizeLinear gives, if they have blocks along `axis`.
std::optional<BlockRows> read_blocked(const Graph& graph, const Node& node, std::int64_t axis) {
  const Tensor* levels = constant_input(graph, node, 0);
  const Tensor* scales = constant_input(graph, node, 1);
  const Tensor* zeros = constant_input(graph, node, 2);
  const std::int64_t block = node.integer("block_size", 0);
  if ((node.integer("axis", 1) + 2) % 2 != axis || !has_blocks(levels, scales, block, axis) ||
      node.integer("output_dtype", 0) != 0 ||
      (node.has_input(2) && (!zeros || zeros->type() != levels->type() || zeros->shape() != scales->shape())))
    return std::nullopt;
  BlockRows rows{element_bits(levels->type()), block, unsigned_levels(*levels), *scales,
                 zeros ? unsigned_levels(*zeros) : filled_bytes(scales->shape(), middle_of(levels->type()))};
  if (axis == 1) return rows;
  return BlockRows{rows.bits, block, transposed(rows.levels, {1, 0}), transposed(*scales, {1, 0}),
                   transposed(rows.zero_points, {1, 0})};
}

/// The table of a GatherBlockQuantized.
std::optional<BlockRows> read_table(const Graph& graph, const Node& node) {
  const Tensor* data = constant_input(graph, node, 0);
  const Tensor* scales = constant_input(graph, node, 2);
  const Tensor* zeros = constant_input(graph, node, 3);
  const std::int64_t block = node.integer("block_size", 128);
  if (!data || data->shape().size() != 2 || node.integer("gather_axis", 0) != 0 ||
      (node.integer("quantize_axis", 1) + 2) % 2 != 1 ||
      (node.has_input(3) && (!zeros || zeros->type() != data->type() || zeros->shape().size() != 2)))
    return std::nullopt;
  const bool has_bytes = data->type() == DataType::UInt8;
  const auto bits = static_cast<int>(has_bytes ? node.integer("bits", 4) : 4);
  if (has_bytes ? bits != 4 && bits != 8 : !is_4bit(data->type())) return std::nullopt;
  const auto unpacked = [&](const Tensor& stored) {
    return has_bytes ? rows_of_bytes(stored, bits) : unsigned_levels(stored);
  };
  const Tensor levels = unpacked(*data);
  if (!has_blocks(&levels, scales, block, 1) || (zeros && zeros->shape()[0] != scales->shape()[0])) return std::nullopt;
  return BlockRows{bits, block, levels, *scales,
                   zeros ? with_width(unpacked(*zeros), scales->shape()[1])
                         : filled_bytes(scales->shape(), has_bytes ? 1 << (bits - 1) : middle_of(data->type()))};
}

class WeightJoiner {
 public:
  void visit(Site& site) {
    const Node& node = site.node;
    if (is_packed_lookup(node)) return join_lookup(site, read_table(site.graph, node));
    const Node* weights = is_one_of(node, {"Gather", "Gemm", "MatMul"}) ? blocked_input(site) : nullptr;
    if (!weights) return;
    if (!node.is("Gather")) return join_product(site, *weights);
    if (node.integer("axis", 0) == 0) join_lookup(site, read_blocked(site.graph, *weights, 1), weights);
  }

  bool changed = false;

 private:
  static const Node* blocked_input(const Site& site) {
    const int position = site.index.producer(site.node.inputs[site.node.is("Gather") ? 0 : 1]);
    const Node* source = position < 0 ? nullptr : &site.graph.nodes[position];
    return source && source->is("DequantizeLinear") && source->integer("block_size", 0) > 0 ? source : nullptr;
  }

  void join_product(Site& site, const Node& weights) {
    Node& node = site.node;
    const std::int64_t block = weights.integer("block_size", 0);
    const bool is_plain =
        node.integer("transA", 0) == 0 && node.attribute("alpha", 1.0F) == 1 && node.attribute("beta", 1.0F) == 1;
    if (!is_plain || block < 16 || block > 256 || !std::has_single_bit(static_cast<std::uint64_t>(block))) return;
    const std::int64_t axis = node.integer("transB", 0) != 0 ? 1 : 0;
    Node& joined = products_[{weights.name, axis}];
    if (joined.op.empty()) {
      const std::optional<BlockRows> rows = read_blocked(site.graph, weights, axis);
      if (!rows) return;
      joined = product_of(site, *rows);
    }
    const std::string addend = node.has_input(2) ? node.inputs[2] : "";
    joined.inputs[0] = node.inputs[0];
    std::tie(node.op, node.domain, node.inputs, node.attributes) =
        std::tie(joined.op, joined.domain, joined.inputs, joined.attributes);
    absorb(node, weights);
    if (!addend.empty()) {
      site.append("Add", {addend});
      site.after.back().absorbed = {node.name};
    }
    site.model.opsets.emplace(node.domain, 1);
    changed = true;
  }

  static Node product_of(Site& site, const BlockRows& rows) {
    const std::int64_t count = rows.scales.shape()[0];
    const std::int64_t blocks = rows.scales.shape()[1];
    const Tensor bytes = bytes_of_rows(with_width(rows.levels, blocks * rows.block), rows.bits);
    Node node{.op = "MatMulNBits", .domain = "com.microsoft"};
    node.inputs = {"", site.constant("levels", bytes.reshaped({count, blocks, rows.block * rows.bits / 8})),
                   site.constant("scales", rows.scales)};
    if (!rows.is_centered())
      node.inputs.push_back(site.constant("zero_points", bytes_of_rows(rows.zero_points, rows.bits)));
    node.attributes = {{"K", rows.levels.shape()[1]},
                       {"N", count},
                       {"bits", std::int64_t{rows.bits}},
                       {"block_size", rows.block},
                       {"accuracy_level", kRoundsInputTo8Bits}};
    return node;
  }

  void join_lookup(Site& site, const std::optional<BlockRows>& rows, const Node* weights = nullptr) {
    if (!rows || rows->levels.shape()[1] % rows->block != 0 || rows->block % 2 != 0) return;
    Shape shape = rows->scales.shape();
    shape.resize(rows->bits == 4 ? 4 : 3, 1);
    const auto numbers = [&](const Tensor& each) { return cast(each, DataType::Float32).reshaped(shape); };
    PackedTable table{.has_4_bits = rows->bits == 4,
                      .scales = site.constant("scales", numbers(rows->scales)),
                      .width = rows->levels.shape()[1]};
    table.zero_points =
        site.constant("zero_points", rows->is_centered() ? Tensor::from<float>({}, {rows->bits == 4 ? 8.0F : 128.0F})
                                                         : numbers(rows->zero_points));
    shape[2] = rows->block * rows->bits / 8;
    table.levels = site.constant("levels", bytes_of_rows(rows->levels, rows->bits).reshaped(shape));
    if (weights) absorb(site.node, *weights);
    look_up_packed(site, table);
    if (rows->scales.type() != DataType::Float32)
      site.append("Cast", {}, {{"to", static_cast<std::int64_t>(rows->scales.type())}});
    for (auto* added : {&site.before, &site.after}) {
      for (Node& part : *added) absorb(part, site.node);
    }
    changed = true;
  }

  std::map<std::pair<std::string, std::int64_t>, Node>
      products_;  ///< By the weights' node and the axis of their depth.
};

}  // namespace

Tensor unsigned_levels(const Tensor& levels) {
  if (levels.type() == DataType::UInt8) return levels;
  Tensor result(DataType::UInt8, levels.shape());
  const auto* from = static_cast<const std::uint8_t*>(levels.data());
  const std::span<std::uint8_t> to = result.values<std::uint8_t>();
  const int middle = middle_of(levels.type());
  if (is_4bit(levels.type())) {
    for (std::size_t i = 0; i < to.size(); ++i) to[i] = (from[i / 2] >> (i % 2 * 4) & 15) ^ middle;
  } else {
    for (std::size_t i = 0; i < to.size(); ++i) to[i] = from[i] ^ middle;
  }
  return result;
}

Tensor viewed_as(const Tensor& tensor, DataType type, Shape shape) {
  const auto held = std::make_shared<Tensor>(tensor);
  return {type, std::move(shape), std::shared_ptr<void>(held, held->data())};
}

Tensor stored_levels(const Tensor& levels, DataType type) {
  Tensor result(type, levels.shape());
  const std::span<const std::uint8_t> from = levels.values<std::uint8_t>();
  auto* to = static_cast<std::uint8_t*>(result.data());
  const int middle = middle_of(type);
  if (is_4bit(type)) {
    for (std::size_t i = 0; i < from.size(); ++i) to[i / 2] |= (from[i] ^ middle) << (i % 2 * 4);
  } else {
    for (std::size_t i = 0; i < from.size(); ++i) to[i] = from[i] ^ middle;
  }
  return result;
}

void look_up_packed(Site& site, const PackedTable& table) {
  const std::string indices = site.node.inputs[1];
  const auto converted = [&](const std::string& x, DataType type) {
    return site.prepend("Cast", {x}, {{"to", static_cast<std::int64_t>(type)}});
  };
  std::string rows = site.prepend("Gather", {table.levels, indices});
  if (table.has_4_bits) {
    const std::string pairs = converted(rows, DataType::Int32);
    const std::string sixteen = site.constant("sixteen", Tensor::from<std::int32_t>({}, {16}));
    const std::string low = site.prepend("Mod", {pairs, sixteen});
    rows = site.prepend("Concat", {low, site.prepend("Div", {pairs, sixteen})}, {{"axis", std::int64_t{-1}}});
  }
  rows = converted(rows, DataType::Float32);
  if (!table.zero_points.empty()) {
    const bool is_one = site.known.constant(table.zero_points)->shape().empty();
    rows =
        site.prepend("Sub", {rows, is_one ? table.zero_points : site.prepend("Gather", {table.zero_points, indices})});
  }
  rows = site.prepend("Mul", {rows, site.prepend("Gather", {table.scales, indices})});
  const std::string outer = site.prepend("Shape", {indices});
  const std::string shape =
      site.prepend("Concat", {outer, site.list("width", {table.width})}, {{"axis", std::int64_t{0}}});
  site.node.op = "Reshape";
  site.node.domain.clear();
  site.node.attributes.clear();
  site.node.inputs = {rows, shape};
}

bool join_packed_weights(Model& model) {
  const auto is_packed = [](const Node& node) {
    return is_packed_lookup(node) || (node.is("DequantizeLinear") && node.integer("block_size", 0) > 0);
  };
  if (std::ranges::none_of(model.graph.nodes, is_packed)) return false;
  WeightJoiner joiner;
  rewrite_nodes(model, [&](Site& site) {
    if (&site.graph == &model.graph) joiner.visit(site);
  });
  remove_dead_nodes(model.graph);
  return joiner.changed;
}

}  // namespace octile
