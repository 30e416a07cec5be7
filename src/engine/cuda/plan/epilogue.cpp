#include "engine/cuda/plan/epilogue.h"

#include <algorithm>

#include "core/tensors.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

using Path = Epilogue::Path;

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

std::vector<ColumnPair> column_pairs(const Step& step, const Columns& columns, const Units& units, int zero_point) {
  const auto& convolution = std::get<Convolution>(step.operation);
  const std::vector<std::int32_t> corrections =
      zero_point != 0 ? zero_point_corrections(step, columns, zero_point) : std::vector<std::int32_t>(columns.count);
  std::vector<ColumnPair> pairs(columns.count / 2);
  for (int column = 0; column < columns.count; ++column) {
    const int filter = filter_in(columns, column);
    if (filter >= std::ssize(convolution.bias)) continue;
    const double scale = double{step.inputs[0].grid.scale} * convolution.weight_scales[filter];
    pairs[column / 2].scales[column % 2] = units.factor(scale);
    pairs[column / 2].biases[column % 2] = units.value(convolution.bias[filter] + scale * corrections[column]);
  }
  return pairs;
}

/// Returns the units of the scales and biases.
Units express_in_levels(Epilogue& epilogue) {
  const Units units{epilogue.outputs[0].view.scale, epilogue.outputs[0].view.zero};
  epilogue.residual.view.scale = units.factor(epilogue.residual.view.scale);
  Function& clip = epilogue.activation;
  if (bends(epilogue)) return {};
  clip.alpha = units.value(clip.alpha);
  clip.beta = units.value(clip.beta);
  const bool saturation_clips = clip.alpha < 0.5F && clip.beta > 254.5F;
  if (saturation_clips) clip.kind = Activation::Kind::None;
  return units;
}

bool suits_activation(const Step& step, Path path) {
  const auto& operation = std::get<Convolution>(step.operation);
  const Activation::Kind kind = operation.activation.kind;
  if (!step.gains.empty() && (path != Path::Levels || has_residual(step))) return false;
  if (kind == Activation::Kind::Clip) return !has_residual(step) || !operation.residual_after_activation;
  if (is_curve(kind)) return path == Path::Levels && (!has_residual(step) || operation.residual_after_activation);
  return kind == Activation::Kind::None;
}

}  // namespace

bool suits(const Step& convolution, Path path, int run) {
  const auto is_own = [&](const Operand& operand) {
    return element_size(operand.type) == static_cast<int>(path) && has_aligned_runs(operand, run);
  };
  if (!suits_activation(convolution, path) || (has_residual(convolution) && !is_own(convolution.inputs[1])))
    return false;
  const std::vector<Operand>& outputs = convolution.outputs;
  const std::int64_t own = std::ranges::count_if(outputs, is_own);
  if (path == Path::Levels) return is_8bit(convolution.inputs[0].type) && outputs.size() == 1 && own == 1;
  const std::int64_t bytes = std::ranges::count_if(
      outputs, [&](const Operand& output) { return is_8bit(output.type) && has_aligned_runs(output, run); });
  return own <= 1 && bytes <= 1 && own + bytes == std::ssize(outputs);
}

Path choose_path(const Step& convolution, int columns) {
  for (const Path path : {Path::Levels, Path::Halves, Path::Floats}) {
    if (suits(convolution, path, run_length(path, columns))) return path;
  }
  return Path::General;
}

int staging_bytes(const Step& convolution, Path path, int elements) {
  return has_residual(convolution) ? elements * static_cast<int>(path) : 0;
}

Epilogue bind_epilogue(const Step& convolution, Path path, const Columns& columns, const Memory& memory,
                       ZeroPoint zero_point) {
  const auto& operation = std::get<Convolution>(convolution.operation);
  Epilogue epilogue{.filters = static_cast<int>(operation.bias.size()),
                    .integer_sums = is_8bit(convolution.inputs[0].type),
                    .path = path,
                    .activation = function_of(operation.activation)};
  for (const Operand& output : convolution.outputs) {
    const bool by_type = path == Path::Halves || path == Path::Floats;
    epilogue.outputs[by_type ? static_cast<int>(is_8bit(output.type)) : epilogue.output_count] =
        pixels_of(output, memory);
    ++epilogue.output_count;
  }
  if (has_residual(convolution)) {
    epilogue.residual = pixels_of(convolution.inputs[1], memory);
    epilogue.residual_kind = operation.residual_after_activation ? Epilogue::Residual::AfterActivation
                                                                 : Epilogue::Residual::BeforeActivation;
  }
  if (operation.activation.kind == Activation::Kind::PRelu)
    epilogue.slopes = upload_padded("slopes", operation.activation.slopes, columns.count, memory);
  const std::array form{columns.count, columns.run, static_cast<int>(path)};
  if (!convolution.gains.empty()) {
    epilogue.gains = once({"gains", form}, memory, [&] {
      std::vector<float> gains = convolution.gains;
      for (float& gain : gains) gain /= path == Path::Levels ? epilogue.outputs[0].view.scale : 1;
      gains.resize(columns.count);
      return upload(gains, memory);
    });
  }
  const Units units = path == Path::Levels ? express_in_levels(epilogue) : Units{};
  const int folded = zero_point == ZeroPoint::InBiases ? convolution.inputs[0].grid.zero_point : 0;
  epilogue.columns = once({folded != 0 ? "corrected columns" : "columns", form}, memory,
                          [&] { return upload(column_pairs(convolution, columns, units, folded), memory); });
  return epilogue;
}

}  // namespace octile::cuda
