#include "graph/token_rounding.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>
#include <vector>

#include "core/error.h"
#include "core/tensors.h"
#include "graph/edit.h"

namespace octile {
namespace {

/// A node, whose tensors are named by the part that they play.
struct Line {
  std::string result;
  std::string op;
  std::vector<std::string> inputs;
};

const std::vector<Line>& spelling() {
  static const std::vector<Line> kLines{{"least", "ReduceMin", {"x", "axes"}},
                                        {"most", "ReduceMax", {"x", "axes"}},
                                        {"low", "Min", {"least", "zero"}},
                                        {"high", "Max", {"most", "least_peak"}},
                                        {"range", "Sub", {"high", "low"}},
                                        {"step", "Div", {"range", "intervals"}},
                                        {"low_steps", "Div", {"low", "step"}},
                                        {"first", "Round", {"low_steps"}},
                                        {"steps", "Div", {"x", "step"}},
                                        {"shifted", "Sub", {"steps", "first"}},
                                        {"quantized", "QuantizeLinear", {"shifted", "scale", "zero_point"}},
                                        {"levels", "DequantizeLinear", {"quantized", "scale", "zero_point"}},
                                        {"whole_steps", "Add", {"levels", "first"}},
                                        {"dequantized", "Mul", {"whole_steps", "step"}}};
  return kLines;
}

const TensorMap& constants() {
  static const TensorMap kConstants{{"axes", integer_list({-1})},
                                    {"zero", Tensor::from<float>({}, {0})},
                                    {"least_peak", Tensor::from<float>({}, {kLeastTokenPeak})},
                                    {"intervals", Tensor::from<float>({}, {255})},
                                    {"scale", Tensor::from<float>({}, {1})},
                                    {"zero_point", Tensor::from<std::uint8_t>({}, {0})}};
  return kConstants;
}

bool holds(const Tensor* value, const Tensor& wanted) {
  return value && value->type() == wanted.type() && value->shape() == wanted.shape() &&
         to_floats(*value) == to_floats(wanted);
}

}  // namespace

std::string append_token_rounding(Graph& graph, NameSource& names, const std::string& tensor) {
  std::map<std::string, std::string> parts{{"x", tensor}};
  for (const auto& [part, value] : constants())
    parts[part] = add_constant(graph, names, formatted("{}_token_{}", tensor, part), value);
  for (const auto& [result, op, inputs] : spelling()) {
    const std::string& output = parts[result] = names.take(formatted("{}_token_{}", tensor, result));
    Node node{.name = names.take(formatted("{}/{}", output, op)), .op = op, .outputs = {output}};
    for (const std::string& input : inputs) node.inputs.push_back(parts.at(input));
    graph.nodes.push_back(std::move(node));
  }
  return parts.at(spelling().back().result);
}

Tensor rounded_by_token(const Tensor& x) {
  Tensor result = x.clone();
  for (std::int64_t at = 0; at < x.size(); at += x.shape().back()) {
    const std::span<float> row = result.values<float>().subspan(at, x.shape().back());
    const float low = std::min(std::ranges::min(row), 0.0F);
    const float step = (std::max(std::ranges::max(row), kLeastTokenPeak) - low) / 255;
    const float first = std::nearbyint(low / step);
    for (float& value : row) value = (std::min(std::nearbyint(value / step - first), 255.0F) + first) * step;
  }
  return result;
}

std::string token_rounding_source(const Graph& graph, const GraphIndex& index, const std::string& tensor) {
  std::map<std::string, std::string> parts{{spelling().back().result, tensor}};
  for (const Line& line : std::views::reverse(spelling())) {
    const int producer = index.producer(parts.at(line.result));
    if (producer < 0) return "";
    const Node& node = graph.nodes[producer];
    if (!node.is(line.op) || node.inputs.size() != line.inputs.size() || node.integer("keepdims", 1) != 1) return "";
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const auto constant = constants().find(line.inputs[i]);
      const bool agrees = constant != constants().end()
                              ? holds(graph.constant(node.inputs[i]), constant->second)
                              : parts.emplace(line.inputs[i], node.inputs[i]).first->second == node.inputs[i];
      if (!agrees) return "";
    }
  }
  return parts.at("x");
}

}  // namespace octile
