#include "engine/program.h"

#include "core/tensors.h"

namespace octile {

bool is_narrow(const Step& convolution) {
  return std::get<Convolution>(convolution.operation).groups == 1 && convolution.inputs[0].shape[1] <= 4;
}

std::int64_t pixel_pitch(const Operand& operand) {
  std::int64_t pitch = 0;
  std::int64_t pixels = 1;
  for (const int axis : {3, 2, 0}) {
    if (operand.shape[axis] == 1) continue;
    if (pixels == 1) pitch = operand.strides[axis];
    if (operand.strides[axis] != pitch * pixels) return 0;
    pixels *= operand.shape[axis];
  }
  // A lone pixel has no next one; answer with a pitch that every kernel's alignment accepts.
  return pixels == 1 ? round_up(operand.shape[1], 16) : pitch;
}

bool is_transformer_step(const Step& step) {
  const Operation& operation = step.operation;
  if (const auto* elementwise = std::get_if<Elementwise>(&operation)) {
    const DataType type = step.inputs[0].type;
    return elementwise->op > Elementwise::Op::Pow || type == DataType::Int32 || type == DataType::Int64;
  }
  return std::holds_alternative<Normalization>(operation) || std::holds_alternative<MatrixProduct>(operation) ||
         std::holds_alternative<Attention>(operation) || std::holds_alternative<Recurrence>(operation);
}

std::int64_t multiply_adds(const Step& step) {
  const Shape& output = step.outputs[0].shape;
  if (std::holds_alternative<MatrixProduct>(step.operation)) return element_count(output) * step.inputs[0].shape[3];
  if (std::holds_alternative<Attention>(step.operation)) return 2 * element_count(output) * step.inputs[1].shape[2];
  if (std::holds_alternative<Recurrence>(step.operation)) return element_count(step.inputs[0].shape) * output[2];
  const auto* convolution = std::get_if<Convolution>(&step.operation);
  if (!convolution) return 0;
  return element_count(output) / output[1] * convolution->weights.size();
}

std::string precision_name(const Step& step) {
  const DataType type = step.inputs[0].type;
  if (is_8bit(type) || std::holds_alternative<Recurrence>(step.operation)) return "int8";
  return type == DataType::Float16 ? "fp16" : "fp32";
}

}  // namespace octile
