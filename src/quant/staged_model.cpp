#include "quant/staged_model.h"

#include <algorithm>

namespace octile {
namespace {

/// A tensor without a spec reaches here only if a layer reads or writes it, and so is float.
TensorSpec spec_of(const Graph& graph, const std::string& tensor) {
  const TensorSpec* spec = graph.spec(tensor);
  return {.name = tensor, .type = spec ? spec->type : DataType::Float32};
}

/// The position of the last node that needs `tensor`; past the end for an output.
int last_use(const Graph& graph, const GraphIndex& index, const std::string& tensor) {
  if (index.is_output(tensor)) return static_cast<int>(graph.nodes.size());
  return index.consumers(tensor).empty() ? -1 : index.consumers(tensor).back();
}

}  // namespace

Model part_of(const Model& model, int first, int end, const std::vector<std::string>& outputs) {
  const Graph& graph = model.graph;
  Model part{
      .graph = {.name = graph.name}, .opsets = model.opsets, .ir_version = model.ir_version, .source = model.source};
  part.graph.nodes.assign(graph.nodes.begin() + first, graph.nodes.begin() + end);
  std::set<std::string> known;
  for (const Node& node : part.graph.nodes) {
    for (const std::string& tensor : tensors_read(node)) {
      if (!known.insert(tensor).second) continue;
      if (const Tensor* constant = graph.constant(tensor)) {
        part.graph.constants[tensor] = *constant;
      } else {
        part.graph.inputs.push_back(spec_of(graph, tensor));
      }
    }
    known.insert(node.outputs.begin(), node.outputs.end());
  }
  for (const std::string& tensor : outputs) part.graph.outputs.push_back(spec_of(graph, tensor));
  return part;
}

StagedModel::StagedModel(const Model& model, const std::set<std::string>& tensors, const OrtOptions& options) {
  const Graph& graph = model.graph;
  const GraphIndex index(graph);
  for (const TensorSpec& input : graph.inputs) inputs_.push_back(input.name);
  exposed_.insert(inputs_.begin(), inputs_.end());
  for (const TensorSpec& output : graph.outputs) {
    if (const Tensor* constant = graph.constant(output.name)) constant_outputs_[output.name] = *constant;
  }

  const int count = static_cast<int>(graph.nodes.size());
  int first = 0;
  int uncut_until = 0;
  for (int position = 0; position < count; ++position) {
    bool wanted = false;
    for (const std::string& output : graph.nodes[position].outputs) {
      wanted = wanted || tensors.contains(output);
      if (output.empty() || graph.spec(output) || tensors.contains(output) || index.is_output(output)) continue;
      uncut_until = std::max(uncut_until, last_use(graph, index, output));
    }
    if (position + 1 < count && (!wanted || position < uncut_until)) continue;

    Stage stage;
    for (int member = first; member <= position; ++member) {
      for (const std::string& output : graph.nodes[member].outputs) {
        if (!output.empty() && last_use(graph, index, output) > position) stage.outputs.push_back(output);
      }
    }
    const Model part = part_of(model, first, position + 1, stage.outputs);
    for (const TensorSpec& input : part.graph.inputs) stage.inputs.push_back(input.name);
    exposed_.insert(stage.outputs.begin(), stage.outputs.end());
    stage.session = std::make_unique<OrtSession>(part, options);
    stages_.push_back(std::move(stage));
    first = position + 1;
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
      for (auto& [tensor, value] : stage.session->run(values)) values[tensor] = std::move(value);
      changed.insert(stage.outputs.begin(), stage.outputs.end());
    }
    edit(stage.outputs);
  }
  return values;
}

}  // namespace octile
