#include <algorithm>
#include <ranges>

#include "core/tensors.h"
#include "engine/compiler/passes.h"

namespace octile::compiler {
namespace {

const Activation* lone_clip(const Op& op) {
  const Activation* activation = op.lone_activation();
  return activation && activation->kind == Activation::Kind::Clip ? activation : nullptr;
}

/// Whether rounding the data that `op` reads gives what rounding its result would.
bool commutes_with_rounding(const Op& op) {
  if (op.moves() || lone_clip(op) || std::holds_alternative<Gather>(op.operation)) return true;
  if (const auto* pooling = std::get_if<Pooling>(&op.operation)) return pooling->kind == Pooling::Kind::Max;
  const auto* resample = std::get_if<Resample>(&op.operation);
  return resample && resample->nearest;
}

/// Whether the result of `op` is not rounded to 8 bits by `op` itself, so that it may as well be stored otherwise.
bool is_unrounded(const Op& op) {
  const Operand& result = op.outputs[0];
  if (!has_levels(result.type)) return !is_wide_integer(result.type);
  const auto on_grid = [&](const Operand& input) { return same_format(input, result); };
  return commutes_with_rounding(op) &&
         std::ranges::all_of(op.inputs | std::views::take(op.moves() ? op.inputs.size() : 1), on_grid);
}

bool may_be_shorter(const Operand& a, const Operand& b) {
  const Size shortfall = element_count(b.shape) - element_count(a.shape);
  return !shortfall.is_fixed() || shortfall > 0;
}

/// A format, and the readers that are best served by it.
struct Demand {
  Operand format;
  std::vector<FlowIndex::Use> uses;
};

/// The most popular first. Empty if a reader gives the stored levels a meaning of its own.
std::vector<Demand> demands_on(const Flow& flow, const Operand& tensor, std::span<const FlowIndex::Use> uses) {
  std::vector<Demand> demands;
  for (const FlowIndex::Use& use : uses) {
    const Op& reader = flow.ops[use.op];
    if (!same_format(reader.inputs[use.input], tensor)) return {};
    // A clip to another float type may be there to bring the values within that type's range.
    const bool passes = commutes_with_rounding(reader) && !is_wide_integer(reader.outputs[0].type) &&
                        (!lone_clip(reader) || has_levels(reader.outputs[0].type));
    // A table would be rounded whole in every run.
    const bool picks_few = std::holds_alternative<Gather>(reader.operation) &&
                           (use.input > 0 || may_be_shorter(reader.outputs[0], tensor));
    const Operand& format = passes && !picks_few ? reader.outputs[0] : tensor;
    auto demand = std::ranges::find_if(demands, [&](const Demand& known) { return same_format(known.format, format); });
    if (demand == demands.end()) demand = demands.insert(demand, {like(format, tensor.shape)});
    demand->uses.push_back(use);
  }
  std::ranges::stable_sort(demands, std::greater{}, [](const Demand& demand) { return demand.uses.size(); });
  return demands;
}

/// The outputs that `op` should have. Readers that none of them lists keep the original one.
std::vector<Demand> outputs_for(const Op& op, std::vector<Demand> demands) {
  if (demands.size() == 1) return demands;
  const bool has_two_outputs =
      std::holds_alternative<Convolution>(op.operation) || std::holds_alternative<Normalization>(op.operation);
  if (!has_two_outputs || op.form.block_size() > 1) return {};
  const std::size_t count = demands.size();
  std::erase_if(demands, [](const Demand& demand) { return !has_levels(demand.format.type); });
  if (demands.empty() || (count == 2 && demands.size() == 2)) return demands;
  return {demands[0], {op.outputs[0]}};
}

/// Gives `op` those outputs and has their readers use them, unless the back end refuses one of these ops.
void change_outputs(Flow& flow, Op& op, std::vector<Demand> outputs, const Backend& backend) {
  Op writer = op;
  writer.outputs.clear();
  for (Demand& output : outputs) {
    const bool keeps_name = &output == &outputs.back();
    output.format.tensor = keeps_name ? op.outputs[0].tensor : flow.take_name(op.outputs[0].tensor);
    writer.outputs.push_back(output.format);
    for (const FlowIndex::Use& use : output.uses) {
      if (flow.ops[use.op].moves()) continue;  // Every back end copies.
      Op reader = flow.ops[use.op];
      reader.inputs[use.input] = output.format;
      if (backend.refusal(as_step(reader))) return;
    }
  }
  if (!writer.moves() && backend.refusal(as_step(writer))) return;
  op = std::move(writer);
  for (const Demand& output : outputs) {
    for (const FlowIndex::Use& use : output.uses) flow.ops[use.op].inputs[use.input] = output.format;
  }
}

/// Whether `op` clips an 8-bit tensor to bounds that its grid does not pass anyway.
bool clips_nothing(const Op& op) {
  const Operand& x = op.inputs[0];
  const Activation* clip = lone_clip(op);
  if (!clip || !is_8bit(x.type)) return false;
  const int lowest = (x.type == DataType::Int8 ? -128 : 0) - x.grid.zero_point;
  return clip->alpha <= x.grid.scale * static_cast<float>(lowest) &&
         clip->beta >= x.grid.scale * static_cast<float>(lowest + 255);
}

/// Bypasses the conversions and clips that have nothing left to do, so that fusion sees past them.
void drop_identities(Flow& flow) {
  const FlowIndex index(flow);
  std::unordered_map<std::string, Op*> writers;
  for (Op& op : flow.ops) {
    if (clips_nothing(op)) {
      op.operation = Elementwise{};
      op.movement = Reshape{};
    }
    const Operand& input = op.inputs[0];
    const Operand& output = op.outputs[0];
    const auto writer = writers.find(input.tensor);
    if (!std::holds_alternative<Reshape>(op.movement) || input.shape != output.shape || !same_format(input, output) ||
        writer == writers.end()) {
      for (const Operand& written : op.outputs) writers[written.tensor] = &op;
      continue;
    }
    for (const FlowIndex::Use& use : index.uses(output.tensor))
      flow.ops[use.op].inputs[use.input].tensor = input.tensor;
    writer->second->nodes.insert(writer->second->nodes.end(), op.nodes.begin(), op.nodes.end());
    op.outputs.clear();
  }
  flow.drop_removed_ops();
}

}  // namespace

void choose_formats(Flow& flow, const Backend& backend) {
  const FlowIndex index(flow);
  for (Op& op : std::views::reverse(flow.ops)) {
    if (!is_unrounded(op)) continue;
    const Operand& result = op.outputs[0];
    std::vector<Demand> outputs = outputs_for(op, demands_on(flow, result, index.uses(result.tensor)));
    if (outputs.empty() || same_format(outputs[0].format, result)) continue;
    change_outputs(flow, op, std::move(outputs), backend);
  }
  drop_identities(flow);
}

}  // namespace octile::compiler
