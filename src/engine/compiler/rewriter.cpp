#include "engine/compiler/rewriter.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "core/tensors.h"

namespace octile::compiler {

Rewriter::Rewriter(Flow& flow) : flow_(flow), index_(flow), old_ops_(std::exchange(flow.ops, {})) {}

void Rewriter::run(Flow& flow, const Pattern& pattern) {
  Rewriter rewriter(flow);
  rewriter.apply(pattern);
  rewriter.drop_unread_ops();
  rewriter.credit_nodes();
}

const Op* Rewriter::writer(const Operand& x) const {
  const int position = index_.writer(x.tensor);
  return position < 0 ? nullptr : &old_ops_[position];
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

void Rewriter::apply(const Pattern& pattern) {
  for (const Op& op : old_ops_) {
    const Operand& result = op.outputs[0];
    const std::size_t first = flow_.ops.size();
    flow_.attribute_to(op.name, {}, result.tensor);
    const std::optional<Operand> replacement = op.outputs.size() == 1 ? pattern(*this, op) : std::nullopt;
    if (!replacement) {
      flow_.ops.push_back(op);
    } else if (flow_.ops.size() > first && flow_.ops.back().outputs[0].tensor == replacement->tensor) {
      flow_.ops.back().outputs[0].tensor = result.tensor;
    } else {
      for (const FlowIndex::Use& use : index_.uses(result.tensor)) {
        old_ops_[use.op].inputs[use.input].tensor = replacement->tensor;
      }
    }
  }
}

void Rewriter::drop_unread_ops() {
  std::unordered_set<std::string> read;
  for (const Operand& output : flow_.outputs) read.insert(output.tensor);
  for (Op& op : std::views::reverse(flow_.ops)) {
    if (std::ranges::any_of(op.outputs, [&](const Operand& output) { return read.contains(output.tensor); })) {
      for (const Operand& input : op.inputs) read.insert(input.tensor);
    } else {
      op.outputs.clear();
    }
  }
  flow_.drop_removed_ops();
}

/// The nodes of an op that is gone pass to its first reader.
void Rewriter::credit_nodes() {
  const FlowIndex kept(flow_);
  for (std::size_t position = 0; position < old_ops_.size(); ++position) {
    Op& op = old_ops_[position];
    const std::vector<FlowIndex::Use>& uses = index_.uses(op.outputs[0].tensor);
    const std::size_t heir = uses.empty() ? position + 1 : uses[0].op;
    if (const int successor = kept.writer(op.outputs[0].tensor); successor >= 0) {
      flow_.ops[successor].nodes = std::move(op.nodes);
    } else if (heir < old_ops_.size()) {
      old_ops_[heir].nodes.insert(old_ops_[heir].nodes.begin(), op.nodes.begin(), op.nodes.end());
    }
  }
}

Operand add_like(Flow& flow, Op op, const Shape& shape) {
  Operand result = flow.add(std::move(op.operation), std::move(op.inputs), like(op.outputs[0], shape));
  flow.ops.back().form = op.form;
  flow.ops.back().reason = std::move(op.reason);
  return result;
}

bool is_arithmetic(const Op& op, Elementwise::Op kind) {
  const Elementwise* step = op.elementwise();
  return step && step->op == kind && step->activation.kind == Activation::Kind::None;
}

bool is_conversion(const Op& op) {
  return std::holds_alternative<Reshape>(op.movement) && op.inputs[0].shape == op.outputs[0].shape;
}

}  // namespace octile::compiler
