#include "networks.h"

namespace octile::testing {
namespace {

constexpr std::int64_t kWidth = 16;
const Shape kWeightShape{kWidth, kWidth, 1, 1};

/// Each row adds up to 0, also once it is rounded.
Tensor cancelling_weights() {
  Tensor weights = random_tensor(DataType::Float32, kWeightShape, 8, -0.4F, 0.4F);
  const std::span<float> values = weights.values<float>();
  for (std::size_t i = 0; i < values.size(); i += 2) values[i + 1] = -values[i];
  return weights;
}

}  // namespace

DeepClassifier deep_classifier(int blocks) {
  ModelBuilder b;
  std::string x = b.conv(b.input("x", kSampleShape), kWeightShape);
  std::string sensitive;
  for (int block = 0; block < blocks; ++block) {
    std::string branch;
    if (block == blocks / 2) {
      const std::string wide =
          b.add("Conv", {x, b.random_constant(kWeightShape, -0.4F, 0.4F), b.random_constant({kWidth}, 200, 200)});
      branch = b.add("Conv", {wide, b.constant(cancelling_weights())});
      sensitive = branch.substr(0, branch.find('_'));
    } else {
      branch = b.add("Conv", {b.add("Relu", {b.conv(x, kWeightShape)}), b.random_constant(kWeightShape, -0.1F, 0.1F)});
    }
    x = b.add("Add", {x, branch});
  }
  return {b.finish({b.add("MatMul", {b.add("Flatten", {x}), b.random_constant({kWidth * 16, 10})})}), sensitive};
}

}  // namespace octile::testing
