// Convolution as a matrix product of output pixels by filters, for any window.
//
// Bands    The output is cut into bands of whole rows, or pieces of one row. A thread copies the input under a band,
//          with its padding and in the multiplier's elements, into memory that stays in its cache.
// Runs     There the taps of one window row are contiguous, so a pixel's operand is a few runs at fixed offsets, and
//          nothing is copied once per tap. An image's three channels need no padding either.
// Phases   With a vertical stride, staged rows are grouped by their remainder. The windows of a band are then evenly
//          spaced if a few unused ones are counted at the end of each row, which is what a matrix unit needs.
// Tasks    One band by one block of filters. Neighbouring tasks share the staged band.

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/error.h"
#include "engine/cpu/convolution.h"
#include "engine/cpu/epilogue.h"

namespace octile::cpu {
namespace {

constexpr std::int64_t kBandBytes = 128 << 10;  ///< Stays in the second-level cache beside the weights.
constexpr std::int64_t kBlockFilters = 64;      ///< A cache line of 8-bit outputs.
constexpr std::int64_t kBatchPixels = 96;       ///< Their sums stay in the first-level cache.

/// The layer as the multiplier sees it.
struct Geometry {
  Geometry(const Layer& layer, const Multiplier& multiplier);

  [[nodiscard]] std::int64_t panel_bytes(const Multiplier& multiplier) const {
    return runs * run_words * multiplier.panel * kWordBytes;
  }
  /// Windows from one staged row to the next, when `columns` of them are wanted.
  [[nodiscard]] std::int64_t staged_windows(std::int64_t columns) const {
    return columns + (window.kernel[1] - 1) * window.dilation[1] / window.stride[1];
  }

  Image input;
  Window window;
  std::int64_t height, width;    ///< Of the output.
  std::int64_t column_step = 1;  ///< Input columns from one staged pixel to the next.
  std::int64_t merged = 1;       ///< Groups that are treated as one, with zeros for the weights between them.
  std::int64_t groups, channels, filters;
  std::int64_t run_taps, runs, run_words;
};

Geometry::Geometry(const Layer& layer, const Multiplier& multiplier)
    : input(layer.step.inputs[0]),
      window(layer.convolution.window),
      height(layer.step.outputs[0].shape[2]),
      width(layer.step.outputs[0].shape[3]),
      groups(layer.convolution.groups) {
  const bool pointwise = window.kernel == std::array{1, 1} && window.stride == std::array{1, 1} &&
                         window.pad == std::array{0, 0} && height == input.height && width == input.width;
  if (const std::int64_t pitch = pixel_pitch(layer.step.inputs[0]); pointwise && pitch != 0) {
    input.width = width = input.images * height * width;
    input.images = input.height = height = 1;
    input.pixel_stride = pitch;
  }
  if (window.kernel[1] == 1) column_step = std::exchange(window.stride[1], 1);

  // Small groups are merged until they fill a panel. Not for floats, where zero times infinity would leak.
  const std::int64_t all_filters = layer.convolution.weights.shape()[0];
  for (std::int64_t count = 2; count * (all_filters / groups) <= multiplier.panel; ++count) {
    if (groups % count == 0 && multiplier.element != Element::Float) merged = count;
  }
  groups /= merged;
  channels = input.channels / groups;
  filters = all_filters / groups;

  run_taps = window.dilation[1] == 1 ? window.kernel[1] : 1;
  runs = window.kernel[0] * (window.kernel[1] / run_taps);
  run_words =
      round_up(ceil_div(run_taps * channels * static_cast<int>(multiplier.element), kWordBytes), multiplier.granule);
}

/// Panels of words, by group.
template <typename From, typename To>
void pack_weights(const Tensor& weights, const Geometry& shape, const Multiplier& multiplier, std::byte* packed) {
  constexpr std::int64_t kPerWord = kWordBytes / sizeof(To);
  const std::int64_t depth = weights.shape()[1];
  const std::int64_t taps = weights.shape()[2] * weights.shape()[3];
  const std::int64_t panels = ceil_div(shape.filters, multiplier.panel);
  const From* source = weights.values<From>().data();
  for (std::int64_t filter = 0; filter < weights.shape()[0]; ++filter, source += depth * taps) {
    const std::int64_t local = filter % shape.filters;
    const std::int64_t panel = filter / shape.filters * panels + local / multiplier.panel;
    const std::int64_t first_channel = local / (shape.filters / shape.merged) * depth;
    To* column = reinterpret_cast<To*>(packed + panel * shape.panel_bytes(multiplier)) +  //
                 local % multiplier.panel * kPerWord;
    for (std::int64_t tap = 0; tap < taps; ++tap) {
      const std::int64_t first =
          tap / shape.run_taps * shape.run_words * kPerWord + tap % shape.run_taps * shape.channels + first_channel;
      for (std::int64_t channel = 0; channel < depth; ++channel) {
        const std::int64_t at = first + channel;
        column[at / kPerWord * multiplier.panel * kPerWord + at % kPerWord] = source[channel * taps + tap];
      }
    }
  }
}

std::shared_ptr<const Tensor> packed_weights(const Layer& layer, const Geometry& shape, const Multiplier& multiplier) {
  const std::int64_t bytes = shape.groups * ceil_div(shape.filters, multiplier.panel) * shape.panel_bytes(multiplier);
  const std::string layout =
      formatted("direct {} {} {}", static_cast<int>(multiplier.element), shape.runs, shape.run_words);
  const auto pack = multiplier.element == Element::Float   ? pack_weights<float, float>
                    : multiplier.element == Element::Short ? pack_weights<std::int8_t, std::int16_t>
                                                           : pack_weights<std::int8_t, std::int8_t>;
  return layer.cache.get(layer.convolution, layout, bytes,
                         [&](std::byte* packed) { pack(layer.convolution.weights, shape, multiplier, packed); });
}

/// What each filter's sum starts from, to cancel a zero point that the staged input still has.
std::vector<std::int32_t> initial_sums(const Tensor& weights, int zero_point) {
  const std::int64_t filters = weights.shape()[0];
  std::vector<std::int32_t> initial(filters + 2 * kMaxLanes);
  if (zero_point == 0) return initial;
  const std::int64_t depth = weights.size() / filters;
  for (std::int64_t filter = 0; filter < filters; ++filter) {
    const auto own = weights.values<std::int8_t>().subspan(filter * depth, depth);
    initial[filter] = static_cast<std::int32_t>(-zero_point * std::accumulate(own.begin(), own.end(), std::int64_t{0}));
  }
  return initial;
}

class DirectConvolution {
 public:
  DirectConvolution(const Layer& layer, const Multiplier& multiplier)
      : multiplier_(multiplier),
        shape_(layer, multiplier),
        staging_{layer.machine.set.vectors, multiplier.element, shape_.channels},
        weights_(packed_weights(layer, shape_, multiplier)),
        epilogue_(layer.convolution, layer.step, *staging_.vectors, multiplier.element == Element::Float) {
    const Operand& input = layer.step.inputs[0];
    if (multiplier.element == Element::Byte) {
      staging_.zero_byte = input.grid.zero_point + (input.type == DataType::Int8 ? 128 : 0);
    }
    initial_ = initial_sums(layer.convolution.weights, staging_.zero_byte);
    split(worth_sharing(multiply_adds(layer.step), multiplier) ? layer.machine.threads : 1);
    lay_out_band();
  }

  Kernel kernel(const std::string& name) && {
    return {name, shape_.groups * shape_.input.images * bands_ * blocks_, sums_bytes() + staged_bytes_, weights_,
            [self = std::move(*this)](std::int64_t task, Workspace& workspace) { self.run(task, workspace); }};
  }

 private:
  struct Band {
    std::int64_t group, image, y, x, rows, columns;
  };
  /// The staged rows whose input rows leave one remainder by the stride.
  struct Phase {
    std::int64_t remainder = 0;
    std::int64_t extra_rows = 0;  ///< Beyond one for each output row.
    std::int64_t offset = 0;
  };

  [[nodiscard]] std::int64_t pixel_bytes() const { return staging_.pitch * static_cast<int>(staging_.element); }
  [[nodiscard]] std::int64_t sums_bytes() const { return 2 * kBatchPixels * kBlockFilters * kWordBytes; }

  /// Threads divide the pixels if the input is larger than the weights, and otherwise the filters.
  void split(int threads) {
    const Window& window = shape_.window;
    const std::int64_t pixels = shape_.height * shape_.width;
    const std::int64_t taps = window.kernel[0] * window.kernel[1];
    const std::int64_t window_bytes = pixel_bytes() * std::min(window.stride[0], window.kernel[0]) * window.stride[1];
    const bool large_weights = shape_.filters * taps * pixel_bytes() > pixels * window_bytes;
    std::int64_t limit = std::clamp<std::int64_t>(kBandBytes / window_bytes, 48, 1024);
    if (large_weights)
      limit = std::max<std::int64_t>(limit, std::min<std::int64_t>(256, 4 * kBandBytes / window_bytes));
    if (taps == 1 && !large_weights) limit = std::min(limit, kBatchPixels);

    std::int64_t bands = ceil_div(pixels, limit);
    const std::int64_t planes = shape_.groups * shape_.input.images;
    if (!large_weights && planes < threads) bands = round_up(bands, threads);
    rows_ = ceil_div(shape_.height, bands);
    columns_ = shape_.width;
    if (bands >= 2 * shape_.height) {
      columns_ = std::min(columns_, round_up(ceil_div(columns_, bands / shape_.height), row_unit()));
    }
    bands_across_ = ceil_div(shape_.width, columns_);
    bands_ = ceil_div(shape_.height, rows_) * bands_across_;

    block_filters_ = kBlockFilters;
    const auto tasks = [&] { return planes * bands_ * ceil_div(shape_.filters, block_filters_); };
    while (threads > 1 && tasks() < 4 * threads && block_filters_ > multiplier_.panel) block_filters_ /= 2;
    task_filters_ = threads > 1 ? block_filters_ : shape_.filters;
    blocks_ = ceil_div(shape_.filters, task_filters_);
  }

  [[nodiscard]] std::int64_t row_unit() const {
    return multiplier_.granule > 1 ? multiplier_.granule : multiplier_.tile_rows;
  }

  void lay_out_band() {
    const Window& window = shape_.window;
    const std::int64_t window_bytes = window.stride[1] * pixel_bytes();
    row_bytes_ = shape_.staged_windows(columns_) * window_bytes;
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
    // Runs are rounded up to words, and rows to granules; what they read there meets zero weights or is dropped.
    staged_bytes_ += multiplier_.granule * (window_bytes + kWordBytes);

    for (int row = 0; row < window.kernel[0]; ++row) {
      const std::int64_t start = phase_of(row)->offset + row * window.dilation[0] / window.stride[0] * row_bytes_;
      for (std::int64_t tap = 0; tap < window.kernel[1]; tap += shape_.run_taps) {
        run_offsets_.push_back(static_cast<std::int32_t>(start + tap * window.dilation[1] * pixel_bytes()));
      }
    }
    span_ = multiplier_.granule > 1 ? shape_.staged_windows(columns_) : columns_;
    for (std::int64_t i = 0; i <= rows_ * span_; ++i) {
      row_offsets_.push_back(static_cast<std::int32_t>(i / span_ * row_bytes_ + i % span_ * window_bytes));
    }
  }

  [[nodiscard]] Band band_at(std::int64_t index) const {
    const std::int64_t plane = index / bands_;
    const std::int64_t y = index % bands_ / bands_across_ * rows_;
    const std::int64_t x = index % bands_ % bands_across_ * columns_;
    return {plane / shape_.input.images,        plane % shape_.input.images,         y, x,
            std::min(rows_, shape_.height - y), std::min(columns_, shape_.width - x)};
  }

  void stage(const Band& band, const Workspace& workspace) const {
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
        stage_row(shape_.input, piece, staging_, workspace,
                  workspace.scratch + sums_bytes() + phase.offset + row * row_bytes_);
      }
    }
  }

  void run(std::int64_t task, Workspace& workspace) const {
    const Band band = band_at(task / blocks_);
    if (std::exchange(workspace.staged, task / blocks_) != task / blocks_) stage(band, workspace);
    const std::int64_t windows = (band.rows - 1) * span_ + band.columns;
    const std::int64_t batch = piece_length(windows, kBatchPixels + kBatchPixels / 3, multiplier_.tile_rows);
    const std::int64_t begin = task % blocks_ * task_filters_;
    const std::int64_t end = std::min(shape_.filters, begin + task_filters_);
    for (std::int64_t filter = begin; filter < end; filter += block_filters_) {
      const auto filters = static_cast<int>(std::min(block_filters_, end - filter));
      for (std::int64_t first = 0; first < windows; first += batch) {
        compute(band, first, std::min(windows, first + batch), filter, filters, workspace);
      }
    }
  }

  /// Windows `begin` to `end` of a staged band, by one block of its group's filters.
  void compute(const Band& band, std::int64_t begin, std::int64_t end, std::int64_t filter, int filters,
               Workspace& workspace) const {
    auto* const sums = reinterpret_cast<std::int32_t*>(workspace.scratch);
    const std::int64_t channel = band.group * shape_.filters + filter;
    const std::int64_t panel_bytes = shape_.panel_bytes(multiplier_);
    const std::int64_t panel = band.group * ceil_div(shape_.filters, multiplier_.panel) + filter / multiplier_.panel;
    Product product{.input = workspace.scratch + sums_bytes(),
                    .row_offsets = &row_offsets_[begin],
                    .rows = static_cast<int>(end - begin),
                    .run_offsets = run_offsets_.data(),
                    .runs = static_cast<int>(shape_.runs),
                    .run_words = static_cast<int>(shape_.run_words),
                    .weights = static_cast<const std::byte*>(weights_->data()) + panel * panel_bytes,
                    .sums_pitch = round_up(filters, multiplier_.panel)};
    for (int done = 0; done < filters; done += multiplier_.panel, product.weights += panel_bytes) {
      product.filters = filters - done;
      product.initial = &initial_[channel + done];
      product.sums = sums + done;
      multiplier_.multiply(product);
    }

    const std::int64_t origin = (band.image * shape_.height + band.y) * shape_.width + band.x;
    const auto finish = [&](std::int64_t first, std::int64_t last, std::int64_t pixel) {
      const std::int64_t pitch = product.sums_pitch;
      epilogue_.finish({sums + (first - begin) * pitch, pitch, origin + pixel, last - first, channel, filters},
                       workspace);
    };
    if (span_ == columns_) return finish(begin, end, begin);
    for (std::int64_t row = begin / span_; row * span_ < end; ++row) {
      const std::int64_t first = std::max(begin, row * span_);
      const std::int64_t last = std::min(end, row * span_ + band.columns);
      if (first < last) finish(first, last, first - row * (span_ - columns_));
    }
  }

  Multiplier multiplier_;
  Geometry shape_;
  Staging staging_;
  std::shared_ptr<const Tensor> weights_;
  Epilogue epilogue_;
  std::vector<std::int32_t> initial_;

  std::int64_t rows_ = 0;  ///< Of a whole band.
  std::int64_t columns_ = 0;
  std::int64_t bands_across_ = 0;
  std::int64_t bands_ = 0;  ///< Of one group of one image.
  std::int64_t block_filters_ = 0;
  std::int64_t task_filters_ = 0;
  std::int64_t blocks_ = 0;  ///< Tasks of one band.

  std::vector<Phase> phases_;
  std::int64_t row_bytes_ = 0;
  std::int64_t staged_bytes_ = 0;
  std::int64_t span_ = 0;  ///< Windows that are computed for each output row.
  std::vector<std::int32_t> row_offsets_;
  std::vector<std::int32_t> run_offsets_;
};

}  // namespace

double direct_cycles(const Layer& layer, const Multiplier& multiplier) {
  const Geometry shape(layer, multiplier);
  const std::int64_t span = multiplier.granule > 1 ? shape.staged_windows(shape.width) : shape.width;
  const std::int64_t rows = shape.input.images * round_up((shape.height - 1) * span + shape.width, multiplier.granule);
  const auto bytes = static_cast<double>(shape.groups * round_up(shape.filters, multiplier.panel / 2) * shape.runs *
                                         shape.run_words * kWordBytes);
  const double multiply_adds = static_cast<double>(rows) * bytes / static_cast<int>(multiplier.element);
  return overlapped_cycles(multiply_adds / multiplier.multiply_adds_per_cycle, bytes);
}

Kernel direct_kernel(const Layer& layer, const Multiplier& multiplier) {
  return DirectConvolution(layer, multiplier).kernel(multiplier.granule > 1 ? "direct on tiles" : "direct");
}

}  // namespace octile::cpu
