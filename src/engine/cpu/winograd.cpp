// Exact 3x3 convolution with Winograd's F(2x2, 3x3) and F(4x4, 3x3): 2.25 and 4 times fewer multiplications.
//
// The weight transform's fractions are cleared by a factor of 4 or 576, so everything is an integer. Transformed inputs
// are at most 100 * 255 and transformed weights at most 144 * 128, so both fit 16 bits. The sums over channels do
// overflow 32 bits, but only additions and multiplications follow, so the output transform gives factor * sum modulo
// 2^32. The factor's odd part has an inverse, and its power of two costs 2 or 6 of the top bits. The result is thus
// exact if the true sum fits 30 or 26 bits, which is proved from the weights for any input before a layer comes here.
//
// A task transforms a band of tiles, and for each panel of filters does one matrix product per position of the tile,
// transforms the sums back and finishes them.

#include <algorithm>
#include <cstdlib>

#include "core/error.h"
#include "engine/cpu/convolution.h"
#include "engine/cpu/epilogue.h"

namespace octile::cpu {
namespace {

constexpr int kMaxPositions = 36;
constexpr std::int64_t kWinogradBandBytes = 256 << 10;

using WeightTransform = std::vector<std::array<int, 3>>;

/// The partners of the transforms in simd/winograd.h.
WeightTransform weight_transform(int outputs) {
  if (outputs == 2) return {{2, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 2}};
  return {{6, 0, 0}, {-4, -4, -4}, {-4, 4, -4}, {1, 2, 4}, {1, -2, 4}, {0, 0, 6}};
}

const WinogradTransforms& transforms_of(const Layer& layer, int outputs) {
  return outputs == 2 ? layer.machine.set.vectors->winograd2 : layer.machine.set.vectors->winograd4;
}

/// The largest magnitude that any input can give a sum.
std::int64_t largest_sum(const Tensor& weights, const Operand& input) {
  const std::int64_t below = input.grid.zero_point + (input.type == DataType::Int8 ? 128 : 0);
  const std::int64_t above = 255 - below;
  const std::int64_t depth = weights.size() / weights.shape()[0];
  std::int64_t largest = 0;
  for (std::int64_t first = 0; first < weights.size(); first += depth) {
    std::int64_t positive = 0;
    std::int64_t negative = 0;
    for (const int weight : weights.values<std::int8_t>().subspan(first, depth)) {
      positive += std::max(weight, 0);
      negative += std::max(-weight, 0);
    }
    largest = std::max({largest, positive * above + negative * below, positive * below + negative * above});
  }
  return largest;
}

/// By panel, position, pair of channels and filter.
Tensor pack_weights(const Tensor& weights, int outputs, std::int64_t panel) {
  const WeightTransform transform = weight_transform(outputs);
  const std::int64_t filters = weights.shape()[0];
  const std::int64_t channels = weights.shape()[1];
  const std::int64_t position_pitch = round_up(channels, 2) * panel;
  const std::int8_t* const source = weights.values<std::int8_t>().data();
  const auto pack_one = [&](const std::int8_t* taps, std::int16_t* to) {
    for (const auto& down : transform) {
      std::array<int, 3> row{};
      for (int x = 0; x < 3; ++x) row[x] = down[0] * taps[x] + down[1] * taps[3 + x] + down[2] * taps[6 + x];
      for (const auto& across : transform) {
        *to = static_cast<std::int16_t>(across[0] * row[0] + across[1] * row[1] + across[2] * row[2]);
        to += position_pitch;
      }
    }
  };
  const std::int64_t panel_pitch = std::ssize(transform) * std::ssize(transform) * position_pitch;
  Tensor packed = allocate_bytes(ceil_div(filters, panel) * panel_pitch * 2);
  for (std::int64_t first = 0; first < filters; first += panel) {
    auto* const words = static_cast<std::int16_t*>(packed.data()) + first / panel * panel_pitch;
    for (std::int64_t channel = 0; channel < channels; ++channel) {
      for (std::int64_t i = 0; i < std::min(panel, filters - first); ++i) {
        pack_one(source + ((first + i) * channels + channel) * 9, words + (channel / 2 * panel + i) * 2 + channel % 2);
      }
    }
  }
  return packed;
}

class WinogradConvolution {
 public:
  WinogradConvolution(const Layer& layer, int outputs)
      : multiplier_(*layer.machine.set.shorts),
        transforms_(transforms_of(layer, outputs)),
        input_(layer.step.inputs[0]),
        output_(layer.step.outputs[0]),
        pad_(layer.convolution.window.pad),
        epilogue_(layer, false),
        outputs_(outputs),
        positions_((outputs + 2) * (outputs + 2)),
        tiles_down_(ceil_div(output_.height, outputs)),
        tiles_across_(ceil_div(output_.width, outputs)),
        tiles_(output_.images * tiles_down_ * tiles_across_),
        tile_pitch_(round_up(input_.channels, multiplier_.panel)),
        padding_(tile_pitch_ + kMaxVectorBytes, static_cast<std::uint8_t>(layer.step.inputs[0].grid.zero_point)) {
    weights_ = layer.cache.get(layer.convolution, formatted("winograd {}", outputs),
                               [&] { return pack_weights(layer.convolution.weights, outputs, multiplier_.panel); });
    split(useful_threads(layer));
    for (std::int64_t tile = 0; tile <= band_; ++tile) {
      row_offsets_.push_back(static_cast<std::int32_t>(tile * tile_pitch_ * sizeof(std::int16_t)));
    }
  }

  Kernel kernel() && {
    return {formatted("winograd {0}x{0}", outputs_), ceil_div(tiles_, band_) * blocks_,
            (positions_ * sums_pitch() + outputs_ * pixels_pitch()) * kWordBytes + positions_ * input_pitch() * 2,
            weights_,
            [self = std::move(*this)](std::int64_t task, Workspace& workspace) { self.run(task, workspace); }};
  }

 private:
  struct Tile {
    std::int64_t image, y, x;  ///< Its first output.
  };

  /// Of one panel's weights.
  [[nodiscard]] std::int64_t position_bytes() const {
    return ceil_div(input_.channels, 2) * multiplier_.panel * kWordBytes;
  }
  // Elements from one position to the next: an odd number of cache lines, to spread a tile over the cache's sets.
  [[nodiscard]] std::int64_t input_pitch() const { return round_up(band_ * tile_pitch_, 64) + 32; }
  [[nodiscard]] std::int64_t sums_pitch() const { return round_up(band_ * multiplier_.panel, 32) + 16; }
  [[nodiscard]] std::int64_t pixels_pitch() const { return band_ * outputs_ * multiplier_.panel; }

  void split(int threads) {
    const std::int64_t most = multiplier_.panel > 16 ? 56 : 30;  // Wider vectors come with larger caches.
    const std::int64_t limit =
        std::clamp<std::int64_t>(kWinogradBandBytes / (positions_ * tile_pitch_ * 2), 3 * multiplier_.tile_rows, most);
    std::int64_t bands = ceil_div(tiles_, limit);
    if (bands >= threads) bands = round_up(bands, threads);
    band_ = ceil_div(tiles_, bands);
    task_filters_ = filters_per_task(output_.channels, multiplier_.panel, bands, threads);
    blocks_ = ceil_div(output_.channels, task_filters_);
  }

  [[nodiscard]] Tile tile_at(std::int64_t index) const {
    const std::int64_t row = index / tiles_across_;
    return {row / tiles_down_, row % tiles_down_ * outputs_, index % tiles_across_ * outputs_};
  }

  void transform_tile(const Tile& tile, const Workspace& workspace, std::int16_t* transformed) const {
    std::array<const std::uint8_t*, kMaxPositions> pixels;
    const Block origin = input_.block(workspace, tile.image * input_.image_stride, 1, 0, 1);
    auto* next = pixels.data();
    for (std::int64_t y = tile.y - pad_[0]; y < tile.y - pad_[0] + outputs_ + 2; ++y) {
      for (std::int64_t x = tile.x - pad_[1]; x < tile.x - pad_[1] + outputs_ + 2; ++x) {
        const bool inside = y >= 0 && y < input_.height && x >= 0 && x < input_.width;
        *next++ = inside ? reinterpret_cast<const std::uint8_t*>(origin.data) + input_.pixel(0, y, x) : padding_.data();
      }
    }
    transforms_.input(pixels.data(), static_cast<int>(input_.channels), origin.type == DataType::Int8,
                      origin.grid.zero_point, transformed, input_pitch());
  }

  void run(std::int64_t task, Workspace& workspace) const {
    auto* const sums = reinterpret_cast<std::int32_t*>(workspace.scratch);
    std::int32_t* const pixels = sums + positions_ * sums_pitch();
    auto* const transformed = reinterpret_cast<std::int16_t*>(pixels + outputs_ * pixels_pitch());
    const std::int64_t first_tile = task / blocks_ * band_;
    const std::int64_t tiles = std::min(band_, tiles_ - first_tile);
    if (std::exchange(workspace.staged, first_tile) != first_tile) {
      for (std::int64_t i = 0; i < tiles; ++i) {
        transform_tile(tile_at(first_tile + i), workspace, transformed + i * tile_pitch_);
      }
    }

    const std::int64_t begin = task % blocks_ * task_filters_;
    const std::int64_t end = std::min(output_.channels, begin + task_filters_);
    for (std::int64_t filter = begin; filter < end; filter += multiplier_.panel) {
      const auto filters = static_cast<int>(std::min<std::int64_t>(multiplier_.panel, end - filter));
      multiply(transformed, tiles, filter, filters, sums);
      transforms_.output(sums, sums_pitch(), static_cast<int>(tiles), pixels, pixels_pitch());
      finish(pixels, first_tile, tiles, filter, filters, workspace);
    }
  }

  void multiply(const std::int16_t* transformed, std::int64_t tiles, std::int64_t filter, int filters,
                std::int32_t* sums) const {
    static constexpr std::array<std::int32_t, 2 * kMaxLanes> kZeros{};
    Product product{.rows{.data = reinterpret_cast<const std::byte*>(transformed),
                          .offsets = row_offsets_.data(),
                          .count = static_cast<int>(tiles),
                          .run_offsets = kZeros.data(),
                          .runs = 1,
                          .run_words = static_cast<int>(ceil_div(input_.channels, 2))},
                    .weights = static_cast<const std::byte*>(weights_->data()) +
                               filter / multiplier_.panel * positions_ * position_bytes(),
                    .filters = filters,
                    .initial = kZeros.data(),
                    .sums = sums,
                    .sums_pitch = multiplier_.panel};
    for (int position = 0; position < positions_; ++position) {
      multiplier_.multiply(product);
      product.rows.data += input_pitch() * sizeof(std::int16_t);
      product.weights += position_bytes();
      product.sums += sums_pitch();
    }
  }

  /// Hands over the output rows of each stretch of tiles that lie side by side, less what hangs over the edges.
  void finish(const std::int32_t* pixels, std::int64_t first_tile, std::int64_t tiles, std::int64_t filter, int filters,
              Workspace& workspace) const {
    for (std::int64_t done = 0; done < tiles;) {
      const Tile tile = tile_at(first_tile + done);
      const std::int64_t columns = std::min((tiles - done) * outputs_, output_.width - tile.x);
      for (std::int64_t row = 0; row < std::min<std::int64_t>(outputs_, output_.height - tile.y); ++row) {
        const std::int64_t pixel = (tile.image * output_.height + tile.y + row) * output_.width + tile.x;
        epilogue_.finish({pixels + row * pixels_pitch() + done * outputs_ * multiplier_.panel, multiplier_.panel, pixel,
                          columns, filter, filters},
                         workspace);
      }
      done += ceil_div(columns, outputs_);
    }
  }

  Multiplier multiplier_;
  WinogradTransforms transforms_;
  Image input_;
  Image output_;
  std::array<int, 2> pad_;
  Epilogue epilogue_;
  int outputs_;
  int positions_;
  std::int64_t tiles_down_, tiles_across_, tiles_;
  std::int64_t tile_pitch_;            ///< Shorts from one transformed tile to the next.
  std::vector<std::uint8_t> padding_;  ///< A pixel of real zeros.
  std::shared_ptr<const Tensor> weights_;
  std::int64_t band_ = 0;  ///< Tiles in a band.
  std::int64_t task_filters_ = 0;
  std::int64_t blocks_ = 0;  ///< Tasks of one band.
  std::vector<std::int32_t> row_offsets_;
};

}  // namespace

std::optional<double> winograd_cycles(const Layer& layer, int outputs) {
  const Convolution& convolution = layer.convolution;
  const Window& window = convolution.window;
  if (convolution.weights.type() != DataType::Int8 || convolution.groups != 1 || is_narrow(layer.step) ||
      window.kernel != std::array{3, 3} || window.stride != std::array{1, 1} || window.dilation != std::array{1, 1} ||
      *layer.cache.keep("largest sum", [&] { return largest_sum(convolution.weights, layer.step.inputs[0]); }) >=
          (outputs == 2 ? 1 << 29 : 1 << 25)) {
    return std::nullopt;
  }
  const Multiplier& multiplier = *layer.machine.set.shorts;
  const Image output(layer.step.outputs[0]);
  const std::int64_t channels = layer.step.inputs[0].shape[1];
  const std::int64_t positions = (outputs + 2) * (outputs + 2);
  const auto tiles =
      static_cast<double>(output.images * ceil_div(output.height, outputs) * ceil_div(output.width, outputs));
  const auto weights =
      static_cast<double>(positions * round_up(channels, 2) * round_up(output.channels, multiplier.panel / 2));
  const std::int64_t vectors = ceil_div(channels, multiplier.panel) + 2 * ceil_div(output.channels, multiplier.panel);
  return overlapped_cycles(tiles * weights / multiplier.multiply_adds_per_cycle, 2 * weights) +
         transforms_of(layer, outputs).cycles * tiles * static_cast<double>(positions * vectors);
}

Kernel winograd_kernel(const Layer& layer, int outputs) { return WinogradConvolution(layer, outputs).kernel(); }

}  // namespace octile::cpu
