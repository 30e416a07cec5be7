// Depthwise convolution. A task walks down a strip of columns and channels.
//
// Lines   It stacks as many input rows as a word holds elements into a line, and keeps the lines under the window in a
//         ring that stays in the first-level cache.
// Shifts  Where those lines hold more rows than the window has, they serve the next output rows too, with weights that
//         are shifted down. Four rows of bytes give two rows of a 3x3 layer.

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/error.h"
#include "engine/cpu/convolution.h"
#include "engine/cpu/epilogue.h"

namespace octile::cpu {
namespace {

constexpr int kMaxWindowRows = 64;
constexpr std::int64_t kRingBytes = 20 << 10;
constexpr std::int64_t kStripChannels = 64;
constexpr std::int64_t kStripSums = 3072;  ///< About so many are finished at once.

const Multiplier& depthwise_multiplier(const Layer& layer) {
  const KernelSet& set = layer.machine.set;
  if (layer.convolution.weights.type() == DataType::Float32) return set.vectors->floats;
  return set.bytes != nullptr ? *set.bytes : *set.shorts;
}

/// How the rows of a window lie in lines.
struct Stacking {
  Stacking(const Window& window, Element element)
      : rows(kWordBytes / static_cast<int>(element)),
        lines(ceil_div(window.kernel[0], rows)),
        shifts(window.dilation[0] == 1 ? (lines * rows - window.kernel[0]) / window.stride[0] + 1 : 1),
        spacing(rows * window.dilation[0]),
        unit(std::gcd(shifts * window.stride[0], spacing)),
        slots((lines - 1) * spacing / unit + 1) {}

  std::int64_t rows;  ///< In a line.
  std::int64_t lines;
  std::int64_t shifts;
  std::int64_t spacing;  ///< Input rows from one line of a window to the next.
  std::int64_t unit;     ///< Lines start at multiples of so many input rows from a task's first.
  std::int64_t slots;    ///< Of the ring.
};

class DepthwiseConvolution {
 public:
  explicit DepthwiseConvolution(const Layer& layer)
      : multiplier_(depthwise_multiplier(layer)),
        lanes_(multiplier_.panel / 2),
        input_(layer.step.inputs[0]),
        output_(layer.step.outputs[0]),
        window_(layer.convolution.window),
        stacking_(window_, multiplier_.element),
        epilogue_(layer, multiplier_.element == Element::Float),
        zero_byte_(zero_byte(layer, multiplier_.element)),
        initial_(initial_sums(layer, multiplier_.element)),
        padding_(kStripChannels * kWordBytes, static_cast<std::byte>(layer.step.inputs[0].grid.zero_point)),
        channels_(std::min(kStripChannels, round_up(input_.channels, multiplier_.panel))),
        strips_(ceil_div(input_.channels, channels_)) {
    const std::string layout = formatted("depthwise {} {}", stacking_.shifts, window_.stride[0]);
    weights_ = layer.cache.get(layer.convolution, layout, [&] { return pack(layer.convolution.weights); });
    const std::int64_t fitting = kRingBytes / (stacking_.slots * window_.stride[1] * channels_ * kWordBytes);
    columns_ =
        piece_length(output_.width, std::clamp<std::int64_t>(fitting, 14, kStripSums / channels_), kDepthwisePixels);
    pieces_ = ceil_div(output_.width, columns_);
    line_pitch_ = input_columns(columns_) * lanes_ * kWordBytes;

    // Bands of rows give each thread the part of the image that it has in other layers.
    const std::int64_t bands = std::min<std::int64_t>(useful_threads(layer), output_.height / 7);
    rows_ = ceil_div(output_.height, std::max<std::int64_t>(bands, 1));
    rows_ = piece_length(rows_, output_.height > 28 ? 14 : rows_, stacking_.shifts);
    bands_ = ceil_div(output_.height, rows_);
    rows_at_once_ = pieces_ == 1 ? std::max<std::int64_t>(kStripSums / (columns_ * channels_), 1) : 1;
  }

  Kernel kernel() && {
    return {"depthwise", output_.images * bands_ * pieces_ * strips_,
            stacking_.slots * slot_bytes() + rows_at_once_ * columns_ * channels_ * kWordBytes, weights_,
            [self = std::move(*this)](std::int64_t task, Workspace& workspace) { self.run(task, workspace); }};
  }

 private:
  [[nodiscard]] std::int64_t input_columns(std::int64_t outputs) const {
    return (outputs - 1) * window_.stride[1] + (window_.kernel[1] - 1) * window_.dilation[1] + 1;
  }
  [[nodiscard]] std::int64_t slot_bytes() const { return channels_ / lanes_ * line_pitch_; }
  /// Where the weights of a vector of channels start, in bytes.
  [[nodiscard]] std::int64_t weights_at(std::int64_t shift, std::int64_t channel) const {
    return (shift * round_up(input_.channels, lanes_) + channel) * stacking_.lines * window_.kernel[1] * kWordBytes;
  }

  /// By shift, vector of channels, line, column, channel and row.
  [[nodiscard]] Tensor pack(const Tensor& weights) const {
    const std::vector<float> values = to_floats(weights);
    Tensor packed = allocate_bytes(weights_at(stacking_.shifts, 0));
    const auto fill = [&]<typename T>(T* elements) {
      for (std::int64_t shift = 0; shift < stacking_.shifts; ++shift) {
        const float* value = values.data();
        for (std::int64_t channel = 0; channel < input_.channels; ++channel) {
          const std::int64_t first = weights_at(shift, channel - channel % lanes_) / kWordBytes + channel % lanes_;
          for (std::int64_t tap = 0; tap < window_.kernel[0] * window_.kernel[1]; ++tap) {
            const std::int64_t row = tap / window_.kernel[1] + shift * window_.stride[0];
            const std::int64_t word =
                first + (row / stacking_.rows * window_.kernel[1] + tap % window_.kernel[1]) * lanes_;
            elements[word * stacking_.rows + row % stacking_.rows] = static_cast<T>(*value++);
          }
        }
      }
    };
    if (multiplier_.element == Element::Byte) fill(static_cast<std::int8_t*>(packed.data()));
    if (multiplier_.element == Element::Short) fill(static_cast<std::int16_t*>(packed.data()));
    if (multiplier_.element == Element::Float) fill(static_cast<float*>(packed.data()));
    return packed;
  }

  /// The line that starts at the piece's row.
  void stage_line(const RowPiece& piece, const Workspace& workspace, std::byte* line) const {
    const std::int64_t begin = std::clamp<std::int64_t>(-piece.x, 0, piece.count);
    const std::int64_t end = std::clamp<std::int64_t>(input_.width - piece.x, begin, piece.count);
    const Block origin = input_.block(workspace, piece.first_channel, 1, 0, 1);
    RowStack stack{.type = origin.type,
                   .zero_point = origin.grid.zero_point,
                   .pixels = static_cast<int>(end - begin),
                   .channels = static_cast<int>(piece.channels)};
    for (std::int64_t row = 0; row < stacking_.rows; ++row) {
      const std::int64_t y = piece.y + row * window_.dilation[0];
      const bool inside = y >= 0 && y < input_.height && begin < end;
      stack.rows[row] =
          inside ? origin.data + input_.bytes(input_.pixel(piece.image, y, piece.x + begin)) : padding_.data();
      stack.steps[row] = inside ? input_.bytes(input_.pixel_stride) : 0;
    }
    multiplier_.stack_rows(stack, line + begin * lanes_ * kWordBytes, line_pitch_);
  }

  void run(std::int64_t task, Workspace& workspace) const {
    const std::int64_t strip = task % strips_;
    const std::int64_t piece_index = task / strips_ % pieces_;
    const std::int64_t band = task / strips_ / pieces_;
    const std::int64_t x = piece_index * columns_;
    const std::int64_t top = band % bands_ * rows_;
    const std::int64_t bottom = std::min(output_.height, top + rows_);
    const std::int64_t columns = std::min(columns_, output_.width - x);
    RowPiece piece{.image = band / bands_,
                   .x = x * window_.stride[1] - window_.pad[1],
                   .count = input_columns(columns),
                   .first_channel = strip * channels_,
                   .channels = std::min(channels_, input_.channels - strip * channels_)};
    // Staging leaves the padding at the sides as it is. It also rids spare floats of subnormal numbers, which are slow.
    std::byte* const ring = workspace.scratch;
    if (std::exchange(workspace.staged, piece_index) != piece_index)
      std::memset(ring, zero_byte_, stacking_.slots * slot_bytes());

    std::array<const std::byte*, kMaxWindowRows> lines;
    auto* const sums = reinterpret_cast<std::int32_t*>(ring + stacking_.slots * slot_bytes());
    DepthwiseRow work{.lines = lines.data(),
                      .line_count = static_cast<int>(stacking_.lines),
                      .line_pitch = line_pitch_,
                      .window = window_,
                      .initial = &(*initial_)[piece.first_channel],
                      .vectors = static_cast<int>(ceil_div(piece.channels, lanes_)),
                      .pixels = static_cast<int>(columns)};
    const std::int64_t pitch = work.vectors * lanes_;
    const std::int64_t advance = stacking_.shifts * window_.stride[0];
    std::int64_t waiting = 0;  // Rows of sums.
    for (std::int64_t y = top, start = 0; y < bottom; start += advance) {
      for (std::int64_t line = 0; line < stacking_.lines; ++line) {
        const std::int64_t row = start + line * stacking_.spacing;
        std::byte* const slot = ring + row / stacking_.unit % stacking_.slots * slot_bytes();
        lines[line] = slot;
        // An earlier window had it as a lower line if one started a whole number of lines higher.
        if (start >= period_ && line + period_ / stacking_.spacing < stacking_.lines) continue;
        piece.y = top * window_.stride[0] - window_.pad[0] + row;
        stage_line(piece, workspace, slot);
      }
      for (std::int64_t shift = 0; shift < stacking_.shifts && y < bottom; ++shift) {
        work.weights = static_cast<const std::byte*>(weights_->data()) + weights_at(shift, piece.first_channel);
        work.sums = sums + waiting * columns * pitch;
        multiplier_.depthwise(work);
        ++y;
        if (++waiting < rows_at_once_ && y < bottom) continue;
        epilogue_.finish({sums, pitch, (piece.image * output_.height + y - waiting) * output_.width + x,
                          waiting * columns, piece.first_channel, static_cast<int>(piece.channels)},
                         workspace);
        waiting = 0;
      }
    }
  }

  Multiplier multiplier_;
  std::int64_t lanes_;
  Image input_;
  Image output_;
  Window window_;
  Stacking stacking_;
  std::int64_t period_ = std::lcm(stacking_.shifts * window_.stride[0], stacking_.spacing);
  Epilogue epilogue_;
  int zero_byte_;
  std::shared_ptr<const std::vector<std::int32_t>> initial_;
  std::vector<std::byte> padding_;  ///< A pixel of real zeros.
  std::int64_t channels_;           ///< Of a whole strip.
  std::int64_t strips_;
  std::shared_ptr<const Tensor> weights_;
  std::int64_t columns_ = 0;  ///< Of a whole piece of an output row.
  std::int64_t pieces_ = 0;
  std::int64_t line_pitch_ = 0;
  std::int64_t rows_ = 0;  ///< Of a whole band.
  std::int64_t bands_ = 0;
  std::int64_t rows_at_once_ = 0;  ///< For the epilogue.
};

}  // namespace

bool suits_depthwise(const Layer& layer) {
  const Shape& shape = layer.convolution.weights.shape();
  return shape[0] > 1 && shape[0] == layer.convolution.groups && shape[1] == 1 && shape[2] <= kMaxWindowRows;
}

Kernel depthwise_kernel(const Layer& layer) { return DepthwiseConvolution(layer).kernel(); }

}  // namespace octile::cpu
