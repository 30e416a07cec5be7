#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "engine/ort/ort_session.h"
#include "quant/measuring/comparison.h"
#include "quant/model/measurable.h"
#include "quant/statistics/calibration_set.h"

namespace octile {

/// What all measurements on one model have in common. They run in ONNX Runtime, one sample on each thread, and add up
/// in the order of the samples, so their results depend neither on the device nor on the number of threads.
struct Testbed {
  std::vector<std::string> judged;      ///< The tensors to compare.
  std::set<std::string> probabilities;  ///< Those of them that a Softmax or a Sigmoid makes.
  std::set<std::string> class_scores;   ///< Those that only lack the Softmax.
  std::vector<TensorSpec> pinned;       ///< What the model under test must take from the float one.
  std::string pad_mask;
  int threads = 1;
  OrtOptions runtime{.threads = 1};
  std::shared_ptr<const Comparison> background;  ///< See `observe_variation`.

  /// Compares the results of two models on `batch`.
  [[nodiscard]] Comparison compare(const Batch& batch, const TensorMap& reference, const TensorMap& actual) const;
};

/// A few samples with the float model's results.
struct References {
  std::vector<Batch> batches;
  std::vector<TensorMap> results;  ///< The judged and the pinned tensors.
};

/// One batch for each sample, unless the model fixes a larger size.
std::vector<Batch> read_batches(const Dataset& dataset, std::span<const std::int64_t> positions, const Model& model,
                                int threads);

References run_references(const Testbed& testbed, const Model& float_model, std::vector<Batch> batches);

/// If `references` hold only few values of an output, has `testbed` take its variation from these samples.
void observe_variation(Testbed& testbed, const Model& float_model, const References& references, const Dataset& dataset,
                       std::span<const std::int64_t> positions);

/// Samples of unequal size can share a batch only if they are padded, and a flat border can upset a layer that natural
/// samples do not. So if one float input alone varies in shape, this returns the batches that are under the largest
/// size of them and the `others`, with zeros added at the far ends.
std::vector<Batch> padded_copies(std::span<const Batch> batches, std::span<const Batch> others = {});

/// One for each batch.
std::vector<Comparison> measure_each(const Testbed& testbed, const References& references, const Model& model);
Comparison measure(const Testbed& testbed, const References& references, const Model& model);

}  // namespace octile
