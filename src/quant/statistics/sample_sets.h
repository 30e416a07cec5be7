#pragma once

// The samples, in an order that depends only on their content.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "data/batches.h"

namespace octile {

struct SampleSets {
  Dataset dataset;
  // Positions in `dataset`, by rising hash. With too few samples to keep any out, all three are the same.
  std::vector<std::int64_t> certifying;      ///< For the final check alone.
  std::vector<std::int64_t> judging;         ///< On these, choices are kept or dropped.
  std::vector<std::int64_t> fitting;         ///< On these, ranges and corrections are worked out.
  std::uint64_t hash = 0;                    ///< Of all samples.
  std::vector<std::string> constant_inputs;  ///< Inputs, other than scalars, that are the same in every sample.

  [[nodiscard]] bool keeps_any_out() const { return std::ssize(fitting) < dataset.size; }
};

/// Reads every sample once, so that a bad one is refused before any work. One in eight, and at most 32, is
/// for certifying, and as many for judging. Several processes must all call it.
SampleSets survey_samples(Dataset dataset, int threads);

/// These samples of `dataset`, which must outlive the result.
Dataset subset_of(const Dataset& dataset, std::span<const std::int64_t> positions);
/// This process's part of `dataset`, likewise: whole batches of a model with these inputs. It may be empty.
Dataset own_share_of(const Dataset& dataset, const std::vector<TensorSpec>& inputs);

/// Leaves out of `tensor` the positions at which `mask` (batch x length) is 0. The first axis of that length counts as
/// the sequence; it and the axes before it become one. A tensor without such an axis comes back as it is.
Tensor without_padding(const Tensor& tensor, const Tensor& mask);
/// The same with the mask that `feed` has under the name `pad_mask`. An empty name leaves out nothing.
Tensor without_padding(const Tensor& tensor, const TensorMap& feed, const std::string& pad_mask);

/// The part of an output or an inner tensor that counts: without rows that only fill the batch, and without padding.
Tensor counted_part(const Tensor& tensor, const Batch& batch, const std::string& pad_mask);

}  // namespace octile
