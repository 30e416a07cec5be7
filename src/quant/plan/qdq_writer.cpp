#include "quant/plan/qdq_writer.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <unordered_map>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/fp16_verdicts.h"
#include "graph/onnx_io.h"
#include "graph/quantized.h"
#include "graph/recurrent.h"
#include "graph/simplify.h"
#include "graph/token_rounding.h"
#include "quant/methods/equalization.h"
#include "quant/methods/packed_scaling.h"
#include "quant/model/layers.h"
#include "quant/model/operator_traits.h"
#include "quant/plan/grids.h"
#include "quant/plan/learned.h"
#include "quant/plan/packed_writer.h"
#include "quant/plan/tables.h"
#include "quant/plan/weights.h"

namespace octile {
namespace {

/// A scalar, or a vector for an axis.
Tensor parameter_tensor(const std::vector<float>& values, int axis, DataType type) {
  return cast(Tensor::from(axis < 0 ? Shape{} : Shape{std::ssize(values)}, values), type);
}

class Writer {
 public:
  Writer(Graph& graph, const Plan& plan, const WeightFormat& format) : graph_(graph), format_(format), names_(graph) {
    for (const TensorPlan& tensor : plan.tensors) tensors_[tensor.name] = &tensor;
    for (const LayerPlan& layer : plan.layers) layers_[layer.name] = &layer;
  }

  void run() {
    check_names();
    std::vector<Node> nodes = std::exchange(graph_.nodes, {});
    const Renames rounded_inputs = round_inputs();
    for (Node& node : nodes) {
      const LayerPlan* layer = int8_layer(node);
      note_wide_values(node, layer);
      if (layer) {
        note_moved_grid(node, *layer);
        quantize_inputs(node, *layer);
      }
      rename_reads(node, rounded_inputs);
      append_with_results(std::move(node));
    }
  }

 private:
  /// The inputs and attribute that a Q node and its DQ node have in common.
  struct Parameters {
    std::string scale;
    std::string zero_point;
    int axis = -1;
  };

  const LayerPlan* int8_layer(const Node& node) const {
    const auto found = layers_.find(node.name);
    return found != layers_.end() && found->second->int8 ? found->second : nullptr;
  }

  void check_names() const {
    auto tensors = tensors_;
    auto layers = layers_;
    for (const TensorSpec& input : graph_.inputs) tensors.erase(input.name);
    for (const Node& node : graph_.nodes) {
      layers.erase(node.name);
      for (const std::string& output : node.outputs) tensors.erase(output);
    }
    if (!tensors.empty()) fail_plan_entry(tensors.begin()->first, "the model computes no such tensor");
    if (!layers.empty()) fail_plan_entry(layers.begin()->first, "the model has no such node");
  }

  Parameters add_parameters(const std::string& tensor, const std::vector<float>& scales,
                            const std::vector<int>& zero_points, DataType type, int axis) {
    std::vector<float> zeros(zero_points.begin(), zero_points.end());
    zeros.resize(scales.size());
    return {add_constant(graph_, names_, tensor + "_scale", parameter_tensor(scales, axis, DataType::Float32)),
            add_constant(graph_, names_, tensor + "_zero_point", parameter_tensor(zeros, axis, type)), axis};
  }

  std::string append(const std::string& op, const std::string& input, const Parameters& parameters,
                     std::string output) {
    Node node{.name = names_.take(output + "/" + op), .op = op};
    node.inputs = {input, parameters.scale, parameters.zero_point};
    node.outputs = {output};
    if (parameters.axis >= 0) node.attributes["axis"] = std::int64_t{parameters.axis};
    graph_.nodes.push_back(std::move(node));
    return output;
  }

  /// A node that only moves values which are already on the grid of its result needs no Clip after it.
  void note_moved_grid(const Node& node, const LayerPlan& layer) {
    const auto result = tensors_.find(node.outputs[0]);
    if (result == tensors_.end() || !result->second->grid.format.is_narrowed() || layer.quantized_inputs.empty())
      return;
    const auto is_on_grid = [&](int input) {
      const auto found = input >= 0 && node.has_input(input) ? tensors_.find(node.inputs[input]) : tensors_.end();
      return found != tensors_.end() && found->second->grid == result->second->grid;
    };
    const bool moves =
        has_trait(node, Trait::KeepsGrid) || (node.is("Concat") && layer.quantized_inputs.size() == node.inputs.size());
    if (moves && std::ranges::all_of(layer.quantized_inputs, is_on_grid)) within_range_.insert(result->first);
  }

  std::string append_clip(const TensorPlan& tensor, const std::string& input) {
    const Range range = range_of(tensor.grid);
    const std::string output = names_.take(tensor.name + "_clipped");
    Node node{.name = names_.take(output + "/Clip"), .op = "Clip", .outputs = {output}};
    node.inputs = {input, add_constant(graph_, names_, tensor.name + "_low", Tensor::from<float>({}, {range.low})),
                   add_constant(graph_, names_, tensor.name + "_high", Tensor::from<float>({}, {range.high}))};
    graph_.nodes.push_back(std::move(node));
    return output;
  }

  std::string append_rounding(const std::string& name, const QuantGrid& grid, const std::string& input,
                              const std::string& output) {
    const Parameters parameters = add_parameters(name, {grid.scale}, {grid.zero_point}, grid.format.type, -1);
    const std::string integers = append("QuantizeLinear", input, parameters, names_.take(name + "_quantized"));
    return append("DequantizeLinear", integers, parameters, output);
  }

  /// Between an 8-bit tensor and a kernel of 16 bits.
  std::string append_widening(const TensorPlan& tensor, const std::string& input) {
    const std::string name = tensor.name + "_wide";
    return append_rounding(name, widened(tensor.grid), input, names_.take(name + "_dequantized"));
  }

  void append_pair(const TensorPlan& tensor, std::string input, const std::string& output) {
    const QuantGrid& grid = tensor.grid;
    if (wide_values_.contains(tensor.name) && !grid.format.is_wide()) input = append_widening(tensor, input);
    if (grid.format.is_narrowed() && !within_range_.contains(tensor.name)) input = append_clip(tensor, input);
    dequantized_[tensor.name] = append_rounding(tensor.name, grid, input, output);
  }

  /// The model's inputs that all readers see quantized, with their new names.
  Renames round_inputs() {
    Renames renames;
    for (const TensorSpec& input : graph_.inputs) {
      const auto found = tensors_.find(input.name);
      if (found == tensors_.end() || !found->second->for_all_readers) continue;
      append_pair(*found->second, input.name, renames[input.name] = names_.take(input.name + "_dequantized"));
    }
    return renames;
  }

  /// A kernel's result keeps its width through the functions that are fused with it.
  void note_wide_values(const Node& node, const LayerPlan* layer) {
    const bool is_fused =
        node.has_input(0) && wide_values_.contains(node.inputs[0]) && !tensors_.contains(node.inputs[0]);
    if (layer ? layer->wide && !layer->is_wide_alone() : is_fused)
      wide_values_.insert(node.outputs.begin(), node.outputs.end());
  }

  /// A result that all readers see quantized passes its name on to the DQ node, so that graph outputs keep theirs.
  void append_with_results(Node node) {
    std::vector<std::pair<const TensorPlan*, std::string>> renamed;
    for (std::string& output : node.outputs) {
      const auto found = tensors_.find(output);
      if (found == tensors_.end() || !found->second->for_all_readers) continue;
      output = names_.take(formatted("{}_float", output));
      renamed.emplace_back(found->second, output);
    }
    graph_.nodes.push_back(std::move(node));
    for (const auto& [tensor, real] : renamed) append_pair(*tensor, real, tensor->name);
  }

  void quantize_inputs(Node& node, const LayerPlan& layer) {
    check_layer_plan(graph_, node, layer);
    if (layer.per_token) round_tokens(node, layer);
    if (layer.weights) {
      if (format_.int32_bias) quantize_bias(node, layer);
      node.inputs[layer.weights->input] = dequantized_weights(node.inputs[layer.weights->input], *layer.weights);
    }
    if (layer.recurrence) {
      const WeightPlan& weights = layer.recurrence->weights;
      node.inputs[weights.input] = dequantized_weights(node.inputs[weights.input], weights);
    }
    if (layer.input_scale > 0) round_own_input(node, layer);
    for (const int input : layer.quantized_inputs) {
      const auto found = input >= 0 && node.has_input(input) ? tensors_.find(node.inputs[input]) : tensors_.end();
      if (found == tensors_.end())
        fail_plan_entry(node.name, formatted("its input {} has no entry in \"tensors\"", input));
      const std::string& tensor = found->first;
      if (!dequantized_.contains(tensor)) append_pair(*found->second, tensor, names_.take(tensor + "_dequantized"));
      node.inputs[input] = dequantized_.at(tensor);
      if (!layer.wide || found->second->grid.format.is_wide()) continue;
      if (!widened_.contains(tensor)) widened_[tensor] = append_widening(*found->second, dequantized_.at(tensor));
      node.inputs[input] = widened_.at(tensor);
    }
    if (!format_.quantizes_operands) return;
    for (const auto& [name, grid] : operand_grids(graph_, node, layer.wide ? kWideBits : 8))
      std::ranges::replace(node.inputs, name, dequantized_operand(name, grid));
  }

  void round_own_input(Node& node, const LayerPlan& layer) {
    if (!layer.is_wide_alone() || !layer.weights)
      fail_plan_entry(node.name, "an input_scale needs weights, 16 activation_bits and no quantized_inputs");
    std::string& input = node.inputs[layer.weights->input == 0 ? 1 : 0];
    std::string& rounded = own_inputs_[{input, layer.input_scale}];
    if (rounded.empty()) {
      const std::string name = input + "_wide";
      rounded = append_rounding(name, {format_for(true, kWideBits), layer.input_scale}, input,
                                names_.take(name + "_dequantized"));
    }
    input = rounded;
  }

  void round_tokens(Node& node, const LayerPlan& layer) {
    if (!reads_tokens(graph_, node) || !layer.weights || layer.wide || !layer.quantized_inputs.empty())
      fail_plan_entry(node.name,
                      "per_token needs a matrix product with weights, 8 activation_bits and no quantized_inputs");
    std::string& rounded = rounded_tokens_[node.inputs[0]];
    if (rounded.empty()) rounded = append_token_rounding(graph_, names_, node.inputs[0]);
    node.inputs[0] = rounded;
  }

  std::string dequantized_operand(const std::string& name, const QuantGrid& grid) {
    std::vector<float> levels = to_floats(*graph_.constant(name));
    for (float& level : levels)
      level = round_to_even(snap(level, grid) / grid.scale) + static_cast<float>(grid.zero_point);
    const Tensor integers = cast(Tensor::from(graph_.constant(name)->shape(), levels), grid.format.type);
    const std::string stored = add_constant(graph_, names_, name + "_quantized", integers);
    const Parameters parameters = add_parameters(name, {grid.scale}, {grid.zero_point}, grid.format.type, -1);
    return append("DequantizeLinear", stored, parameters, names_.take(name + "_dequantized"));
  }

  std::string dequantized_weights(const std::string& name, const WeightPlan& plan) {
    for (const auto& [other, result] : written_weights_[name]) {
      if (other == plan) return result;
    }
    Tensor integers = quantize_weights(*graph_.constant(name), plan);
    std::vector<int> zero_points = plan.zero_points;
    if (format_.stored_unsigned && plan.format.type == DataType::Int8) {
      integers = shifted_to_unsigned(integers);
      zero_points.resize(plan.scales.size());
      for (int& zero_point : zero_points) zero_point += kUnsignedShift;
    }
    const Parameters parameters = add_parameters(name, plan.scales, zero_points, integers.type(), plan.axis);
    const std::string stored = names_.take(name + "_quantized");
    if (format_.stored_as_float) {
      // Already on the grid, so that the runtime's own rounding arrives at the same integers.
      const std::string rounded = add_constant(graph_, names_, name + "_rounded", dequantize_weights(integers, plan));
      append("QuantizeLinear", rounded, parameters, stored);
    } else {
      graph_.constants[stored] = integers;
    }
    const std::string result = append("DequantizeLinear", stored, parameters, names_.take(name + "_dequantized"));
    written_weights_[name].emplace_back(plan, result);
    return result;
  }

  void quantize_bias(Node& node, const LayerPlan& layer) {
    const WeightPlan& weights = layer.weights.value();
    const Tensor* bias = constant_input(graph_, node, 2);
    const auto input = tensors_.find(node.inputs[0]);
    const bool is_plain = node.attribute("alpha", 1.0F) == 1.0F && node.attribute("beta", 1.0F) == 1.0F;
    if (!bias || input == tensors_.end() || weights.input != 1 || !is_plain) return;
    if (bias->shape().size() != 1 || bias->size() % std::ssize(weights.scales) != 0) return;

    const QuantGrid grid = layer.wide ? widened(input->second->grid) : input->second->grid;
    std::vector<float> scales;
    std::vector<double> levels;
    for (const float value : bias->values<float>()) {
      const float scale = grid.scale * weights.scales[levels.size() % weights.scales.size()];
      scales.push_back(std::max(scale, std::numeric_limits<float>::min()));
      levels.push_back(std::nearbyint(static_cast<double>(value) / scales.back()));
      if (!(std::abs(levels.back()) < std::numeric_limits<std::int32_t>::max())) return;
    }
    const int axis = weights.axis < 0 ? -1 : 0;
    if (axis < 0) scales.resize(1);
    const std::string name = node.inputs[2];
    const Tensor integers = cast(Tensor::from(bias->shape(), levels), DataType::Int32);
    const std::string stored = add_constant(graph_, names_, name + "_quantized", integers);
    const Parameters parameters = add_parameters(name, scales, {}, DataType::Int32, axis);
    node.inputs[2] = append("DequantizeLinear", stored, parameters, names_.take(name + "_dequantized"));
  }

  Graph& graph_;
  const WeightFormat& format_;
  NameSource names_;
  std::unordered_map<std::string, const TensorPlan*> tensors_;
  std::unordered_map<std::string, const LayerPlan*> layers_;
  std::unordered_map<std::string, std::string> dequantized_;
  std::unordered_map<std::string, std::string> widened_;
  std::map<std::pair<std::string, float>, std::string> own_inputs_;
  std::unordered_map<std::string, std::string> rounded_tokens_;
  std::set<std::string> within_range_;
  std::set<std::string> wide_values_;  ///< What kernels of 16 bits write.
  std::unordered_map<std::string, std::vector<std::pair<WeightPlan, std::string>>> written_weights_;
};

/// For the types of its grids; 0 if any has them.
std::int64_t least_opset(const Plan& plan) {
  constexpr std::int64_t kWideTypes = 21;
  constexpr std::int64_t kFloat8 = 19;
  std::int64_t opset = 0;
  const auto add = [&](Format format) {
    opset = std::max(opset, format.is_wide() ? kWideTypes : format.is_float8() ? kFloat8 : 0);
  };
  for (const TensorPlan& tensor : plan.tensors) add(tensor.grid.format);
  for (const LayerPlan& layer : plan.layers) {
    if (layer.wide && (layer.input_scale > 0 || !layer.is_wide_alone())) return kWideTypes;
    if (layer.per_token) opset = std::max(opset, kTokenRoundingOpset);
    if (layer.weights) add(layer.weights->format);
  }
  return opset;
}

}  // namespace

void apply_equalizations(Model& model, const Plan& plan) {
  if (plan.packed.empty()) {
    equalize(model, plan.equalizations);
  } else {
    rescale_constants(model.graph, rescalings_of(model, plan));
  }
}

Model planned_float_model(Model model, const Plan& plan) {
  apply_equalizations(model, plan);
  apply_learned(model.graph, plan);
  remove_dead_nodes(model.graph);
  return model;
}

Model apply_plan(const Model& float_model, const Plan& plan, const WeightFormat& format) {
  Model model = float_model;
  std::vector<PackedPlan> packed = plan.packed;
  std::erase_if(packed, [](const PackedPlan& entry) { return entry.in_encoder; });
  if (plan.packed.empty()) {
    equalize(model, plan.equalizations);
  } else {
    Rescalings rescalings = rescalings_of(model, plan);
    for (const PackedPlan& entry : packed) rescalings.erase(entry.name);  // Its levels have them.
    rescale_constants(model.graph, rescalings);
  }
  apply_learned(model.graph, plan);
  if (const std::int64_t opset = least_opset(plan); opset > 0) upgrade_opset(model, opset);
  if (plan.packed.empty()) Writer(model.graph, plan, format).run();
  write_packed(model, packed);
  quantize_tables(model, plan.tables);
  model.graph.specs.clear();
  remove_dead_nodes(model.graph);
  forget_fp16_verdicts(model);
  for (const std::string& tensor : plan.fp16_tensors) allow_fp16_storage(model, tensor);
  for (const LayerPlan& layer : plan.layers) {
    if (!layer.is_on_grids() && layer.fp16) set_fp16_verdict(model, layer.name, *layer.fp16);
    if (layer.int8 && layer.recurrence) set_hidden_scale(model, layer.name, layer.recurrence->hidden_scale);
  }
  return model;
}

}  // namespace octile
