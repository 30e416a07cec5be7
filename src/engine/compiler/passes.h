#pragma once

// The rewrites between lowering and placement, in the order in which they run. None removes a rounding to 8 bits.

#include "engine/backend.h"
#include "engine/compiler/flow.h"

namespace octile::compiler {

/// Replaces the arithmetic that spells SiLU, HardSigmoid, HardSwish or GELU by that activation.
void recognize_activations(Flow& flow, const Backend& backend);

/// Merges activations, residual additions and per-channel constants into the op before them.
void fuse(Flow& flow, const Backend& backend);

/// Spells out each PRelu that no convolution took.
void expand_prelus(Flow& flow);

/// Has each op write the format that its readers would convert its result to, so that the conversions vanish. Rounding
/// commutes with movement, maxima and clipping, so it travels back through those. A convolution can serve two formats.
void choose_formats(Flow& flow, const Backend& backend);

/// Gives each convolution operands of rank 4, with movements to and from its node's shapes.
void expand_convolutions(Flow& flow);

}  // namespace octile::compiler
