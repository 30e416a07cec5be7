#include "engine/cuda/plan/epilogue.h"

#include <algorithm>
#include <cmath>

#include "core/tensors.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

using Path = Epilogue::Path;

bool has_residual(const Step& step) { return residual_of(step) != nullptr; }

bool adds_late(const Step& step) {
  const auto& convolution = std::get<Convolution>(step.operation);
  return has_residual(step) && convolution.residual_after_activation &&
         convolution.activation.kind != Activation::Kind::None;
}

Epilogue::InnerGrid inner_grid(const InnerFormat& format) {
  if (!is_8bit(format.type)) return {};
  const auto lowest = static_cast<float>((format.type == DataType::Int8 ? -128 : 0) - format.grid.zero_point);
  return {format.grid.scale, 1 / format.grid.scale, lowest, lowest + 255};
}

/// Whether every run of `run` channels can move whole, in aligned accesses. `may_overrun` the last channel.
bool has_aligned_runs(const Operand& operand, int run, bool may_overrun) {
  const bool whole = operand.shape[1] % run == 0;
  const std::int64_t alignment = whole ? std::min<std::int64_t>(run, 16 / element_size(operand.type)) : run;
  return (whole || may_overrun) && operand.offset % alignment == 0 && pixel_pitch(operand) % alignment == 0;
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
Units express_in_levels(Epilogue& epilogue, bool has_gains) {
  View& output = epilogue.outputs[0].view;
  const Units units{output.scale, output.zero};
  Function& clip = epilogue.activation;
  if (clip.kind == Activation::Kind::Silu) {
    const double unit = 2.0 / clip.alpha;
    clip.beta = static_cast<float>(clip.beta * unit * unit * unit / 2);
    output.inverse_scale = units.factor(unit / 2);
    return {unit};
  }
  if (is_curve(clip.kind) || has_gains) return {};
  clip = in_levels(clip, output);
  return units;
}

bool suits_activation(const Step& step, Path path) {
  const auto& operation = std::get<Convolution>(step.operation);
  const auto& [kind, alpha, beta, slopes] = operation.activation;
  if (path == Path::Levels) {
    if (operation.row_grids) return false;
    if (adds_late(step) && (!step.gains.empty() || kind == Activation::Kind::Clip)) return false;
    if (kind == Activation::Kind::Silu && !std::isnormal(alpha)) return false;
  }
  return is_curve(kind) || kind == Activation::Kind::None || kind == Activation::Kind::Clip;
}

}  // namespace

Function in_levels(Function clip, const View& output) {
  const Units units{output.scale, output.zero};
  clip.alpha = units.value(clip.alpha);
  clip.beta = units.value(clip.beta);
  const bool saturation_clips = !output.float8 && clip.alpha < 0.5F && clip.beta > 254.5F;
  return saturation_clips ? Function{} : clip;
}

bool suits(const Step& convolution, Path path, int run) {
  const std::vector<Operand>& outputs = convolution.outputs;
  const auto is_aligned = [&](const Operand& output) { return has_aligned_runs(output, run, output.owns_gaps); };
  const auto is_own = [&](const Operand& operand) { return element_size(operand.type) == static_cast<int>(path); };
  if (!suits_activation(convolution, path) || !std::ranges::all_of(outputs, is_aligned)) return false;
  const std::int64_t own = std::ranges::count_if(outputs, is_own);
  if (has_residual(convolution)) {
    // The last run of a lone pixel could end past a caller's buffer.
    const Operand& residual = convolution.inputs[1];
    if (!has_aligned_runs(residual, run, raster_of(residual).count > 1)) return false;
    if (path == Path::Levels ? !is_own(residual) : own == 0 && element_size(residual.type) > static_cast<int>(path))
      return false;
  }
  // A kernel that multiplies FP8 writes no other bytes.
  const bool float8 = convolution.inputs[0].type == DataType::Float8E4M3;
  const std::int64_t bytes = float8 ? std::ranges::count(outputs, DataType::Float8E4M3, &Operand::type)
                                    : std::ranges::count_if(outputs, is_8bit, &Operand::type);
  if (path == Path::Levels)
    return (float8 ? !has_residual(convolution) : is_8bit(convolution.inputs[0].type)) && outputs.size() == 1 &&
           bytes == 1;
  return own <= 1 && bytes <= 1 && own + bytes == std::ssize(outputs);
}

bool suits_gate(const Step& convolution, int columns) {
  return !std::get<Convolution>(convolution.operation).gate || columns % kGatedColumns == 0;
}

Path choose_path(const Step& convolution, int columns) {
  if (std::get<Convolution>(convolution.operation).gate) return Path::Gated;
  for (const Path path : {Path::Levels, Path::Halves, Path::Floats}) {
    if (suits(convolution, path, run_length(path, columns))) return path;
  }
  return Path::General;
}

int staging_bytes(const Step& convolution, Path path, int elements) {
  const bool stages = has_residual(convolution) && path != Path::General;
  return stages ? elements * static_cast<int>(element_size(convolution.inputs[1].type)) : 0;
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
    epilogue.outputs[by_type ? static_cast<int>(has_levels(output.type)) : epilogue.output_count] =
        pixels_of(output, memory);
    ++epilogue.output_count;
  }
  if (has_residual(convolution)) {
    epilogue.residual = pixels_of(convolution.inputs[1], memory);
    epilogue.residual_kind =
        adds_late(convolution) ? Epilogue::Residual::AfterActivation : Epilogue::Residual::BeforeActivation;
  }
  if (operation.activation.kind == Activation::Kind::PRelu)
    epilogue.slopes = upload_padded("slopes", operation.activation.slopes, columns.count, memory);
  const std::array form{columns.count, columns.run, static_cast<int>(path)};
  const Units units = path == Path::Levels ? express_in_levels(epilogue, !convolution.gains.empty()) : Units{};
  if (path == Path::Levels) {
    float& scale = epilogue.residual.view.scale;
    scale = (adds_late(convolution) ? Units{epilogue.outputs[0].view.scale} : units).factor(scale);
  }
  if (operation.gate) std::ranges::transform(*operation.gate, epilogue.gate, inner_grid);
  if (!convolution.gains.empty()) {
    epilogue.gains = once({"gains", form}, memory, [&] {
      std::vector<float> gains = convolution.gains;
      for (float& gain : gains) gain *= path == Path::Levels ? epilogue.outputs[0].view.inverse_scale : 1;
      gains.resize(columns.count);
      return upload(gains, memory);
    });
  }
  if (operation.row_grids) {
    const Pixels grids = pixels_of(convolution.inputs.back(), memory);
    epilogue.row_grids = reinterpret_cast<const float*>(grids.view.data);
    epilogue.row_grids_pitch = grids.pitch;
    epilogue.weight_sums = once({"weight sums", form}, memory, [&] {
      const std::vector<std::int32_t> sums = zero_point_corrections(convolution, columns, -1);
      return upload(std::vector<float>(sums.begin(), sums.end()), memory);
    });
  }
  const int folded = zero_point == ZeroPoint::InBiases ? convolution.inputs[0].grid.zero_point : 0;
  epilogue.columns = once({folded != 0 ? "corrected columns" : "columns", form}, memory,
                          [&] { return upload(column_pairs(convolution, columns, units, folded), memory); });
  return epilogue;
}

}  // namespace octile::cuda
