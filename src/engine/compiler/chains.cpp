// Element-wise steps are bound by memory, so what passes from one to the next should stay in registers.

#include <algorithm>
#include <utility>

#include "core/tensors.h"
#include "engine/compiler/passes.h"
#include "engine/compiler/rewriter.h"

namespace octile::compiler {
namespace {

using enum Elementwise::Op;

bool is_plain_product(const Op& op) { return is_arithmetic(op, Mul) && op.elementwise()->chain.empty(); }

/// The arithmetic that makes input `side` of `next` for it alone, in float and in the full shape; null if none does.
Op* private_arithmetic(Flow& flow, const FlowIndex& index, const Op& next, int side) {
  const Operand& x = next.inputs[side];
  const int position = index.writer(x.tensor);
  if (position < 0 || !is_float(x.type) || x.shape != next.outputs[0].shape || index.uses(x.tensor).size() != 1)
    return nullptr;
  Op& writer = flow.ops[position];
  return writer.elementwise() && !is_arithmetic(writer, Copy) ? &writer : nullptr;
}

void extend_chain(Flow& flow, const FlowIndex& index, Op& next, const Backend& backend) {
  const Elementwise last = *next.elementwise();
  Op* writers[2] = {private_arithmetic(flow, index, next, 0), private_arithmetic(flow, index, next, 1)};
  const bool commutes = last.op == Add || last.op == Mul;
  const int side = commutes && writers[1] && (!writers[0] || is_plain_product(*writers[0])) ? 1 : 0;
  Op* const first = writers[side];
  if (!first || first->inputs.size() >= kMaxInputs) return;
  Op* product = writers[1 - side];
  if (product && (!is_plain_product(*product) || first->inputs.size() + 2 > kMaxInputs)) product = nullptr;

  Op fused = *first;
  std::get<Elementwise>(fused.operation).chain.push_back({last.op, last.activation, product != nullptr});
  if (product) {
    fused.inputs.insert(fused.inputs.end(), product->inputs.begin(), product->inputs.end());
    fused.nodes.insert(fused.nodes.end(), product->nodes.begin(), product->nodes.end());
  } else {
    fused.inputs.push_back(next.inputs[1 - side]);
  }
  fused.outputs = next.outputs;
  fused.nodes.insert(fused.nodes.end(), next.nodes.begin(), next.nodes.end());
  if (backend.refusal(as_step(fused))) return;
  next = std::move(fused);
  first->outputs.clear();
  if (product) product->outputs.clear();
}

/// The Concat of two halves along the last axis that `product` alone reads, as its input `side`.
const Op* joined_halves(const Rewriter& rewriter, const Op& product, int side) {
  const Operand& x = product.inputs[side];
  const Op* op = rewriter.private_writer(x);
  const auto* concat = op ? std::get_if<Concat>(&op->movement) : nullptr;
  const auto is_unconverted = [&](const Operand& part) { return same_format(part, x); };
  return concat && concat->axis + 1 == std::ssize(x.shape) && op->inputs.size() == 2 && is_float(x.type) &&
                 std::ranges::all_of(op->inputs, is_unconverted) && x.shape == product.outputs[0].shape
             ? op
             : nullptr;
}

/// straight + Concat(parts) * sines, as a Concat of the same sum for each part.
Operand add_by_parts(Flow& flow, const Op& sum, const Op& straight, const Op& turned, const Operand& sines) {
  const Operand& result = sum.outputs[0];
  std::vector<Operand> parts;
  for (Size first = 0; const Operand& part : turned.inputs) {
    const auto beside = [&](const Operand& x) {
      if (x.shape.empty() || x.shape.back() == 1) return x;
      Sizes starts(x.shape.size(), 0);
      Sizes shape = x.shape;
      starts.back() = first;
      shape.back() = part.shape.back();
      return flow.slice(x, starts, Sizes(shape.size(), 1), shape);
    };
    const Operand left = beside(straight.inputs[0]);
    const Operand own = flow.combine(Mul, left, beside(straight.inputs[1]), DataType::Float32);
    const Operand other = flow.combine(Mul, part, beside(sines), DataType::Float32);
    parts.push_back(flow.add(Elementwise{Add}, {own, other}, like(result, part.shape)));
    first += part.shape.back();
  }
  return flow.move(turned.movement, parts, like(result, result.shape));
}

}  // namespace

void split_rotations(Flow& flow) {
  Rewriter::run(flow, [&](const Rewriter& rewriter, const Op& op) -> std::optional<Operand> {
    if (!is_arithmetic(op, Add)) return std::nullopt;
    const Op* terms[2] = {};
    for (const int i : {0, 1}) {
      const Operand& term = op.inputs[i];
      terms[i] = is_float(term.type) && term.shape == op.outputs[0].shape ? rewriter.private_writer(term) : nullptr;
      if (!terms[i] || !is_arithmetic(*terms[i], Mul)) return std::nullopt;
    }
    for (const int i : {0, 1}) {
      for (const int side : {0, 1}) {
        if (const Op* turned = joined_halves(rewriter, *terms[i], side))
          return add_by_parts(flow, op, *terms[1 - i], *turned, terms[i]->inputs[1 - side]);
      }
    }
    return std::nullopt;
  });
}

void weigh_reductions(Flow& flow, const Backend& backend) {
  Rewriter::run(flow, [&](const Rewriter& rewriter, const Op& op) -> std::optional<Operand> {
    const auto* reduction = std::get_if<Reduction>(&op.operation);
    if (!reduction || (reduction->op != Reduction::Op::Sum && reduction->op != Reduction::Op::Mean))
      return std::nullopt;
    const Operand& terms = op.inputs[0];
    const Op* product = rewriter.private_writer(terms);
    if (!product || !is_plain_product(*product) || !is_float(terms.type)) return std::nullopt;
    const int whole = product->inputs[0].shape == terms.shape ? 0 : 1;
    Op weighted = op;
    weighted.inputs = {flow.broadcast(product->inputs[whole], terms.shape),
                       flow.broadcast(product->inputs[1 - whole], terms.shape)};
    if (backend.refusal(as_step(weighted))) return std::nullopt;
    return add_like(flow, std::move(weighted), op.outputs[0].shape);
  });
}

void link_chains(Flow& flow, const Backend& backend) {
  const FlowIndex index(flow);
  for (Op& op : flow.ops) {
    if (op.elementwise() && op.inputs.size() == 2) extend_chain(flow, index, op, backend);
  }
  flow.drop_removed_ops();
}

void round_early(Flow& flow) {
  const FlowIndex index(flow);
  for (std::vector<Op> ops = std::exchange(flow.ops, {}); Op& op : ops) {
    if (op.removed()) continue;
    flow.ops.push_back(op);
    if (!op.elementwise()) continue;
    for (const FlowIndex::Use& use : index.uses(op.outputs[0].tensor)) {
      Op& reader = ops[use.op];
      if (std::holds_alternative<Reshape>(reader.movement) && has_levels(reader.outputs[0].type))
        flow.ops.push_back(std::exchange(reader, {}));
    }
  }
}

}  // namespace octile::compiler
