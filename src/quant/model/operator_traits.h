#pragma once

// What the quantizer knows about each standard operator, whatever the target.

#include <cstdint>

#include "graph/graph.h"

namespace octile {

enum class Trait : std::uint8_t {
  Weighted,        ///< Multiplies its first two inputs, one of which is usually constant.
  Convolves,       ///< Slides its weights over the axes after the channels.
  FloatProduct,    ///< Multiplies, but has no INT8 form.
  Reshapes,        ///< Changes only the shape.
  Permutes,        ///< Its result holds each value of its first input exactly once.
  MovesData,       ///< Its results hold only values of its first input, chosen by position.
  KeepsGrid,       ///< Its one result lies on the grid of its first input.
  Elementwise,     ///< Works element by element, and keeps a range in bounds.
  JoinsOperands,   ///< All of its inputs carry values, and not only the first.
  Pools,           ///< Mixes positions within a channel, and commutes with a positive factor.
  Rectifies,       ///< An activation that commutes with a positive factor.
  Selects,         ///< Any rounding of its input can change its result altogether.
  RowsFromData,    ///< Has a row for each thing found.
  RoundsToWhole,   ///< Gives whole numbers, which may be sizes.
  ReadsOnlyShape,  ///< The values of its input do not matter.
  MakesFromSizes,  ///< All of its inputs set the size of its result.
  TakesSizes,      ///< Those after the first do.
};

[[nodiscard]] bool has_trait(const Node& node, Trait trait);

}  // namespace octile
