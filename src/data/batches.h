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

/// The size of the batches that a model takes when `wanted` is asked for: its own, if it fixes one.
std::int64_t batch_size_for(const std::vector<TensorSpec>& inputs, std::int64_t wanted);

/// Whether two samples can share a batch: each is one row, their shapes are equal, and so are their unbatched inputs.
bool can_stack(const Sample& first, const Sample& second, const std::vector<TensorSpec>& inputs);
/// Stacks samples that can share a batch, and repeats the last until a fixed batch is full.
Batch stack_samples(std::vector<Sample> samples, const std::vector<TensorSpec>& inputs);

/// Calls `consume` on this thread for each batch in order, while `threads` others read and decode ahead. A batch has
/// up to `batch_size` samples of equal shape; a model that fixes its batch size gets that size.
void for_each_batch(const Dataset& dataset, const std::vector<TensorSpec>& inputs, std::int64_t batch_size, int threads,
                    const std::function<void(const Batch&)>& consume);

}  // namespace octile
