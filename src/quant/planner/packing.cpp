#include "quant/planner/packing.h"

#include <algorithm>

#include "graph/edit.h"
#include "graph/simplify.h"
#include "quant/model/layers.h"
#include "quant/plan/tables.h"
#include "quant/plan/weights.h"

namespace octile {
namespace {

constexpr int kBlock = 32;
/// A shorter table, such as one of positions, is small, and each of its rows is read often.
constexpr std::int64_t kLeastRowsFor4Bits = 4096;

/// Whether only a bias and scalings lie between the node and an output.
bool makes_an_output(const Graph& graph, const GraphIndex& index, int position) {
  for (;;) {
    const std::string& result = graph.nodes[position].outputs[0];
    if (index.is_output(result)) return !result.starts_with("present");
    position = index.sole_consumer(result);
    if (position < 0) return false;
    const Node& next = graph.nodes[position];
    const auto is_computed = [&](const std::string& input) { return !graph.constant(input); };
    if (!is_one_of(next, {"Add", "Cast", "Div", "Identity", "Mul", "Tanh"}) ||
        std::ranges::count_if(next.inputs, is_computed) > 1)
      return false;
  }
}

bool is_transposition(const Tensor& a, const Tensor& b) {
  if (a.shape() != Shape{b.shape()[1], b.shape()[0]}) return false;
  const std::span<const float> left = a.values<float>();
  const std::span<const float> right = b.values<float>();
  const std::int64_t rows = a.shape()[0];
  const std::int64_t columns = a.shape()[1];
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t column = 0; column < columns; ++column) {
      if (left[row * columns + column] != right[column * rows + row]) return false;
    }
  }
  return true;
}

/// "" if nothing keeps the layer in float.
std::string why_float(const Graph& graph, const Node& node, const Choices& choices) {
  if (const auto chosen = choices.float_nodes.find(node.name); chosen != choices.float_nodes.end())
    return chosen->second;
  const std::optional<WeightLayout> layout = weight_layout(graph, node);
  if (!layout || layout->axis < 0) return "it has no constant matrix of weights";
  const Tensor& weights = *graph.constant(node.inputs[layout->input]);
  return weights.type() == DataType::Float32 && are_usable_weights(weights) ? ""
                                                                            : "its weights are not finite FP32 numbers";
}

void plan_layers(const Graph& graph, const Choices& choices, std::map<std::string, PackedPlan>& packed, Plan& plan) {
  const GraphIndex index(graph);
  std::set<std::string> kept;
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    const Node& node = graph.nodes[position];
    const auto is_constant = [&](const std::string& input) { return graph.constant(input) != nullptr; };
    if (!is_layer(node) || std::ranges::none_of(node.inputs, is_constant)) continue;
    if (const std::string reason = why_float(graph, node, choices); !reason.empty()) {
      plan.layers.push_back({.name = node.name, .op = node.op, .reason = reason});
      kept.insert(node.inputs.begin(), node.inputs.end());
      continue;
    }
    const WeightLayout layout = weight_layout(graph, node).value();
    const std::string& name = node.inputs[layout.input];
    const Shape& shape = graph.constant(name)->shape();
    const bool has_blocks = shape.size() == 2 && layout.input == 1 && shape[1 - layout.axis] >= kBlock;
    const int bits =
        choices.int8_nodes.contains(node.name) || makes_an_output(graph, index, position) ? 8 : choices.weight_bits;
    PackedPlan& entry = packed
                            .try_emplace(name, has_blocks ? PackedPlan{name, bits, 1 - layout.axis, kBlock}
                                                          : PackedPlan{name, 8, layout.axis, 0})
                            .first->second;
    entry.bits = std::max(entry.bits, bits);
  }
  for (const std::string& name : kept) packed.erase(name);
}

void plan_tables(const Graph& graph, const Choices& choices, std::map<std::string, PackedPlan>& packed) {
  const GraphIndex index(graph);
  for (const Table& table : find_tables(graph)) {
    const auto has_rule = [&](const auto& nodes) {
      return std::ranges::any_of(table.lookups, [&](const std::string& lookup) { return nodes.contains(lookup); });
    };
    const Tensor& values = *graph.constant(table.name);
    const bool is_shared = index.consumers(table.name).size() > table.lookups.size();
    const auto own = packed.find(table.name);
    if (has_rule(choices.float_nodes) || values.shape()[1] % kBlock != 0 ||
        (is_shared && (own == packed.end() || own->second.axis != 1)))
      continue;
    const auto tied = std::ranges::find_if(packed, [&](const auto& other) {
      return !is_shared && other.second.block > 0 && other.second.axis == 0 &&
             is_transposition(values, *graph.constant(other.first));
    });
    const bool has_4_bits = choices.weight_bits == 4 && !is_shared && tied == packed.end() &&
                            values.shape()[0] >= kLeastRowsFor4Bits && !has_rule(choices.int8_nodes);
    if (tied != packed.end()) tied->second.bits = 8;
    packed[table.name] = {table.name, has_4_bits ? 4 : 8, 1, kBlock, true, tied == packed.end() ? "" : tied->first};
  }
}

void fold_views_in(Graph& graph, Graph& main, NameSource& names, std::map<std::string, std::string>& transpositions) {
  const GraphIndex index(graph);
  Renames renames;
  for (Node& node : graph.nodes) {
    rename_reads(node, renames);
    edit_bodies(node, [&](Graph& body) { fold_views_in(body, main, names, transpositions); });
    if (!is_one_of(node, {"Cast", "Identity", "Transpose"}) || index.is_output(node.outputs[0])) continue;
    const std::string& source = node.inputs[0];
    const Tensor* value = graph.constant(source) ? graph.constant(source) : main.constant(source);
    if (!value || value->type() != DataType::Float32 || value->shape().size() != 2 || node.integer("to", 1) != 1)
      continue;
    const bool turns = node.is("Transpose") && node.integers("perm", {1, 0}) == Shape{1, 0};
    if (turns && !transpositions.contains(source))
      transpositions[source] = add_constant(main, names, source + "_transposed", transposed(*value, {1, 0}));
    renames[node.outputs[0]] = turns ? transpositions.at(source) : source;
  }
  remove_dead_nodes(graph);
}

}  // namespace

void plan_packing(const Graph& graph, const Choices& choices, Plan& plan) {
  std::map<std::string, PackedPlan> packed;
  plan_layers(graph, choices, packed, plan);
  plan_tables(graph, choices, packed);
  for (auto& [name, entry] : packed) plan.packed.push_back(std::move(entry));
}

void fold_weight_views(Graph& graph) {
  NameSource names(graph);
  std::map<std::string, std::string> transpositions;
  fold_views_in(graph, graph, names, transpositions);
}

}  // namespace octile
