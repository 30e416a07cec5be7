// Until this pass a product with `row_grids` reads the float tensor itself, so that fusion sees it as any other.

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "core/tensors.h"
#include "engine/compiler/passes.h"
#include "engine/compiler/rewriter.h"

namespace octile::compiler {
namespace {

bool awaits_rounding(const Op& op) {
  const auto* convolution = std::get_if<Convolution>(&op.operation);
  return convolution && convolution->row_grids;
}

/// Makes `rounding` also do the op that writes its input, if that multiplies the channels by gains for it alone.
void absorb_row_gains(Flow& flow, Op& writer, Op& rounding) {
  if (!is_arithmetic(writer, Elementwise::Op::Mul)) return;
  const int side = flow.constants.contains(writer.inputs[0].tensor) ? 1 : 0;
  const Operand& x = writer.inputs[side];
  const auto gains = channel_values(flow, writer.inputs[1 - side], x.shape, static_cast<int>(x.shape.size()) - 1);
  if (!gains || x.shape != writer.outputs[0].shape) return;
  rounding.gains = *gains;
  rounding.inputs = {x};
  rounding.nodes.insert(rounding.nodes.end(), writer.nodes.begin(), writer.nodes.end());
  writer.outputs.clear();
}

/// Makes `writer` do the `rounding` too, if it is a Normalization.
void join_normalization(Op& writer, Op& rounding, bool is_only_reader) {
  auto* normalization = std::get_if<Normalization>(&writer.operation);
  if (!normalization || writer.outputs.size() > 1 || !is_float(writer.outputs[0].type)) return;
  normalization->rounds_rows = true;
  if (!is_only_reader) rounding.outputs.insert(rounding.outputs.begin() + 1, writer.outputs[0]);
  writer.outputs = std::exchange(rounding.outputs, {});
  writer.gains = rounding.gains;
  writer.nodes.insert(writer.nodes.end(), rounding.nodes.begin(), rounding.nodes.end());
}

}  // namespace

void round_rows(Flow& flow) {
  if (std::ranges::none_of(flow.ops, awaits_rounding)) return;
  std::unordered_map<std::string, std::size_t> roundings;
  for (Op& op : std::exchange(flow.ops, {})) {
    if (awaits_rounding(op)) {
      const auto [known, is_new] = roundings.emplace(op.inputs[0].tensor, flow.ops.size());
      if (is_new) {
        flow.attribute_to(op.name, {}, op.inputs[0].tensor);
        const auto [levels, grids] = rounded_rows_like(op.inputs[0]);
        flow.add(Normalization{.normalizes = false, .rounds_rows = true}, {op.inputs[0]}, levels);
        flow.ops.back().outputs.emplace_back(grids).tensor = flow.take_name(op.inputs[0].tensor);
      }
      op.inputs[0] = flow.ops[known->second].outputs[0];
      op.inputs.push_back(flow.ops[known->second].outputs[1]);
    }
    flow.ops.push_back(std::move(op));
  }
  const FlowIndex index(flow);
  for (const auto& [tensor, position] : roundings) {
    Op& rounding = flow.ops[position];
    if (index.writer(tensor) >= 0 && index.uses(tensor).size() == 1)
      absorb_row_gains(flow, flow.ops[index.writer(tensor)], rounding);
  }
  for (Op& rounding : flow.ops) {
    const auto* own = std::get_if<Normalization>(&rounding.operation);
    if (!own || own->normalizes) continue;
    const std::string& source = rounding.inputs[0].tensor;
    if (index.writer(source) >= 0)
      join_normalization(flow.ops[index.writer(source)], rounding, index.uses(source).size() == 1);
  }
  flow.drop_removed_ops();
}

}  // namespace octile::compiler
