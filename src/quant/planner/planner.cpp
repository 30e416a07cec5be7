#include "quant/planner/planner.h"

#include <algorithm>
#include <limits>
#include <unordered_map>

#include "core/error.h"
#include "core/text.h"
#include "graph/edit.h"
#include "graph/recurrent.h"
#include "quant/model/blocks.h"
#include "quant/model/layers.h"
#include "quant/model/operator_traits.h"
#include "quant/model/preparation.h"
#include "quant/model/recurrent.h"
#include "quant/plan/weights.h"
#include "quant/planner/fp16.h"

namespace octile {
namespace {

/// So few levels cannot afford the room for rare peaks that 8 bits leave.
constexpr double kLowBitClippingWeight = 2;

using Grids = std::unordered_map<std::string, TensorPlan>;

/// A single weighted sum of a Softmax is an expected value, such as a box edge in pixels, which a detector needs whole.
bool decodes_distribution(const Graph& graph, const GraphIndex& index, const Node& node, const WeightLayout& layout) {
  const Shape& shape = graph.constant(node.inputs[layout.input])->shape();
  if (layout.axis < 0 ? shape.size() != 1 : shape[layout.axis] != 1) return false;
  const Node* source = source_of(graph, index, node.inputs[layout.data_input()]);
  return source && source->is("Softmax");
}

/// Why a node that `place` does not consider still multiplies in float, or "".
std::string other_float_reason(const Node& node) {
  if (has_trait(node, Trait::FloatProduct)) return node.op + " is not quantized";
  int layers = 0;
  for_each_body(node, [&](const Graph& body) {
    for_each_node(body, [&](const Node& inner) { layers += is_layer(inner) ? 1 : 0; });
  });
  return layers == 0
             ? ""
             : formatted("sub-graphs are not quantized, and this {} holds {}", node.op, counted(layers, "layer"));
}

/// Which layers' weights, and which tensors, have fewer than 8 bits.
struct LowBits {
  std::set<std::string> layers;
  std::set<std::string> tensors;  ///< What those layers read,
  std::set<std::string> spared;   ///< and what the others do.
};

LowBits find_low_bits(const Graph& graph, const Placement& placement, const Choices& choices) {
  LowBits low;
  if (!choices.has_low_bits()) return low;
  const std::set<std::string> inner = inner_layers(graph);
  for (std::size_t position = 0; position < graph.nodes.size(); ++position) {
    const Node& node = graph.nodes[position];
    const bool is_low = inner.contains(node.name) && !choices.int8_nodes.contains(node.name);
    if (is_low) low.layers.insert(node.name);
    if (!is_layer(node)) continue;
    for (const int input : placement.nodes[position].quantized_inputs) {
      (is_low ? low.tensors : low.spared).insert(node.inputs[input]);
    }
  }
  return low;
}

bool includes_any(const std::set<std::string>& set, const std::vector<std::string>& names) {
  return std::ranges::any_of(names, [&](const std::string& name) { return set.contains(name); });
}

/// The tensors that get 16 bits. A float node gains little if it is handed 8.
std::set<std::string> wide_tensors(const Graph& graph, const Target& target, const Placement& placement,
                                   const Choices& choices) {
  std::set<std::string> tensors;
  for (std::size_t position = 0; target.has_wide_activations && position < graph.nodes.size(); ++position) {
    const Node& node = graph.nodes[position];
    const bool is_chosen = choices.activation_bits == kWideBits && !choices.int8_nodes.contains(node.name);
    if (!is_chosen && !choices.wide_nodes.contains(node.name) && !choices.float_nodes.contains(node.name)) continue;
    tensors.insert(node.inputs.begin(), node.inputs.end());
    tensors.insert(placement.nodes[position].results.begin(), placement.nodes[position].results.end());
  }
  return tensors;
}

/// The tensors that a target with 16 bits keeps in 8 unless it is told otherwise. It has the others in 16, where
/// another target would have floats.
std::set<std::string> narrow_tensors(const Graph& graph, Target target, const Choices& choices) {
  target.spread = Spread::BetweenLayers;
  const std::vector<std::string> tensors = quantized_tensors(graph, place_chosen(graph, target, choices));
  return {tensors.begin(), tensors.end()};
}

/// 16 bits and FP8 leave room for twice what calibration saw.
Range wide_range(const Histogram& histogram, Range distinct) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  return {std::max({2 * histogram.min, distinct.low, -kLargest}),
          std::min({2 * histogram.max, distinct.high, kLargest})};
}

bool touches_wide_grid(const Node& node, const NodePlacement& placed, const Grids& grids) {
  std::vector<std::string> tensors = placed.results;
  for (const int input : placed.quantized_inputs) tensors.push_back(node.inputs[input]);
  return std::ranges::any_of(tensors, [&](const std::string& tensor) {
    return grids.contains(tensor) && grids.at(tensor).grid.format.is_wide();
  });
}

/// The calibrators that rules gave to nodes, by the tensors that those read.
std::map<std::string, Calibrator> calibrators_by_tensor(const Graph& graph, const Placement& placement,
                                                        const Choices& choices) {
  std::map<std::string, Calibrator> calibrators;
  for (std::size_t position = 0; position < graph.nodes.size(); ++position) {
    const Node& node = graph.nodes[position];
    const auto found = choices.input_calibrators.find(node.name);
    if (found == choices.input_calibrators.end()) continue;
    for (const int input : placement.nodes[position].quantized_inputs) calibrators[node.inputs[input]] = found->second;
  }
  return calibrators;
}

Grids plan_grids(const Graph& graph, const Target& target, const Statistics& statistics, const Choices& choices,
                 const Arrangement& arrangement, const LowBits& low, GridMemo& memo) {
  const auto by_rule = calibrators_by_tensor(graph, arrangement.placement, choices);
  const std::set<std::string> wide = wide_tensors(graph, target, arrangement.placement, choices);
  const bool widens_rest = target.has_wide_activations && target.spread == Spread::Everywhere;
  const std::set<std::string> narrow = widens_rest ? narrow_tensors(graph, target, choices) : std::set<std::string>{};
  Grids grids;
  for (const GridGroup& group : arrangement.groups) {
    const Histogram histogram = histogram_of(group, statistics);
    if (!has_range(histogram)) continue;
    Calibrator calibrator = choices.calibrator;
    ActivationFormat format = group.within(activation_format(target, choices));
    if (includes_any(low.tensors, group.members) && !includes_any(low.spared, group.members))
      format.bits = std::min(choices.activation_bits, 8);
    double measured = 0;
    for (const std::string& member : group.members) {
      if (by_rule.contains(member)) calibrator = by_rule.at(member);
      if (choices.clipping_weights.contains(member)) measured = std::max(measured, choices.clipping_weights.at(member));
    }
    if (includes_any(wide, group.members) || (widens_rest && !includes_any(narrow, group.members))) {
      format.bits = kWideBits;
    }
    const bool has_room = format.bits == kWideBits || format.kind == ActivationFormat::Kind::Float8;
    if (has_room && calibrator.kind == Calibrator::Kind::Auto)
      calibrator = {.kind = Calibrator::Kind::Fixed, .range = wide_range(histogram, group.distinct)};
    std::string reason =
        formatted("{} on values in [{:.4g}, {:.4g}]", calibrator_name(calibrator), histogram.min, histogram.max);
    if (format.bits < 8) {
      calibrator.clipping_weight = kLowBitClippingWeight;
    } else if (measured > 0 && calibrator.kind == Calibrator::Kind::Auto) {
      calibrator.clipping_weight = measured;
      reason += formatted(", where clipping harms the outputs {:.3g} times as much as rounding", measured);
    }
    const auto [known, is_new] =
        memo.try_emplace(formatted("{} {} {} {} {}", joined(group.sinks, "\n"), calibrator_name(calibrator),
                                   calibrator.clipping_weight, format.bits, format.shifts_lopsided ? 1 : 0));
    auto& [grid, clipped] = known->second;
    if (is_new) {
      grid = grid_for(calibrate(histogram, calibrator, format), format, target.smallest_scale);
      clipped = clipped_share(histogram, grid);
    }
    for (const std::string& member : group.members) {
      const std::string& first = group.members.front();
      grids[member] = {member, grid, arrangement.placement.for_all_readers.contains(member), clipped,
                       member == first ? reason : formatted("shares the grid of '{}'", first)};
    }
  }
  return grids;
}

void add_weights(LayerPlan& layer, const Graph& graph, const GraphIndex& index, int position, const Target& target,
                 const Choices& choices, const Grids& grids, int bits) {
  const Node& node = graph.nodes[position];
  const auto layout = weight_layout(graph, node);
  if (!layout) return;
  // Its filters' axis spans only one group, and NPUs' tools refuse fewer scales than channels.
  const bool lacks_scales = target.is_simulated && node.is("ConvTranspose") && node.integer("group", 1) > 1;
  const bool per_channel = target.weights.per_channel && !target.operators.at(node.op).per_tensor_weights &&
                           !lacks_scales && !choices.per_tensor_nodes.contains(node.name);
  WeightPlan weights = plan_weights(*graph.constant(node.inputs[layout->input]), per_channel ? layout->axis : -1,
                                    target.weights, target.smallest_scale, bits);
  weights.input = layout->input;
  weights.balanced = choices.balanced_rounding && has_trait(node, Trait::Convolves);

  // Also for a target with float biases: runtimes turn them into INT32 when they fuse.
  const auto slot = bias_slot(graph, index, position);
  if (const Tensor* bias = slot ? constant_input(graph, graph.nodes[slot->node], slot->input) : nullptr;
      bias && !layer.quantized_inputs.empty() && !target.weights.float8) {
    const QuantGrid& input = grids.at(node.inputs[0]).grid;
    const float input_scale = (layer.wide ? widened(input) : input).scale;
    layer.widened_scales = make_room_for_bias(weights, *bias, input_scale, target.weights.power_of_two);
  }
  layer.weights = std::move(weights);
  if (choices.bias_corrections.contains(node.name)) layer.bias_correction = choices.bias_corrections.at(node.name);
}

/// Whether the node is to leave the tensors around it in float, and if it is a layer, to have 8-bit weights all the
/// same.
bool is_to_be_wide(const Target& target, const Choices& choices, const std::string& node) {
  const bool is_ruled = choices.int8_nodes.contains(node) || choices.float_nodes.contains(node);
  return target.mixes_formats &&
         (choices.wide_nodes.contains(node) || (choices.activation_bits == kWideBits && !is_ruled));
}

/// The step of a wide layer's input; 0 if that stays in float.
float wide_input_scale(const Graph& graph, const Node& node, const WeightLayout& layout, const Histogram& seen) {
  // Every device sums a depthwise layer in floats, so that rounding would only take time.
  const bool is_depthwise = node.integer("group", 1) > 1 && graph.constant(node.inputs[layout.input])->shape()[1] == 1;
  if (is_depthwise || !has_range(seen)) return 0;
  constexpr float kLargest = std::numeric_limits<float>::max();
  return grid_for(wide_range(seen, {-kLargest, kLargest}), {.kind = ActivationFormat::Kind::Signed, .bits = kWideBits})
      .scale;
}

/// Unless it has no weights to quantize.
void make_wide_alone(LayerPlan& layer, const Graph& graph, const Node& node, const Statistics& statistics) {
  const std::optional<WeightLayout> layout = weight_layout(graph, node);
  const Tensor* weights = layout ? graph.constant(node.inputs[layout->input]) : nullptr;
  if (!weights || weights->type() != DataType::Float32 || !are_usable_weights(*weights)) return;
  layer.int8 = layer.wide = true;
  const auto seen = statistics.tensors.find(node.inputs[layout->data_input()]);
  if (seen != statistics.tensors.end()) layer.input_scale = wide_input_scale(graph, node, *layout, seen->second);
}

/// Adds to the float nodes each recurrent layer whose hidden state fits no grid.
void spare_unruly_states(const Graph& graph, const Target& target, const Statistics& statistics, Choices& choices) {
  for (const Node& node : graph.nodes) {
    if (!is_recurrent(node) || !target.operators.contains(node.op) || !recurrent_obstacle(graph, node).empty())
      continue;
    const std::string reason = hidden_state_obstacle(graph, node, statistics, choices.int8_nodes.contains(node.name));
    if (!reason.empty()) choices.float_nodes.emplace(node.name, reason);
  }
}

}  // namespace

ActivationFormat activation_format(const Target& target, const Choices& choices) {
  ActivationFormat format = target.activations;
  format.shifts_lopsided = choices.zero_points;
  return format;
}

bool is_per_token(const Graph& graph, const Target& target, const Choices& choices, const Node& node) {
  return target.mixes_formats && choices.token_nodes.contains(node.name) && !choices.float_nodes.contains(node.name) &&
         !is_to_be_wide(target, choices, node.name) && reads_tokens(graph, node) &&
         are_usable_weights(*graph.constant(node.inputs[1]));
}

Placement place_chosen(const Graph& graph, const Target& target, const Choices& choices) {
  const GraphIndex index(graph);
  std::map<std::string, std::string> float_nodes = choices.float_nodes;
  for (const Node& node : graph.nodes) {
    if (is_to_be_wide(target, choices, node.name)) float_nodes.emplace(node.name, "16-bit activations were asked for");
    if (is_per_token(graph, target, choices, node)) float_nodes.emplace(node.name, "each token has a grid of its own");
    const auto layout = weight_layout(graph, node);
    if (!layout) continue;
    if (!are_usable_weights(*graph.constant(node.inputs[layout->input]))) {
      float_nodes.emplace(node.name, "its weights are empty or not finite");
    } else if (!choices.int8_nodes.contains(node.name) && decodes_distribution(graph, index, node, *layout)) {
      float_nodes.emplace(node.name, "it decodes a coordinate from a distribution");
    }
  }
  Target lenient = target;
  if (target.declines) {
    lenient.declines = [&](const Graph& whole, const Node& node) {
      return choices.int8_nodes.contains(node.name) ? "" : target.declines(whole, node);
    };
  }
  return place(graph, lenient, float_nodes);
}

Arrangement arrange(const Graph& graph, const Target& target, const Statistics& statistics, Choices choices) {
  const GraphIndex index(graph);
  spare_unruly_states(graph, target, statistics, choices);
  Arrangement arrangement;
  for (bool settled = false; !settled;) {
    settled = true;
    arrangement.placement = place_chosen(graph, target, choices);
    arrangement.groups = share_grids(graph, arrangement.placement, statistics, activation_format(target, choices));
    for (const GridGroup& group : arrangement.groups) {
      const auto is_seen = [&](const std::string& sink) { return statistics.tensors.contains(sink); };
      const auto fires = [&](const std::string& sink) { return has_range(statistics.tensors.at(sink)); };
      const bool seen = std::ranges::all_of(group.sinks, is_seen);
      if (seen && std::ranges::any_of(group.sinks, fires)) continue;
      for (const std::string& tensor : group.members) {
        const std::string reason =
            formatted("its input '{}' {}", tensor, seen ? "was never other than zero" : "has no statistics");
        bool is_new = false;
        for (const int reader : index.consumers(tensor)) {
          if (arrangement.placement.nodes[reader].quantized_inputs.empty()) continue;
          is_new = choices.float_nodes.emplace(graph.nodes[reader].name, reason).second || is_new;
        }
        if (is_new && seen) arrangement.dead_tensors.push_back(tensor);
        settled = settled && !is_new;
      }
    }
  }
  return arrangement;
}

Plan make_plan(const Graph& graph, const Target& target, const Statistics& statistics, const Choices& choices,
               GridMemo* memo) {
  GridMemo unshared;
  const Arrangement arrangement = arrange(graph, target, statistics, choices);
  const LowBits low = find_low_bits(graph, arrangement.placement, choices);
  const Grids grids = plan_grids(graph, target, statistics, choices, arrangement, low, memo ? *memo : unshared);
  Plan plan{.target = target.name};
  for (const std::string& tensor : quantized_tensors(graph, arrangement.placement)) {
    if (grids.contains(tensor)) plan.tensors.push_back(grids.at(tensor));
  }

  const GraphIndex index(graph);
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    const Node& node = graph.nodes[position];
    const NodePlacement& placed = arrangement.placement.nodes[position];
    LayerPlan layer{.name = node.name,
                    .op = node.op,
                    .int8 = !placed.quantized_inputs.empty(),
                    .quantized_inputs = placed.quantized_inputs,
                    .reason = placed.reason.empty() ? other_float_reason(node) : placed.reason};
    layer.wide = touches_wide_grid(node, placed, grids);
    if (is_per_token(graph, target, choices, node)) layer.int8 = layer.per_token = true;
    if (!layer.int8) layer.fp16 = suits_fp16(graph, node, statistics);
    if (is_to_be_wide(target, choices, node.name)) make_wide_alone(layer, graph, node, statistics);
    if (choices.float_inputs.contains(node.name)) layer.input_scale = 0;
    const int bits = low.layers.contains(node.name) ? choices.weight_bits : 8;
    if (layer.int8) add_weights(layer, graph, index, position, target, choices, grids, bits);
    if (layer.int8 && is_recurrent(node)) {
      plan_recurrence(layer, graph, node, statistics, target, !choices.per_tensor_nodes.contains(node.name));
    }
    const bool is_mere_bystander = !is_layer(node) && is_to_be_wide(target, choices, node.name);
    if (!layer.reason.empty() && !is_mere_bystander) plan.layers.push_back(std::move(layer));
  }
  return plan;
}

}  // namespace octile
