#include "graph/recurrent.h"

#include <cmath>
#include <ranges>
#include <vector>

#include "core/error.h"
#include "core/text.h"
#include "graph/edit.h"

namespace octile {
namespace {

constexpr const char* kHiddenScales = "octile.hidden_scale.";

std::string hidden_scale_key(const std::string& node) { return formatted("{}v1:{}", kHiddenScales, node); }

/// Overlooked, an entry of another version would leave its layer on a wrong grid.
void refuse_other_versions(const Model& model) {
  // The keys are sorted, and ';' follows ':'.
  for (const std::string& start : {std::string(kHiddenScales), formatted("{}v1;", kHiddenScales)}) {
    const auto entry = model.metadata.lower_bound(start);
    if (entry == model.metadata.end()) continue;
    if (!entry->first.starts_with(kHiddenScales) || entry->first.starts_with(hidden_scale_key(""))) continue;
    fail_input("Cannot run '{}': its metadata '{}' is from a later release, and this one reads v1. Upgrade Octile.",
               model.source, entry->first);
  }
}

/// The one input of `node` that is not a constant, if the result has the same first two axes; else "".
std::string leading_input(const Graph& graph, const Node& node) {
  if (node.is("Gather")) return node.integer("axis", 0) == 0 ? node.inputs[1] : "";  // An embedding.
  if (!is_one_of(node, {"Add", "Cast", "Clip", "DequantizeLinear", "Div", "Dropout", "Identity", "LayerNormalization",
                        "MatMul", "Mul", "QuantizeLinear", "Relu", "Sigmoid", "Sub", "Tanh"})) {
    return "";
  }
  return node.inputs[graph.constant(node.inputs[0]) && node.has_input(1) ? 1 : 0];
}

bool has_default_activations(const Node& node) {
  const std::size_t period = node.is("LSTM") ? 3 : 2;
  for (std::size_t i = 0; const std::string& name : node.attribute("activations", std::vector<std::string>{})) {
    if (lower_case(name) != (i++ % period == 0 ? "sigmoid" : "tanh")) return false;
  }
  return true;
}

}  // namespace

bool is_recurrent(const Node& node) { return is_one_of(node, {"LSTM", "GRU", "RNN"}); }

std::string why_not_standard_cell(const Node& node) {
  if (!is_one_of(node, {"LSTM", "GRU"})) return "it is neither an LSTM nor a GRU";
  if (node.has_input(RecurrentInput::kPeepholes)) return "it has peepholes";
  if (node.attributes.contains("clip")) return "it clips its gates";
  if (node.integer("input_forget", 0) != 0) return "it couples its input and forget gates";
  if (node.is("GRU") && node.integer("linear_before_reset", 0) == 0) {
    return "it resets its state before the recurrent weights (linear_before_reset is 0)";
  }
  return has_default_activations(node) ? "" : "it has activations other than Sigmoid and Tanh";
}

std::set<std::string> time_major_inputs(const Graph& graph) {
  std::set<std::string> tensors;
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (is_recurrent(node) && node.integer("layout", 0) == 0) tensors.insert(node.inputs[0]);
    if (!node.outputs.empty() && !node.outputs[0].empty() && tensors.contains(node.outputs[0]))
      tensors.insert(leading_input(graph, node));
  }
  std::set<std::string> inputs;
  for (const TensorSpec& input : graph.inputs) {
    if (tensors.contains(input.name)) inputs.insert(input.name);
  }
  return inputs;
}

void set_hidden_scale(Model& model, const std::string& node, float scale) {
  model.metadata[hidden_scale_key(node)] = formatted("{}", scale);
}

std::optional<float> find_hidden_scale(const Model& model, const std::string& node) {
  refuse_other_versions(model);
  const auto found = model.metadata.find(hidden_scale_key(node));
  if (found == model.metadata.end()) return std::nullopt;
  const auto scale = static_cast<float>(parse_number(found->second).value_or(0));
  if (scale > 0 && std::isnormal(scale)) return scale;
  fail_input("Cannot run '{}': its metadata '{}' is '{}', which is not a positive scale. Correct or remove that entry.",
             model.source, found->first, found->second);
}

}  // namespace octile
