#pragma once

// How closely one decoder's logits follow another's, over the same sequences.

#include "core/metrics.h"
#include "octile/generator.h"
#include "octile/quantize.h"

namespace octile {

/// Sums over positions.
struct TokenCheck {
  Similarity logits;
  std::int64_t positions = 0;
  std::int64_t same = 0;
  std::int64_t clear_changes = 0;
  double divergence = 0;
  std::int64_t continued = 0;  ///< Positions that a token follows, and the surprise at it.
  double surprise = 0;
  double float_surprise = 0;

  /// Both have a row for each token.
  void add(const Tokens& tokens, const Tensor& reference, const Tensor& actual);
  /// Fills in the outputs, the tasks and their warnings, and whether the model has passed.
  void report(const std::string& output, QuantizeResult& result) const;
};

}  // namespace octile
