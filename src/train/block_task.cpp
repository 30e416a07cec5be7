#include "train/block_task.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "graph/edit.h"
#include "graph/parts.h"
#include "quant/model/layers.h"
#include "quant/plan/learned.h"
#include "quant/plan/weights.h"

namespace octile::train {
namespace {

// A fraction is a sigmoid that is stretched a little and then cut, so that it can reach 0 and 1.
constexpr float kStretch = 1.2F;
constexpr float kShift = -0.1F;

/// The penalty of leaving every weight undecided, in units of the error that rounding to nearest leaves.
constexpr float kPenalty = 300;
constexpr float kWarmUp = 0.2F;  ///< The share of the steps without it.

enum Group : std::uint8_t { Logits, Biases, Scales, GroupCount };
enum Knob : std::uint8_t { ErrorWeight, PenaltyWeight, Beta };

}  // namespace

BlockTask::BlockTask(const Model& model, Block block, const Plan& plan, const GridFamilies& families,
                     const std::set<std::string>& settled, Rounding method, const BlockData& data)
    : families_(families), task_{.groups = std::vector<ParameterGroup>(GroupCount)} {
  Graph part = part_of(model, block.first, block.end, {}).graph;
  GraphEditor editor(part);
  task_.knobs = {editor.name("error_weight"), editor.name("penalty_weight"), editor.name("beta")};
  const GraphIndex index(model.graph);
  for (int position = block.first; position < block.end; ++position) {
    Node& node = part.nodes[position - block.first];
    const LayerPlan* layer = find_int8_layer(plan, node.name);
    if (!layer || !layer->weights) continue;
    soften_weights(editor, node, *layer->weights);
    if (layer->recurrence) soften_weights(editor, node, layer->recurrence->weights);
    const auto slot = bias_slot(model.graph, index, position);
    if (slot && slot->node < block.end)
      loosen_bias(editor, part.nodes[slot->node - block.first], slot->input, slot->channels);
  }

  const bool drops = method == Rounding::QDrop;
  for (const TensorSpec& input : part.inputs) {
    const auto& values = data.rounded_inputs.at(input.name);
    if (!drops || input.type != DataType::Float32 || values == data.exact_inputs.at(input.name)) {
      feed_[input.name] = values;
      continue;
    }
    const std::vector<std::string> both{editor.name(input.name + "/rounded"), editor.name(input.name + "/exact")};
    feed_[both[0]] = values;
    feed_[both[1]] = data.exact_inputs.at(input.name);
    editor.add_training("Mix", both);
    editor.graph.nodes.back().outputs[0] = input.name;
  }
  Simulation simulation(
      editor, plan, families,
      {.skips_8_bits = !drops, .learns_scales = method != Rounding::AdaRound, .drops = drops, .settled = settled});
  for (const Node& node : part.nodes) simulation.append(node);
  scales_ = simulation.learned_scales();
  for (const auto& [family, scale] : scales_) task_.groups[Scales].constants.push_back(scale.exponent);
  add_loss(editor, part, data);
  task_.graph = editor.finish();
}

void BlockTask::soften_weights(GraphEditor& editor, Node& node, const WeightPlan& grid) {
  const Tensor weights = *constant_input(editor.graph, node, grid.input);
  Tensor lower(DataType::Float32, weights.shape());
  Tensor logits = lower.clone();
  for_each_run(weights.shape(), grid.axis,
               [&, exact = weights.values<float>(), lowers = lower.values<float>(), starts = logits.values<float>()](
                   std::int64_t channel, std::int64_t first, std::int64_t count) {
                 const Range limits = level_limits(grid, channel);
                 const float scale = grid.scales[channel];
                 for (std::int64_t i = first; i < first + count; ++i) {
                   const float level = std::clamp(exact[i] / scale, limits.low, limits.high);
                   const float below = std::min(std::floor(level), limits.high - 1);
                   lowers[i] = below * scale;
                   starts[i] = -std::log(kStretch / (level - below - kShift) - 1);
                 }
               });
  const std::string name = node.inputs[grid.input];
  SoftWeights soft{node.name, grid.input, editor.constant(name + "/logits", logits),
                   editor.constant(name + "/lower", lower)};
  const std::string scales = editor.constant(name + "/scales", along_axis(grid.scales, grid, weights.shape().size()));
  const std::string fraction =
      editor.add("HardSigmoid", {editor.add("Sigmoid", {soft.logits})}, {{"alpha", kStretch}, {"beta", kShift}});
  const std::string pushed = editor.add_training("Decide", {fraction, task_.knobs[Beta], task_.knobs[PenaltyWeight]});
  soft.rounds_up = editor.add("GreaterOrEqual", {soft.logits, editor.constant("zero", Tensor(DataType::Float32, {}))});
  node.inputs[grid.input] = editor.add("Add", {soft.lower, editor.add("Mul", {pushed, scales})});
  task_.groups[Logits].constants.push_back(soft.logits);
  weights_.push_back(std::move(soft));
  weight_count_ += weights.size();
}

void BlockTask::loosen_bias(GraphEditor& editor, Node& holder, int input, std::int64_t channels) {
  const Tensor* given = constant_input(editor.graph, holder, input);
  const std::string value =
      editor.constant(holder.name + "/bias", given ? *given : Tensor(DataType::Float32, {channels}));
  set_input(holder, input, value);
  task_.groups[Biases].constants.push_back(value);
  biases_.push_back({holder.name, input, value});
}

void BlockTask::add_loss(GraphEditor& editor, const Graph& part, const BlockData& data) {
  std::vector<std::string> errors;
  for (const Node& node : part.nodes) {
    for (const std::string& output : node.outputs) {
      const auto found = data.exact_results.find(output);
      if (found == data.exact_results.end() || found->second->at(0).type() != DataType::Float32) continue;
      const std::string wanted = editor.name(output + "/wanted");
      feed_[wanted] = found->second;
      results_.push_back(output);
      errors.push_back(editor.add_training("SquaredError", {output, wanted}));
    }
  }
  if (errors.empty()) return;
  error_ = editor.sum(errors);
  task_.loss = editor.add("Mul", {error_, task_.knobs[ErrorWeight]});
}

TensorMap BlockTask::first_parameters() const {
  TensorMap values;
  for (const SoftWeights& soft : weights_) values[soft.logits] = task_.graph.constants.at(soft.logits);
  return values;
}

TensorMap BlockTask::nearest_parameters() const {
  TensorMap values = first_parameters();
  for (auto& [name, logits] : values) {
    logits = logits.clone();
    for (float& logit : logits.values<float>()) logit = std::copysign(10.0F, logit);
  }
  return values;
}

Step BlockTask::schedule(std::int64_t step, std::int64_t steps, float first_error) const {
  const auto total = static_cast<float>(steps);
  const float done = static_cast<float>(step) / total;
  // Adam moves a parameter by about its rate in each step, so these bound how far each can go in all. At 20,000 steps
  // they are the papers' rates.
  const float fading = std::min(2 / total, 0.01F) * (1 + std::cos(std::numbers::pi_v<float> * done));
  const float beta = 20 - 18 * std::max(done - kWarmUp, 0.0F) / (1 - kWarmUp);
  // Relative to the first error, one penalty suits every width and every size of activations.
  return {.rates = {std::clamp(20 / total, 1e-3F, 0.3F), fading * std::sqrt(first_error), fading},
          .knobs = {static_cast<float>(weight_count_) / (kPenalty * first_error), done < kWarmUp ? 0.0F : 1.0F, beta}};
}

std::vector<std::string> BlockTask::outcome() const {
  std::vector<std::string> tensors = task_.groups[Biases].constants;
  for (const SoftWeights& soft : weights_) tensors.push_back(soft.rounds_up);
  for (const auto& [family, scale] : scales_) tensors.push_back(scale.value);
  return tensors;
}

void BlockTask::adopt(const TensorMap& outcome, Plan& plan, std::set<std::string>& settled) const {
  for (const SoftWeights& soft : weights_) {
    Tensor weights = task_.graph.constants.at(soft.lower).clone();
    const WeightPlan& grid = *weights_at(*find_int8_layer(plan, soft.node), soft.input);
    const std::span<float> values = weights.values<float>();
    const std::span<const bool> up = outcome.at(soft.rounds_up).values<bool>();
    for_each_run(weights.shape(), grid.axis, [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
      for (std::int64_t i = first; i < first + count; ++i) values[i] += up[i] ? grid.scales[channel] : 0;
    });
    plan.learned[soft.node][soft.input] = quantize_weights(weights, grid);
  }
  for (const Bias& bias : biases_) plan.learned[bias.node][bias.input] = outcome.at(bias.value);
  adopt_scales(scales_, outcome, families_, plan);
  for (const auto& [family, scale] : scales_) settled.insert(family);
}

}  // namespace octile::train
