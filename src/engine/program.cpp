#include "engine/program.h"

#include <algorithm>
#include <numeric>

#include "core/tensors.h"

namespace octile {

std::int64_t distinct_elements(const Operand& operand) {
  std::int64_t count = 1;
  for (std::size_t axis = 0; axis < operand.shape.size(); ++axis)
    count *= operand.strides[axis] != 0 ? operand.shape[axis] : 1;
  return count;
}

std::optional<IndexRange> index_range(const Step& step) {
  const Shape& shape = step.inputs[0].shape;
  if (std::holds_alternative<Gather>(step.operation)) return IndexRange{&step.inputs[1], -shape[1], shape[1] - 1};
  if (const auto* pick = std::get_if<Pick>(&step.operation))
    return IndexRange{step.inputs.data(), -step.inputs[1].shape[pick->axis], step.inputs[1].shape[pick->axis] - 1};
  if (std::holds_alternative<Recurrence>(step.operation)) return IndexRange{&step.inputs[3], 0, shape[0]};
  return std::nullopt;
}

std::int64_t last_position(const Step& step) {
  const auto* attention = std::get_if<CachedAttention>(&step.operation);
  const Tensor& rotation = (attention ? attention->form : std::get<CacheWrite>(step.operation).form).rotation;
  std::int64_t count = step.inputs[1].shape[2];
  if (rotation.size() > 0) count = std::min(count, rotation.shape()[0]);
  if (attention && attention->biases.size() > 0) count = std::min(count, attention->biases.shape()[1]);
  return count - 1;
}

StridedAxis axis_of(const Step& step, std::size_t index) {
  StridedAxis axis{step.inputs[0].shape[index], {step.outputs[0].strides[index]}};
  for (std::size_t i = 0; i < kMaxInputs; ++i)
    axis.strides[1 + i] = step.inputs[std::min(i, step.inputs.size() - 1)].strides[index];
  return axis;
}

std::vector<StridedAxis> merged_axes(const Step& step, int skipped) {
  std::vector<StridedAxis> axes;
  for (int index = 0; index < std::ssize(step.inputs[0].shape); ++index) {
    if (index != skipped && step.inputs[0].shape[index] > 1) axes.push_back(axis_of(step, index));
  }
  std::ranges::sort(axes, {}, &StridedAxis::strides);
  std::vector<StridedAxis> merged;
  for (const StridedAxis& axis : axes) {
    const auto continues = [&](std::int64_t outer, std::int64_t inner) {
      return outer == inner * merged.back().length;
    };
    if (!merged.empty() && std::ranges::equal(axis.strides, merged.back().strides, continues)) {
      merged.back().length *= axis.length;
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

std::int64_t multiply_adds(const Step& step) {
  const Shape& output = step.outputs[0].shape;
  if (std::holds_alternative<MatrixProduct>(step.operation)) return element_count(output) * step.inputs[0].shape[3];
  if (std::holds_alternative<Attention>(step.operation))
    return (element_count(step.inputs[0].shape) + element_count(output)) * step.inputs[1].shape[2];
  if (std::holds_alternative<Recurrence>(step.operation)) return element_count(step.inputs[0].shape) * output[2];
  if (const auto* product = std::get_if<PackedProduct>(&step.operation))
    return element_count(step.inputs[0].shape) * std::ssize(product->bias);
  const auto* convolution = std::get_if<Convolution>(&step.operation);
  if (!convolution) return 0;
  return element_count(output) / output[1] * convolution->weights.size();
}

bool is_plain_copy(const Step& step) {
  const auto* copy = std::get_if<Elementwise>(&step.operation);
  return copy != nullptr && copy->op == Elementwise::Op::Copy && copy->activation.kind == Activation::Kind::None;
}

std::vector<std::int64_t> weight_sums(const Convolution& convolution) {
  const std::span<const std::int8_t> weights = convolution.weights.values<std::int8_t>();
  std::vector<std::int64_t> sums(convolution.weights.shape()[0]);
  const std::size_t depth = weights.size() / sums.size();
  for (std::size_t filter = 0; filter < sums.size(); ++filter)
    sums[filter] = std::accumulate(&weights[filter * depth], &weights[filter * depth] + depth, std::int64_t{0});
  return sums;
}

float input_scale(const Step& convolution) {
  const float step = std::get<Convolution>(convolution.operation).input_step;
  return step != 0 ? step : convolution.inputs[0].grid.scale;
}

std::string precision_name(const Step& step) {
  if (const auto* convolution = std::get_if<Convolution>(&step.operation); convolution && convolution->input_step != 0)
    return "int16";
  if (const auto* product = std::get_if<PackedProduct>(&step.operation)) return "int" + std::to_string(product->bits);
  const DataType type = step.inputs[0].type;
  if (is_8bit(type) || std::holds_alternative<Recurrence>(step.operation)) return "int8";
  if (type == DataType::Float8E4M3) return "fp8";
  return type == DataType::Float16 ? "fp16" : "fp32";
}

}  // namespace octile
