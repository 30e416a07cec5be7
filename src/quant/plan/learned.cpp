#include "quant/plan/learned.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "graph/edit.h"
#include "graph/packed.h"
#include "graph/recurrent.h"
#include "quant/model/layers.h"
#include "quant/model/recurrent.h"
#include "quant/plan/weights.h"

namespace octile {
namespace {

void check_weights(const Graph& graph, const Node& node, const WeightPlan& plan,
                   const std::optional<WeightLayout>& layout) {
  const Tensor* weights = layout && layout->input == plan.input ? constant_input(graph, node, plan.input) : nullptr;
  if (!weights || weights->type() != DataType::Float32)
    fail_plan_entry(node.name, "that input is not its float weights");
  if (plan.axis >= 0 && plan.axis != layout->axis) fail_plan_entry(node.name, "that axis is not its output channels");
  const std::int64_t needed = plan.axis < 0 ? 1 : weights->shape()[plan.axis];
  if (std::ssize(plan.scales) != needed || (!plan.zero_points.empty() && std::ssize(plan.zero_points) != needed)) {
    fail_plan_entry(node.name, formatted("its weights need {} scales and as many zero points, or none", needed));
  }
}

/// Nothing for the integers of a layer that the user has since set to float, which gets its own weights back.
std::optional<Tensor> learned_floats(const Graph& graph, const Plan& plan, const Node& node, int input,
                                     const Tensor& value) {
  const Tensor* before = constant_input(graph, node, input);
  const bool is_new_bias = input == 2 && is_weighted(node) && !node.has_input(input) && value.shape().size() == 1;
  if (!is_new_bias && (!before || before->shape() != value.shape() || before->type() != DataType::Float32)) {
    fail_plan_entry(node.name, formatted("its input {} is not a float constant of the learned shape", input));
  }
  if (value.type() == DataType::Float32) return value;
  const LayerPlan* layer = find_int8_layer(plan, node.name);
  if (!layer) return std::nullopt;
  check_layer_plan(graph, node, *layer);
  const WeightPlan* weights = weights_at(*layer, input);
  // NumPy has no FP8, so those levels are kept as bytes.
  if (weights && weights->format.is_float8() && value.type() == DataType::UInt8)
    return dequantize_weights(viewed_as(value, weights->format.type, value.shape()), *weights);
  if (!weights || weights->format.type != value.type()) {
    fail_plan_entry(node.name, formatted("its input {} was learned on a grid of another type", input));
  }
  return dequantize_weights(value, *weights);
}

}  // namespace

void fail_plan_entry(const std::string& name, const std::string& fault) {
  fail_input("Cannot apply the Plan's entry '{}': {}. Correct it, or quantize without --plan.", name, fault);
}

void check_layer_plan(const Graph& graph, const Node& node, const LayerPlan& layer) {
  if (!is_recurrent(node) && !layer.recurrence) {
    if (layer.weights) check_weights(graph, node, *layer.weights, weight_layout(graph, node));
    return;
  }
  if (const std::string obstacle = recurrent_obstacle(graph, node); !obstacle.empty())
    fail_plan_entry(node.name, obstacle);
  if (!layer.weights || !layer.recurrence) fail_plan_entry(node.name, "it needs both weights and recurrent_weights");
  check_weights(graph, node, *layer.weights, WeightLayout{RecurrentInput::kWeights, kRecurrentRowAxis});
  check_weights(graph, node, layer.recurrence->weights,
                WeightLayout{RecurrentInput::kRecurrentWeights, kRecurrentRowAxis});
}

void apply_learned(Graph& graph, const Plan& plan) {
  Plan absorbed = plan;
  absorb_bias_corrections(graph, absorbed);
  if (absorbed.learned.empty()) return;
  NameSource names(graph);
  for (Node& node : graph.nodes) {
    const auto entry = absorbed.learned.extract(node.name);
    if (!entry) continue;
    for (const auto& [input, value] : entry.mapped()) {
      const std::optional<Tensor> floats = learned_floats(graph, plan, node, input, value);
      if (!floats) continue;
      const std::string wanted = node.has_input(input) ? node.inputs[input] + "_refined" : node.name + "_bias";
      const std::string name = add_constant(graph, names, wanted, *floats);
      graph.specs[name] = {.name = name, .type = floats->type(), .has_rank = true, .shape = floats->shape()};
      set_input(node, input, name);
    }
  }
  if (!absorbed.learned.empty()) fail_plan_entry(absorbed.learned.begin()->first, "the model has no such node");
}

void absorb_bias_corrections(const Graph& graph, Plan& plan) {
  std::map<std::string, std::vector<float>> corrections;
  for (LayerPlan& layer : plan.layers) {
    if (layer.int8 && !layer.bias_correction.empty())
      corrections[layer.name] = std::exchange(layer.bias_correction, {});
  }
  if (corrections.empty()) return;
  const GraphIndex index(graph);
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    const auto found = corrections.find(graph.nodes[position].name);
    if (found == corrections.end()) continue;
    const auto slot = bias_slot(graph, index, position);
    const Tensor* before = slot ? planned_input(graph, plan, graph.nodes[slot->node], slot->input) : nullptr;
    if (!slot || slot->channels != std::ssize(found->second) || (before && before->size() != slot->channels)) {
      fail_plan_entry(found->first, "its bias correction does not match its bias");
    }
    Tensor bias = before ? before->clone() : Tensor(DataType::Float32, {slot->channels});
    for (std::size_t channel = 0; float& value : bias.values<float>()) value += found->second[channel++];
    plan.learned[graph.nodes[slot->node].name][slot->input] = std::move(bias);
  }
}

const Tensor* planned_input(const Graph& graph, const Plan& plan, const Node& node, int input) {
  const auto found = plan.learned.find(node.name);
  if (found != plan.learned.end() && found->second.contains(input)) return &found->second.at(input);
  return constant_input(graph, node, input);
}

const LayerPlan* find_int8_layer(const Plan& plan, const std::string& node) {
  const auto found = std::ranges::find(plan.layers, node, &LayerPlan::name);
  return found != plan.layers.end() && found->int8 ? &*found : nullptr;
}

LayerPlan* find_int8_layer(Plan& plan, const std::string& node) {
  return const_cast<LayerPlan*>(find_int8_layer(std::as_const(plan), node));
}

const WeightPlan* weights_at(const LayerPlan& layer, int input) {
  if (layer.weights && layer.weights->input == input) return &*layer.weights;
  return layer.recurrence && layer.recurrence->weights.input == input ? &layer.recurrence->weights : nullptr;
}

}  // namespace octile
