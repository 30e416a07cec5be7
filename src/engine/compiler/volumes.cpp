#include "engine/compiler/volumes.h"

#include <algorithm>

#include "core/tensors.h"
#include "engine/compiler/lowering.h"
#include "engine/compiler/passes.h"
#include "engine/compiler/rewriter.h"

namespace octile::compiler {
namespace {

Operand padded_in_depth(Flow& flow, const Operand& x, const Size& before, const Size& after) {
  const Tensor level = Tensor::from<float>({}, {static_cast<float>(x.grid.zero_point)});
  const auto zeros = [&](const Size& planes) {
    Sizes shape = x.shape;
    shape[2] = planes;
    return flow.broadcast(flow.constant(cast(level, x.type), x.grid), shape);
  };
  std::vector<Operand> parts{x};
  if (before > 0) parts.insert(parts.begin(), zeros(before));
  if (after > 0) parts.push_back(zeros(after));
  Sizes shape = x.shape;
  shape[2] += before + after;
  return parts.size() == 1 ? x : flow.move(Concat{2}, parts, like(x, shape));
}

}  // namespace

SplitNode split_window(const Node& node) {
  SplitNode parts{node, node};
  for (const std::string key : {"dilations", "kernel_shape", "output_padding", "pads", "strides"}) {
    const std::vector<std::int64_t> values = node.integers(key);
    if (values.empty()) continue;
    require(values.size() == (key == "pads" ? 6U : 3U), "its {} do not suit its input", key);
    std::vector<std::int64_t> depth;
    std::vector<std::int64_t> plane;
    for (std::size_t i = 0; i < values.size(); ++i) (i % 3 == 0 ? depth : plane).push_back(values[i]);
    parts.depth.attributes[key] = depth;
    parts.plane.attributes[key] = plane;
  }
  return parts;
}

Operand planes_as_images(Flow& flow, const Operand& volume) {
  const Sizes& shape = volume.shape;
  return flow.reshape(flow.permute(volume, {0, 2, 1, 3, 4}), {shape[0] * shape[2], shape[1], shape[3], shape[4]});
}

Operand images_as_planes(Flow& flow, const Operand& images, const Size& volumes) {
  const Sizes& shape = images.shape;
  return flow.permute(flow.reshape(images, {volumes, shape[0] / volumes, shape[1], shape[2], shape[3]}),
                      {0, 2, 1, 3, 4});
}

Operand unfold_depth(Flow& flow, const Operand& x, const Window& window, const Size& planes, std::int64_t groups) {
  const Sizes& shape = x.shape;
  const std::int64_t taps = window.kernel[1];
  const Size reach = (planes - 1) * window.stride[1] + (taps - 1) * window.dilation[1] + 1;
  require(std::max(reach, taps * planes) <= 16 * shape[2] + 64, "its windows are too deep to lay side by side");
  if (taps == 1 && window.pad[1] == 0 && reach == planes && planes == shape[2]) return x;
  const Operand padded = padded_in_depth(flow, x, window.pad[1], larger(reach - window.pad[1] - shape[2], 0));
  const Size channels = shape[1] / groups;
  const Operand grouped = flow.reshape(padded, {shape[0], groups, channels, padded.shape[2], shape[3], shape[4]});
  const Select slide{.axes = {0, 1, 3, 2, 3, 4, 5},
                     .steps = {1, 1, window.dilation[1], 1, window.stride[1], 1, 1},
                     .starts = Sizes(grouped.shape.size(), 0)};
  const Operand windows =
      flow.move(slide, {grouped}, like(x, {shape[0], groups, taps, channels, planes, shape[3], shape[4]}));
  return flow.reshape(windows, {shape[0], taps * shape[1], planes, shape[3], shape[4]});
}

void read_planes_in_place(Flow& flow, const Backend& backend) {
  Rewriter::run(flow, [&](const Rewriter& /*rewriter*/, const Op& op) -> std::optional<Operand> {
    if (!op.form.unfolded || std::get<Convolution>(op.operation).groups > 1) return std::nullopt;
    const auto& [volume, deep] = *op.form.unfolded;
    if (volume.tensor == op.inputs[0].tensor) return std::nullopt;
    Op direct = op;
    direct.inputs[0] = volume;
    direct.refit = [window = op.refit, deep, inputs = volume.shape[2], outputs = op.inputs[0].shape[2]](
                       Operation& step, Variables variables) {
      if (window) window(step, variables);
      std::get<Convolution>(step).planes = {deep.kernel[1],
                                            deep.stride[1],
                                            deep.dilation[1],
                                            deep.pad[1],
                                            inputs.at(variables).value(),
                                            outputs.at(variables).value()};
    };
    direct.refit(direct.operation, flow.sample);
    if (backend.refusal(as_step(direct))) return std::nullopt;
    return add_like(flow, std::move(direct), op.outputs[0].shape);
  });
}

}  // namespace octile::compiler
