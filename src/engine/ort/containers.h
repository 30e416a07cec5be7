#pragma once

// Sequences and optionals among a model's inputs and outputs. A TensorMap holds the sequence `x` as the tensors `x[0]`,
// `x[1]` and so on, and an optional as its content. An empty one has no entry.

#include <string>
#include <vector>

#include "octile/tensor.h"

namespace octile {

inline bool is_container(const TensorSpec& spec) { return spec.type == DataType::Unknown; }

inline std::string element_name(const std::string& sequence, std::size_t index) {
  return sequence + "[" + std::to_string(index) + "]";
}

/// The names of the entries that stand for `container`, in order.
inline std::vector<std::string> entries_of(const TensorMap& tensors, const std::string& container) {
  if (tensors.contains(container)) return {container};
  std::vector<std::string> names;
  while (tensors.contains(element_name(container, names.size())))
    names.push_back(element_name(container, names.size()));
  return names;
}

}  // namespace octile
