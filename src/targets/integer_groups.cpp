#include "targets/integer_groups.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/error.h"
#include "core/tensors.h"
#include "graph/onnx_io.h"
#include "graph/simplify.h"
#include "targets/qdq.h"

namespace octile {
namespace {

/// The Q with one 8-bit grid that alone reads `tensor`, or null.
const Node* sole_quantize(const Graph& graph, const GraphIndex& index, const std::string& tensor) {
  const int reader = index.sole_consumer(tensor);
  if (reader < 0 || !is_quantize(graph.nodes[reader]) || !graph.nodes[reader].has_input(2)) return nullptr;
  const std::optional<Grids> grids = grids_of(graph, graph.nodes[reader]);
  return grids && grids->axis < 0 && is_8bit(grids->type) ? &graph.nodes[reader] : nullptr;
}

/// Whether quantizing to `grid` gives the same with and without this Relu or Clip before it.
bool saturation_covers(const Graph& graph, const Node& activation, const QuantGrid& grid) {
  const auto level = [&](std::size_t position, float absent) {
    if (!activation.has_input(position)) return absent;
    const Tensor* limit = graph.constant(activation.inputs[position]);
    if (!limit || limit->size() != 1) return std::numeric_limits<float>::quiet_NaN();
    return std::nearbyint(to_floats(*limit)[0] / grid.scale) + static_cast<float>(grid.zero_point);
  };
  const auto lowest = static_cast<float>(grid.format.lowest());
  const auto highest = static_cast<float>(grid.format.highest());
  if (activation.is("Relu")) return grid.zero_point == grid.format.lowest();
  return level(1, lowest) <= lowest && level(2, highest) >= highest;
}

void replace_nodes(Model& model, std::vector<Node> nodes) {
  model.graph.nodes = std::move(nodes);
  remove_dead_nodes(model.graph);
  infer_shapes(model);
}

/// A DQ -> `node` -> Q group, which offers its integer forms.
struct Group {
  const Graph& graph;
  const GraphIndex& index;
  const Node& node;
  const Node& quantize;

  /// The DQ, with all three inputs, behind an input of the node.
  [[nodiscard]] const Node* dequantize(std::size_t position) const {
    const Node* found = made_by(graph, index, node.inputs[position], "DequantizeLinear");
    return found && found->has_input(2) && grids_of(graph, *found) ? found : nullptr;
  }

  [[nodiscard]] std::optional<Node> as_qlinear() const {
    const Node* data = dequantize(0);
    const Node* weights = dequantize(1);
    if (!data || !weights || grids_of(graph, *data)->axis >= 0) return std::nullopt;
    Node fused = node;
    fused.op = "QLinear" + node.op;
    fused.inputs = data->inputs;
    fused.inputs.insert(fused.inputs.end(), weights->inputs.begin(), weights->inputs.end());
    fused.inputs.insert(fused.inputs.end(), quantize.inputs.begin() + 1, quantize.inputs.end());
    fused.outputs = quantize.outputs;
    if (!node.has_input(2)) return fused;
    const Node* bias = made_by(graph, index, node.inputs[2], "DequantizeLinear");
    if (!bias) return std::nullopt;
    fused.inputs.push_back(bias->inputs[0]);
    return fused;
  }

  [[nodiscard]] std::optional<Node> on_integers() const {
    Node moved = node;
    moved.outputs = quantize.outputs;
    for (std::size_t i = 0; i < (node.is("Concat") ? node.inputs.size() : 1); ++i) {
      const Node* input = dequantize(i);
      if (!input) return std::nullopt;
      const Grids grids = *grids_of(graph, *input);
      if (grids.axis >= 0 || grids.first() != grids_of(graph, quantize)->first()) return std::nullopt;
      moved.inputs[i] = input->inputs[0];
    }
    return moved;
  }

  [[nodiscard]] std::optional<Node> integer_form() const {
    if (node.is("Conv") || node.is("MatMul")) return as_qlinear();
    return commutes_with_quantize(node) && !node.is("GlobalMaxPool") ? on_integers() : std::nullopt;
  }
};

}  // namespace

void close_groups_before_activations(Model& model) {
  const Graph& graph = model.graph;
  const GraphIndex index(graph);
  NameSource names(graph);
  std::vector<Node> nodes;
  for (Node node : graph.nodes) {
    const int producer = is_quantize(node) ? index.producer(node.inputs[0]) : -1;
    const Node* activation = producer < 0 ? nullptr : &graph.nodes[producer];
    if (activation && (activation->is("Relu") || activation->is("Clip")) &&
        sole_quantize(graph, index, node.inputs[0]) && index.sole_consumer(activation->inputs[0]) == producer &&
        !made_by(graph, index, activation->inputs[0], "DequantizeLinear")) {
      const std::string& result = activation->inputs[0];
      if (saturation_covers(graph, *activation, grids_of(graph, node)->first())) {
        node.inputs[0] = result;
      } else {
        const auto convert = [&](const std::string& op, const std::string& input) {
          const std::string name = names.take(formatted("{}_{}", result, op));
          nodes.push_back({name, op, "", {input, node.inputs[1], node.inputs[2]}, {names.take(name + "_output")}});
          return nodes.back().outputs[0];
        };
        Node moved = *activation;
        moved.inputs[0] = convert("DequantizeLinear", convert("QuantizeLinear", result));
        moved.outputs[0] = node.inputs[0] = names.take(moved.outputs[0]);
        nodes.push_back(std::move(moved));
      }
    }
    nodes.push_back(std::move(node));
  }
  replace_nodes(model, std::move(nodes));
}

void convert_to_qlinear(Model& model) {
  const Graph& graph = model.graph;
  const GraphIndex index(graph);
  std::vector<Node> nodes = graph.nodes;
  for (const Node& node : graph.nodes) {
    const Node* quantize = node.outputs.size() == 1 ? sole_quantize(graph, index, node.outputs[0]) : nullptr;
    if (!quantize) continue;
    if (std::optional<Node> fused = Group{graph, index, node, *quantize}.integer_form()) {
      nodes[index.sole_consumer(node.outputs[0])] = std::move(*fused);
    }
  }
  replace_nodes(model, std::move(nodes));
}

}  // namespace octile
