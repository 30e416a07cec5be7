// Keras, JAX and einops write linear layers and attention as Einsum, which no quantizer or INT8 kernel takes. Most are
// a MatMul between Transposes: [rows..., batch..., row, inner...] times [batch..., inner..., columns...].

#include <algorithm>
#include <utility>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/einsum.h"
#include "graph/passes/passes.h"

namespace octile {
namespace {

/// A tensor, and the label of each of its axes.
struct Labelled {
  std::string tensor;
  std::string labels;
};

struct Product {
  Labelled left;
  Labelled right;  ///< The constant, if there is one.
  std::string result;
  std::string batch;  ///< These four divide the labels by the part that they play.
  std::string rows;
  std::string inner;
  std::string columns;
};

bool has(const std::string& labels, char label) { return labels.find(label) != std::string::npos; }

bool has_repeats(const std::string& labels) {
  return std::ranges::any_of(labels, [&](char label) { return std::ranges::count(labels, label) > 1; });
}

Shape sizes_of(const Graph& graph, const Labelled& operand, const std::string& labels) {
  Shape sizes;
  for (const char label : labels) sizes.push_back(graph.spec(operand.tensor)->shape[operand.labels.find(label)]);
  return sizes;
}

std::optional<Product> as_product(const Graph& graph, const Node& node) {
  const std::optional<EinsumLabels> labels = einsum_labels(graph, node);
  if (!labels || !is_float(graph.spec(node.inputs[0])->type)) return std::nullopt;
  if (has_repeats(labels->left) || has_repeats(labels->right) || has_repeats(labels->result)) return std::nullopt;
  Product p{.result = labels->result};
  p.left = {node.inputs[0], labels->left};
  p.right = {node.inputs[1], labels->right};
  if (graph.constant(p.left.tensor)) std::swap(p.left, p.right);
  for (const char label : p.left.labels) {
    (!has(p.right.labels, label) ? p.rows : has(p.result, label) ? p.batch : p.inner) += label;
  }
  for (const char label : p.right.labels) {
    if (!has(p.left.labels, label)) p.columns += label;
  }
  if (p.rows.empty() || p.inner.empty() || p.columns.empty()) return std::nullopt;
  if (!std::ranges::is_permutation(p.rows + p.batch + p.columns, p.result)) return std::nullopt;

  // Only a constant is sure to tell the sizes of the axes to merge.
  const Tensor* weights = graph.constant(p.right.tensor);
  if ((p.inner.size() > 1 || p.columns.size() > 1) && (!weights || weights->size() == 0)) return std::nullopt;
  // An Einsum would broadcast an inner axis of length 1.
  const auto agree = [](std::int64_t a, std::int64_t b) { return a == b || (std::min(a, b) < 0 && a != 1 && b != 1); };
  if (!std::ranges::equal(sizes_of(graph, p.left, p.inner), sizes_of(graph, p.right, p.inner), agree))
    return std::nullopt;
  return p;
}

class Expander {
 public:
  explicit Expander(Graph& graph) : graph_(graph), names_(graph) {}

  void keep(Node node) { nodes_.push_back(std::move(node)); }

  void expand(const Node& einsum, const Product& p) {
    name_ = einsum.name;
    const std::string leading = p.rows.substr(0, p.rows.size() - 1) + p.batch + p.rows.back();
    std::string left = transposed(p.left, leading + p.inner);
    std::string right = transposed(p.right, p.batch + p.inner + p.columns);
    const Shape inner = sizes_of(graph_, p.right, p.inner);
    const Shape columns = sizes_of(graph_, p.right, p.columns);
    if (inner.size() > 1) left = reshaped(left, leading.size(), {element_count(inner)});
    if (inner.size() > 1 || columns.size() > 1)
      right = reshaped(right, p.batch.size(), {element_count(inner), element_count(columns)});
    std::string product = add("MatMul", {left, right});
    nodes_.back().name = einsum.name;
    nodes_.back().absorbed = einsum.absorbed;
    if (columns.size() > 1) product = reshaped(product, leading.size(), columns);
    transposed({product, leading + p.columns}, p.result);
    nodes_.back().outputs = einsum.outputs;
  }

  std::vector<Node> nodes() && { return std::move(nodes_); }

 private:
  std::string add(const std::string& op, std::vector<std::string> inputs) {
    const std::string name = names_.take(name_ + "/" + op);
    nodes_.push_back({.name = name, .op = op, .inputs = std::move(inputs), .outputs = {name}});
    return name;
  }

  std::string transposed(const Labelled& x, const std::string& labels) {
    if (x.labels == labels) return x.tensor;
    std::vector<std::int64_t> order;
    for (const char label : labels) order.push_back(static_cast<std::int64_t>(x.labels.find(label)));
    const std::string result = add("Transpose", {x.tensor});
    nodes_.back().attributes["perm"] = order;
    return result;
  }

  /// Keeps the first `kept` axes, whatever their lengths.
  std::string reshaped(const std::string& x, std::size_t kept, Shape rest) {
    rest.insert(rest.begin(), kept, 0);
    return add("Reshape", {x, add_constant(graph_, names_, name_ + "/shape", integer_list(rest))});
  }

  Graph& graph_;
  NameSource names_;
  std::string name_;  ///< Of the Einsum at hand.
  std::vector<Node> nodes_;
};

}  // namespace

bool expand_einsums(Graph& graph) {
  if (std::ranges::none_of(graph.nodes, [&](const Node& node) { return as_product(graph, node).has_value(); }))
    return false;
  Expander expander(graph);
  for (Node& node : graph.nodes) {
    if (const std::optional<Product> product = as_product(graph, node)) {
      expander.expand(node, *product);
    } else {
      expander.keep(std::move(node));
    }
  }
  graph.nodes = std::move(expander).nodes();
  return true;
}

}  // namespace octile
