#pragma once

// What a quantized model loses against the float one, by the metrics that a budget can be set on.

#include <cstdint>
#include <string>

#include "analysis/boxes.h"
#include "quant/measuring/testbed.h"

namespace octile {

struct Metric {
  enum class Kind : std::uint8_t { Top1, Agreement, Sqnr, Cosine, Boxes, Custom };
  Kind kind = Kind::Top1;
  float threshold = 0.25F;  ///< Boxes: the score from which one counts.

  [[nodiscard]] bool is_distance() const { return kind == Kind::Sqnr || kind == Kind::Cosine; }
};

/// Reads "top1", "agreement", "sqnr", "cosine", "boxes" or "boxes:THRESHOLD", and throws for anything else.
Metric parse_metric(const std::string& text);
std::string metric_name(const Metric& metric);

/// A loss is 0 for the float model and grows with the error. It is the figure that the user gives and reads, except
/// that an SQNR in decibels becomes noise over signal.
double loss_of(const Metric& metric, double figure);
double figure_of(const Metric& metric, double loss);
/// "a loss of 0.50 points of top-1", "an SQNR of 30.0 dB".
std::string figure_text(const Metric& metric, double figure);

/// Whether `value` has one score for each class and each of `rows` samples.
bool holds_class_scores(const Tensor& value, std::int64_t rows);

/// The classes' probabilities: the scores if they are those already, or else their Softmax.
std::vector<float> chances_of(std::span<const float> scores);

/// `match_boxes` for the results of two forms of `model` on one image.
std::optional<BoxMatches> match_output_boxes(const Model& model, const Testbed& testbed, const TensorMap& reference,
                                             const TensorMap& actual, float threshold);

/// Adds up the loss, one sample after another.
class LossMeter {
 public:
  /// `model` is the float model, and names the outputs. Both references must outlive the meter.
  LossMeter(const Metric& metric, const Model& model, const Testbed& testbed)
      : metric_(metric), model_(model), testbed_(testbed) {}

  /// Throws if the outputs or the labels do not suit the metric.
  void add(const Sample& sample, const TensorMap& reference, const TensorMap& actual);
  /// For an SQNR or a cosine that was measured elsewhere.
  void add(const Comparison& comparison) { comparison_.merge(comparison); }
  /// Throws if the samples cannot show a loss: the float model finds no box, or is right only by chance.
  [[nodiscard]] double loss() const;

 private:
  void add_classes(const Sample& sample, std::int64_t rows, const TensorMap& reference, const TensorMap& actual);
  void add_boxes(const TensorMap& reference, const TensorMap& actual);
  [[nodiscard]] double top1_loss() const;

  Metric metric_;
  const Model& model_;
  const Testbed& testbed_;
  Comparison comparison_;
  Agreement agreement_;
  Accuracy reference_accuracy_;
  PairedDifference difference_;
  double expected_losses_ = 0;  ///< Of the samples without labels.
  std::int64_t classes_ = 0;
  BoxMatches boxes_;
};

}  // namespace octile
