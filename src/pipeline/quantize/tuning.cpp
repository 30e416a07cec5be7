// The stage of the quantize job that times INT8 against float on a device, and keeps what is faster.

#include <algorithm>
#include <array>
#include <memory>
#include <set>

#include "analysis/speed.h"
#include "core/collective.h"
#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "engine/devices.h"
#include "pipeline/quantize/precisions.h"
#include "pipeline/quantize/stages.h"
#include "pipeline/samples.h"
#include "quant/model/layers.h"

namespace octile {
namespace {

using Names = std::set<std::string>;

/// A change must save this share of the time, or it may be only noise.
constexpr double kLeastGain = 0.02;
/// Layers are tried in float together if they take at least so many times as long in INT8. The last is under 1, because
/// float layers in a row also save each other's conversions.
constexpr std::array kSlowdowns{1.3, 1.0, 0.8};
constexpr std::size_t kMostSingleTrials = 4;

EngineOptions tuned_engine(const Request& request) {
  EngineOptions engine = request.options.engine;
  engine.device = request.options.tune_for;
  return engine;
}

/// Those that are in INT8 now.
Names int8_layers(const Candidate& candidate) {
  Names layers;
  for (const Node& node : candidate.basis->model.graph.nodes) {
    if (is_layer(node)) layers.insert(node.name);
  }
  Names int8;
  for (const LayerPlan& layer : candidate.plan.layers) {
    if (layer.is_on_grids() && layers.contains(layer.name)) int8.insert(layer.name);
  }
  return int8;
}

class Tuner {
 public:
  Tuner(const Request& request, const Workbench& bench, const Candidate& start)
      : bench_(bench),
        engine_(tuned_engine(request)),
        feed_(example_feed(request.options.data, bench.original, request.options.batch)),
        floats_(open_float_engines(bench.measurable, engine_, feed_)),
        layers_(int8_layers(start)) {
    engine_.float_precision = floats_.back().session.options().float_precision;
    all_int8_ = open(start);
    int8_kernels_ = all_int8_->inspect(feed_);
  }

  [[nodiscard]] const EngineOptions& engine() const { return engine_; }

  /// Profiles only suggest which layers to try. Each trial is timed as a whole model, with its conversions.
  Candidate spare_slow_layers(Candidate candidate) {
    const std::map<std::string, double> int8_ms = time_by_layer(int8_kernels_, layers_);
    std::map<std::string, double> float_ms = time_by_layer(floats_.back().session.inspect(feed_), layers_);
    std::vector<std::string> suspects;
    for (const auto& [layer, ms] : int8_ms) {
      if (ms > kSlowdowns.back() * float_ms[layer] && !candidate.choices.int8_nodes.contains(layer))
        suspects.push_back(layer);
    }
    best_ = all_int8_;
    for (const double slowdown : kSlowdowns) {
      Names group;
      for (const std::string& layer : suspects) {
        if (int8_ms.at(layer) > slowdown * float_ms[layer]) group.insert(layer);
      }
      candidate = try_in_float(std::move(candidate), group);
    }
    std::ranges::sort(suspects, {}, [&](const std::string& layer) { return float_ms[layer] - int8_ms.at(layer); });
    std::erase_if(suspects, [&](const std::string& layer) { return spared_.contains(layer); });
    suspects.resize(std::min(suspects.size(), kMostSingleTrials));
    for (const std::string& layer : suspects) candidate = try_in_float(std::move(candidate), {layer});
    return candidate;
  }

  /// Times the candidate against the float engines, and gives up all of its INT8 layers unless it is faster.
  Candidate settle(Candidate candidate) {
    const std::shared_ptr<Session> chosen = int8_layers(candidate) == layers_ ? all_int8_ : open(candidate);
    std::vector<Session*> sessions;
    sessions.reserve(floats_.size() + 2);
    for (FloatEngine& engine : floats_) sessions.push_back(&engine.session);
    sessions.push_back(all_int8_.get());
    if (chosen != all_int8_) sessions.push_back(chosen.get());
    const std::vector<double> times = race(sessions, feed_);
    const auto fastest = std::min_element(times.begin(), times.begin() + std::ssize(floats_));
    const FloatEngine& rival = floats_[fastest - times.begin()];

    TuningResult result{chosen->device_description(), rival.name, *fastest, times[floats_.size()], times.back()};
    const bool pays = result.chosen_ms < (1 - kLeastGain) * result.float_ms;
    const bool is_forced = !candidate.choices.int8_nodes.empty();
    if (pays || is_forced) {
      if (chosen->on_gpu()) result.flags = floats_.back().flags;
      result.summary = pays ? gain_text(result) : loss_text(result) + " It is kept because a rule asks for INT8.";
    } else {
      result.summary = loss_text(result) + " The model is written in float.";
      result.chosen_ms = result.float_ms;
      result.flags = rival.flags;
      candidate = in_float(candidate, layers_, "INT8 does not make this model faster on " + result.device);
    }
    if (!result.flags.empty()) result.summary += formatted(" Run it with {}.", result.flags);
    candidate.tuning = std::move(result);
    return candidate;
  }

 private:
  [[nodiscard]] std::shared_ptr<Session> open(const Candidate& candidate) const {
    return std::make_shared<Session>(quantized_model(bench_, candidate, bench_.measurable), engine_);
  }

  [[nodiscard]] Candidate in_float(const Candidate& candidate, const Names& layers, const std::string& reason) const {
    std::map<std::string, std::string> nodes;
    for (const std::string& layer : layers) nodes[layer] = reason;
    return with_float_nodes(bench_, candidate, nodes);
  }

  Candidate try_in_float(Candidate candidate, Names layers) {
    std::erase_if(layers, [&](const std::string& layer) { return spared_.contains(layer); });
    if (layers.empty() || layers.size() + spared_.size() == layers_.size() || !tried_.insert(layers).second)
      return candidate;
    Candidate proposed =
        in_float(candidate, layers, "with its conversions it is slower in INT8 on " + best_->device_description());
    std::shared_ptr<Session> trial = open(proposed);
    const std::vector<double> times = race({best_.get(), trial.get()}, feed_);
    note("With {} in float: {:.4g} ms against {:.4g} ms", counted(std::ssize(layers), "more layer"), times[1],
         times[0]);
    if (times[1] >= (1 - kLeastGain) * times[0]) return candidate;
    best_ = std::move(trial);
    spared_.merge(layers);
    return proposed;
  }

  [[nodiscard]] std::string gain_text(const TuningResult& result) const {
    std::string gain = formatted("INT8 pays on {}: {:.3g} ms against {:.3g} ms for {}.", result.device,
                                 result.chosen_ms, result.float_ms, result.float_engine);
    if (spared_.empty()) return gain;
    return formatted("{} Keeping {} in float for speed helped: with all in INT8 it takes {:.3g} ms.", gain,
                     counted(std::ssize(spared_), "layer"), result.int8_ms);
  }

  /// Says where the time of the INT8 model goes.
  [[nodiscard]] std::string loss_text(const TuningResult& result) const {
    double multiplying = 0;
    for (const LayerReport& kernel : int8_kernels_)
      multiplying += has_8_bits(kernel.precision) && kernel.multiply_adds > 0 ? kernel.ms : 0;
    const double percent = 100 / total_ms(int8_kernels_);
    const double converting = percent * conversion_ms(int8_kernels_);
    multiplying *= percent;
    const char* cause = result.int8_ms < (1 - kLeastGain) * result.float_ms
                            ? "the float layers of the budget use up the gain"
                        : multiplying < 50 ? "too little of the work is in layers that INT8 can speed up"
                                           : "its layers are too thin or too small to gain from INT8";
    return formatted(
        "INT8 does not pay on {}: {:.3g} ms against {:.3g} ms for {}, because {}. INT8 layers take {:.0f}% of the "
        "time, conversions {:.0f}% and other work {:.0f}%.",
        result.device, result.chosen_ms, result.float_ms, result.float_engine, cause, multiplying, converting,
        std::max(100 - multiplying - converting, 0.0));
  }

  const Workbench& bench_;
  EngineOptions engine_;
  TensorMap feed_;
  std::vector<FloatEngine> floats_;
  Names layers_;
  std::shared_ptr<Session> all_int8_;
  std::vector<LayerReport> int8_kernels_;
  std::shared_ptr<Session> best_;
  Names spared_;
  std::set<Names> tried_;
};

}  // namespace

void require_tunable(const Request& request, const Workbench& bench) {
  if (bench.target.name != QuantizeOptions().target) {
    fail_input("Cannot tune for the target '{}': only Octile's own engine can be timed. Drop --tune-for or --target.",
               bench.target.name);
  }
  open_backend(tuned_engine(request));
  example_feed(request.options.data, bench.original, request.options.batch);
}

Candidate meet_users_goals(const Request& request, const Workbench& bench, Candidate candidate) {
  if (!is_first_rank()) return candidate;
  const auto within_budget = [&](Candidate chosen, const EngineOptions& engine) {
    return request.options.budget ? meet_budget(request, bench, engine, chosen) : chosen;
  };
  if (request.options.tune_for.empty() || int8_layers(candidate).empty())
    return within_budget(std::move(candidate), request.options.engine);
  Tuner tuner(request, bench, candidate);
  candidate = tuner.settle(within_budget(tuner.spare_slow_layers(std::move(candidate)), tuner.engine()));
  // The budget's figure must be that of the model that is written.
  return int8_layers(candidate).empty() ? within_budget(std::move(candidate), tuner.engine()) : candidate;
}

}  // namespace octile
