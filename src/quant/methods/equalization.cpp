#include "quant/methods/equalization.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "core/error.h"
#include "graph/edit.h"
#include "graph/simplify.h"
#include "quant/model/disjoint_sets.h"
#include "quant/model/lanes.h"
#include "quant/model/layers.h"

namespace octile {
namespace {

using Role = LaneConstant::Role;

/// Calls `visit(lane, values)` for each run of `tensor`, which is the constant or a copy of it.
template <typename AnyTensor, typename Visit>
void for_each_lane_run(AnyTensor& tensor, const LaneConstant& constant, const Visit& visit) {
  const Shape& shape = tensor.shape();
  const auto values = tensor.template values<float>();
  const std::int64_t group_size = tensor.size() / constant.groups;
  for_each_run(shape, constant.axis, [&](std::int64_t index, std::int64_t first, std::int64_t count) {
    visit(constant.lanes[first / group_size * shape[constant.axis] + index], values.subspan(first, count));
  });
}

/// What is known about one lane.
struct ChannelReach {
  float range = 0;       ///< Its largest magnitude.
  float weight = 0;      ///< The largest weight that reads it, over the largest of that layer.
  bool absorbed = true;  ///< Only depthwise layers read it.
  bool in_product = false;
  bool unknown = false;
};

void add_maker(std::vector<ChannelReach>& extents, const Tensor& weights, const LaneConstant& maker) {
  for_each_lane_run(weights, maker, [&](int lane, std::span<const float> values) {
    for (const float value : values) extents[lane].range = std::max(extents[lane].range, std::abs(value));
  });
}

void add_reader(std::vector<ChannelReach>& extents, const Tensor& weights, const LaneConstant& reader,
                const Node& node) {
  float largest = 0;
  for (const float value : weights.values<float>()) largest = std::max(largest, std::abs(value));
  const bool depthwise = reader.groups == std::ssize(reader.lanes);
  for_each_lane_run(weights, reader, [&](int lane, std::span<const float> values) {
    ChannelReach& extent = extents[lane];
    for (const float value : values) extent.weight = std::max(extent.weight, std::abs(value) / largest);
    extent.absorbed = extent.absorbed && depthwise;
    extent.in_product = extent.in_product || !node.is("Conv");
  });
}

void add_observed(std::vector<ChannelReach>& extents, const std::vector<int>& lanes, const Histogram* histogram) {
  // With few values to a channel, as after pooling, one that was quiet may fire as strongly as any.
  constexpr std::uint64_t kFewValues = 1024;
  const bool is_sparse = histogram && count_of(*histogram) < kFewValues * lanes.size();
  const float least = is_sparse ? std::max(-histogram->min, histogram->max) / 4 : 0;
  for (std::size_t channel = 0; channel < lanes.size(); ++channel) {
    ChannelReach& extent = extents[lanes[channel]];
    extent.unknown = extent.unknown || !histogram || histogram->channel_max.size() != lanes.size();
    if (!extent.unknown)
      extent.range = std::max({extent.range, least, -histogram->channel_min[channel], histogram->channel_max[channel]});
  }
}

/// A depthwise layer with a scale for each channel absorbs any factor, and the little that is left of each gap is room
/// for larger values than calibration saw. Other layers' weights suffer what the tensor gains, so the two share the gap
/// (Xiao et al., arXiv 2211.10438): a convolution's weights have more to spare than a product's.
float factor_for(const ChannelReach& extent, float widest, bool per_channel_weights) {
  constexpr float kNarrowest = 1.0F / 256;
  if (extent.unknown || extent.range == 0 || !std::isfinite(widest)) return 1;
  const float range = std::max(extent.range / widest, kNarrowest);
  if (per_channel_weights && extent.absorbed) return std::pow(range, -0.9F);
  const float strength = per_channel_weights && !extent.in_product ? 0.75F : 0.5F;
  return std::pow(range, -strength) * std::pow(std::max(extent.weight, kNarrowest), 1 - strength);
}

std::vector<float> factors_of(const std::vector<int>& lanes, const std::vector<float>& by_lane) {
  std::vector<float> factors(lanes.size());
  std::ranges::transform(lanes, factors.begin(), [&](int lane) { return by_lane[lane]; });
  return factors;
}

bool all_one(const std::vector<float>& factors) { return std::ranges::count(factors, 1.0F) == std::ssize(factors); }

bool can_fold(const Lanes& lanes, const Equalization& entry) {
  const auto found = lanes.tensors.find(entry.tensor);
  if (found == lanes.tensors.end() || found->second.size() != entry.factors.size()) return false;
  return std::ranges::equal(found->second, entry.factors,
                            [&](int lane, float factor) { return factor == 1 || !lanes.fixed[lane]; });
}

std::string add_known_constant(Graph& graph, NameSource& names, const std::string& wanted, Tensor value) {
  const std::string name = names.take(wanted);
  graph.specs[name] = {.name = name, .type = value.type(), .has_rank = true, .shape = value.shape()};
  graph.constants[name] = std::move(value);
  return name;
}

void rescale(Graph& graph, NameSource& names, const LaneConstant& constant, const std::vector<float>& by_lane) {
  std::string& name = graph.nodes[constant.node].inputs[constant.input];
  Tensor scaled = graph.constant(name)->clone();
  for_each_lane_run(scaled, constant, [&](int lane, std::span<float> values) {
    const float factor = constant.role == Role::Reads ? 1 / by_lane[lane] : by_lane[lane];
    for (float& value : values) value *= factor;
  });
  name = add_known_constant(graph, names, formatted("{}_equalized", name), std::move(scaled));
}

/// Has the readers of the entry's tensor read a Mul of it. Returns that node, and the position before which it belongs.
std::pair<int, Node> make_mul(Graph& graph, const GraphIndex& index, NameSource& names, const Equalization& entry) {
  const std::string& tensor = entry.tensor;
  const std::vector<float>& factors = entry.factors;
  const std::vector<LaneConstant> readers = channel_readers(graph, index, tensor);
  if (readers.empty() || readers[0].lanes.size() != factors.size()) {
    fail_input("Cannot apply the Plan's equalization of '{}': it does not fit the model. Quantize without --plan.",
               tensor);
  }
  const Node& first = graph.nodes[readers[0].node];
  Shape shape(first.is("Conv") ? constant_input(graph, first, 1)->shape().size() - 1 : 1, 1);
  shape[0] = std::ssize(factors);
  const std::string gains = add_known_constant(graph, names, tensor + "_factors", Tensor::from(shape, factors));
  const std::string result = names.take(tensor + "_smoothed");
  if (const TensorSpec* spec = graph.spec(tensor)) (graph.specs[result] = *spec).name = result;
  for (const LaneConstant& reader : readers) {
    rescale(graph, names, reader, factors);
    graph.nodes[reader.node].inputs[0] = result;
  }
  return {readers[0].node,
          {.name = names.take(result + "/Mul"), .op = "Mul", .inputs = {tensor, gains}, .outputs = {result}}};
}

/// Returns the factors of each Mul's result.
std::map<std::string, std::vector<float>> insert_muls(Graph& graph, NameSource& names,
                                                      const std::vector<const Equalization*>& entries) {
  const GraphIndex index(graph);
  std::map<std::string, std::vector<float>> factors;
  std::map<int, Node> muls;
  for (const Equalization* entry : entries)
    factors[muls.insert(make_mul(graph, index, names, *entry)).first->second.outputs[0]] = entry->factors;
  for (int position = 0; Node& node : std::exchange(graph.nodes, {})) {
    if (const auto mul = muls.find(position++); mul != muls.end()) graph.nodes.push_back(std::move(mul->second));
    graph.nodes.push_back(std::move(node));
  }
  return factors;
}

}  // namespace

std::vector<Equalization> plan_equalizations(const Model& model, const Statistics& statistics, bool per_channel_weights,
                                             const std::vector<std::string>& left_alone) {
  const Graph& graph = model.graph;
  Lanes lanes = trace_lanes(model);
  for (const std::string& tensor : left_alone) {
    if (!lanes.tensors.contains(tensor)) continue;
    for (const int lane : lanes.tensors.at(tensor)) lanes.fixed[lane] = true;
  }
  std::vector<ChannelReach> extents(lanes.fixed.size());
  DisjointSets neighbours(extents.size());  // Lanes that meet on a grid are evened out against each other.
  for (const LaneConstant& constant : lanes.constants) {
    const Node& node = graph.nodes[constant.node];
    const Tensor& weights = *constant_input(graph, node, constant.input);
    for (const int lane : constant.lanes) neighbours.join(lane, constant.lanes[0]);
    if (constant.role == Role::Makes && !per_channel_weights) add_maker(extents, weights, constant);
    if (constant.role != Role::Reads) continue;
    add_reader(extents, weights, constant, node);
    const auto seen = statistics.tensors.find(node.inputs[0]);
    if (per_channel_weights)
      add_observed(extents, constant.lanes, seen == statistics.tensors.end() ? nullptr : &seen->second);
  }

  const int count = static_cast<int>(extents.size());
  std::vector<float> widest(count);
  for (int lane = 0; lane < count; ++lane) {
    float& of_set = widest[neighbours.find(lane)];
    of_set = std::max(of_set, extents[lane].range);
  }
  std::vector<float> by_lane(count, 1);
  for (int lane = 0; lane < count; ++lane) {
    if (!lanes.fixed[lane])
      by_lane[lane] = factor_for(extents[lane], widest[neighbours.find(lane)], per_channel_weights);
  }

  std::vector<Equalization> equalizations;
  for (const LaneConstant& constant : lanes.constants) {
    Equalization equalization{graph.nodes[constant.node].outputs[0], factors_of(constant.lanes, by_lane)};
    if (constant.role == Role::Makes && !all_one(equalization.factors))
      equalizations.push_back(std::move(equalization));
  }
  return equalizations;
}

std::map<std::string, std::vector<float>> equalize(Model& model, const std::vector<Equalization>& equalizations) {
  if (equalizations.empty()) return {};
  const Lanes lanes = trace_lanes(model);
  std::vector<float> by_lane(lanes.fixed.size(), 1);
  std::vector<const Equalization*> unfolded;
  for (const Equalization& entry : equalizations) {
    if (!can_fold(lanes, entry)) {
      unfolded.push_back(&entry);
      continue;
    }
    for (std::size_t channel = 0; const int lane : lanes.tensors.at(entry.tensor))
      by_lane[lane] = entry.factors[channel++];
  }

  Graph& graph = model.graph;
  NameSource names(graph);
  for (const LaneConstant& constant : lanes.constants) {
    if (!all_one(factors_of(constant.lanes, by_lane))) rescale(graph, names, constant, by_lane);
  }
  std::map<std::string, std::vector<float>> changed = insert_muls(graph, names, unfolded);
  remove_dead_nodes(graph);

  for (const auto& [tensor, of_tensor] : lanes.tensors) {
    std::vector<float> factors = factors_of(of_tensor, by_lane);
    if (!all_one(factors)) changed[tensor] = std::move(factors);
  }
  for (const auto& [tensor, of_tensor] : lanes.shuffled) {
    if (!all_one(factors_of(of_tensor, by_lane))) changed[tensor] = {};
  }
  return changed;
}

}  // namespace octile
