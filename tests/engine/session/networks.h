#pragma once

// Small networks with the structure of well-known ones, in float or with Q/DQ.

#include <cstdint>
#include <string>

#include "support/model_builder.h"

namespace octile::testing {

enum class Quantization : std::uint8_t {
  None,
  WeightedOnly,  ///< Q/DQ on the inputs of weighted operators, and nowhere else.
  Everywhere,    ///< Also on residuals, pools and concatenations.
};

/// Builds the same network with any Quantization.
class Net : public ModelBuilder {
 public:
  explicit Net(Quantization quantization, std::int64_t opset = 17, std::uint32_t seed = 1)
      : ModelBuilder(opset, seed), quantization_(quantization) {}

  /// Q/DQ for the input of a weighted operator.
  std::string feed(const std::string& x);
  /// Q/DQ for the input of any other operator.
  std::string carry(const std::string& x) { return quantization_ == Quantization::Everywhere ? feed(x) : x; }
  std::string weights(const Shape& shape, std::int64_t output_axis = 0);

  /// A weighted operator with a bias.
  std::string weighted(const std::string& op, const std::string& x, const Shape& shape, Attributes attributes = {});
  /// A square convolution that keeps the size at stride 1.
  std::string layer(const std::string& x, std::int64_t in, std::int64_t out, std::int64_t kernel,
                    std::int64_t stride = 1, std::int64_t groups = 1);
  std::string concat(const std::vector<std::string>& parts, std::int64_t axis = 1);
  std::string reshape(const std::string& x, const Ints& shape) { return add("Reshape", {x, integers(shape)}); }
  std::string transpose(const std::string& x, const Ints& order) { return add("Transpose", {x}, {{"perm", order}}); }
  std::string max_pool(const std::string& x, std::int64_t kernel, std::int64_t stride);
  std::string upsample(const std::string& x, const std::string& mode = "nearest");

 private:
  Quantization quantization_;
};

Model resnet(Quantization quantization, std::int64_t batch = 2, int blocks = 2);
/// Inverted residuals with Relu6, decomposed HardSwish and squeeze-excite.
Model mobilenet(Quantization quantization);
/// SiLU, C3 and C2f blocks, a pooling pyramid, upsampling and a decoded head.
Model detector(Quantization quantization);
/// ConvTranspose, Resize and a skip connection.
Model autoencoder(Quantization quantization);

}  // namespace octile::testing
