#pragma once

// Reading a detector's boxes from its outputs, and matching them with another model's.

#include <cstdint>
#include <optional>
#include <vector>

#include "octile/tensor.h"

namespace octile {

/// The counts of one or more images.
struct BoxMatches {
  std::int64_t boxes = 0;      ///< That either model is sure of: 0.1 above the threshold, after suppressing overlaps.
  std::int64_t unmatched = 0;  ///< Those for which the other has no box of that class over the threshold, with IoU 0.5.
  std::int64_t pairs = 0;      ///< The boxes over the threshold that are matched,
  double score_noise = 0;      ///< and the sum of the squared differences of their scores.

  void merge(const BoxMatches& other);
};

/// `reference` and `actual` are two models' outputs for one image, in the model's order. Nothing if they have none of
/// the forms that docs/troubleshooting.md lists.
std::optional<BoxMatches> match_boxes(const std::vector<Tensor>& reference, const std::vector<Tensor>& actual,
                                      float threshold);

}  // namespace octile
