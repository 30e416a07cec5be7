#include "graph/recurrent.h"

#include <cmath>
#include <vector>

#include "core/error.h"
#include "core/text.h"
#include "graph/edit.h"

namespace octile {
namespace {

std::string hidden_scale_key(const std::string& node) { return "octile.hidden_scale.v1:" + node; }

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

void set_hidden_scale(Model& model, const std::string& node, float scale) {
  model.metadata[hidden_scale_key(node)] = formatted("{}", scale);
}

std::optional<float> find_hidden_scale(const Model& model, const std::string& node) {
  const auto found = model.metadata.find(hidden_scale_key(node));
  if (found == model.metadata.end()) return std::nullopt;
  const auto scale = static_cast<float>(parse_number(found->second).value_or(0));
  if (scale > 0 && std::isnormal(scale)) return scale;
  fail_input("Cannot run '{}': its metadata '{}' is '{}', which is not a positive scale. Correct or remove that entry.",
             model.source, found->first, found->second);
}

}  // namespace octile
