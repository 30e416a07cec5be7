#include "analysis/speed.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <utility>

#include "core/error.h"
#include "engine/devices.h"

namespace octile {
namespace {

constexpr int kFewestRounds = 2;
constexpr int kMostRounds = 9;
constexpr double kRoundSeconds = 0.01;
constexpr std::chrono::seconds kLongestRace{3};
constexpr std::chrono::milliseconds kLongestReportRace{500};

/// Goes through `feeds` until `seconds` have passed, and at least once.
double mean_ms(const RunModel& run, std::span<const TensorMap> feeds, double seconds) {
  const auto start = std::chrono::steady_clock::now();
  for (std::size_t runs = feeds.size();; runs += feeds.size()) {
    std::ranges::for_each(feeds, std::cref(run));
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    if (taken.count() >= seconds) return 1000 * taken.count() / static_cast<double>(runs);
  }
}

}  // namespace

std::vector<FloatEngine> open_float_engines(const Model& model, const EngineOptions& options, const TensorMap& feed) {
  std::vector<FloatEngine> engines;
  const auto add = [&](const char* name, const char* flags, FloatPrecision precision, bool allow_fallback) {
    EngineOptions chosen = options;
    chosen.float_precision = precision;
    chosen.allow_fallback = allow_fallback;
    Session session(model, chosen);
    session.run(feed);
    engines.push_back({name, flags, std::move(session)});
  };
  if (!open_backend(options)->uses_host_memory()) {
    if (options.float_precision != FloatPrecision::Fp16) add("FP32", "", FloatPrecision::Fp32, true);
    if (options.float_precision != FloatPrecision::Fp32) add("FP16", "--float fp16", FloatPrecision::Fp16, true);
    return engines;
  }
  add("FP32 in ONNX Runtime", "", FloatPrecision::Fp32, true);
  try {
    add("FP32 in Octile's kernels", "--strict", FloatPrecision::Fp32, false);
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::BadInput) throw;  // Otherwise some node has no kernel.
  }
  return engines;
}

std::vector<double> race(const std::vector<Session*>& sessions, const TensorMap& feed) {
  std::vector<double> times(sessions.size(), std::numeric_limits<double>::infinity());
  const auto end = std::chrono::steady_clock::now() + kLongestRace;
  for (int round = 0; round < kFewestRounds || (round < kMostRounds && std::chrono::steady_clock::now() < end);
       ++round) {
    for (std::size_t i = 0; i < sessions.size(); ++i)
      times[i] = std::min(times[i], sessions[i]->bench(feed, kRoundSeconds).median_ms);
  }
  return times;
}

bool have_same_shapes(const TensorMap& first, const TensorMap& second) {
  return std::ranges::equal(first, second,
                            [](const auto& a, const auto& b) { return a.second.shape() == b.second.shape(); });
}

std::vector<SampleTime> time_on_samples(const std::vector<RunModel>& runs, std::span<const TensorMap> feeds) {
  const std::span seen = feeds.first((feeds.size() + 1) / 2);
  const std::span timed = feeds.last((feeds.size() + 1) / 2);
  const bool has_new_shapes = std::ranges::any_of(timed, [&](const TensorMap& feed) {
    return std::ranges::none_of(seen, std::bind_front(have_same_shapes, std::cref(feed)));
  });
  std::vector<SampleTime> times;
  for (const RunModel& run : runs) {
    mean_ms(run, seen, 0);
    const double ms = mean_ms(run, timed, 0);
    times.push_back({ms, ms});
  }
  const auto end = std::chrono::steady_clock::now() + kLongestReportRace;
  for (int round = 0; round == 0 || (round < kMostRounds && std::chrono::steady_clock::now() < end); ++round) {
    for (std::size_t i = 0; i < runs.size(); ++i) {
      times[i].warm_ms = std::min(times[i].warm_ms, mean_ms(runs[i], timed, kRoundSeconds / 4));
      if (!has_new_shapes) times[i].ms = times[i].warm_ms;
    }
  }
  return times;
}

std::vector<TimedSpan> timed_spans(const std::vector<LayerReport>& kernels) {
  std::vector<TimedSpan> spans;
  for (std::size_t i = 0; i < kernels.size(); ++i) {
    if (i == 0 || !kernels[i].fallback || !kernels[i - 1].fallback) spans.push_back({.first = i});
    ++spans.back().count;
    spans.back().ms += kernels[i].ms;
  }
  return spans;
}

bool is_timed_alone(const std::vector<LayerReport>& kernels, std::size_t position) {
  const auto falls_back = [&](std::size_t i) { return i < kernels.size() && kernels[i].fallback; };
  return !falls_back(position) || !(falls_back(position - 1) || falls_back(position + 1));
}

std::map<std::string, double> time_by_layer(const std::vector<LayerReport>& kernels,
                                            const std::set<std::string>& layers) {
  std::map<std::string, double> times;
  std::vector<std::string> current;
  double waiting = 0;
  for (const LayerReport& kernel : kernels) {
    std::vector<std::string> own = kernel.nodes;
    std::erase_if(own, [&](const std::string& node) { return !layers.contains(node); });
    if (own.empty() && (current.empty() || (kernel.converts && has_8_bits(kernel.output_precision)))) {
      waiting += kernel.ms;
      continue;
    }
    const double ms = own.empty() ? kernel.ms : kernel.ms + std::exchange(waiting, 0);
    if (!own.empty()) current = std::move(own);
    for (const std::string& layer : current) times[layer] += ms / static_cast<double>(current.size());
  }
  return times;
}

double total_ms(const std::vector<LayerReport>& kernels) {
  double ms = 0;
  for (const LayerReport& kernel : kernels) ms += kernel.ms;
  return ms;
}

double conversion_ms(const std::vector<LayerReport>& kernels) {
  double ms = 0;
  for (const TimedSpan& span : timed_spans(kernels))
    ms += span.count == 1 && kernels[span.first].converts ? span.ms : 0;
  return ms;
}

}  // namespace octile
