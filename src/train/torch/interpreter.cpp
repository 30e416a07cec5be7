#include "train/torch/interpreter.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"
#include "train/protocol.h"

namespace octile::train {
namespace {

constexpr std::array<std::pair<DataType, at::ScalarType>, 10> kTypes{{
    {DataType::Float32, at::kFloat},
    {DataType::Float64, at::kDouble},
    {DataType::Float16, at::kHalf},
    {DataType::BFloat16, at::kBFloat16},
    {DataType::Int64, at::kLong},
    {DataType::Int32, at::kInt},
    {DataType::Int16, at::kShort},
    {DataType::Int8, at::kChar},
    {DataType::UInt8, at::kByte},
    {DataType::Bool, at::kBool},
}};

at::Tensor view_of(Tensor& tensor) { return at::from_blob(tensor.data(), tensor.shape(), torch_type(tensor.type())); }

Rule find_rule(const Node& node) {
  static const Rules kStandard = [] {
    Rules rules = tensor_rules();
    rules.merge(layer_rules());
    return rules;
  }();
  static const Rules kTraining = training_rules();
  const Rules& rules = node.domain == kTrainingDomain ? kTraining : kStandard;
  if (rules.contains(node.op) && (node.domain.empty() || node.domain == kTrainingDomain)) return rules.at(node.op);
  fail_input(
      "Cannot compute gradients through '{}': the trainer has no operator {}. docs/training.md lists those it has.",
      node.name, node.op);
}

}  // namespace

at::ScalarType torch_type(DataType type) {
  const auto* const found = std::ranges::find(kTypes, type, &decltype(kTypes)::value_type::first);
  if (found == kTypes.end()) fail_input("Cannot compute gradients: the trainer has no type {}.", type_name(type));
  return found->second;
}

at::Tensor to_torch(const Tensor& tensor, at::Device device) {
  Tensor shared = tensor;
  const at::Tensor copy = view_of(shared).to(device, torch_type(tensor.type()), false, true);
  const bool is_image = tensor.shape().size() == 4 && tensor.type() == DataType::Float32;
  return is_image ? copy.clone(at::MemoryFormat::ChannelsLast) : copy;
}

Tensor from_torch(const at::Tensor& tensor) {
  const auto* const found = std::ranges::find(kTypes, tensor.scalar_type(), &decltype(kTypes)::value_type::second);
  Tensor copy(found->first, tensor.sizes().vec());
  view_of(copy).copy_(tensor.detach());
  return copy;
}

Call::Call(Interpreter& interpreter, const Node& running, const Values& values, Pass how)
    : node(running), pass(how), interpreter_(interpreter), values_(values) {
  for (const std::string& input : node.inputs) {
    const bool is_on_host = values.contains(input) ? values.at(input).is_cpu() : interpreter.on_host_.contains(input);
    runs_on_host_ = runs_on_host_ && (input.empty() || is_on_host);
  }
}

at::Tensor Call::operator[](std::size_t input) const {
  if (runs_on_host_) return on_host(input);
  const auto found = values_.find(node.inputs.at(input));
  if (found == values_.end()) return interpreter_.on_device_.at(node.inputs[input]);
  interpreter_.has_copied_ = interpreter_.has_copied_ || found->second.device() != interpreter_.device_;
  return found->second.to(interpreter_.device_);
}

std::optional<at::Tensor> Call::optional(std::size_t input) const {
  return has(input) ? std::optional((*this)[input]) : std::nullopt;
}

at::Tensor Call::on_host(std::size_t input) const {
  const std::string& name = node.inputs.at(input);
  if (interpreter_.on_host_.contains(name)) return interpreter_.on_host_.at(name);
  const at::Tensor& value = values_.contains(name) ? values_.at(name) : interpreter_.on_device_.at(name);
  interpreter_.has_copied_ = interpreter_.has_copied_ || !value.is_cpu();
  return value.cpu();
}

Shape Call::integers(std::size_t input) const { return has(input) ? to_integers(from_torch(on_host(input))) : Shape{}; }

double Call::number(std::size_t input, double otherwise) const {
  return has(input) ? on_host(input).item().toDouble() : otherwise;
}

std::int64_t Call::axis(std::int64_t otherwise) const {
  const std::int64_t given = node.integer("axis", otherwise);
  return given < 0 ? given + (*this)[0].dim() : given;
}

std::string Call::text(std::string_view attribute, const char* otherwise) const {
  return node.attribute<std::string>(attribute, otherwise);
}

void Call::require(bool condition, std::string_view what) const {
  if (!condition)
    fail_input("Cannot compute gradients through '{}': the trainer does not support {}.", node.name, what);
}

Interpreter::Interpreter(const Graph& graph, const std::set<std::string>& variables, at::Device device)
    : nodes_(graph.nodes), device_(device) {
  for (const Node& node : nodes_) rules_.push_back(find_rule(node));
  for (const auto& [name, value] : graph.constants) {
    on_device_[name] = to_torch(value, device);
    if (!variables.contains(name)) on_host_[name] = device.is_cpu() ? on_device_[name] : to_torch(value, at::kCPU);
  }
}

void Interpreter::run_node(std::size_t position, Values& values, Pass pass) {
  const Node& node = nodes_[position];
  Call call(*this, node, values, pass);
  try {
    values[node.outputs[0]] = rules_[position](call);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    fail_input("Cannot run '{}' ({}) in the trainer: {}", node.name, node.op, error.what_without_backtrace());
  }
  for (std::size_t output = 1; output < node.outputs.size(); ++output) {
    if (node.outputs[output].empty()) continue;
    call.require(output <= call.later_outputs.size(), "its further outputs");
    values[node.outputs[output]] = call.later_outputs[output - 1];
  }
}

Values Interpreter::run(Values values, const std::vector<std::string>& wanted, Pass pass) {
  // From the back: which nodes are needed, and which is the last to read each tensor.
  std::set<std::string> needed(wanted.begin(), wanted.end());
  std::map<std::size_t, std::vector<std::string>> last_reads;
  for (std::size_t position = nodes_.size(); position-- > 0;) {
    const Node& node = nodes_[position];
    if (std::ranges::none_of(node.outputs, [&](const std::string& output) { return needed.contains(output); }))
      continue;
    std::vector<std::string>& last = last_reads[position];
    for (const std::string& input : node.inputs) {
      if (!input.empty() && needed.insert(input).second) last.push_back(input);
    }
  }
  for (const auto& [position, last] : last_reads) {
    run_node(position, values, pass);
    for (const std::string& tensor : last) values.erase(tensor);
  }
  Values results;
  for (const std::string& tensor : wanted)
    results[tensor] = values.contains(tensor) ? values[tensor] : constant(tensor);
  return results;
}

}  // namespace octile::train
