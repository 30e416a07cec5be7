#include "engine/compiler/rewriter.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/tensors.h"

namespace octile::compiler {

namespace {

/// Whether each of `ops` leads to one of `outputs`.
std::vector<bool> find_needed(const std::vector<Op>& ops, const std::vector<Operand>& outputs) {
  NameTable read;
  for (const Operand& output : outputs) read.add(output.tensor);
  std::vector<bool> needed(ops.size());
  for (std::size_t i = ops.size(); i-- > 0;) {
    needed[i] =
        std::ranges::any_of(ops[i].outputs, [&](const Operand& output) { return read.contains(output.tensor); });
    if (!needed[i]) continue;
    for (const Operand& input : ops[i].inputs) read.add(input.tensor);
  }
  return needed;
}

void drop_unread_ops(Flow& flow) {
  for (std::size_t i = 0; const bool is_needed : find_needed(flow.ops, flow.outputs)) {
    if (!is_needed) flow.ops[i].outputs.clear();
    ++i;
  }
  flow.drop_removed_ops();
}

}  // namespace

Rewriter::Rewriter(Flow& flow) : flow_(flow) { old_.ops.swap(flow.ops); }

void Rewriter::run(Flow& flow, const Pattern& pattern) {
  Rewriter rewriter(flow);
  const auto kept = rewriter.apply(pattern);
  std::vector<Op>& old_ops = rewriter.old_.ops;
  if (kept.size() == old_ops.size() && std::ranges::count(find_needed(old_ops, flow.outputs), false) == 0) {
    flow.ops = std::move(old_ops);
    return;
  }
  std::vector<Op> added = std::exchange(flow.ops, {});
  auto next = std::make_move_iterator(added.begin());
  for (const auto& [position, added_before] : kept) {
    for (; next.base() < added.begin() + static_cast<std::ptrdiff_t>(added_before); ++next) flow.ops.push_back(*next);
    flow.ops.push_back(old_ops[position]);
  }
  flow.ops.insert(flow.ops.end(), next, std::make_move_iterator(added.end()));
  drop_unread_ops(flow);
  rewriter.credit_nodes();
}

void Rewriter::visit(Flow& flow, const std::function<void(const Rewriter&, const Op&)>& look) {
  Rewriter rewriter(flow);
  for (const Op& op : rewriter.old_.ops) look(rewriter, op);
  flow.ops = std::move(rewriter.old_.ops);
}

const FlowIndex& Rewriter::index() const { return index_ ? *index_ : index_.emplace(old_); }

const Op* Rewriter::writer(const Operand& x) const {
  const int position = index().writer(x.tensor);
  return position < 0 ? nullptr : &old_.ops[position];
}

Operand Rewriter::before_casts(Operand x) const {
  for (const Op* op = writer(x); op && is_conversion(*op) && is_float(x.type) && is_float(op->inputs[0].type);
       op = writer(x)) {
    x = op->inputs[0];
  }
  return x;
}

const Op* Rewriter::arithmetic(const Operand& x, Elementwise::Op kind) const {
  const Op* op = writer(before_casts(x));
  return op && is_arithmetic(*op, kind) ? op : nullptr;
}

std::vector<std::pair<std::size_t, std::size_t>> Rewriter::apply(const Pattern& pattern) {
  std::vector<std::pair<std::size_t, std::size_t>> kept;
  for (const Op& op : old_.ops) {
    const Operand& result = op.outputs[0];
    const std::size_t first = flow_.ops.size();
    flow_.attribute_to(op.name, {}, result.tensor);
    const std::optional<Operand> replacement = op.outputs.size() == 1 ? pattern(*this, op) : std::nullopt;
    if (!replacement) {
      kept.emplace_back(&op - old_.ops.data(), flow_.ops.size());
    } else if (flow_.ops.size() > first && flow_.ops.back().outputs[0].tensor == replacement->tensor) {
      flow_.ops.back().outputs[0].tensor = result.tensor;
    } else {
      for (const FlowIndex::Use& use : index().uses(result.tensor)) {
        old_.ops[use.op].inputs[use.input].tensor = replacement->tensor;
      }
    }
  }
  return kept;
}

/// The nodes of an op that is gone pass to its first reader.
void Rewriter::credit_nodes() {
  const FlowIndex kept(flow_);
  for (std::size_t position = 0; position < old_.ops.size(); ++position) {
    Op& op = old_.ops[position];
    const std::span<const FlowIndex::Use> uses = index().uses(op.outputs[0].tensor);
    const std::size_t heir = uses.empty() ? position + 1 : uses[0].op;
    if (const int successor = kept.writer(op.outputs[0].tensor); successor >= 0) {
      flow_.ops[successor].nodes = std::move(op.nodes);
    } else if (heir < old_.ops.size()) {
      old_.ops[heir].nodes.insert(old_.ops[heir].nodes.begin(), op.nodes.begin(), op.nodes.end());
    }
  }
}

Operand add_like(Flow& flow, Op op, const Sizes& shape) {
  Operand result = flow.add(std::move(op.operation), std::move(op.inputs), like(op.outputs[0], shape));
  flow.ops.back().form = op.form;
  flow.ops.back().refit = std::move(op.refit);
  flow.ops.back().reason = std::move(op.reason);
  return result;
}

bool is_arithmetic(const Op& op, Elementwise::Op kind) {
  const Elementwise* step = op.elementwise();
  return step && step->op == kind && step->activation.kind == Activation::Kind::None;
}

bool is_broadcast(const Op& op) {
  const auto* select = std::get_if<Select>(&op.movement);
  const Sizes& from = op.inputs[0].shape;
  const Sizes& to = op.outputs[0].shape;
  return select && broadcast_shape(from, to) == to && select->axes == broadcast_axes(from, to) &&
         same_format(op.inputs[0], op.outputs[0]);
}

bool is_conversion(const Op& op) {
  return std::holds_alternative<Reshape>(op.movement) && op.inputs[0].shape == op.outputs[0].shape;
}

}  // namespace octile::compiler
