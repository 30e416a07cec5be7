#pragma once

#include <string>
#include <vector>

#include "quant/plan/grids.h"
#include "quant/planner/placement.h"
#include "quant/statistics/statistics.h"

namespace octile {

/// Tensors with one grid, so that the nodes between them only move bytes.
struct GridGroup {
  std::vector<std::string> members;  ///< In graph order.
  /// The members that something computes with. They alone decide the range: what a MaxPool or a Slice drops on the way
  /// to them may be clipped at no cost.
  std::vector<std::string> sinks;
  Range distinct;          ///< Beyond it the sinks' readers give the same results, so clipping there costs nothing.
  bool is_padded = false;  ///< A reader `pads_densely`.

  [[nodiscard]] ActivationFormat within(ActivationFormat format) const {
    format.shifts_lopsided = format.shifts_lopsided && !is_padded;
    return format;
  }
};

/// Puts each quantized tensor in one group. An input of a Concat that is also used elsewhere joins only if no sink's
/// step grows by more than half.
std::vector<GridGroup> share_grids(const Graph& graph, const Placement& placement, const Statistics& statistics,
                                   ActivationFormat format);

/// The values of the group's sinks, within `distinct`. Empty if one of them was not observed.
Histogram histogram_of(const GridGroup& group, const Statistics& statistics);

}  // namespace octile
