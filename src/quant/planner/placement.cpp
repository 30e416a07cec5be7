// Weighted layers are always quantized. Another node is quantized only between them: a forward pass finds the nodes
// whose operands come from integer kernels, and a backward pass keeps those whose result is wanted in 8 bits. So decode
// tails, masks and index arithmetic, which start or end in float, never get a grid.

#include "quant/planner/placement.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "core/error.h"
#include "graph/edit.h"
#include "graph/recurrent.h"
#include "quant/model/layers.h"
#include "quant/model/operator_traits.h"
#include "quant/model/recurrent.h"
#include "quant/plan/weights.h"

namespace octile {
namespace {

using RuleRole = OperatorRule::Role;

bool is_huge(const Tensor& constant) {
  return constant.type() == DataType::Float32 &&
         std::ranges::any_of(constant.values<float>(), [](float value) { return std::abs(value) >= 1e4F; });
}

/// A constant that hides positions from a Softmax. It would set the range of any grid after it.
bool is_mask(const Node& node, const Tensor& constant) { return is_one_of(node, {"Add", "Sub"}) && is_huge(constant); }

/// The inputs that carry values, as opposed to shapes, indices and conditions.
std::vector<int> operands_of(const Node& node) {
  if (node.is("Where")) return {1, 2};
  const bool all = has_trait(node, Trait::JoinsOperands);
  std::vector<int> operands(all ? node.inputs.size() : 1);
  std::iota(operands.begin(), operands.end(), 0);
  return operands;
}

class Placer {
 public:
  Placer(const Graph& graph, const Target& target, const std::map<std::string, std::string>& float_nodes)
      : graph_(graph), target_(target), float_nodes_(float_nodes), index_(graph), facts_(graph.nodes.size()) {
    placement_.nodes.resize(graph.nodes.size());
    for (const TensorSpec& input : graph.inputs) from_data_.insert(input.name);
  }

  Placement run() && {
    const int count = static_cast<int>(graph_.nodes.size());
    for (int position = 0; position < count; ++position) trace(position);
    for (int position = 0; position < count; ++position) propose(position);
    for (int position = count - 1; position >= 0; --position) confirm(position);
    for (int position = 0; position < count; ++position) note_stream(position);
    if (target_.grids_bind_all_readers) {
      for (const std::string& tensor : quantized_tensors(graph_, placement_)) placement_.for_all_readers.insert(tensor);
    }
    return std::move(placement_);
  }

 private:
  struct Facts {
    bool is_function = false;  ///< It maps the elements of one tensor, as an activation does.
    bool is_fused = false;     ///< It is part of the kernel before it.
    int depth = 0;             ///< The longest path from an input.
    std::string result;        ///< Where its kernel ends, after fused functions.
  };

  const OperatorRule* rule_for(const Node& node) const {
    const auto found = target_.operators.find(node.op);
    if (!node.domain.empty()) return nullptr;
    if (found != target_.operators.end())
      return found->second.needs_wide && target_.spread != Spread::Everywhere ? nullptr : &found->second;
    const auto is_plain_result = [&](const std::string& tensor) { return holds_floats(tensor); };
    const bool is_other = !is_layer(node) && !has_body(node) && !has_trait(node, Trait::RoundsToWhole) &&
                          std::ranges::all_of(node.outputs, is_plain_result);
    return is_other && target_.other_operators ? &*target_.other_operators : nullptr;
  }

  /// FP32 values that stem from the samples, and neither from their shapes nor from a mask.
  bool holds_floats(const std::string& tensor) const {
    const TensorSpec* spec = graph_.spec(tensor);
    return spec && spec->type == DataType::Float32 && from_data_.contains(tensor) && !masked_.contains(tensor);
  }

  /// The tensor that `tensor` is an elementwise function of, or itself.
  const std::string& root_of(const std::string& tensor) const {
    const auto found = roots_.find(tensor);
    return found == roots_.end() ? tensor : found->second;
  }

  void trace(int position) {
    const Node& node = graph_.nodes[position];
    std::set<std::string> roots;
    bool masks = false;
    for (const std::string& tensor : tensors_read(node)) {
      if (const Tensor* constant = graph_.constant(tensor)) {
        masks = masks || is_mask(node, *constant);
      } else {
        roots.insert(root_of(tensor));
      }
      if (from_data_.contains(tensor) && !has_trait(node, Trait::ReadsOnlyShape))
        from_data_.insert(node.outputs.begin(), node.outputs.end());
      const bool brings_mask = is_one_of(node, {"Add", "Sub", "Mul", "Where", "Expand"}) && graph_.constant(tensor) &&
                               is_huge(*graph_.constant(tensor));
      if ((brings_mask || masked_.contains(tensor)) && !node.is("Softmax") && !is_layer(node))
        masked_.insert(node.outputs.begin(), node.outputs.end());
      const int producer = index_.producer(tensor);
      if (producer >= 0) facts_[position].depth = std::max(facts_[position].depth, facts_[producer].depth + 1);
    }
    facts_[position].is_function = has_trait(node, Trait::Elementwise) && roots.size() == 1 && !masks;
    if (facts_[position].is_function) roots_[node.outputs[0]] = *roots.begin();
  }

  bool is_fusable(int position) const {
    const Node& node = graph_.nodes[position];
    const auto is_product = [&](const std::string& input) {
      const int producer = index_.producer(input);
      return producer >= 0 && graph_.nodes[producer].is("MatMul");
    };
    const bool is_bias = target_.fuses_biases && node.is("Add") && std::ranges::any_of(node.inputs, is_product);
    return facts_[position].is_function && (is_bias || target_.fused_functions.contains(node.op));
  }

  /// Extends a node's kernel over the functions after it, as far as nothing else reads what lies in between.
  void fuse_functions(int position) {
    std::string tensor = facts_[position].result = graph_.nodes[position].outputs[0];
    std::set<int> waiting;
    std::vector<int> passed;
    while (!index_.is_output(tensor)) {
      waiting.insert(index_.consumers(tensor).begin(), index_.consumers(tensor).end());
      if (waiting.empty() || !is_fusable(*waiting.begin())) return;
      passed.push_back(waiting.extract(waiting.begin()).value());
      tensor = graph_.nodes[passed.back()].outputs[0];
      if (!waiting.empty()) continue;
      facts_[position].result = tensor;
      for (const int fused : passed) facts_[fused].is_fused = true;
    }
  }

  /// Why the user or the target keeps a node in float, or "".
  std::string objection(const Node& node) const {
    if (const auto found = float_nodes_.find(node.name); found != float_nodes_.end()) return found->second;
    return rule_for(node) && target_.declines ? target_.declines(graph_, node) : "";
  }

  void propose(int position) {
    const Node& node = graph_.nodes[position];
    if (node.outputs.empty()) return;
    NodePlacement& decision = placement_.nodes[position];
    const OperatorRule* rule = rule_for(node);
    const bool is_fused = facts_[position].is_fused;
    if (!is_fused && (is_weighted(node) || (rule && rule->role == RuleRole::Arithmetic))) fuse_functions(position);

    decision.reason = is_fused && !float_nodes_.contains(node.name) ? "" : objection(node);
    if (decision.reason.empty() && is_layer(node)) {
      decision = place_layer(node);
    } else if (decision.reason.empty() && rule && !is_fused && rule->role != RuleRole::Weighted) {
      decision = place_between_layers(position, rule->role);
      decision.forces_one_grid = rule->forces_one_grid;
    }

    const bool follows = facts_[position].is_function && from_integers_.contains(root_of(node.outputs[0]));
    if (follows || !decision.quantized_inputs.empty() || (decision.reason.empty() && main_branch(position))) {
      from_integers_.insert(node.outputs.begin(), node.outputs.end());
    }
  }

  NodePlacement place_layer(const Node& node) const {
    if (!rule_for(node))
      return {.reason =
                  formatted("the target has no {} kernel for {}", target_.weights.float8 ? "FP8" : "INT8", node.op)};
    if (is_recurrent(node)) {
      const std::string obstacle = recurrent_obstacle(graph_, node);
      if (!obstacle.empty()) return {.reason = obstacle};
      return {.quantized_inputs = {0}, .reason = "has weights"};
    }
    const auto layout = weight_layout(graph_, node);
    const TensorSpec* factor = graph_.spec(node.inputs[layout ? layout->input : 1]);
    if (!factor || factor->type != DataType::Float32)
      return {.reason = "it is not known to multiply FP32 or FP16 values"};
    if (layout) return {.quantized_inputs = {layout->data_input()}, .reason = "has weights"};
    const bool is_product = (node.is("MatMul") || node.is("Gemm")) && !graph_.constant(node.inputs[0]);
    if (is_product && target_.multiplies_activations) {
      return {.quantized_inputs = {0, 1}, .reason = "multiplies two activations"};
    }
    return {.reason = "it has no constant weights"};
  }

  bool broadcasts(const Node& add) const {
    const TensorSpec* left = graph_.spec(add.inputs[0]);
    const TensorSpec* right = graph_.spec(add.inputs[1]);
    if (!left || !right || !left->has_rank || !right->has_rank) return false;
    return !std::ranges::equal(left->shape, right->shape, [](auto a, auto b) { return (a == 1) == (b == 1); });
  }

  /// A layer, or a gate where the engine chains arithmetic.
  bool takes_residual(const Node& node) const { return is_weighted(node) || (node.is("Mul") && target_.mixes_formats); }

  /// The input of a residual Add whose INT8 layer the Add can join. Of two, the one at the end of the longer path.
  std::optional<int> main_branch(int position) const {
    const Node& add = graph_.nodes[position];
    if (!target_.fuses_residual || !add.is("Add") || facts_[position].is_function || broadcasts(add)) return {};
    std::optional<int> main;
    int depth = -1;
    for (const int input : {0, 1}) {
      const std::string& tensor = add.inputs[input];
      const int layer = index_.producer(root_of(tensor));
      if (layer < 0 || !takes_residual(graph_.nodes[layer]) || placement_.nodes[layer].quantized_inputs.empty())
        continue;
      if (facts_[layer].result != tensor || index_.sole_consumer(tensor) != position) continue;
      if (facts_[layer].depth > depth) main = input;
      depth = std::max(depth, facts_[layer].depth);
    }
    return main;
  }

  bool can_be_8bit(const std::string& tensor) const {
    return from_integers_.contains(tensor) || (target_.spread != Spread::BetweenLayers && holds_floats(tensor));
  }

  NodePlacement place_between_layers(int position, RuleRole role) const {
    const Node& node = graph_.nodes[position];
    if (const auto main = main_branch(position)) {
      if (!can_be_8bit(node.inputs[1 - *main])) return {};
      return {.quantized_inputs = {1 - *main},
              .reason = "joins the layer before it and reads the skip branch in 8 bits"};
    }
    if (role == RuleRole::Arithmetic && is_fusable(position)) return {};
    std::vector<int> operands = operands_of(node);
    if (role == RuleRole::Arithmetic && target_.weights.quantizes_operands) {
      std::erase_if(operands, [&](int input) {
        const Tensor* constant = constant_input(graph_, node, input);
        return constant && constant->type() == DataType::Float32 && are_usable_weights(*constant) &&
               !is_mask(node, *constant);
      });
    }
    const auto is_ready = [&](int input) { return can_be_8bit(node.inputs[input]); };
    const auto is_constant = [&](int input) { return graph_.constant(node.inputs[input]) != nullptr; };
    const bool ready =
        node.is("Concat") ? std::ranges::any_of(operands, is_ready) : std::ranges::all_of(operands, is_ready);
    if (!ready || operands.empty() || masked_.contains(node.outputs[0]) || std::ranges::any_of(operands, is_constant))
      return {};
    const bool interpolates = node.is("Resize") && node.attribute<std::string>("mode", "nearest") != "nearest";
    return {operands, role == RuleRole::Movement && !interpolates, "lies between INT8 layers"};
  }

  struct Readers {
    int integer = 0;
    int real = 0;
  };

  Readers readers_of(const std::string& tensor) const {
    if (placement_.for_all_readers.contains(tensor)) return {.integer = 1};
    Readers readers{.real = index_.is_output(tensor) ? 1 : 0};
    for (const int reader : index_.consumers(tensor)) {
      const Node& node = graph_.nodes[reader];
      if (has_trait(node, Trait::ReadsOnlyShape)) continue;
      const auto is_it = [&](int input) { return node.inputs[input] == tensor; };
      ++(std::ranges::any_of(placement_.nodes[reader].quantized_inputs, is_it) ? readers.integer : readers.real);
    }
    return readers;
  }

  /// Arithmetic pays if anything reads its result in 8 bits; moving data is free only if everything does.
  bool is_wanted(int position) const {
    const Node& node = graph_.nodes[position];
    if (is_layer(node) || target_.spread == Spread::Everywhere) return true;
    if (const std::string& result = facts_[position].result; !result.empty()) {
      const int sum = index_.sole_consumer(result);
      const std::optional<int> main =
          sum >= 0 && !placement_.nodes[sum].quantized_inputs.empty() ? main_branch(sum) : std::nullopt;
      return (main && graph_.nodes[sum].inputs[*main] == result) || readers_of(result).integer > 0;
    }
    int integer = 0;
    for (const std::string& output : node.outputs) {
      const Readers readers = readers_of(output);
      if (readers.real > 0 && target_.spread == Spread::BetweenLayers) return false;
      integer += readers.integer;
    }
    return integer > 0;
  }

  void confirm(int position) {
    const Node& node = graph_.nodes[position];
    NodePlacement& decision = placement_.nodes[position];
    if (decision.quantized_inputs.empty()) return;
    if (!is_wanted(position)) {
      decision = {};
    } else if (rule_for(node)->needs_quantized_result) {
      decision.results = node.outputs;
      if (!facts_[position].result.empty()) decision.results[0] = facts_[position].result;
      std::erase_if(decision.results, [&](const std::string& tensor) {
        const TensorSpec* spec = graph_.spec(tensor);
        const bool is_used = index_.is_output(tensor) || !index_.consumers(tensor).empty();
        return !is_used || (spec && !is_float(spec->type));
      });
      placement_.for_all_readers.insert(decision.results.begin(), decision.results.end());
    }
  }

  void note_stream(int position) {
    const Node& node = graph_.nodes[position];
    const auto is_data = [&](const std::string& tensor) { return holds_floats(tensor); };
    const Facts& facts = facts_[position];
    if (has_trait(node, Trait::Pools) && is_data(node.inputs[0])) placement_.streams.push_back(node.inputs[0]);
    if (node.is("Add") && !facts.is_function && std::ranges::all_of(node.inputs, is_data))
      placement_.streams.push_back(facts.result.empty() ? node.outputs[0] : facts.result);
  }

  const Graph& graph_;
  const Target& target_;
  const std::map<std::string, std::string>& float_nodes_;
  GraphIndex index_;
  std::vector<Facts> facts_;
  std::unordered_map<std::string, std::string> roots_;
  std::unordered_set<std::string> from_data_;
  std::unordered_set<std::string> masked_;
  std::unordered_set<std::string> from_integers_;  ///< Tensors that an integer kernel could write in 8 bits.
  Placement placement_;
};

}  // namespace

Placement place(const Graph& graph, const Target& target, const std::map<std::string, std::string>& float_nodes) {
  return Placer(graph, target, float_nodes).run();
}

std::vector<std::string> quantized_tensors(const Graph& graph, const Placement& placement) {
  std::set<std::string> wanted = placement.for_all_readers;
  for (std::size_t position = 0; position < graph.nodes.size(); ++position) {
    for (const int input : placement.nodes[position].quantized_inputs)
      wanted.insert(graph.nodes[position].inputs[input]);
  }
  std::vector<std::string> tensors;
  for (const TensorSpec& input : graph.inputs) {
    if (wanted.contains(input.name)) tensors.push_back(input.name);
  }
  for (const Node& node : graph.nodes) {
    for (const std::string& output : node.outputs) {
      if (wanted.contains(output)) tensors.push_back(output);
    }
  }
  return tensors;
}

}  // namespace octile
