// Each native operator in its awkward forms, in float and quantized. One model holds many cases, each an output.

#include <functional>
#include <random>

#include "core/tensors.h"
#include "engine/session/suite.h"

namespace octile::testing {
namespace {

using Names = std::vector<std::string>;
using Int = std::int64_t;
using namespace std::string_literals;

constexpr std::array kFloatAndInt8{Quantization::None, Quantization::Everywhere};

std::string slice(Net& net, const std::string& x, Int axis, Int start, Int end, Int step = 1) {
  return net.add("Slice", {x, net.integers({start}), net.integers({end}), net.integers({axis}), net.integers({step})});
}

TEST_P(OnDevice, RunsConvolutions) {
  for (const Quantization quantization : kFloatAndInt8) {
    Net net(quantization);
    const std::string x = net.input("x", {2, 6, 9, 7});
    const std::string line = net.input("line", {2, 5, 11});
    check(net.finish({
        net.weighted("Conv", x, {9, 2, 3, 2},
                     {{"group", Int{3}}, {"dilations", Ints{2, 1}}, {"pads", Ints{0, 1, 2, 0}}}),
        net.weighted("Conv", x, {5, 6, 4, 2}, {{"auto_pad", "SAME_UPPER"s}, {"strides", Ints{2, 1}}}),
        net.weighted("Conv", x, {5, 6, 2, 2}, {{"auto_pad", "SAME_LOWER"s}}),
        net.weighted("Conv", x, {12, 1, 3, 3}, {{"group", Int{6}}, {"auto_pad", "VALID"s}}),
        net.add("Relu", {net.weighted("Conv", line, {7, 5, 3}, {{"strides", Ints{2}}, {"pads", Ints{2, 1}}})}),
        net.add("PRelu", {net.layer(x, 6, 4, 1), net.random_constant({4, 1, 1}, -1, 2)}),
    }));
  }
}

TEST_P(OnDevice, RunsTransposedConvolutions) {
  const Attribute twice = Ints{2, 2};
  for (const Quantization quantization : kFloatAndInt8) {
    Net net(quantization);
    const std::string x = net.input("x", {2, 6, 4, 5});
    const auto up = [&](const Shape& shape, Attributes attributes) {
      return net.weighted("ConvTranspose", x, shape, std::move(attributes));
    };
    check(net.finish({
        up({6, 6, 3, 3}, {}),
        up({6, 12, 4, 4}, {{"strides", twice}, {"pads", Ints(4, 1)}}),
        up({6, 5, 3, 3}, {{"strides", twice}, {"pads", Ints(4, 1)}, {"output_padding", Ints{1, 1}}}),
        up({6, 2, 5, 2}, {{"strides", Ints{3, 2}}, {"group", Int{2}}, {"pads", Ints{4, 0, 1, 1}}}),
        up({6, 3, 3, 2}, {{"strides", Ints{2, 3}}, {"dilations", twice}}),
        up({6, 3, 1, 1}, {{"strides", twice}}),
        up({6, 3, 3, 3}, {{"strides", twice}, {"auto_pad", "SAME_UPPER"s}}),
        up({6, 3, 3, 3}, {{"strides", twice}, {"output_shape", Ints{8, 10}}}),
        net.add("PRelu", {up({6, 2, 2, 2}, {{"strides", twice}, {"group", Int{3}}}), net.random_constant({6, 1, 1})}),
        net.add("ConvTranspose", {net.feed(x), net.weights({6, 1, 4, 4}, 0)}, {{"strides", twice}, {"group", Int{6}}}),
        net.weighted("ConvTranspose", net.input("line", {1, 5, 6}), {5, 3, 4},
                     {{"strides", Ints{2}}, {"pads", Ints{1, 1}}}),
    }));
  }
}

TEST_P(OnDevice, RunsMatrixProducts) {
  for (const Quantization quantization : kFloatAndInt8) {
    Net net(quantization);
    const std::string rows = net.feed(net.input("rows", {5, 7}));
    const std::string tokens = net.input("tokens", {2, 3, 20});
    const std::string hidden =
        net.add("Add", {net.random_constant({20}), net.add("MatMul", {net.feed(tokens), net.weights({20, 20}, 1)})});
    check(net.finish({
        net.add("Gemm", {rows, net.weights({7, 3}, 1), net.random_constant({1, 3})},
                {{"alpha", -0.7F}, {"beta", 2.0F}}),
        net.add("Gemm", {rows, net.weights({4, 5}, 0), net.random_constant({7, 1})},
                {{"transA", Int{1}}, {"transB", Int{1}}}),
        net.add("Gemm", {rows, net.weights({7, 7}, 1), rows}),
        net.add("MatMul", {rows, net.transpose(net.weights({6, 7}, 0), {1, 0})}),
        net.add("MatMul", {net.feed(net.input("vector", {9})), net.weights({9, 2}, 1)}),
        net.add("Add", {hidden, tokens}),
    }));
  }
}

TEST_P(OnDevice, RunsPoolsAndReductions) {
  const Attribute three = Ints{3, 3};
  const Attribute twice = Ints{2, 2};
  const Attribute yes = Int{1};
  for (const Quantization quantization : kFloatAndInt8) {
    Net net(quantization);
    const std::string x = net.carry(net.input("x", {2, 5, 8, 7}));
    const std::string line = net.carry(net.input("line", {2, 3, 10}));
    check(net.finish({
        net.add("MaxPool", {x}, {{"kernel_shape", three}, {"strides", twice}, {"ceil_mode", yes}}),
        net.add("MaxPool", {x}, {{"kernel_shape", twice}, {"dilations", Ints{2, 3}}, {"pads", Ints{1, 0, 0, 1}}}),
        net.add("AveragePool", {x}, {{"kernel_shape", three}, {"pads", Ints(4, 1)}}),
        net.add("AveragePool", {x}, {{"kernel_shape", three}, {"pads", Ints(4, 1)}, {"count_include_pad", yes}}),
        net.add("AveragePool", {x}, {{"kernel_shape", twice}, {"auto_pad", "SAME_LOWER"s}}),
        net.add("AveragePool", {line}, {{"kernel_shape", Ints{3}}, {"strides", Ints{2}}}),
        net.add("GlobalMaxPool", {x}),
        net.add("GlobalAveragePool", {line}),
        net.add("ReduceMean", {x}, {{"axes", Ints{-1, 2}}, {"keepdims", Int{0}}}),
        net.add("ReduceMean", {x}, {{"axes", Ints{1, 2}}}),
        net.add("ReduceMax", {x}, {{"keepdims", Int{0}}}),
        net.add("ReduceSum", {x, net.integers({0, 3})}),
        net.add("Softmax", {x}, {{"axis", Int{1}}}),
    }));
  }
}

TEST_P(OnDevice, RunsCompositeOperators) {
  Net net(Quantization::None);
  const std::string x = net.add("Mul", {net.input("x", {2, 5, 4, 7}), net.scalar(300)});
  check(net.finish({
      net.add("LayerNormalization", {x, net.random_constant({7}), net.random_constant({7})}),
      net.add("LayerNormalization", {x, net.random_constant({4, 7})}, {{"axis", Int{2}}, {"epsilon", 900.0F}}),
      net.add("InstanceNormalization", {x, net.random_constant({5}), net.random_constant({5})}),
      net.add("LogSoftmax", {x}, {{"axis", Int{1}}}),
      net.add("Softplus", {x}),
      net.add("Softplus", {"x"}),
      net.add("Softsign", {x}),
      net.add("Elu", {x}),
      net.add("Elu", {"x"}, {{"alpha", 0.3F}}),
      net.add("Selu", {"x"}),
      net.add("Celu", {"x"}, {{"alpha", 2.0F}}),
  }));
}

TEST(CompositeOperators, StayBesideInt8LayersOnTheCpu) {
  Net net(Quantization::WeightedOnly);
  std::string x = net.layer(net.input("x", {1, 8, 6, 7}), 8, 16, 3);
  x = net.add("InstanceNormalization", {x, net.random_constant({16}), net.random_constant({16})});
  x = net.add("Softplus", {net.layer(net.add("Elu", {x}), 16, 16, 1)});
  Session session(net.finish({x}), {});
  for (const LayerReport& layer : session.inspect(random_feed(session.model())))
    EXPECT_FALSE(layer.fallback) << layer.name;
}

TEST_P(OnDevice, TakesNorms) {
  Net net(Quantization::None);
  // The squares of these would overflow FP16.
  const std::string x = net.add("Mul", {net.input("x", {2, 5, 4, 7}), net.scalar(300)});
  const std::string some_zero = net.add("Relu", {net.input("pairs", {40, 2})});
  check(net.finish({
      net.add("ReduceL2", {x}, {{"axes", Ints{2, 3}}}),
      net.add("ReduceL1", {x}, {{"axes", Ints{1}}, {"keepdims", Int{0}}}),
      net.add("ReduceSumSquare", {x}, {{"axes", Ints{-1, 0}}}),
      net.add("LpNormalization", {x}, {{"axis", Int{1}}}),
      net.add("LpNormalization", {some_zero}, {{"p", Int{1}}}),
  }));
}

TEST_P(OnDevice, Resizes) {
  for (const Quantization quantization : kFloatAndInt8) {
    Net net(quantization);
    const std::string x = net.carry(net.input("x", {1, 3, 6, 5}));
    const std::string scales = net.constant(Tensor::from<float>({4}, {1, 1, 0.6F, 2.5F}));
    Names outputs{net.add("Resize", {x, "", "", net.integers({1, 6, 9, 5})}, {{"mode", "linear"s}})};
    for (const char* coordinates : {"half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"}) {
      Attributes attributes{{"coordinate_transformation_mode", std::string(coordinates)}, {"mode", "linear"s}};
      outputs.push_back(net.add("Resize", {x, "", scales}, attributes));
      attributes.erase("mode");
      for (const char* rounding : {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}) {
        attributes["nearest_mode"] = std::string(rounding);
        outputs.push_back(net.add("Resize", {x, "", "", net.integers({1, 3, 3, 9})}, attributes));
      }
    }
    check(net.finish(outputs));
  }
}

TEST_P(OnDevice, RunsArithmetic) {
  for (const Quantization quantization : kFloatAndInt8) {
    Net net(quantization, 20);
    const std::string x = net.carry(net.input("x", {2, 3, 4, 5}));
    const std::string y = net.carry(net.input("y", {3, 1, 5}));
    const std::string positive = net.add("Add", {net.add("Abs", {y}), net.scalar(0.5F)});
    const auto per_channel = [&](float low) { return net.random_constant({3}, low, 2); };
    Names outputs{
        net.add("Sum", {y, x, net.input("scalar", {})}),
        net.add("Div", {x, positive}),
        net.add("Pow", {positive, x}),
        net.add("Clip", {net.add("Relu", {net.add("Neg", {x})}), net.scalar(-1), net.scalar(0.77F)}),
        net.add("Clip", {x, "", net.scalar(0.3F)}),
        net.add("PRelu", {x, net.random_constant({5}, -1, 1)}),
        net.add("PRelu", {x, y}),
        net.add("BatchNormalization", {x, per_channel(-2), per_channel(-2), per_channel(-2), per_channel(0.5F)}),
        net.add("Tanh", {"scalar"}),
        net.add("Gelu", {x}, {{"approximate", std::string("tanh")}}),
    };
    for (const char* op : {"Add", "Sub", "Mul", "Max", "Min"}) outputs.push_back(net.add(op, {y, x}));
    for (const char* op : {"Log", "Sqrt", "Reciprocal"}) outputs.push_back(net.add(op, {positive}));
    for (const char* op : {"Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Gelu", "Erf", "Exp"}) {
      outputs.push_back(net.add(op, {x}));
    }
    check(net.finish(outputs));
  }
}

TEST_P(OnDevice, MovesData) {
  for (const Quantization quantization : kFloatAndInt8) {
    Net net(quantization);
    const std::string x = net.carry(net.input("x", {2, 8, 4, 6}));
    const std::string y = net.carry(net.layer(x, 8, 12, 1));
    const std::string pads = net.integers({0, 0, 1, 2, 0, 1, 3, 0});
    check(net.finish({
        y,
        net.add("Identity", {y}),
        net.reshape(net.transpose(y, {3, 1, 0, 2}), {9, 64}),
        slice(net, slice(net, y, 1, 1, 100, 3), -1, -2, -100, -2),
        net.concat({y, x, y, net.random_constant({2, 1, 4, 6})}),
        net.add("Expand", {slice(net, y, 2, 1, 2), net.integers({2, 1, 1, 3, 1})}),
        net.add("DepthToSpace", {y}, {{"blocksize", Int{2}}}),
        net.add("DepthToSpace", {y}, {{"blocksize", Int{2}}, {"mode", "CRD"s}}),
        net.add("SpaceToDepth", {y}, {{"blocksize", Int{2}}}),
        net.add("Gather", {y, net.constant(Tensor::from<Int>({2, 2}, {5, -1, 0, 0}))}, {{"axis", Int{1}}}),
        net.add("Gather", {y, net.constant(Tensor::from<Int>({}, {-2}))}, {{"axis", Int{2}}}),
        net.add("Gather", {net.weights({4, 5}), net.input("ids", {2, 3}, DataType::Int64)}),
        net.add("Pad", {y, pads}),
        net.add("Pad", {y, pads, net.scalar(9.5F)}),
        net.add("Pad", {y, pads}, {{"mode", "reflect"s}}),
        net.add("Pad", {y, pads}, {{"mode", "edge"s}}),
    }));
  }
}

TEST_P(OnDevice, RunsForeignZeroPointsAndIntegerBiases) {
  Net net(Quantization::None);
  const auto dequantized = [&](DataType type, const Shape& shape, float low, float high, float scale, int zero_point) {
    return net.add("DequantizeLinear", {net.constant(random_tensor(type, shape, 3, low, high)), net.scalar(scale),
                                        net.constant(cast(Tensor::from<int>({}, {zero_point}), type))});
  };
  const std::string x = net.quantize_dequantize(net.input("x", {1, 8, 5, 5}), 0.017F, DataType::UInt8, 119);
  const auto conv = [&](const std::string& weights) {
    const std::string bias = dequantized(DataType::Int32, {6}, -9000, 9000, 0.017F * 0.002F, 0);
    return net.quantize_dequantize(net.add("Conv", {x, weights, bias}, {{"pads", Ints(4, 1)}}), 0.031F, DataType::Int8,
                                   -37);
  };
  const Model model = net.finish({conv(dequantized(DataType::UInt8, {6, 8, 3, 3}, 0, 255, 0.002F, 128)),
                                  conv(dequantized(DataType::Int8, {6, 8, 3, 3}, -100, 127, 0.002F, 9)),
                                  conv(dequantized(DataType::UInt8, {6, 8, 3, 3}, 0, 255, 0.002F, 101))});
  check(model);

  std::vector<LayerReport> layers = open(model).inspect(random_feed(model));
  std::erase_if(layers, [](const LayerReport& layer) { return layer.multiply_adds == 0; });
  ASSERT_EQ(layers.size(), 3U);
  EXPECT_NEAR(int8_mac_share(layers), 2.0 / 3, 1e-9);
  EXPECT_TRUE(contains(layers[2].reason, "zero point do not fit INT8")) << listing(layers);
}

TEST_P(OnDevice, KeepsPlainIntegersAsTheyAre) {
  Net net(Quantization::None);
  const auto level = [&](std::uint8_t value) { return net.constant(Tensor::from<std::uint8_t>({}, {value})); };
  const std::string bytes = net.input("bytes", {1, 3, 6, 6}, DataType::UInt8);
  const std::string rounded = net.add("QuantizeLinear", {net.input("x", {1, 3, 6, 6}), net.scalar(0.0213F), level(90)});
  const std::string joined = net.max_pool(net.concat({net.add("Clip", {rounded, level(70), level(133)}), bytes}), 3, 2);
  const std::string reinterpreted = net.add("DequantizeLinear", {rounded, net.scalar(0.5F), level(7)});
  check(net.finish({joined, net.add("Pad", {rounded, net.integers({0, 0, 0, 1, 0, 0, 0, 0}), level(3)}),
                    net.add("Relu", {reinterpreted}), net.add("Cast", {joined}, {{"to", Int{1}}})},
                   DataType::Unknown));
}

TEST_P(OnDevice, RunsHalfPrecisionModels) {
  Net net(Quantization::None, 19);
  const auto half = [&](const Tensor& value) { return net.constant(cast(value, DataType::Float16)); };
  const std::string x = net.add("Cast", {net.input("x", {1, 3, 6, 6})}, {{"to", Int{10}}});
  const std::string y = net.add("Conv", {x, half(random_tensor(DataType::Float32, {8, 3, 3, 3}, 1))});
  const std::string sum = net.add("Add", {net.add("Relu", {y}), net.input("addend", {1, 8, 4, 4}, DataType::Float16)});
  check(net.finish({sum, net.add("Cast", {net.add("Sigmoid", {sum})}, {{"to", Int{1}}})}, DataType::Unknown));
}

TEST_P(OnDevice, KeepsTheSquaresOfALayerNormFromOverflowing) {
  Net net(Quantization::None);
  const Attributes last{{"axes", Ints{-1}}};
  const std::string x = net.add("Mul", {net.input("x", {3, 64}), net.scalar(400)});
  const std::string centered = net.add("Sub", {x, net.add("ReduceMean", {x}, last)});
  const auto normalized = [&](const std::string& squares) {
    return net.add(
        "Div",
        {centered, net.add("Sqrt", {net.add("Add", {net.add("ReduceMean", {squares}, last), net.scalar(1e-5F)})})});
  };
  check(net.finish(
      {normalized(net.add("Pow", {centered, net.scalar(2)})), normalized(net.add("Mul", {centered, centered}))}));
}

/// Grows a graph of images that share tensors, so that views, homes and formats meet in ways that nobody planned.
class Tangle {
 public:
  Tangle(Quantization quantization, std::uint32_t seed)
      : net_(quantization, 17, seed), random_(seed), batch_(1 + seed % 2) {
    images_.push_back({net_.input("x", {batch_, 4, kSize, kSize}), 4});
    for (int i = 0; i < 14; ++i) images_.push_back(grow(pick()));
  }

  Model finish() {
    const Image other = images_[below(std::ssize(images_) - 2)];
    return net_.finish({images_.back().name, images_[images_.size() - 2].name, net_.add("Flatten", {other.name})});
  }

 private:
  static constexpr Int kSize = 4;
  struct Image {
    std::string name;
    Int channels = 0;
  };

  Int below(Int bound) { return static_cast<Int>(random_() % bound); }
  Image pick() { return images_[images_.size() - 1 - below(std::min<Int>(std::ssize(images_), 4))]; }
  Image convolve(const Image& x, Int channels) {
    return {net_.layer(x.name, x.channels, channels, 1 + 2 * below(2)), channels};
  }

  Image grow(const Image& x) {
    const Image y = pick();
    const Int start = below(x.channels);
    const Int step = 1 + below(2);
    const Int half = x.channels / 2;
    switch (below(11)) {
      case 0: return {net_.concat({x.name, y.name}), x.channels + y.channels};
      case 1: return {slice(net_, x.name, 1, start, x.channels, step), ceil_div(x.channels - start, step)};
      case 2: return {net_.transpose(x.name, x.channels == kSize ? Ints{0, 3, 1, 2} : Ints{0, 1, 3, 2}), x.channels};
      case 3: return {net_.add("Add", {convolve(y, x.channels).name, x.name}), x.channels};
      case 4: return {net_.add(below(2) == 0 ? "Relu" : "Tanh", {x.name}), x.channels};
      case 5: return {net_.max_pool(x.name, 3, 1), x.channels};
      case 6: return {net_.carry(x.name), x.channels};
      case 7: return {net_.upsample(slice(net_, slice(net_, x.name, 2, 1, 3), 3, 0, kSize, 2)), x.channels};
      case 8:
        if (x.channels % 2 != 0) return convolve(x, 16);
        return {net_.reshape(net_.transpose(net_.reshape(x.name, {batch_, 2, half, -1}), {0, 2, 1, 3}),
                             {batch_, -1, kSize, kSize}),
                x.channels};
      case 9:
        if (half == 0) return convolve(x, 32);
        return {net_.concat({slice(net_, x.name, 1, 0, half), slice(net_, x.name, 1, half, x.channels), y.name}),
                x.channels + y.channels};
      default: return convolve(x, 3 + below(18));
    }
  }

  Net net_;
  std::mt19937 random_;
  Int batch_;
  std::vector<Image> images_;
};

TEST_P(OnDevice, RunsRandomTangles) {
  for (std::uint32_t seed = 1; seed <= 40 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    check(Tangle(seed % 4 == 0 ? Quantization::None : Quantization::Everywhere, seed).finish());
  }
}

}  // namespace
}  // namespace octile::testing
