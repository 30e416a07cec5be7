#pragma once

// Which nodes of the host's graph the engine takes.

#include <map>
#include <string>
#include <vector>

#include "engine/backend.h"
#include "engine/compiler/partition.h"
#include "octile/engine.h"

namespace octile::provider {

struct Claims {
  std::vector<std::vector<std::string>> groups;  ///< Each runs as one node of the host's.
  compiler::Fallbacks left;                      ///< Why the host keeps each of the other nodes.
  /// Nodes of the groups that have no kernel. They run in the host's ONNX Runtime all the same, but are not cut out,
  /// because the sizes of the tensors after them would then be unknown until each run.
  compiler::Fallbacks enclosed;
};

/// `model` need not be valid beyond the nodes that have no obstacle.
Claims find_claims(const Model& model, compiler::Fallbacks obstacles, const Backend& backend,
                   const EngineOptions& options);

}  // namespace octile::provider
