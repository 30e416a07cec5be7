// Pooling, reductions and Resize.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/tensors.h"
#include "engine/compiler/rules.h"
#include "engine/compiler/volumes.h"

namespace octile::compiler {
namespace {

/// Keeps every product of two of a window's figures within an int.
constexpr std::int64_t kLargestWindow = 1 << 15;

Sizes planar_shape(const Sizes& shape) {
  require(shape.size() == 3 || shape.size() == 4, "the engine has only 1-D to 3-D windows");
  return shape.size() == 3 ? Sizes{shape[0], shape[1], 1, shape[2]} : shape;
}

/// A maximum is one of the inputs, so it stays on their grid.
Operand pooled(const Lowering& lowering, const Operand& x, Pooling::Kind kind, const Sizes& shape) {
  return kind == Pooling::Kind::Max ? like(x, shape) : Operand{.type = lowering.float_type(), .shape = shape};
}

struct SizedPooling {
  Pooling pooling;
  SizedWindow sized;
};

Operand pool(Lowering& lowering, const Operand& x, const SizedPooling& step, const Sizes& shape) {
  Operand result = lowering.flow().add(step.pooling, {x}, pooled(lowering, x, step.pooling.kind, shape));
  lowering.flow().ops.back().refit = step.sized.refit();
  return result;
}

Operand pool_image(Lowering& lowering, const Operand& x, Pooling::Kind kind) {
  const Sizes area{x.shape[2], x.shape[3]};
  const auto cover = [area](Operation& step, Variables variables) {
    std::ranges::copy(shape_at(area, variables), std::get<Pooling>(step).window.kernel.begin());
  };
  return lowering.flow().add_fitted(Pooling{kind}, area, cover, {x},
                                    pooled(lowering, x, kind, {x.shape[0], x.shape[1], 1, 1}));
}

/// Whether a mean divides by the whole window. What `ceil_mode` adds to the padding counts only with dilations.
bool counts_padding(const Node& node, bool dilated, const Window& window, const Sizes& input, const Sizes& output) {
  if (node.integer("count_include_pad", 0) == 0) return false;
  if (node.integer("ceil_mode", 0) == 0 || dilated) return true;
  const std::vector<std::int64_t> pads = node.integers("pads");
  const bool automatic = node.attribute<std::string>("auto_pad", "").starts_with("SAME");
  if (automatic) return true;
  if (std::ranges::all_of(pads, [](std::int64_t pad) { return pad == 0; })) return false;
  for (std::size_t i = 2 - pads.size() / 2; i < 2; ++i) {
    const Size reach = (output[2 + i] - 1) * window.stride[i] + (window.kernel[i] - 1) * window.dilation[i];
    require(reach - window.pad[i] < input[2 + i] + pads[pads.size() - 2 + i],
            "it counts padding, and ceil_mode takes its last window beyond that");
  }
  return true;
}

/// For a 1-D or 2-D `node`, which may be a part of the one that is being lowered.
SizedPooling read_pooling(const Lowering& lowering, const Node& node, Pooling::Kind kind, const Sizes& from,
                          const Sizes& to) {
  const Sizes input = planar_shape(from);
  const Sizes output = planar_shape(to);
  const SizedWindow sized = read_window(node, node.integers("kernel_shape"), from, to);
  const Window& window = sized.window;
  for (const int i : {0, 1}) {
    require(sized.pad[i] < window.kernel[i] && window.dilation[i] <= input[2 + i] &&
                (output[2 + i] - 1) * window.stride[i] - sized.pad[i] < input[2 + i],
            "one of its windows may hold nothing but padding");
  }
  const bool dilated = std::ranges::any_of(lowering.node().integers("dilations"), [](auto step) { return step > 1; });
  return {{kind, window, counts_padding(node, dilated, window, input, output)}, sized};
}

/// A volume as an image that has a row for each plane.
Operand planes_as_rows(Flow& flow, const Operand& x) {
  return flow.reshape(x, {x.shape[0], x.shape[1], x.shape[2], x.shape[3] * x.shape[4]});
}

/// Maxima and means over a box are those over its planes, taken again along the depth.
Operand pool_volume(Lowering& lowering, const Operand& x, Pooling::Kind kind) {
  Flow& flow = lowering.flow();
  const Sizes& output = lowering.output().shape;
  require(output.size() == 5, "its output is declared as {}", shape_text(output));
  const auto [depth, plane] = split_window(lowering.node());
  const Operand images = pool(lowering, planes_as_images(flow, x),
                              read_pooling(lowering, plane, kind, plane_shape(x.shape), plane_shape(output)),
                              {x.shape[0] * x.shape[2], x.shape[1], output[3], output[4]});
  Operand planes = images_as_planes(flow, images, x.shape[0]);
  SizedPooling deep = read_pooling(lowering, depth, kind, depth_shape(x.shape), depth_shape(output));
  auto& [kernel, stride, dilation, pad] = deep.pooling.window = deep.sized.fixed();
  if (kernel[1] == 1 && stride[1] == 1) return planes;
  for (std::array<int, 2>* pair : {&kernel, &stride, &dilation, &pad}) std::ranges::reverse(*pair);
  return flow.reshape(
      pool(lowering, planes_as_rows(flow, planes), deep, {x.shape[0], x.shape[1], output[2], output[3] * output[4]}),
      {x.shape[0], x.shape[1], output[2], output[3], output[4]});
}

template <Pooling::Kind kKind>
void lower_pool(Lowering& lowering) {
  const Node& node = lowering.node();
  require(node.outputs.size() == 1 || node.outputs[1].empty(), "it also returns indices");
  const Operand x =
      kKind == Pooling::Kind::Max && is_8bit(lowering.input_type(0)) ? lowering.stored(0) : lowering.real(0);
  if (x.shape.size() == 5) return lowering.define(pool_volume(lowering, x, kKind));
  const Sizes& output = lowering.output().shape;
  const SizedPooling pooling = read_pooling(lowering, node, kKind, x.shape, output);
  Flow& flow = lowering.flow();
  lowering.define(
      flow.reshape(pool(lowering, flow.reshape(x, planar_shape(x.shape)), pooling, planar_shape(output)), output));
}

/// Reduces the ascending `axes` to length 1.
Operand reduce(Lowering& lowering, Operand x, Reduction::Op op, const std::vector<int>& axes) {
  Flow& flow = lowering.flow();
  const bool large = op == Reduction::Op::Sum || op == Reduction::Op::SumOfSquares || lowering.is_large(x);
  const bool pools =
      (op == Reduction::Op::Mean || op == Reduction::Op::Max) && (!large || lowering.float_type() == DataType::Float32);
  const auto kind = op == Reduction::Op::Max ? Pooling::Kind::Max : Pooling::Kind::Average;
  if (x.shape.size() == 5 && pools && axes == std::vector{2, 3, 4})
    return pool_image(lowering, flow.reshape(x, {x.shape[0], x.shape[1], x.shape[2] * x.shape[3], x.shape[4]}), kind);
  if (x.shape.size() == 4 && pools) {
    if (axes == std::vector{2, 3}) return pool_image(lowering, x, kind);
    if (axes == std::vector{1, 2}) return pool_image(lowering, flow.permute(x, {0, 3, 1, 2}), kind);
  }
  for (const int axis : axes) {
    Operand result{.type = large || axis != axes.back() ? DataType::Float32 : lowering.float_type(), .shape = x.shape};
    result.shape[axis] = 1;
    x = flow.add(Reduction{op, axis}, {x}, result);
    if (op == Reduction::Op::SumOfSquares) op = Reduction::Op::Sum;
  }
  if (large) lowering.mark_large(x);
  return x;
}

/// The last of the running sums.
Operand sum_integers(Flow& flow, Operand x, const std::vector<int>& axes) {
  for (const int axis : axes) {
    Sizes starts(x.shape.size(), 0);
    Sizes shape = x.shape;
    starts[axis] = std::exchange(shape[axis], 1) - 1;
    x = flow.slice(flow.add(Scan{axis}, {x}, like(x, x.shape)), starts, Sizes(shape.size(), 1), shape);
  }
  return x;
}

void define_reduced(Lowering& lowering, const Operand& result) {
  const Sizes& shape = lowering.output().shape;
  require(element_count(shape) == element_count(result.shape), "its output is declared as {}", shape_text(shape));
  const Operand shaped = lowering.flow().reshape(result, shape);
  if (lowering.is_large(result)) lowering.mark_large(shaped);
  lowering.define(shaped);
}

std::vector<int> axes_from(int first, const Sizes& shape) {
  std::vector<int> axes(std::max<std::int64_t>(std::ssize(shape) - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

template <Reduction::Op kOp>
void lower_global_pool(Lowering& lowering) {
  const Operand x = lowering.real(0);
  define_reduced(lowering, reduce(lowering, x, kOp, axes_from(2, x.shape)));
}

std::vector<int> reduced_axes(const Lowering& lowering, const Operand& x) {
  const Node& node = lowering.node();
  std::vector<int> axes;
  for (const std::int64_t axis : node.has_input(1) ? to_integers(lowering.constant(1)) : node.integers("axes")) {
    axes.push_back(checked_axis(axis, x.shape.size()));
  }
  if (axes.empty() && node.integer("noop_with_empty_axes", 0) == 0) axes = axes_from(0, x.shape);
  std::ranges::sort(axes);
  return axes;
}

template <Reduction::Op kOp>
void lower_reduce(Lowering& lowering) {
  const bool counts = kOp == Reduction::Op::Sum && is_wide_integer(lowering.input_type(0));
  const Operand x = counts ? lowering.integer(0) : lowering.real(0);
  const std::vector<int> axes = reduced_axes(lowering, x);
  require(kOp != Reduction::Op::SumOfSquares || !axes.empty(), "it reduces no axis");
  define_reduced(lowering, counts ? sum_integers(lowering.flow(), x, axes) : reduce(lowering, x, kOp, axes));
}

/// The L1 or L2 norm over `axes`, in FP32.
Operand norm(Lowering& lowering, const Operand& x, std::int64_t power, const std::vector<int>& axes) {
  Flow& flow = lowering.flow();
  require(power == 1 || power == 2, "its norm is neither L1 nor L2");
  require(!axes.empty(), "it reduces no axis");
  if (power == 1)
    return reduce(lowering, flow.activate(x, {Activation::Kind::Abs}, lowering.float_type()), Reduction::Op::Sum, axes);
  return flow.activate(reduce(lowering, x, Reduction::Op::SumOfSquares, axes), {Activation::Kind::Sqrt},
                       DataType::Float32);
}

template <int kPower>
void lower_reduce_norm(Lowering& lowering) {
  const Operand x = lowering.real(0);
  define_reduced(lowering, norm(lowering, x, kPower, reduced_axes(lowering, x)));
}

/// A line of zeros stays so.
void lower_lp_normalization(Lowering& lowering) {
  const Operand x = lowering.real(0);
  const Node& node = lowering.node();
  const Operand length =
      norm(lowering, x, node.integer("p", 2), {checked_axis(node.integer("axis", -1), x.shape.size())});
  Flow& flow = lowering.flow();
  const Operand quotient = flow.combine(Elementwise::Op::Div, x, length, DataType::Float32);
  lowering.define(flow.combine(Elementwise::Op::Keep, quotient, length, lowering.float_type()));
}

/// Where output index `i` lies in the input, in the float arithmetic that decides ties in ONNX Runtime.
float source_position(const std::string& mode, float i, float scale, float inputs, float outputs) {
  if (scale == 1) return i;
  if (mode == "asymmetric") return i / scale;
  if (mode == "align_corners") return outputs == 1 ? 0 : i * (inputs - 1) / (outputs - 1);
  if (mode == "tf_half_pixel_for_nn") return (i + 0.5F) / scale;
  return mode == "pytorch_half_pixel" && outputs == 1 ? 0 : (i + 0.5F) / scale - 0.5F;
}

float nearest_position(const std::string& mode, float position) {
  if (mode == "floor") return std::floor(position);
  if (mode == "ceil") return std::ceil(position);
  return mode == "round_prefer_ceil" || position - std::floor(position) != 0.5F ? std::round(position)
                                                                                : std::floor(position);
}

/// What a Resize does along one axis.
struct ResizedAxis {
  Size inputs = 1;
  Size outputs = 1;
  std::optional<float> scale;  ///< Else the ratio of the two.

  [[nodiscard]] bool changes() const { return scale ? *scale != 1 : inputs != outputs; }
};

std::vector<Resample::Tap> resize_taps(const Node& node, bool nearest, const ResizedAxis& axis, Variables variables) {
  const auto mode = node.attribute<std::string>("coordinate_transformation_mode", "half_pixel");
  const auto rounding = node.attribute<std::string>("nearest_mode", "round_prefer_floor");
  const auto inputs = static_cast<float>(axis.inputs.at(variables).value());
  std::vector<Resample::Tap> taps(axis.outputs.at(variables).value());
  const auto outputs = static_cast<float>(taps.size());
  for (std::size_t i = 0; i < taps.size(); ++i) {
    float position =
        source_position(mode, static_cast<float>(i), axis.scale.value_or(outputs / inputs), inputs, outputs);
    if (nearest) position = nearest_position(rounding, position);
    position = std::clamp(position, 0.0F, inputs - 1);
    const auto first = static_cast<std::int32_t>(position);
    const float weight = position - static_cast<float>(first);
    taps[i] = {first, weight == 0 ? first : first + 1, weight};
  }
  return taps;
}

std::vector<ResizedAxis> resized_axes(const Lowering& lowering, const Sizes& input, const Sizes& output) {
  const Node& node = lowering.node();
  std::vector<ResizedAxis> all;
  all.reserve(input.size());
  for (std::size_t axis = 0; axis < input.size(); ++axis) all.push_back({input[axis], output[axis]});
  if (node.has_input(3)) lowering.require_constant(3);
  const std::vector<float> given = node.has_input(2) ? to_floats(lowering.constant(2)) : std::vector<float>();
  const std::vector<std::int64_t> axes = node.integers("axes");
  require(given.empty() || given.size() == (axes.empty() ? input.size() : axes.size()), "it lacks scales");
  for (int i = 0; i < std::ssize(given); ++i)
    all[axes.empty() ? i : checked_axis(axes[i], input.size())].scale = given[i];
  return all;
}

Operand resample(Lowering& lowering, const Operand& images, bool nearest, const ResizedAxis& rows,
                 const ResizedAxis& columns) {
  const auto fit = [=, node = lowering.node()](Operation& step, Variables variables) {
    step =
        Resample{resize_taps(node, nearest, rows, variables), resize_taps(node, nearest, columns, variables), nearest};
  };
  const Sizes shape{images.shape[0], images.shape[1], rows.outputs, columns.outputs};
  return lowering.flow().add_fitted(
      Resample{}, {rows.inputs, rows.outputs, columns.inputs, columns.outputs}, fit, {images},
      nearest ? like(images, shape) : Operand{.type = lowering.float_type(), .shape = shape});
}

/// Resizes each plane, and along the depth. The smaller result lies in between.
Operand resize_volume(Lowering& lowering, Operand x, bool nearest, const std::vector<ResizedAxis>& axes) {
  require(!axes[0].changes() && !axes[1].changes(), "it resizes more than depth, height and width");
  Flow& flow = lowering.flow();
  const Sizes& output = lowering.output().shape;
  const auto resize_depth = [&] {
    const Sizes shape = x.shape;
    const Size plane = shape[3] * shape[4];
    x = flow.reshape(resample(lowering, planes_as_rows(flow, x), nearest, axes[2], {plane, plane}),
                     {shape[0], shape[1], output[2], shape[3], shape[4]});
  };
  const bool depth_first = (output[3] * output[4]).typical() > (x.shape[3] * x.shape[4]).typical();
  if (axes[2].changes() && depth_first) resize_depth();
  if (axes[3].changes() || axes[4].changes())
    x = images_as_planes(flow, resample(lowering, planes_as_images(flow, x), nearest, axes[3], axes[4]), output[0]);
  if (axes[2].changes() && !depth_first) resize_depth();
  return x;
}

void lower_resize(Lowering& lowering) {
  const Node& node = lowering.node();
  const auto mode = node.attribute<std::string>("mode", "nearest");
  const bool nearest = mode == "nearest";
  require(nearest || mode == "linear", "the engine has no {} resizing", mode);
  require(node.integer("antialias", 0) == 0, "the engine has no antialiased resizing");
  require(node.attribute<std::string>("keep_aspect_ratio_policy", "stretch") == "stretch", "it keeps the aspect ratio");
  const auto coordinates = node.attribute<std::string>("coordinate_transformation_mode", "half_pixel");
  require(coordinates != "tf_crop_and_resize", "it crops");
  Operand x = nearest && !is_wide_integer(lowering.input_type(0)) ? lowering.stored(0) : lowering.real(0);
  const Sizes& declared = lowering.output().shape;
  require(declared.size() == x.shape.size(), "its output is declared as {}", shape_text(declared));
  if (declared == x.shape) return lowering.define(x);
  constexpr std::array kModes{"align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel",
                              "tf_half_pixel_for_nn"};
  require(std::ranges::count(kModes, coordinates) > 0, "the engine has no coordinate mode '{}'", coordinates);

  Flow& flow = lowering.flow();
  std::vector<ResizedAxis> axes = resized_axes(lowering, x.shape, declared);
  if (axes.size() == 5) return lowering.define(resize_volume(lowering, x, nearest, axes));
  if (axes.size() == 3) axes.emplace(axes.begin() + 2);
  x = flow.reshape(x, planar_shape(x.shape));
  const bool channels_last = axes[1].changes();
  if (channels_last) {
    x = flow.permute(x, {0, 3, 1, 2});
    std::rotate(axes.begin() + 1, axes.begin() + 3, axes.end());
  }
  require(!axes[0].changes() && !axes[1].changes(), "it resizes more than height and width");
  x = resample(lowering, x, nearest, axes[2], axes[3]);
  lowering.define(flow.reshape(channels_last ? flow.permute(x, {0, 2, 3, 1}) : x, declared));
}

void lower_grid_sample(Lowering& lowering) {
  const Node& node = lowering.node();
  const Operand x = lowering.real(0);
  const Operand grid = lowering.real(1);
  const auto mode = node.attribute<std::string>("mode", "linear");
  const auto padding = node.attribute<std::string>("padding_mode", "zeros");
  require(x.shape.size() == 4 && (mode == "nearest" || mode.ends_with("linear")),
          "the engine samples only images, nearest or linear");
  require(grid.shape.size() == 4 && grid.shape[0] == x.shape[0] && grid.shape[3] == 2, "its grid {} does not suit {}",
          shape_text(grid.shape), shape_text(x.shape));
  require(padding == "zeros" || padding == "border" || padding == "reflection", "it has no padding '{}'", padding);
  using enum GridSample::Padding;
  const GridSample sample{mode == "nearest",
                          padding == "zeros"    ? Zeros
                          : padding == "border" ? Border
                                                : Reflection,
                          node.integer("align_corners", 0) != 0};
  lowering.define(lowering.flow().add(
      sample, {x, grid},
      {.type = lowering.float_type(), .shape = {x.shape[0], x.shape[1], grid.shape[1], grid.shape[2]}}));
}

constexpr std::array kWindowRules{
    Rule{"AveragePool", lower_pool<Pooling::Kind::Average>},
    Rule{"GlobalAveragePool", lower_global_pool<Reduction::Op::Mean>},
    Rule{"GlobalMaxPool", lower_global_pool<Reduction::Op::Max>},
    Rule{"GridSample", lower_grid_sample},
    Rule{"LpNormalization", lower_lp_normalization},
    Rule{"MaxPool", lower_pool<Pooling::Kind::Max>},
    Rule{"ReduceL1", lower_reduce_norm<1>},
    Rule{"ReduceL2", lower_reduce_norm<2>},
    Rule{"ReduceMax", lower_reduce<Reduction::Op::Max>},
    Rule{"ReduceMean", lower_reduce<Reduction::Op::Mean>},
    Rule{"ReduceMin", lower_reduce<Reduction::Op::Min>},
    Rule{"ReduceSum", lower_reduce<Reduction::Op::Sum>},
    Rule{"ReduceSumSquare", lower_reduce<Reduction::Op::SumOfSquares>},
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

Window SizedWindow::fixed() const {
  if (!is_fixed(pad)) throw MustBeFixed{pad};
  return window;
}

Refit SizedWindow::refit() const {
  if (is_fixed(pad)) return {};
  return [pad = pad](Operation& step, Variables variables) {
    auto* const pooling = std::get_if<Pooling>(&step);
    std::ranges::copy(shape_at(pad, variables),
                      (pooling ? pooling->window : std::get<Convolution>(step).window).pad.begin());
  };
}

SizedWindow read_window(const Node& node, const Shape& kernel, const Sizes& input, const Sizes& output) {
  const std::size_t spatial = input.size() - 2;
  require(kernel.size() == spatial && output.size() == input.size() && std::ranges::min(kernel) > 0 &&
              std::ranges::max(kernel) <= kLargestWindow,
          "its kernel {} does not suit its input {}", shape_text(kernel), shape_text(input));
  Window window{.stride = read_pair(node, "strides", spatial, 1),
                .dilation = read_pair(node, "dilations", spatial, 1),
                .pad = read_pair(node, "pads", spatial, 0)};
  const auto auto_pad = node.attribute<std::string>("auto_pad", "NOTSET");
  Sizes pad(window.pad.begin(), window.pad.end());
  for (std::size_t i = 2 - spatial; i < 2; ++i) {
    const std::size_t axis = spatial + i;
    window.kernel[i] = static_cast<int>(kernel[axis - 2]);
    if (!auto_pad.starts_with("SAME")) continue;
    const Size reach = (output[axis] - 1) * window.stride[i] + (window.kernel[i] - 1) * window.dilation[i] + 1;
    const Size total = larger(reach - input[axis], 0);
    pad[i] = auto_pad == "SAME_UPPER" ? total / 2 : total - total / 2;
    window.pad[i] = static_cast<int>(pad[i].sample());
  }
  return {window, pad};
}

}  // namespace octile::compiler
