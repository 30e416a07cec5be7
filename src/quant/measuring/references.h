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

/// The references against themselves, as a `Testbed::background`.
std::shared_ptr<const Comparison> variation_in(const Testbed& testbed, const References& references);

/// Samples of unequal size can share a batch only if they are padded, and a flat border can upset a layer that natural
/// samples do not. So if one float input alone varies in shape, this returns the batches that are under the largest
/// size of them and the `others`, with zeros added at the far ends.
std::vector<Batch> padded_copies(std::span<const Batch> batches, std::span<const Batch> others = {});

/// One comparison for each batch, of a model `with_pinned_inputs`. `outputs`, if given, gets what the model gave.
std::vector<Comparison> measure_each(const Testbed& testbed, const References& references, const Runnable& model,
                                     std::vector<TensorMap>* outputs = nullptr);

}  // namespace octile
