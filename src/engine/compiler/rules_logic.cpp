// Comparisons, truth values, Where and Cast: what models make their masks with.

#include <algorithm>
#include <cstdlib>

#include "core/tensors.h"
#include "engine/compiler/rules.h"

namespace octile::compiler {
namespace {

using enum Elementwise::Op;

constexpr DataType kTruth = DataType::UInt8;

/// Rounding to Float32 does not change how an integer compares with one of a smaller magnitude than this.
constexpr std::int64_t kExactIntegers = 1 << 24;

Operand combine(Lowering& lowering, Elementwise::Op op, const Operand& a, const Operand& b) {
  require(broadcast_shape(a.shape, b.shape).has_value(), "its inputs do not broadcast");
  return lowering.flow().combine(op, a, b, kTruth);
}

bool is_small_constant(const Lowering& lowering, std::size_t input) {
  const std::optional<StoredConstant> constant = lowering.weights(input);
  const auto is_small = [](std::int64_t value) { return value > -kExactIntegers && value < kExactIntegers; };
  return constant && std::ranges::all_of(to_integers(constant->stored), is_small);
}

/// Whether input `kLeft` is less than, or equal to, the other one.
template <bool kLess, bool kEqual, std::size_t kLeft = 0>
void lower_comparison(Lowering& lowering) {
  const bool exact =
      is_wide_integer(lowering.input_type(0)) && !is_small_constant(lowering, 0) && !is_small_constant(lowering, 1);
  const Operand left = exact ? lowering.integer(kLeft) : lowering.number(kLeft);
  const Operand right = exact ? lowering.integer(1 - kLeft) : lowering.number(1 - kLeft);
  const auto compare = [&](bool less) {
    return exact ? integer_arithmetic(lowering, less ? Integers::Op::Less : Integers::Op::Equal, {left, right})
                 : combine(lowering, less ? Less : Equal, left, right);
  };
  const Operand result = compare(kLess);
  lowering.define(kLess && kEqual ? combine(lowering, Max, result, compare(false)) : result);
}

template <Elementwise::Op kOp>
void lower_connective(Lowering& lowering) {
  const Operand left = lowering.number(0);
  lowering.define(combine(lowering, kOp, left, lowering.number(1)));
}

void lower_not(Lowering& lowering) { lowering.define(lowering.flow().negate(lowering.number(0))); }

void lower_is_nan(Lowering& lowering) {
  const Operand x = lowering.real(0);
  lowering.define(lowering.flow().negate(combine(lowering, Equal, x, x)));
}

void lower_where(Lowering& lowering) {
  const Operand condition = lowering.number(0);
  if (!lowering.is_real(1))
    return lowering.define(
        integer_arithmetic(lowering, Integers::Op::Choose, {condition, lowering.integer(1), lowering.integer(2)}));
  const Operand chosen = lowering.real(1);
  const Operand otherwise = lowering.real(2);
  const Sizes& shape = lowering.output().shape;
  for (const Operand* input : {&condition, &chosen, &otherwise}) {
    require(broadcast_shape(input->shape, shape) == shape, "its inputs do not broadcast");
  }
  // A mask that hides nothing, as an encoder without padding has.
  for (const auto& [taken, truth] : {std::pair(chosen, true), std::pair(otherwise, false)}) {
    const auto is_uniform = [truth](const std::vector<float>& values, const Shape&) {
      return std::ranges::all_of(values, [&](float value) { return (value != 0) == truth; });
    };
    if (!lowering.flow().is_constant(taken) && taken.shape == shape &&
        lowering.flow().is_constant_that(condition, is_uniform))
      return lowering.define(taken);
  }
  const bool large = lowering.is_large(chosen) || lowering.is_large(otherwise);
  const Operand result =
      lowering.flow().choose(condition, chosen, otherwise, large ? DataType::Float32 : lowering.float_type());
  if (large) lowering.mark_large(result);
  lowering.define(result);
}

void lower_cast(Lowering& lowering) {
  const DataType from = lowering.input_type(0);
  const DataType to = lowering.output().type;
  const Operand x = is_wide_integer(from) && is_wide_integer(to) ? lowering.integer(0) : lowering.number(0);
  if (to == DataType::Bool) return lowering.define(combine(lowering, Keep, lowering.flow().scalar(1), x));
  if (is_wide_integer(to)) {
    const Operand whole = is_float(from) ? lowering.converted(x, DataType::Float32) : x;
    return lowering.define(integer_arithmetic(lowering, Integers::Op::Copy, {whole}));
  }
  const DataType type = lowering.float_type();
  const bool stays_wide = to == DataType::Float32 && (is_wide_integer(from) || lowering.is_large(x));
  lowering.define(is_8bit(x.type) || stays_wide ? x : lowering.converted(x, type));
}

constexpr std::array kLogicRules{
    Rule{"And", lower_connective<Min>},
    Rule{"Cast", lower_cast},
    Rule{"Equal", lower_comparison<false, true>},
    Rule{"Greater", lower_comparison<true, false, 1>},
    Rule{"GreaterOrEqual", lower_comparison<true, true, 1>},
    Rule{"IsNaN", lower_is_nan},
    Rule{"Less", lower_comparison<true, false>},
    Rule{"LessOrEqual", lower_comparison<true, true>},
    Rule{"Not", lower_not},
    Rule{"Or", lower_connective<Max>},
    Rule{"Where", lower_where},
};

}  // namespace

std::span<const Rule> logic_rules() { return kLogicRules; }

}  // namespace octile::compiler
