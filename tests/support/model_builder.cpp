#include "support/model_builder.h"

#include <cmath>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"
#include "support/fixtures.h"

namespace octile::testing {
namespace {

/// The bound of uniform weights that keeps a layer's output variance near its input's.
float weight_bound(const Shape& shape, std::int64_t output_axis) {
  return std::sqrt(3.0F * static_cast<float>(shape[output_axis]) / static_cast<float>(element_count(shape)));
}

}  // namespace

ModelBuilder::ModelBuilder(std::int64_t opset, std::uint32_t seed) : seed_(seed * 1000) {
  model_.graph.name = "test";
  model_.opsets[""] = opset;
  model_.ir_version = 9;
  model_.source = "test model";
}

std::string ModelBuilder::input(const std::string& name, const Shape& shape, DataType type) {
  model_.graph.inputs.push_back({.name = name, .type = type, .has_rank = true, .shape = shape});
  return name;
}

std::string ModelBuilder::constant(Tensor value) {
  std::string name = formatted("constant{}", model_.graph.constants.size());
  model_.graph.constants[name] = std::move(value);
  return name;
}

std::string ModelBuilder::integers(const Ints& values) { return constant(Tensor::from({std::ssize(values)}, values)); }

std::string ModelBuilder::random_constant(const Shape& shape, float low, float high) {
  return constant(random_tensor(DataType::Float32, shape, ++seed_, low, high));
}

std::string ModelBuilder::add(const std::string& op, std::vector<std::string> inputs, Attributes attributes) {
  return add_with_outputs(op, std::move(inputs), 1, std::move(attributes))[0];
}

std::vector<std::string> ModelBuilder::add_with_outputs(const std::string& op, std::vector<std::string> inputs,
                                                        int outputs, Attributes attributes) {
  Node node{.name = formatted("{}{}", op, model_.graph.nodes.size()),
            .op = op,
            .inputs = std::move(inputs),
            .attributes = std::move(attributes)};
  for (int i = 0; i < outputs; ++i) node.outputs.push_back(formatted("{}_out{}", node.name, i));
  return model_.graph.nodes.emplace_back(std::move(node)).outputs;
}

std::string ModelBuilder::conv(const std::string& x, const Shape& weight_shape, Attributes attributes) {
  const float bound = weight_bound(weight_shape, 0);
  return add("Conv", {x, random_constant(weight_shape, -bound, bound), random_constant({weight_shape[0]}, -0.1F, 0.1F)},
             std::move(attributes));
}

std::string ModelBuilder::quantize_dequantize(const std::string& x, float scale, DataType type, int zero_point) {
  const std::string step = scalar(scale);
  const std::string zero = constant(cast(Tensor::from<int>({}, {zero_point}), type));
  return add("DequantizeLinear", {add("QuantizeLinear", {x, step, zero}), step, zero});
}

std::string ModelBuilder::quantized_weights(const Shape& shape, std::int64_t axis) {
  const float step = weight_bound(shape, axis) / 127;
  return add(
      "DequantizeLinear",
      {constant(random_tensor(DataType::Int8, shape, ++seed_, -127, 127)),
       random_constant({shape[axis]}, step * 0.7F, step * 1.3F), constant(Tensor(DataType::Int8, {shape[axis]}))},
      {{"axis", axis}});
}

Model ModelBuilder::finish(const std::vector<std::string>& outputs, DataType type) const {
  Model model = model_;
  for (const std::string& name : outputs) model.graph.outputs.push_back({.name = name, .type = type});
  return model;
}

}  // namespace octile::testing
