#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "data/batches.h"
#include "engine/ort/ort_session.h"
#include "engine/session.h"
#include "quant/measuring/comparison.h"

namespace octile {

/// What all measurements on one model have in common. They add up in the order of the samples, so on the CPU their
/// results do not depend on the number of threads.
struct Testbed {
  std::vector<std::string> judged;      ///< The tensors to compare.
  std::set<std::string> probabilities;  ///< Those of them that a Softmax or a Sigmoid makes.
  std::set<std::string> class_scores;   ///< Those that only lack the Softmax.
  std::vector<TensorSpec> pinned;       ///< What the model under test must take from the float one.
  std::string pad_mask;
  int threads = 1;
  OrtOptions runtime{.threads = 1};
  EngineOptions engine{.device = "cpu"};         ///< Where quantized models run.
  bool floats_on_gpu = false;                    ///< Whether float ones run there too, and not in ONNX Runtime.
  std::shared_ptr<const Comparison> background;  ///< See Comparison.

  /// Compares the results of two models on `batch`.
  [[nodiscard]] Comparison compare(const Batch& batch, const TensorMap& reference, const TensorMap& actual) const;
};

/// A model that several threads may run at once.
using Runnable = std::function<TensorMap(const TensorMap& feed)>;

/// For a model that runs too few times to repay the timing of its kernels. Its results do not depend on the threads.
Session open_untuned(Model model, EngineOptions engine);

/// `engine` for a model that others are held against.
inline EngineOptions in_fp32(EngineOptions engine) {
  engine.float_precision = FloatPrecision::Fp32;
  engine.allow_fallback = true;
  return engine;
}

/// Runs one feed at a time.
Runnable share_session(std::shared_ptr<Session> session);
/// The same for a session from `open_untuned`.
Runnable share_untuned(Model model, const EngineOptions& engine);

/// `model` as ONNX defines it, in FP32. It holds no working memory on the host between runs.
Runnable open_exact(const Testbed& testbed, const Model& model);

}  // namespace octile
