#include "engine/cpu/bands.h"

#include <algorithm>

namespace octile::cpu {
namespace {

Operand staged_input(const Step& step) {
  Operand input = step.inputs[0];
  input.grid.scale = input_scale(step);
  return input;
}

/// Whether the input's pixels are rows for the multiplier as they lie, and close enough to share the caches well.
bool is_staged_already(const Layer& layer, const Geometry& shape) {
  const DataType type = layer.step.inputs[0].type;
  return (shape.element == Element::Float || (shape.element == Element::Byte && type == DataType::UInt8)) &&
         is_matrix_product(layer) && !is_narrow(layer.step) && shape.granule == 1 && shape.groups == 1 &&
         shape.pixel_bytes() % kWordBytes == 0 && shape.input.pixel_stride <= 4 * shape.channels;
}

}  // namespace

Geometry::Geometry(const Layer& layer, Element elements, int panel, int row_granule)
    : element(elements),
      granule(row_granule),
      input(staged_input(layer.step)),
      window(layer.convolution.window),
      height(layer.step.outputs[0].shape[2]),
      width(layer.step.outputs[0].shape[3]),
      groups(layer.convolution.groups) {
  if (is_matrix_product(layer)) {
    input.width = width = input.images * height * width;
    input.images = input.height = height = 1;
    input.pixel_stride = pixel_pitch(layer.step.inputs[0]);
  }
  if (window.kernel[1] == 1) column_step = std::exchange(window.stride[1], 1);

  // Float groups stay apart, because zero times infinity would leak from one to the next.
  const std::int64_t all_filters = layer.convolution.weights.shape()[0];
  for (std::int64_t count = 2; count * (all_filters / groups) <= panel; ++count) {
    if (groups % count == 0 && element != Element::Float) merged = count;
  }
  groups /= merged;
  channels = input.channels / groups;
  filters = all_filters / groups;

  run_taps = window.dilation[1] == 1 ? window.kernel[1] : 1;
  runs = window.kernel[0] * (window.kernel[1] / run_taps);
  run_words = round_up(ceil_div(run_taps * pixel_bytes(), kWordBytes), granule);
}

Bands::Bands(const Layer& layer, const Geometry& shape, std::int64_t count, std::int64_t unit)
    : shape_(shape),
      staging_{layer.machine.set.vectors, shape.element, shape.channels, zero_byte(layer, shape.element)},
      initial_(cpu::initial_sums(layer, shape.element)),
      in_place_(is_staged_already(layer, shape)),
      window_step_(in_place_ ? shape.input.bytes(shape.input.pixel_stride)
                             : shape.window.stride[1] * shape.pixel_bytes()),
      rows_(ceil_div(shape.height, count)),
      columns_(shape.width) {
  if (count >= 2 * shape.height)
    columns_ = std::min(columns_, round_up(ceil_div(columns_, count / shape.height), unit));
  across_ = ceil_div(shape.width, columns_);
  per_image_ = ceil_div(shape.height, rows_) * across_;
  span_ = shape.granule > 1 ? shape.staged_windows(columns_) : columns_;
  lay_out();
}

void Bands::lay_out() {
  const Window& window = shape_.window;
  row_bytes_ = shape_.staged_windows(columns_) * window_step_;
  const auto phase_of = [&](int row) {
    return std::ranges::find(phases_, row * window.dilation[0] % window.stride[0], &Phase::remainder);
  };
  for (int row = 0; row < window.kernel[0]; ++row) {
    if (phase_of(row) == phases_.end()) phases_.push_back({row * window.dilation[0] % window.stride[0]});
    phase_of(row)->extra_rows = row * window.dilation[0] / window.stride[0];
  }
  for (Phase& phase : phases_) {
    phase.offset = staged_bytes_;
    staged_bytes_ += (rows_ + phase.extra_rows) * row_bytes_;
  }
  // Runs and rows are read in whole vectors or granules; what lies beyond them meets zero weights or is dropped.
  staged_bytes_ = round_up(staged_bytes_ + shape_.granule * window_step_ + kMaxVectorBytes, kMaxVectorBytes);

  for (int row = 0; row < window.kernel[0]; ++row) {
    const std::int64_t start = phase_of(row)->offset + row * window.dilation[0] / window.stride[0] * row_bytes_;
    for (std::int64_t tap = 0; tap < window.kernel[1]; tap += shape_.run_taps) {
      run_offsets_.push_back(static_cast<std::int32_t>(start + tap * window.dilation[1] * shape_.pixel_bytes()));
    }
  }
  row_offsets_.resize(rows_ * span_ + 1, static_cast<std::int32_t>(rows_ * row_bytes_));
  for (std::int64_t row = 0; row < rows_; ++row) {
    for (std::int64_t i = 0; i < span_; ++i)
      row_offsets_[row * span_ + i] = static_cast<std::int32_t>(row * row_bytes_ + i * window_step_);
  }
}

Band Bands::at(std::int64_t index) const {
  const std::int64_t plane = index / per_image_;
  Band band{.group = plane / shape_.input.images,
            .image = plane % shape_.input.images,
            .y = index % per_image_ / across_ * rows_,
            .x = index % per_image_ % across_ * columns_};
  band.rows = std::min(rows_, shape_.height - band.y);
  band.columns = std::min(columns_, shape_.width - band.x);
  band.first_pixel = (band.image * shape_.height + band.y) * shape_.width + band.x;
  band.windows = (band.rows - 1) * span_ + band.columns;
  return band;
}

void Bands::stage(const Band& band, const Workspace& workspace, std::byte* staged) const {
  if (in_place_) return;
  const Window& window = shape_.window;
  RowPiece piece{.image = band.image,
                 .x = band.x * window.stride[1] * shape_.column_step - window.pad[1],
                 .step = shape_.column_step,
                 .count = (band.columns - 1) * window.stride[1] + (window.kernel[1] - 1) * window.dilation[1] + 1,
                 .first_channel = band.group * shape_.channels,
                 .channels = shape_.channels};
  for (const Phase& phase : phases_) {
    for (std::int64_t row = 0; row < band.rows + phase.extra_rows; ++row) {
      piece.y = (band.y + row) * window.stride[0] + phase.remainder - window.pad[0];
      stage_row(shape_.input, piece, staging_, workspace, staged + phase.offset + row * row_bytes_);
    }
  }
}

const std::byte* Bands::source(const Band& band, const Workspace& workspace, const std::byte* staged) const {
  return in_place_ ? shape_.input.address(workspace, shape_.input.pixel(0, 0, band.x)) : staged;
}

Rows Bands::rows(const std::byte* staged, std::int64_t first_window, std::int64_t windows) const {
  return {.data = staged,
          .offsets = &row_offsets_[first_window],
          .count = static_cast<int>(windows),
          .run_offsets = run_offsets_.data(),
          .runs = static_cast<int>(shape_.runs),
          .run_words = static_cast<int>(shape_.run_words),
          .pitch = shape_.runs == 1 && rows_ == 1 ? window_step_ : 0};
}

}  // namespace octile::cpu
