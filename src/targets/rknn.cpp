// Rockchip's RKNN-Toolkit2, which reads Q/DQ models. A node whose result has no grid runs in FP16.
// It keeps the grids of asymmetric weights, but would round symmetric ones anew.

#include <utility>

#include "graph/edit.h"
#include "targets/next_steps.h"
#include "targets/pools.h"
#include "targets/rows.h"

namespace octile {
namespace {

/// RKNN fails on a DQ that both writes an output and is read by a layer, so the layers get another.
void part_outputs_from_readers(Model& model, const Statistics& /*statistics*/) {
  Graph& graph = model.graph;
  const GraphIndex index(graph);
  NameSource names(graph);
  Renames renames;
  for (Node& node : std::exchange(graph.nodes, {})) {
    rename_reads(node, renames);
    graph.nodes.push_back(node);
    if (!node.is("DequantizeLinear") || !index.is_output(node.outputs[0]) || index.consumers(node.outputs[0]).empty())
      continue;
    node.name = names.take(node.name);
    node.outputs[0] = renames[node.outputs[0]] = names.take(node.outputs[0]);
    graph.nodes.push_back(std::move(node));
  }
}

}  // namespace

void list_rockchip_operators(Target& target) {
  constexpr std::int64_t kLargestKernel = 31;
  for (const char* op : {"AveragePool", "Concat"}) target.operators.at(op).forces_one_grid = true;
  target.spread = Spread::BeforeLayers;
  target.adapt = [](Model& model) {
    make_pools_convolutions(model, kLargestKernel);
    make_pools_global(model);
  };
}

Target rknn_target(const std::string& variant) {
  variant_words("rknn", variant, {});
  Target target = accelerator(
      {.name = "rknn", .activations = {.kind = ActivationFormat::Kind::Asymmetric}, .weights = {.symmetric = false}});
  list_rockchip_operators(target);
  target.finish = part_outputs_from_readers;
  target.write = [](const TargetExport& exported) {
    TargetFiles files;
    add_script(kRknnScript, {exported.output, {"--platform=rk3568"}, "rknn", "compiles it; name your chip"}, exported,
               files);
    return files;
  };
  return target;
}

}  // namespace octile
