#pragma once

#include <map>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace octile::compiler {

/// Why nodes run in ONNX Runtime, by node name.
using Fallbacks = std::map<std::string, std::string>;

/// Nodes that run together, as a model of their own.
struct Part {
  bool native = true;
  Model model;
  /// Without the DequantizeLinear nodes that every part repeats for itself, so that tensors cross in 8 bits.
  std::vector<std::string> members;
};

/// Only ONNX Runtime can hold the others, such as a sequence, text or a tensor of unknown type.
bool can_cross_between_parts(const TensorSpec& tensor);

/// Cuts a model into as few parts as possible, which run in order and are in turn native and in ONNX Runtime.
std::vector<Part> partition(const Model& model, const Fallbacks& fallbacks);

}  // namespace octile::compiler
