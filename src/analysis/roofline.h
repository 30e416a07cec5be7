#pragma once

// How far a kernel is from the best that the engine does on the same device.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/session.h"

namespace octile {

/// Rates for one millisecond.
struct Roofline {
  double bytes = 0;
  std::map<std::string, double> multiply_adds;  ///< By `LayerReport::precision`.
};

/// Times a large addition, and a large 3x3 convolution in each precision that `layers` multiply in. These are rates
/// that the engine is known to reach, which are below those of a data sheet.
Roofline measure_roofline(const Session& session, const std::vector<LayerReport>& layers);

struct RooflinePlace {
  double share = 0;            ///< The least time that the roofline allows, over the time taken. At most 1.
  bool compute_bound = false;  ///< Whether arithmetic, and not memory, sets that least time.
};

/// Nothing for a fallback, whose time is only an estimate, and if the roofline was not measured.
std::optional<RooflinePlace> place_under(const Roofline& roofline, const LayerReport& layer);

}  // namespace octile
