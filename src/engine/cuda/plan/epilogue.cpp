#include "engine/cuda/plan/epilogue.h"

#include <algorithm>

#include "core/tensors.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

bool has_residual(const Step& step) { return step.inputs.size() > 1; }

/// Whether every run of `run` channels is whole and can move in aligned accesses.
bool has_aligned_runs(const Operand& operand, int run) {
  const std::int64_t alignment = std::min<std::int64_t>(run, 16 / element_size(operand.type));
  return operand.shape[1] % run == 0 && operand.offset % alignment == 0 && pixel_pitch(operand) % alignment == 0;
}

Pixels pixels_of(const Operand& operand, const Memory& memory) {
  return {view_of(operand, memory), static_cast<int>(pixel_pitch(operand))};
}

/// Real values as the levels of an output, or as they are.
struct Units {
  double scale = 1;
  double zero = 0;

  [[nodiscard]] float factor(double real) const { return static_cast<float>(real / scale); }
  [[nodiscard]] float value(double real) const { return static_cast<float>(real / scale + zero); }
};

std::vector<ColumnPair> column_pairs(const Step& step, const Columns& columns, const Units& units) {
  const auto& convolution = std::get<Convolution>(step.operation);
  std::vector<ColumnPair> pairs(columns.count / 2);
  for (int column = 0; column < columns.count; ++column) {
    const int filter = filter_in(columns, column);
    if (filter >= std::ssize(convolution.bias)) continue;
    pairs[column / 2].scales[column % 2] =
        units.factor(double{step.inputs[0].grid.scale} * convolution.weight_scales[filter]);
    pairs[column / 2].biases[column % 2] = units.value(convolution.bias[filter]);
  }
  return pairs;
}

void express_in_levels(Epilogue& epilogue, const Units& units) {
  epilogue.residual.view.scale = units.factor(epilogue.residual.view.scale);
  Function& clip = epilogue.activation;
  clip.alpha = units.value(clip.alpha);
  clip.beta = units.value(clip.beta);
  const bool saturation_clips = clip.alpha < 0.5F && clip.beta > 254.5F;
  if (saturation_clips) clip.kind = Activation::Kind::None;
}

}  // namespace

bool suits_levels(const Step& convolution, int run) {
  const auto& operation = std::get<Convolution>(convolution.operation);
  const bool linear = operation.activation.kind == Activation::Kind::None;
  const auto suits = [run](const Operand& operand) { return is_8bit(operand.type) && has_aligned_runs(operand, run); };
  if (has_residual(convolution) &&
      (!suits(convolution.inputs[1]) || (operation.residual_after_activation && !linear))) {
    return false;
  }
  return is_8bit(convolution.inputs[0].type) && convolution.outputs.size() == 1 && suits(convolution.outputs[0]) &&
         (linear || operation.activation.kind == Activation::Kind::Clip);
}

EpilogueChoice choose_epilogue(const Step& convolution, int columns, bool can_stage) {
  const bool residual = has_residual(convolution);
  const bool staged = residual && can_stage && has_aligned_runs(convolution.inputs[1], kNarrowRun);
  const int run = columns % (4 * kWideRun) == 0 ? kWideRun : kNarrowRun;
  if (staged == residual && suits_levels(convolution, run))
    return {.levels = true, .stage_residual = staged, .run = run};
  return {.stage_residual = staged};
}

int staging_bytes(const Step& convolution, const EpilogueChoice& choice, int elements) {
  return choice.stage_residual ? elements * static_cast<int>(element_size(convolution.inputs[1].type)) : 0;
}

Epilogue bind_epilogue(const Step& convolution, const EpilogueChoice& choice, const Columns& columns,
                       const Memory& memory) {
  const auto& operation = std::get<Convolution>(convolution.operation);
  Epilogue epilogue{.filters = static_cast<int>(operation.bias.size()),
                    .integer_sums = is_8bit(convolution.inputs[0].type),
                    .levels = choice.levels,
                    .stage_residual = choice.stage_residual,
                    .activation = function_of(operation.activation)};
  for (const Operand& output : convolution.outputs)
    epilogue.outputs[epilogue.output_count++] = pixels_of(output, memory);
  if (has_residual(convolution)) {
    epilogue.residual = pixels_of(convolution.inputs[1], memory);
    epilogue.residual_kind = operation.residual_after_activation ? Epilogue::Residual::AfterActivation
                                                                 : Epilogue::Residual::BeforeActivation;
  }
  if (operation.activation.kind == Activation::Kind::PRelu) {
    std::vector<float> slopes = operation.activation.slopes;
    slopes.resize(columns.count);
    epilogue.slopes = upload(slopes, memory);
  }
  const View& output = epilogue.outputs[0].view;
  const Units units = choice.levels ? Units{output.scale, output.zero} : Units{};
  if (choice.levels) express_in_levels(epilogue, units);
  epilogue.columns = upload(column_pairs(convolution, columns, units), memory);
  return epilogue;
}

}  // namespace octile::cuda
