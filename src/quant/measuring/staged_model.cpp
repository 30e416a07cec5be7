#include "quant/measuring/staged_model.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "core/parallel.h"
#include "core/progress.h"
#include "graph/parts.h"

namespace octile {
namespace {

/// `now`, moved as far as `edited` lies from `exact`.
Tensor with_edit(const Tensor& now, const Tensor& exact, const Tensor& edited) {
  if (now.type() != DataType::Float32 || now.shape() != exact.shape() || now.shape() != edited.shape()) return edited;
  Tensor sum = now.clone();
  const std::span<const float> from = exact.values<float>();
  const std::span<const float> to = edited.values<float>();
  for (std::size_t i = 0; float& value : sum.values<float>()) {
    if (std::isfinite(from[i])) value += to[i] - from[i];
    ++i;
  }
  return sum;
}

}  // namespace

std::size_t places_per_rerun(const Graph& graph, std::size_t places, std::size_t most_alone) {
  constexpr std::size_t kNodesPerPlace = 4;  // A place ends a stage, which costs as much as a few small nodes.
  constexpr std::size_t kFewestReruns = 32;
  if (places == 0) return 1;
  const std::size_t reruns = std::max(
      most_alone * most_alone * kNodesPerPlace / std::max(graph.nodes.size(), kNodesPerPlace * places), kFewestReruns);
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

StagedModel::StagedModel(const Model& model, const std::set<std::string>& tensors, const Testbed& testbed, bool reruns)
    : threads_(testbed.threads), gpu_(testbed.floats_on_gpu ? std::make_unique<std::mutex>() : nullptr) {
  const Graph& graph = model.graph;
  for (const TensorSpec& tensor : testbed.pinned) pinned_.insert(tensor.name);
  for (const TensorSpec& input : graph.inputs) inputs_.push_back(input.name);
  exposed_.insert(inputs_.begin(), inputs_.end());
  for (const TensorSpec& output : graph.outputs) {
    outputs_.insert(output.name);
    if (const Tensor* constant = graph.constant(output.name)) constant_outputs_[output.name] = *constant;
  }

  const auto is_wanted = [&](const std::string& tensor) {
    return tensors.contains(tensor) || pinned_.contains(tensor);
  };
  const auto wants_cut = [&](int, int end) { return std::ranges::any_of(graph.nodes[end - 1].outputs, is_wanted); };
  const auto can_pass = [&](const std::string& tensor) { return graph.spec(tensor) || is_wanted(tensor); };
  const std::vector<Model> parts = cut_into_parts(model, wants_cut, can_pass);
  stages_.resize(parts.size());
  for_each_in_parallel(std::ssize(parts), threads_,
                       [&](std::int64_t number, int) { stages_[number] = open_stage(parts[number], testbed); });
  std::set<std::string> needed = outputs_;
  int end = static_cast<int>(graph.nodes.size());
  for (std::size_t number = parts.size(); number-- > 0;) {
    Stage& stage = stages_[number];
    stage.end = std::exchange(end, end - static_cast<int>(parts[number].graph.nodes.size()));
    for (const std::string& input : stage.inputs) {
      if (needed.insert(input).second) stage.spent.push_back(input);
    }
    exposed_.insert(stage.outputs.begin(), stage.outputs.end());
  }
  if (reruns) join_stages(model, testbed);
}

StagedModel::Stage StagedModel::open_stage(const Model& part, const Testbed& testbed) {
  Stage stage;
  for (const TensorSpec& input : part.graph.inputs) stage.inputs.push_back(input.name);
  for (const TensorSpec& output : part.graph.outputs) stage.outputs.push_back(output.name);
  if (testbed.floats_on_gpu) {
    stage.on_gpu = std::make_unique<Session>(open_untuned(part, in_fp32(testbed.engine)));
  } else {
    stage.on_host = open_exact(testbed, part);
  }
  return stage;
}

void StagedModel::join_stages(const Model& model, const Testbed& testbed) {
  // Heavy layers gain little by it, and their weights would be held once more.
  constexpr std::size_t kMostWeightBytes = 1 << 27;
  std::size_t bytes = 0;
  for (const auto& [name, constant] : model.graph.constants) bytes += constant.byte_size();
  const auto length = static_cast<std::size_t>(std::sqrt(stages_.size()));
  if (bytes > kMostWeightBytes || length < 2) return;
  for (std::size_t first = length; first < stages_.size(); first += length) {
    const std::size_t end = std::min(first + length, stages_.size());
    std::vector<std::string> made;
    std::vector<std::string> spent;
    for (const Stage& stage : std::span(stages_).subspan(first, end - first)) {
      made.insert(made.end(), stage.outputs.begin(), stage.outputs.end());
      spent.insert(spent.end(), stage.spent.begin(), stage.spent.end());
    }
    if (std::ranges::any_of(made, [&](const std::string& tensor) { return pinned_.contains(tensor); })) continue;
    std::erase_if(made, [&](const std::string& tensor) { return std::ranges::count(spent, tensor) > 0; });
    Stage whole = open_stage(part_of(model, stages_[first - 1].end, stages_[end - 1].end, made), testbed);
    whole.spent = std::move(spent);
    strides_[first] = {std::move(whole), end};
  }
}

std::unique_lock<std::mutex> StagedModel::take_turn() const {
  return gpu_ ? std::unique_lock(*gpu_) : std::unique_lock<std::mutex>();
}

void StagedModel::run_stage(const Stage& stage, Relay& relay) {
  if (stage.on_gpu) return stage.on_gpu->relay(relay);
  relay.host.merge(stage.on_host(relay.host));
}

TensorMap StagedModel::run(const TensorMap& feed) const {
  const auto turn = take_turn();
  Relay relay{.host = feed};
  relay.host.insert(constant_outputs_.begin(), constant_outputs_.end());
  for (const Stage& stage : stages_) {
    run_stage(stage, relay);
    for (const std::string& tensor : stage.outputs) relay.on_host(tensor);
  }
  return std::move(relay.host);
}

TensorMap StagedModel::rerun(const TensorMap& values, const TensorMap& edits) const {
  const auto turn = take_turn();
  Relay relay;
  std::set<std::string> changed;
  const auto edit = [&](const std::vector<std::string>& tensors) {
    for (const std::string& tensor : tensors) {
      const auto found = edits.find(tensor);
      if (found == edits.end()) continue;
      const bool has_moved = !changed.insert(tensor).second;
      Tensor value = has_moved ? with_edit(relay.on_host(tensor), values.at(tensor), found->second) : found->second;
      relay.erase(tensor);
      relay.host[tensor] = std::move(value);
    }
  };
  const auto is_edited = [&](const Stage& stage) {
    return std::ranges::any_of(stage.outputs, [&](const std::string& tensor) { return edits.contains(tensor); });
  };
  edit(inputs_);
  for (std::size_t next = 0; next < stages_.size();) {
    const auto stride = strides_.find(next);
    const bool strides = stride != strides_.end() &&
                         std::ranges::none_of(std::span(stages_).subspan(next, stride->second.end - next), is_edited);
    const Stage& stage = strides ? stride->second.whole : stages_[next];
    next = strides ? stride->second.end : next + 1;
    if (std::ranges::any_of(stage.inputs, [&](const std::string& tensor) { return changed.contains(tensor); })) {
      for (const std::string& tensor : stage.inputs) {
        if (!changed.contains(tensor)) relay.host[tensor] = values.at(tensor);
      }
      run_stage(stage, relay);
      for (const std::string& tensor : stage.outputs) {
        if (pinned_.contains(tensor)) {
          relay.erase(tensor);
        } else {
          changed.insert(tensor);
        }
      }
      for (const std::string& tensor : stage.spent) relay.erase(tensor);
    }
    edit(stage.outputs);
  }
  TensorMap outputs;
  for (const std::string& name : outputs_)
    outputs[name] = changed.contains(name) ? relay.on_host(name) : values.at(name);
  return outputs;
}

void StagedModel::for_each_probe(const std::string& title, std::span<const Batch> batches, std::size_t count,
                                 const std::function<void(std::size_t, const TensorMap&, std::size_t)>& work) const {
  if (count == 0) return;
  // The values of one batch take as much memory as all of the model's activations, so the threads share a few.
  constexpr int kMostHeld = 4;
  const std::size_t held = gpu_ ? 1 : std::min(threads_, kMostHeld);
  Progress progress(title, static_cast<std::int64_t>(batches.size() * count));
  for (std::size_t first = 0; first < batches.size(); first += held) {
    std::vector<TensorMap> values(std::min(held, batches.size() - first));
    for_each_in_parallel(std::ssize(values), threads_,
                         [&](std::int64_t batch, int) { values[batch] = run(batches[first + batch].feed); });
    for_each_in_parallel(static_cast<std::int64_t>(values.size() * count), threads_, [&](std::int64_t item, int) {
      const std::size_t batch = item % values.size();
      work(first + batch, values[batch], item / values.size());
      progress.advance();
    });
  }
}

}  // namespace octile
