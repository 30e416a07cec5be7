#pragma once

#include <map>
#include <string>

#include "graph/graph.h"
#include "provider/host.h"

namespace octile::provider {

struct ImportedGraph {
  /// As the host has it, in its own opset. Its constants borrow the host's memory. A node with sub-graphs has none
  /// here, and what they read from outside follows its own inputs.
  Model model;
  std::map<std::string, const OrtNode*> nodes;
  std::map<std::string, std::string> obstacles;  ///< By node: why only the host can run it.
};

ImportedGraph import_graph(Ort::ConstGraph graph);

}  // namespace octile::provider
