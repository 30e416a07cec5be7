// Lowers a model of an opset that is newer than the ONNX library's. Most new versions of an operator only allow more
// types, or more attributes, which are refused later like any unknown one. The table has the others.

#include <algorithm>
#include <array>
#include <string_view>

#include "core/error.h"
#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/operators.h"
#include "graph/rewriting.h"

namespace octile {
namespace {

[[noreturn]] void refuse_downgrade(const Site& site, std::string_view what) {
  fail_input("Cannot read the model '{}': node '{}' ({}) {}, which Octile does not have yet. Export it with opset {}.",
             site.model.source, site.node.name, site.node.op, what, newest_opset());
}

/// With one channel, the two orders are the same.
void space_to_depth_28(Site& site) {
  Node& node = site.node;
  const auto mode = node.attribute<std::string>("mode", "DCR");
  if (mode == "DCR" || mode == "CRD") node.attributes.erase("mode");
  if (mode != "CRD") return;
  const std::string batch = site.prepend("Shape", {node.inputs[0]}, {{"end", std::int64_t{1}}});
  site.append("Reshape", {site.prepend("Concat", {batch, site.list("rest", {-1, 0, 0})}, {{"axis", std::int64_t{0}}})});
  node.inputs[0] = site.prepend("Reshape", {node.inputs[0], site.list("planes", {-1, 1, 0, 0})});
}

void gemm_29(Site& site) {
  const TensorSpec* left = site.known.spec(site.node.inputs[0]);
  if (left && left->has_rank && left->shape.size() != 2)
    refuse_downgrade(site, "multiplies a tensor that is no matrix");
}

void bit_shift_28(Site& site) {
  using enum DataType;
  const TensorSpec* left = site.known.spec(site.node.inputs[0]);
  if (left && std::ranges::count(std::array{Int8, Int16, Int32, Int64}, left->type) > 0)
    refuse_downgrade(site, "shifts signed integers");
}

void mod_28(Site& site) {
  const TensorSpec* left = site.known.spec(site.node.inputs[0]);
  if (left && is_float(left->type) && site.node.integer("fmod", 0) == 0)
    refuse_downgrade(site, "rounds a float quotient down");
}

constexpr std::array kDowngrades{
    OpsetRule{28, "BitShift", bit_shift_28},
    OpsetRule{28, "Mod", mod_28},
    OpsetRule{28, "SpaceToDepth", space_to_depth_28},
    OpsetRule{29, "Gemm", gemm_29},
    OpsetRule{29, "HammingWindow", [](Site& site) { refuse_downgrade(site, "has the coefficients of opset 29"); }},
};

}  // namespace

void downgrade_opset(Model& model) {
  const std::int64_t from = model.opsets.at("");
  if (from <= newest_opset()) return;
  rewrite_nodes(model, [&](Site& site) {
    if (!site.node.domain.empty()) return;
    if (operator_version(site.node.op, newest_opset()) == 0)
      refuse_downgrade(site, formatted("is an operator of opset {}", from));
    apply_rules_between(kDowngrades, newest_opset(), from, site);
  });
  model.opsets[""] = newest_opset();
  lower_opset(model);
}

void lower_opset(Model& model) {
  constexpr std::int64_t kAlwaysAccepted = 22;
  const auto opset = model.opsets.find("");
  if (opset == model.opsets.end() || opset->second <= kAlwaysAccepted) return;
  std::int64_t needed = kAlwaysAccepted;
  for_each_node(model.graph, [&](const Node& node) {
    if (node.domain.empty()) needed = std::max(needed, operator_version(node.op, opset->second));
  });
  opset->second = needed;
}

}  // namespace octile
