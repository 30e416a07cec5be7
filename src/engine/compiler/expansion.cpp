#include <algorithm>
#include <utility>

#include "core/hash.h"
#include "engine/compiler/passes.h"
#include "engine/compiler/volumes.h"

namespace octile::compiler {
namespace {

/// Moves the blocks that a transposed convolution yields as channels to their planes, rows and columns.
Operand unfold_blocks(Flow& flow, const Op& op, const Operand& blocks) {
  const std::int64_t groups = std::get<Convolution>(op.operation).groups;
  const Size& channels = op.outputs[0].shape[1];
  const auto [depth, height, width] = op.form.block;
  const Sizes& shape = blocks.shape;
  const Sizes split{shape[0], groups, depth, height, width, channels / groups, shape[2], shape[3]};
  const Operand ordered = flow.permute(flow.reshape(blocks, split), {0, 2, 1, 5, 6, 3, 7, 4});
  return flow.reshape(ordered, {shape[0] * depth, channels, shape[2] * height, shape[3] * width});
}

Operand cropped(Flow& flow, const Operand& x, const ConvolutionForm& form, Sizes wanted) {
  if (wanted.size() == 3) wanted.insert(wanted.begin() + 2, 1);
  Sizes starts(wanted.size(), 0);
  std::copy_n(form.crop.rbegin(), wanted.size() - 2, starts.rbegin());
  return flow.slice(x, starts, Sizes(wanted.size(), 1), wanted);
}

void expand(Flow& flow, const Op& original, WeightCache& cache) {
  const SizedStep step = as_sized_step(original);
  flow.attribute_to(original.name, {}, original.outputs[0].tensor);
  Op op = original;
  if (auto* convolution = std::get_if<Convolution>(&op.operation)) {
    const auto hash = [&] { return Tensor::from<std::uint64_t>({}, {hash_tensor(convolution->weights)}); };
    convolution->weights_hash =
        cache.derive(op.outputs[0].tensor + " hash", {convolution->weights}, hash).values<std::uint64_t>()[0];
  }
  op.form = {};
  const bool volume =
      std::holds_alternative<Convolution>(op.operation) && !original.form.matrix && op.inputs[0].shape.size() == 5;
  for (std::size_t i = 0; i < op.inputs.size(); ++i)
    op.inputs[i] = volume ? planes_as_images(flow, op.inputs[i]) : flow.reshape(op.inputs[i], step.inputs[i].shape);
  const bool direct = step.outputs[0].shape == original.outputs[0].shape;
  op.outputs = step.outputs;
  for (Operand& output : op.outputs) {
    if (!direct) output.tensor = flow.take_name(output.tensor);
  }
  flow.ops.push_back(op);

  for (std::size_t i = 0; i < op.outputs.size() && !direct; ++i) {
    const Operand& wanted = original.outputs[i];
    Operand result = op.outputs[i];
    if (original.form.block_size() > 1) result = unfold_blocks(flow, original, result);
    if (volume) result = images_as_planes(flow, result, wanted.shape[0]);
    if (original.form.block_size() > 1) result = cropped(flow, result, original.form, wanted.shape);
    flow.move(Reshape{}, {result}, wanted);
  }
}

}  // namespace

void expand_convolutions(Flow& flow, WeightCache& cache) {
  for (Op& op : std::exchange(flow.ops, {})) {
    if (std::holds_alternative<Convolution>(op.operation) || op.works_on_rows()) {
      expand(flow, op, cache);
    } else {
      flow.ops.push_back(std::move(op));
    }
  }
}

}  // namespace octile::compiler
