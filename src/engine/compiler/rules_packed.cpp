// MatMulNBits, which all products with weights in blocks have become.

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/hash.h"
#include "core/tensors.h"
#include "engine/compiler/rules.h"
#include "engine/packed_weights.h"

namespace octile::compiler {
namespace {

/// A byte for each block. The node has whole bytes for each row.
Tensor zero_points_by_block(const Tensor& stored, int bits, std::int64_t rows, std::int64_t blocks) {
  const std::int64_t pitch = ceil_div(blocks * bits, 8);
  require(stored.type() == DataType::UInt8 && stored.size() == rows * pitch, "its zero points are not packed integers");
  const PackedRow all{.levels = stored.values<std::uint8_t>(), .bits = bits};
  Tensor result(DataType::UInt8, {rows, blocks});
  for (std::int64_t i = 0; std::uint8_t& zero_point : result.values<std::uint8_t>()) {
    zero_point = all.level(i / blocks * (pitch * 8 / bits) + i % blocks);
    ++i;
  }
  return result;
}

PackedMatrix read_packed_matrix(Lowering& lowering, const PackedProduct& product, std::int64_t rows,
                                std::int64_t depth) {
  const Node& node = lowering.node();
  const std::int64_t blocks = ceil_div(depth, product.block);
  const Tensor& levels = lowering.constant(1);
  const Tensor& scales = lowering.constant(2);
  require(levels.type() == DataType::UInt8 && is_float(scales.type()) && scales.size() == rows * blocks &&
              levels.size() == scales.size() * product.block * product.bits / 8,
          "its weights do not suit its attributes");
  WeightCache& cache = lowering.weight_cache();
  PackedMatrix matrix{
      levels, cache.derive(node.name + " scales", {scales}, [&] {
        const Tensor numbers = cast(scales, DataType::Float32).reshaped({rows, blocks});
        require(std::ranges::all_of(numbers.values<float>(), [](float scale) { return std::isfinite(scale); }),
                "a scale of its weights is not finite");
        return numbers;
      })};
  if (node.has_input(3)) {
    const Tensor& stored = lowering.constant(3);
    matrix.zero_points = cache.derive(node.name + " zero points", {stored},
                                      [&] { return zero_points_by_block(stored, product.bits, rows, blocks); });
  }
  const auto hash = [&] {
    const std::uint64_t seed = node.has_input(3) ? hash_tensor(matrix.zero_points) : 0;
    return Tensor::from<std::uint64_t>({}, {hash_tensor(levels, hash_tensor(matrix.scales, seed))});
  };
  matrix.hash =
      cache.derive(node.name + " hash", {levels, matrix.scales, matrix.zero_points}, hash).values<std::uint64_t>()[0];
  return matrix;
}

Tensor unpacked_weights(const PackedProduct& product, std::int64_t depth) {
  Tensor weights(DataType::Float32, {std::ssize(product.bias), depth});
  float* to = weights.values<float>().data();
  for (std::int64_t column = 0; column < std::ssize(product.bias); ++column) {
    const PackedRow row = packed_row(product, column);
    for (std::int64_t i = 0; i < depth; ++i)
      *to++ = row.scales[i / product.block] * static_cast<float>(row.level(i) - row.zero_point(i / product.block));
  }
  return weights;
}

void lower_packed_product(Lowering& lowering) {
  const Node& node = lowering.node();
  Flow& flow = lowering.flow();
  const Operand input = lowering.real(0);
  const Sizes& shape = lowering.output().shape;
  const std::int64_t bits = node.integer("bits", 4);
  const std::int64_t block = node.integer("block_size", 0);
  require(bits == 4 || bits == 8, "its weights have {} bits", bits);
  require(block >= 16 && block <= 256 && std::has_single_bit(static_cast<std::uint64_t>(block)),
          "its blocks hold {} weights", block);
  require(!node.has_input(4) && node.integer("weight_prepacked", 0) == 0, "its weights are reordered");
  require(!shape.empty() && input.shape.back() == node.integer("K", 0), "its weights do not suit its input {}",
          shape_text(input.shape));
  const std::int64_t columns = shape.back().fixed();
  const std::int64_t depth = input.shape.back().fixed();
  PackedProduct product{.bits = static_cast<int>(bits),
                        .block = static_cast<int>(block),
                        .coarse = node.integer("accuracy_level", 0) == 4,
                        .factors = std::vector(columns, 1.0F),
                        .bias = std::vector<float>(columns)};
  product.parts = {read_packed_matrix(lowering, product, columns, depth)};
  Operand result;
  if (lowering.is_exact()) {
    const PackedMatrix& matrix = product.parts[0];
    const Tensor weights =
        lowering.weight_cache().derive(node.name + " unpacked", {matrix.levels, matrix.scales, matrix.zero_points},
                                       [&] { return unpacked_weights(product, depth); });
    result = multiply(lowering, input, {weights}, 0);
  } else {
    result = flow.add(std::move(product), {input}, {.type = lowering.float_type(), .shape = shape});
    flow.ops.back().form.matrix = true;
  }
  if (node.has_input(5)) {
    require(lowering.input_shape(5) == Sizes{columns}, "its bias does not suit its weights");
    result = flow.combine(Elementwise::Op::Add, result, lowering.real(5), result.type);
  }
  lowering.define(result);
}

constexpr std::array kPackedRules{Rule{"MatMulNBits", lower_packed_product, "com.microsoft"}};

}  // namespace

std::span<const Rule> packed_rules() { return kPackedRules; }

}  // namespace octile::compiler
