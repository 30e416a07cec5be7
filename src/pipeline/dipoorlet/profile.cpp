#include "pipeline/dipoorlet/profile.h"

#include <algorithm>
#include <set>

#include "core/collective.h"
#include "core/metrics.h"
#include "core/progress.h"
#include "core/tensors.h"
#include "engine/session.h"
#include "graph/onnx_io.h"
#include "quant/model/preparation.h"

namespace octile {
namespace {

/// The cosine of so few values says little, so such outputs get one over all the samples.
constexpr std::int64_t kFewValues = 10;

struct Tally {
  Similarity pooled;
  double sum = 0;
  double least = 1;
  std::int64_t count = 0;
  std::int64_t most_values = 0;

  void add(const Tensor& reference, const Tensor& actual) {
    Similarity own;
    own.add(reference, actual);
    pooled.merge(own);
    sum += own.cosine();
    least = std::min(least, own.cosine());
    ++count;
    most_values = std::max(most_values, reference.size());
  }
};

std::vector<std::string> quantized_results(const Plan& plan, const Graph& graph) {
  std::set<std::string> quantized;
  for (const LayerPlan& layer : plan.layers) {
    if (layer.int8) quantized.insert(layer.name);
  }
  std::vector<std::string> tensors;
  for (const Node& node : graph.nodes) {
    if (quantized.contains(node.name) && !node.outputs[0].empty()) tensors.push_back(node.outputs[0]);
  }
  return tensors;
}

std::map<std::string, Tally> compare(const Workbench& bench, const Candidate& candidate,
                                     const std::set<std::string>& watched, const Dataset& samples) {
  const auto open = [&](Model model) {
    infer_shapes(model);
    return Session(with_outputs(std::move(model), {watched.begin(), watched.end()}), bench.gather.engine);
  };
  const Model& reference = candidate.basis->model;
  Session exact = open(reference);
  Session simulated = open(quantized_model(bench, candidate, bench.measurable));
  std::map<std::string, Tally> tallies;
  Progress progress("Profiling", samples.size);
  for_each_batch(samples, reference.graph.inputs, 1, bench.testbed.threads, [&](const Batch& batch) {
    const TensorMap actual = simulated.run(batch.feed);
    for (const auto& [name, values] : exact.run(batch.feed)) tallies[name].add(values, actual.at(name));
    progress.advance(std::ssize(batch.samples));
  });
  return tallies;
}

}  // namespace

std::vector<RankProfile> profile_ranks(const Workbench& bench, const Candidate& candidate) {
  const Model& reference = candidate.basis->model;
  const std::vector<std::string> layers = quantized_results(candidate.plan, reference.graph);
  const std::vector<std::string>& outputs = bench.testbed.judged;

  std::vector<float> own;  // The mean and the least of each layer, then of each output.
  if (const Dataset samples = own_share_of(bench.samples.value().dataset, reference.graph.inputs); samples.size > 0) {
    std::set<std::string> watched(layers.begin(), layers.end());
    watched.insert(outputs.begin(), outputs.end());
    const std::map<std::string, Tally> tallies = compare(bench, candidate, watched, samples);
    for (const auto* tensors : {&layers, &outputs}) {
      for (const std::string& tensor : *tensors) {
        const Tally& tally = tallies.at(tensor);
        const bool pools = tensors == &outputs && tally.most_values <= kFewValues;
        own.push_back(static_cast<float>(pools ? tally.pooled.cosine() : tally.sum / static_cast<double>(tally.count)));
        own.push_back(static_cast<float>(pools ? tally.pooled.cosine() : tally.least));
      }
    }
  }

  std::vector<RankProfile> profiles;
  for (const std::string& bytes :
       world().all_gather({reinterpret_cast<const char*>(own.data()), own.size() * sizeof(float)})) {
    std::vector<float> numbers(bytes.size() / sizeof(float));
    std::ranges::copy(bytes, reinterpret_cast<char*>(numbers.data()));
    RankProfile& profile = profiles.emplace_back();
    for (std::size_t i = 0; 2 * i < numbers.size(); ++i) {
      const bool is_layer = i < layers.size();
      (is_layer ? profile.layers : profile.outputs)
          .push_back({is_layer ? layers[i] : outputs.at(i - layers.size()), numbers[2 * i], numbers[2 * i + 1]});
    }
  }
  return profiles;
}

}  // namespace octile
