#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace octile::testing {

using Attributes = std::map<std::string, Attribute, std::less<>>;
using Ints = std::vector<std::int64_t>;

/// Writes small models in code. Every method returns the name of the tensor it made.
class ModelBuilder {
 public:
  explicit ModelBuilder(std::int64_t opset = 17, std::uint32_t seed = 1);

  /// -1 marks a dynamic dimension.
  std::string input(const std::string& name, const Shape& shape, DataType type = DataType::Float32);
  std::string constant(Tensor value);
  std::string scalar(float value) { return constant(Tensor::from<float>({}, {value})); }
  std::string integers(const Ints& values);
  std::string random_constant(const Shape& shape, float low = -1.0F, float high = 1.0F);

  /// A node with one output.
  std::string add(const std::string& op, std::vector<std::string> inputs, Attributes attributes = {});
  std::vector<std::string> add_with_outputs(const std::string& op, std::vector<std::string> inputs, int outputs,
                                            Attributes attributes = {});

  /// A convolution with random weights of `weight_shape`, scaled to keep the variance, and a random bias.
  std::string conv(const std::string& x, const Shape& weight_shape, Attributes attributes = {});
  /// QuantizeLinear, then DequantizeLinear.
  std::string quantize_dequantize(const std::string& x, float scale, DataType type = DataType::Int8,
                                  int zero_point = 0);
  /// Random INT8 weights behind a DequantizeLinear with a scale for each index along `axis`.
  std::string quantized_weights(const Shape& shape, std::int64_t axis = 0);

  [[nodiscard]] Model finish(const std::vector<std::string>& outputs, DataType type = DataType::Float32) const;

 private:
  Model model_;
  std::uint32_t seed_;
};

}  // namespace octile::testing
