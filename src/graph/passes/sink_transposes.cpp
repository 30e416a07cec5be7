// Exporters of NHWC models wrap each convolution in Transposes. For a node f that works in any layout,
// f(Transpose(x)) = Transpose(f'(x)), where f' has its axes and constants permuted. So a Transpose can travel down to
// the next one, and the two become one or none.

#include <algorithm>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/passes/passes.h"

namespace octile {
namespace {

using Order = std::vector<std::int64_t>;

/// A tensor that equals Transpose(source, order).
struct View {
  std::string source;
  Order order;
};

Order inverse(const Order& order) {
  Order result(order.size());
  for (std::int64_t axis = 0; axis < std::ssize(order); ++axis) result[order[axis]] = axis;
  return result;
}

bool is_permutation(Order order) {
  std::ranges::sort(order);
  return !order.empty() && order.front() == 0 && order.back() == std::ssize(order) - 1 &&
         std::ranges::adjacent_find(order) == order.end();
}

/// Whether all inputs are data in one layout.
bool joins_inputs(const Node& node) {
  return is_one_of(node, {"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "PRelu", "Concat"});
}

bool is_reduction(const Node& node) { return is_one_of(node, {"ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum"}); }

bool works_in_any_layout(const Node& node) {
  return joins_inputs(node) || is_reduction(node) ||
         is_one_of(node, {"Abs",  "Cast",    "Clip",        "DequantizeLinear", "Elu",        "Erf",
                          "Exp",  "Gelu",    "HardSigmoid", "HardSwish",        "LeakyRelu",  "Log",
                          "Mish", "Neg",     "Pad",         "QuantizeLinear",   "Reciprocal", "Relu",
                          "Selu", "Sigmoid", "Softmax",     "Softplus",         "Split",      "Sqrt",
                          "Tanh"});
}

/// The tensors from which a Transpose or a reduction, where a travelling Transpose may end, can be reached.
std::unordered_set<std::string> find_promising(const Graph& graph) {
  std::unordered_set<std::string> promising;
  const auto is_promising = [&](const std::string& tensor) { return promising.contains(tensor); };
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (is_reduction(node) && node.integer("keepdims", 1) == 0) promising.insert(node.outputs[0]);
    if (node.is("Transpose") || (works_in_any_layout(node) && std::ranges::any_of(node.outputs, is_promising))) {
      promising.insert(node.inputs.begin(), node.inputs.end());
    }
  }
  return promising;
}

class Sinker {
 public:
  explicit Sinker(Graph& graph) : graph_(graph), names_(graph), promising_(find_promising(graph)) {}

  void run() {
    for (Node& node : std::exchange(graph_.nodes, {})) {
      if (node.is("Transpose")) {
        emit_transpose(std::move(node));
      } else if (!sink_through(node)) {
        graph_.nodes.push_back(std::move(node));
      }
    }
  }

 private:
  [[nodiscard]] const View* view(const std::string& tensor) const {
    const auto found = views_.find(tensor);
    return found == views_.end() ? nullptr : &found->second;
  }

  void emit_transpose(Node node) {
    Order order = node.integers("perm");
    if (is_permutation(order)) {
      if (const View* first = view(node.inputs[0]); first && first->order.size() == order.size()) {
        for (std::int64_t& axis : order) axis = first->order[axis];
        node.inputs[0] = first->source;
        node.attributes["perm"] = order;
      }
      if (std::ranges::is_sorted(order)) {
        node.op = "Identity";
        node.attributes.clear();
      } else {
        views_[node.outputs[0]] = {node.inputs[0], order};
      }
    }
    graph_.nodes.push_back(std::move(node));
  }

  bool sink_through(const Node& original) {
    const auto is_promising = [&](const std::string& tensor) { return promising_.contains(tensor); };
    if (!works_in_any_layout(original) || std::ranges::none_of(original.outputs, is_promising)) return false;
    const std::size_t data_inputs = joins_inputs(original) ? original.inputs.size() : 1;
    const View* leader = nullptr;
    for (std::size_t i = 0; i < data_inputs && !leader; ++i) leader = view(original.inputs[i]);
    if (!leader) return false;

    Order order = leader->order;
    Node node = original;
    for (std::size_t i = 0; i < data_inputs; ++i) {
      if (!untranspose(node.inputs[i], order)) return false;
    }
    if (!(is_reduction(node) ? move_reduction(node, order) : move_axes(node, order))) return false;
    for (std::string& output : node.outputs) {
      if (order.size() > 1) output = names_.take(output.append("_untransposed"));
    }
    graph_.nodes.push_back(node);
    for (std::size_t i = 0; i < node.outputs.size() && order.size() > 1; ++i) {
      emit_transpose(transpose(node.outputs[i], original.outputs[i], order));
    }
    return true;
  }

  Node transpose(const std::string& input, const std::string& output, const Order& order) {
    return {.name = names_.take(output + "_transpose"),
            .op = "Transpose",
            .inputs = {input},
            .outputs = {output},
            .attributes = {{"perm", order}}};
  }

  /// Replaces `tensor` by one that gives it when transposed by `order`, if that costs next to nothing.
  bool untranspose(std::string& tensor, const Order& order) {
    if (const View* own = view(tensor); own && own->order == order) {
      tensor = own->source;
      return true;
    }
    const TensorSpec* spec = graph_.spec(tensor);
    if (!spec || !is_static(*spec) || spec->shape.size() > order.size()) return false;
    Shape shape = spec->shape;
    shape.insert(shape.begin(), order.size() - shape.size(), 1);
    const Order back = inverse(order);
    if (const Tensor* value = graph_.constant(tensor); value && element_size(value->type()) > 0) {
      if (spec->shape.empty()) return true;
      tensor = add_constant(graph_, names_, tensor + "_untransposed", transposed(value->reshaped(shape), back));
      return true;
    }
    // With one long axis, such as a gate or a dequantized bias, the elements keep their order.
    if (std::ranges::count(shape, 1) + 1 < std::ssize(shape) || element_count(shape) == 0) return false;
    Shape moved;
    for (const std::int64_t axis : back) moved.push_back(shape[axis]);
    const std::string output = names_.take(tensor + "_untransposed");
    graph_.nodes.push_back({.name = names_.take(output + "_reshape"),
                            .op = "Reshape",
                            .inputs = {tensor, add_constant(graph_, names_, output + "_shape", integer_list(moved))},
                            .outputs = {output}});
    tensor = output;
    return true;
  }

  static bool move_axis(std::int64_t& axis, const Order& order) {
    if (axis < -std::ssize(order) || axis >= std::ssize(order)) return false;
    axis = order[axis < 0 ? axis + std::ssize(order) : axis];
    return true;
  }

  bool move_axes(Node& node, const Order& order) {
    if (node.op == "Pad") return move_pads(node, order);
    std::int64_t axis = node.op == "Softmax" ? -1 : 0;
    if (is_one_of(node, {"QuantizeLinear", "DequantizeLinear"})) {
      const Tensor* scales = constant_input(graph_, node, 1);
      if (!scales || scales->shape().size() > 1) return false;
      if (scales->size() == 1) return true;
      axis = 1;
    } else if (!is_one_of(node, {"Concat", "Split", "Softmax"})) {
      return true;
    }
    axis = node.integer("axis", axis);
    if (!move_axis(axis, order)) return false;
    node.attributes["axis"] = axis;
    return true;
  }

  bool move_pads(Node& node, const Order& order) {
    const Tensor* amounts = constant_input(graph_, node, 1);
    if (!amounts || node.has_input(3) || amounts->size() != 2 * std::ssize(order)) return false;
    const Order before = to_integers(*amounts);
    Order after(before.size());
    for (std::size_t axis = 0; axis < order.size(); ++axis) {
      after[order[axis]] = before[axis];
      after[order[axis] + order.size()] = before[axis + order.size()];
    }
    node.inputs[1] = add_constant(graph_, names_, node.name + "_pads", integer_list(after));
    return true;
  }

  /// Also removes from `order` the axes that the reduction drops.
  bool move_reduction(Node& node, Order& order) {
    const Tensor* listed = constant_input(graph_, node, 1);
    Order axes = listed ? to_integers(*listed) : node.integers("axes");
    if (axes.empty() || !std::ranges::all_of(axes, [&](std::int64_t& axis) { return move_axis(axis, order); })) {
      return false;
    }
    std::ranges::sort(axes);
    if (listed) {
      node.inputs[1] = add_constant(graph_, names_, node.name + "_axes", integer_list(axes));
    } else {
      node.attributes["axes"] = axes;
    }
    if (node.integer("keepdims", 1) != 0) return true;
    std::erase_if(order, [&](std::int64_t axis) { return std::ranges::binary_search(axes, axis); });
    for (std::int64_t& axis : order) axis -= std::ranges::lower_bound(axes, axis) - axes.begin();
    return std::ranges::adjacent_find(axes) == axes.end();
  }

  Graph& graph_;
  NameSource names_;
  std::unordered_set<std::string> promising_;
  std::unordered_map<std::string, View> views_;
};

std::int64_t count_transposes(const Graph& graph) {
  return std::ranges::count_if(graph.nodes, [](const Node& node) { return node.is("Transpose"); });
}

/// Lists each original Transpose that has gone on a node that read its result, or else made its input.
void record_vanished(const Graph& before, Graph& after) {
  const GraphIndex index(before);
  std::unordered_map<std::string, Node*> survivors;
  for (Node& node : after.nodes) survivors[node.name] = &node;
  for (const Node& node : before.nodes) {
    if (!node.is("Transpose") || survivors.contains(node.name)) continue;
    const std::span<const int> readers = index.consumers(node.outputs[0]);
    std::vector<int> neighbours(readers.begin(), readers.end());
    neighbours.push_back(index.producer(node.inputs[0]));
    const auto heir = std::ranges::find_if(
        neighbours, [&](int position) { return position >= 0 && survivors.contains(before.nodes[position].name); });
    if (heir != neighbours.end()) absorb(*survivors[before.nodes[*heir].name], node);
  }
}

}  // namespace

bool sink_transposes(Graph& graph) {
  const std::int64_t before = count_transposes(graph);
  if (before == 0) return false;
  // A Transpose that travels down two branches becomes two, so the result is kept only if it has fewer.
  Graph result = graph;
  Sinker(result).run();
  remove_dead_nodes(result);
  if (count_transposes(result) >= before) return false;
  record_vanished(graph, result);
  graph = std::move(result);
  return true;
}

}  // namespace octile
