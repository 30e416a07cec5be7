// Between a model's INT8 layers, time goes into moving the float tensors, such as a transformer's residual sums. One is
// stored as halves if three things hold:
//
//   It cannot overflow      Calibration showed that, or a bound does.
//   It is noisy already     It stems from 8-bit values, and no constant offset dwarfs their noise.
//   Its readers forgive it  Every way from it to an output leads through a coarser rounding or a normalization, and not
//                           through anything that magnifies errors. So boxes and coordinates stay in FP32.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "core/tensors.h"
#include "engine/compiler/halves.h"
#include "engine/compiler/passes.h"
#include "graph/fp16_verdicts.h"

namespace octile::compiler {
namespace {

using Names = std::unordered_set<std::string>;
using enum Elementwise::Op;

/// A half's step is at most this part of its value, and of 2^-14 below that.
constexpr double kHalfStep = 0x1p-10;
constexpr double kLeastNormalHalf = 0x1p-14;

bool is_single(const Operand& x) { return x.type == DataType::Float32; }

bool averages_or_picks(const Op& op) {
  return std::holds_alternative<Pooling>(op.operation) || std::holds_alternative<Resample>(op.operation);
}

bool keeps_errors_small(const Op& op, std::size_t input) {
  if (std::holds_alternative<Convolution>(op.operation)) return input == 1;
  if (std::holds_alternative<GridSample>(op.operation)) return input == 0;
  const Elementwise* step = op.elementwise();
  if (std::holds_alternative<MatrixProduct>(op.operation)) return true;
  if (!step) return op.moves() || averages_or_picks(op) || std::holds_alternative<Reduction>(op.operation);
  const Activation::Kind kind = step->activation.kind;
  return std::ranges::count(std::array{Pow, Equal, Less, Keep}, step->op) == 0 && kind != Activation::Kind::Exp &&
         kind != Activation::Kind::Log && kind != Activation::Kind::Round;
}

/// The FP32 results that a reader does not forgive.
Names find_exact_tensors(const Flow& flow) {
  Names exact;
  for (const Operand& output : flow.outputs) exact.insert(output.tensor);
  const auto is_exact = [&](const Operand& x) {
    return is_wide_integer(x.type) || (is_single(x) && exact.contains(x.tensor));
  };
  for (const Op& op : std::views::reverse(flow.ops)) {
    if (std::holds_alternative<Normalization>(op.operation) || std::holds_alternative<Moments>(op.operation)) continue;
    const auto* convolution = std::get_if<Convolution>(&op.operation);
    for (std::size_t i = convolution && convolution->row_grids ? 1 : 0; i < op.inputs.size(); ++i) {
      if (!keeps_errors_small(op, i) || std::ranges::any_of(op.outputs, is_exact)) exact.insert(op.inputs[i].tensor);
    }
  }
  return exact;
}

/// Whether the rounding of each filter's input does more to its result than a half's would at its bias.
bool drowns_biases(const Convolution& convolution, float input_scale) {
  const std::span<const std::int8_t> weights = convolution.weights.values<std::int8_t>();
  const std::size_t depth = weights.size() / convolution.bias.size();
  for (std::size_t filter = 0; filter < convolution.bias.size(); ++filter) {
    std::int32_t squares = 0;  // The depth is such that a sum of products fits.
    for (const std::int8_t weight : weights.subspan(filter * depth, depth)) squares += weight * weight;
    const double step = std::sqrt(squares) * input_scale * convolution.weight_scales[filter];
    if (step > 0 && step < kHalfStep * std::max<double>(std::abs(convolution.bias[filter]), kLeastNormalHalf))
      return false;
  }
  return true;
}

/// The tensors that repeat a 0 or a 1. A Concat copies them whatever its type.
Names find_padding(const Flow& flow) {
  Names padding;
  for (const Op& op : flow.ops) {
    const auto value = std::holds_alternative<Select>(op.movement) ? flow.scalar_value(op.inputs[0]) : std::nullopt;
    if (value == 0 || value == 1) padding.insert(op.outputs[0].tensor);
  }
  return padding;
}

/// Whether the result of `op` is noisy, given the FP32 tensors that are.
bool is_noisy(const Flow& flow, const Op& op, const Names& noisy, const Names& padding) {
  const auto carries_noise = [&](const Operand& x) {
    return !flow.is_constant(x) && (has_levels(x.type) || x.type == DataType::Float16 || noisy.contains(x.tensor));
  };
  if (const auto* normalization = std::get_if<Normalization>(&op.operation)) {
    constexpr float kMostOffset = 16;
    const auto energy = [](const std::vector<float>& values) {
      return std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    };
    return carries_noise(op.inputs[0]) &&
           energy(normalization->biases) <= kMostOffset * kMostOffset * energy(normalization->scales);
  }
  if (std::holds_alternative<GridSample>(op.operation)) return carries_noise(op.inputs[0]);
  if (is_arithmetic(op, Mul)) return std::ranges::any_of(op.inputs, carries_noise);
  if (std::holds_alternative<Concat>(op.movement)) {
    return std::ranges::any_of(op.inputs, carries_noise) && std::ranges::all_of(op.inputs, [&](const Operand& x) {
             return carries_noise(x) || padding.contains(x.tensor);
           });
  }
  if (!std::ranges::all_of(op.inputs, carries_noise)) return false;
  if (const auto* convolution = std::get_if<Convolution>(&op.operation))
    return is_8bit(op.inputs[0].type) && drowns_biases(*convolution, op.inputs[0].grid.scale);
  return op.moves() || averages_or_picks(op) || op.elementwise();
}

/// Whether `x` is the model's tensor of that name, and not a part of the work of its node.
bool ends_its_node(const Flow& flow, const FlowIndex& index, const Operand& x) {
  return std::ranges::none_of(index.uses(x.tensor), [&](const FlowIndex::Use& use) {
    return !flow.ops[use.op].moves() && model_name(flow.ops[use.op].outputs[0]) == model_name(x);
  });
}

Names find_halves(Flow& flow, const Model& model, const Names& padding) {
  const Names exact = find_exact_tensors(flow);
  Names calibrated;
  for (const FlowIndex index(flow); const Op& op : flow.ops) {
    for (const Operand& x : op.outputs) {
      if (!op.moves() && allows_fp16_storage(model, model_name(x)) && ends_its_node(flow, index, x))
        calibrated.insert(x.tensor);
    }
  }
  Names halves;
  KnownBounds bounds;
  Rewriter::visit(flow, [&](const Rewriter& rewriter, const Op& op) {
    for (const Operand& x : op.outputs) {
      if (!is_single(x) || exact.contains(x.tensor)) continue;
      if (!calibrated.contains(x.tensor) && !is_noisy(flow, op, halves, padding)) continue;
      const float bound = calibrated.contains(x.tensor) ? kLargestHalfBound : bound_of(rewriter, x, bounds);
      bounds[x.tensor] = bound;
      if (suits_halves(bound)) halves.insert(x.tensor);
    }
  });
  return halves;
}

/// A view or a Concat whose two sides differed would become a copy. Returns whether it found one.
bool drop_at_borders(const Op& op, const Names& padding, Names& halves) {
  if (!op.moves() || !is_single(op.outputs[0])) return false;
  const auto agrees = [&](const Operand& x) {
    return !is_single(x) || padding.contains(x.tensor) ||
           halves.contains(x.tensor) == halves.contains(op.outputs[0].tensor);
  };
  if (std::ranges::all_of(op.inputs, agrees)) return false;
  for (const Operand& x : op.inputs) halves.erase(x.tensor);
  halves.erase(op.outputs[0].tensor);
  return true;
}

}  // namespace

void store_in_halves(Flow& flow, const Model& model) {
  if (!has_fp16_tensors(model)) return;  // Another quantizer checked its model with these tensors in FP32.
  const Names padding = find_padding(flow);
  Names halves = find_halves(flow, model, padding);
  for (bool changed = true; std::exchange(changed, false);) {
    for (const Op& op : std::views::reverse(flow.ops)) changed |= drop_at_borders(op, padding, halves);
    for (const Op& op : flow.ops) changed |= drop_at_borders(op, padding, halves);
  }
  for (Op& op : flow.ops) {
    for (auto* operands : {&op.inputs, &op.outputs}) {
      for (Operand& x : *operands) x.type = halves.contains(x.tensor) ? DataType::Float16 : x.type;
    }
  }
}

}  // namespace octile::compiler
