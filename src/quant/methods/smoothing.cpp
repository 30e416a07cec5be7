// A layer's error has three parts, and each is cheap to estimate for any factors:
//
//   rounding the input    each channel's step, squared, times the power of the weights that read it
//   rounding the weights  each filter's step, squared, times the power of the scaled input
//   clipping the input    the values of unseen samples that pass the grid's ends
//
// The last is what limits the strength. After a GELU a channel may be silent in all of calibration and still fire in
// use, so the room that an outlier leaves to the others is not all waste.

#include "quant/methods/smoothing.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <string_view>

#include "core/parallel.h"
#include "core/progress.h"
#include "graph/edit.h"
#include "graph/recurrent.h"
#include "quant/model/layers.h"
#include "quant/model/preparation.h"
#include "quant/statistics/sample_sets.h"

namespace octile {
namespace {

constexpr double kWorthFolding = 1.25;  // 1 dB.
constexpr double kWorthAMul = 2.5;      // 4 dB.
constexpr double kWorthTheRisk = 1.07;  // A bolder trial must gain 0.3 dB.

double square(double value) { return value * value; }

/// One choice of factors.
struct Trial {
  std::vector<float> factors;
  QuantGrid grid;
};

/// A channel gets (widest / its peak) ^ strength, but no more than the channel at the quantile `floor` of the peaks.
std::vector<float> factors_for(const std::vector<float>& peaks, float strength, float floor) {
  constexpr float kNarrowest = 1.0F / 1024;
  std::vector<float> sorted = peaks;
  std::ranges::sort(sorted);
  const auto position = static_cast<std::size_t>(floor * static_cast<float>(sorted.size() - 1));
  const float least = std::max(sorted[position], sorted.back() * kNarrowest);
  std::vector<float> factors(peaks.size());
  std::ranges::transform(peaks, factors.begin(),
                         [&](float peak) { return std::pow(sorted.back() / std::max(peak, least), strength); });
  return factors;
}

/// No smoothing first, then from the most cautious to the boldest.
std::vector<Trial> trials_for(const Histogram& seen, ActivationFormat format) {
  std::vector<float> peaks(seen.channel_max.size());
  std::ranges::transform(seen.channel_min, seen.channel_max, peaks.begin(),
                         [](float low, float high) { return std::max({-low, high, 0.0F}); });
  std::vector<Trial> trials{{std::vector<float>(peaks.size(), 1)}};
  for (const float floor : {0.9F, 0.5F, 0.1F}) {
    for (const float strength : {0.3F, 0.5F, 0.65F, 0.8F, 0.95F})
      trials.push_back({factors_for(peaks, strength, floor)});
  }
  for (Trial& trial : trials) {
    Range range;
    for (std::size_t channel = 0; channel < peaks.size(); ++channel) {
      range.low = std::min(range.low, seen.channel_min[channel] * trial.factors[channel]);
      range.high = std::max(range.high, seen.channel_max[channel] * trial.factors[channel]);
    }
    trial.grid = grid_for(range, format);
  }
  return trials;
}

/// Sums over the values of one channel.
struct Activity {
  double non_zero = 0;
  double power = 0;
  std::vector<double> clipping;  ///< The squared error in each trial, before scaling; empty if there is none.

  void add(float value) {
    non_zero += value != 0 ? 1 : 0;
    power += square(value);
  }

  void add_excess(float value, std::size_t channel, const std::vector<Trial>& trials) {
    clipping.resize(trials.size());
    for (std::size_t number = 0; number < trials.size(); ++number) {
      const float factor = trials[number].factors[channel];
      const Range limits = range_of(trials[number].grid);
      clipping[number] += square(value - std::clamp(value, limits.low / factor, limits.high / factor));
    }
  }

  void merge(const Activity& other) {
    non_zero += other.non_zero;
    power += other.power;
    clipping.resize(std::max(clipping.size(), other.clipping.size()));
    for (std::size_t number = 0; number < other.clipping.size(); ++number) clipping[number] += other.clipping[number];
  }
};

struct Study {
  const SmoothingSite* site = nullptr;
  const Histogram* seen = nullptr;
  bool channels_last = false;
  std::vector<Trial> trials;
  std::vector<Activity> channels;
};

std::vector<Activity> activity_in(const Tensor& tensor, const Study& study) {
  std::vector<Activity> channels(study.channels.size());
  const std::span<const float> values = tensor.values<float>();
  const int axis = study.channels_last ? static_cast<int>(tensor.shape().size()) - 1 : 1;
  for_each_run(tensor.shape(), axis, [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
    for (const float value : values.subspan(first, count)) {
      if (!std::isfinite(value)) continue;
      channels[channel].add(value);
      if (value < study.seen->channel_min[channel] || value > study.seen->channel_max[channel])
        channels[channel].add_excess(value, channel, study.trials);
    }
  });
  return channels;
}

void observe(const Testbed& testbed, std::span<const Batch> batches, const Model& model, std::vector<Study>& studies) {
  std::vector<std::string> tensors(studies.size());
  std::ranges::transform(studies, tensors.begin(), [](const Study& study) { return study.site->tensor; });
  const Runnable run = open_exact(testbed, with_outputs(model, tensors));
  std::vector<std::vector<std::vector<Activity>>> results(batches.size());
  Progress progress("Smoothing", std::ssize(batches));
  for_each_in_parallel(std::ssize(batches), testbed.threads, [&](std::int64_t batch, int) {
    const TensorMap values = run(batches[batch].feed);
    for (const Study& study : studies) {
      const std::string mask = study.channels_last ? testbed.pad_mask : "";
      results[batch].push_back(activity_in(counted_part(values.at(study.site->tensor), batches[batch], mask), study));
    }
    progress.advance();
  });
  for (const auto& of_batch : results) {
    for (std::size_t i = 0; i < studies.size(); ++i) {
      for (std::size_t channel = 0; channel < of_batch[i].size(); ++channel)
        studies[i].channels[channel].merge(of_batch[i][channel]);
    }
  }
}

/// What the estimates need of a layer's weights.
class ReaderWeights {
 public:
  ReaderWeights(const Graph& graph, const LaneConstant& reader) : groups_(reader.groups), power_(reader.lanes.size()) {
    const Tensor& stored = *constant_input(graph, graph.nodes[reader.node], reader.input);
    // The directions and gates of a recurrent layer are just more filters.
    const Shape& given = stored.shape();
    const Shape shape = reader.axis == 2 ? Shape{given[0] * given[1], given[2]} : given;
    filters_ = shape[reader.axis == 0 ? 1 : 0] / groups_;
    taps_ = stored.size() / (shape[0] * shape[1]);
    peaks_.resize(power_.size() * filters_);
    const float* weight = stored.values<float>().data();
    for (std::int64_t row = 0; row < shape[0]; ++row) {
      for (std::int64_t column = 0; column < shape[1]; ++column) {
        const std::int64_t channel = reader.axis == 0 ? row : row / filters_ * shape[1] + column;
        float& peak = peaks_[channel * filters_ + (reader.axis == 0 ? column : row % filters_)];
        for (std::int64_t tap = 0; tap < taps_; ++tap, ++weight) {
          peak = std::max(peak, std::abs(*weight));
          power_[channel] += square(*weight);
        }
      }
    }
  }

  [[nodiscard]] double input_error(const Study& study, std::size_t number, double clipping_weight) const {
    const Trial& trial = study.trials[number];
    double error = 0;
    for (std::size_t channel = 0; channel < power_.size(); ++channel) {
      const Activity& activity = study.channels[channel];
      const double rounding = activity.non_zero * square(trial.grid.scale / trial.factors[channel]) / 12;
      const double clipping = activity.clipping.empty() ? 0 : activity.clipping[number];
      error += (std::min(rounding, activity.power) + clipping_weight * clipping) * power_[channel];
    }
    return error;
  }

  [[nodiscard]] double weight_error(const Study& study, const Trial& trial, int limit) const {
    const std::int64_t in_group = std::ssize(power_) / groups_;
    double error = 0;
    for (std::int64_t first = 0; first < std::ssize(power_); first += in_group) {
      std::vector<float> widest(filters_);
      double input_power = 0;
      for (std::int64_t channel = first; channel < first + in_group; ++channel) {
        const float inverse = 1 / trial.factors[channel];
        const float* const peaks = &peaks_[channel * filters_];
        for (std::int64_t filter = 0; filter < filters_; ++filter)
          widest[filter] = std::max(widest[filter], peaks[filter] * inverse);
        input_power += study.channels[channel].power * square(trial.factors[channel]);
      }
      for (const double peak : widest) error += square(peak / limit) / 12 * input_power * static_cast<double>(taps_);
    }
    return error;
  }

 private:
  std::int64_t groups_;
  std::int64_t filters_ = 0;  ///< In one group.
  std::int64_t taps_ = 0;
  std::vector<double> power_;  ///< By input channel.
  std::vector<float> peaks_;   ///< By input channel and filter of its group.
};

/// 0 if no trial is worth its cost.
std::size_t best_trial(const Graph& graph, const Study& study, double clipping_weight, int weight_limit) {
  std::vector<double> errors(study.trials.size());
  for (const LaneConstant& constant : study.site->readers) {
    const ReaderWeights reader(graph, constant);
    for (std::size_t number = 0; number < errors.size(); ++number) {
      errors[number] += reader.input_error(study, number, clipping_weight) +
                        reader.weight_error(study, study.trials[number], weight_limit);
    }
  }
  std::size_t best = 0;
  for (std::size_t number = 1; number < errors.size(); ++number) {
    if (errors[number] * kWorthTheRisk < errors[best]) best = number;
  }
  return errors[best] * (study.site->folds ? kWorthFolding : kWorthAMul) < errors[0] ? best : 0;
}

enum class Reach : std::uint8_t {
  None,    ///< No constant can scale the tensor.
  Own,     ///< Its lanes are all free and lead to its readers alone.
  Shared,  ///< Anything between, which is left to equalization.
};

/// By lane: the tensors in which layers read it, and "" if a convolution has a part in it.
using LaneEnds = std::vector<std::set<std::string_view>>;

LaneEnds ends_of(const Graph& graph, const Lanes& lanes) {
  LaneEnds ends(lanes.fixed.size());
  for (const LaneConstant& constant : lanes.constants) {
    const Node& node = graph.nodes[constant.node];
    if (!node.is("Conv") && constant.role != LaneConstant::Role::Reads) continue;
    for (const int lane : constant.lanes) ends[lane].insert(node.is("Conv") ? std::string_view() : node.inputs[0]);
  }
  return ends;
}

Reach reach_of(const Lanes& lanes, const LaneEnds& ends, const std::string& tensor) {
  const auto found = lanes.tensors.find(tensor);
  if (found == lanes.tensors.end()) return Reach::None;
  const std::set<int> own(found->second.begin(), found->second.end());
  const auto fixed = std::ranges::count_if(own, [&](int lane) { return lanes.fixed[lane]; });
  if (fixed == std::ssize(own)) return Reach::None;
  const auto ends_elsewhere = [&](int lane) { return ends[lane].size() > ends[lane].count(tensor); };
  const bool shared = fixed > 0 || own.size() < found->second.size() || std::ranges::any_of(own, ends_elsewhere);
  return shared ? Reach::Shared : Reach::Own;
}

}  // namespace

std::vector<SmoothingSite> find_smoothing_sites(const Model& model, const Target& target, const Choices& choices) {
  if (!target.weights.per_channel) return {};
  const Graph& graph = model.graph;
  const GraphIndex index(graph);
  const Lanes lanes = trace_lanes(model);
  const LaneEnds ends = ends_of(graph, lanes);
  const Placement placement = place_chosen(graph, target, choices);
  const auto is_int8 = [&](int position) { return !placement.nodes[position].quantized_inputs.empty(); };

  // A Mul is of use only on values that are not rounded yet, and that nothing else wants in 8 bits.
  const auto takes_a_mul = [&](const SmoothingSite& site) {
    const int producer = index.producer(site.tensor);
    const Node& reader = graph.nodes[site.readers[0].node];
    if (target.is_simulated || placement.for_all_readers.contains(site.tensor)) return false;
    // The moves before it would have to carry floats, which only a recurrence is slow enough to hide.
    if (producer >= 0 && placement.nodes[producer].moves_data && !is_recurrent(reader)) return false;
    const std::span<const int> consumers = index.consumers(site.tensor);
    if (reader.is("Conv")) {
      return target.fuses_channel_gains && producer >= 0 && (!is_int8(producer) || is_layer(graph.nodes[producer])) &&
             consumers.size() == site.readers.size();
    }
    return std::ranges::all_of(consumers, [&](int consumer) {
      return !is_int8(consumer) || std::ranges::count(site.readers, consumer, &LaneConstant::node) > 0;
    });
  };

  std::vector<SmoothingSite> sites;
  for (const std::string& tensor : quantized_tensors(graph, placement)) {
    SmoothingSite site{tensor, channel_readers(graph, index, tensor)};
    if (std::ranges::none_of(site.readers, is_int8, &LaneConstant::node)) continue;
    const Reach reach = reach_of(lanes, ends, tensor);
    site.folds = reach == Reach::Own;
    if (site.folds || (reach == Reach::None && takes_a_mul(site))) sites.push_back(std::move(site));
  }
  return sites;
}

std::vector<Equalization> plan_smoothing(const Testbed& testbed, std::span<const Batch> unseen, const Model& model,
                                         const std::vector<SmoothingSite>& sites, const Statistics& statistics,
                                         const Target& target, const Choices& choices) {
  std::vector<Study> studies;
  for (const SmoothingSite& site : sites) {
    const auto seen = statistics.tensors.find(site.tensor);
    const std::size_t channels = site.readers[0].lanes.size();
    if (seen == statistics.tensors.end() || !has_range(seen->second) || seen->second.channel_max.size() != channels)
      continue;
    const auto pads = [&](int reader) { return pads_densely(model.graph, model.graph.nodes[reader]); };
    ActivationFormat format = target.activations;
    format.bits = choices.activation_bits;
    format.shifts_lopsided = choices.zero_points && std::ranges::none_of(site.readers, pads, &LaneConstant::node);
    studies.push_back({&site, &seen->second, !model.graph.nodes[site.readers[0].node].is("Conv"),
                       trials_for(seen->second, format), std::vector<Activity>(channels)});
  }
  if (studies.empty()) return {};
  observe(testbed, unseen, model, studies);

  const int weight_limit = std::min(target.weights.limit, (1 << (choices.weight_bits - 1)) - 1);
  std::vector<std::size_t> best(studies.size());
  for_each_in_parallel(std::ssize(studies), testbed.threads, [&](std::int64_t i, int) {
    best[i] = best_trial(model.graph, studies[i], choices.calibrator.clipping_weight, weight_limit);
  });
  std::vector<Equalization> smoothings;
  for (std::size_t i = 0; i < studies.size(); ++i) {
    if (best[i] > 0) smoothings.push_back({studies[i].site->tensor, std::move(studies[i].trials[best[i]].factors)});
  }
  return smoothings;
}

}  // namespace octile
