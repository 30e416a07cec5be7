// Convolution as a matrix product of output pixels by panels of filters, for any window and any multiplier. A task is
// one band by some blocks of filters; neighbouring tasks share the staged band.

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "engine/cpu/bands.h"
#include "engine/cpu/convolution.h"
#include "engine/cpu/epilogue.h"

namespace octile::cpu {
namespace {

constexpr std::int64_t kBandBytes = 128 << 10;  ///< Stays in the second-level cache beside the weights.
constexpr std::int64_t kBlockFilters = 64;      ///< A cache line of 8-bit outputs.
constexpr std::int64_t kBatchPixels = 96;       ///< Their sums stay in the first-level cache.
constexpr std::int64_t kBatchSums = 2 * kBatchPixels * kBlockFilters;
constexpr std::int64_t kSumsBytes = 2 * kBatchSums * kWordBytes;  ///< And those of one piece of the depth.
constexpr int kWidePieceWords = 254;  ///< So many pairs of products of an Int16 and an Int8 always sum within INT32.

Geometry geometry_for(const Layer& layer, const Multiplier& multiplier) {
  return {layer, multiplier.element, multiplier.panel, multiplier.granule};
}

/// By group, panel, word and filter.
template <typename From, typename To>
Tensor pack_panels(const Tensor& weights, const Geometry& shape, std::int64_t panel) {
  const std::int64_t panels = ceil_div(shape.filters, panel);
  const std::int64_t words = shape.words();
  Tensor packed = allocate_bytes(shape.groups * panels * words * panel * kWordBytes);
  std::vector<To> row;
  for (std::int64_t filter = 0; filter < weights.shape()[0]; ++filter) {
    shape.order_weights<From>(weights, filter, row);
    const std::int64_t local = filter % shape.filters;
    auto* const column = static_cast<std::int32_t*>(packed.data()) +
                         (filter / shape.filters * panels + local / panel) * words * panel + local % panel;
    for (std::int64_t word = 0; word < words; ++word) {
      std::memcpy(column + word * panel, &row[word * kWordBytes / sizeof(To)], kWordBytes);
    }
  }
  return packed;
}

std::shared_ptr<const Tensor> packed_weights(const Layer& layer, const Geometry& shape, int panel) {
  const auto pack = shape.element == Element::Float   ? pack_panels<float, float>
                    : shape.element == Element::Short ? pack_panels<std::int8_t, std::int16_t>
                                                      : pack_panels<std::int8_t, std::int8_t>;
  return layer.cache.get(layer.convolution,
                         formatted("panels {} {} {}", static_cast<int>(shape.element), shape.runs, shape.run_words),
                         [&] { return pack(layer.convolution.weights, shape, panel); });
}

/// Threads divide the pixels if the input is larger than the weights, and otherwise the filters.
std::int64_t bands_per_image(const Geometry& shape, int threads) {
  const std::int64_t pixels = shape.height * shape.width;
  const std::int64_t fitting = kBandBytes / shape.window_bytes();
  if (shape.filters * shape.words() * kWordBytes > pixels * shape.window_bytes()) {
    return ceil_div(pixels, std::clamp<std::int64_t>(4 * fitting, 48, 256));
  }
  const bool overlapping = shape.window.kernel[0] > shape.window.stride[0];
  const std::int64_t bands = ceil_div(pixels, std::clamp<std::int64_t>(fitting, 48, overlapping ? 1024 : kBatchPixels));
  return shape.groups * shape.input.images < threads ? round_up(bands, threads) : bands;
}

class DirectConvolution {
 public:
  DirectConvolution(const Layer& layer, const Multiplier& multiplier)
      : multiplier_(multiplier),
        shape_(geometry_for(layer, multiplier)),
        bands_(layer, shape_, bands_per_image(shape_, useful_threads(layer)),
               multiplier.granule > 1 ? multiplier.granule : multiplier.tile_rows),
        weights_(packed_weights(layer, shape_, multiplier.panel)),
        vectors_(layer.machine.set.vectors),
        in_pieces_(layer.convolution.input_step != 0 && shape_.words() > kWidePieceWords),
        epilogue_(layer, multiplier.element == Element::Float || in_pieces_),
        finishes_tiles_(multiplier.multiply_and_finish != nullptr && epilogue_.suits_tiles()),
        task_filters_(filters_per_task(shape_.filters, multiplier.panel, bands_.count(), useful_threads(layer))),
        tasks_per_band_(ceil_div(shape_.filters, task_filters_)) {}

  Kernel kernel(const std::string& name) && {
    return {name, bands_.count() * tasks_per_band_, kSumsBytes + bands_.staged_bytes(), weights_,
            [self = std::move(*this)](std::int64_t task, Workspace& workspace) { self.run(task, workspace); }};
  }

 private:
  void run(std::int64_t task, Workspace& workspace) const {
    const std::int64_t index = task / tasks_per_band_;
    const Band band = bands_.at(index);
    if (std::exchange(workspace.staged, index) != index) bands_.stage(band, workspace, workspace.scratch + kSumsBytes);
    const std::int64_t batch = piece_length(band.windows, kBatchPixels + kBatchPixels / 3, multiplier_.tile_rows);
    const std::int64_t begin = task % tasks_per_band_ * task_filters_;
    const std::int64_t end = std::min(shape_.filters, begin + task_filters_);
    const std::int64_t block = finishes_tiles_ && batch >= band.windows ? task_filters_ : kBlockFilters;
    for (std::int64_t filter = begin; filter < end; filter += block) {
      const auto filters = static_cast<int>(std::min(block, end - filter));
      for (std::int64_t first = 0; first < band.windows; first += batch) {
        compute(band, first, std::min(band.windows, first + batch), filter, filters, workspace);
      }
    }
  }

  /// Windows `begin` to `end` of a staged band, by one block of its group's filters.
  void compute(const Band& band, std::int64_t begin, std::int64_t end, std::int64_t filter, int filters,
               Workspace& workspace) const {
    auto* const sums = reinterpret_cast<std::int32_t*>(workspace.scratch);
    const std::int64_t pitch = finishes_tiles_ ? multiplier_.panel : round_up(filters, multiplier_.panel);
    const std::int64_t channel = band.group * shape_.filters + filter;
    const std::int64_t filter_bytes = shape_.words() * kWordBytes;
    const std::byte* const weights = static_cast<const std::byte*>(weights_->data()) +
                                     (band.group * round_up(shape_.filters, multiplier_.panel) + filter) * filter_bytes;
    const auto product_of = [&](int done, const Rows& rows, std::int64_t first_word, std::int32_t* into) {
      return Product{.rows = rows,
                     .weights = weights + done * filter_bytes + first_word * multiplier_.panel * kWordBytes,
                     .filters = filters - done,
                     .initial = bands_.initial_sums() + channel + done,
                     .sums = into + done,
                     .sums_pitch = pitch};
    };
    const auto multiply = [&](const Rows& rows, std::int64_t first_word, std::int32_t* into) {
      for (int done = 0; done < filters; done += multiplier_.panel)
        multiplier_.multiply(product_of(done, rows, first_word, into));
    };
    const Rows rows = bands_.rows(bands_.source(band, workspace, workspace.scratch + kSumsBytes), begin, end - begin);
    if (finishes_tiles_) {
      const Sums place{nullptr, 0, band.first_pixel + begin, end - begin, channel, filters};
      return multiplier_.multiply_and_finish(product_of(0, rows, 0, sums), epilogue_.one_pass_of(place, workspace));
    }
    in_pieces_ ? sum_in_pieces(rows, pitch, sums, multiply) : multiply(rows, 0, sums);

    const auto finish = [&](std::int64_t first, std::int64_t last, std::int64_t pixel) {
      epilogue_.finish(
          {sums + (first - begin) * pitch, pitch, band.first_pixel + pixel, last - first, channel, filters}, workspace);
    };
    const std::int64_t span = bands_.span();
    if (span == bands_.columns()) return finish(begin, end, begin);
    for (std::int64_t row = begin / span; row * span < end; ++row) {
      const std::int64_t first = std::max(begin, row * span);
      const std::int64_t last = std::min(end, row * span + band.columns);
      if (first < last) finish(first, last, first - row * (span - bands_.columns()));
    }
  }

  /// Leaves floats in `totals`, since products of 16-bit inputs could overflow INT32 over the whole depth.
  void sum_in_pieces(const Rows& rows, std::int64_t pitch, std::int32_t* totals, const auto& multiply) const {
    const std::int64_t length = piece_length(rows.run_words, kWidePieceWords, 2);
    std::fill_n(totals, rows.count * pitch, 0);
    for (std::int64_t run = 0; run < rows.runs; ++run) {
      for (std::int64_t word = 0; word < rows.run_words; word += length) {
        const auto words = static_cast<int>(std::min(length, rows.run_words - word));
        multiply({rows.data + word * kWordBytes, rows.offsets, rows.count, rows.run_offsets + run, 1, words},
                 run * rows.run_words + word, totals + kBatchSums);
        vectors_->add_sums(totals + kBatchSums, reinterpret_cast<float*>(totals), rows.count * pitch);
      }
    }
  }

  Multiplier multiplier_;
  Geometry shape_;
  Bands bands_;
  std::shared_ptr<const Tensor> weights_;
  const VectorKernels* vectors_;
  bool in_pieces_;
  Epilogue epilogue_;
  bool finishes_tiles_;
  std::int64_t task_filters_;
  std::int64_t tasks_per_band_;
};

}  // namespace

double direct_cycles(const Layer& layer, const Multiplier& multiplier) {
  const Geometry shape = geometry_for(layer, multiplier);
  const std::int64_t span = multiplier.granule > 1 ? shape.staged_windows(shape.width) : shape.width;
  const std::int64_t rows = shape.input.images * round_up((shape.height - 1) * span + shape.width, multiplier.granule);
  const auto bytes =
      static_cast<double>(shape.groups * round_up(shape.filters, multiplier.panel / 2) * shape.words() * kWordBytes);
  const double multiply_adds = static_cast<double>(rows) * bytes / static_cast<int>(multiplier.element);
  return overlapped_cycles(multiply_adds / multiplier.multiply_adds_per_cycle, bytes);
}

Kernel direct_kernel(const Layer& layer, const Multiplier& multiplier) {
  return DirectConvolution(layer, multiplier).kernel(multiplier.granule > 1 ? "direct on tiles" : "direct");
}

}  // namespace octile::cpu
