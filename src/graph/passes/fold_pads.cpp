// A Conv pads with zeros itself, so zeros added around the spatial axes just before it are more of its own padding. The
// same holds for an AveragePool that counts its padding, and for a MaxPool of values that are never below zero.

#include <algorithm>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/model_limits.h"
#include "graph/passes/passes.h"

namespace octile {
namespace {

bool is_padding(std::int64_t amount) { return amount >= 0 && amount <= kMaxTensorElements; }

/// The amounts that `pad` adds, in the order of Conv's attribute; empty if a Conv cannot do the same.
std::vector<std::int64_t> spatial_zero_padding(const Graph& graph, const Node& pad) {
  if (!pad.is("Pad") || pad.attribute<std::string>("mode", "constant") != "constant" || pad.has_input(3)) return {};
  const Tensor* amounts = constant_input(graph, pad, 1);
  const Tensor* fill = constant_input(graph, pad, 2);
  if (!amounts || (pad.has_input(2) && (!fill || to_floats(*fill) != std::vector{0.0F}))) return {};
  const std::vector<std::int64_t> all = to_integers(*amounts);
  std::vector<std::int64_t> spatial;
  for (std::size_t i = 0; i < all.size() && all.size() % 2 == 0; ++i) {
    const bool is_spatial = i % (all.size() / 2) >= 2;
    if (!is_padding(all[i]) || (!is_spatial && all[i] != 0)) return {};
    if (is_spatial) spatial.push_back(all[i]);
  }
  return spatial;
}

/// Whether `pool` gives the same result if it does the padding of `pad` itself, which makes `total` in all.
bool pool_can_pad(const Graph& graph, const GraphIndex& index, const Node& pool, const Node& pad,
                  const std::vector<std::int64_t>& total) {
  const std::vector<std::int64_t> kernel = pool.integers("kernel_shape");
  const auto all_are = [&](const char* key, std::int64_t wanted) {
    return std::ranges::all_of(pool.integers(key), [&](std::int64_t value) { return value == wanted; });
  };
  if (pool.integer("ceil_mode", 0) != 0 || !all_are("dilations", 1) || total.size() != 2 * kernel.size()) return false;
  for (std::size_t i = 0; i < total.size(); ++i) {
    if (total[i] >= kernel[i % kernel.size()]) return false;  // Every window must hold a real element.
  }
  if (pool.op == "AveragePool") return pool.integer("count_include_pad", 0) != 0 || all_are("pads", 0);
  const int source = index.producer(pad.inputs[0]);
  return pool.outputs.size() == 1 && source >= 0 && graph.nodes[source].is("Relu");
}

}  // namespace

bool fold_pads(Graph& graph) {
  const GraphIndex index(graph);
  bool changed = false;
  for (Node& node : graph.nodes) {
    if (!is_one_of(node, {"Conv", "AveragePool", "MaxPool"})) continue;
    const auto automatic = node.attribute<std::string>("auto_pad", "");
    const int producer = index.producer(node.inputs[0]);
    if (producer < 0 || automatic.starts_with("SAME")) continue;
    const Node& pad = graph.nodes[producer];
    std::vector<std::int64_t> total = spatial_zero_padding(graph, pad);
    std::vector<std::int64_t> own(total.size());
    if (automatic != "VALID") own = node.integers("pads", own);
    if (total.empty() || own.size() != total.size() || !std::ranges::all_of(own, is_padding)) continue;
    std::ranges::transform(total, own, total.begin(), std::plus{});
    if (node.op != "Conv" && !pool_can_pad(graph, index, node, pad, total)) continue;
    if (node.op == "AveragePool") node.attributes["count_include_pad"] = std::int64_t{1};
    node.attributes["pads"] = total;
    node.attributes.erase("auto_pad");
    node.inputs[0] = pad.inputs[0];
    absorb(node, pad);
    changed = true;
  }
  return changed;
}

}  // namespace octile
