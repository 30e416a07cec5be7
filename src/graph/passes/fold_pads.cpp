// A Conv pads with zeros itself, so zeros added around the spatial axes just before it are more of its own padding.

#include <algorithm>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/passes/passes.h"

namespace octile {
namespace {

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
    if (all[i] < 0 || (!is_spatial && all[i] != 0)) return {};
    if (is_spatial) spatial.push_back(all[i]);
  }
  return spatial;
}

}  // namespace

bool fold_pads(Graph& graph) {
  const GraphIndex index(graph);
  bool changed = false;
  for (Node& conv : graph.nodes) {
    if (!conv.is("Conv") || conv.attribute<std::string>("auto_pad", "").starts_with("SAME")) continue;
    const int producer = index.producer(conv.inputs[0]);
    if (producer < 0) continue;
    const Node& pad = graph.nodes[producer];
    std::vector<std::int64_t> total = spatial_zero_padding(graph, pad);
    std::vector<std::int64_t> own(total.size());
    if (conv.attribute<std::string>("auto_pad", "") != "VALID") own = conv.integers("pads", own);
    if (total.empty() || own.size() != total.size()) continue;
    std::ranges::transform(total, own, total.begin(), std::plus{});
    conv.attributes["pads"] = total;
    conv.attributes.erase("auto_pad");
    conv.inputs[0] = pad.inputs[0];
    absorb(conv, pad);
    changed = true;
  }
  return changed;
}

}  // namespace octile
