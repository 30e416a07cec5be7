#include "quant/measuring/staged_model.h"

#include <algorithm>
#include <cmath>

#include "graph/parts.h"

namespace octile {

std::function<Tensor(const Tensor&)> change_between(const Tensor& exact, const Tensor& changed) {
  return [exact, changed](const Tensor& now) {
    const bool is_moved = now.data() != exact.data() && now.type() == DataType::Float32 &&
                          now.shape() == exact.shape() && now.shape() == changed.shape();
    if (!is_moved) return changed;
    Tensor sum = now.clone();
    const std::span<const float> from = exact.values<float>();
    const std::span<const float> to = changed.values<float>();
    for (std::size_t i = 0; float& value : sum.values<float>()) {
      if (std::isfinite(from[i])) value += to[i] - from[i];
      ++i;
    }
    return sum;
  };
}

std::size_t places_per_rerun(const Graph& graph, std::size_t places) {
  constexpr std::size_t kMostNodesRun = std::size_t{512} * 2048;
  constexpr std::size_t kNodesPerPlace = 4;  // A place ends a stage, which costs as much as a few small nodes.
  constexpr std::size_t kFewestReruns = 32;
  if (places == 0) return 1;
  const std::size_t reruns =
      std::max(kMostNodesRun / std::max(graph.nodes.size(), kNodesPerPlace * places), kFewestReruns);
  return (places + reruns - 1) / reruns;
}

std::vector<double> shares_of_effect(std::span<const Similarity> own) {
  std::vector<double> shares;
  double total = 0;
  for (const Similarity& place : own)
    total += shares.emplace_back(std::pow(10.0, std::clamp(place.sqnr_db(), -99.0, 999.0) / -10));
  for (double& share : shares) share /= total;
  return shares;
}

StagedModel::StagedModel(const Model& model, const std::set<std::string>& tensors, const Testbed& testbed) {
  const Graph& graph = model.graph;
  for (const TensorSpec& tensor : testbed.pinned) pinned_.insert(tensor.name);
  for (const TensorSpec& input : graph.inputs) inputs_.push_back(input.name);
  exposed_.insert(inputs_.begin(), inputs_.end());
  for (const TensorSpec& output : graph.outputs) {
    if (const Tensor* constant = graph.constant(output.name)) constant_outputs_[output.name] = *constant;
  }

  const auto is_wanted = [&](const std::string& tensor) {
    return tensors.contains(tensor) || pinned_.contains(tensor);
  };
  const auto wants_cut = [&](int, int end) { return std::ranges::any_of(graph.nodes[end - 1].outputs, is_wanted); };
  const auto can_pass = [&](const std::string& tensor) { return graph.spec(tensor) || is_wanted(tensor); };
  for (const Model& part : cut_into_parts(model, wants_cut, can_pass)) {
    Stage& stage = stages_.emplace_back();
    for (const TensorSpec& input : part.graph.inputs) stage.inputs.push_back(input.name);
    for (const TensorSpec& output : part.graph.outputs) stage.outputs.push_back(output.name);
    exposed_.insert(stage.outputs.begin(), stage.outputs.end());
    stage.session = std::make_unique<OrtSession>(part, testbed.runtime);
  }
}

TensorMap StagedModel::run(const TensorMap& feed) const {
  TensorMap values = feed;
  values.insert(constant_outputs_.begin(), constant_outputs_.end());
  for (const Stage& stage : stages_) values.merge(stage.session->run(values));
  return values;
}

TensorMap StagedModel::rerun(TensorMap values, const Edits& edits) const {
  std::set<std::string> changed;
  const auto edit = [&](const std::vector<std::string>& tensors) {
    for (const std::string& tensor : tensors) {
      const auto found = edits.find(tensor);
      if (found == edits.end()) continue;
      values[tensor] = found->second(values.at(tensor));
      changed.insert(tensor);
    }
  };
  edit(inputs_);
  for (const Stage& stage : stages_) {
    if (std::ranges::any_of(stage.inputs, [&](const std::string& tensor) { return changed.contains(tensor); })) {
      for (auto& [tensor, value] : stage.session->run(values)) {
        if (pinned_.contains(tensor)) continue;
        values[tensor] = std::move(value);
        changed.insert(tensor);
      }
    }
    edit(stage.outputs);
  }
  return values;
}

}  // namespace octile
