#include "engine/cpu/epilogue.h"

#include <algorithm>
#include <cmath>

#include "engine/cpu/curve_pieces.h"

namespace octile::cpu {
namespace {

bool is_curve(Activation::Kind kind) {
  using enum Activation::Kind;
  return std::ranges::count(std::array{Clip, LeakyRelu, Silu, HardSwish, Gelu}, kind) > 0;
}

/// Whether there is a residual that can be a Requantization's addends.
bool adds_floats_first(const Convolution& convolution, const Step& step) {
  const Operand* const residual = residual_of(step);
  return residual != nullptr && residual->type == DataType::Float32 &&
         (!convolution.residual_after_activation || convolution.activation.kind == Activation::Kind::None);
}

// Whether VectorKernels::requantize can do all the work, for each kind of output.

bool ends_in_floats(const Convolution& convolution, const Step& step) {
  const Activation::Kind kind = convolution.activation.kind;
  return step.outputs.size() == 1 && step.outputs[0].type == DataType::Float32 &&
         (residual_of(step) == nullptr || adds_floats_first(convolution, step)) &&
         (kind == Activation::Kind::None || is_curve(kind));
}

bool ends_in_levels(const Convolution& convolution, const Step& step, bool float_sums) {
  using enum Activation::Kind;
  const Activation::Kind kind = convolution.activation.kind;
  if (step.outputs.size() > 1 || !is_8bit(step.outputs[0].type) || !(step.outputs[0].grid.scale > 0)) return false;
  if (convolution.row_grids || (kind == Silu && !has_pieces(convolution.activation))) return false;
  if (residual_of(step) == nullptr) return kind == None || is_curve(kind);
  return !float_sums && is_8bit(step.inputs[1].type) && step.gains.empty() &&
         (kind == None || (kind == Clip && !convolution.residual_after_activation));
}

/// Vectors are read whole, also at the last channel.
void pad(std::vector<float>& per_channel) { per_channel.resize(per_channel.size() + 2 * kMaxLanes); }

}  // namespace

Requantization rounding_to(const Operand& output, const Activation& clip) {
  const bool is_signed = output.type == DataType::Int8;
  const int zero_point = output.grid.zero_point + (is_signed ? 128 : 0);
  const auto level = [&](float value) {
    return static_cast<int>(std::clamp(double{std::nearbyint(value / output.grid.scale)} + zero_point, 0.0, 255.0));
  };
  const bool clips = clip.kind == Activation::Kind::Clip;
  const int highest = clips ? level(clip.beta) : 255;
  return {.signed_output = is_signed,
          .zero_point = zero_point,
          .lowest = clips ? std::min(level(clip.alpha), highest) : 0,
          .highest = highest};
}

Epilogue::Epilogue(const Layer& layer, bool float_sums)
    : vectors_(layer.machine.set.vectors),
      activation_{layer.convolution.activation.kind, layer.convolution.activation.alpha,
                  layer.convolution.activation.beta},
      residual_after_activation_(layer.convolution.residual_after_activation),
      constants_{.sums_type = float_sums ? DataType::Float32 : DataType::Int32} {
  const Step& step = layer.step;
  if (const Operand* residual = residual_of(step)) residual_.emplace(*residual);
  if (layer.convolution.row_grids) row_grids_.emplace(step.inputs.back());
  for (const Operand& output : step.outputs) outputs_.emplace_back(output);
  if (ends_in_levels(layer.convolution, step, float_sums)) {
    restate_in_levels(step);
  } else {
    if (ends_in_floats(layer.convolution, step)) passes_ = Passes::OneToFloats;
    adds_first_ = adds_floats_first(layer.convolution, step);
    if (is_curve(activation_.kind) && (!residual_ || residual_after_activation_ || adds_first_))
      constants_.curve = function_of(std::exchange(activation_, {}));
  }
  constants_.output_pitch = outputs_[0].pitch;
  if (residual_) constants_.residual_pitch = residual_->pitch;
  tables_ = layer.cache.keep(passes_ == Passes::OneToLevels ? "levels" : "reals", [&] { return tables_of(layer); });
}

Epilogue::Tables Epilogue::tables_of(const Layer& layer) const {
  const Step& step = layer.step;
  Tables tables{.scales = layer.convolution.weight_scales,
                .biases = layer.convolution.bias,
                .gains = step.gains,
                .slopes = layer.convolution.activation.slopes};
  const bool levels = passes_ == Passes::OneToLevels;
  const bool curved = levels && constants_.curve.kind != Activation::Kind::None;
  const double unit = levels && !curved ? step.outputs[0].grid.scale : 1;
  if (curved) {
    if (has_pieces(activation_)) tables.pieces = fit_pieces(activation_);
    tables.gains.resize(tables.scales.size(), 1);
    for (float& gain : tables.gains) gain /= step.outputs[0].grid.scale;
  }
  const double residual_zero =
      levels && residual_ ? double{constants_.residual_scale} * step.inputs[1].grid.zero_point : 0;
  for (float& scale : tables.scales) scale = static_cast<float>(double{scale} * input_scale(step) / unit);
  for (float& bias : tables.biases) bias = static_cast<float>(double{bias} / unit - residual_zero);
  if (levels && !curved) {
    const float top =
        (activation_.kind == Activation::Kind::Clip ? activation_.beta : HUGE_VALF) / step.outputs[0].grid.scale;
    for (std::size_t i = 0; const float gain : std::exchange(tables.gains, {})) {
      tables.scales[i] *= gain;
      tables.biases[i++] *= gain;
      tables.ceilings.push_back(std::min(top * gain, static_cast<float>(255 - constants_.zero_point)));
    }
    if (!tables.ceilings.empty()) pad(tables.ceilings);
  }
  pad(tables.scales);
  pad(tables.biases);
  pad(tables.slopes);
  if (row_grids_) {
    for (const std::int64_t sum : weight_sums(layer.convolution)) tables.weight_sums.push_back(static_cast<float>(sum));
    pad(tables.weight_sums);
  }
  if (!tables.gains.empty()) pad(tables.gains);
  return tables;
}

/// Without a curve, everything is restated in steps of the output's grid. With one, the gains are.
void Epilogue::restate_in_levels(const Step& step) {
  passes_ = Passes::OneToLevels;
  // Gains would move any other lower bound by channel.
  const bool fixed_floor =
      activation_.kind == Activation::Kind::None || (activation_.alpha == 0 && activation_.beta >= 0);
  const bool curved = !only_clips(activation_) || (!step.gains.empty() && !fixed_floor);
  const DataType sums_type = constants_.sums_type;
  constants_ = rounding_to(step.outputs[0], curved ? Activation{} : activation_);
  constants_.sums_type = sums_type;
  if (curved) constants_.curve = function_of(activation_);
  if (residual_) {
    constants_.signed_residual = step.inputs[1].type == DataType::Int8;
    constants_.residual_scale = step.inputs[1].grid.scale / step.outputs[0].grid.scale;
  }
}

Requantization Epilogue::scaling_of(const Sums& sums, const Workspace& workspace) const {
  Requantization work = constants_;
  work.sums = sums.data;
  work.sums_pitch = sums.pitch;
  work.pixels = sums.pixels;
  work.channels = sums.channels;
  work.scales = &tables_->scales[sums.first_channel];
  work.biases = &tables_->biases[sums.first_channel];
  if (adds_first_) work.addends = reinterpret_cast<const float*>(residual_->of(sums, workspace).data);
  if (row_grids_) {
    const Block grids = row_grids_->of({.first_pixel = sums.first_pixel}, workspace);
    work.row_grids = reinterpret_cast<const float*>(grids.data);
    work.row_grids_pitch = row_grids_->pitch;
    work.weight_sums = &tables_->weight_sums[sums.first_channel];
  }
  return work;
}

Upcoming Epilogue::destination(const Sums& sums, const Workspace& workspace) const {
  const Pixels& output = outputs_.back();
  return {output.of(sums, workspace).data, output.bytes(output.pitch), output.bytes(sums.channels)};
}

bool Epilogue::suits_tiles() const {
  if (passes_ == Passes::OneToLevels) return constants_.sums_type == DataType::Int32;
  return passes_ == Passes::OneToFloats && !row_grids_ && only_clips({constants_.curve.kind});
}

Requantization Epilogue::one_pass_of(const Sums& sums, const Workspace& workspace) const {
  Requantization work = scaling_of(sums, workspace);
  std::byte* const output = outputs_[0].of(sums, workspace).data;
  if (passes_ == Passes::OneToFloats) {
    work.floats = reinterpret_cast<float*>(output);
    return work;
  }
  work.pieces = &tables_->pieces;
  if (!tables_->gains.empty()) work.gains = &tables_->gains[sums.first_channel];
  if (!tables_->ceilings.empty()) work.ceilings = &tables_->ceilings[sums.first_channel];
  if (residual_) work.residual = reinterpret_cast<const std::uint8_t*>(residual_->of(sums, workspace).data);
  work.output = reinterpret_cast<std::uint8_t*>(output);
  return work;
}

void Epilogue::finish(const Sums& sums, Workspace& workspace) const {
  if (passes_ != Passes::Several) return vectors_->requantize(one_pass_of(sums, workspace));
  const std::int64_t step = kBlockFloats / round_up(sums.channels, vectors_->lanes);
  for (std::int64_t done = 0; done < sums.pixels; done += step) {
    Sums part = sums;
    part.data = static_cast<const float*>(sums.data) + done * sums.pitch;
    part.first_pixel += done;
    part.pixels = std::min(step, sums.pixels - done);
    finish_in_floats(part, workspace);
  }
}

void Epilogue::finish_in_floats(const Sums& sums, Workspace& workspace) const {
  const std::int64_t pitch = round_up(sums.channels, vectors_->lanes);
  const std::int64_t count = sums.pixels * pitch;
  const auto add_residual = [&] {
    vectors_->load(residual_->of(sums, workspace), workspace.second, pitch);
    vectors_->combine(Elementwise::Op::Add, workspace.first, workspace.second, count);
  };
  const float* slopes = activation_.kind == Activation::Kind::PRelu ? &tables_->slopes[sums.first_channel] : nullptr;

  Requantization work = scaling_of(sums, workspace);
  work.floats = workspace.first;
  work.output_pitch = pitch;
  vectors_->requantize(work);
  if (residual_ && !adds_first_ && !residual_after_activation_) add_residual();
  vectors_->activate({activation_.kind, activation_.alpha, activation_.beta, slopes, pitch}, workspace.first, count);
  if (residual_ && !adds_first_ && residual_after_activation_) add_residual();
  if (outputs_.size() > 1) vectors_->store(workspace.first, pitch, outputs_[1].of(sums, workspace));
  if (!tables_->gains.empty())
    vectors_->scale_columns(workspace.first, sums.pixels, pitch, &tables_->gains[sums.first_channel]);
  vectors_->store(workspace.first, pitch, outputs_[0].of(sums, workspace));
}

}  // namespace octile::cpu
