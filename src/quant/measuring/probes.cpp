#include "quant/measuring/probes.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <unordered_map>

#include "core/parallel.h"
#include "graph/parts.h"
#include "graph/recurrent.h"
#include "quant/measuring/staged_model.h"
#include "quant/model/layers.h"
#include "quant/plan/qdq_writer.h"
#include "quant/statistics/calibrators.h"
#include "quant/statistics/sample_sets.h"

namespace octile {
namespace {

constexpr std::size_t kMostPlacesAlone = 160;

/// Runs `probe(batch, the float model's values, number)` for `count` probes on every batch, and merges each probe's
/// results in the order of the batches.
template <typename Result, typename Probe>
std::vector<Result> run_probes(const std::string& title, std::span<const Batch> batches, const StagedModel& staged,
                               std::size_t count, const Probe& probe) {
  std::vector<Result> totals(count);
  std::vector<std::vector<Result>> results(batches.size(), totals);
  staged.for_each_probe(title, batches, count, [&](std::size_t batch, const TensorMap& values, std::size_t number) {
    results[batch][number] = probe(batches[batch], values, number);
  });
  for (const std::vector<Result>& of_batch : results) {
    for (std::size_t number = 0; number < count; ++number) totals[number].merge(of_batch[number]);
  }
  return totals;
}

struct Effect {
  Comparison outputs;
  double squared_error = 0;  ///< Where the disturbance was made.

  void merge(const Effect& other) {
    outputs.merge(other.outputs);
    squared_error += other.squared_error;
  }
};

/// Of quantizing some nodes. Each list has an entry for each.
struct NodesEffect {
  Comparison outputs;
  std::vector<Similarity> own;
  std::vector<double> multiply_adds;
  std::vector<double> elements;

  void merge(const NodesEffect& other) {
    own.resize(other.own.size());
    multiply_adds.resize(own.size());
    elements.resize(own.size());
    outputs.merge(other.outputs);
    for (std::size_t i = 0; i < own.size(); ++i) {
      own[i].merge(other.own[i]);
      multiply_adds[i] += other.multiply_adds[i];
      elements[i] += other.elements[i];
    }
  }
};

/// Rounds a tensor to `grid`, or else clips it a little below its own peak, so that every sample shows what that does.
Tensor disturbed(const Tensor& tensor, const QuantGrid* grid) {
  constexpr float kClippedAt = 0.7F;
  Tensor result = tensor.clone();
  const std::span<float> values = result.values<float>();
  if (grid) {
    const QuantGrid own = *grid;  // Lets the compiler see that the values cannot change it.
    for (float& value : values) value = std::isfinite(value) ? snap(value, own) : value;
    return result;
  }
  float low = 0;
  float high = 0;
  widen_to(values, low, high);
  const float peak = std::max(-low, high);
  for (float& value : values)
    value = std::isfinite(value) ? std::clamp(value, -kClippedAt * peak, kClippedAt * peak) : value;
  return result;
}

/// An INT8 node as a model of its own, to run on the float model's values.
struct Twin {
  int position = 0;
  Runnable run;
};

/// Only the engine rounds a recurrent layer's hidden state.
Runnable open_twin(const Testbed& testbed, const Model& twin, const Node& node) {
  if (!is_recurrent(node)) return open_exact(testbed, twin);
  EngineOptions engine = in_fp32(testbed.engine);
  engine.threads = 1;
  return share_untuned(twin, engine);
}

class Twins {
 public:
  Twins(const Testbed& testbed, const Model& model, const Plan& plan, const std::vector<int>& positions, bool reruns)
      : model_(model), index_(model.graph), staged_(model, tensors_around(positions), testbed, reruns) {
    std::unordered_map<std::string, const TensorPlan*> tensors;
    std::unordered_map<std::string, const LayerPlan*> layers;
    for (const TensorPlan& tensor : plan.tensors) tensors[tensor.name] = &tensor;
    for (const LayerPlan& layer : plan.layers) layers[layer.name] = &layer;
    const auto is_exposed = [&](const std::string& tensor) { return staged_.exposes(tensor); };
    for (const int position : positions) {
      if (std::ranges::all_of(tensors_around({position}), is_exposed)) twins_.push_back({position});
    }
    for_each_in_parallel(std::ssize(twins_), testbed.threads, [&](std::int64_t twin, int) {
      const int position = twins_[twin].position;
      const Node& node = model.graph.nodes[position];
      Plan own{.layers = {*layers.at(node.name)}};
      if (node.is("MatMul")) own.layers[0].bias_correction.clear();  // It is in the next node.
      if (const auto learned = plan.learned.find(node.name); learned != plan.learned.end())
        own.learned.insert(*learned);
      for (const std::string& tensor : tensors_around({position})) {
        if (tensors.contains(tensor)) own.tensors.push_back(*tensors.at(tensor));
      }
      twins_[twin].run =
          open_twin(testbed, apply_plan(part_of(model, position, position + 1, results_of(position)), own, {}), node);
    });
  }

  [[nodiscard]] const StagedModel& staged() const { return staged_; }
  [[nodiscard]] std::size_t size() const { return twins_.size(); }
  [[nodiscard]] const Node& node(std::size_t twin) const { return model_.graph.nodes[twins_[twin].position]; }
  [[nodiscard]] TensorMap run(std::size_t twin, const TensorMap& values) const { return twins_[twin].run(values); }

 private:
  /// The outputs that something reads. A recurrent layer has up to three.
  [[nodiscard]] std::vector<std::string> results_of(int position) const {
    std::vector<std::string> results = model_.graph.nodes[position].outputs;
    std::erase_if(results, [&](const std::string& tensor) {
      return tensor.empty() || (!index_.is_output(tensor) && index_.consumers(tensor).empty());
    });
    return results;
  }

  [[nodiscard]] std::set<std::string> tensors_around(const std::vector<int>& positions) const {
    const Graph& graph = model_.graph;
    std::set<std::string> tensors;
    for (const int position : positions) {
      for (const std::string& result : results_of(position)) tensors.insert(result);
      for (const std::string& input : tensors_read(graph.nodes[position])) {
        if (!graph.constant(input)) tensors.insert(input);
      }
    }
    return tensors;
  }

  const Model& model_;
  GraphIndex index_;
  StagedModel staged_;
  std::vector<Twin> twins_;
};

struct ChannelMeans {
  std::vector<double> sums;
  std::vector<double> counts;

  void merge(const ChannelMeans& other) {
    sums.resize(std::max(sums.size(), other.sums.size()));
    counts.resize(sums.size());
    for (std::size_t channel = 0; channel < other.sums.size(); ++channel) {
      sums[channel] += other.sums[channel];
      counts[channel] += other.counts[channel];
    }
  }
};

/// With `tokens`, a few huge differences, as where one token's outlier is clipped, must not shift all the other tokens.
/// So each counts for no more than a few times the channel's mean magnitude. Pixels get pooled, and need the true mean.
ChannelMeans differences_by_channel(const Tensor& reference, const Tensor& actual, int axis, bool tokens) {
  constexpr double kMostMagnitudes = 3;
  const Shape& shape = reference.shape();
  if (axis < 0) axis += static_cast<int>(shape.size());
  ChannelMeans means{std::vector<double>(shape[axis]), std::vector<double>(shape[axis])};
  const std::span<const float> wanted = reference.values<float>();
  const std::span<const float> got = actual.values<float>();
  const double share = static_cast<double>(shape[axis]) / static_cast<double>(reference.size());
  std::vector<double> limits(shape[axis], tokens ? 0 : HUGE_VAL);
  for_each_run(shape, axis, [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
    double sum = 0;
    for (std::int64_t i = first; tokens && i < first + count; ++i) sum += std::abs(wanted[i] - got[i]);
    if (std::isfinite(sum)) limits[channel] += kMostMagnitudes * share * sum;
  });
  for_each_run(shape, axis, [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
    const double limit = limits[channel];
    double sum = 0;
    for (std::int64_t i = first; i < first + count; ++i) sum += std::clamp<double>(wanted[i] - got[i], -limit, limit);
    if (!std::isfinite(sum)) return;
    means.sums[channel] += sum;
    means.counts[channel] += static_cast<double>(count);
  });
  return means;
}

double multiply_adds_of(const Graph& graph, const Node& node, const TensorMap& values) {
  if (!is_layer(node)) return 0;
  const auto shape_of = [&](int input) {
    const Tensor* constant = graph.constant(node.inputs[input]);
    return constant ? constant->shape() : values.at(node.inputs[input]).shape();
  };
  const Shape left = shape_of(0);
  const Shape right = shape_of(1);
  if (is_recurrent(node)) {
    const std::int64_t weights = element_count(right) + element_count(shape_of(RecurrentInput::kRecurrentWeights));
    return static_cast<double>(left[0] * left[1] * weights);
  }
  const auto results = static_cast<double>(values.at(node.outputs[0]).size());
  const auto per_filter = static_cast<double>(element_count(Shape(right.begin() + 1, right.end())));
  if (node.is("Conv")) return results * per_filter;
  if (node.is("ConvTranspose")) return static_cast<double>(element_count(left)) * per_filter;
  return results * static_cast<double>(node.integer("transA", 0) != 0 ? left.front() : left.back());
}

}  // namespace

std::map<std::string, double> measure_clipping_weights(const Testbed& testbed, const ProbeSamples& samples,
                                                       const Model& model, const std::vector<GridGroup>& groups,
                                                       const Statistics& statistics, ActivationFormat usual) {
  // Where even plain squared error does not clip, no weight can change the range.
  constexpr float kNotWorthProbing = 0.99F;
  std::vector<std::pair<const GridGroup*, QuantGrid>> probed;
  std::set<std::string> tensors;
  for (const GridGroup& group : groups) {
    const Histogram histogram = histogram_of(group, statistics);
    if (!has_range(histogram)) continue;
    const ActivationFormat format = group.within(usual);
    const QuantGrid whole = grid_for({histogram.min, histogram.max}, format);
    const QuantGrid tightest = grid_for(calibrate(histogram, {.kind = Calibrator::Kind::Mse}, format), format);
    if (tightest.scale > kNotWorthProbing * whole.scale) continue;
    probed.emplace_back(&group, whole);
    tensors.insert(group.sinks.begin(), group.sinks.end());
  }

  if (probed.empty()) return {};
  const StagedModel staged(model, tensors, testbed, true);
  const std::size_t together = places_per_rerun(model.graph, probed.size(), kMostPlacesAlone);
  const auto probe = [&](const Batch& batch, const TensorMap& values, std::size_t number) {
    Effect effect;
    TensorMap edits;
    for (const auto& [group, whole] : probed | std::views::drop(number / 2 * together) | std::views::take(together)) {
      for (const std::string& sink : group->sinks) {
        if (!staged.exposes(sink)) continue;
        const Tensor& exact = values.at(sink);
        const Tensor& edited = edits[sink] = disturbed(exact, number % 2 == 0 ? &whole : nullptr);
        Similarity change;
        change.add(counted_part(exact, batch, testbed.pad_mask), counted_part(edited, batch, testbed.pad_mask));
        effect.squared_error += change.noise;
      }
    }
    effect.outputs = testbed.compare(batch, values, staged.rerun(values, edits));
    return effect;
  };
  const std::size_t pairs = (probed.size() + together - 1) / together;
  const auto effects = run_probes<Effect>("Probing ranges", samples(2 * pairs), staged, 2 * pairs, probe);

  std::map<std::string, double> weights;
  for (std::size_t i = 0; i < probed.size(); ++i) {
    const Effect& rounding = effects[i / together * 2];
    const Effect& clipping = effects[i / together * 2 + 1];
    const double weight =
        (clipping.outputs.loss() * rounding.squared_error) / (rounding.outputs.loss() * clipping.squared_error);
    if (std::isnan(weight)) continue;
    for (const std::string& sink : probed[i].first->sinks) weights[sink] = std::clamp(weight, 1.0, 1e6);
  }
  return weights;
}

std::map<std::string, std::vector<float>> measure_bias_corrections(const Testbed& testbed,
                                                                   std::span<const Batch> batches, const Model& model,
                                                                   const Plan& plan) {
  const Graph& graph = model.graph;
  const GraphIndex index(graph);
  std::set<std::string> layers;
  for (const LayerPlan& layer : plan.layers) {
    if (layer.int8) layers.insert(layer.name);
  }
  std::vector<int> positions;
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    if (layers.contains(graph.nodes[position].name) && bias_slot(graph, index, position)) positions.push_back(position);
  }

  const Twins twins(testbed, model, plan, positions, false);
  const auto probe = [&](const Batch& batch, const TensorMap& values, std::size_t twin) {
    const Node& node = twins.node(twin);
    const int axis = weight_layout(graph, node)->result_axis;
    // Leaving out padding merges the leading axes, which only a product's channels survive.
    const std::string mask = node.is("MatMul") ? testbed.pad_mask : "";
    return differences_by_channel(counted_part(values.at(node.outputs[0]), batch, mask),
                                  counted_part(twins.run(twin, values).at(node.outputs[0]), batch, mask), axis,
                                  node.is("MatMul"));
  };
  const auto means = run_probes<ChannelMeans>("Correcting biases", batches, twins.staged(), twins.size(), probe);

  std::map<std::string, std::vector<float>> corrections;
  for (std::size_t twin = 0; twin < twins.size(); ++twin) {
    const Node& node = twins.node(twin);
    std::vector<float> correction;
    correction.reserve(means[twin].sums.size());
    for (std::size_t channel = 0; channel < means[twin].sums.size(); ++channel) {
      correction.push_back(static_cast<float>(means[twin].sums[channel] / std::max(means[twin].counts[channel], 1.0)));
    }
    if (std::ssize(correction) == bias_slot(graph, index, index.producer(node.outputs[0]))->channels) {
      corrections[node.name] = std::move(correction);
    }
  }
  return corrections;
}

std::vector<Sensitivity> measure_sensitivities(const Testbed& testbed, const ProbeSamples& samples, const Model& model,
                                               const Plan& plan, const std::vector<int>& positions) {
  const Twins twins(testbed, model, plan, positions, true);
  const std::size_t together = places_per_rerun(model.graph, twins.size(), kMostPlacesAlone);
  const auto probe = [&](const Batch& batch, const TensorMap& values, std::size_t number) {
    NodesEffect effect;
    TensorMap edits;
    for (std::size_t twin = number * together; twin < std::min((number + 1) * together, twins.size()); ++twin) {
      effect.multiply_adds.push_back(multiply_adds_of(model.graph, twins.node(twin), values));
      double& elements = effect.elements.emplace_back();
      Similarity& own = effect.own.emplace_back();
      for (const auto& [tensor, result] : twins.run(twin, values)) {
        edits[tensor] = result;
        elements += static_cast<double>(result.size());
        if (together > 1) own.add(values.at(tensor), result);
      }
    }
    effect.outputs = testbed.compare(batch, values, twins.staged().rerun(values, edits));
    return effect;
  };
  const std::size_t reruns = (twins.size() + together - 1) / together;

  std::vector<Sensitivity> sensitivities;
  double multiply_adds = 1;
  double elements = 1;
  for (const NodesEffect& effect :
       run_probes<NodesEffect>("Probing layers", samples(reruns), twins.staged(), reruns, probe)) {
    const std::vector<double> shares = shares_of_effect(effect.own);
    for (std::size_t i = 0; i < shares.size(); ++i) {
      sensitivities.push_back({twins.node(sensitivities.size()).name, shares[i] * effect.outputs.loss(),
                               effect.multiply_adds[i], effect.elements[i]});
      multiply_adds += effect.multiply_adds[i];
      elements += effect.elements[i];
    }
  }
  for (Sensitivity& node : sensitivities) {
    node.multiply_adds /= multiply_adds;
    node.elements /= elements;
  }
  return sensitivities;
}

}  // namespace octile
