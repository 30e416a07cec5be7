#pragma once

// Embedding tables: constants whose rows a Gather looks up. In INT8 each row has a scale of its own.

#include <cstdint>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace octile {

struct Table {
  std::string name;
  std::vector<std::string> lookups;  ///< The names of its Gather nodes.
  std::int64_t elements = 0;
};

/// The tables that only lookups and layers read, and that are large enough to matter. The largest first.
std::vector<Table> find_tables(const Graph& graph);

/// Has these Gather nodes of a Q/DQ model read 8-bit rows. If a layer's 8-bit weights are the same table, they read
/// those, so that it is stored once. The float tables are left for `remove_dead_nodes`.
void quantize_tables(Model& model, const std::vector<std::string>& lookups);

}  // namespace octile
