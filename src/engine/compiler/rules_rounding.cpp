// QuantizeLinear and DequantizeLinear. 8-bit integers are a format of operands. A pair of 16 bits or FP8 is arithmetic
// on floats, which a layer that multiplies such levels passes over.

#include <cmath>

#include "core/tensors.h"
#include "engine/compiler/rules.h"

namespace octile::compiler {
namespace {

bool is_rounded_in_floats(DataType type) {
  return type == DataType::Int16 || type == DataType::UInt16 || type == DataType::Float8E4M3;
}

Grid read_grid(const Lowering& lowering, DataType type) {
  require(is_8bit(type) || is_rounded_in_floats(type), "the engine has no kernels for tensors quantized to {}",
          type_name(type));
  const bool has_zero_point = lowering.node().has_input(2);
  require(lowering.constant(1).size() == 1 && (!has_zero_point || lowering.constant(2).size() == 1),
          "it has several scales, and the engine takes one for each activation");
  require(!has_zero_point || lowering.constant(2).type() == type, "its zero point is not {}", type_name(type));
  const float zero_point = has_zero_point ? to_floats(lowering.constant(2))[0] : 0;
  require(type != DataType::Float8E4M3 || (zero_point == 0 && lowering.node().integer("saturate", 1) != 0),
          "the engine's FP8 saturates, and has no zero point");
  const Grid grid{to_floats(lowering.constant(1))[0], static_cast<int>(zero_point)};
  require(std::isnormal(grid.scale) && grid.scale > 0, "its scale is {}", grid.scale);
  return grid;
}

void lower_quantize(Lowering& lowering) {
  const DataType type = lowering.output().type;
  const Grid grid = read_grid(lowering, type);
  const Operand x = lowering.real(0);
  if (is_8bit(type)) return lowering.define(lowering.converted(x, type, grid));
  require(lowering.is_only_dequantized(), "the engine stores no {} tensors", type_name(type));
  // Halves are as fine as the check needs, and a GPU multiplies them as fast as it could 16-bit levels.
  const bool is_skipped = type == DataType::Int16 && lowering.fits_halves(0);
  lowering.note_rounding({x, is_skipped ? x.type : type, grid});
  lowering.define(x);
}

Operand rounded_in_floats(Flow& flow, const Unrounded& rounding, DataType type) {
  using Kind = Activation::Kind;
  const auto& [x, levels_type, grid] = rounding;
  const bool is_float8 = levels_type == DataType::Float8E4M3;
  const Operand steps = flow.combine(Elementwise::Op::Div, x, flow.scalar(grid.scale), DataType::Float32);
  const Operand levels = flow.activate(steps, {is_float8 ? Kind::RoundToFloat8 : Kind::Round}, DataType::Float32);
  Operand real = flow.combine(Elementwise::Op::Mul, levels, flow.scalar(grid.scale), type);
  if (is_float8) return real;
  const auto lowest = static_cast<float>((levels_type == DataType::Int16 ? INT16_MIN : 0) - grid.zero_point);
  return flow.activate(real, {Kind::Clip, lowest * grid.scale, (lowest + UINT16_MAX) * grid.scale}, type);
}

void lower_dequantize(Lowering& lowering) {
  if (lowering.define_lazily()) return;
  require(lowering.output().type != DataType::BFloat16, "the engine has no bfloat16 kernels");
  if (const Unrounded* noted = lowering.rounding_of(0); noted && is_rounded_in_floats(lowering.input_type(0))) {
    const Unrounded rounding = *noted;
    require(read_grid(lowering, lowering.input_type(0)) == rounding.grid, "its grid is not that of its QuantizeLinear");
    if (!is_rounded_in_floats(rounding.type)) return lowering.define(rounding.source);
    lowering.note_rounding(rounding);
    return lowering.define(rounded_in_floats(lowering.flow(), rounding, lowering.float_type()));
  }
  Operand x = lowering.stored(0);
  require(!lowering.is_real(0), "its input is not quantized");
  x.grid = read_grid(lowering, x.type);
  lowering.define(x);
}

constexpr std::array kRoundingRules{
    Rule{"DequantizeLinear", lower_dequantize},
    Rule{"QuantizeLinear", lower_quantize},
};

}  // namespace

std::span<const Rule> rounding_rules() { return kRoundingRules; }

}  // namespace octile::compiler
