#include "quant/measuring/stream.h"

#include <algorithm>

#include "core/metrics.h"
#include "core/tensors.h"

namespace octile {
namespace {

/// A state forgets older errors than these, and longer lead-ins would cost more than calibration does.
constexpr std::int64_t kLeadInSteps = 64;
constexpr std::size_t kStepsToTell = 8;

/// Another runtime, or one in FP16, may have recorded the state.
bool is_handed_on(const Tensor& output, const Tensor& input) {
  constexpr double kSameDb = 55;
  if (output.shape() != input.shape() || output.type() != input.type() || !is_float(input.type())) return false;
  Similarity similarity;
  similarity.add(output, input);
  return similarity.power() > 0 && similarity.sqnr_db() > kSameDb;
}

std::map<std::string, std::string> find_states(const Dataset& dataset, std::span<const std::int64_t> positions,
                                               std::span<const TensorMap> results) {
  std::map<std::pair<std::string, std::string>, std::size_t> counts;
  const std::size_t steps = std::min(positions.size(), kStepsToTell);
  for (std::size_t i = 0; i < steps; ++i) {
    if (positions[i] + 1 == dataset.size) continue;
    for (const auto& [input, fed] : dataset.read(positions[i] + 1).feed) {
      for (const auto& [output, given] : results[i]) counts[{input, output}] += is_handed_on(given, fed) ? 1 : 0;
    }
  }
  std::map<std::string, std::string> states;
  for (const auto& [link, count] : counts) {
    if (2 * count >= steps) states.insert(link);
  }
  return states;
}

}  // namespace

std::optional<Stream> find_stream(const Runnable& float_model, const Dataset& dataset,
                                  std::span<const std::int64_t> positions, std::span<const TensorMap> results) {
  Stream stream{dataset, find_states(dataset, positions, results)};
  if (stream.states.empty()) return std::nullopt;
  std::map<std::int64_t, std::int64_t> numbers;
  for (const std::int64_t position : positions) numbers.emplace(position, std::ssize(numbers));
  TensorMap last;
  std::int64_t next = 0;
  for (const auto& [measured, number] : numbers) {
    for (next = std::max(next, measured - kLeadInSteps); next <= measured; ++next) {
      // The samples may hold several recordings, each of which starts afresh.
      const TensorMap feed = dataset.read(next).feed;
      const bool continues = !last.empty() && std::ranges::any_of(stream.states, [&](const auto& state) {
        return is_handed_on(last.at(state.second), feed.at(state.first));
      });
      stream.steps.push_back({next, continues, next == measured ? number : -1});
      last = float_model(feed);
    }
  }
  return stream;
}

void run_stream(const Stream& stream, const Runnable& model,
                const std::function<void(std::int64_t, TensorMap)>& visit) {
  TensorMap last;
  for (const Stream::Step& step : stream.steps) {
    TensorMap feed = stream.dataset.read(step.position).feed;
    for (const auto& [input, output] : stream.states) {
      if (step.continues) feed[input] = last.at(output);
    }
    last = model(feed);
    if (step.measured >= 0) visit(step.measured, last);
  }
}

}  // namespace octile
