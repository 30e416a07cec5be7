#pragma once

// A lane is one channel's way from the layers that make it to the layers that read it, through operators that commute
// with a positive factor: Relu, pooling, residual additions, concatenation, channel shuffles, the values of attention.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace octile {

/// A constant input of a node whose elements each belong to one lane.
struct LaneConstant {
  enum class Role : std::uint8_t { Makes, Shifts, Reads };
  Role role = Role::Makes;
  int node = 0;
  int input = 1;
  int axis = 0;
  std::int64_t groups = 1;  ///< Of a convolution that reads: `axis` then counts within the group.
  std::vector<int> lanes;   ///< By channel.
};

struct Lanes {
  std::vector<bool> fixed;  ///< By lane: something else reads it, so its scale must stay.
  std::vector<LaneConstant> constants;
  std::map<std::string, std::vector<int>> tensors;  ///< The lane of each channel.
  /// The lanes that occur in a tensor in the middle of a shuffle, whose channels have no axis of their own.
  std::map<std::string, std::vector<int>> shuffled;
};

/// `graph.specs` must be filled.
Lanes trace_lanes(const Model& model);

/// For activations that stay in float, where a factor may also start at RMSNormalization and pass the Mul of a gate.
/// It uses no shapes, so lanes end at attention and at shuffles.
Lanes trace_lanes_through_gates(Model model);

/// The weights of the layers that read `tensor` and can undo a factor for each of its channels, which are their lanes.
std::vector<LaneConstant> channel_readers(const Graph& graph, const GraphIndex& index, const std::string& tensor);

}  // namespace octile
