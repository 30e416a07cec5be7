#pragma once

// Cuts the operands of a step that takes any strides into blocks.

#include <algorithm>
#include <utility>
#include <vector>

#include "engine/cpu/kernel.h"

namespace octile::cpu {

/// Strides or offsets of a step's output, then of its inputs.
using PerOperand = decltype(StridedAxis::strides);

struct Axis : StridedAxis {
  std::int64_t step = 1;  ///< How much of it one block covers.
};

inline std::vector<Axis> axes_of(const Step& step, int skipped = -1) {
  std::vector<Axis> axes;
  for (const StridedAxis& axis : merged_axes(step, skipped)) axes.push_back({axis});
  return axes;
}

/// In the order of a PerOperand.
inline std::vector<Place> places_of(const Step& step) {
  std::vector<Place> places{Place(step.outputs[0])};
  for (const Operand& input : step.inputs) places.emplace_back(input);
  return places;
}

/// Removes and returns the axis with the least `key`, or one of length 1 if there is none.
template <typename Key>
Axis take_least(std::vector<Axis>& axes, const Key& key) {
  if (axes.empty()) return {};
  const auto least = std::ranges::min_element(axes, {}, key);
  const Axis axis = *least;
  axes.erase(least);
  return axis;
}

/// Ranks axes as the one for vectors to run along: long enough to fill them, then contiguous.
inline auto vector_rank(const Axis& axis) {
  constexpr std::int64_t kLongEnough = 8;
  return std::pair(-std::min(axis.length, kLongEnough),
                   std::min(axis.strides[0], std::max<std::int64_t>(axis.strides[1], 1)));
}

/// Blocks of rows and columns, repeated along further axes.
class Tiling {
 public:
  struct Tile {
    PerOperand offsets{};
    std::int64_t rows = 1;
    std::int64_t columns = 1;
  };

  Tiling(const Axis& rows, const Axis& columns, std::vector<Axis> others) : axes_(std::move(others)) {
    axes_.insert(axes_.begin(), {columns, rows});
  }

  [[nodiscard]] const Axis& columns() const { return axes_[0]; }
  [[nodiscard]] const Axis& rows() const { return axes_[1]; }

  [[nodiscard]] std::int64_t count() const {
    std::int64_t tiles = 1;
    for (const Axis& axis : axes_) tiles *= ceil_div(axis.length, axis.step);
    return tiles;
  }

  [[nodiscard]] Tile at(std::int64_t index) const {
    Tile tile;
    for (std::size_t i = 0; i < axes_.size(); ++i) {
      const Axis& axis = axes_[i];
      const std::int64_t pieces = ceil_div(axis.length, axis.step);
      const std::int64_t start = index % pieces * axis.step;
      index /= pieces;
      for (std::size_t operand = 0; operand < tile.offsets.size(); ++operand)
        tile.offsets[operand] += start * axis.strides[operand];
      if (i < 2) (i == 0 ? tile.columns : tile.rows) = std::min(axis.step, axis.length - start);
    }
    return tile;
  }

  [[nodiscard]] Block block(const Tile& tile, int operand, const Place& place, const Workspace& workspace) const {
    return place.block(workspace, tile.offsets[operand], tile.rows, rows().strides[operand], tile.columns,
                       columns().strides[operand]);
  }

 private:
  std::vector<Axis> axes_;
};

}  // namespace octile::cpu
