// One sweep infers and folds, since each feeds the other. Shape arithmetic, casts and reshapes are computed here.
// Other constant nodes wait, and go to the evaluator together when a shape depends on one or the sweep ends.

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/inference.h"
#include "graph/passes/passes.h"

namespace octile {
namespace {

constexpr std::size_t kLargestShape = 512;

bool is_number(DataType type) {
  return is_float(type) || is_8bit(type) || type == DataType::Int32 || type == DataType::Int64;
}

std::size_t known_bytes(const TensorSpec* spec) {
  return spec && is_static(*spec) ? Tensor(spec->type, spec->shape, nullptr).byte_size() : 0;
}

class Folder {
 public:
  Folder(Model& model, const Evaluator& evaluate, const FoldOptions& options)
      : model_(model), graph_(model.graph), evaluate_(evaluate), options_(options), known_(graph_, model.opsets) {}

  void run() {
    for (Node& node : std::exchange(graph_.nodes, {})) visit(std::move(node));
    flush();
    std::erase_if(graph_.nodes, [&](const Node& node) {
      return std::ranges::all_of(node.outputs, [&](const auto& name) { return name.empty() || graph_.constant(name); });
    });
  }

 private:
  void visit(Node node) {
    if (node.is("If") && inline_branch(node)) return;
    if (node.is("CastLike")) fix_target_type(node);
    if (options_.visited) options_.visited->push_back(node);
    std::string fault = known_.infer(node);
    // A node whose size depends on a waiting value could be of any size.
    if ((!can_wait(node) || bytes_of(node.outputs) == 0) && needs_waiting_value(node)) {
      flush();
      fault = known_.infer(node);
    }
    if (options_.foreign_shapes) infer_foreign_shapes(node, known_, graph_);
    if (!fault.empty()) {
      report_misfit(node, fault);
    } else if (const std::optional<Tensor> value = compute_here(node)) {
      return define(node.outputs[0], *value);
    } else if (can_wait(node)) {
      options_.room -= std::min(options_.room, bytes_of(node.outputs));
      waiting_nodes_.push_back(node);
      waiting_.insert(node.outputs.begin(), node.outputs.end());
      waiting_.erase("");
    }
    graph_.nodes.push_back(std::move(node));
  }

  /// A CastLike needs only the type of its second input, so as a Cast it can fold without that input's value.
  void fix_target_type(Node& node) const {
    const TensorSpec* like = graph_.spec(node.inputs[1]);
    if (!like) return;
    node.op = "Cast";
    node.attributes["to"] = static_cast<std::int64_t>(like->type);
    node.inputs.pop_back();
  }

  /// Names are unique across sub-graphs, so the branch's nodes can move out as they are.
  bool inline_branch(const Node& node) {
    if (waiting_.contains(node.inputs[0])) flush();
    const Tensor* condition = graph_.constant(node.inputs[0]);
    if (!condition || condition->size() != 1) return false;
    const auto branch = node.attribute<std::shared_ptr<const Graph>>(
        to_integers(*condition)[0] != 0 ? "then_branch" : "else_branch", nullptr);
    if (!branch || branch->outputs.size() != node.outputs.size()) return false;
    if (options_.visited) options_.visited->push_back({.name = node.name, .op = node.op, .inputs = node.inputs});
    for (const auto& [name, value] : branch->constants) define(name, value);
    for (const Node& inner : branch->nodes) visit(inner);
    for (std::size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i].empty()) continue;
      visit({.name = i == 0 ? node.name : formatted("{}/output {}", node.name, i),
             .op = "Identity",
             .inputs = {branch->outputs[i].name},
             .outputs = {node.outputs[i]}});
    }
    return true;
  }

  [[nodiscard]] std::optional<Tensor> compute_here(const Node& node) const {
    const TensorSpec* result = node.outputs.size() == 1 ? graph_.spec(node.outputs[0]) : nullptr;
    if (!result || !is_static(*result)) return std::nullopt;
    if (const Tensor* input = constant_input(graph_, node, 0)) {
      if (is_one_of(node, {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})) {
        return input->reshaped(result->shape);
      }
      if (node.is("Cast") && is_number(input->type()) && is_float(result->type)) return cast(*input, result->type);
    }
    const std::optional<Extents> extents = known_.extents(result->name);
    if (!extents) return std::nullopt;
    std::vector<std::int64_t> numbers;
    for (const Extent& extent : *extents) {
      if (!extent.value) return std::nullopt;
      numbers.push_back(*extent.value);
    }
    return cast(Tensor::from(result->shape, numbers), result->type);
  }

  /// Whether the evaluator should compute `node`. A DequantizeLinear stays, because it marks weights as INT8.
  [[nodiscard]] bool can_wait(const Node& node) const {
    if (!node.domain.empty() || is_random(node) || is_one_of(node, {"Dropout", "DequantizeLinear"}) || has_body(node))
      return false;
    for (const std::string& input : node.inputs) {
      if (!input.empty() && !graph_.constant(input) && !waiting_.contains(input)) return false;
    }
    for (const std::string& output : node.outputs) {
      // No spec tells the size of strings.
      if (!output.empty() && (!graph_.spec(output) || graph_.spec(output)->type == DataType::String)) return false;
    }
    const std::size_t written = bytes_of(node.outputs);
    return written <= 4 * bytes_of(node.inputs) + options_.largest_growth &&
           written <= std::max(options_.room, kLargestShape);
  }

  [[nodiscard]] std::size_t bytes_of(const std::vector<std::string>& tensors) const {
    std::size_t bytes = 0;
    for (const std::string& tensor : tensors) bytes += known_bytes(graph_.spec(tensor));
    return bytes;
  }

  /// Whether more could be inferred about `node` if the waiting nodes were computed.
  [[nodiscard]] bool needs_waiting_value(const Node& node) const {
    const bool settled = std::ranges::all_of(node.outputs, [&](const std::string& output) {
      const TensorSpec* spec = graph_.spec(output);
      return output.empty() || (spec && is_static(*spec) && !is_shape_like(*spec));
    });
    return !settled && std::ranges::any_of(tensors_read(node), [&](const std::string& input) {
      return waiting_.contains(input) && known_bytes(graph_.spec(input)) <= kLargestShape;
    });
  }

  void flush() {
    const std::vector<Node> nodes = std::exchange(waiting_nodes_, {});
    waiting_.clear();
    if (nodes.empty() || evaluate(nodes) || nodes.size() == 1) return;
    for (const Node& node : nodes) evaluate({node});
  }

  /// Nodes that the evaluator cannot run stay in the graph: whoever runs the model reports them, or has a kernel.
  bool evaluate(const std::vector<Node>& nodes) {
    Model part{.graph = {.nodes = nodes}, .opsets = model_.opsets, .source = model_.source};
    for (const Node& node : nodes) {
      for (const std::string& input : node.inputs) {
        if (const Tensor* value = graph_.constant(input)) part.graph.constants[input] = *value;
      }
      for (const std::string& output : node.outputs) {
        if (!output.empty()) part.graph.outputs.push_back({.name = output, .type = graph_.spec(output)->type});
      }
    }
    try {
      for (const auto& [name, value] : evaluate_(part)) define(name, value);
    } catch (const Error& error) {
      if (error.kind() == Error::Kind::Machine) throw;
      return false;
    }
    return true;
  }

  void define(const std::string& tensor, const Tensor& value) {
    graph_.constants[tensor] = value;
    known_.declare_constant(tensor);
  }

  /// ONNX's rules are stricter than runtimes in places, so only where the two agree is a complaint an error.
  void report_misfit(const Node& node, const std::string& fault) const {
    const bool strict =
        is_one_of(node, {"Add", "Concat", "Conv", "Div", "Expand", "Gemm", "MatMul", "Mul", "Reshape", "Sub", "Where"});
    const bool all_known = std::ranges::all_of(
        node.inputs, [&](const std::string& input) { return input.empty() || known_bytes(graph_.spec(input)) > 0; });
    if (!options_.reject_misfits || !strict || !all_known) return;
    std::string shapes;
    for (const TensorSpec& input : graph_.inputs) shapes += formatted(" {}:{}", input.name, shape_text(input.shape));
    fail_input("Cannot run '{}' on the shapes{}: node '{}' ({}) fails ({}). Use the shapes that it was exported for.",
               model_.source, shapes, node.name, node.op, fault);
  }

  const Model& model_;
  Graph& graph_;
  const Evaluator& evaluate_;
  FoldOptions options_;
  Inference known_;
  std::vector<Node> waiting_nodes_;
  std::unordered_set<std::string> waiting_;  ///< Their outputs.
};

}  // namespace

void fold_constants(Model& model, const Evaluator& evaluate, const FoldOptions& options) {
  Folder(model, evaluate, options).run();
}

}  // namespace octile
