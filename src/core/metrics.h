#pragma once

// Measures of accuracy that are gathered sample by sample, in constant memory.

#include <cmath>
#include <cstdint>
#include <span>
#include <utility>

#include "octile/tensor.h"

namespace octile {

/// Whether a place holds no measurement: its reference is not finite, or both hold the same stand-in for minus
/// infinity.
[[nodiscard]] inline bool is_masked(float reference, float actual) {
  constexpr float kMildestMask = -1e4F;  // What FP16 models fill masked scores with.
  return !std::isfinite(reference) || (reference <= kMildestMask && actual == reference);
}

/// How close a stream of values is to a reference stream. Sums are kept in double.
struct Similarity {
  double count = 0;
  double mean = 0;        ///< Of the reference.
  double deviations = 0;  ///< Sum of (reference - mean)².
  double energy = 0;      ///< Sum of actual².
  double product = 0;     ///< Sum of reference * actual.
  double noise = 0;       ///< Sum of (reference - actual)².

  /// The shorter side counts as padded with zeros (a detector may find fewer boxes). Places that `is_masked` are left
  /// out; elsewhere, a value that is not finite makes the noise infinite.
  void add(std::span<const float> reference, std::span<const float> actual);
  /// The same for tensors of any numeric type.
  void add(const Tensor& reference, const Tensor& actual);
  void merge(const Similarity& other);

  /// Sum of reference².
  [[nodiscard]] double power() const { return deviations + count * mean * mean; }
  /// What the noise is held against: the deviations, since an offset tells nothing. Of a constant, its power.
  [[nodiscard]] double signal() const;
  /// 10 log10(signal / noise). Infinite for equal streams, never NaN.
  [[nodiscard]] double sqnr_db() const;
  /// Over all values as one vector. 1 for equal streams, 0 if only one is all zeros or the noise is infinite.
  [[nodiscard]] double cosine() const;
};

/// The position of the largest score, the first among equals. NaN never wins; -1 if there is no other score.
[[nodiscard]] std::int64_t top_class(std::span<const float> scores);

/// Whether the scores add up to 1, as those of a Softmax do.
[[nodiscard]] bool is_distribution(std::span<const float> scores);
void apply_softmax(std::span<float> scores);

/// Top-1 and top-5 accuracy of class scores against labels.
struct Accuracy {
  std::int64_t samples = 0;
  std::int64_t top1_hits = 0;
  std::int64_t top5_hits = 0;

  /// One sample. Equal scores rank by position, as in `top_class`; a label outside the scores is a miss.
  void add(std::span<const float> scores, std::int64_t label);

  /// Fractions; 0 without samples.
  [[nodiscard]] double top1() const;
  [[nodiscard]] double top5() const;
};

/// The difference in accuracy between two models that were scored on the same samples.
struct PairedDifference {
  std::int64_t samples = 0;
  std::int64_t gained = 0;  ///< Samples that only the second model gets right,
  std::int64_t lost = 0;    ///< and only the first.

  void add(bool first_is_right, bool second_is_right);

  /// The second's accuracy minus the first's; 0 without samples.
  [[nodiscard]] double value() const;
  /// The ends of its 95% confidence interval, by Agresti and Min (2005): Wald's, with half a sample added to each of
  /// the four outcomes so that it holds when few samples differ.
  [[nodiscard]] std::pair<double, double> interval() const;
};

/// How often two models pick the same class.
struct Agreement {
  std::int64_t decisions = 0;
  std::int64_t equal = 0;

  /// One decision.
  void add(std::span<const float> reference, std::span<const float> actual);
  /// One decision for each row of `class_count(reference.shape())` scores. Tensors of different shape disagree.
  void add(const Tensor& reference, const Tensor& actual);

  /// 1 without decisions.
  [[nodiscard]] double fraction() const;
};

/// The last dimension that is not 1, so that Nx1000 and Nx1000x1x1 both have 1000 classes. The first of several is the
/// batch and never counts: Nx1 has 1.
[[nodiscard]] std::int64_t class_count(const Shape& shape);

}  // namespace octile
