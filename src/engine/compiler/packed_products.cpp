// A decoder's products take microseconds each, so a layer should have as few as it can.

#include <algorithm>

#include "core/tensors.h"
#include "engine/compiler/passes.h"
#include "engine/compiler/rewriter.h"

namespace octile::compiler {
namespace {

/// Queries, keys and values. More would only lengthen the life of their results.
constexpr std::size_t kMostParts = 3;

/// Null unless `op` is such a product, without a residual or a gate.
const PackedProduct* plain_packed(const Op* op) {
  const auto* product = op && op->inputs.size() == 1 ? std::get_if<PackedProduct>(&op->operation) : nullptr;
  return product && !product->gated ? product : nullptr;
}

/// Whether the columns of `second` could follow those of `first`.
bool can_follow(const Op& first, const Op& second) {
  const PackedProduct* a = plain_packed(&first);
  const PackedProduct* b = plain_packed(&second);
  const auto rows = [](const Op& op) { return Sizes(op.outputs[0].shape.begin(), op.outputs[0].shape.end() - 1); };
  return a && b && same_value(first.inputs[0], second.inputs[0]) && rows(first) == rows(second) &&
         is_float(first.outputs[0].type) && same_format(first.outputs[0], second.outputs[0]) &&
         std::tie(a->bits, a->block, a->coarse) == std::tie(b->bits, b->block, b->coarse) &&
         b->activation.kind == Activation::Kind::None;
}

void append_columns(Op& op, const Op& more) {
  auto& whole = std::get<PackedProduct>(op.operation);
  const auto& part = std::get<PackedProduct>(more.operation);
  std::ranges::copy(part.parts, std::back_inserter(whole.parts));
  std::ranges::copy(part.factors, std::back_inserter(whole.factors));
  std::ranges::copy(part.bias, std::back_inserter(whole.bias));
}

void join_gates(Flow& flow) {
  Rewriter::run(flow, [&](const Rewriter& rewriter, const Op& op) -> std::optional<Operand> {
    for (int side = 0; side < 2 && is_arithmetic(op, Elementwise::Op::Mul); ++side) {
      const Op* gate = rewriter.writer(op.inputs[side]);
      const Op* other = rewriter.writer(op.inputs[1 - side]);
      const auto is_private = [&](const Operand& x) {
        return rewriter.has_one_reader(x) && x.shape == op.outputs[0].shape;
      };
      if (!gate || !other || !std::ranges::all_of(op.inputs, is_private) || !can_follow(*gate, *other)) continue;
      Op gated = *gate;
      append_columns(gated, *other);
      std::get<PackedProduct>(gated.operation).gated = true;
      gated.outputs = op.outputs;
      flow.attribute_to(gate->name, {}, op.outputs[0].tensor);
      return add_like(flow, std::move(gated), op.outputs[0].shape);
    }
    return std::nullopt;
  });
}

void join_siblings(Flow& flow) {
  struct Family {
    Op whole;
    std::optional<Operand> result;
  };
  std::unordered_map<std::string, Family> families;  // By their input.
  std::unordered_map<std::string, std::int64_t> first_columns;
  for (const Op& op : flow.ops) {
    const PackedProduct* product = plain_packed(&op);
    if (!product || product->activation.kind != Activation::Kind::None) continue;
    const auto [entry, is_first] = families.try_emplace(op.inputs[0].tensor, op);
    const PackedProduct& whole = *plain_packed(&entry->second.whole);
    if (!is_first && (whole.parts.size() == kMostParts || !can_follow(entry->second.whole, op))) continue;
    first_columns[op.outputs[0].tensor] = is_first ? 0 : std::ssize(whole.bias);
    if (!is_first) append_columns(entry->second.whole, op);
  }
  Rewriter::run(flow, [&](const Rewriter& /*rewriter*/, const Op& op) -> std::optional<Operand> {
    const auto first = first_columns.find(op.outputs[0].tensor);
    if (first == first_columns.end()) return std::nullopt;
    Family& family = families.at(op.inputs[0].tensor);
    const PackedProduct& whole = *plain_packed(&family.whole);
    if (whole.parts.size() == 1) return std::nullopt;
    Sizes shape = op.outputs[0].shape;
    shape.back() = std::ssize(whole.bias);
    if (!family.result) family.result = add_like(flow, family.whole, shape);
    Sizes starts(shape.size(), 0);
    starts.back() = first->second;
    return flow.slice(*family.result, starts, Sizes(shape.size(), 1), op.outputs[0].shape);
  });
}

void absorb_normalizations(Flow& flow) {
  Rewriter::run(flow, [&](const Rewriter& rewriter, const Op& op) -> std::optional<Operand> {
    if (!std::holds_alternative<PackedProduct>(op.operation)) return std::nullopt;
    for (const Operand* x = op.inputs.data(); is_float(x->type) && rewriter.has_one_reader(*x);) {
      const Op* writer = rewriter.writer(*x);
      if (!writer || writer->outputs.size() > 1 || writer->inputs[0].shape.empty() ||
          writer->inputs[0].shape.back() != x->shape.back())
        break;
      if (const auto* normalization = std::get_if<Normalization>(&writer->operation)) {
        Op fused = op;
        std::get<PackedProduct>(fused.operation).normalization = *normalization;
        fused.inputs[0] = writer->inputs[0];
        return add_like(flow, std::move(fused), op.outputs[0].shape);
      }
      if (!std::holds_alternative<Reshape>(writer->movement)) break;
      x = writer->inputs.data();
    }
    return std::nullopt;
  });
}

}  // namespace

void merge_packed_products(Flow& flow) {
  if (std::ranges::none_of(flow.ops, [](const Op& op) { return std::holds_alternative<PackedProduct>(op.operation); }))
    return;
  join_gates(flow);
  join_siblings(flow);
  absorb_normalizations(flow);
}

}  // namespace octile::compiler
