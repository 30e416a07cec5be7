#pragma once

// The coarse structure of a network, found from its graph alone.

#include <set>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace octile {

/// The names of the Conv, ConvTranspose, Gemm and MatMul nodes with constant weights that have another layer both
/// before and after them.
std::set<std::string> inner_layers(const Graph& graph);

/// The nodes from `first` to before `end`.
struct Block {
  int first = 0;
  int end = 0;
};

/// Groups the layers at these rising positions into blocks of up to `most_layers`. A block ends where the fewest
/// activations are alive, so it is a residual block, an attention or a feed-forward part, or else a single layer. It
/// takes in the activation functions after it, but not an average or a Softmax, which would hide its errors.
std::vector<Block> find_blocks(const Graph& graph, const std::vector<int>& layers, int most_layers);

/// The computed tensors and inputs that exist before the node at `position` and are read from there on or returned.
std::vector<std::string> tensors_alive(const Graph& graph, const GraphIndex& index, int position);

}  // namespace octile
