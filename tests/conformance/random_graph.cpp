#include "conformance/random_graph.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "core/tensors.h"
#include "graph/onnx_io.h"
#include "support/model_builder.h"

namespace octile::testing {
namespace {

/// A tensor of shape N x channels x height x width.
struct Image {
  std::string name;
  std::int64_t channels;
  std::int64_t height;
  std::int64_t width;
};

// Draws are separate statements or sit in braces, because compilers order a call's arguments differently.
class Generator {
 public:
  Generator(std::uint32_t seed, Numbers numbers) : random_(seed), builder_(17, seed), numbers_(numbers) {}

  Model generate() {
    static constexpr std::array kMoves{
        &Generator::conv,       &Generator::conv,   &Generator::conv,     &Generator::conv_transpose,
        &Generator::activation, &Generator::affine, &Generator::residual, &Generator::excite,
        &Generator::pool,       &Generator::concat, &Generator::split,    &Generator::slice,
        &Generator::pad,        &Generator::resize, &Generator::shuffle,  &Generator::channels_last};
    remember(builder_.input("x", {-1, one_of({1, 3, 4, 16, 20}), between(5, 14), between(5, 14)}));
    remember(conv(images_.back()));
    for (std::int64_t steps = between(3, 10); steps > 0; --steps) {
      const Image x = chance(5) ? any_image() : images_.back();
      remember((this->*kMoves[between(0, kMoves.size() - 1)])(x));
    }
    std::vector<std::string> outputs{images_.back().name};
    if (chance(2)) outputs.push_back(classifier(any_image()));
    if (chance(3)) outputs.push_back(builder_.add("Identity", {any_image().name}));
    return builder_.finish(outputs);
  }

 private:
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random_() % (high - low + 1));
  }
  bool chance(std::int64_t one_in) { return between(1, one_in) == 1; }
  template <typename T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }
  Image any_image() { return images_[between(1, std::ssize(images_) - 1)]; }

  void remember(const std::string& tensor) {
    Model model = builder_.finish({tensor});
    infer_shapes(model);
    const Shape& shape = model.graph.spec(tensor)->shape;
    images_.push_back({maybe_quantized(tensor), shape.at(1), shape.at(2), shape.at(3)});
  }

  /// Steps differ from one another, so that no result lies exactly on a rounding tie.
  std::string maybe_quantized(const std::string& tensor) {
    if (numbers_ == Numbers::Float || chance(5)) return tensor;
    const float step = 0.01F + 1.37e-6F * static_cast<float>(between(0, 15000));
    const bool is_signed = chance(2);
    const auto zero_point = static_cast<int>(chance(2) ? 0 : between(20, 200) - (is_signed ? 128 : 0));
    return builder_.quantize_dequantize(tensor, step, is_signed ? DataType::Int8 : DataType::UInt8, zero_point);
  }

  std::string weights(const Shape& shape, std::int64_t axis) {
    if (numbers_ == Numbers::Quantized && !chance(6)) return builder_.quantized_weights(shape, axis);
    const float bound = std::sqrt(3.0F * static_cast<float>(shape[axis]) / static_cast<float>(element_count(shape)));
    return builder_.random_constant(shape, -bound, bound);
  }

  std::string maybe_bias(std::int64_t channels) {
    return chance(4) ? "" : builder_.random_constant({channels}, -0.3F, 0.3F);
  }

  std::string conv_to(const Image& x, std::int64_t channels, std::int64_t kernel) {
    return builder_.add("Conv", {x.name, weights({channels, x.channels, kernel, kernel}, 0), maybe_bias(channels)},
                        {{"pads", Ints(4, kernel / 2)}});
  }

  std::string conv(const Image& x) {
    const std::int64_t groups = chance(4) ? x.channels : (x.channels % 2 == 0 && chance(4) ? 2 : 1);
    const std::int64_t channels = groups * (groups > 2 ? one_of({1, 1, 2}) : one_of({1, 3, 8, 16, 17, 32}));
    const Ints kernel = chance(2) ? Ints(2, one_of({1, 3})) : Ints{between(1, 5), between(1, 5)};
    Attributes attributes{{"group", groups}, {"strides", chance(3) ? Ints{between(1, 2), between(1, 3)} : Ints{1, 1}}};
    if (chance(5)) {
      attributes["auto_pad"] = one_of({"SAME_UPPER", "SAME_LOWER"});
      attributes.erase("strides");  // The oracle crops where a stride beyond the kernel makes the padding negative.
    } else {
      const std::int64_t dilation = chance(5) ? 2 : 1;
      const Ints reach{(kernel[0] - 1) * dilation, (kernel[1] - 1) * dilation};
      const Ints before{between(0, reach[0]), reach[1] / 2};
      const bool unpadded = chance(4) && x.height > reach[0] && x.width > reach[1];
      attributes["dilations"] = Ints(2, dilation);
      if (!unpadded) attributes["pads"] = Ints{before[0], before[1], reach[0] - before[0], reach[1] - before[1]};
    }
    const Shape shape{channels, x.channels / groups, kernel[0], kernel[1]};
    Image y{.name = builder_.add("Conv", {x.name, weights(shape, 0), maybe_bias(channels)}, attributes),
            .channels = channels};
    if (chance(3)) y.name = affine(y);
    return chance(2) ? activation(y) : y.name;
  }

  std::string conv_transpose(const Image& x) {
    const std::int64_t groups = x.channels % 2 == 0 && chance(3) ? 2 : 1;
    const std::int64_t stride = x.height * x.width > 150 ? 1 : between(1, 3);
    const std::int64_t kernel = between(2, 4);
    const std::int64_t each = one_of({2, 5, 16});
    const std::int64_t pad = between(0, (kernel - 1) / 2);
    const Attributes attributes{{"group", groups},
                                {"strides", Ints(2, stride)},
                                {"pads", Ints(4, pad)},
                                {"output_padding", Ints{between(0, stride - 1), 0}}};
    const Image y{.name = builder_.add(
                      "ConvTranspose",
                      {x.name, weights({x.channels, each, kernel, kernel}, 1), maybe_bias(each * groups)}, attributes),
                  .channels = each * groups};
    return chance(2) ? affine(y) : y.name;
  }

  std::string activation(const Image& x) {
    switch (between(0, 6)) {
      case 0:
        return builder_.add("Clip",
                            {x.name, builder_.scalar(one_of({0.0F, -0.4F})), builder_.scalar(one_of({0.7F, 6.0F}))});
      case 1: return builder_.add("Mul", {x.name, builder_.add("Sigmoid", {x.name})});
      case 2: return builder_.add("PRelu", {x.name, builder_.random_constant({x.channels, 1, 1})});
      case 3:
      case 4: return builder_.add("Relu", {x.name});
      // Softsign has no kernel, so it cuts the program in two.
      default:
        return builder_.add(
            one_of({"LeakyRelu", "HardSwish", "HardSigmoid", "Tanh", "Abs", "Neg", "Softsign", "Dropout"}), {x.name});
    }
  }

  std::string affine(const Image& x) {
    const auto positive = [&](const Shape& shape) { return builder_.random_constant(shape, 0.6F, 1.4F); };
    if (chance(2)) {
      const Shape flat{x.channels};
      return builder_.add("BatchNormalization", {x.name, builder_.random_constant(flat), builder_.random_constant(flat),
                                                 builder_.random_constant(flat), positive(flat)});
    }
    const std::string op = one_of({"Add", "Sub", "Mul", "Div"});
    const std::string operand = positive(one_of<Shape>({{}, {x.channels, 1, 1}, {1, x.channels, 1, 1}}));
    return op != "Div" && chance(2) ? builder_.add(op, {operand, x.name}) : builder_.add(op, {x.name, operand});
  }

  std::string residual(const Image& x) {
    const std::string branch = conv_to(x, x.channels, one_of({1, 3}));
    const std::string op = one_of({"Add", "Add", "Add", "Sub", "Max"});
    const std::string other = chance(2) ? branch : maybe_quantized(builder_.add("Relu", {branch}));
    const Image sum{.name = chance(2) ? builder_.add(op, {x.name, other}) : builder_.add(op, {other, x.name}),
                    .channels = x.channels};
    return chance(2) ? activation(sum) : sum.name;
  }

  std::string excite(const Image& x) {
    const std::string mean = chance(2) ? builder_.add("GlobalAveragePool", {x.name})
                                       : builder_.add("ReduceMean", {x.name}, {{"axes", Ints{2, 3}}});
    const std::string gate = conv_to({.name = maybe_quantized(mean), .channels = x.channels}, x.channels, 1);
    return builder_.add("Mul", {x.name, builder_.add("Sigmoid", {gate})});
  }

  std::string pool(const Image& x) {
    const std::int64_t kernel = std::min({between(2, 3), x.height, x.width});
    const std::int64_t stride = std::min(between(1, 2), kernel);
    Attributes attributes{{"kernel_shape", Ints(2, kernel)},
                          {"strides", Ints(2, stride)},
                          {"pads", Ints(4, between(0, (kernel - 1) / 2))}};
    const bool average = chance(2);
    attributes[average && chance(2) ? "count_include_pad" : "ceil_mode"] = std::int64_t{chance(2)};
    return builder_.add(average ? "AveragePool" : "MaxPool", {x.name}, attributes);
  }

  std::string concat(const Image& x) {
    std::vector<std::string> parts{x.name, maybe_quantized(conv_to(x, one_of({3, 16}), 1))};
    const Image earlier = any_image();
    if (earlier.height == x.height && earlier.width == x.width) parts.insert(parts.begin(), earlier.name);
    return builder_.add("Concat", parts, {{"axis", std::int64_t{1}}});
  }

  std::string split(const Image& x) {
    if (x.channels < 2) return x.name;
    const std::int64_t first = between(1, x.channels - 1);
    const auto parts = builder_.add_with_outputs("Split", {x.name, builder_.integers({first, x.channels - first})}, 2,
                                                 {{"axis", std::int64_t{1}}});
    return builder_.add("Concat", {conv_to({.name = parts[1], .channels = x.channels - first}, 8, 3), parts[0]},
                        {{"axis", std::int64_t{-3}}});
  }

  std::string slice(const Image& x) {
    const std::int64_t axis = between(1, 3);
    const std::int64_t start = between(0, (std::array{x.channels, x.height, x.width}[axis - 1] - 1) / 2);
    const std::int64_t step = one_of({1, 1, 2, -1});
    return builder_.add("Slice", {x.name, builder_.integers({step > 0 ? start : -1}), builder_.integers({step * 1000}),
                                  builder_.integers({axis}), builder_.integers({step})});
  }

  std::string pad(const Image& x) {
    const Ints amounts{0, 0, between(0, 1), between(0, 2), 0, 0, between(0, 1), between(0, 2)};
    const std::string fill = chance(4) ? builder_.scalar(0.5F) : "";
    const Image padded{.name = builder_.add("Pad", {x.name, builder_.integers(amounts), fill},
                                            {{"mode", chance(5) ? "edge" : "constant"}}),
                       .channels = x.channels};
    return chance(2) ? conv_to(padded, 8, 3) : padded.name;
  }

  std::string resize(const Image& x) {
    const float scale = x.height * x.width > 150 && std::min(x.height, x.width) > 1 ? 0.5F : one_of({1.5F, 2.0F});
    const Attributes attributes{
        {"mode", one_of({"nearest", "linear"})},
        {"coordinate_transformation_mode", one_of({"half_pixel", "asymmetric", "align_corners"})}};
    return builder_.add("Resize", {x.name, "", builder_.constant(Tensor::from<float>({4}, {1, 1, scale, scale}))},
                        attributes);
  }

  std::string shuffle(const Image& x) {
    if (x.channels % 4 == 0 && x.height * x.width < 150 && chance(2)) {
      return builder_.add("DepthToSpace", {x.name}, {{"blocksize", std::int64_t{2}}, {"mode", one_of({"DCR", "CRD"})}});
    }
    if (x.channels % 2 != 0) return builder_.add("Transpose", {x.name}, {{"perm", Ints{0, 1, 3, 2}}});
    const std::string pairs =
        builder_.add("Reshape", {x.name, builder_.integers({0, 2, x.channels / 2, x.height, x.width})});
    const std::string mixed = builder_.add("Transpose", {pairs}, {{"perm", Ints{0, 2, 1, 3, 4}}});
    return builder_.add("Reshape", {mixed, builder_.add("Shape", {x.name})});
  }

  std::string channels_last(const Image& x) {
    std::string y = builder_.add("Transpose", {x.name}, {{"perm", Ints{0, 2, 3, 1}}});
    const std::int64_t channels = chance(2) ? x.channels : one_of({5, 16});
    if (channels != x.channels) y = builder_.add("MatMul", {y, weights({x.channels, channels}, 1)});
    y = maybe_quantized(builder_.add("Add", {y, builder_.random_constant({channels})}));
    y = builder_.add(one_of({"Relu", "Softmax", "Tanh"}), {y});
    return builder_.add("Transpose", {y}, {{"perm", Ints{0, 3, 1, 2}}});
  }

  std::string classifier(const Image& x) {
    const bool pooled = x.channels * x.height * x.width > 600 || chance(2);
    const std::int64_t features = pooled ? x.channels : x.channels * x.height * x.width;
    const std::string flat =
        builder_.add("Flatten", {pooled ? maybe_quantized(builder_.add("GlobalMaxPool", {x.name})) : x.name});
    if (chance(2)) return builder_.add("MatMul", {flat, weights({features, 10}, 1)});
    return builder_.add("Gemm", {flat, weights({10, features}, 0), maybe_bias(10)},
                        {{"transB", std::int64_t{1}}, {"alpha", one_of({1.0F, 0.5F})}});
  }

  std::mt19937 random_;
  ModelBuilder builder_;
  Numbers numbers_;
  std::vector<Image> images_;
};

}  // namespace

Model random_graph(std::uint32_t seed, Numbers numbers) {
  Model model = Generator(seed, numbers).generate();
  infer_shapes(model);
  for (TensorSpec& output : model.graph.outputs) output = *model.graph.spec(output.name);
  return model;
}

}  // namespace octile::testing
