#pragma once

// Samples with the float model's results, and other models measured against them.

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "quant/measuring/stream.h"
#include "quant/measuring/testbed.h"

namespace octile {

struct References {
  std::vector<Batch> batches;
  std::vector<TensorMap> results;
  std::optional<Stream> stream;  ///< If the batches are steps of one.
};

/// One batch for each sample, unless the model fixes a larger size.
std::vector<Batch> read_batches(const Dataset& dataset, std::span<const std::int64_t> positions, const Model& model,
                                int threads);

References run_references(const Testbed& testbed, const Runnable& float_model, std::vector<Batch> batches);

/// A `Testbed::background`, if `references` hold only few values of an output. `read` gives up to so many more samples.
std::shared_ptr<const Comparison> observe_variation(const Testbed& testbed, const Runnable& float_model,
                                                    const References& references,
                                                    const std::function<std::vector<Batch>(std::int64_t)>& read);

/// Samples of unequal size can share a batch only if they are padded, and a flat border can upset a layer that natural
/// samples do not. So if one float input alone varies in shape, this returns the batches that are under the largest
/// size of them and the `others`, with zeros added at the far ends.
std::vector<Batch> padded_copies(std::span<const Batch> batches, std::span<const Batch> others = {});

/// One comparison for each batch, of a model `with_pinned_inputs`. `outputs`, if given, gets what the model gave.
std::vector<Comparison> measure_each(const Testbed& testbed, const References& references, const Runnable& model,
                                     std::vector<TensorMap>* outputs = nullptr);

}  // namespace octile
