#include "quant/measuring/walk.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/parallel.h"
#include "graph/parts.h"
#include "quant/model/blocks.h"
#include "quant/plan/qdq_writer.h"
#include "quant/statistics/sample_sets.h"

namespace octile {

void Activations::set(std::int64_t sample, const Tensor& value) {
  const auto bytes = static_cast<std::int64_t>(value.byte_size());
  const std::scoped_lock lock(mutex_);
  if (sample >= size()) values_.resize(sample + 1);
  if (budget_->fetch_sub(bytes) >= bytes) {
    held_bytes_ += bytes;
    values_[sample] = value.clone();  // The runtime's own tensor would keep its whole arena alive.
  } else {
    *budget_ += bytes;
    values_[sample] = append_to(spool_, value);
  }
}

Tensor Activations::at(std::int64_t sample) const {
  const Array* spilled = std::get_if<Array>(&values_[sample]);
  return spilled ? read_whole(*spilled) : std::get<Tensor>(values_[sample]);
}

Shape Activations::shape(std::int64_t sample) const {
  const Array* spilled = std::get_if<Array>(&values_[sample]);
  return spilled ? spilled->shape : std::get<Tensor>(values_[sample]).shape();
}

Walk::Walk(const Model& model, const Dataset& samples, const Testbed& testbed, std::int64_t cache_bytes)
    : model_(&model), testbed_(&testbed), budget_(std::make_shared<CacheBudget>(cache_bytes)) {
  std::map<std::string, std::shared_ptr<Activations>> inputs;
  for (const TensorSpec& input : model.graph.inputs) inputs[input.name] = std::make_shared<Activations>(budget_);
  for_each_batch(samples, model.graph.inputs, 1, testbed.threads, [&](const Batch& batch) {
    for (const auto& [name, values] : inputs) values->set(size_, batch.feed.at(name));
    ++size_;
  });
  tensors_.insert(inputs.begin(), inputs.end());
}

void Walk::advance(int position, const Plan& plan) {
  const Graph& graph = model_->graph;
  const std::vector<std::string> alive = tensors_alive(graph, GraphIndex(graph), position);
  std::vector<std::string> outputs;
  std::map<std::string, std::shared_ptr<Activations>> made;
  for (const std::string& tensor : alive) {
    if (graph.other_types.contains(tensor)) {
      fail_input("Cannot refine the weights: '{}' passes between layers and is not a tensor. Use --rounding nearest.",
                 tensor);
    }
    if (tensors_.contains(tensor)) continue;
    outputs.push_back(tensor);
    made[tensor] = std::make_shared<Activations>(budget_);
  }
  if (!outputs.empty()) {
    const Model part = part_of(*model_, position_, position, outputs);
    const OrtSession session(apply_plan(part, plan_of_part(plan, part.graph), {}), testbed_->runtime);
    for_each_in_parallel(size_, testbed_->threads, [&](std::int64_t sample, int) {
      TensorMap feed;
      for (const TensorSpec& input : part.graph.inputs) feed[input.name] = tensors_.at(input.name)->at(sample);
      for (const auto& [name, value] : session.run(feed)) made.at(name)->set(sample, value);
    });
  }
  std::erase_if(tensors_, [&](const auto& entry) {
    return entry.first != testbed_->pad_mask && std::ranges::count(alive, entry.first) == 0;
  });
  tensors_.insert(made.begin(), made.end());
  position_ = position;
}

Tensor Walk::unpadded(const std::string& tensor, std::int64_t sample) const {
  Tensor values = tensors_.at(tensor)->at(sample);
  if (testbed_->pad_mask.empty()) return values;
  const Tensor real = without_padding(values, tensors_.at(testbed_->pad_mask)->at(sample));
  return real.shape().back() == values.shape().back() ? real : values;
}

Plan plan_of_part(const Plan& plan, const Graph& part) {
  std::set<std::string> nodes;
  std::set<std::string> tensors;
  for (const TensorSpec& input : part.inputs) tensors.insert(input.name);
  Plan own{.target = plan.target};
  for (const Node& node : part.nodes) {
    nodes.insert(node.name);
    tensors.insert(node.outputs.begin(), node.outputs.end());
    if (const auto found = plan.learned.find(node.name); found != plan.learned.end()) own.learned.insert(*found);
  }
  std::ranges::copy_if(plan.tensors, std::back_inserter(own.tensors),
                       [&](const TensorPlan& tensor) { return tensors.contains(tensor.name); });
  std::ranges::copy_if(plan.layers, std::back_inserter(own.layers),
                       [&](const LayerPlan& layer) { return nodes.contains(layer.name); });
  return own;
}

}  // namespace octile
