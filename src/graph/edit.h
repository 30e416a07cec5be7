#pragma once

// Small queries and edits that the reader and the passes share.

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <unordered_map>

#include "graph/graph.h"

namespace octile {

using Renames = std::unordered_map<std::string, std::string>;

/// Whether `node` is one of these standard operators.
bool is_one_of(const Node& node, std::initializer_list<std::string_view> ops);
/// Whether `node` gives other results in each run.
bool is_random(const Node& node);
/// The value of an input of `node`, or null if it is omitted or not constant.
const Tensor* constant_input(const Graph& graph, const Node& node, std::size_t index);

/// Calls `visit` with each sub-graph of `node`.
void for_each_body(const Node& node, const std::function<void(const Graph&)>& visit);
/// Replaces each sub-graph of `node` by a copy that `edit` has changed: other models may share the original.
void edit_bodies(Node& node, const std::function<void(Graph&)>& edit);
bool has_body(const Node& node);
/// Calls `visit` with each node of `graph` and of its sub-graphs.
void for_each_node(const Graph& graph, const std::function<void(const Node&)>& visit);

/// Makes `node` and its sub-graphs read the new names. No sub-graph may define one of the old or new names.
void rename_reads(Node& node, const Renames& renames);

/// Gives every node, and every tensor that a sub-graph defines, a name that is used once in the whole model. The first
/// holder of a name keeps it, and the main graph comes first.
void make_names_unique(Graph& graph);

/// Removes the omitted inputs at the end of each node's list, in sub-graphs too. Some tools cannot read them.
void drop_empty_inputs(Graph& graph);

/// Records that `survivor` now does the work of `folded`, and of all that `folded` had absorbed.
void absorb(Node& survivor, const Node& folded);

/// Adds a constant under `wanted` or a free name like it, which is returned.
std::string add_constant(Graph& graph, NameSource& names, const std::string& wanted, Tensor value);
/// A one-dimensional Int64 tensor.
Tensor integer_list(const std::vector<std::int64_t>& values);
/// Sets an input of `node`, omitting any before it that it does not have.
void set_input(Node& node, std::size_t index, std::string tensor);

}  // namespace octile
