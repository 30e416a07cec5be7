#include "engine/cpu/epilogue.h"

#include <algorithm>
#include <cmath>

namespace octile::cpu {
namespace {

bool is_curve(Activation::Kind kind) {
  using enum Activation::Kind;
  return std::ranges::count(std::array{Clip, LeakyRelu, Silu, HardSwish, Gelu}, kind) > 0;
}

/// Whether VectorKernels::requantize can do all the work.
bool fits_one_pass(const Convolution& convolution, const Step& step, bool float_sums) {
  using enum Activation::Kind;
  const Activation::Kind kind = convolution.activation.kind;
  if (step.outputs.size() > 1 || !is_8bit(step.outputs[0].type) || !(step.outputs[0].grid.scale > 0)) return false;
  if (convolution.row_grids) return false;
  if (step.inputs.size() == 1) return kind == None || is_curve(kind);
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
  if (fits_one_pass(layer.convolution, step, float_sums)) {
    fold_into_one_pass(step);
  } else if (is_curve(activation_.kind) && (!residual_ || residual_after_activation_)) {
    constants_.curve = function_of(std::exchange(activation_, {}));
  }
  tables_ = layer.cache.keep(one_pass_ ? "levels" : "reals", [&] { return tables_of(layer); });
}

Epilogue::Tables Epilogue::tables_of(const Layer& layer) const {
  const Step& step = layer.step;
  Tables tables{layer.convolution.weight_scales, layer.convolution.bias, step.gains,
                layer.convolution.activation.slopes};
  const bool curved = one_pass_ && constants_.curve.kind != Activation::Kind::None;
  const double unit = one_pass_ && !curved ? step.outputs[0].grid.scale : 1;
  if (curved) {
    tables.gains.resize(tables.scales.size(), 1);
    for (float& gain : tables.gains) gain /= step.outputs[0].grid.scale;
  }
  const double residual_zero =
      one_pass_ && residual_ ? double{constants_.residual_scale} * step.inputs[1].grid.zero_point : 0;
  for (float& scale : tables.scales) scale = static_cast<float>(double{scale} * input_scale(step) / unit);
  for (float& bias : tables.biases) bias = static_cast<float>(double{bias} / unit - residual_zero);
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
void Epilogue::fold_into_one_pass(const Step& step) {
  one_pass_ = true;
  const bool curved = !step.gains.empty() || !only_clips(activation_);
  const DataType sums_type = constants_.sums_type;
  constants_ = rounding_to(step.outputs[0], curved ? Activation{} : activation_);
  constants_.sums_type = sums_type;
  constants_.output_pitch = outputs_[0].pitch;
  if (curved) {
    constants_.curve = activation_.kind == Activation::Kind::None
                           ? Function{Activation::Kind::Clip, -HUGE_VALF, HUGE_VALF}
                           : function_of(activation_);
  }
  if (residual_) {
    constants_.signed_residual = step.inputs[1].type == DataType::Int8;
    constants_.residual_pitch = residual_->pitch;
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

void Epilogue::finish(const Sums& sums, Workspace& workspace) const {
  if (one_pass_) {
    Requantization work = scaling_of(sums, workspace);
    if (!tables_->gains.empty()) work.gains = &tables_->gains[sums.first_channel];
    if (residual_) work.residual = reinterpret_cast<const std::uint8_t*>(residual_->of(sums, workspace).data);
    work.output = reinterpret_cast<std::uint8_t*>(outputs_[0].of(sums, workspace).data);
    vectors_->requantize(work);
    return;
  }
  if (const Block output = outputs_[0].of(sums, workspace); output.type == DataType::Float32 && outputs_.size() == 1 &&
                                                            !residual_ && activation_.kind == Activation::Kind::None &&
                                                            sums.channels % vectors_->lanes == 0) {
    vectors_->rescale(scaling_of(sums, workspace), reinterpret_cast<float*>(output.data), output.row_stride);
    return;
  }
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

  vectors_->rescale(scaling_of(sums, workspace), workspace.first, pitch);
  if (residual_ && !residual_after_activation_) add_residual();
  vectors_->activate({activation_.kind, activation_.alpha, activation_.beta, slopes, pitch}, workspace.first, count);
  if (residual_ && residual_after_activation_) add_residual();
  if (outputs_.size() > 1) vectors_->store(workspace.first, pitch, outputs_[1].of(sums, workspace));
  if (!tables_->gains.empty())
    vectors_->scale_columns(workspace.first, sums.pixels, pitch, &tables_->gains[sums.first_channel]);
  vectors_->store(workspace.first, pitch, outputs_[0].of(sums, workspace));
}

}  // namespace octile::cpu
