#include "train/parameters.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "core/error.h"
#include "graph/edit.h"
#include "graph/onnx_io.h"
#include "graph/recurrent.h"
#include "graph/simplify.h"
#include "quant/methods/batch_norm.h"
#include "quant/model/blocks.h"
#include "quant/model/layers.h"
#include "quant/model/preparation.h"

namespace octile::train {
namespace {

using Role = Parameter::Role;

/// By input, for those that are float constants.
std::map<int, Role> roles_in(const Graph& graph, const Node& node) {
  if (const auto layout = weight_layout(graph, node)) return {{layout->input, Role::Weights}, {2, Role::Bias}};
  if (is_recurrent(node)) return {{1, Role::Weights}, {2, Role::Weights}, {3, Role::Bias}};
  if (is_plain_batch_norm(graph, node)) return {{1, Role::Gain}, {2, Role::Bias}, {3, Role::Mean}, {4, Role::Variance}};
  if (is_one_of(node, {"LayerNormalization", "InstanceNormalization", "RMSNormalization"}))
    return {{1, Role::Gain}, {2, Role::Bias}};
  if (node.is("PRelu")) return {{1, Role::Slope}};
  std::map<int, Role> roles;
  for (int input = 0; input < 2; ++input) {
    const Tensor* value = constant_input(graph, node, input);
    if (value && node.is("Gather") && value->shape().size() == 2) roles[input] = Role::Table;
    // The bias of a MatMul, and the gain and bias of a normalization that is written out.
    if (value && is_one_of(node, {"Add", "Mul"}) && value->shape().size() == 1 && value->size() > 1) {
      roles[input] = node.is("Add") ? Role::Bias : Role::Gain;
    }
  }
  return roles;
}

Tensor filled(const Shape& shape, float value) {
  Tensor tensor(DataType::Float32, shape);
  std::ranges::fill(tensor.values<float>(), value);
  return tensor;
}

/// Uniform, with this standard deviation.
Tensor drawn(const Shape& shape, double deviation, std::mt19937_64& random) {
  Tensor tensor(DataType::Float32, shape);
  for (float& value : tensor.values<float>()) {
    const double unit = static_cast<double>(random() >> 11) * 0x1p-53;
    value = static_cast<float>((2 * unit - 1) * std::sqrt(3.0) * deviation);
  }
  return tensor;
}

/// Keeps the variance through a Relu (He et al., 2015). The last layer starts small, and so undecided.
double deviation_of_weights(const Graph& graph, const Node& node, const Shape& shape, bool is_last) {
  const auto layout = weight_layout(graph, node);
  const std::int64_t inputs = layout && layout->axis >= 0 ? element_count(shape) / shape[layout->axis] : shape.back();
  return std::sqrt((is_last || !layout ? 1.0 / 3 : 2.0) / static_cast<double>(inputs));
}

/// The position of the last layer with constant weights that the first output depends on; -1 if there is none.
int last_layer(const Graph& graph) {
  std::set<std::string> needed{graph.outputs.at(0).name};
  for (int position = static_cast<int>(graph.nodes.size()) - 1; position >= 0; --position) {
    const Node& node = graph.nodes[position];
    if (std::ranges::none_of(node.outputs, [&](const std::string& output) { return needed.contains(output); }))
      continue;
    if (weight_layout(graph, node)) return position;
    needed.insert(node.inputs.begin(), node.inputs.end());
  }
  return -1;
}

void add_batch_norms(Graph& graph) {
  const Graph before = graph;
  const GraphIndex index(before);
  const int last = last_layer(before);
  NameSource names(before);
  graph.nodes.clear();
  for (int position = 0; position < std::ssize(before.nodes); ++position) {
    Node& node = graph.nodes.emplace_back(before.nodes[position]);
    if (!node.is("Conv") || position >= last || !weight_layout(before, node)) continue;
    const int reader = index.sole_consumer(node.outputs[0]);
    if (reader >= 0 && before.nodes[reader].op.ends_with("Normalization")) continue;
    Node norm{.name = names.take(node.name + "_norm"), .op = "BatchNormalization", .outputs = node.outputs};
    node.inputs.resize(2);
    norm.inputs = node.outputs = {names.take(node.name + "_result")};
    for (const char* part : {"_gain", "_bias", "_mean", "_variance"}) {
      norm.inputs.push_back(
          add_constant(graph, names, norm.name + part, filled({constant_input(before, node, 1)->shape()[0]}, 1)));
    }
    graph.nodes.push_back(std::move(norm));
  }
}

}  // namespace

std::vector<Parameter> separate_parameters(Graph& graph) {
  std::vector<Parameter> parameters;
  NameSource names(graph);
  std::map<std::string, int> reads;
  for (const Node& node : graph.nodes) {
    for (const std::string& input : node.inputs) ++reads[input];
  }
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    Node& node = graph.nodes[position];
    for (const auto& [input, role] : roles_in(graph, node)) {
      const Tensor* value = constant_input(graph, node, input);
      if (!value || value->type() != DataType::Float32) continue;
      std::string& name = node.inputs[input];
      if (reads[name]-- > 1) name = add_constant(graph, names, name, *value);
      parameters.push_back({position, input, role});
    }
  }
  return parameters;
}

void reinitialize(Graph& graph, std::uint64_t seed) {
  add_batch_norms(graph);
  std::mt19937_64 random(seed);
  const int last = last_layer(graph);
  for (const Parameter& parameter : separate_parameters(graph)) {
    const Node& node = graph.nodes[parameter.node];
    Tensor& value = graph.constants.at(node.inputs[parameter.input]);
    const Shape shape = value.shape();
    switch (parameter.role) {
      case Role::Weights:
        value = drawn(shape, deviation_of_weights(graph, node, shape, parameter.node == last), random);
        break;
      case Role::Table: value = drawn(shape, 0.02, random); break;
      case Role::Slope: value = filled(shape, 0.25F); break;
      case Role::Gain:
      case Role::Variance: value = filled(shape, 1); break;
      case Role::Bias:
      case Role::Mean: value = filled(shape, 0); break;
    }
  }
}

void replace_classifier(Model& model, std::int64_t classes, std::uint64_t seed) {
  Graph& graph = model.graph;
  const int position = last_layer(graph);
  const auto slot = position < 0 ? std::nullopt : bias_slot(graph, GraphIndex(graph), position);
  const int axis = position < 0 ? -1 : weight_layout(graph, graph.nodes[position])->axis;
  if (axis < 0 || graph.nodes[position].integer("group", 1) != 1) {
    fail_input(
        "Cannot replace the classifier of '{}': its first output does not come from a plain Conv, Gemm or MatMul. Drop "
        "--classes.",
        model.source);
  }
  NameSource names(graph);
  Node& layer = graph.nodes[position];
  const int input = weight_layout(graph, layer)->input;
  Shape shape = constant_input(graph, layer, input)->shape();
  const std::int64_t old_classes = std::exchange(shape[axis], classes);
  std::mt19937_64 random(seed);
  layer.inputs[input] = add_constant(graph, names, layer.name + "_weights",
                                     drawn(shape, deviation_of_weights(graph, layer, shape, true), random));
  layer.inputs.resize(2);
  if (slot)
    set_input(graph.nodes[slot->node], slot->input,
              add_constant(graph, names, layer.name + "_bias", filled({classes}, 0)));

  for (Node& node : std::span(graph.nodes).subspan(position)) {
    const Tensor* target = node.is("Reshape") ? constant_input(graph, node, 1) : nullptr;
    if (!target) continue;
    Shape sizes = to_integers(*target);
    std::ranges::replace(sizes, old_classes, classes);
    node.inputs[1] = add_constant(graph, names, node.inputs[1], integer_list(sizes));
  }
  Shape& declared = graph.outputs[0].shape;
  if (!declared.empty())
    std::replace(declared.begin() + (declared.size() > 1 ? 1 : 0), declared.end(), old_classes, classes);
  graph.specs.clear();
  remove_dead_nodes(graph);
  infer_shapes(model);
}

std::string scores_of(const Graph& graph, const std::string& output) {
  const Node* source = source_of(graph, GraphIndex(graph), output);
  return source && is_one_of(*source, {"Softmax", "LogSoftmax"}) ? source->inputs[0] : output;
}

}  // namespace octile::train
