#pragma once

// What a decoder adds to its scores, as a window and biases by distance.

#include <optional>
#include <string>
#include <vector>

#include "generation/probe.h"

namespace octile {

/// A tensor that follows from the sizes, and broadcasts to heads x queries x keys.
struct MaskTerm {
  enum class Kind : std::uint8_t { Adds, ShowsWhereTrue, HidesWhereTrue };
  std::string tensor;
  Kind kind = Kind::Adds;
  float factor = 1;
};

/// A score that is this much lower than another has no weight.
constexpr float kHidingScore = -1e4F;

struct CausalMask {
  std::int64_t window = 0;  ///< 0 if all earlier keys are seen.
  Tensor biases;            ///< Heads x distances, unless all are 0.
};

/// Nothing unless the terms hide all later keys, and otherwise depend only on the head and the distance.
std::optional<CausalMask> read_causal_mask(const std::vector<MaskTerm>& terms, std::int64_t heads,
                                           const Probes& probes);
/// Whether they treat so many keys all alike.
bool masks_nothing(const std::vector<MaskTerm>& terms, std::int64_t heads, std::int64_t keys, const Probe& probe);

}  // namespace octile
