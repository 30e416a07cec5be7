#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>
#include <utility>

#include "core/tensors.h"
#include "engine/compiler/passes.h"
#include "engine/compiler/rewriter.h"

namespace octile::compiler {
namespace {

using Kind = Activation::Kind;

/// Null for an op that cannot have one.
Activation* activation_of(Op& op) {
  if (auto* convolution = std::get_if<Convolution>(&op.operation)) return &convolution->activation;
  if (auto* product = std::get_if<PackedProduct>(&op.operation)) return &product->activation;
  return op.elementwise() ? &std::get<Elementwise>(op.operation).activation : nullptr;
}

bool append_activation(Op& op, const Activation& next) {
  Activation& own = *activation_of(op);
  const auto* convolution = std::get_if<Convolution>(&op.operation);
  if (next.kind == Kind::None) return true;
  if (convolution ? convolution->residual_after_activation : op.works_on_rows() && op.inputs.size() > 1) return false;
  if (own.kind == Kind::None) {
    own = next;
    return true;
  }
  if (own.kind != Kind::Clip || next.kind != Kind::Clip || next.alpha > next.beta) return false;
  own.alpha = std::clamp(own.alpha, next.alpha, next.beta);
  own.beta = std::clamp(own.beta, next.alpha, next.beta);
  return true;
}

/// Multiplies each output channel's weights by its factor. INT8 weights keep their levels, or their negatives.
bool scale_weights(Convolution& convolution, const std::vector<float>& factors) {
  const std::int64_t run = convolution.weights.size() / std::ssize(factors);
  const bool int8 = has_levels(convolution.weights.type());
  if (convolution.weights.type() == DataType::Float8E4M3 && std::ranges::min(factors) < 0) return false;
  if (!int8 || std::ranges::min(factors) < 0) convolution.weights = convolution.weights.clone();
  for (std::int64_t channel = 0; const float factor : factors) {
    if (!std::isfinite(factor)) return false;
    convolution.bias[channel] *= factor;
    if (int8) convolution.weight_scales[channel] *= std::abs(factor);
    if (!int8) {
      for (float& weight : convolution.weights.values<float>().subspan(channel * run, run)) weight *= factor;
    } else if (factor < 0) {
      for (std::int8_t& level : convolution.weights.values<std::int8_t>().subspan(channel * run, run)) {
        if (level == std::numeric_limits<std::int8_t>::min()) return false;
        level = static_cast<std::int8_t>(-level);
      }
    }
    ++channel;
  }
  return true;
}

/// Takes in `next`, whose other input is `values`, one for each output channel.
bool append_per_channel(Op& op, const Elementwise& next, bool result_first, std::vector<float> values) {
  using enum Elementwise::Op;
  auto& convolution = std::get<Convolution>(op.operation);
  if (next.activation.kind == Kind::PRelu) {
    return result_first && append_activation(op, {.kind = Kind::PRelu, .slopes = std::move(values)});
  }
  if (convolution.activation.kind != Kind::None) return false;
  if (next.op == Add || (next.op == Sub && result_first)) {
    for (std::size_t i = 0; i < values.size(); ++i) convolution.bias[i] += next.op == Add ? values[i] : -values[i];
    return append_activation(op, next.activation);
  }
  if (op.inputs.size() > 1 || (next.op != Mul && (next.op != Div || !result_first))) return false;
  if (next.op == Div) std::ranges::transform(values, values.begin(), [](float value) { return 1 / value; });
  return scale_weights(convolution, values) && append_activation(op, next.activation);
}

bool append_residual(Op& op, const Elementwise& next, const Operand& residual) {
  auto& convolution = std::get<Convolution>(op.operation);
  if (next.op != Elementwise::Op::Add || op.inputs.size() > 1 || residual.shape != op.outputs[0].shape) return false;
  if (op.form.block_size() > 1) return false;
  op.inputs.push_back(residual);
  convolution.residual_after_activation = convolution.activation.kind != Kind::None;
  return append_activation(op, next.activation);
}

bool append_to_packed(const Flow& flow, Op& op, const Elementwise& next, const Operand& other, bool result_first) {
  using enum Elementwise::Op;
  auto& product = std::get<PackedProduct>(op.operation);
  const Sizes& shape = op.outputs[0].shape;
  const std::optional<std::vector<float>> values = channel_values(flow, other, shape, channel_axis(op));
  if (op.inputs.size() > 1 || next.activation.kind == Kind::PRelu) return false;
  if (!values) {
    op.inputs.push_back(other);
    return next.op == Add && other.shape == shape && next.activation.kind == Kind::None;
  }
  if (product.activation.kind != Kind::None || (next.op != Add && next.op != Mul && (next.op != Div || !result_first)))
    return false;
  for (std::size_t i = 0; const float value : *values) {
    const float factor = next.op == Add ? 1 : next.op == Mul ? value : 1 / value;
    if (!std::isfinite(factor)) return false;
    product.factors[i] *= factor;
    product.bias[i] = product.bias[i] * factor + (next.op == Add ? value : 0);
    ++i;
  }
  return append_activation(op, next.activation);
}

/// Makes `op` also do what `next` does with its result, which is input `side` of `next`.
bool append(const Flow& flow, Op& op, const Op& next, int side) {
  const Operand& link = op.outputs[0];
  const Activation* activation = next.lone_activation();
  if (has_levels(link.type)) {
    // Rounding, clipping and rounding to the same grid is the same as clipping and rounding.
    return activation && activation->kind == Kind::Clip && same_format(link, next.inputs[0]) &&
           same_format(link, next.outputs[0]) && append_activation(op, *activation);
  }
  if (activation) return append_activation(op, *activation);
  if (op.elementwise() || next.outputs[0].shape != link.shape) return false;
  const Operand& other = next.inputs[1 - side];
  if (op.works_on_rows()) return append_to_packed(flow, op, *next.elementwise(), other, side == 0);
  if (const auto values = channel_values(flow, other, link.shape, channel_axis(op))) {
    return append_per_channel(op, *next.elementwise(), side == 0, spread_over_blocks(op, *values));
  }
  return append_residual(op, *next.elementwise(), other);
}

/// The gains of a multiplication whose result is rounded to 8 bits, if `writer` could apply them to input `side`.
std::optional<std::vector<float>> gains_of(const Flow& flow, const Op& product, int side, const Op& writer) {
  const Operand& x = product.inputs[side];
  const bool normalizes = std::holds_alternative<Normalization>(writer.operation);
  if (!normalizes && !std::holds_alternative<Convolution>(writer.operation)) return std::nullopt;
  if (!writer.gains.empty() || writer.form.block_size() > 1 || !is_float(x.type) ||
      product.outputs[0].shape != x.shape) {
    return std::nullopt;
  }
  const int axis = normalizes ? static_cast<int>(x.shape.size()) - 1 : channel_axis(writer);
  auto gains = channel_values(flow, product.inputs[1 - side], x.shape, axis);
  const auto is_positive = [](float gain) { return std::isnormal(gain) && gain > 0; };
  return gains && std::ranges::all_of(*gains, is_positive) ? gains : std::nullopt;
}

/// Moves the gains into the weights' scales if they commute with the activation, which for Relu6 means that the grid
/// saturates before any channel reaches its bound.
void fold_gains(Op& op) {
  auto* convolution = std::get_if<Convolution>(&op.operation);
  if (!convolution || convolution->gate || op.inputs.size() > 1 || op.outputs.size() > 1) return;
  Activation& clip = convolution->activation;
  const Operand& output = op.outputs[0];
  const auto highest = static_cast<float>((output.type == DataType::Int8 ? 127 : 255) - output.grid.zero_point);
  const bool saturates = clip.beta * std::ranges::min(op.gains) > (highest - 0.5F) * output.grid.scale;
  if (clip.kind != Kind::Clip || clip.alpha != 0 || !saturates) return;
  clip.beta = std::numeric_limits<float>::infinity();
  scale_weights(*convolution, std::exchange(op.gains, {}));
}

/// The values by which `op` scales or shifts each channel of its first input, if that is all that it combines.
std::optional<std::vector<float>> channel_constants(const Flow& flow, const Op& op) {
  const Sizes& shape = op.outputs[0].shape;
  const bool suits = is_arithmetic(op, Elementwise::Op::Mul) || is_arithmetic(op, Elementwise::Op::Add);
  return suits && shape.size() > 2 && op.inputs[0].shape == shape ? channel_values(flow, op.inputs[1], shape, 1)
                                                                  : std::nullopt;
}

/// Whether `op` joins the channels of convolutions that nothing else reads, and that could take in more work.
bool joins_bare_convolutions(const Rewriter& rewriter, const Op& op) {
  const auto* concat = std::get_if<Concat>(&op.movement);
  return concat && concat->axis == 1 && std::ranges::all_of(op.inputs, [&](const Operand& part) {
           const Op* writer = rewriter.private_writer(part);
           return writer && std::holds_alternative<Convolution>(writer->operation) && !writer->form.matrix &&
                  is_float(part.type) && same_format(part, op.outputs[0]);
         });
}

}  // namespace

void hoist_into_parts(Flow& flow) {
  Rewriter::run(flow, [&](const Rewriter& rewriter, const Op& last) -> std::optional<Operand> {
    constexpr std::size_t kMostOps = 3;  // A batch normalization and an activation.
    std::vector<const Op*> ops;
    const Op* op = &last;
    if (op->lone_activation()) op = rewriter.private_writer(ops.emplace_back(op)->inputs[0]);
    while (op && ops.size() < kMostOps && channel_constants(flow, *op))
      op = rewriter.private_writer(ops.emplace_back(op)->inputs[0]);
    if (ops.empty() || !op || !joins_bare_convolutions(rewriter, *op)) return std::nullopt;
    std::vector<Operand> parts = op->inputs;
    for (std::int64_t first = 0; Operand& part : parts) {
      Shape shape(part.shape.size() - 1, 1);
      shape[0] = part.shape[1].fixed();
      for (const Op* step : std::views::reverse(ops)) {
        std::vector<Operand> inputs{part};
        if (const auto values = channel_constants(flow, *step))
          inputs.push_back(
              flow.constant(Tensor::from(shape, std::vector(&(*values)[first], &(*values)[first] + shape[0]))));
        part = flow.add(step->operation, std::move(inputs), like(step->outputs[0], part.shape));
      }
      first += shape[0];
    }
    return flow.move(op->movement, parts, like(last.outputs[0], last.outputs[0].shape));
  });
}

void absorb_gains(Flow& flow, const Backend& backend) {
  const FlowIndex index(flow);
  for (Op& product : flow.ops) {
    if (!is_arithmetic(product, Elementwise::Op::Mul) || !is_8bit(product.outputs[0].type)) continue;
    const int side = flow.constants.contains(product.inputs[0].tensor) ? 1 : 0;
    const std::string& link = product.inputs[side].tensor;
    if (index.writer(link) < 0) continue;
    Op& writer = flow.ops[index.writer(link)];
    std::optional<std::vector<float>> gains = gains_of(flow, product, side, writer);
    if (!gains) continue;
    Op fused = writer;
    fused.gains = *std::move(gains);
    if (index.uses(link).size() == 1) std::erase_if(fused.outputs, [&](const Operand& x) { return x.tensor == link; });
    fused.outputs.insert(fused.outputs.begin(), product.outputs[0]);
    fused.nodes.insert(fused.nodes.end(), product.nodes.begin(), product.nodes.end());
    fold_gains(fused);
    if (fused.outputs.size() > 2 || backend.refusal(as_step(fused))) continue;
    writer = std::move(fused);
    product.outputs.clear();
  }
  flow.drop_removed_ops();
}

void fuse(Flow& flow, const Backend& backend) {
  const FlowIndex index(flow);
  for (Op& op : flow.ops) {
    if (op.outputs.size() != 1 || !activation_of(op)) continue;
    const std::span<const FlowIndex::Use> uses = index.uses(op.outputs[0].tensor);
    if (uses.size() != 1 || !flow.ops[uses[0].op].elementwise()) continue;
    Op& next = flow.ops[uses[0].op];
    // `next` may itself be a fusion by now, with other inputs.
    if (uses[0].input >= std::ssize(next.inputs) || next.inputs[uses[0].input].tensor != op.outputs[0].tensor) continue;

    Op fused = op;
    if (!append(flow, fused, next, uses[0].input)) continue;
    fused.outputs = next.outputs;
    fused.nodes.insert(fused.nodes.end(), next.nodes.begin(), next.nodes.end());
    if (backend.refusal(as_step(fused))) continue;
    // In the later place the residual exists, and this loop comes to the op again.
    next = std::move(fused);
    op.outputs.clear();
  }
  flow.drop_removed_ops();
}

void expand_prelus(Flow& flow) {
  for (Op& op : std::exchange(flow.ops, {})) {
    if (!op.elementwise() || op.elementwise()->activation.kind != Kind::PRelu) {
      flow.ops.push_back(std::move(op));
      continue;
    }
    flow.attribute_to(op.name, op.nodes, op.outputs[0].tensor);
    flow.leak(op.inputs[0], op.inputs[1], op.outputs[0].type);
    flow.ops.back().outputs = op.outputs;
  }
}

}  // namespace octile::compiler
