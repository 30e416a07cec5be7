#include <utility>

#include "core/hash.h"
#include "engine/compiler/passes.h"

namespace octile::compiler {
namespace {

/// Moves the blocks that a transposed convolution yields as channels to their rows and columns.
Operand unfold_blocks(Flow& flow, const Op& op, const Operand& blocks, const Shape& wanted) {
  const std::int64_t groups = std::get<Convolution>(op.operation).groups;
  const auto [height, width] = op.form.block;
  const Shape& shape = blocks.shape;
  const Shape split{shape[0], groups, height, width, wanted[1] / groups, shape[2], shape[3]};
  const Operand ordered = flow.permute(flow.reshape(blocks, split), {0, 1, 4, 5, 2, 6, 3});
  const Operand image = flow.reshape(ordered, {shape[0], wanted[1], shape[2] * height, shape[3] * width});
  return flow.slice(image, {0, 0, op.form.crop[0], op.form.crop[1]}, {1, 1, 1, 1},
                    {wanted[0], wanted[1], wanted.size() == 4 ? wanted[2] : 1, wanted.back()});
}

void expand(Flow& flow, const Op& original, WeightCache& cache) {
  const Step step = as_step(original);
  flow.attribute_to(original.name, {}, original.outputs[0].tensor);
  Op op = original;
  if (auto* convolution = std::get_if<Convolution>(&op.operation)) {
    const auto hash = [&] { return Tensor::from<std::uint64_t>({}, {hash_tensor(convolution->weights)}); };
    convolution->weights_hash =
        cache.derive(op.outputs[0].tensor + " hash", {convolution->weights}, hash).values<std::uint64_t>()[0];
  }
  op.form = {};
  for (std::size_t i = 0; i < op.inputs.size(); ++i) op.inputs[i] = flow.reshape(op.inputs[i], step.inputs[i].shape);
  const bool direct = step.outputs[0].shape == original.outputs[0].shape;
  op.outputs = step.outputs;
  for (Operand& output : op.outputs) {
    if (!direct) output.tensor = flow.take_name(output.tensor);
  }
  flow.ops.push_back(op);

  for (std::size_t i = 0; i < op.outputs.size() && !direct; ++i) {
    const Operand& wanted = original.outputs[i];
    const bool blocks = original.form.block_size() > 1;
    flow.move(Reshape{}, {blocks ? unfold_blocks(flow, original, op.outputs[i], wanted.shape) : op.outputs[i]}, wanted);
  }
}

}  // namespace

void expand_convolutions(Flow& flow, WeightCache& cache) {
  for (Op& op : std::exchange(flow.ops, {})) {
    if (std::holds_alternative<Convolution>(op.operation) || std::holds_alternative<Normalization>(op.operation)) {
      expand(flow, op, cache);
    } else {
      flow.ops.push_back(std::move(op));
    }
  }
}

}  // namespace octile::compiler
