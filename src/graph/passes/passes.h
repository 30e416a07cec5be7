#pragma once

// The rewrites of `simplify`, one to a file. Each needs `graph.specs` filled and names that are unique across
// sub-graphs, takes time linear in the graph's size, never writes to a constant's elements (other nodes and other
// models share them), leaves what it orphans to `remove_dead_nodes`, and returns whether it changed the graph.

#include <cstddef>

#include "graph/graph.h"
#include "graph/simplify.h"

namespace octile {

struct FoldOptions {
  std::size_t largest_growth = 0;  ///< Bytes by which a folded result may exceed a few times its operands.
  std::size_t room = 0;            ///< Bytes for all the results together. Shapes and the like are folded in any case.
  bool reject_misfits = false;     ///< Whether a node that cannot take its inputs' shapes is an error.
  /// Whether ONNX Runtime's own operators get shapes. Not in a stored model, whose nodes its Plan is bound to.
  bool foreign_shapes = false;
  std::vector<Node>* visited = nullptr;  ///< If set, receives `SampledModel::nodes`.
};

/// Infers every spec afresh, replaces the nodes whose results are known by constants, and replaces an If whose
/// condition is known by its branch. Needs no specs.
void fold_constants(Model& model, const Evaluator& evaluate, const FoldOptions& options);

/// Bypasses the nodes that return their input unchanged. Specs stay valid.
bool remove_identities(Graph& graph);

/// What follows folding once shapes are given: removes the empty parts of each Concat, the identities and the dead
/// nodes, and gives the outputs their specs.
void tidy_specialized(Graph& graph);

/// Turns each Einsum that is a product of matrices into a MatMul, which keeps its name.
bool expand_einsums(Graph& graph);

/// Moves zero padding into the Conv or pooling that follows it.
bool fold_pads(Graph& graph);

/// Moves per-channel scales and shifts into the weights and bias of the Conv, ConvTranspose, Gemm or MatMul before
/// them.
bool fold_scales_and_shifts(Graph& graph, bool fold_batch_norm);

/// Applies a Transpose or Reshape of dequantized weights to the stored integers, so that the DequantizeLinear feeds
/// its layer directly.
bool fold_weight_layouts(Graph& graph);

/// Moves Transposes down through the nodes that work in any layout, until they meet others and merge or cancel.
bool sink_transposes(Graph& graph);

}  // namespace octile
