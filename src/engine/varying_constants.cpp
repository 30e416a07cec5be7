#include "engine/varying_constants.h"

#include <algorithm>

#include "core/tensors.h"

namespace octile {

VaryingConstants::VaryingConstants(const compiler::CompiledModel& compiled) {
  const GeneralModel& general = compiled.general;
  const auto want = [&](const std::string& tensor) {
    if (general.varying.contains(tensor) || recipes_.contains(tensor)) wanted_.insert(tensor);
  };
  for (const TensorSpec& output : general.model.graph.outputs) want(output.name);
  for (const compiler::Segment& segment : compiled.segments) {
    if (!segment.native) {
      for (const TensorSpec& input : segment.model.graph.inputs) want(input.name);
      continue;
    }
    recipes_.insert(segment.native->recipes.begin(), segment.native->recipes.end());
    premises_.insert(premises_.end(), segment.native->premises.begin(), segment.native->premises.end());
    for (const compiler::Operand& input : segment.native->inputs) want(input.tensor);
  }
  std::set<std::string> needed = wanted_;
  for (auto& [tensor, recipe] : recipes_) {
    needed.insert(recipe.source);
    recipe.sample = {};
  }
  open_preamble(general, needed);
  for (const auto& [tensor, constant] : general.varying) {
    if (constant.elements && needed.contains(tensor))
      listed_[tensor] = {constant.sample.type(), constant.sample.shape(), *constant.elements};
  }
}

/// Adds the preamble's inputs to `needed`.
void VaryingConstants::open_preamble(const GeneralModel& general, std::set<std::string>& needed) {
  Model preamble = general.preamble;
  Graph& graph = preamble.graph;
  for (const auto& [tensor, constant] : general.varying) {
    if (!constant.elements && needed.contains(tensor)) graph.outputs.push_back({tensor, constant.sample.type()});
  }
  if (graph.outputs.empty()) return;
  remove_dead_nodes(graph);
  const GraphIndex index(graph);
  for (const auto& [tensor, constant] : general.varying) {
    if (!constant.elements || index.consumers(tensor).empty()) continue;
    graph.inputs.push_back({tensor, constant.sample.type(), true, constant.sample.shape()});
    needed.insert(tensor);
  }
  preamble_ = std::make_shared<const OrtSession>(preamble, OrtOptions{.threads = 1, .optimize = false});
}

std::optional<TensorMap> VaryingConstants::at(Variables variables) const {
  TensorMap values;
  for (const auto& [tensor, listed] : listed_)
    values[tensor] = cast(Tensor::from(listed.shape, shape_at(listed.elements, variables)), listed.type);
  if (preamble_) values.merge(preamble_->run(values));
  for (const auto& [tensor, recipe] : recipes_)
    values[tensor] = recipe.make(recipe.source.empty() ? Tensor() : values.at(recipe.source), variables);
  const auto holds = [&](const compiler::Premise& premise) {
    const Tensor& value = values.at(premise.tensor);
    return premise.holds(to_floats(value), value.shape());
  };
  if (!std::ranges::all_of(premises_, holds)) return std::nullopt;
  std::erase_if(values, [&](const auto& entry) { return !wanted_.contains(entry.first); });
  return values;
}

}  // namespace octile
