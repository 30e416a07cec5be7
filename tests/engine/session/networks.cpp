#include "engine/session/networks.h"

#include <cmath>

#include "core/tensors.h"

namespace octile::testing {
namespace {

/// One scale serves every tensor. The networks pool odd numbers of pixels, so that no mean falls on a tie.
constexpr float kScale = 0.0237F;

std::string classifier(Net& net, const std::string& x, std::int64_t channels) {
  const std::string pooled = net.add("Flatten", {net.add("GlobalAveragePool", {net.carry(x)})});
  return net.weighted("Gemm", pooled, {10, channels}, {{"transB", std::int64_t{1}}});
}

std::string silu_layer(Net& net, const std::string& x, std::int64_t in, std::int64_t out, std::int64_t kernel,
                       std::int64_t stride = 1) {
  const std::string y = net.layer(x, in, out, kernel, stride);
  return net.add("Mul", {y, net.add("Sigmoid", {y})});
}

std::string bottleneck(Net& net, const std::string& x) {
  return net.add("Add", {net.carry(x), silu_layer(net, silu_layer(net, x, 16, 16, 1), 16, 16, 3)});
}

}  // namespace

std::string Net::feed(const std::string& x) {
  return quantization_ == Quantization::None ? x : quantize_dequantize(x, kScale);
}

std::string Net::weights(const Shape& shape, std::int64_t output_axis) {
  if (quantization_ != Quantization::None) return quantized_weights(shape, output_axis);
  const float bound =
      std::sqrt(3.0F * static_cast<float>(shape[output_axis]) / static_cast<float>(element_count(shape)));
  return random_constant(shape, -bound, bound);
}

std::string Net::weighted(const std::string& op, const std::string& x, const Shape& shape, Attributes attributes) {
  const bool transposed = op == "ConvTranspose";
  const std::int64_t groups = attributes.contains("group") ? std::get<std::int64_t>(attributes["group"]) : 1;
  const std::string bias = random_constant({transposed ? shape[1] * groups : shape[0]}, -0.3F, 0.3F);
  return add(op, {feed(x), weights(shape, transposed ? 1 : 0), bias}, std::move(attributes));
}

std::string Net::layer(const std::string& x, std::int64_t in, std::int64_t out, std::int64_t kernel,
                       std::int64_t stride, std::int64_t groups) {
  return weighted("Conv", x, {out, in / groups, kernel, kernel},
                  {{"pads", Ints(4, (kernel - 1) / 2)}, {"strides", Ints(2, stride)}, {"group", groups}});
}

std::string Net::concat(const std::vector<std::string>& parts, std::int64_t axis) {
  return add("Concat", parts, {{"axis", axis}});
}

std::string Net::max_pool(const std::string& x, std::int64_t kernel, std::int64_t stride) {
  return add("MaxPool", {x},
             {{"kernel_shape", Ints(2, kernel)}, {"strides", Ints(2, stride)}, {"pads", Ints(4, (kernel - 1) / 2)}});
}

std::string Net::upsample(const std::string& x, const std::string& mode) {
  return add("Resize", {x, "", constant(Tensor::from<float>({4}, {1, 1, 2, 2}))}, {{"mode", mode}});
}

Model resnet(Quantization quantization, std::int64_t batch, int blocks) {
  Net net(quantization);
  const auto relu = [&](const std::string& x) { return net.add("Relu", {x}); };
  std::string x = net.max_pool(relu(net.layer(net.input("x", {batch, 3, 24, 24}), 3, 16, 7, 2)), 3, 2);
  for (int block = 0; block < blocks; ++block) {
    x = relu(net.add("Add", {net.layer(relu(net.layer(x, 16, 16, 3)), 16, 16, 3), net.carry(x)}));
  }
  const std::string main = net.layer(relu(net.layer(x, 16, 24, 3, 2)), 24, 24, 3);
  x = relu(net.add("Add", {main, net.carry(net.layer(x, 16, 24, 1, 2))}));
  return net.finish({classifier(net, x, 24)});
}

Model mobilenet(Quantization quantization) {
  Net net(quantization);
  const auto relu6 = [&](const std::string& x) { return net.add("Clip", {x, net.scalar(0), net.scalar(6)}); };
  const auto hard_swish = [&](const std::string& x) {
    return net.add("Div", {net.add("Mul", {x, relu6(net.add("Add", {x, net.scalar(3)}))}), net.scalar(6)});
  };
  const std::string stem = hard_swish(net.layer(net.input("x", {2, 3, 18, 18}), 3, 24, 3, 2));
  std::string x = relu6(net.layer(relu6(net.layer(stem, 24, 72, 1)), 72, 72, 3, 1, 72));
  x = net.add("Add", {net.carry(stem), net.layer(x, 72, 24, 1)});
  x = net.carry(net.add("HardSwish", {net.layer(hard_swish(net.layer(x, 24, 40, 1)), 40, 40, 5, 2, 40)}));
  const std::string squeezed = net.add("Relu", {net.layer(net.add("GlobalAveragePool", {x}), 40, 10, 1)});
  x = net.add("Mul", {net.add("HardSigmoid", {net.layer(squeezed, 10, 40, 1)}), x});
  return net.finish({classifier(net, net.layer(x, 40, 24, 1), 24)});
}

Model detector(Quantization quantization) {
  Net net(quantization);
  const std::string stem = silu_layer(net, net.input("x", {2, 3, 16, 16}), 3, 32, 6, 2);
  const std::string c3 =
      net.concat({bottleneck(net, silu_layer(net, stem, 32, 16, 1)), silu_layer(net, stem, 32, 16, 1)});
  const std::string fine = silu_layer(net, c3, 32, 32, 1);
  const std::vector<std::string> halves =
      net.add_with_outputs("Split", {silu_layer(net, fine, 32, 32, 3, 2)}, 2, {{"axis", std::int64_t{1}}});
  std::vector<std::string> pyramid{
      silu_layer(net, net.concat({halves[0], halves[1], bottleneck(net, halves[1])}), 48, 16, 1)};
  for (int i = 0; i < 3; ++i) pyramid.push_back(net.max_pool(pyramid.back(), 3, 1));
  const std::string coarse = silu_layer(net, net.concat(pyramid), 64, 16, 1);
  const std::string merged = silu_layer(net, net.concat({net.upsample(coarse), fine}), 48, 16, 1);

  const auto head = [&](const std::string& x, std::int64_t size) {
    const std::string anchors = net.reshape(net.layer(x, 16, 21, 1), {2, 3, 7, size, size});
    const std::string scores = net.add("Sigmoid", {net.transpose(anchors, {0, 1, 3, 4, 2})});
    const std::vector<std::string> parts =
        net.add_with_outputs("Split", {scores, net.integers({2, 2, 3})}, 3, {{"axis", std::int64_t{4}}});
    const std::string centers = net.add("Add", {parts[0], net.random_constant({1, 3, size, size, 2})});
    return net.reshape(net.concat({centers, net.add("Pow", {parts[1], net.scalar(2)}), parts[2]}, 4), {2, -1, 7});
  };
  return net.finish({net.concat({head(merged, 8), head(coarse, 4)})});
}

Model autoencoder(Quantization quantization) {
  Net net(quantization);
  const auto leaky = [&](const std::string& x) { return net.add("LeakyRelu", {x}, {{"alpha", 0.2F}}); };
  const std::string skip = leaky(net.layer(net.input("x", {2, 3, 16, 16}), 3, 16, 3, 2));
  std::string x = leaky(net.layer(leaky(net.layer(skip, 16, 16, 3, 2)), 16, 32, 3, 2));
  x = leaky(net.weighted("ConvTranspose", x, {32, 16, 4, 4}, {{"strides", Ints{2, 2}}, {"pads", Ints(4, 1)}}));
  x = leaky(net.weighted("ConvTranspose", x, {16, 16, 2, 2}, {{"strides", Ints{2, 2}}}));
  x = net.upsample(net.carry(leaky(net.layer(net.concat({x, skip}), 32, 16, 3))), "linear");
  return net.finish({net.add("Sigmoid", {net.layer(x, 16, 3, 3)})});
}

}  // namespace octile::testing
