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

std::map<std::string, double> time_by_layer(const std::vector<LayerReport>& kernels,
                                            const std::set<std::string>& layers) {
  std::map<std::string, double> times;
  std::vector<std::string> current;
  double waiting = 0;
  for (const LayerReport& kernel : kernels) {
    std::vector<std::string> own = kernel.nodes;
    std::erase_if(own, [&](const std::string& node) { return !layers.contains(node); });
    if (own.empty() && (current.empty() || (kernel.converts && kernel.output_precision.ends_with("int8")))) {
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
  for (const LayerReport& kernel : kernels) ms += kernel.converts ? kernel.ms : 0;
  return ms;
}

}  // namespace octile
