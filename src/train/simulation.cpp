#include "train/simulation.h"

#include <algorithm>

#include "quant/model/disjoint_sets.h"
#include "quant/plan/learned.h"

namespace octile::train {

GridFamilies find_grid_families(const Graph& graph, const Plan& plan) {
  std::map<std::string, int> numbers;
  for (int number = 0; const TensorPlan& tensor : plan.tensors) numbers[tensor.name] = number++;
  DisjointSets sets(plan.tensors.size());
  for (const Node& node : graph.nodes) {
    const LayerPlan* layer = find_int8_layer(plan, node.name);
    if (!layer || layer->weights) continue;
    for (const int input : layer->quantized_inputs) {
      const int from = numbers.at(node.inputs[input]);
      for (const std::string& output : node.outputs) {
        const auto to = numbers.find(output);
        if (to != numbers.end() && plan.tensors[to->second].grid == plan.tensors[from].grid)
          sets.join(to->second, from);
      }
    }
  }
  GridFamilies families;
  for (const auto& [tensor, number] : numbers) families[tensor] = plan.tensors[sets.find(number)].name;
  return families;
}

LearnedScale add_learned_scale(GraphEditor& editor, const std::string& wanted, Tensor first) {
  const std::string exponent = editor.constant(wanted + "/exponent", Tensor(DataType::Float32, first.shape()));
  return {exponent,
          editor.add("Mul", {editor.constant(wanted + "/scale", std::move(first)), editor.add("Exp", {exponent})})};
}

Simulation::Simulation(GraphEditor& editor, const Plan& plan, const GridFamilies& families, SimulationOptions options)
    : editor_(editor), plan_(plan), families_(families), options_(std::move(options)) {}

const TensorPlan* Simulation::simulated(const std::string& tensor) const {
  const auto found = std::ranges::find(plan_.tensors, tensor, &TensorPlan::name);
  return found == plan_.tensors.end() || (options_.skips_8_bits && !found->grid.format.is_narrowed()) ? nullptr
                                                                                                      : &*found;
}

std::string Simulation::rounded(const TensorPlan& tensor, const std::string& input) {
  const QuantGrid& grid = tensor.grid;
  const Tensor first = Tensor::from<float>({}, {grid.scale});
  const std::string& family = families_.at(tensor.name);
  const bool learns = options_.learns_scales && !options_.settled.contains(family);
  if (learns && !learned_.contains(family)) learned_[family] = add_learned_scale(editor_, family, first);
  const std::string scale = learns ? learned_[family].value : editor_.constant(family + "/scale", first);
  const std::string snapped =
      editor_.add_training("Snap", {input, scale},
                           {{"low", static_cast<float>(grid.format.lowest() - grid.zero_point)},
                            {"high", static_cast<float>(grid.format.highest() - grid.zero_point)}});
  return options_.drops ? editor_.add_training("Mix", {snapped, input}) : snapped;
}

void Simulation::append(Node node) {
  if (const LayerPlan* layer = find_int8_layer(plan_, node.name)) {
    if (layer->recurrence && !options_.skips_8_bits) node.attributes["hidden_scale"] = layer->recurrence->hidden_scale;
    for (const int input : layer->quantized_inputs) {
      const TensorPlan* tensor = simulated(node.inputs[input]);
      if (!tensor) continue;
      if (!rounded_.contains(tensor->name)) rounded_[tensor->name] = rounded(*tensor, tensor->name);
      node.inputs[input] = rounded_[tensor->name];
    }
  }
  std::vector<std::pair<const TensorPlan*, std::string>> renamed;
  for (std::string& output : node.outputs) {
    const TensorPlan* tensor = simulated(output);
    if (tensor && tensor->for_all_readers) renamed.emplace_back(tensor, output = editor_.name(tensor->name + "/float"));
  }
  editor_.graph.nodes.push_back(std::move(node));
  for (const auto& [tensor, real] : renamed) {
    rounded(*tensor, real);
    rounded_[tensor->name] = editor_.graph.nodes.back().outputs[0] = tensor->name;
  }
}

void adopt_scales(const std::map<std::string, LearnedScale>& learned, const TensorMap& values,
                  const GridFamilies& families, Plan& plan) {
  for (TensorPlan& tensor : plan.tensors) {
    const auto found = learned.find(families.at(tensor.name));
    if (found == learned.end()) continue;
    tensor.grid.scale = values.at(found->second.value).values<float>()[0];
    tensor.reason += "; then learned";
  }
}

Tensor along_axis(const std::vector<float>& values, const WeightPlan& plan, std::size_t rank) {
  Shape shape(rank, 1);
  if (plan.axis >= 0) shape[plan.axis] = std::ssize(values);
  return Tensor::from(shape, values);
}

}  // namespace octile::train
