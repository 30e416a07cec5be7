#include "targets/deployment.h"

#include <cmath>
#include <ranges>
#include <unordered_map>

#include "graph/edit.h"
#include "graph/onnx_io.h"
#include "graph/simplify.h"
#include "quant/model/layers.h"
#include "quant/plan/weights.h"
#include "quant/statistics/calibrators.h"
#include "targets/calibration_cache.h"

namespace octile {
namespace {

using Layers = std::unordered_map<std::string, const LayerPlan*>;

Range clamped(Range range, Range limits) {
  return {std::clamp(range.low, limits.low, limits.high), std::clamp(range.high, limits.low, limits.high)};
}

/// The observed range if it leads to `grid`, else as much of it as does, else the grid's own ends. So a grid that was
/// clipped, shared, trained or edited is still what the vendor's tool derives.
Range range_leading_to(const QuantGrid& grid, Range observed, ActivationFormat format, float smallest_scale) {
  Range ends = range_of(grid);
  if (grid.format.is_signed()) ends.low = -ends.high;
  for (const Range range : {observed, clamped(observed, ends)}) {
    const QuantGrid derived = grid_for(range, format, smallest_scale);
    const bool same_step = std::abs(derived.scale - grid.scale) <= 2e-7F * grid.scale;
    if (same_step && derived.format == grid.format && derived.zero_point == grid.zero_point) return range;
  }
  return ends;
}

const WeightPlan* planned_weights(const Layers& layers, const Node& node) {
  const auto found = layers.find(node.name);
  return found != layers.end() && found->second->int8 && found->second->weights ? &*found->second->weights : nullptr;
}

bool is_in_int8(const Graph& graph, int position, const Layers& layers) {
  const auto found = position < 0 ? layers.end() : layers.find(graph.nodes[position].name);
  return found != layers.end() && found->second->int8;
}

/// A vendor's tool rounds to nearest, which keeps any other rounding if the weights are on their grid already.
Model with_rounding_kept(Model model, const Layers& layers) {
  Graph& graph = model.graph;
  const GraphIndex index(graph);
  NameSource names(graph);
  for (Node& node : graph.nodes) {
    const WeightPlan* plan = planned_weights(layers, node);
    if (!plan || !plan->balanced) continue;
    std::string& name = node.inputs[plan->input];
    const Tensor rounded = dequantize_weights(quantize_weights(*graph.constant(name), *plan), *plan);
    if (index.sole_consumer(name) < 0) name = names.take(name);
    graph.constants[name] = rounded;
  }
  remove_dead_nodes(graph);
  return model;
}

class Ranger {
 public:
  Ranger(const TargetExport& exported, const Target& target)
      : statistics_(exported.statistics),
        ranges_all_(exported.as_dipoorlet || target.ranges_every_tensor),
        target_(target),
        calibrator_(parse_calibrator(exported.calibrator).value_or(Calibrator{})) {
    for (const TensorPlan& tensor : exported.plan.tensors) planned_[tensor.name] = tensor.grid;
    if (exported.cache) cached_ = {exported.cache->scales.begin(), exported.cache->scales.end()};
  }

  /// Rounding the input of a Relu or a Clip to the grid of its result changes nothing.
  [[nodiscard]] std::optional<RangedTensor> merged(const Graph& graph, const GraphIndex& index,
                                                   const std::string& name) const {
    const int reader = index.sole_consumer(name);
    if (reader < 0 || !is_one_of(graph.nodes[reader], {"Relu", "Clip"})) return std::nullopt;
    const std::string& result = graph.nodes[reader].outputs[0];
    const std::optional<RangedTensor> next = planned_.contains(result) ? ranged(result) : merged(graph, index, result);
    return next ? std::optional(RangedTensor{name, next->range, next->grid}) : std::nullopt;
  }

  [[nodiscard]] std::optional<RangedTensor> ranged(const std::string& name) const {
    const auto seen = ranges_all_ ? statistics_.tensors.find(name) : statistics_.tensors.end();
    const Histogram* histogram = seen != statistics_.tensors.end() && has_range(seen->second) ? &seen->second : nullptr;
    const Range observed = histogram ? Range{histogram->min, histogram->max} : Range{};
    const ActivationFormat& format = target_.activations;
    if (const auto found = planned_.find(name); found != planned_.end()) {
      return RangedTensor{name, range_leading_to(found->second, observed, format, target_.smallest_scale),
                          found->second, true};
    }
    if (const auto found = cached_.find(name); found != cached_.end() && std::isfinite(127 * found->second)) {
      return RangedTensor{name, {-127 * found->second, 127 * found->second}, {.scale = found->second}};
    }
    if (seen == statistics_.tensors.end()) return std::nullopt;
    // Vendors' tools divide by the scale, so a tensor of zeros gets 1.
    if (!histogram) return RangedTensor{name, {}, grid_for({}, format, 1)};
    const Range range = clamped(observed, calibrate(*histogram, calibrator_, format));
    return RangedTensor{name, range, grid_for(range, format, target_.smallest_scale)};
  }

 private:
  const Statistics& statistics_;
  bool ranges_all_;
  const Target& target_;
  Calibrator calibrator_;
  std::unordered_map<std::string, QuantGrid> planned_;
  std::unordered_map<std::string, float> cached_;
};

std::optional<RangedWeights> ranged_weights(const Graph& graph, const Node& node, const WeightPlan* planned,
                                            const Target& target) {
  std::optional<WeightLayout> layout = weight_layout(graph, node);
  if (is_one_of(node, {"PRelu", "BatchNormalization"})) layout = WeightLayout{.axis = 0};
  const Tensor* values = layout ? constant_input(graph, node, layout->input) : nullptr;
  if (!is_finite_constant(values)) return std::nullopt;

  const WeightFormat& format = target.weights;
  const int axis = format.per_channel && !values->shape().empty() ? layout->axis : -1;
  RangedWeights weights{node.inputs[layout->input], *values, extremes_of(*values),
                        planned ? *planned : plan_weights(*values, axis, format, target.smallest_scale),
                        node.inputs[layout->data_input()]};
  if (const WeightPlan& plan = weights.plan; plan.axis < 0) {
    using Kind = ActivationFormat::Kind;
    const QuantGrid grid{plan.format, plan.scales[0], plan.zero_points.empty() ? 0 : plan.zero_points[0]};
    weights.range =
        range_leading_to(grid, weights.range, {format.symmetric ? Kind::Signed : Kind::Asymmetric, format.power_of_two},
                         target.smallest_scale);
  }
  if (const Tensor* bias = constant_input(graph, node, 2); is_finite_constant(bias)) {
    weights.largest_bias = magnitude_of(extremes_of(*bias));
  }
  return weights;
}

bool is_derivable(const RangedWeights& weights, const Target& target) {
  const WeightPlan derived = plan_weights(weights.values, weights.plan.axis, target.weights, target.smallest_scale);
  return std::ranges::equal(derived.scales, weights.plan.scales,
                            [](float a, float b) { return std::abs(a - b) <= 1e-5F * b; });
}

}  // namespace

bool is_finite_constant(const Tensor* constant) {
  return constant && constant->type() == DataType::Float32 && are_usable_weights(*constant);
}

Range extremes_of(const Tensor& values) {
  const auto [low, high] = std::ranges::minmax(values.values<float>());
  return {low, high};
}

std::vector<std::string> float_activations(const Graph& graph) {
  std::vector<std::string> tensors;
  for (const TensorSpec& input : graph.inputs) {
    if (is_float(input.type)) tensors.push_back(input.name);
  }
  for (const Node& node : graph.nodes) {
    for (const std::string& output : node.outputs) {
      const TensorSpec* spec = graph.spec(output);
      if (spec && is_float(spec->type)) tensors.push_back(output);
    }
  }
  return tensors;
}

const RangedTensor* Deployment::find(const std::string& tensor) const {
  const auto found = positions.find(tensor);
  return found == positions.end() ? nullptr : &tensors[found->second];
}

Deployment deployment_of(const TargetExport& exported, const Target& target) {
  Layers layers;
  for (const LayerPlan& layer : exported.plan.layers) layers[layer.name] = &layer;
  Deployment deployment{.model = with_rounding_kept(exported.float_model, layers)};
  infer_shapes(deployment.model);
  const Graph& graph = deployment.model.graph;
  const GraphIndex index(graph);

  const Ranger ranger(exported, target);
  for (const std::string& name : float_activations(graph)) {
    std::optional<RangedTensor> tensor = ranger.ranged(name);
    const int producer = index.producer(name);
    const RangedTensor* source = producer < 0 || !is_one_of(graph.nodes[producer], {"Relu", "Clip"})
                                     ? nullptr
                                     : deployment.find(graph.nodes[producer].inputs[0]);
    const bool is_fused = source && !source->simulated;
    const bool from_integers = is_fused || is_in_int8(graph, producer, layers);
    if (!from_integers && producer >= 0) deployment.made_in_float.push_back(name);
    if (!tensor && from_integers) tensor = ranger.merged(graph, index, name);
    if (!tensor) {
      deployment.without_range.push_back(name);
      continue;
    }
    tensor->maker = name;
    if (producer >= 0) {
      const Node& node = graph.nodes[producer];
      tensor->maker = node.name;
      tensor->output = static_cast<int>(std::ranges::find(node.outputs, name) - node.outputs.begin());
    }
    deployment.positions[name] = deployment.tensors.size();
    deployment.tensors.push_back(std::move(*tensor));
  }

  for (const Node& node : graph.nodes) {
    if (auto weights = ranged_weights(graph, node, planned_weights(layers, node), target)) {
      weights->simulated = planned_weights(layers, node) != nullptr;
      const bool is_refined =
          weights->simulated && (weights->plan.balanced || exported.plan.learned.contains(node.name));
      weights->needs_grid = is_refined && !is_derivable(*weights, target);
      deployment.weights[node.name] = std::move(*weights);
    }
    const auto layer = layers.find(node.name);
    if (layer != layers.end() && layer->second->int8) deployment.operands.merge(operand_grids(graph, node, 8));
    if (layer != layers.end() && !layer->second->int8 && target.operators.contains(node.op)) {
      deployment.float_layers.push_back(node);
    }
  }
  return deployment;
}

void merge_activations(Deployment& deployment, std::initializer_list<std::string_view> ops) {
  const GraphIndex index(deployment.model.graph);
  for (const Node& node : std::views::reverse(deployment.model.graph.nodes)) {
    if (!is_one_of(node, ops) || index.sole_consumer(node.inputs[0]) < 0) continue;
    const RangedTensor* result = deployment.find(node.outputs[0]);
    if (!result || !deployment.find(node.inputs[0])) continue;
    RangedTensor& input = deployment.tensors[deployment.positions.at(node.inputs[0])];
    if (input.simulated) continue;
    input.range = result->range;
    input.grid = result->grid;
  }
}

}  // namespace octile
