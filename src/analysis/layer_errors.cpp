#include "analysis/layer_errors.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <mutex>
#include <set>

#include "analysis/wording.h"
#include "core/error.h"
#include "core/parallel.h"
#include "core/text.h"
#include "graph/token_rounding.h"
#include "quant/measuring/staged_model.h"
#include "quant/model/layers.h"
#include "quant/model/measurable.h"
#include "quant/model/preparation.h"
#include "quant/statistics/sample_sets.h"

namespace octile {
namespace {

constexpr std::size_t kMostLayersAlone = 512;
/// A channel this many times as wide as the median one takes three bits from it.
constexpr float kOutlierRatio = 8;
constexpr std::size_t kMostOutliers = 8;
/// With fewer values in each channel, the peaks differ by chance.
constexpr std::size_t kFewestChannelValues = 16;
/// Values that fill less of their range than this would gain at least two bits from a narrower one.
constexpr double kPoorlyUsedRange = 0.25;

/// What rounding does to the quantized inputs of a layer.
struct InputErrors {
  double values = 0;
  double clipped = 0;
  double clipping_noise = 0;
  double rounding_noise = 0;
  double used_range = 0;             ///< The largest magnitude, over the largest that the grid holds.
  std::vector<float> channel_peaks;  ///< Of the first such input.

  void add(const Tensor& tensor, const PairedLayer::Input& input) {
    const float half_step = input.grid->scale / 2;
    const float reach = std::max(-input.limits.low, input.limits.high);
    for (const float value : tensor.values<float>()) {
      if (!std::isfinite(value)) continue;
      const double error = value - snap(std::clamp(value, input.limits.low, input.limits.high), *input.grid);
      const bool is_clipped = value < input.limits.low - half_step || value > input.limits.high + half_step;
      (is_clipped ? clipping_noise : rounding_noise) += error * error;
      clipped += is_clipped ? 1 : 0;
      used_range = std::max<double>(used_range, std::abs(value) / reach);
    }
    values += static_cast<double>(tensor.size());
  }

  void add_channels(const Tensor& tensor, int axis) {
    if (tensor.shape().size() < 2) return;
    if (axis < 0) axis += static_cast<int>(tensor.shape().size());
    channel_peaks.resize(tensor.shape()[axis]);
    for_each_run(tensor.shape(), axis, [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
      for (const float value : tensor.values<float>().subspan(first, count)) {
        if (std::isfinite(value)) channel_peaks[channel] = std::max(channel_peaks[channel], std::abs(value));
      }
    });
  }

  void merge(const InputErrors& other) {
    values += other.values;
    clipped += other.clipped;
    clipping_noise += other.clipping_noise;
    rounding_noise += other.rounding_noise;
    used_range = std::max(used_range, other.used_range);
    channel_peaks.resize(std::max(channel_peaks.size(), other.channel_peaks.size()));
    for (std::size_t channel = 0; channel < other.channel_peaks.size(); ++channel)
      channel_peaks[channel] = std::max(channel_peaks[channel], other.channel_peaks[channel]);
  }

  [[nodiscard]] std::vector<std::int64_t> outlier_channels() const {
    std::vector<std::int64_t> channels;
    for (std::int64_t channel = 0; channel < std::ssize(channel_peaks); ++channel) {
      if (channel_peaks[channel] > 0) channels.push_back(channel);
    }
    if (channels.empty() || values < static_cast<double>(kFewestChannelValues * channel_peaks.size())) return {};
    std::ranges::stable_sort(channels, std::greater{}, [&](std::int64_t channel) { return channel_peaks[channel]; });
    const float limit = kOutlierRatio * channel_peaks[channels[channels.size() / 2]];
    std::erase_if(channels, [&](std::int64_t channel) { return channel_peaks[channel] <= limit; });
    channels.resize(std::min(channels.size(), kMostOutliers));
    return channels;
  }
};

struct Measures {
  Similarity own;
  Similarity weights;
  Similarity total;
  InputErrors inputs;
  Comparison effect;

  void merge(const Measures& other) {
    own.merge(other.own);
    weights.merge(other.weights);
    total.merge(other.total);
    inputs.merge(other.inputs);
    effect.merge(other.effect);
  }
};

Tensor rounded(const Tensor& tensor, const PairedLayer::Input& input) {
  Tensor result = tensor.clone();
  for (float& value : result.values<float>()) {
    if (!std::isnan(value)) value = snap(std::clamp(value, input.limits.low, input.limits.high), *input.grid);
  }
  return result;
}

/// In the float model.
std::set<std::string> tensors_around(std::span<const PairedLayer> layers) {
  std::set<std::string> tensors;
  for (const PairedLayer& layer : layers) {
    for (const PairedLayer::Input& input : layer.inputs) tensors.insert(input.reference);
    for (const PairedLayer::Result& result : layer.results) tensors.insert(result.reference);
  }
  return tensors;
}

/// Runs the float model in stages, each layer's twin on its values, and the quantized model.
class Probe {
 public:
  Probe(const PairedModels& models, const Testbed& testbed, bool with_effects)
      : testbed_(testbed), staged_(models.reference, tensors_around(models.layers), testbed, with_effects) {
    std::vector<std::string> results;
    for (const PairedLayer& layer : models.layers) {
      const auto is_exposed = [&](const std::string& tensor) { return staged_.exposes(tensor); };
      if (layer.results.empty() || !std::ranges::all_of(tensors_around({&layer, 1}), is_exposed)) continue;
      layers_.push_back(&layer);
      for (const PairedLayer::Result& result : layer.results) results.push_back(result.quantized);
    }
    twins_.resize(layers_.size());
    for_each_in_parallel(std::ssize(layers_), testbed.threads,
                         [&](std::int64_t layer, int) { twins_[layer] = open_exact(testbed, layers_[layer]->twin); });
    together_ = places_per_rerun(models.reference.graph, layers_.size(), kMostLayersAlone);
    if (!results.empty())
      quantized_ = open_exact(testbed, with_pinned_inputs(with_outputs(models.quantized, results), testbed.pinned));
  }

  [[nodiscard]] const std::vector<const PairedLayer*>& layers() const { return layers_; }
  /// So many neighbours have their effect measured at once. The last of them holds it.
  [[nodiscard]] std::size_t together() const { return together_; }

  /// For each batch and each layer.
  [[nodiscard]] std::vector<std::vector<Measures>> measure(std::span<const Batch> batches,
                                                           std::size_t effect_batches) const {
    struct Quantized {
      std::once_flag once;
      TensorMap values;
      std::atomic<std::size_t> readers = 0;
    };
    std::vector<Quantized> quantized(batches.size());
    std::vector<std::vector<Measures>> measures(batches.size(), std::vector<Measures>(layers_.size()));
    const std::size_t groups = (layers_.size() + together_ - 1) / together_;
    staged_.for_each_probe(
        "Analyzing", batches, groups, [&](std::size_t batch, const TensorMap& values, std::size_t group) {
          Quantized& own = quantized[batch];
          std::call_once(own.once, [&] {
            own.values = quantized_(with_pinned_values(batches[batch].feed, testbed_.pinned, values));
          });
          TensorMap edits;
          const std::size_t end = std::min((group + 1) * together_, layers_.size());
          for (std::size_t number = group * together_; number < end; ++number)
            measures[batch][number] = measure_layer(number, batches[batch], values, own.values, edits);
          if (++own.readers == groups) own.values.clear();
          if (batch < effect_batches)
            measures[batch][end - 1].effect = testbed_.compare(batches[batch], values, staged_.rerun(values, edits));
        });
    return measures;
  }

 private:
  /// Adds to `edits` what the layer does to the float model.
  [[nodiscard]] Measures measure_layer(std::size_t number, const Batch& batch, const TensorMap& values,
                                       const TensorMap& quantized, TensorMap& edits) const {
    const PairedLayer& layer = *layers_[number];
    const auto counted = [&](const Tensor& tensor) { return counted_part(tensor, batch, testbed_.pad_mask); };
    Measures measures;
    TensorMap exact_feed;
    TensorMap rounded_feed;
    for (const PairedLayer::Input& input : layer.inputs) {
      const Tensor& value = exact_feed[input.own] = values.at(input.reference);
      rounded_feed[input.own] = input.grid ? rounded(value, input) : input.per_token ? rounded_by_token(value) : value;
      if (input.per_token) measures.inputs.used_range = 1;
      if (!input.grid) continue;
      if (measures.inputs.values == 0) {
        const bool channels_first = layer.op.starts_with("Conv") || (layer.op != "MatMul" && value.shape().size() == 4);
        measures.inputs.add_channels(channels_first ? value : counted(value), channels_first ? 1 : -1);
      }
      measures.inputs.add(counted(value), input);
    }
    const TensorMap own = twins_[number](rounded_feed);
    const TensorMap by_weights = layer.twin.graph.constants.empty() ? TensorMap() : twins_[number](exact_feed);
    for (const PairedLayer::Result& result : layer.results) {
      const Tensor wanted = counted(values.at(result.reference));
      measures.own.add(wanted, counted(own.at(result.own)));
      measures.weights.add(wanted, by_weights.empty() ? wanted : counted(by_weights.at(result.own)));
      measures.total.add(wanted, counted(quantized.at(result.quantized)));
      edits[result.reference] = own.at(result.own);
    }
    return measures;
  }

  const Testbed& testbed_;
  StagedModel staged_;
  std::vector<const PairedLayer*> layers_;
  std::vector<Runnable> twins_;
  Runnable quantized_;
  std::size_t together_ = 1;
};

/// Names the cause of most of a layer's own error, and the cheapest flag that removes it.
void diagnose(LayerAnalysis& layer, const PairedLayer& paired, const Measures& measures) {
  const InputErrors& inputs = measures.inputs;
  std::string setting;
  if (measures.weights.noise > measures.own.noise / 2) {
    layer.cause = "weights";
    if (paired.has_4_bits) setting = "int8";
  } else if (inputs.clipping_noise > inputs.rounding_noise) {
    layer.cause = "clipping";
    // The widest range is no help if the rounding error that it brings is as large.
    const double widened = inputs.rounding_noise * inputs.used_range * inputs.used_range;
    if (widened < (inputs.clipping_noise + inputs.rounding_noise) / 2 || inputs.used_range > 1 / kPoorlyUsedRange)
      setting = "minmax";
  } else if (inputs.used_range < kPoorlyUsedRange) {
    layer.cause = "rounding";
    setting = "mse";
  } else {
    layer.cause = layer.outlier_channels.empty() ? "rounding" : "outliers";
  }
  if (layer.op == "QuantizeLinear") return;  // The target demands that pair on an output.
  layer.remedy = setting.empty() ? "--keep-float " + shell_word(layer.name)
                                 : "--override " + shell_word(layer.name + "=" + setting);
}

LayerAnalysis describe(const PairedLayer& paired, const Measures& measures) {
  LayerAnalysis layer{.name = paired.name,
                      .op = paired.op,
                      .own_sqnr_db = measures.own.sqnr_db(),
                      .own_cosine = measures.own.cosine(),
                      .weights_sqnr_db = measures.weights.sqnr_db(),
                      .total_sqnr_db = measures.total.sqnr_db(),
                      .total_cosine = measures.total.cosine(),
                      .clipped_share = measures.inputs.clipped / std::max(measures.inputs.values, 1.0),
                      .outlier_channels = measures.inputs.outlier_channels()};
  diagnose(layer, paired, measures);
  return layer;
}

std::vector<LayerEffect> effects_of(std::span<const Measures> layers, std::size_t together) {
  std::vector<LayerEffect> effects;
  double harm = 0;
  for (std::size_t first = 0; first < layers.size(); first += together) {
    const auto neighbours = layers.subspan(first, std::min(together, layers.size() - first));
    const Comparison& joint = neighbours.back().effect;
    std::vector<Similarity> own(neighbours.size());
    std::ranges::transform(neighbours, own.begin(), &Measures::own);
    for (const double share : shares_of_effect(own))
      effects.push_back({joint.worst_sqnr_db() - 10 * std::log10(share), share * joint.loss()});
    harm += joint.loss();
  }
  for (LayerEffect& effect : effects) effect.share = harm > 0 ? effect.share / harm : 0;
  return effects;
}

}  // namespace

Analysis measure_layer_errors(const PairedModels& models, const Testbed& testbed, std::span<const Batch> batches,
                              std::int64_t effect_batches) {
  const Probe probe(models, testbed, effect_batches > 0);
  const std::vector<std::vector<Measures>> by_batch = probe.measure(batches, effect_batches);

  Analysis analysis{.notes = models.notes};
  std::vector<Measures> totals(probe.layers().size());
  for (std::int64_t batch = 0; batch < std::ssize(batches); ++batch) {
    for (std::size_t layer = 0; layer < totals.size(); ++layer) totals[layer].merge(by_batch[batch][layer]);
    analysis.samples += std::ssize(batches[batch].samples);
    if (batch < effect_batches) analysis.effect_samples = analysis.samples;
  }
  const std::vector<LayerEffect> effects = effects_of(totals, probe.together());
  for (std::size_t number = 0; number < totals.size(); ++number) {
    LayerAnalysis& layer = analysis.layers.emplace_back(describe(*probe.layers()[number], totals[number]));
    if (effect_batches > 0) layer.effect = effects[number];
  }
  if (effect_batches > 0 && probe.together() > 1) {
    analysis.notes.push_back(formatted(
        "With so many layers, effects were measured for {} neighbours at once, and divided by their own errors.",
        probe.together()));
  }
  std::ranges::stable_sort(analysis.layers, {}, [](const LayerAnalysis& layer) {
    return std::pair(layer.effect ? -layer.effect->share : 0, layer.own_sqnr_db);
  });
  if (const std::int64_t missing = std::ssize(models.layers) - std::ssize(totals); missing > 0) {
    analysis.notes.push_back(formatted("Left out {} beside tensors of unknown type, where the model cannot be cut.",
                                       counted(missing, "layer")));
  }
  return analysis;
}

}  // namespace octile
