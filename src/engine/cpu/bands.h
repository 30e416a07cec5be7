#pragma once

// A convolution's input as the rows of a matrix, one for each output pixel, without copying anything once per tap.
//
// Bands    The output is cut into bands of whole rows, or pieces of one row. A thread copies the input under a band,
//          with its padding and in the multiplier's elements, into memory that stays in its cache.
// Runs     There the taps of one window row are contiguous, so a pixel's operand is a few runs at fixed offsets. An
//          image's three channels need no padding either.
// Phases   With a vertical stride, staged rows are grouped by their remainder. The windows of a band are then evenly
//          spaced if a few unused ones are counted at the end of each row, which is what a matrix unit needs.

#include <cstdint>
#include <vector>

#include "engine/cpu/convolution.h"

namespace octile::cpu {

/// The layer as a multiplier sees it.
struct Geometry {
  /// Small groups are merged until they have `panel` filters. `granule` is as in Multiplier.
  Geometry(const Layer& layer, Element elements, int panel, int row_granule);

  [[nodiscard]] std::int64_t pixel_bytes() const { return channels * static_cast<int>(element); }
  /// Staged bytes for each output pixel.
  [[nodiscard]] std::int64_t window_bytes() const {
    return pixel_bytes() * std::min(window.stride[0], window.kernel[0]) * window.stride[1];
  }
  [[nodiscard]] std::int64_t words() const { return runs * run_words; }
  /// Windows from one staged row to the next, when `columns` of them are wanted.
  [[nodiscard]] std::int64_t staged_windows(std::int64_t columns) const {
    return columns + (window.kernel[1] - 1) * window.dilation[1] / window.stride[1];
  }

  /// Sets `row` to one filter's weights in the order of a staged window: `words()` words.
  template <typename From, typename To>
  void order_weights(const Tensor& weights, std::int64_t filter, std::vector<To>& row) const {
    constexpr std::int64_t kPerWord = kWordBytes / sizeof(To);
    const std::int64_t depth = weights.shape()[1];
    const std::int64_t taps = weights.shape()[2] * weights.shape()[3];
    const From* source = static_cast<const From*>(weights.data()) + filter * depth * taps;
    row.assign(words() * kPerWord, 0);
    To* const first = row.data() + filter % filters / (filters / merged) * depth;
    for (std::int64_t tap = 0; tap < taps; ++tap) {
      To* const to = first + tap / run_taps * run_words * kPerWord + tap % run_taps * channels;
      for (std::int64_t channel = 0; channel < depth; ++channel) to[channel] = source[channel * taps + tap];
    }
  }

  Element element;
  int granule;
  Image input;
  Window window;
  std::int64_t height, width;    ///< Of the output.
  std::int64_t column_step = 1;  ///< Input columns from one staged pixel to the next.
  std::int64_t merged = 1;       ///< Groups that are treated as one, with zeros for the weights between them.
  std::int64_t groups, channels, filters;
  std::int64_t run_taps, runs, run_words;
};

struct Band {
  std::int64_t group, image, y, x, rows, columns;
  std::int64_t first_pixel;  ///< Of the output, counted through the whole batch.
  std::int64_t windows;      ///< Rows of its matrix.
};

class Bands {
 public:
  /// Cuts each group of each image into about `count` bands. Pieces of a row are multiples of `unit` pixels.
  Bands(const Layer& layer, const Geometry& shape, std::int64_t count, std::int64_t unit);

  [[nodiscard]] std::int64_t count() const { return shape_.groups * shape_.input.images * per_image_; }
  [[nodiscard]] Band at(std::int64_t index) const;
  [[nodiscard]] std::int64_t staged_bytes() const { return staged_bytes_; }
  /// Windows for each output row of a whole band, the unused ones included, and how many of them are used.
  [[nodiscard]] std::int64_t span() const { return span_; }
  [[nodiscard]] std::int64_t columns() const { return columns_; }
  /// By filter: what a sum starts from, to cancel a zero point that staged inputs still have.
  [[nodiscard]] const std::int32_t* initial_sums() const { return initial_->data(); }

  void stage(const Band& band, const Workspace& workspace, std::byte* staged) const;
  /// What `rows` takes: `staged`, or the input itself where that needs no staging.
  [[nodiscard]] const std::byte* source(const Band& band, const Workspace& workspace, const std::byte* staged) const;
  [[nodiscard]] Rows rows(const std::byte* staged, std::int64_t first_window, std::int64_t windows) const;

 private:
  /// The staged rows whose input rows leave one remainder by the stride.
  struct Phase {
    std::int64_t remainder = 0;
    std::int64_t extra_rows = 0;  ///< Beyond one for each output row.
    std::int64_t offset = 0;
  };

  void lay_out();

  Geometry shape_;
  Staging staging_;
  std::shared_ptr<const std::vector<std::int32_t>> initial_;
  bool in_place_;
  std::int64_t window_step_;  ///< In bytes.
  std::int64_t rows_;         ///< Of a whole band.
  std::int64_t columns_;
  std::int64_t across_ = 0;
  std::int64_t per_image_ = 0;
  std::int64_t span_ = 0;
  std::vector<Phase> phases_;
  std::int64_t row_bytes_ = 0;
  std::int64_t staged_bytes_ = 0;
  std::vector<std::int32_t> row_offsets_;
  std::vector<std::int32_t> run_offsets_;
};

}  // namespace octile::cpu
