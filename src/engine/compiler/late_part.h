#pragma once

// Layers behind a node whose result's shape depends on the data, such as NonMaxSuppression, cannot be compiled with the
// rest. They become a model of their own, which is compiled once that node has run.

#include <optional>

#include "graph/generalize.h"

namespace octile::compiler {

struct LateSplit {
  Model early;  ///< It may have no nodes.
  Model late;   ///< Its inputs have types alone.
};

/// Splits a part of `whole` that fell back. Nothing unless the late nodes have layers that are quicker on the device.
std::optional<LateSplit> split_off_late_part(const Model& part, const GeneralModel& whole, bool on_host);

}  // namespace octile::compiler
