#pragma once

#include <span>

#include "graph/graph.h"
#include "quant/plan.h"

namespace octile {

/// Throws unless each entry suits the constant that it names.
void check_packed(const Graph& graph, std::span<const PackedPlan> plans);

/// Has all that read these constants, in sub-graphs too, read their levels and scales instead. It needs only the
/// constants' shapes, and leaves those of the main graph for `remove_dead_nodes`.
void write_packed(Model& model, std::span<const PackedPlan> plans);

}  // namespace octile
