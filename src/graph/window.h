#pragma once

#include "graph/graph.h"

namespace octile {

/// How a Conv or a pooling node slides over its input. Each member has one entry for each spatial axis.
struct SlidingWindow {
  Shape kernel;
  Shape strides;
  Shape dilations;
  Shape pad_before;
  Shape pad_after;
  Shape output;  ///< Without the extra position that `ceil_mode` may add.
};

/// Resolves `auto_pad` and the defaults for an input with these spatial sizes.
SlidingWindow sliding_window(const Node& node, const Shape& input, const Shape& kernel);

}  // namespace octile
