// Depthwise convolution. A task walks down a strip of columns and channels. It converts each input row to floats once,
// into a ring of rows that stays in the first-level cache.

#include <algorithm>

#include "core/error.h"
#include "engine/cpu/convolution.h"
#include "engine/cpu/epilogue.h"

namespace octile::cpu {
namespace {

constexpr int kMaxWindowRows = 32;
/// Floats hold every integer up to 2^24, and a tap adds at most 255 * 128.
constexpr int kMaxExactTaps = (1 << 24) / (255 * 128);
constexpr std::int64_t kRingBytes = 20 << 10;
constexpr std::int64_t kStripChannels = 64;

class DepthwiseConvolution {
 public:
  explicit DepthwiseConvolution(const Layer& layer)
      : vectors_(layer.machine.set.vectors),
        input_(layer.step.inputs[0]),
        output_(layer.step.outputs[0]),
        window_(layer.convolution.window),
        epilogue_(layer, true),
        ring_rows_((window_.kernel[0] - 1) * window_.dilation[0] + 1),
        channels_(piece_length(input_.channels, kStripChannels,
                               input_.channels > kStripChannels ? 2 * vectors_->lanes : vectors_->lanes)),
        strips_(ceil_div(input_.channels, channels_)) {
    weights_ = layer.cache.get(layer.convolution, "depthwise", [&] { return pack(layer.convolution.weights); });
    const std::int64_t fitting = kRingBytes / (ring_rows_ * window_.stride[1] * channels_ * kWordBytes);
    columns_ = piece_length(output_.width, std::max<std::int64_t>(fitting, 14), kDepthwiseOverrun);
    pieces_ = ceil_div(output_.width, columns_);

    // Bands of rows give each thread the part of the image that it has in other layers.
    const std::int64_t bands = std::min<std::int64_t>(useful_threads(layer), output_.height / 7);
    rows_ = ceil_div(output_.height, std::max<std::int64_t>(bands, 1));
    if (output_.height > 28) rows_ = piece_length(rows_, 14);
    bands_ = ceil_div(output_.height, rows_);
  }

  Kernel kernel() && {
    return {"depthwise", output_.images * bands_ * pieces_ * strips_,
            (ring_rows_ * row_floats() + columns_ * channels_) * kWordBytes, weights_,
            [self = std::move(*this)](std::int64_t task, Workspace& workspace) { self.run(task, workspace); }};
  }

 private:
  [[nodiscard]] std::int64_t input_columns(std::int64_t outputs) const {
    return (outputs - 1) * window_.stride[1] + (window_.kernel[1] - 1) * window_.dilation[1] + 1;
  }
  [[nodiscard]] std::int64_t row_floats() const { return input_columns(columns_) * channels_ + kMaxLanes; }
  /// Floats to a pixel of a strip: whole vectors.
  [[nodiscard]] std::int64_t pitch_of(std::int64_t strip) const {
    return std::min(channels_, round_up(input_.channels - strip * channels_, vectors_->lanes));
  }

  /// By strip, tap and channel.
  [[nodiscard]] Tensor pack(const Tensor& weights) const {
    const std::vector<float> values = to_floats(weights);
    const std::int64_t taps = window_.kernel[0] * window_.kernel[1];
    Tensor packed = allocate_bytes(strips_ * taps * channels_ * kWordBytes);
    for (std::int64_t channel = 0; channel < input_.channels; ++channel) {
      const std::int64_t strip = channel / channels_;
      float* first = static_cast<float*>(packed.data()) + strip * taps * channels_ + channel % channels_;
      for (std::int64_t tap = 0; tap < taps; ++tap) first[tap * pitch_of(strip)] = values[channel * taps + tap];
    }
    return packed;
  }

  void run(std::int64_t task, Workspace& workspace) const {
    const std::int64_t strip = task % strips_;
    const std::int64_t x = task / strips_ % pieces_ * columns_;
    const std::int64_t band = task / strips_ / pieces_;
    const std::int64_t top = band % bands_ * rows_;
    const std::int64_t columns = std::min(columns_, output_.width - x);
    const Staging staging{vectors_, Element::Float, pitch_of(strip)};
    RowPiece piece{.image = band / bands_,
                   .y = top * window_.stride[0] - window_.pad[0],
                   .x = x * window_.stride[1] - window_.pad[1],
                   .count = input_columns(columns),
                   .first_channel = strip * channels_,
                   .channels = std::min(channels_, input_.channels - strip * channels_)};

    auto* const ring = reinterpret_cast<float*>(workspace.scratch);
    // Spare lanes are computed too, and what other kernels left there could be subnormal numbers, which are slow.
    if (std::exchange(workspace.staged, 0) < 0) std::fill_n(ring, ring_rows_ * row_floats(), 0.0F);
    const auto slot = [&](std::int64_t y) { return ring + (y + window_.pad[0]) % ring_rows_ * row_floats(); };
    std::array<const float*, kMaxWindowRows> rows;
    const DepthwiseRow work{.rows = rows.data(),
                            .window = window_,
                            .weights = static_cast<const float*>(weights_->data()) +
                                       strip * window_.kernel[0] * window_.kernel[1] * channels_,
                            .channels = static_cast<int>(staging.pitch),
                            .pixels = static_cast<int>(columns),
                            .sums = ring + ring_rows_ * row_floats()};
    for (std::int64_t y = top; y < std::min(output_.height, top + rows_); ++y) {
      const std::int64_t first = y * window_.stride[0] - window_.pad[0];
      for (piece.y = std::max(piece.y, first); piece.y < first + ring_rows_; ++piece.y) {
        stage_row(input_, piece, staging, workspace, reinterpret_cast<std::byte*>(slot(piece.y)));
      }
      for (int row = 0; row < window_.kernel[0]; ++row) rows[row] = slot(first + row * window_.dilation[0]);
      vectors_->depthwise(work);
      epilogue_.finish({work.sums, staging.pitch, (piece.image * output_.height + y) * output_.width + x, columns,
                        piece.first_channel, static_cast<int>(piece.channels)},
                       workspace);
    }
  }

  const VectorKernels* vectors_;
  Image input_;
  Image output_;
  Window window_;
  Epilogue epilogue_;
  std::int64_t ring_rows_;
  std::int64_t channels_;  ///< Of a whole strip.
  std::int64_t strips_;
  std::shared_ptr<const Tensor> weights_;
  std::int64_t columns_ = 0;  ///< Of a whole piece of an output row.
  std::int64_t pieces_ = 0;
  std::int64_t rows_ = 0;  ///< Of a whole band.
  std::int64_t bands_ = 0;
};

}  // namespace

bool suits_depthwise(const Layer& layer) {
  const Shape& shape = layer.convolution.weights.shape();
  return shape[0] > 1 && shape[0] == layer.convolution.groups && shape[1] == 1 && shape[2] <= kMaxWindowRows &&
         shape[2] * shape[3] <= kMaxExactTaps;
}

Kernel depthwise_kernel(const Layer& layer) { return DepthwiseConvolution(layer).kernel(); }

}  // namespace octile::cpu
