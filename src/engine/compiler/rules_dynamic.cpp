// Dynamic quantization. A step's grids are constants, so the levels go through the product on a grid of unit steps
// around their middle, and the true zero points come in afterwards, as a sum for each column and for each row.

#include <algorithm>
#include <limits>

#include "core/tensors.h"
#include "engine/compiler/rules.h"
#include "graph/quantized.h"

namespace octile::compiler {
namespace {

using enum Elementwise::Op;

Operand extreme_of(Flow& flow, const Operand& x, Reduction::Op op) {
  Operand rest = x;
  for (int axis = static_cast<int>(x.shape.size()); axis-- > 0;) {
    if (rest.shape[axis] == 1) continue;
    Operand result{.shape = rest.shape};
    result.shape[axis] = 1;
    rest = flow.add(Reduction{op, axis}, {rest}, result);
  }
  return flow.reshape(rest, {});
}

void lower_dynamic_quantize(Lowering& lowering) {
  constexpr DataType kFloat = DataType::Float32;
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves no bit for a fraction.
  Flow& flow = lowering.flow();
  const Operand x = lowering.real(0);
  const Operand high =
      flow.activate(extreme_of(flow, x, Reduction::Op::Max), {Activation::Kind::Clip, 0, kInfinity}, kFloat);
  const Operand low =
      flow.activate(extreme_of(flow, x, Reduction::Op::Min), {Activation::Kind::Clip, -kInfinity, 0}, kFloat);
  const Operand step = flow.combine(Div, flow.combine(Sub, high, low, kFloat), flow.scalar(255), kFloat);
  // Zeros alone get a scale of 1, as in ONNX Runtime.
  const Operand scale = flow.combine(Add, flow.combine(Equal, step, flow.scalar(0), kFloat), step, kFloat);
  const Operand zero = flow.combine(Mul, flow.combine(Div, low, scale, kFloat), flow.scalar(-1), DataType::UInt8);
  const Operand shift = flow.combine(Sub, zero, flow.scalar(kRounder), kFloat);
  const Operand rounded = flow.combine(Add, flow.combine(Div, x, scale, kFloat), flow.scalar(kRounder), kFloat);
  lowering.define(flow.combine(Add, rounded, shift, DataType::UInt8));
  lowering.mark_large(scale);  // Its products with the weights' scales are too small for a half.
  lowering.define(scale, 1);
  lowering.define(zero, 2);
}

/// The sum of each column's levels, less `zero_points`.
Tensor column_sums(const Tensor& weights, const Shape& zero_points) {
  const std::int64_t columns = weights.shape()[1];
  Shape sums(columns);
  const auto add_up = [&](auto levels) {
    for (std::size_t first = 0; first < levels.size(); first += columns) {
      for (std::int64_t i = 0; i < columns; ++i) sums[i] += levels[first + i] - zero_points[i];
    }
  };
  weights.type() == DataType::Int8 ? add_up(weights.values<std::int8_t>()) : add_up(weights.values<std::uint8_t>());
  return cast(Tensor::from({columns}, sums), DataType::Float32);
}

void lower_integer_product(Lowering& lowering) {
  constexpr DataType kFloat = DataType::Float32;
  const Node& node = lowering.node();
  Flow& flow = lowering.flow();
  require(lowering.is_only_cast_to_float(), "the engine's products give floats, and it is not cast to one");
  const Tensor& stored = lowering.constant(1);
  require(is_8bit(stored.type()) && stored.shape().size() == 2 && stored.size() > 0, "its weights are not a matrix");
  const std::int64_t columns = stored.shape()[1];
  Shape weight_zeros = node.has_input(3) ? to_integers(lowering.constant(3)) : Shape{0};
  require(weight_zeros.size() == 1 || std::ssize(weight_zeros) == columns, "its zero points do not suit its weights");
  weight_zeros.resize(columns, std::int64_t{weight_zeros[0]});

  Operand levels = lowering.number(0);
  require(is_8bit(levels.type), "its input is not 8-bit");
  const int middle = levels.grid.zero_point = levels.type == DataType::UInt8 ? kUnsignedShift : 0;
  const int weight_middle = stored.type() == DataType::UInt8 ? kUnsignedShift : 0;
  Operand sums = multiply(lowering, levels, {stored, {1.0F}, {weight_middle}}, 1);

  const Operand zero = node.has_input(2) ? lowering.number(2) : flow.scalar(0);
  require(element_count(zero.shape) == 1, "its input has several zero points");
  const Operand excess = flow.combine(Sub, flow.scalar(static_cast<float>(middle)), flow.reshape(zero, {}), kFloat);
  const Tensor totals =
      lowering.weight_cache().derive(node.name + " sums", {stored}, [&] { return column_sums(stored, weight_zeros); });
  sums = flow.combine(Add, sums, flow.combine(Mul, flow.constant(totals), excess, kFloat), kFloat);
  if (std::ranges::count(weight_zeros, weight_middle) < columns) {
    for (std::int64_t& level : weight_zeros) level = weight_middle - level;
    Operand rows{.shape = levels.shape};
    rows.shape.back() = 1;
    rows = flow.add(Reduction{Reduction::Op::Sum, static_cast<int>(rows.shape.size()) - 1}, {levels}, rows);
    const Operand offsets = flow.constant(cast(Tensor::from({columns}, weight_zeros), kFloat));
    sums = flow.combine(Add, sums, flow.combine(Mul, rows, offsets, kFloat), kFloat);
  }
  lowering.mark_large(sums);
  lowering.define(sums);
}

constexpr std::array kDynamicRules{
    Rule{"DynamicQuantizeLinear", lower_dynamic_quantize},
    Rule{"MatMulInteger", lower_integer_product},
};

}  // namespace

std::span<const Rule> dynamic_rules() { return kDynamicRules; }

}  // namespace octile::compiler
