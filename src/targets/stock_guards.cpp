#include "targets/stock_guards.h"

#include <algorithm>
#include <array>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/portable.h"
#include "graph/rewriting.h"

namespace octile {
namespace {

bool is_cubic(const Node& node) { return node.is("Resize") && node.attribute<std::string>("mode", "") == "cubic"; }

/// It would be made channels-last, where it cannot shrink. Transposes do not pass a Reshape.
void keep_channels_first(Site& site) {
  const TensorSpec* result = site.known.spec(site.node.outputs[0]);
  if (result && result->shape.size() == 4)
    site.node.inputs[0] = site.prepend("Reshape", {site.node.inputs[0], site.list("same", {0, 0, 0, 0})});
}

/// Between a DQ and a Q these become an integer operator that lacks the form.
bool has_no_integer_form(const Node& node) {
  return is_cubic(node) || (node.is("AveragePool") && node.attributes.contains("dilations"));
}

void keep_from_dequantize(Site& site) { site.node.inputs[0] = site.prepend("Sum", {site.node.inputs[0]}); }

bool passes_grids_on(const Node& node) {
  return is_one_of(node, {"MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"});
}

/// From opset 21 on, the Q that would be added after the node names its type, and is then made unsigned all the same.
void keep_from_signed_grid(Site& site) {
  constexpr std::int64_t kNamesTypes = 21;
  const int source = site.index.producer(site.node.inputs[0]);
  if (site.model.opsets.at("") < kNamesTypes || source < 0 || !site.graph.nodes[source].is("DequantizeLinear")) return;
  const std::string& levels = site.graph.nodes[source].inputs[0];
  const TensorSpec* spec = site.known.spec(levels);
  if (site.known.constant(levels) || (spec && spec->type != DataType::Int8)) return;
  const int reader = site.index.sole_consumer(site.node.outputs[0]);
  if (reader < 0 || !site.graph.nodes[reader].is("QuantizeLinear")) keep_from_dequantize(site);
}

/// A float layer that reads a DQ, even through nodes that pass its grid on, would get weights rounded per tensor.
void keep_float_weights(Site& site) {
  const auto writer_of = [&](const std::string& tensor) {
    const int writer = site.index.producer(tensor);
    return writer < 0 ? nullptr : &site.graph.nodes[writer];
  };
  const Node* weights = writer_of(site.node.inputs[1]);
  if (weights && weights->is("DequantizeLinear")) return;
  const Node* source = writer_of(site.node.inputs[0]);
  while (source && passes_grids_on(*source)) source = writer_of(source->inputs[0]);
  if (source && source->is("DequantizeLinear")) keep_from_dequantize(site);
}

bool has_weights(const Node& node) { return is_one_of(node, {"Conv", "ConvTranspose", "Gemm"}); }

/// Zeros become the pool's own padding, which a maximum ignores and a mean counts wrongly. `simplify` has made the
/// folds that are right.
void keep_from_pools(Site& site) {
  const auto is_pool = [&](int reader) { return is_one_of(site.graph.nodes[reader], {"MaxPool", "AveragePool"}); };
  const auto leads_to_pool = [&](int reader) {
    const Node& node = site.graph.nodes[reader];
    return is_pool(reader) || (node.is("Cast") && std::ranges::any_of(site.index.consumers(node.outputs[0]), is_pool));
  };
  const TensorSpec* input = site.known.spec(site.node.inputs[0]);
  if (std::ranges::none_of(site.index.consumers(site.node.outputs[0]), leads_to_pool)) return;
  site.append(input && !is_float(input->type) ? "Max" : "Sum", {});
}

/// A Transpose that joins the product is lost if the other operand is a vector.
void multiply_by_a_matrix(Site& site) {
  for (const int side : {0, 1}) {
    const TensorSpec* vector = site.known.spec(site.node.inputs[side]);
    const int other = site.index.producer(site.node.inputs[1 - side]);
    if (!vector || vector->shape.size() != 1 || other < 0 || !site.graph.nodes[other].is("Transpose")) continue;
    const std::string axis = site.list("axis", {side == 0 ? -2 : -1});
    site.node.inputs[side] = site.prepend("Unsqueeze", {site.node.inputs[side], axis});
    return site.append("Squeeze", {axis});
  }
}

constexpr std::array kGuards{
    NodeRewrite{[](const Node& node) { return node.is("MatMul"); }, multiply_by_a_matrix},
    NodeRewrite{has_no_integer_form, keep_from_dequantize},
    NodeRewrite{is_cubic, keep_channels_first},
    NodeRewrite{has_weights, keep_float_weights},
    NodeRewrite{passes_grids_on, keep_from_signed_grid},
    NodeRewrite{[](const Node& node) { return node.is("Pad"); }, keep_from_pools},
};

}  // namespace

void guard_for_stock_runtime(Model& model) {
  make_portable(model);
  rewrite_nodes(model, kGuards);
}

}  // namespace octile
