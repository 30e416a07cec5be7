#pragma once

// Rewrites for runtimes that fuse only whole DQ -> operator -> Q groups. Both need `graph.specs`, and keep it filled.

#include "graph/graph.h"

namespace octile {

/// Makes the result of an operator go straight to its Q where a Relu or Clip stood between them. The activation is
/// dropped if the Q saturates at least as tightly, and otherwise gets a pair of its own. No output bit changes.
void close_groups_before_activations(Model& model);

/// Replaces each group that standard ONNX has an integer operator for: Conv and MatMul by QLinearConv and
/// QLinearMatMul, and data movement on one grid by the same operator on integers. Other groups stay as Q/DQ.
void convert_to_qlinear(Model& model);

}  // namespace octile
