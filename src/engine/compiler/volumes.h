#pragma once

// 3-D operators as 2-D steps. The planes of a volume, N x C x D x H x W, count as images, and a window's depth is dealt
// with apart: as channels in a convolution, and as a second step in pooling and resizing.

#include <cstdint>

#include "engine/compiler/flow.h"
#include "graph/graph.h"

namespace octile::compiler {

/// A node's window along the depth alone, as a 1-D node would give it, and in the plane, as a 2-D one would.
struct SplitNode {
  Node depth;
  Node plane;
};

SplitNode split_window(const Node& node);

/// N x C x D, and N x C x H x W: the shapes that those two nodes would have.
inline Sizes depth_shape(const Sizes& volume) { return {volume[0], volume[1], volume[2]}; }
inline Sizes plane_shape(const Sizes& volume) { return {volume[0], volume[1], volume[3], volume[4]}; }

Operand planes_as_images(Flow& flow, const Operand& volume);
Operand images_as_planes(Flow& flow, const Operand& images, const Size& volumes);

/// Puts the planes under each of `planes` positions of a 1-D window side by side, as channels in the order group, tap,
/// channel of the group. A 2-D convolution of the result sums what a 3-D one of `x` would.
Operand unfold_depth(Flow& flow, const Operand& x, const Window& window, const Size& planes, std::int64_t groups);

}  // namespace octile::compiler
