#include "engine/cuda/plan/in_place.h"

#include <numeric>

#include "core/tensors.h"

namespace octile::cuda {
namespace {

struct Lifetime {
  int first = -1;
  int last = -1;
};

std::vector<Lifetime> lifetimes_of(const Program& program) {
  std::vector<Lifetime> lifetimes(program.buffers.size());
  for (int time = 0; const Step& step : program.steps) {
    for (const auto* operands : {&step.inputs, &step.outputs}) {
      for (const Operand& operand : *operands) {
        Lifetime& lifetime = lifetimes[operand.buffer];
        lifetime = {lifetime.first < 0 ? time : lifetime.first, time};
      }
    }
    ++time;
  }
  return lifetimes;
}

bool could_share(const Program& program, const Operand& residual, const Operand& output) {
  const Buffer& old_buffer = program.buffers[residual.buffer];
  const Buffer& new_buffer = program.buffers[output.buffer];
  return old_buffer.kind == Buffer::Kind::Scratch && new_buffer.kind == Buffer::Kind::Scratch &&
         old_buffer.bytes == new_buffer.bytes && element_size(residual.type) == element_size(output.type) &&
         residual.offset == output.offset && pixel_pitch(residual) == pixel_pitch(output);
}

}  // namespace

std::vector<int> residuals_in_place(const Program& program) {
  const std::vector<Lifetime> lifetimes = lifetimes_of(program);
  std::vector<int> homes(program.buffers.size());
  std::iota(homes.begin(), homes.end(), 0);
  for (int time = 0; const Step& step : program.steps) {
    // A narrow convolution may be fused with a step that reads the residual at other pixels.
    if (std::holds_alternative<Convolution>(step.operation) && residual_of(step) && !is_narrow(step)) {
      const Operand& residual = step.inputs[1];
      const Operand& output =
          step.outputs[element_size(step.outputs[0].type) == element_size(residual.type) ? 0 : step.outputs.size() - 1];
      const bool outputs_apart = step.outputs.size() == 1 || step.outputs[0].buffer != step.outputs[1].buffer;
      if (outputs_apart && residual.buffer != step.inputs[0].buffer && lifetimes[residual.buffer].last == time &&
          lifetimes[output.buffer].first == time && could_share(program, residual, output)) {
        homes[output.buffer] = homes[residual.buffer];
      }
    }
    ++time;
  }
  return homes;
}

}  // namespace octile::cuda
