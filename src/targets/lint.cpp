// Placement is judged against what the quantizer itself would place on the same float model, so the two cannot
// disagree.

#include "targets/lint.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>

#include "core/error.h"
#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/fp16_verdicts.h"
#include "graph/quantized.h"
#include "graph/recurrent.h"
#include "quant/model/layers.h"
#include "targets/targets.h"

namespace octile {
namespace {

class PlacementCheck {
 public:
  PlacementCheck(const Unquantized& original, const Terms& terms)
      : original_(original),
        graph_(original.model.graph),
        index_(graph_),
        target_(terms.target),
        float_nodes_(terms.choices.float_nodes),
        placement_(place_chosen(graph_, target_, terms.choices)) {
    follow_data_movement();
  }

  std::vector<Finding> run() && {
    for (const TensorSpec& input : graph_.inputs) check_pairs(input.name, nullptr);
    for (std::size_t position = 0; const Node& node : graph_.nodes) {
      const NodePlacement& placed = placement_.nodes[position++];
      if (is_weighted(node)) check_layer(node, placed);
      if (!placed.moves_data) check_inputs(node, placed);
      if (placed.moves_data && !node.is("Concat") && !node.is("Relu")) check_movement(node);
      for (const std::string& output : node.outputs) {
        check_result(output, node);
        check_pairs(output, &node);
      }
    }
    return std::move(findings_);
  }

 private:
  void warn(const std::string& rule, const std::string& node, const std::string& message) {
    findings_.push_back({rule, Severity::Warning, node, message});
  }

  [[nodiscard]] bool reads_quantized(const Node& node, int position) const {
    return original_.operand(node, position) || carried_.contains(node.inputs[position]);
  }

  /// Runtimes move Q and DQ across operators that commute with them, so a pair on either side will do.
  void follow_data_movement() {
    for (std::string& tensor : quantized_tensors(graph_, placement_)) wanted_.insert(std::move(tensor));
    const auto is_wanted = [&](const std::string& tensor) { return wanted_.contains(tensor); };
    for (const Node& node : std::views::reverse(graph_.nodes)) {
      if (!commutes_with_quantize(node) || std::ranges::none_of(node.outputs, is_wanted)) continue;
      for (const int input : activation_inputs(graph_, node)) wanted_.insert(node.inputs[input]);
    }
    for (const Node& node : graph_.nodes) {
      const std::vector<int> inputs = activation_inputs(graph_, node);
      if (commutes_with_quantize(node) && !inputs.empty() &&
          std::ranges::all_of(inputs, [&](int input) { return reads_quantized(node, input); })) {
        carried_.insert(node.outputs.begin(), node.outputs.end());
      }
    }
  }

  void check_layer(const Node& node, const NodePlacement& placed) {
    if (float_nodes_.contains(node.name)) return;
    if (placed.quantized_inputs.empty()) {
      warn("unsuited-layer", node.name, formatted("It is quantized, but {}. Keep it in float.", placed.reason));
      return;
    }
    const auto layout = weight_layout(graph_, node);
    if (!layout) return;
    if (target_.weights.int32_bias && node.is("Conv") && node.has_input(2) && !original_.operand(node, 2)) {
      warn("float-bias", node.name,
           "Its bias is float, so older releases of the runtime do not fuse it. Store the bias as int32 behind a DQ.");
    }
    if (can_saturate(node, *layout) && !std::exchange(warned_of_saturation_, true)) {
      warn("saturation", node.name,
           formatted("This layer, and perhaps later ones, has weights beyond +-{}, whose sums saturate on x86 CPUs "
                     "without VNNI. Quantize the float model with --target {}, or run it only on other CPUs.",
                     target_.weights.limit, target_.name));
    }
  }

  [[nodiscard]] bool can_saturate(const Node& node, const WeightLayout& layout) const {
    const Grids& grids = *original_.operand(node, layout.input);
    const Tensor& weights = *graph_.constant(node.inputs[layout.input]);
    if (target_.weights.limit >= 127 || grids.type != DataType::Int8) return false;
    bool exceeds = false;
    for_each_run(weights.shape(), grids.axis, [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
      const float limit = (static_cast<float>(target_.weights.limit) + 0.5F) * grids.scales[channel];
      exceeds = exceeds || std::ranges::any_of(weights.values<float>().subspan(first, count),
                                               [&](float value) { return std::abs(value) > limit; });
    });
    return exceeds;
  }

  void check_inputs(const Node& node, const NodePlacement& placed) {
    const auto missing =
        std::ranges::find_if_not(placed.quantized_inputs, [&](int input) { return reads_quantized(node, input); });
    if (missing == placed.quantized_inputs.end()) return;
    const std::string& tensor = node.inputs[*missing];
    if (is_layer(node)) {
      warn("float-data", node.name,
           formatted("Its weights are quantized and '{}' is not, so it runs in float. Add a Q/DQ pair there.", tensor));
    } else if (node.is("Add") && placed.quantized_inputs.size() == 1) {
      warn("float-residual", node.name,
           formatted("The skip branch '{}' is float, so the layer before this Add writes floats and a separate kernel "
                     "converts them. Add a Q/DQ pair on the skip branch only.",
                     tensor));
    } else {
      warn("float-island", node.name,
           formatted("This {} reads '{}' in float between INT8 layers, which costs a conversion on each side. Add a "
                     "Q/DQ pair on each input.",
                     node.op, tensor));
    }
  }

  void check_movement(const Node& node) {
    const Grids* before = original_.operand(node, 0);
    const auto after = original_.pairs.find(node.outputs[0]);
    if (before && after != original_.pairs.end() && before->first() != after->second.front().grid) {
      warn(
          "requantization", node.name,
          formatted("The grids before and after this {} differ, so its data is rounded again. Use one grid.", node.op));
    }
  }

  [[nodiscard]] bool all_read_quantized(const std::string& tensor) const {
    return !index_.is_output(tensor) && std::ranges::all_of(index_.consumers(tensor), [&](int position) {
      const Node& reader = graph_.nodes[position];
      const auto input = std::ranges::find(reader.inputs, tensor);
      return input != reader.inputs.end() && original_.operand(reader, static_cast<int>(input - reader.inputs.begin()));
    });
  }

  void check_result(const std::string& tensor, const Node& producer) {
    if (!placement_.for_all_readers.contains(tensor) || commutes_with_quantize(producer)) return;
    const bool is_activation = is_one_of(producer, {"Relu", "Clip"});
    if (is_activation && original_.operand(producer, 0)) return;
    const auto pairs = original_.pairs.find(tensor);
    if (pairs == original_.pairs.end() || !all_read_quantized(tensor)) {
      warn("float-result", producer.name,
           "Its result does not go to a Q alone, so the runtime computes the whole layer in float. Put a Q/DQ pair "
           "directly after it.");
    } else if (const QuantGrid& grid = pairs->second.front().grid;
               is_activation && grid.zero_point != grid.format.lowest()) {
      warn("float-result", producer.name,
           "The Q after it admits negative values, so the runtime cannot drop this activation and computes the layer "
           "before it in float. Use a grid that starts at 0.");
    }
  }

  void check_pairs(const std::string& tensor, const Node* producer) {
    const auto found = original_.pairs.find(tensor);
    if (found == original_.pairs.end()) return;
    const std::vector<Pair>& pairs = found->second;
    const auto rule = producer ? target_.operators.find(producer->op) : target_.operators.end();
    const bool closes_group = rule != target_.operators.end() && rule->second.needs_quantized_result;
    if (!wanted_.contains(tensor) && !closes_group) {
      warn("needless-pair", pairs.front().node,
           formatted("No INT8 kernel needs '{}' quantized. The pair costs accuracy, and splits any kernel that would "
                     "have spanned it. Remove it.",
                     tensor));
    } else if (std::ranges::any_of(pairs, [&](const Pair& pair) { return pair.grid != pairs.front().grid; })) {
      warn("several-grids", pairs.back().node,
           formatted("'{}' is quantized on several grids, so its producer must write floats. Share one pair.", tensor));
    }
  }

  const Unquantized& original_;
  const Graph& graph_;
  GraphIndex index_;
  const Target& target_;
  const std::map<std::string, std::string>& float_nodes_;
  Placement placement_;
  std::set<std::string> wanted_;   ///< Tensors on which a pair serves an INT8 kernel.
  std::set<std::string> carried_;  ///< Tensors that hold dequantized values, though no DQ writes them.
  bool warned_of_saturation_ = false;
  std::vector<Finding> findings_;
};

/// Whether a recurrent layer has 8-bit weights and a known range for its hidden state.
bool runs_in_int8(const Unquantized& original, const Node& node) {
  return original.operand(node, RecurrentInput::kWeights) &&
         original.operand(node, RecurrentInput::kRecurrentWeights) &&
         (find_hidden_scale(original.model, node.name) || !node.has_input(RecurrentInput::kFirstHidden));
}

}  // namespace

std::string unjudged_pairs(const Graph& graph, const Target& target) {
  for (const Node& node : graph.nodes) {
    const Tensor* zero_point = is_quantize(node) && node.has_input(2) ? graph.constant(node.inputs[2]) : nullptr;
    const DataType type = zero_point ? zero_point->type() : DataType::Unknown;
    if (type == DataType::Float8E4M3) return "FP8";
    if (target.has_wide_activations && (type == DataType::UInt16 || type == DataType::Int16)) return "16-bit";
  }
  return "";
}

Terms terms_for(const Unquantized& original, Target target) {
  target.multiplies_activations = true;
  Terms terms{.target = std::move(target)};
  terms.choices.zero_points = terms.target.mixes_formats;
  for (const Node& node : original.model.graph.nodes) {
    if (is_recurrent(node) && !runs_in_int8(original, node)) terms.choices.float_nodes[node.name] = "it was float";
    if (!is_weighted(node)) continue;
    const auto layout = weight_layout(original.model.graph, node);
    const bool quantized = layout ? original.operand(node, layout->input) != nullptr
                                  : original.operand(node, 0) && original.operand(node, 1);
    // Octile gives a verdict to the layers that it has kept in float. Those with a grid for each token read floats too.
    const bool is_kept = terms.target.mixes_formats && (find_fp16_verdict(original.model, node.name).has_value() ||
                                                        original.token_readers.contains(node.name));
    if (!quantized || (is_kept && !original.operand(node, 0))) terms.choices.float_nodes[node.name] = "it was float";
  }
  return terms;
}

std::vector<Finding> lint_model(Model quantized, const Target& target) {
  fold_parameters(quantized);
  std::vector<Finding> findings = check_acceptance(quantized, target);
  std::set<std::string> rejected;
  for (const Finding& finding : findings) {
    if (finding.rule == "no-kernel") rejected.insert(finding.node);
  }
  if (!is_quantized(quantized.graph)) {
    std::erase_if(findings, [](const Finding& finding) { return finding.severity != Severity::Error; });
    findings.push_back({.rule = "not-quantized",
                        .message = "The model has no Q/DQ nodes, so it runs in float. Use 'octile quantize'."});
    return findings;
  }
  if (const std::string pairs = unjudged_pairs(quantized.graph, target); !pairs.empty()) {
    findings.push_back(
        {.rule = "not-judged",
         .message = formatted("The model has {} pairs, and lint judges the places of 8-bit integers only.", pairs)});
    return findings;
  }
  const Unquantized original = unquantize(std::move(quantized));
  const Terms terms = terms_for(original, target);
  for (Finding& finding : PlacementCheck(original, terms).run()) {
    if (!rejected.contains(finding.node)) findings.push_back(std::move(finding));
  }
  return findings;
}

}  // namespace octile
