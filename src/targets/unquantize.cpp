#include "targets/unquantize.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <span>

#include "core/tensors.h"
#include "engine/ort/ort_session.h"
#include "graph/edit.h"
#include "graph/fp16_verdicts.h"
#include "graph/onnx_io.h"
#include "graph/qlinear.h"
#include "graph/simplify.h"
#include "graph/token_rounding.h"
#include "graph/widening.h"
#include "quant/model/preparation.h"
#include "quant/plan/grids.h"

namespace octile {
namespace {

/// Rewrites data movement on quantized integers as the same on floats, between a DQ and a Q.
void expand_integer_movement(Graph& graph) {
  NameSource names(graph);
  std::map<std::string, Node> quantizers;  // By their results.
  const auto append = [&](Node node) {
    const Tensor* scale = is_quantize(node) ? constant_input(graph, node, 1) : nullptr;
    if (scale && scale->size() == 1) quantizers[node.outputs[0]] = node;
    graph.nodes.push_back(std::move(node));
  };
  for (Node& node : std::exchange(graph.nodes, {})) {
    const std::span<std::string> data(node.inputs.data(), node.is("Concat") ? node.inputs.size() : 1);
    if (!commutes_with_quantize(node) ||
        !std::ranges::all_of(data, [&](const auto& x) { return quantizers.contains(x); })) {
      append(std::move(node));
      continue;
    }
    const auto conversion = [&, pattern = quantizers.at(data[0])](const char* op, const std::string& from,
                                                                  const std::string& to) {
      Node converted{names.take(node.name + "/" + op), op, "", pattern.inputs, {to}};
      converted.inputs[0] = from;
      return converted;
    };
    for (std::string& input : data) {
      append(conversion("DequantizeLinear", input, names.take(input + "_real")));
      input = graph.nodes.back().outputs[0];
    }
    std::vector<Node> after;
    for (std::string& output : std::span(node.outputs).first(node.is("Split") ? node.outputs.size() : 1)) {
      after.push_back(conversion("QuantizeLinear", names.take(output + "_real"), output));
      output = after.back().inputs[0];
    }
    append(std::move(node));
    std::ranges::for_each(after, append);
  }
}

/// Returns the nodes that read their results.
std::set<std::string> take_out_token_roundings(Graph& graph) {
  const GraphIndex index(graph);
  std::set<std::string> readers;
  for (Node& node : graph.nodes) {
    const std::string source = node.has_input(0) ? token_rounding_source(graph, index, node.inputs[0]) : "";
    if (source.empty()) continue;
    node.inputs[0] = source;
    readers.insert(node.name);
  }
  if (!readers.empty()) remove_dead_nodes(graph);
  return readers;
}

class Unquantizer {
 public:
  explicit Unquantizer(const Model& source)
      : graph_(source.graph), index_(graph_), names_(graph_), result_{.model = source} {
    result_.model.graph.nodes.clear();
  }

  Unquantized run() && {
    for (const Node& node : graph_.nodes) {
      if (!(is_dequantize(node) && take_out(node)) && !take_out_cast(node)) keep(node);
    }
    remove_dead_nodes(result_.model.graph);
    infer_shapes(result_.model);
    return std::move(result_);
  }

 private:
  [[nodiscard]] const std::string& real(const std::string& tensor) const {
    const auto found = aliases_.find(tensor);
    return found == aliases_.end() ? tensor : found->second;
  }

  /// Nodes read `source` in place of the result of `node`. The Identity stays only for outputs and sub-graphs.
  void bypass(const Node& node, const std::string& source) {
    aliases_[node.outputs[0]] = source;
    result_.model.graph.nodes.push_back({node.name, "Identity", "", {source}, node.outputs});
  }

  bool take_out_cast(const Node& node) {
    const auto is_fp32 = [&](const std::string& tensor) {
      return graph_.spec(tensor) && graph_.spec(tensor)->type == DataType::Float32;
    };
    if (!node.is("Cast") || !is_fp32(node.inputs[0]) || !is_fp32(node.outputs[0])) return false;
    bypass(node, real(node.inputs[0]));
    if (dequantized_.contains(node.inputs[0])) dequantized_[node.outputs[0]] = dequantized_.at(node.inputs[0]);
    return true;
  }

  /// Octile's own 16-bit inputs clip nothing, so their layers count as float ones.
  bool take_out_wide_input(const Node& dequantize) {
    const Node* quantize = made_by(graph_, index_, dequantize.inputs[0], "QuantizeLinear");
    const Tensor* zero_point = quantize ? constant_input(graph_, *quantize, 2) : nullptr;
    const auto has_verdict = [&](int reader) {
      return find_fp16_verdict(result_.model, graph_.nodes[reader].name).has_value();
    };
    if (!zero_point || zero_point->type() != DataType::Int16 ||
        !std::ranges::all_of(index_.consumers(dequantize.outputs[0]), has_verdict))
      return false;
    bypass(dequantize, real(quantize->inputs[0]));
    return true;
  }

  bool take_out(const Node& dequantize) {
    const std::optional<Grids> grids = grids_of(graph_, dequantize);
    if (!grids) return take_out_wide_input(dequantize);
    dequantized_[dequantize.outputs[0]] = *grids;
    if (std::optional<Tensor> values = dequantized_constant(graph_, index_, dequantize)) {
      bypass(dequantize, add_constant(result_.model.graph, names_, dequantize.outputs[0], std::move(*values)));
      return true;
    }
    const Node* quantize = made_by(graph_, index_, dequantize.inputs[0], "QuantizeLinear");
    const std::optional<Grids> rounding = quantize ? grids_of(graph_, *quantize) : std::nullopt;
    if (!rounding || rounding->scales != grids->scales || rounding->zero_points != grids->zero_points) return false;

    const auto [found, is_new] = sources_.try_emplace(quantize->name);
    if (is_new) {
      const bool per_tensor = grids->axis < 0;
      found->second = per_tensor ? with_implied_activation(*quantize, grids->first()) : real(quantize->inputs[0]);
      if (per_tensor) result_.pairs[found->second].push_back({quantize->name, grids->first()});
    }
    bypass(dequantize, found->second);
    result_.operands[{dequantize.name, 0}] = *grids;
    return true;
  }

  /// Quantizers drop a Relu or a Relu6 whose work the Q's saturation does. Another grid would not do it.
  std::string with_implied_activation(const Node& quantize, const QuantGrid& grid) {
    const std::string& source = real(quantize.inputs[0]);
    if (grid.zero_point != grid.format.lowest()) return source;
    if (index_.producer(source) < 0) non_negative_.insert(source);
    if (non_negative_.contains(source)) return source;

    Graph& graph = result_.model.graph;
    Node activation{
        names_.take(quantize.name + "_activation"), "Relu", "", {source}, {names_.take(source + "_clamped")}};
    constexpr float kRelu6Limit = 6;
    if (std::abs(range_of(grid).high - kRelu6Limit) < grid.scale) {
      activation.op = "Clip";
      for (const float limit : {0.0F, kRelu6Limit}) {
        activation.inputs.push_back(add_constant(graph, names_, source + "_limit", Tensor::from<float>({}, {limit})));
      }
    }
    non_negative_.insert(activation.outputs[0]);
    return graph.nodes.emplace_back(std::move(activation)).outputs[0];
  }

  [[nodiscard]] bool gives_no_negatives(const Node& node) const {
    if (is_one_of(node, {"Abs", "Exp", "HardSigmoid", "Relu", "Sigmoid", "Softmax"})) return true;
    const auto is_non_negative = [&](const std::string& input) {
      const Tensor* constant = result_.model.graph.constant(real(input));
      if (!constant) return non_negative_.contains(real(input));
      return is_float(constant->type()) && std::ranges::all_of(to_floats(*constant), [](float v) { return v >= 0; });
    };
    if (node.is("Clip")) return node.has_input(1) && is_non_negative(node.inputs[1]);
    if (is_one_of(node, {"Add", "Concat", "Mul"})) return std::ranges::all_of(node.inputs, is_non_negative);
    return (commutes_with_quantize(node) || is_one_of(node, {"AveragePool", "GlobalAveragePool", "ReduceMean"})) &&
           is_non_negative(node.inputs[0]);
  }

  void keep(Node node) {
    if (gives_no_negatives(node)) non_negative_.insert(node.outputs.begin(), node.outputs.end());
    for (int position = 0; position < std::ssize(node.inputs); ++position) {
      std::string& input = node.inputs[position];
      if (dequantized_.contains(input)) result_.operands[{node.name, position}] = dequantized_.at(input);
      input = real(input);
    }
    result_.model.graph.nodes.push_back(std::move(node));
  }

  const Graph& graph_;
  GraphIndex index_;
  NameSource names_;
  Unquantized result_;
  std::map<std::string, std::string> aliases_;
  std::map<std::string, std::string> sources_;  ///< What each Q node quantizes.
  std::map<std::string, Grids> dequantized_;
  std::set<std::string> non_negative_;
};

/// Makes constants of tensors that follow from constants.
void fold(Model& model, const std::set<std::string>& computed) {
  if (computed.empty()) return;
  Graph& graph = model.graph;
  Model part = with_outputs(model, {computed.begin(), computed.end()});
  part.graph.inputs.clear();
  graph.constants.merge(evaluate_constants(part));
  std::erase_if(graph.nodes,
                [&](const Node& node) { return !node.outputs.empty() && computed.contains(node.outputs[0]); });
  remove_dead_nodes(graph);
}

}  // namespace

const Grids* Unquantized::operand(const Node& node, int position) const {
  const auto found = operands.find({node.name, position});
  return found == operands.end() ? nullptr : &found->second;
}

void fold_parameters(Model& model) {
  const Graph& graph = model.graph;
  std::set<std::string> computed;
  const auto is_known = [&](const std::string& tensor) { return graph.constant(tensor) || computed.contains(tensor); };
  for (const Node& node : graph.nodes) {
    const bool is_plain =
        commutes_with_quantize(node) || is_one_of(node, {"Abs", "Cast", "ConstantOfShape", "Div", "Mul"});
    if (is_plain && std::ranges::all_of(tensors_read(node), is_known))
      computed.insert(node.outputs.begin(), node.outputs.end());
  }
  infer_shapes(model);
  fold(model, computed);
}

std::map<std::string, int> unpack_blocks(Model& model) {
  const Graph& graph = model.graph;
  const auto has_blocks = [](const Node& node) { return is_dequantize(node) && node.integer("block_size", 0) != 0; };
  if (std::ranges::none_of(graph.nodes, has_blocks)) return {};
  fold_parameters(model);  // Their scales may come through a Cast.
  std::map<std::string, int> bits;
  std::set<std::string> computed;
  for (const Node& node : graph.nodes) {
    const auto is_constant = [&](const std::string& tensor) { return graph.constant(tensor) != nullptr; };
    if (!has_blocks(node) || !std::ranges::all_of(tensors_read(node), is_constant)) continue;
    bits[node.outputs[0]] = is_8bit(graph.constant(node.inputs[0])->type()) ? 8 : 4;
    computed.insert(node.outputs[0]);
  }
  fold(model, computed);
  return bits;
}

Unquantized unquantize(Model quantized) {
  expand_quantized_operators(quantized);
  fold_parameters(quantized);
  expand_integer_movement(quantized.graph);
  widen_to_float32(quantized.graph);
  infer_shapes(quantized);
  std::set<std::string> token_readers = take_out_token_roundings(quantized.graph);
  Unquantized result = Unquantizer(quantized).run();
  result.token_readers = std::move(token_readers);
  return result;
}

std::vector<int> activation_inputs(const Graph& graph, const Node& node) {
  std::vector<int> positions;
  for (int position = 0; position < (node.is("Resize") ? 1 : std::ssize(node.inputs)); ++position) {
    const TensorSpec* spec = graph.spec(node.inputs[position]);
    if (spec && is_float(spec->type) && !graph.constant(spec->name)) positions.push_back(position);
  }
  return positions;
}

}  // namespace octile
