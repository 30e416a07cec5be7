// 3-D operators, and instance and group normalization.

#include <algorithm>

#include "engine/session/suite.h"

namespace octile::testing {
namespace {

using Int = std::int64_t;
using namespace std::string_literals;

constexpr std::array kFloatAndInt8{Quantization::None, Quantization::Everywhere};

std::string instance_norm(Net& net, const std::string& x, Int channels) {
  return net.add("InstanceNormalization",
                 {x, net.random_constant({channels}, 0.5F, 1), net.random_constant({channels})});
}

/// As PyTorch exports it.
std::string group_norm(Net& net, const std::string& x, Int channels, Int groups) {
  const std::string normalized = instance_norm(net, net.reshape(x, {0, groups, -1}), groups);
  const std::string image = net.add("Reshape", {normalized, net.add("Shape", {x})});
  return net.add(
      "Add", {net.add("Mul", {image, net.random_constant({channels, 1, 1})}), net.random_constant({channels, 1, 1})});
}

TEST_P(OnDevice, RunsConvolutionsOfVolumes) {
  for (const Quantization quantization : kFloatAndInt8) {
    for (const Int batch : {1, 2}) {
      Net net(quantization);
      const std::string x = net.input("x", {batch, 6, 5, 4, 7});
      const std::string shifted = net.quantize_dequantize(x, 0.0191F, DataType::UInt8, 101);
      const Attributes same{{"pads", Ints(6, 1)}};
      check(net.finish({
          net.add("Relu", {net.add("Add", {net.weighted("Conv", x, {6, 6, 3, 3, 3}, same), x})}),
          net.add("Conv", {shifted, net.weights({5, 6, 3, 3, 3})}, same),
          net.weighted("Conv", x, {9, 2, 2, 3, 2},
                       {{"group", Int{3}}, {"dilations", Ints{3, 1, 2}}, {"pads", Ints{0, 1, 2, 2, 0, 1}}}),
          net.weighted("Conv", x, {5, 6, 4, 2, 1}, {{"auto_pad", "SAME_UPPER"s}, {"strides", Ints{2, 1, 3}}}),
          net.weighted("Conv", x, {6, 1, 3, 1, 1}, {{"group", Int{6}}, {"auto_pad", "SAME_LOWER"s}}),
          net.weighted("Conv", x, {7, 6, 1, 3, 3}),
          net.weighted("Conv", x, {7, 6, 1, 1, 1}, {{"strides", Ints{2, 2, 2}}}),
          net.weighted("Conv", x, {3, 6, 5, 4, 7}),
          net.weighted("Conv", net.input("scan", {batch, 1, 6, 5, 5}), {8, 1, 3, 3, 3}, same),
      }));
    }
  }
}

TEST_P(OnDevice, RunsTransposedConvolutionsOfVolumes) {
  for (const Quantization quantization : kFloatAndInt8) {
    Net net(quantization);
    const std::string x = net.input("x", {2, 6, 3, 4, 2});
    const auto up = [&](const Shape& weights, const Attributes& attributes) {
      return net.weighted("ConvTranspose", x, weights, attributes);
    };
    check(net.finish({
        net.add("Relu", {up({6, 5, 2, 2, 2}, {{"strides", Ints{2, 2, 2}}})}),
        up({6, 4, 3, 3, 3}, {{"strides", Ints{2, 2, 2}}, {"pads", Ints(6, 1)}, {"output_padding", Ints{1, 0, 1}}}),
        up({6, 2, 4, 1, 2}, {{"strides", Ints{3, 1, 1}}, {"group", Int{3}}, {"pads", Ints{2, 0, 0, 1, 0, 1}}}),
        up({6, 3, 2, 3, 1}, {{"dilations", Ints{2, 1, 1}}}),
        up({6, 3, 3, 3, 3}, {{"strides", Ints{2, 1, 2}}, {"auto_pad", "SAME_UPPER"s}}),
    }));
  }
}

TEST_P(OnDevice, PoolsAndResizesVolumes) {
  for (const Quantization quantization : kFloatAndInt8) {
    Net net(quantization);
    const std::string x = net.carry(net.input("x", {2, 5, 7, 6, 5}));
    const auto pool = [&](const char* op, const Ints& kernel, Attributes attributes) {
      attributes["kernel_shape"] = kernel;
      return net.add(op, {x}, attributes);
    };
    const auto resize = [&](const std::string& mode, const std::vector<float>& scales) {
      return net.add("Resize", {x, "", net.constant(Tensor::from({5}, scales))}, {{"mode", mode}});
    };
    check(net.finish({
        pool("MaxPool", {2, 2, 2}, {{"strides", Ints{2, 2, 2}}}),
        pool("MaxPool", {3, 1, 2}, {{"strides", Ints{3, 1, 2}}, {"ceil_mode", Int{1}}}),
        pool("MaxPool", {2, 3, 3}, {{"dilations", Ints{2, 1, 1}}, {"pads", Ints{1, 1, 0, 0, 1, 2}}}),
        pool("MaxPool", {1, 3, 3}, {{"strides", Ints{1, 2, 2}}}),
        pool("AveragePool", {3, 3, 3}, {{"pads", Ints(6, 1)}}),
        pool("AveragePool", {3, 2, 3}, {{"pads", Ints{2, 0, 1, 1, 1, 0}}, {"count_include_pad", Int{1}}}),
        net.add("GlobalAveragePool", {x}),
        net.add("GlobalMaxPool", {x}),
        resize("nearest", {1, 1, 2, 2, 2}),
        resize("nearest", {1, 1, 0.5F, 1, 1}),
        resize("linear", {1, 1, 2, 2, 3}),
        resize("linear", {1, 1, 3, 0.5F, 1}),
    }));
  }
}

TEST_P(OnDevice, NormalizesInstancesAndGroups) {
  for (const Quantization quantization : kFloatAndInt8) {
    Net net(quantization, 21);
    const std::string x = net.input("x", {2, 12, 30, 31});
    const std::string y = net.layer(x, 12, 12, 1);
    const std::string given = net.input("given", {12});
    check(net.finish({
        net.add("LeakyRelu", {instance_norm(net, y, 12)}),
        group_norm(net, y, 12, 3),
        group_norm(net, net.carry(x), 12, 1),
        instance_norm(net, net.reshape(x, {4, 6, -1}), 6),
        instance_norm(net, net.reshape(x, {2, 24, -1}), 24),
        instance_norm(net, net.input("volume", {2, 3, 4, 5, 6}), 3),
        net.add("InstanceNormalization", {x, given, net.add("Neg", {given})}),
        net.add("GroupNormalization", {y, net.random_constant({12}), net.random_constant({12})},
                {{"num_groups", Int{4}}, {"epsilon", 0.01F}}),
    }));
  }
}

TEST(Compiler, MakesThreeStepsOfAGroupNormalizationWithItsActivationAndRounding) {
  Net net(Quantization::WeightedOnly);
  const std::string y = group_norm(net, net.layer(net.input("x", {2, 16, 9, 9}), 16, 32, 3), 32, 4);
  Mocked mocked(net.finish({net.layer(net.add("Mul", {y, net.add("Sigmoid", {y})}), 32, 16, 3)}));
  const std::vector<LayerReport> layers = mocked.layers();
  const std::vector<Step>& steps = mocked.device->programs.at(0).steps;
  ASSERT_EQ(steps.size(), 7U) << listing(layers);  // With the input's rounding and the output's order.
  EXPECT_TRUE(std::holds_alternative<Moments>(steps[2].operation));
  EXPECT_EQ(steps[4].outputs[0].type, DataType::Int8);
}

TEST(Compiler, KeepsTheChannelsOfAVolumeLastFromLayerToLayer) {
  Net net(Quantization::WeightedOnly);
  std::string x = net.input("x", {1, 16, 4, 6, 6});
  for (int layer = 0; layer < 3; ++layer) {
    x = net.weighted("Conv", x, {16, 16, 3, 3, 3}, {{"pads", Ints(6, 1)}});
    x = net.add("Relu", {instance_norm(net, x, 16)});
  }
  Mocked mocked(net.finish({x}));
  const std::vector<LayerReport> layers = mocked.layers();
  const std::vector<Step>& steps = mocked.device->programs.at(0).steps;
  const auto convolves = [](const Step& step) { return std::holds_alternative<Convolution>(step.operation); };
  const auto first = std::ranges::find_if(steps, convolves);
  EXPECT_EQ(std::ranges::count_if(steps, convolves), 3);
  for (auto step = first; step + 1 < steps.end(); ++step) {
    if (!is_plain_copy(*step)) continue;
    EXPECT_EQ(step->outputs[0].type, DataType::Int8) << listing(layers);
    EXPECT_NE(step->outputs[0].strides.back(), 1) << listing(layers);
  }
}

}  // namespace
}  // namespace octile::testing
