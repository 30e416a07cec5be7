// Pooling, reductions and Resize.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/tensors.h"
#include "engine/compiler/rules.h"
#include "engine/compiler/volumes.h"

namespace octile::compiler {
namespace {

/// Keeps every product of two of a window's figures within an int.
constexpr std::int64_t kLargestWindow = 1 << 15;

Shape planar_shape(const Shape& shape) {
  require(shape.size() == 3 || shape.size() == 4, "the engine has only 1-D to 3-D windows");
  return shape.size() == 3 ? Shape{shape[0], shape[1], 1, shape[2]} : shape;
}

/// A maximum is one of the inputs, so it stays on their grid.
Operand pool(Lowering& lowering, const Operand& x, const Pooling& pooling, const Shape& shape) {
  if (pooling.kind == Pooling::Kind::Max) return lowering.flow().add(pooling, {x}, like(x, shape));
  return lowering.flow().add(pooling, {x}, {.type = lowering.float_type(), .shape = shape});
}

Operand pool_image(Lowering& lowering, const Operand& x, Pooling::Kind kind) {
  const Window window{.kernel = {static_cast<int>(x.shape[2]), static_cast<int>(x.shape[3])}};
  return pool(lowering, x, {.kind = kind, .window = window}, {x.shape[0], x.shape[1], 1, 1});
}

/// Whether a mean divides by the whole window. What `ceil_mode` adds to the padding counts only with dilations.
bool counts_padding(const Node& node, bool dilated, const Window& window, const Shape& input, const Shape& output) {
  if (node.integer("count_include_pad", 0) == 0) return false;
  if (node.integer("ceil_mode", 0) == 0 || dilated) return true;
  const std::vector<std::int64_t> pads = node.integers("pads");
  const bool automatic = node.attribute<std::string>("auto_pad", "").starts_with("SAME");
  if (automatic) return true;
  if (std::ranges::all_of(pads, [](std::int64_t pad) { return pad == 0; })) return false;
  for (std::size_t i = 2 - pads.size() / 2; i < 2; ++i) {
    const std::int64_t reach = (output[2 + i] - 1) * window.stride[i] + (window.kernel[i] - 1) * window.dilation[i];
    require(reach - window.pad[i] < input[2 + i] + pads[pads.size() - 2 + i],
            "it counts padding, and ceil_mode takes its last window beyond that");
  }
  return true;
}

/// For a 1-D or 2-D `node`, which may be a part of the one that is being lowered.
Pooling read_pooling(const Lowering& lowering, const Node& node, Pooling::Kind kind, const Shape& from,
                     const Shape& to) {
  const Shape input = planar_shape(from);
  const Shape output = planar_shape(to);
  const Window window = read_window(node, node.integers("kernel_shape"), from, to);
  for (const int i : {0, 1}) {
    require(window.pad[i] < window.kernel[i] && window.dilation[i] <= input[2 + i] &&
                (output[2 + i] - 1) * window.stride[i] - window.pad[i] < input[2 + i],
            "one of its windows may hold nothing but padding");
  }
  const bool dilated = std::ranges::any_of(lowering.node().integers("dilations"), [](auto step) { return step > 1; });
  return {.kind = kind, .window = window, .count_padding = counts_padding(node, dilated, window, input, output)};
}

/// A volume as an image that has a row for each plane.
Operand planes_as_rows(Flow& flow, const Operand& x) {
  return flow.reshape(x, {x.shape[0], x.shape[1], x.shape[2], x.shape[3] * x.shape[4]});
}

/// Maxima and means over a box are those over its planes, taken again along the depth.
Operand pool_volume(Lowering& lowering, const Operand& x, Pooling::Kind kind) {
  Flow& flow = lowering.flow();
  const Shape& output = lowering.output().shape;
  require(output.size() == 5, "its output is declared as {}", shape_text(output));
  const auto [depth, plane] = split_window(lowering.node());
  const Operand images = pool(lowering, planes_as_images(flow, x),
                              read_pooling(lowering, plane, kind, plane_shape(x.shape), plane_shape(output)),
                              {x.shape[0] * x.shape[2], x.shape[1], output[3], output[4]});
  Operand planes = images_as_planes(flow, images, x.shape[0]);
  Pooling deep = read_pooling(lowering, depth, kind, depth_shape(x.shape), depth_shape(output));
  if (deep.window.kernel[1] == 1 && deep.window.stride[1] == 1) return planes;
  auto& [kernel, stride, dilation, pad] = deep.window;
  for (std::array<int, 2>* pair : {&kernel, &stride, &dilation, &pad}) std::ranges::reverse(*pair);
  return flow.reshape(
      pool(lowering, planes_as_rows(flow, planes), deep, {x.shape[0], x.shape[1], output[2], output[3] * output[4]}),
      {x.shape[0], x.shape[1], output[2], output[3], output[4]});
}

template <Pooling::Kind kKind>
void lower_pool(Lowering& lowering) {
  const Node& node = lowering.node();
  require(node.outputs.size() == 1 || node.outputs[1].empty(), "it also returns indices");
  const Operand x = kKind == Pooling::Kind::Max ? lowering.stored(0) : lowering.real(0);
  if (x.shape.size() == 5) return lowering.define(pool_volume(lowering, x, kKind));
  const Shape& output = lowering.output().shape;
  const Pooling pooling = read_pooling(lowering, node, kKind, x.shape, output);
  Flow& flow = lowering.flow();
  lowering.define(
      flow.reshape(pool(lowering, flow.reshape(x, planar_shape(x.shape)), pooling, planar_shape(output)), output));
}

/// Reduces the ascending `axes` to length 1.
Operand reduce(Lowering& lowering, Operand x, Reduction::Op op, const std::vector<int>& axes) {
  Flow& flow = lowering.flow();
  const bool large = op == Reduction::Op::Sum || lowering.is_large(x);
  const auto kind = op == Reduction::Op::Max ? Pooling::Kind::Max : Pooling::Kind::Average;
  if (x.shape.size() == 5 && !large && axes == std::vector{2, 3, 4})
    return pool_image(lowering, flow.reshape(x, {x.shape[0], x.shape[1], x.shape[2] * x.shape[3], x.shape[4]}), kind);
  if (x.shape.size() == 4 && !large) {
    if (axes == std::vector{2, 3}) return pool_image(lowering, x, kind);
    if (axes == std::vector{1, 2}) return pool_image(lowering, flow.permute(x, {0, 3, 1, 2}), kind);
  }
  for (const int axis : axes) {
    Operand result{.type = large || axis != axes.back() ? DataType::Float32 : lowering.float_type(), .shape = x.shape};
    result.shape[axis] = 1;
    x = flow.add(Reduction{op, axis}, {x}, result);
  }
  if (large) lowering.mark_large(x);
  return x;
}

void define_reduction(Lowering& lowering, const Operand& x, Reduction::Op op, const std::vector<int>& axes) {
  const Operand result = reduce(lowering, x, op, axes);
  const Shape& shape = lowering.output().shape;
  require(element_count(shape) == element_count(result.shape), "its output is declared as {}", shape_text(shape));
  const Operand shaped = lowering.flow().reshape(result, shape);
  if (lowering.is_large(result)) lowering.mark_large(shaped);
  lowering.define(shaped);
}

std::vector<int> axes_from(int first, const Shape& shape) {
  std::vector<int> axes(std::max<std::int64_t>(std::ssize(shape) - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

template <Reduction::Op kOp>
void lower_global_pool(Lowering& lowering) {
  const Operand x = lowering.real(0);
  define_reduction(lowering, x, kOp, axes_from(2, x.shape));
}

template <Reduction::Op kOp>
void lower_reduce(Lowering& lowering) {
  const Node& node = lowering.node();
  const Operand x = lowering.real(0);
  std::vector<int> axes;
  for (const std::int64_t axis : node.has_input(1) ? to_integers(lowering.constant(1)) : node.integers("axes")) {
    axes.push_back(checked_axis(axis, x.shape.size()));
  }
  if (axes.empty() && node.integer("noop_with_empty_axes", 0) == 0) axes = axes_from(0, x.shape);
  std::ranges::sort(axes);
  define_reduction(lowering, x, kOp, axes);
}

/// Where output index `i` lies in the input, in the float arithmetic that decides ties in ONNX Runtime.
float source_position(const std::string& mode, float i, float scale, float inputs, float outputs) {
  if (scale == 1) return i;
  if (mode == "asymmetric") return i / scale;
  if (mode == "align_corners") return outputs == 1 ? 0 : i * (inputs - 1) / (outputs - 1);
  if (mode == "tf_half_pixel_for_nn") return (i + 0.5F) / scale;
  require(mode == "half_pixel" || mode == "pytorch_half_pixel", "the engine has no coordinate mode '{}'", mode);
  return mode == "pytorch_half_pixel" && outputs == 1 ? 0 : (i + 0.5F) / scale - 0.5F;
}

float nearest_position(const std::string& mode, float position) {
  if (mode == "floor") return std::floor(position);
  if (mode == "ceil") return std::ceil(position);
  return mode == "round_prefer_ceil" || position - std::floor(position) != 0.5F ? std::round(position)
                                                                                : std::floor(position);
}

std::vector<Resample::Tap> resize_taps(const Node& node, bool nearest, float scale, std::int64_t inputs,
                                       std::int64_t outputs) {
  const auto mode = node.attribute<std::string>("coordinate_transformation_mode", "half_pixel");
  const auto rounding = node.attribute<std::string>("nearest_mode", "round_prefer_floor");
  std::vector<Resample::Tap> taps;
  for (std::int64_t i = 0; i < outputs; ++i) {
    float position =
        source_position(mode, static_cast<float>(i), scale, static_cast<float>(inputs), static_cast<float>(outputs));
    if (nearest) position = nearest_position(rounding, position);
    position = std::clamp(position, 0.0F, static_cast<float>(inputs - 1));
    const auto first = static_cast<std::int32_t>(position);
    const float weight = position - static_cast<float>(first);
    taps.push_back({first, weight == 0 ? first : first + 1, weight});
  }
  return taps;
}

/// One for each axis.
std::vector<float> resize_scales(const Lowering& lowering, const Shape& input, const Shape& output) {
  const Node& node = lowering.node();
  std::vector<float> scales(input.size());
  for (std::size_t axis = 0; axis < input.size(); ++axis) {
    scales[axis] = static_cast<float>(output[axis]) / static_cast<float>(input[axis]);
  }
  if (node.has_input(3)) lowering.require_constant(3);
  const std::vector<float> given = node.has_input(2) ? to_floats(lowering.constant(2)) : std::vector<float>();
  const std::vector<std::int64_t> axes = node.integers("axes");
  require(given.empty() || given.size() == (axes.empty() ? input.size() : axes.size()), "it lacks scales");
  for (int i = 0; i < std::ssize(given); ++i) scales[axes.empty() ? i : checked_axis(axes[i], input.size())] = given[i];
  return scales;
}

/// Resizes each plane, and along the depth. The smaller result lies in between.
Operand resize_volume(Lowering& lowering, Operand x, bool nearest, const std::vector<float>& scales) {
  require(scales[0] == 1 && scales[1] == 1, "it resizes more than depth, height and width");
  Flow& flow = lowering.flow();
  const Shape& output = lowering.output().shape;
  const auto taps = [&](int axis) {
    return resize_taps(lowering.node(), nearest, scales[axis], x.shape[axis], output[axis]);
  };
  const auto resample = [&](const Resample& step, const Operand& images) {
    const Shape shape{images.shape[0], images.shape[1], std::ssize(step.rows), std::ssize(step.columns)};
    return flow.add(step, {images},
                    nearest ? like(images, shape) : Operand{.type = lowering.float_type(), .shape = shape});
  };
  const auto resize_depth = [&] {
    const Shape shape = x.shape;
    Resample step{taps(2), {}};
    for (std::int32_t i = 0; i < shape[3] * shape[4]; ++i) step.columns.push_back({i, i, 0});
    x = flow.reshape(resample(step, planes_as_rows(flow, x)), {shape[0], shape[1], output[2], shape[3], shape[4]});
  };
  const bool depth_first = output[3] * output[4] > x.shape[3] * x.shape[4];
  if (scales[2] != 1 && depth_first) resize_depth();
  if (scales[3] != 1 || scales[4] != 1)
    x = images_as_planes(flow, resample({taps(3), taps(4)}, planes_as_images(flow, x)), output[0]);
  if (scales[2] != 1 && !depth_first) resize_depth();
  return x;
}

void lower_resize(Lowering& lowering) {
  const Node& node = lowering.node();
  const auto mode = node.attribute<std::string>("mode", "nearest");
  const bool nearest = mode == "nearest";
  require(nearest || mode == "linear", "the engine has no {} resizing", mode);
  require(node.integer("antialias", 0) == 0, "the engine has no antialiased resizing");
  require(node.attribute<std::string>("keep_aspect_ratio_policy", "stretch") == "stretch", "it keeps the aspect ratio");
  require(node.attribute<std::string>("coordinate_transformation_mode", "") != "tf_crop_and_resize", "it crops");
  Operand x = nearest ? lowering.stored(0) : lowering.real(0);
  const Shape& declared = lowering.output().shape;
  require(declared.size() == x.shape.size(), "its output is declared as {}", shape_text(declared));
  if (declared == x.shape) return lowering.define(x);

  Flow& flow = lowering.flow();
  std::vector<float> scales = resize_scales(lowering, x.shape, declared);
  if (scales.size() == 5) return lowering.define(resize_volume(lowering, x, nearest, scales));
  if (scales.size() == 3) scales.insert(scales.begin() + 2, 1.0F);
  Shape output = planar_shape(declared);
  x = flow.reshape(x, planar_shape(x.shape));
  const bool channels_last = scales[1] != 1;
  if (channels_last) {
    x = flow.permute(x, {0, 3, 1, 2});
    std::rotate(output.begin() + 1, output.begin() + 3, output.end());
    std::rotate(scales.begin() + 1, scales.begin() + 3, scales.end());
  }
  require(scales[0] == 1 && scales[1] == 1, "it resizes more than height and width");
  const Resample resample{resize_taps(node, nearest, scales[2], x.shape[2], output[2]),
                          resize_taps(node, nearest, scales[3], x.shape[3], output[3])};
  x = flow.add(resample, {x}, nearest ? like(x, output) : Operand{.type = lowering.float_type(), .shape = output});
  lowering.define(flow.reshape(channels_last ? flow.permute(x, {0, 2, 3, 1}) : x, declared));
}

constexpr std::array kWindowRules{
    Rule{"AveragePool", lower_pool<Pooling::Kind::Average>},
    Rule{"GlobalAveragePool", lower_global_pool<Reduction::Op::Mean>},
    Rule{"GlobalMaxPool", lower_global_pool<Reduction::Op::Max>},
    Rule{"MaxPool", lower_pool<Pooling::Kind::Max>},
    Rule{"ReduceMax", lower_reduce<Reduction::Op::Max>},
    Rule{"ReduceMean", lower_reduce<Reduction::Op::Mean>},
    Rule{"ReduceSum", lower_reduce<Reduction::Op::Sum>},
    Rule{"Resize", lower_resize},
};

}  // namespace

std::span<const Rule> window_rules() { return kWindowRules; }

std::array<int, 2> read_pair(const Node& node, std::string_view key, std::size_t spatial_axes, int otherwise) {
  const std::vector<std::int64_t> values = node.integers(key);
  std::array<int, 2> pair{otherwise, otherwise};
  if (values.empty()) return pair;
  require(values.size() == (key == "pads" ? 2 : 1) * spatial_axes, "its {} do not suit its input", key);
  require(std::ranges::min(values) >= otherwise && std::ranges::max(values) <= kLargestWindow,
          "its {} are out of range", key);
  for (std::size_t i = 0; i < spatial_axes; ++i) pair[2 - spatial_axes + i] = static_cast<int>(values[i]);
  return pair;
}

Window read_window(const Node& node, const Shape& kernel, const Shape& input, const Shape& output) {
  const std::size_t spatial = input.size() - 2;
  require(kernel.size() == spatial && output.size() == input.size() && std::ranges::min(kernel) > 0 &&
              std::ranges::max(kernel) <= kLargestWindow,
          "its kernel {} does not suit its input {}", shape_text(kernel), shape_text(input));
  Window window{.stride = read_pair(node, "strides", spatial, 1),
                .dilation = read_pair(node, "dilations", spatial, 1),
                .pad = read_pair(node, "pads", spatial, 0)};
  const auto auto_pad = node.attribute<std::string>("auto_pad", "NOTSET");
  for (std::size_t i = 2 - spatial; i < 2; ++i) {
    const std::size_t axis = spatial + i;
    window.kernel[i] = static_cast<int>(kernel[axis - 2]);
    if (!auto_pad.starts_with("SAME")) continue;
    const std::int64_t reach = (output[axis] - 1) * window.stride[i] + (window.kernel[i] - 1) * window.dilation[i] + 1;
    const auto total = static_cast<int>(std::max<std::int64_t>(reach - input[axis], 0));
    window.pad[i] = auto_pad == "SAME_UPPER" ? total / 2 : total - total / 2;
  }
  return window;
}

}  // namespace octile::compiler
