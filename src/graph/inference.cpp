#include "graph/inference.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"
#include "graph/model_limits.h"
#include "graph/onnx_io.h"

namespace octile {
namespace {

/// ONNX's rule takes a Reshape's target on trust.
std::string reshape_fault(const Node& node, const Inference& known) {
  if (!node.is("Reshape")) return "";
  const TensorSpec* from = known.spec(node.inputs[0]);
  const TensorSpec* to = known.spec(node.outputs[0]);
  if (!from || !to || !is_static(*from) || !is_static(*to)) return "";
  if (element_count(from->shape) == element_count(to->shape)) return "";
  return formatted("it reshapes {} to {}", shape_text(from->shape), shape_text(to->shape));
}

void require_within_limits(const TensorSpec& spec, const Node* maker) {
  const std::string excess = shape_excess(spec.shape);
  if (excess.empty()) return;
  if (!maker) fail_input("The input '{}' has {}. Use smaller inputs.", spec.name, excess);
  fail_input("Node '{}' ({}) would make a tensor with {}. Check its attributes and the sizes of its inputs.",
             maker->name, maker->op, excess);
}

}  // namespace

Inference::Inference(Graph& graph, const std::map<std::string, std::int64_t>& opsets, const Inference* outer)
    : graph_(graph), opsets_(opsets), outer_(outer), declared_(std::exchange(graph.specs, {})) {
  for (const TensorSpec& output : graph.outputs) {
    if (output.type != DataType::Unknown) declared_[output.name].type = output.type;
  }
  for (const TensorSpec& input : graph.inputs) {
    require_within_limits(input, nullptr);
    if (input.type != DataType::Unknown) graph.specs[input.name] = input;
  }
  for (const auto& [name, value] : graph.constants) declare_constant(name);
}

std::string Inference::infer(const Node& node) {
  for (const std::string& output : node.outputs) graph_.specs.erase(output);
  std::string fault = apply_onnx_rule(node, *this, graph_);
  infer_native_shapes(node, *this, graph_);
  for (const std::string& output : node.outputs) {
    const TensorSpec* inferred = graph_.spec(output);
    if (inferred && fault.empty()) require_within_limits(*inferred, &node);
  }
  if (fault.empty()) fault = reshape_fault(node, *this);
  for (const std::string& output : node.outputs) {
    const TensorSpec* inferred = graph_.spec(output);
    if (inferred && !fault.empty()) {
      graph_.specs[output] = {.name = output, .type = inferred->type};
    } else if (const TensorSpec* declared = inferred ? nullptr : declared_.find(output)) {
      graph_.specs[output] = {.name = output, .type = declared->type};
    }
  }
  const TensorSpec* result = node.outputs.size() == 1 ? graph_.spec(node.outputs[0]) : nullptr;
  if (result && is_shape_like(*result) && node.domain.empty()) {
    std::optional<Extents> values = compute_extents(node, *this);
    if (values && std::ssize(*values) == element_count(result->shape)) extents_[result->name] = std::move(*values);
  }
  return fault;
}

void Inference::declare_constant(const std::string& tensor) {
  const Tensor& value = graph_.constants.at(tensor);
  graph_.specs[tensor] = {.name = tensor, .type = value.type(), .has_rank = true, .shape = value.shape()};
}

const TensorSpec* Inference::spec(const std::string& tensor) const {
  const TensorSpec* own = graph_.spec(tensor);
  return own || !outer_ ? own : outer_->spec(tensor);
}

const Tensor* Inference::constant(const std::string& tensor) const {
  return graph_.spec(tensor) || !outer_ ? graph_.constant(tensor) : outer_->constant(tensor);
}

const Opaque* Inference::other_type(const std::string& tensor) const {
  if (const auto own = graph_.other_types.find(tensor); own != graph_.other_types.end()) return &own->second;
  return outer_ ? outer_->other_type(tensor) : nullptr;
}

std::optional<Extents> Inference::extents(const std::string& tensor) const {
  const TensorSpec* own = graph_.spec(tensor);
  if (!own) return outer_ ? outer_->extents(tensor) : std::nullopt;
  if (!is_shape_like(*own)) return std::nullopt;
  if (const Tensor* value = graph_.constant(tensor)) {
    Extents numbers;
    for (const std::int64_t number : to_integers(*value)) numbers.push_back({.value = number});
    return numbers;
  }
  const Extents* computed = extents_.find(tensor);
  return computed ? *computed : Extents(element_count(own->shape));
}

bool is_shape_like(const TensorSpec& spec) {
  constexpr std::int64_t kLongest = 64;
  const bool whole = spec.type == DataType::Int64 || spec.type == DataType::Int32 || spec.type == DataType::Bool;
  return whole && is_static(spec) && (spec.shape.empty() || (spec.shape.size() == 1 && spec.shape[0] <= kLongest));
}

void infer_shapes(Model& model) {
  Inference inference(model.graph, model.opsets);
  for (const Node& node : model.graph.nodes) inference.infer(node);
}

}  // namespace octile
