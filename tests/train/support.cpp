#include "support.h"

#include "quant/model/layers.h"

namespace octile::testing {

Model residual_network(std::int64_t batch, bool has_batch_norm) {
  constexpr std::int64_t kWidth = 8;
  ModelBuilder b;
  const auto conv = [&](const std::string& x, std::int64_t inputs, std::int64_t side, std::int64_t stride = 1) {
    std::string y =
        b.conv(x, {kWidth, inputs, side, side}, {{"pads", Ints(4, side / 2)}, {"strides", Ints(2, stride)}});
    if (!has_batch_norm) return y;
    return b.add("BatchNormalization",
                 {y, b.random_constant({kWidth}, 0.5F, 1.5F), b.random_constant({kWidth}, -0.2F, 0.2F),
                  b.random_constant({kWidth}, -0.2F, 0.2F), b.random_constant({kWidth}, 0.5F, 1.5F)});
  };
  std::string x = b.add("Relu", {conv(b.input("x", {batch, 3, 8, 8}), 3, 3)});
  for (const std::int64_t stride : {1, 2}) {
    const std::string body = conv(b.add("Relu", {conv(x, kWidth, 3, stride)}), kWidth, 3);
    x = b.add("Relu", {b.add("Add", {body, stride == 1 ? x : conv(x, kWidth, 1, stride)})});
  }
  x = b.add("Reshape", {b.add("GlobalAveragePool", {x}), b.integers({batch, kWidth})});
  return b.finish({b.add("Gemm", {x, b.random_constant({kClasses, kWidth}), b.random_constant({kClasses}, -0.1F, 0.1F)},
                         {{"transB", std::int64_t{1}}})});
}

TensorMap smooth_image(std::uint32_t number) {
  Tensor image = random_tensor(DataType::Float32, {1, 3, 8, 8}, number + 1000, -0.2F, 0.2F);
  const Tensor slopes = random_tensor(DataType::Float32, {2}, number + 5000);
  for (int i = 0; float& value : image.values<float>()) {
    const int row = i / 8 % 8;
    value += (slopes.values<float>()[0] * static_cast<float>(i % 8 - 4) +
              slopes.values<float>()[1] * static_cast<float>(row - 4)) /
             4;
    value += i++ / 64 == static_cast<int>(number % kClasses) ? 1.0F : 0.0F;
  }
  return {{"x", image}};
}

std::vector<Tensor> stored_weights(const Model& model) {
  const GraphIndex index(model.graph);
  std::vector<Tensor> weights;
  for (const Node& node : model.graph.nodes) {
    if (!is_weighted(node)) continue;
    const Tensor& stored = *model.graph.constant(model.graph.nodes.at(index.producer(node.inputs[1])).inputs[0]);
    std::vector<float> levels = to_floats(stored);
    for (float& level : levels) level -= stored.type() == DataType::UInt8 ? 128 : 0;
    weights.push_back(cast(Tensor::from(stored.shape(), levels), DataType::Int8));
  }
  return weights;
}

}  // namespace octile::testing
