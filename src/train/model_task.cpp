#include "train/model_task.h"

#include <algorithm>
#include <utility>

#include "core/tensors.h"
#include "graph/edit.h"
#include "quant/model/preparation.h"
#include "quant/plan/learned.h"
#include "quant/plan/weights.h"

namespace octile::train {
namespace {

enum ParameterGroup : std::uint8_t { Decaying, Others, ScaleGroup };

/// Of the logarithm of a scale, with Adam. It takes the place of LSQ's scaled gradient.
constexpr double kScaleRate = 1e-3;

Tensor nonzero_mask(const Tensor& weights) {
  Tensor mask = weights.clone();
  for (float& value : mask.values<float>()) value = value == 0 ? 0 : 1;
  return mask;
}

}  // namespace

ModelTask::ModelTask(const Model& model, const Plan& plan, const ModelTaskOptions& options) : options_(options) {
  Model teacher = with_outputs(model, options.outputs);
  free_batch_size(teacher.graph);
  Graph graph = model.graph;
  apply_learned(graph, plan);
  free_batch_size(graph);
  families_ = find_grid_families(graph, plan);
  const TrainingRecipe& recipe = options.recipe;
  const bool uses_adam = recipe.optimizer == Optimizer::Adam;
  task_.groups = {{{}, uses_adam, static_cast<float>(recipe.weight_decay.value_or(0))}, {{}, uses_adam}, {}};

  const std::vector<Parameter> parameters = separate_parameters(graph);
  GraphEditor editor(graph);
  for (const Parameter& parameter : parameters) add_parameter(editor, graph.nodes[parameter.node], parameter, plan);
  Simulation simulation(editor, plan, families_, {.learns_scales = !recipe.fixed_scales});
  for (const Node& node : graph.nodes) simulation.append(node);
  scales_ = simulation.learned_scales();
  for (const auto& [family, scale] : scales_) task_.groups[ScaleGroup].constants.push_back(scale.exponent);

  scores_ = scores_of(graph, options.outputs.at(0));
  labels_ = editor.name("labels");
  task_.loss = recipe.distill ? add_distillation(editor, teacher)
                              : editor.add_training("CrossEntropy", {scores_, labels_},
                                                    {{"smoothing", static_cast<float>(recipe.label_smoothing)}});
  task_.graph = editor.finish();
}

void ModelTask::add_parameter(GraphEditor& editor, Node& node, const Parameter& parameter, const Plan& plan) {
  std::string& name = node.inputs[parameter.input];
  Learned& learned = learned_.emplace_back(Learned{node.name, parameter.input, name});
  if (parameter.is_statistic()) {
    node.attributes["live"] = std::int64_t{1};
    return;
  }
  task_.groups[parameter.role == Parameter::Role::Weights ? Decaying : Others].constants.push_back(name);
  const LayerPlan* layer = find_int8_layer(plan, node.name);
  const WeightPlan* grid = layer ? weights_at(*layer, parameter.input) : nullptr;
  if (!grid) return;

  // Snap rounds to nearest, so it keeps a balanced rounding only if the weights start on their levels.
  Tensor& start = editor.graph.constants.at(name);
  if (grid->balanced) start = dequantize_weights(quantize_weights(start, *grid), *grid);
  const Tensor weights = start;
  const std::size_t rank = weights.shape().size();
  const Tensor first = along_axis(grid->scales, *grid, rank);
  if (options_.recipe.fixed_scales) {
    learned.scales = editor.constant(name + "/scale", first);
  } else {
    const LearnedScale scale = add_learned_scale(editor, name, first);
    task_.groups[ScaleGroup].constants.push_back(scale.exponent);
    learned.scales = scale.value;
  }
  std::vector<std::string> inputs{name, learned.scales};
  if (options_.keeps_zeros)
    inputs[0] = editor.add("Mul", {name, editor.constant(name + "/mask", nonzero_mask(weights))});
  Range limits = level_limits(*grid, 0);
  if (!grid->zero_points.empty()) {
    const std::vector<float> offsets(grid->zero_points.begin(), grid->zero_points.end());
    inputs.push_back(editor.constant(name + "/offset", along_axis(offsets, *grid, rank)));
    limits = {limits.low + offsets[0], limits.high + offsets[0]};
  }
  name = learned.value = editor.add_training("Snap", inputs, {{"low", limits.low}, {"high", limits.high}});
}

/// The squared error over the teacher's power, summed over the outputs.
std::string ModelTask::add_distillation(GraphEditor& editor, const Model& teacher) const {
  Renames renames;
  for (const auto& [name, value] : teacher.graph.constants) renames[name] = editor.constant("teacher/" + name, value);
  for (Node node : teacher.graph.nodes) {
    rename_reads(node, renames);
    for (std::string& output : node.outputs) {
      if (output.empty()) continue;
      const std::string own = editor.name("teacher/" + output);
      renames[std::exchange(output, own)] = own;
    }
    editor.graph.nodes.push_back(std::move(node));
  }
  std::vector<std::string> errors;
  for (const std::string& output : options_.outputs) {
    const std::string scores = scores_of(teacher.graph, output);
    if (!renames.contains(scores)) continue;
    const std::string& wanted = renames.at(scores);
    const std::string power =
        editor.add("ReduceMean", {editor.add("Mul", {wanted, wanted})}, {{"keepdims", std::int64_t{0}}});
    const std::string floor = editor.constant("smallest_power", Tensor::from<float>({}, {1e-20F}));
    errors.push_back(
        editor.add("Div", {editor.add_training("SquaredError", {scores, wanted}), editor.add("Max", {power, floor})}));
  }
  return editor.sum(errors);
}

std::vector<float> ModelTask::rates(double factor) const {
  const auto rate = static_cast<float>(options_.recipe.rate * factor);
  return {rate, rate, static_cast<float>(kScaleRate * factor)};
}

std::vector<std::string> ModelTask::outcome() const {
  std::vector<std::string> tensors;
  for (const Learned& learned : learned_) {
    tensors.push_back(learned.value);
    if (!learned.scales.empty()) tensors.push_back(learned.scales);
  }
  for (const auto& [family, scale] : scales_) tensors.push_back(scale.value);
  return tensors;
}

void ModelTask::adopt(const TensorMap& outcome, Plan& plan) const {
  for (const Learned& learned : learned_) {
    Tensor value = outcome.at(learned.value);
    if (!learned.scales.empty()) {
      LayerPlan& layer = *find_int8_layer(plan, learned.node);
      WeightPlan& grid = layer.weights->input == learned.input ? *layer.weights : layer.recurrence->weights;
      grid.scales = to_floats(outcome.at(learned.scales));
      value = quantize_weights(value, grid);
    }
    plan.learned[learned.node][learned.input] = std::move(value);
  }
  for (LayerPlan& layer : plan.layers) layer.bias_correction.clear();  // They are in the biases that were trained.
  adopt_scales(scales_, outcome, families_, plan);
}

}  // namespace octile::train
