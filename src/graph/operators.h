#pragma once

// What the ONNX standard says about operators.

#include <cstdint>
#include <string>

#include "graph/graph.h"

namespace octile {

/// The newest standard opset that the linked ONNX library defines.
std::int64_t newest_opset();

/// The opset in which the definition of the standard operator `op` that holds in `opset` appeared; 0 if there is none.
std::int64_t operator_version(const std::string& op, std::int64_t opset);

/// How `node` breaks its operator's signature, as in "has no input 'W'"; empty if it does not, or is not standard.
std::string signature_fault(const Node& node, std::int64_t opset);

}  // namespace octile
