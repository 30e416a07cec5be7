#pragma once

#include <string>

#include "graph/inference.h"

namespace octile {

/// The fault of a node on which the ONNX library's rule would crash or exhaust the memory instead of complaining; else
/// "".
std::string rule_hazard(const Node& node, const Inference& known);

}  // namespace octile
