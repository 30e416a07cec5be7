#include "targets/gelu.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/onnx_io.h"
#include "graph/simplify.h"
#include "targets/qdq.h"

namespace octile {
namespace {

constexpr std::int64_t kGeluOpset = 20;

struct GeluFinder {
  const Graph& graph;
  GraphIndex index{graph};

  [[nodiscard]] bool is_number(const std::string& tensor, double number) const {
    const Tensor* constant = graph.constant(tensor);
    return constant && constant->size() == 1 && constant->shape().size() <= 1 &&
           std::abs(to_floats(*constant)[0] - number) < 1e-4;
  }

  /// x, if `tensor` is `op` of x and that number; else "".
  [[nodiscard]] std::string operand(const std::string& tensor, std::string_view op, double number) const {
    const Node* node = made_by(graph, index, tensor, op);
    if (node && is_number(node->inputs[1], number)) return node->inputs[0];
    return node && op != "Div" && is_number(node->inputs[0], number) ? node->inputs[1] : "";
  }

  /// x, if `tensor` is 1 + erf(x / sqrt 2); else "".
  [[nodiscard]] std::string gated(const std::string& tensor) const {
    const Node* erf = made_by(graph, index, operand(tensor, "Add", 1), "Erf");
    if (!erf) return "";
    const std::string divided = operand(erf->inputs[0], "Div", std::numbers::sqrt2);
    return divided.empty() ? operand(erf->inputs[0], "Mul", 1 / std::numbers::sqrt2) : divided;
  }

  /// x, if `node` ends the GELU of x; else "".
  [[nodiscard]] std::string input_of(const Node& node) const {
    for (std::size_t side = 0; node.is("Mul") && side < 2; ++side) {
      const Node* inner = made_by(graph, index, node.inputs[side], "Mul");
      if (!inner) continue;
      const std::array factors{inner->inputs[0], inner->inputs[1], node.inputs[1 - side]};
      if (std::ranges::none_of(factors, [&](const std::string& factor) { return is_number(factor, 0.5); })) continue;
      for (const std::string& factor : factors) {
        if (std::string x = gated(factor); !x.empty() && std::ranges::count(factors, x) > 0) return x;
      }
    }
    return "";
  }
};

}  // namespace

void join_gelus(Model& model) {
  const auto is_found = [finder = GeluFinder{model.graph}](const Node& node) { return !finder.input_of(node).empty(); };
  if (std::ranges::none_of(model.graph.nodes, is_found)) return;
  upgrade_opset(model, kGeluOpset);
  const GeluFinder finder{model.graph};
  for (Node& node : model.graph.nodes) {
    const std::string x = finder.input_of(node);
    if (x.empty()) continue;
    node.op = "Gelu";
    node.inputs = {x};
  }
  remove_dead_nodes(model.graph);
  infer_shapes(model);
}

}  // namespace octile
