#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "data/dataset.h"

namespace octile {

struct Batch {
  TensorMap feed;               ///< The samples' feeds, stacked.
  std::vector<Sample> samples;  ///< The real ones, in order.
  std::int64_t rows = 1;        ///< More than `samples.size()` if a fixed-batch model's last batch repeats a sample.
};

/// Calls `consume` on this thread for each batch in order, while `threads` others read and decode ahead. A batch has
/// up to `batch_size` samples of equal shape; a model that fixes its batch size gets that size.
void for_each_batch(const Dataset& dataset, const std::vector<TensorSpec>& inputs, std::int64_t batch_size, int threads,
                    const std::function<void(const Batch&)>& consume);

}  // namespace octile
