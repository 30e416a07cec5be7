#include "provider/claims.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "core/error.h"
#include "engine/builder.h"
#include "graph/edit.h"
#include "graph/onnx_io.h"

namespace octile::provider {
namespace {

using compiler::Fallbacks;
using Names = std::set<std::string>;

/// Whether it is, or holds, a product that could repay a call of the engine.
bool multiplies(const Node& node) {
  const auto is_in_name = [&](const char* word) { return node.op.find(word) != std::string::npos; };
  return std::ranges::any_of(std::array{"Conv", "Gemm", "MatMul", "Attention", "LSTM", "GRU", "Einsum"}, is_in_name);
}

/// No run has shown the sizes yet. One of these suits most images, sequences and sounds, and a wrong guess costs only
/// speed.
Fallbacks fallbacks_at_guessed_sizes(Model part, const Backend& backend, const EngineOptions& options) {
  const auto all_nodes = [nodes = part.graph.nodes](const std::string& reason) {
    Fallbacks all;
    for (const Node& node : nodes) all[node.name] = reason;
    return all;
  };
  if (std::ranges::none_of(part.graph.nodes, multiplies)) return all_nodes("no convolution or product is next to it");
  part.graph.specs.clear();
  try {
    settle_model(part);
  } catch (const Error& error) {
    return all_nodes(error.what());
  }
  const PreparedModel prepared = prepare_model(part, backend, options);
  if (!prepared.is_for_engine) return all_nodes("nothing next to it is INT8, and in float the host is as fast");
  Names batches;
  for (const TensorSpec& input : part.graph.inputs) {
    if (!input.dim_names.empty() && !input.dim_names[0].empty()) batches.insert(input.dim_names[0]);
  }
  std::optional<Fallbacks> fewest;
  for (const std::int64_t length : {64, 224, 1024, 16}) {
    InputShapes shapes;
    for (const TensorSpec& input : part.graph.inputs) {
      if (!input.has_rank) return {};
      Shape& shape = shapes[input.name] = input.shape;
      for (std::size_t axis = 0; axis < shape.size(); ++axis) {
        const bool is_batch = axis == 0 || (axis < input.dim_names.size() && batches.contains(input.dim_names[axis]));
        if (shape[axis] < 0) shape[axis] = is_batch ? 1 : length;
      }
    }
    try {
      Fallbacks found = find_fallbacks(prepared.model, shapes, backend, options);
      if (!fewest || found.size() < fewest->size()) fewest = std::move(found);
      if (fewest->empty()) break;
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::BadInput) throw;
    }
  }
  return fewest.value_or(Fallbacks{});
}

/// The tensors that follow from shapes and constants alone, but not from constants alone.
Names find_sizes(const Graph& graph) {
  Names sizes;
  for (const Node& node : graph.nodes) {
    const auto is_size = [&](const std::string& tensor) { return sizes.contains(tensor); };
    const auto is_known = [&](const std::string& tensor) {
      return tensor.empty() || graph.constant(tensor) || is_size(tensor);
    };
    if (is_one_of(node, {"Shape", "Size"}) ||
        (std::ranges::any_of(node.inputs, is_size) && std::ranges::all_of(node.inputs, is_known)))
      sizes.insert(node.outputs.begin(), node.outputs.end());
  }
  return sizes;
}

/// The compiler folds sizes and grids into their readers, so it says nothing of the nodes that make them.
void leave_servants(const Graph& graph, const GraphIndex& index, const Names& sizes, Fallbacks& left) {
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (node.op != "DequantizeLinear" && !(node.outputs.size() == 1 && sizes.contains(node.outputs[0]))) continue;
    const auto is_left = [&](int reader) { return left.contains(graph.nodes[reader].name); };
    if (!index.is_output(node.outputs[0]) && std::ranges::all_of(index.consumers(node.outputs[0]), is_left))
      left.emplace(node.name, "only the host's nodes read it");
  }
}

/// The candidates on whose results a node of the engine's depends.
Fallbacks before_native_nodes(const Graph& graph, const Fallbacks& candidates, const Fallbacks& left) {
  Fallbacks found;
  Names needed;
  for (const Node& node : std::views::reverse(graph.nodes)) {
    const bool is_needed =
        std::ranges::any_of(node.outputs, [&](const auto& tensor) { return needed.contains(tensor); });
    if (is_needed && candidates.contains(node.name)) found.insert(*candidates.find(node.name));
    if (is_needed || (!left.contains(node.name) && multiplies(node)))
      needed.insert(node.inputs.begin(), node.inputs.end());
  }
  return found;
}

bool pays(const compiler::Part& part) { return part.native && std::ranges::any_of(part.model.graph.nodes, multiplies); }

}  // namespace

Claims find_claims(const Model& model, Fallbacks obstacles, const Backend& backend, const EngineOptions& options) {
  const Graph& graph = model.graph;
  const GraphIndex index(graph);
  const Names sizes = find_sizes(graph);
  Fallbacks lacking;
  for (const compiler::Part& part : compiler::partition(model, obstacles)) {
    if (part.native) lacking.merge(fallbacks_at_guessed_sizes(part.model, backend, options));
  }
  std::erase_if(lacking, [&](const auto& entry) { return obstacles.contains(entry.first); });

  Claims claims;
  const auto cut = [&] {
    claims.left = obstacles;
    for (const auto& entry : lacking) {
      if (!claims.enclosed.contains(entry.first)) claims.left.insert(entry);
    }
    leave_servants(graph, index, sizes, claims.left);
    return compiler::partition(model, claims.left);
  };
  std::vector<compiler::Part> parts = cut();
  const auto is_handed_sizes = [&](const compiler::Part& part) {
    const auto is_size = [&](const TensorSpec& input) { return sizes.contains(input.name); };
    return pays(part) && std::ranges::any_of(part.model.graph.inputs, is_size);
  };
  if (std::ranges::any_of(parts, is_handed_sizes)) {
    claims.enclosed = before_native_nodes(graph, lacking, claims.left);
    parts = cut();
  }

  Names taken;
  for (const compiler::Part& part : parts | std::views::filter(pays)) {
    const Names members(part.members.begin(), part.members.end());
    const auto is_member = [&](int reader) { return members.contains(graph.nodes[reader].name); };
    std::vector<std::string>& group = claims.groups.emplace_back();
    for (const Node& node : part.model.graph.nodes) {
      // A DequantizeLinear that several parts repeat can be in only one of the host's nodes.
      const bool is_own = node.is("DequantizeLinear") ? std::ranges::all_of(index.consumers(node.outputs[0]), is_member)
                                                      : members.contains(node.name);
      if (is_own && taken.insert(node.name).second) group.push_back(node.name);
    }
  }
  for (const Node& node : graph.nodes) {
    if (!taken.contains(node.name)) claims.left.emplace(node.name, "no convolution or product is next to it");
  }
  std::erase_if(claims.enclosed, [&](const auto& entry) { return !taken.contains(entry.first); });
  return claims;
}

}  // namespace octile::provider
