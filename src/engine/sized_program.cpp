#include "engine/sized_program.h"

#include <unordered_map>

namespace octile {

SizedProgram::SizedProgram(compiler::PlacedProgram& placed)
    : notes_(std::move(placed.notes)), refits_(std::move(placed.refits)) {
  std::unordered_map<std::uint64_t, std::size_t> known;
  const auto follow = [&](std::int64_t& number, const Size& size) {
    if (size.is_fixed()) return;
    const auto [entry, is_new] = known.try_emplace(size.hash(), sizes_.size());
    if (is_new) sizes_.push_back(size);
    places_.emplace_back(&number, entry->second);
  };
  const auto follow_operands = [&](std::vector<Operand>& operands, const std::vector<compiler::Operand>& sized) {
    for (std::size_t i = 0; i < operands.size(); ++i) {
      follow(operands[i].offset, sized[i].offset);
      for (std::size_t axis = 0; axis < sized[i].shape.size(); ++axis) {
        follow(operands[i].shape[axis], sized[i].shape[axis]);
        follow(operands[i].strides[axis], sized[i].strides[axis]);
      }
    }
  };
  program_.buffers.reserve(placed.buffers.size());  // So that no place moves.
  for (const compiler::SizedBuffer& buffer : std::exchange(placed.buffers, {}))
    follow(program_.buffers.emplace_back(buffer.kind, buffer.bytes.sample(), buffer.value).bytes, buffer.bytes);
  program_.steps.reserve(placed.steps.size());
  for (const compiler::SizedStep& sized : std::exchange(placed.steps, {})) {
    Step& step = program_.steps.emplace_back(compiler::at_sample(sized));
    follow_operands(step.inputs, sized.inputs);
    follow_operands(step.outputs, sized.outputs);
  }
  program_.varies = !places_.empty();
}

void SizedProgram::resize(Variables variables) {
  const Shape numbers = shape_at(sizes_, variables);
  for (const auto& [number, size] : places_) *number = numbers[size];
  for (std::size_t i = 0; i < refits_.size(); ++i) {
    if (refits_[i]) refits_[i](program_.steps[i].operation, variables);
  }
}

void SizedProgram::drop_weights() {
  for (Step& step : program_.steps) {
    if (auto* convolution = std::get_if<Convolution>(&step.operation))
      convolution->weights = Tensor(convolution->weights.type(), convolution->weights.shape(), nullptr);
  }
}

}  // namespace octile
