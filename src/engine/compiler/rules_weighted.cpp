// Conv, ConvTranspose, Gemm and MatMul, which all become a Convolution if they have constant weights.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/tensors.h"
#include "engine/compiler/rules.h"
#include "engine/compiler/volumes.h"
#include "graph/edit.h"

namespace octile::compiler {
namespace {

/// The most products of an 8-bit difference and an Int8 weight that always sum within INT32.
constexpr std::int64_t kMostExactTerms = std::numeric_limits<std::int32_t>::max() / (255 * 128);

/// A layer's input and weights in the types that it multiplies.
struct Factors {
  Operand input;
  Tensor weights;
  std::vector<float> scales{1.0F};  ///< One, or one for each index of the weights' output axis.
  std::string why_float;
  float input_step = 0;
  bool row_grids = false;
};

StoredConstant constant_weights(const Lowering& lowering) {
  std::optional<StoredConstant> weights = lowering.weights(1);
  require(weights.has_value(), "its second input '{}' is not a constant in float or in 8 to 32 bits",
          lowering.node().inputs[1]);
  require(weights->stored.size() > 0, "its weights are empty");
  return *std::move(weights);
}

/// The type of the levels in which the back end could multiply the layer's input; Unknown if there is none.
DataType input_levels(const Lowering& lowering, const Operand& input, const StoredConstant& weights) {
  if (is_8bit(input.type)) return input.type;
  const Unrounded* rounding = lowering.rounding_of(0);
  if (!rounding || rounding->grid.zero_point != 0 || !lowering.backend().multiplies(rounding->type) ||
      lowering.node().integer("transA", 0) != 0)
    return DataType::Unknown;
  const Node& node = lowering.node();
  const Shape& shape = weights.stored.shape();
  const bool is_dense = node.integer("group", 1) == 1;
  const bool is_depthwise = !is_dense && shape[1] == 1;
  if (rounding->type == DataType::Int16) return is_depthwise ? DataType::Unknown : rounding->type;
  const bool has_kernel = is_dense && !node.is("ConvTranspose") && shape.size() < 5 &&
                          (node.is("Conv") ? input.shape[1] : input.shape.back()) > 4;
  return has_kernel ? rounding->type : DataType::Unknown;
}

/// The input of a matrix product before each of its rows is rounded to a grid of its own, if that is what it reads.
std::optional<Operand> unrounded_tokens(Lowering& lowering, std::int64_t terms) {
  constexpr std::int64_t kLongestRow = 1 << 14;  // That every back end rounds.
  const Node& node = lowering.node();
  const bool suits = is_one_of(node, {"MatMul", "Gemm"}) && node.integer("transA", 0) == 0;
  return suits && terms > 4 && terms <= kLongestRow ? lowering.before_token_rounding(0) : std::nullopt;
}

std::string obstacle_to_levels(const Node& node, DataType levels, const StoredConstant& weights, int output_axis,
                               std::int64_t terms) {
  const bool has_input = levels != DataType::Unknown;
  if (!weights.is_quantized())
    return has_input ? "its weights are not quantized" : "neither its input nor its weights are quantized";
  if (!has_input) return formatted("its input '{}' has no 8-bit per-tensor Q/DQ pair", node.inputs[0]);
  const DataType stored = weights.stored.type();
  if (levels == DataType::Float8E4M3 ? stored != levels : !is_8bit(stored))
    return formatted("its weights are {}", type_name(stored));
  if (weights.scales.size() > 1 && weights.axis != output_axis) {
    return formatted("its weights have scales along axis {}, and its output channels are axis {}", weights.axis,
                     output_axis);
  }
  if (!std::ranges::all_of(weights.scales, [](float scale) { return scale >= 0 && std::isfinite(scale); })) {
    return "a scale of its weights is negative or not finite";
  }
  return terms > kMostExactTerms ? formatted("a sum of {} products could overflow INT32", terms) : "";
}

/// `terms` products add up to one result, and `arrange` brings the weights into the order of a Convolution's.
/// If that order depends on the input's size, `arrangement` must tell the cases apart.
Factors choose_factors(Lowering& lowering, const Operand& input, const StoredConstant& weights, int output_axis,
                       std::int64_t terms, const std::function<Tensor(const Tensor&)>& arrange,
                       const std::string& arrangement = "", const Window& window = {}) {
  const std::optional<Operand> tokens = unrounded_tokens(lowering, terms);
  const DataType type = tokens ? DataType::UInt8 : input_levels(lowering, input, weights);
  std::string obstacle = type == DataType::Float8E4M3 && !suits_float8(window)
                             ? "its window is too large for the FP8 kernel"
                             : obstacle_to_levels(lowering.node(), type, weights, output_axis, terms);
  const Tensor arranged =
      lowering.weight_cache().get(lowering.node().name + arrangement, weights, obstacle.empty(), [&] {
        const std::optional<Tensor> levels = obstacle.empty() ? centered(weights) : std::nullopt;
        return arrange(levels ? *levels : dequantized(weights));
      });
  if (arranged.type() == DataType::Float32) {
    if (obstacle.empty()) obstacle = "its weights less their zero point do not fit INT8; quantize them symmetrically";
    return {.input = lowering.converted(input, lowering.float_type()),
            .weights = arranged,
            .why_float = std::move(obstacle)};
  }
  if (tokens) return {.input = *tokens, .weights = arranged, .scales = weights.scales, .row_grids = true};
  if (is_8bit(type)) return {input, arranged, weights.scales};
  const Unrounded& rounding = *lowering.rounding_of(0);
  if (type == DataType::Float8E4M3)
    return {lowering.converted(rounding.source, type, rounding.grid), arranged, weights.scales};
  return {lowering.converted(rounding.source, DataType::Float32), arranged, weights.scales, "", rounding.grid.scale};
}

std::vector<float> read_bias(const Lowering& lowering, std::int64_t channels) {
  if (!lowering.node().has_input(2)) return std::vector<float>(channels);
  const std::optional<StoredConstant> bias = lowering.weights(2);
  require(bias && bias->stored.size() == channels, "its bias is not a constant with a value for each channel");
  return to_floats(dequantized(*bias));
}

/// Adds the op. The scales and bias of `convolution` are for the node's output channels.
Operand add_convolution(Lowering& lowering, const Factors& factors, Convolution convolution,
                        const ConvolutionForm& form, const Sizes& shape) {
  Operand result =
      lowering.flow().add(std::move(convolution), {factors.input}, {.type = lowering.float_type(), .shape = shape});
  Op& op = lowering.flow().ops.back();
  op.form = form;
  op.reason = factors.why_float;
  auto& added = std::get<Convolution>(op.operation);
  added.weight_scales = spread_over_blocks(op, added.weight_scales);
  added.input_step = factors.input_step;
  added.row_grids = factors.row_grids;
  added.bias = spread_over_blocks(op, added.bias);
  return result;
}

/// The i-th of `count` values is values[i / run], round and round.
std::vector<float> cycled(const std::vector<float>& values, std::int64_t count, std::int64_t run = 1) {
  std::vector<float> result(count);
  for (std::int64_t i = 0; i < count; ++i) result[i] = values[i / run % std::ssize(values)];
  return result;
}

/// What Conv and ConvTranspose have in common.
struct ConvolutionNode {
  Operand input;
  StoredConstant weights;
  Shape shape;  ///< Of the weights, with a depth and a height of 1 where the kernel has none.
  Sizes output;
  std::int64_t groups = 1;
};

ConvolutionNode read_convolution(Lowering& lowering) {
  const Operand input = lowering.real(0);
  const StoredConstant weights = constant_weights(lowering);
  const Sizes& output = lowering.output().shape;
  const std::int64_t groups = lowering.node().integer("group", 1);
  require(input.shape.size() >= 3 && input.shape.size() <= 5, "the engine has only 1-D to 3-D convolutions");
  Shape shape = weights.stored.shape();
  const bool ranks_agree = shape.size() == input.shape.size() && output.size() == shape.size();
  const auto channels_agree = [&](const Sizes& first, const Sizes& second) {
    return groups > 0 && shape[0] % groups == 0 && shape[0] == first[1] && shape[1] * groups == second[1];
  };
  require(ranks_agree && output[0] == input.shape[0] &&
              (lowering.node().is("Conv") ? channels_agree(output, input.shape) : channels_agree(input.shape, output)),
          "its weights {} do not suit its input {}", shape_text(shape), shape_text(input.shape));
  shape.insert(shape.begin() + 2, 5 - shape.size(), 1);
  return {input, weights, shape, output, groups};
}

/// Kernels work on a padded copy of the input, which must not dwarf the tensors themselves.
void require_modest_padding(const Window& window, const Sizes& input, const Sizes& output) {
  const auto pixels = [](const Sizes& shape) { return element_count(Sizes(shape.begin() + 2, shape.end())); };
  Size padded = 1;
  for (std::size_t axis = 2; axis < output.size(); ++axis) {
    const std::size_t i = axis + 2 - output.size();
    const Size length = (output[axis] - 1) * window.stride[i] + (window.kernel[i] - 1) * window.dilation[i] + 1;
    require(length < std::numeric_limits<int>::max(), "its input is too long");
    padded *= length;
  }
  require(padded <= (1 << 16) + 16 * (pixels(input) + pixels(output)), "its windows hold almost nothing but padding");
}

void lower_conv(Lowering& lowering) {
  const auto [input, weights, shape, output, groups] = read_convolution(lowering);
  const auto read = [&](const Node& node, const Shape& kernel, const Sizes& from, const Sizes& to) {
    SizedWindow sized = read_window(node, kernel, from, to);
    require_modest_padding(sized.window, from, to);
    return sized;
  };
  const auto factors_for = [&](const Window& window) {
    const auto arrange = [&](const Tensor& stored) {
      const Tensor by_plane = shape[2] > 1 ? transposed(stored, {0, 2, 1, 3, 4}) : stored;
      return by_plane.reshaped({shape[0], shape[2] * shape[1], shape[3], shape[4]});
    };
    return choose_factors(lowering, input, weights, 0, weights.stored.size() / shape[0], arrange, "", window);
  };
  SizedWindow window;
  Factors factors;
  ConvolutionForm form;
  if (output.size() == 5) {
    const auto [depth, plane] = split_window(lowering.node());
    window = read(plane, {shape[3], shape[4]}, plane_shape(input.shape), plane_shape(output));
    const Window deep = read(depth, {shape[2]}, depth_shape(input.shape), depth_shape(output)).fixed();
    factors = factors_for(window.window);
    form.unfolded = {factors.input, deep};
    factors.input = unfold_depth(lowering.flow(), factors.input, deep, output[2], groups);
  } else {
    const Shape kernel(weights.stored.shape().begin() + 2, weights.stored.shape().end());
    window = read(lowering.node(), kernel, input.shape, output);
    factors = factors_for(window.window);
  }
  Convolution convolution{.window = window.window,
                          .groups = static_cast<int>(groups),
                          .weights = factors.weights,
                          .weight_scales = cycled(factors.scales, shape[0]),
                          .bias = read_bias(lowering, shape[0])};
  const Operand result = add_convolution(lowering, factors, std::move(convolution), form, output);
  lowering.flow().ops.back().refit = window.refit();
  lowering.define(result);
}

/// One axis of a transposed convolution as an ordinary one: with y + crop = q * stride + r, output y is phase r of the
/// ordinary convolution at q.
struct PhasedAxis {
  int stride = 1;
  int dilation = 1;
  int shift = 0;  ///< Phase r meets input q + j at position r + shift - j * stride of the dilated kernel.
  int crop = 0;
  int first = 0;  ///< The range of j.
  int last = 0;

  [[nodiscard]] int taps() const { return last - first + 1; }
  /// The kernel index that `tap` stands for in `phase`, or -1.
  [[nodiscard]] std::int64_t source(int phase, std::int64_t tap, std::int64_t kernel) const {
    const std::int64_t position = phase + shift - (first + tap) * stride;
    return position >= 0 && position % dilation == 0 && position / dilation < kernel ? position / dilation : -1;
  }
};

PhasedAxis phased_axis(int kernel, int stride, int dilation, int pad) {
  const auto with_crop = [&](int crop) {
    const int shift = pad - crop;
    const int first = -(std::max((kernel - 1) * dilation - shift, 0) / stride);
    return PhasedAxis{stride, dilation, shift, crop, first, (stride - 1 + shift) / stride};
  };
  // Cropping aligns the blocks with the kernel, which can save a tap.
  const PhasedAxis plain = with_crop(0);
  const PhasedAxis aligned = with_crop(pad % stride);
  return aligned.taps() < plain.taps() ? aligned : plain;
}

/// For a 1-D or 2-D node.
std::array<PhasedAxis, 2> read_phased_pair(const Node& node, const std::array<std::int64_t, 2>& kernels,
                                           const Sizes& input, const Sizes& output) {
  const std::size_t spatial = input.size() - 2;
  const std::array<int, 2> stride = read_pair(node, "strides", spatial, 1);
  const std::array<int, 2> dilation = read_pair(node, "dilations", spatial, 1);
  const std::array<int, 2> extra = read_pair(node, "output_padding", spatial, 0);
  std::array<int, 2> pad = read_pair(node, "pads", spatial, 0);
  const auto auto_pad = node.attribute<std::string>("auto_pad", "NOTSET");
  std::array<PhasedAxis, 2> axes;
  for (std::size_t i = 2 - spatial; i < 2; ++i) {
    const std::size_t axis = spatial + i;
    const auto kernel = static_cast<int>(kernels[i]);
    if (auto_pad.starts_with("SAME") || node.attributes.contains("output_shape")) {
      const Size full = (input[axis] - 1) * stride[i] + extra[i] + (kernel - 1) * dilation[i] + 1;
      const auto total = static_cast<int>(larger(full - output[axis], 0).fixed());
      require(full >= output[axis] || !auto_pad.starts_with("SAME"), "its automatic padding would be negative");
      pad[i] = auto_pad == "SAME_UPPER" ? total / 2 : total - total / 2;
    }
    axes[i] = phased_axis(kernel, stride[i], dilation[i], pad[i]);
  }
  return axes;
}

/// Depth, height and width.
using PhasedAxes = std::array<PhasedAxis, 3>;

PhasedAxes read_phased_axes(const Node& node, const Shape& weights, const Sizes& input, const Sizes& output) {
  if (input.size() < 5) {
    const auto [rows, columns] = read_phased_pair(node, {weights[3], weights[4]}, input, output);
    return {PhasedAxis{}, rows, columns};
  }
  const auto [depth, plane] = split_window(node);
  const auto [rows, columns] =
      read_phased_pair(plane, {weights[3], weights[4]}, plane_shape(input), plane_shape(output));
  return {read_phased_pair(depth, {1, weights[2]}, depth_shape(input), depth_shape(output))[1], rows, columns};
}

/// Rearranges C x (O / groups) x kernel into filters for every group, phase and output channel of the group. Their taps
/// along the depth are channels, as `unfold_depth` orders them.
Tensor phased_weights(const Tensor& weights, std::int64_t groups, const PhasedAxes& axes) {
  const Shape& shape = weights.shape();
  const auto& [planes, rows, columns] = axes;
  const std::int64_t inputs = shape[0] / groups;
  const std::int64_t phases = planes.stride * rows.stride * columns.stride;
  Tensor result(weights.type(), {groups * phases * shape[1], planes.taps() * inputs, rows.taps(), columns.taps()});
  const std::int64_t size = element_size(weights.type());
  const std::int64_t taps = rows.taps() * columns.taps();
  for (std::int64_t filter = 0; filter < result.shape()[0]; ++filter) {
    const auto phase = static_cast<int>(filter / shape[1] % phases);
    const std::int64_t first_input = filter / shape[1] / phases * inputs;
    for (std::int64_t tap = 0; tap < planes.taps() * taps; ++tap) {
      const std::int64_t z = planes.source(phase / columns.stride / rows.stride, tap / taps, shape[2]);
      const std::int64_t y = rows.source(phase / columns.stride % rows.stride, tap % taps / columns.taps(), shape[3]);
      const std::int64_t x = columns.source(phase % columns.stride, tap % columns.taps(), shape[4]);
      for (std::int64_t input = 0; input < inputs && z >= 0 && y >= 0 && x >= 0; ++input) {
        const std::int64_t kernel = (first_input + input) * shape[1] + filter % shape[1];
        const std::int64_t from = ((kernel * shape[2] + z) * shape[3] + y) * shape[4] + x;
        const std::int64_t to = ((filter * planes.taps() + tap / taps) * inputs + input) * taps + tap % taps;
        std::memcpy(static_cast<char*>(result.data()) + to * size,
                    static_cast<const char*>(weights.data()) + from * size, size);
      }
    }
  }
  return result;
}

void lower_conv_transpose(Lowering& lowering) {
  const auto [input, weights, shape, output, groups] = read_convolution(lowering);
  const std::int64_t filters = output[1].fixed();
  const PhasedAxes axes = read_phased_axes(lowering.node(), shape, input.shape, output);
  const auto& [planes, rows, columns] = axes;
  double phased_size = 1;
  for (const PhasedAxis& axis : axes) phased_size *= 1.0 * axis.stride * axis.taps();
  require(phased_size <= static_cast<double>((1 << 12) + 16 * shape[2] * shape[3] * shape[4]),
          "its strides, dilations or pads are far larger than its kernel");
  // With one input channel in each group, scales along axis 0 are also scales of output channels.
  const bool by_group = shape[0] == groups && weights.axis == 0;
  Factors factors = choose_factors(
      lowering, input, weights, by_group ? 0 : 1, weights.stored.size() / filters,
      [&](const Tensor& stored) { return phased_weights(stored.reshaped(shape), groups, axes); },
      formatted("\n{} {} {}", planes.shift, rows.shift, columns.shift));
  ConvolutionForm form{.block = {planes.stride, rows.stride, columns.stride},
                       .crop = {planes.crop, rows.crop, columns.crop}};
  if (output.size() == 5) {
    form.unfolded = {factors.input, {.kernel = {1, planes.taps()}, .pad = {0, -planes.first}}};
    factors.input = unfold_depth(lowering.flow(), factors.input, form.unfolded->second,
                                 ceil_div(output[2] + planes.crop, planes.stride), groups);
  }
  Convolution convolution{.window = {.kernel = {rows.taps(), columns.taps()}, .pad = {-rows.first, -columns.first}},
                          .groups = static_cast<int>(groups),
                          .weights = factors.weights,
                          .weight_scales = cycled(factors.scales, filters, by_group ? shape[1] : 1),
                          .bias = read_bias(lowering, filters)};
  lowering.define(add_convolution(lowering, factors, std::move(convolution), form, output));
}

void lower_matmul(Lowering& lowering) {
  const Operand input = lowering.real(0);
  const std::optional<StoredConstant> weights = lowering.weights(1);
  lowering.define(weights && weights->stored.shape().size() == 2
                      ? multiply(lowering, input, constant_weights(lowering), 1)
                      : multiply_matrices(lowering.flow(), input, lowering.real(1), lowering.float_type()));
}

/// The factors and the addend become steps of their own, which fusion folds into the scales and the bias.
void lower_gemm(Lowering& lowering) {
  const Node& node = lowering.node();
  Flow& flow = lowering.flow();
  const DataType type = lowering.float_type();
  Operand input = lowering.real(0);
  require(input.shape.size() == 2, "its input is not a matrix");
  if (node.integer("transA", 0) != 0) input = flow.permute(input, {1, 0});
  Operand result = multiply(lowering, input, constant_weights(lowering), node.integer("transB", 0) != 0 ? 0 : 1);
  if (const float alpha = node.attribute("alpha", 1.0F); alpha != 1) {
    result = flow.combine(Elementwise::Op::Mul, result, flow.scalar(alpha), type);
  }
  if (const float beta = node.attribute("beta", 1.0F); node.has_input(2) && beta != 0) {
    Operand addend = lowering.real(2);
    require(broadcast_shape(addend.shape, result.shape).has_value(), "its third input does not broadcast");
    if (beta != 1) addend = flow.combine(Elementwise::Op::Mul, addend, flow.scalar(beta), type);
    result = flow.combine(Elementwise::Op::Add, result, addend, type);
  }
  lowering.define(result);
}

constexpr std::array kWeightedRules{
    Rule{"Conv", lower_conv},
    Rule{"ConvTranspose", lower_conv_transpose},
    Rule{"Gemm", lower_gemm},
    Rule{"MatMul", lower_matmul},
};

}  // namespace

Operand multiply(Lowering& lowering, const Operand& input, const StoredConstant& weights, int output_axis) {
  const Shape& shape = weights.stored.shape();
  require(shape.size() == 2, "its weights {} are not a matrix", shape_text(shape));
  const std::int64_t channels = shape[output_axis];
  const std::int64_t terms = shape[1 - output_axis];
  require(!input.shape.empty() && input.shape.back() == terms, "its weights {} do not suit its input {}",
          shape_text(shape), shape_text(input.shape));

  const Factors factors = choose_factors(lowering, input, weights, output_axis, terms, [&](const Tensor& stored) {
    return (output_axis == 0 ? stored : transposed(stored, {1, 0})).reshaped({channels, terms, 1, 1});
  });
  Sizes output = input.shape;
  output.back() = channels;
  Convolution convolution{.weights = factors.weights,
                          .weight_scales = cycled(factors.scales, channels),
                          .bias = std::vector<float>(channels)};
  return add_convolution(lowering, factors, std::move(convolution), {.matrix = true}, output);
}

std::span<const Rule> weighted_rules() { return kWeightedRules; }

}  // namespace octile::compiler
