#include "quant/planner/saturation.h"

#include <limits>

#include "core/tensors.h"
#include "graph/edit.h"

namespace octile {
namespace {

constexpr float kEndless = std::numeric_limits<float>::infinity();
constexpr Range kAllValues{-kEndless, kEndless};

/// The smooth ones are cut where they are within 0.00005 of their limit.
Range where_it_varies(const Graph& graph, const Node& node) {
  const auto bound = [&](std::size_t input, float otherwise) {
    const Tensor* constant = constant_input(graph, node, input);
    return constant && constant->size() == 1 ? to_floats(*constant)[0] : otherwise;
  };
  if (node.is("Relu")) return {0, kEndless};
  if (node.is("HardSwish")) return {-3, kEndless};
  if (node.is("Gelu")) return {-4.5F, kEndless};
  if (node.is("Sigmoid")) return {-10, 10};
  if (node.is("Tanh")) return {-5.5F, 5.5F};
  if (node.is("Clip")) return {bound(1, -kEndless), bound(2, kEndless)};
  const float slope = node.attribute("alpha", 0.2F);
  const float offset = node.attribute("beta", 0.5F);
  return node.is("HardSigmoid") && slope > 0 ? Range{-offset / slope, (1 - offset) / slope} : kAllValues;
}

/// For x * gate(x), which is 0 wherever the gate is.
Range where_product_varies(const Graph& graph, const GraphIndex& index, const Node& product, const std::string& x) {
  const int gate = index.producer(product.inputs[product.inputs[0] == x ? 1 : 0]);
  if (gate < 0 || !is_one_of(graph.nodes[gate], {"Sigmoid", "HardSigmoid"}) || graph.nodes[gate].inputs[0] != x)
    return kAllValues;
  return {where_it_varies(graph, graph.nodes[gate]).low, kEndless};
}

}  // namespace

Range distinct_range(const Graph& graph, const GraphIndex& index, const std::string& tensor) {
  if (index.is_output(tensor) || index.consumers(tensor).empty()) return kAllValues;
  Range range;
  for (const int position : index.consumers(tensor)) {
    const Node& reader = graph.nodes[position];
    Range own = reader.has_input(0) && reader.inputs[0] == tensor ? where_it_varies(graph, reader) : kAllValues;
    if (reader.is("Mul")) own = where_product_varies(graph, index, reader, tensor);
    range = {std::min(range.low, own.low), std::max(range.high, own.high)};
  }
  return range;
}

}  // namespace octile
