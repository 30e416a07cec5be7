#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/metrics.h"
#include "octile/quantize.h"

namespace octile {

/// How far outputs are from their references, as wholes and in slices: each index of each short axis. One slice, such
/// as the scores beside a detector's boxes, can be ruined while the whole looks perfect. Each is held against its own
/// variation, whatever its offset.
class Comparison {
 public:
  Comparison() = default;
  /// `background` compares the references of more samples with themselves. Where it has more values of an output, it
  /// gives the variation: that of two predictions is chance.
  explicit Comparison(std::shared_ptr<const Comparison> background) : background_(std::move(background)) {}

  void add(const std::string& output, const Tensor& reference, const Tensor& actual, bool is_probability = false);
  /// Says that the output that was just added scores classes along its last axis.
  void add_class_scores(const Tensor& reference, const Tensor& actual);
  void merge(const Comparison& other);

  /// Without intervals.
  [[nodiscard]] std::vector<OutputQuality> qualities() const;
  /// How far the worst output or slice is from having collapsed; negative if it has.
  [[nodiscard]] double margin_db() const;
  /// The lowest SQNR of a whole output or, unless it holds probabilities, of its average slice.
  /// Class scores get `credit_db` more if the probabilities that follow from them hold. `doubts_db`, if given, has
  /// something to take off for each output.
  [[nodiscard]] double worst_sqnr_db(double credit_db = 0, std::span<const double> doubts_db = {}) const;
  /// One number to minimize: noise over signal, summed over the outputs and their average slices. Probabilities
  /// count by their fourth roots, or else the one or two samples near a tie would decide.
  [[nodiscard]] double loss() const { return loss_within(*this); }
  /// The same for some of the samples that make up `all`, which gives the signal: one sample shows no variation.
  [[nodiscard]] double loss_within(const Comparison& all) const;
  /// For each output: the standard error of its SQNR, if this is the sum of `samples`. 0 for a single one.
  [[nodiscard]] std::vector<double> standard_errors_db(std::span<const Comparison> samples) const;
  /// For each output: by how much its SQNR would fall if two more of its probabilities were near a tie, where errors
  /// in the odds weigh most. Among a few samples there may be none.
  [[nodiscard]] std::vector<double> costs_of_ties_db() const;

 private:
  struct Part {
    Similarity similarity;
    float low = std::numeric_limits<float>::max();  ///< Of the reference.
    float high = std::numeric_limits<float>::lowest();

    void add(std::span<const float> reference, std::span<const float> actual);
    void merge(const Part& other);
    [[nodiscard]] double range() const { return low < high ? double{high} - low : 0; }
  };
  struct Output {
    std::string name;
    Part whole;
    Similarity roots;                         ///< Only of probabilities.
    Similarity chances;                       ///< The Softmax of class scores.
    Similarity odds;                          ///< The logarithms of the odds, if a few values are probabilities.
    bool decides = false;                     ///< Its rows are probabilities that add up to 1.
    std::map<int, std::vector<Part>> slices;  ///< By axis; empty for an axis whose length changes.

    /// Which slices along an axis of this length say anything: a class that never comes up has only noise.
    [[nodiscard]] std::vector<std::size_t> telling(int axis, std::size_t length) const;
    /// The mean noise over signal of the slices that tell in `all`, along the worst axis.
    [[nodiscard]] double slice_noise(const Output& all) const;
  };

  void merge(const Output& other);
  /// Returns the output's `margin_db` too.
  [[nodiscard]] std::pair<OutputQuality, double> assess(const Output& output) const;
  /// What gives the signal of the output `name`.
  [[nodiscard]] const Output& basis(const std::string& name) const;

  std::vector<Output> outputs_;
  std::shared_ptr<const Comparison> background_;
};

Comparison merged(std::span<const Comparison> parts);

/// Those of their sum, each with the interval in which the SQNR on many more such samples is expected.
std::vector<OutputQuality> qualities_of(std::span<const Comparison> samples);

/// How the loss differs between two models that were measured on the same samples. Each sample counts by its own ratio,
/// so that no single hard one decides.
struct LossChange {
  double db = 0;              ///< The mean; negative if the loss fell.
  double standard_error = 0;  ///< 0 for a single sample.
};
LossChange loss_change(std::span<const Comparison> before, std::span<const Comparison> after);

}  // namespace octile
