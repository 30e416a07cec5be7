#include "analysis/pairing.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "core/error.h"
#include "core/metrics.h"
#include "core/tensors.h"
#include "core/text.h"
#include "graph/edit.h"
#include "graph/onnx_io.h"
#include "graph/packed.h"
#include "graph/parts.h"
#include "graph/qlinear.h"
#include "quant/model/layers.h"
#include "targets/unquantize.h"

namespace octile {
namespace {

/// Rounding, learned or not, and clipping move few weights this many steps. Rescaling and training move most.
constexpr float kFarSteps = 3;
constexpr double kMostFarWeights = 0.02;
/// Weights in 4-bit blocks keep about 20 dB, and some less after GPTQ.
constexpr double kLeastBlockDb = 10;
/// A graph optimizer may have replaced a few layers. They are left out, rather than all weights' errors.
constexpr double kMostAbsentLayers = 0.1;

using NodesByName = std::unordered_map<std::string, const Node*>;
using BitsByName = std::map<std::string, int>;

NodesByName nodes_by_name(const Graph& graph) {
  NodesByName nodes;
  for (const Node& node : graph.nodes) nodes[node.name] = &node;
  return nodes;
}

bool are_rounded_from(const Tensor& rounded, const Tensor& original, const Grids& grids) {
  const std::vector<float> actual = to_floats(rounded);
  const std::vector<float> wanted = to_floats(original);
  std::int64_t far = 0;
  for_each_run(rounded.shape(), grids.axis, [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
    for (std::int64_t i = first; i < first + count; ++i)
      far += std::abs(actual[i] - wanted[i]) > kFarSteps * grids.scales[channel] ? 1 : 0;
  });
  return static_cast<double>(far) <= kMostFarWeights * static_cast<double>(actual.size());
}

bool may_be_equal(const TensorSpec* first, const TensorSpec* second) {
  if (!first || !second || !first->has_rank || !second->has_rank) return true;
  return std::ranges::equal(first->shape, second->shape, [](auto a, auto b) { return a < 0 || b < 0 || a == b; });
}

/// The layers of one quantized model, paired with one float form.
class Pairing {
 public:
  Pairing(const Unquantized& own, const BitsByName& blocks, const Graph& quantized, const FloatForm& form)
      : own_(own),
        blocks_(blocks),
        graph_(own.model.graph),
        index_(graph_),
        quantized_nodes_(nodes_by_name(quantized)),
        form_(form),
        form_index_(form.model.graph),
        form_nodes_(nodes_by_name(form.model.graph)) {
    for (int position = 0; position < std::ssize(graph_.nodes); ++position) pair(position);
  }

  [[nodiscard]] bool fits() const {
    const auto layers = static_cast<double>(std::ranges::count_if(graph_.nodes, is_layer));
    return !layers_.empty() && changed_.empty() && static_cast<double>(absent_layers_) <= kMostAbsentLayers * layers;
  }
  [[nodiscard]] const std::vector<PairedLayer>& layers() const { return layers_; }
  /// Nodes without a counterpart.
  [[nodiscard]] const std::vector<std::string>& absent() const { return absent_; }
  /// Layers whose counterpart has other weights.
  [[nodiscard]] const std::vector<std::string>& changed() const { return changed_; }

 private:
  /// 0 unless its second input was stored in blocks.
  [[nodiscard]] int block_bits(const Node& node) const {
    return node.has_input(1) && blocks_.contains(node.inputs[1]) ? blocks_.at(node.inputs[1]) : 0;
  }
  [[nodiscard]] bool has_rounded_weights(const Node& node) const {
    return own_.operand(node, 1) || block_bits(node) > 0;
  }

  void pair(int position) {
    const Node& node = graph_.nodes[position];
    const bool is_quantized = own_.operand(node, 0) || has_rounded_weights(node);
    if (!is_quantized || has_body(node)) return;
    if (node.is("Identity") && index_.is_output(node.outputs[0]) && !graph_.constant(node.inputs[0])) {
      // What is left of the Q/DQ pair on an output. It rounds the float model's own output.
      const std::string& output = node.outputs[0];
      if (form_index_.producer(output) < 0) return;
      add(position,
          {form_.model.graph.nodes[form_index_.producer(output)].name, "QuantizeLinear", "", {output}, {output}});
      layers_.back().name = output;
      return;
    }
    // The next layer that computes rounds to the same grid, and answers for the error.
    if (commutes_with_quantize(node)) return;
    const Node* named = namesake(node);
    if (const Node* other = named && has_same_weights(node, *named) ? named : find_by_weights(node)) {
      add(position, *other);
    } else if (named) {
      changed_.push_back(named->name);
    } else {
      absent_.push_back(node.name);
      absent_layers_ += is_layer(node) ? 1 : 0;
    }
  }

  /// Whether `other` does the same to operands of the same shapes.
  [[nodiscard]] bool is_like(const Node& node, const Node& other) const {
    const Graph& graph = form_.model.graph;
    if (node.op != other.op || node.integers("pads") != other.integers("pads")) return false;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const bool is_constant = !node.has_input(i) || graph_.constant(node.inputs[i]);
      if (!is_constant && (!other.has_input(i) || graph.constant(other.inputs[i]))) return false;
      if (i < 2 && other.has_input(i) && !may_be_equal(graph_.spec(node.inputs[i]), graph.spec(other.inputs[i])))
        return false;
    }
    return may_be_equal(graph_.spec(node.outputs[0]), graph.spec(other.outputs[0]));
  }

  /// The one node of the float model that does the same to what stands for an input of `node`.
  [[nodiscard]] const Node* reader_of_same_input(const Node& node) const {
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const auto paired = references_.find(node.inputs[i]);
      const std::string& tensor = paired == references_.end() ? node.inputs[i] : paired->second;
      std::vector<const Node*> readers;
      for (const int position : form_index_.consumers(tensor)) {
        const Node& other = form_.model.graph.nodes[position];
        if (other.has_input(i) && other.inputs[i] == tensor && is_like(node, other)) readers.push_back(&other);
      }
      if (readers.size() == 1 && !graph_.constant(node.inputs[i])) return readers.front();
    }
    return nullptr;
  }

  /// Tensors' names come first: a node without a name got one when it was read, by its position.
  [[nodiscard]] const Node* namesake(const Node& node) const {
    const int producer = form_index_.producer(node.outputs[0]);
    if (producer >= 0 && is_like(node, form_.model.graph.nodes[producer])) return &form_.model.graph.nodes[producer];
    if (const Node* reader = is_layer(node) ? nullptr : reader_of_same_input(node)) return reader;
    const auto found = form_nodes_.find(node.name);
    return found != form_nodes_.end() && is_like(node, *found->second) ? found->second : nullptr;
  }

  [[nodiscard]] bool has_same_weights(const Node& node, const Node& other) const {
    const auto layout = weight_layout(graph_, node);
    const int input = layout ? layout->input : 1;
    const Tensor* rounded = constant_input(graph_, node, input);
    const Grids* grids = own_.operand(node, input);
    if (form_.certain || !is_layer(node) || !rounded || (!grids && block_bits(node) == 0)) return true;
    const Tensor* original = constant_input(form_.model.graph, other, input);
    if (!original || original->shape() != rounded->shape()) return false;
    if (grids) return are_rounded_from(*rounded, *original, *grids);
    Similarity similarity;
    similarity.add(*original, *rounded);
    return similarity.sqnr_db() > kLeastBlockDb;
  }

  [[nodiscard]] const Node* find_by_weights(const Node& node) const {
    if (form_.certain || !weight_layout(graph_, node) || !has_rounded_weights(node)) return nullptr;
    const std::vector<Node>& nodes = form_.model.graph.nodes;
    const auto found = std::ranges::find_if(
        nodes, [&](const Node& other) { return is_like(node, other) && has_same_weights(node, other); });
    return found == nodes.end() ? nullptr : &*found;
  }

  /// Fewer than 8 bits are written as a Clip before the Q. Returns that Clip if it makes `tensor`.
  [[nodiscard]] const Node* narrowing_of(const std::string& tensor) const {
    const Node* clip = made_by(graph_, index_, tensor, "Clip");
    const bool is_added = clip && !form_nodes_.contains(clip->name) && form_index_.producer(tensor) < 0;
    return is_added && constant_input(graph_, *clip, 1) && constant_input(graph_, *clip, 2) ? clip : nullptr;
  }

  [[nodiscard]] PairedLayer::Input input_of(const Node& node, const Node& other, int position) const {
    PairedLayer::Input input{node.inputs[position], other.inputs[position]};
    input.per_token = position == 0 && own_.token_readers.contains(node.name);
    const Grids* grids = own_.operand(node, position);
    if (!grids || grids->axis >= 0 || !is_8bit(grids->type)) return input;
    input.grid = grids->first();
    input.limits = range_of(*input.grid);
    if (const Node* clip = narrowing_of(input.own)) {
      input.limits = {std::max(input.limits.low, to_floats(*constant_input(graph_, *clip, 1)).at(0)),
                      std::min(input.limits.high, to_floats(*constant_input(graph_, *clip, 2)).at(0))};
    }
    return input;
  }

  void add(int position, const Node& other) {
    const Node& node = graph_.nodes[position];
    PairedLayer layer{.name = other.name, .op = other.op, .has_4_bits = block_bits(node) == 4};
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      if (node.has_input(i) && !graph_.constant(node.inputs[i])) layer.inputs.push_back(input_of(node, other, i));
    }
    const auto written = quantized_nodes_.find(node.name);
    const std::vector<std::string>& names = written == quantized_nodes_.end() ? node.outputs : written->second->outputs;
    std::vector<std::string> outputs;
    for (std::size_t i = 0; i < std::min({node.outputs.size(), other.outputs.size(), names.size()}); ++i) {
      const std::string& tensor = other.outputs[i];
      const bool is_read = form_index_.is_output(tensor) || !form_index_.consumers(tensor).empty();
      if (tensor.empty() || node.outputs[i].empty() || !is_read) continue;
      layer.results.push_back({node.outputs[i], tensor, names[i]});
      outputs.push_back(node.outputs[i]);
      references_[node.outputs[i]] = tensor;
    }
    layer.twin = part_of(own_.model, position, position + 1, outputs);
    layers_.push_back(std::move(layer));
  }

  const Unquantized& own_;
  const BitsByName& blocks_;
  const Graph& graph_;
  GraphIndex index_;
  NodesByName quantized_nodes_;
  const FloatForm& form_;
  GraphIndex form_index_;
  NodesByName form_nodes_;
  Renames references_;  ///< For the results of the layers that are paired so far.
  std::vector<PairedLayer> layers_;
  std::vector<std::string> absent_;
  std::vector<std::string> changed_;
  std::int64_t absent_layers_ = 0;
};

bool has_inputs_of(const Graph& graph, const Graph& other) {
  return std::ranges::all_of(other.inputs, [&](const TensorSpec& input) {
    return std::ranges::count(graph.inputs, input.name, &TensorSpec::name) > 0;
  });
}

}  // namespace

PairedModels pair_layers(const std::vector<FloatForm>& forms, Model quantized) {
  expand_quantized_operators(quantized);
  infer_shapes(quantized);
  Model unpacked = quantized;
  const BitsByName blocks = unpack_blocks(unpacked);
  const Unquantized own = unquantize(std::move(unpacked));

  std::optional<PairedModels> best;
  std::string obstacle = "its layers are not those of the float model";
  for (const FloatForm& form : forms) {
    if (!has_inputs_of(form.model.graph, quantized.graph)) continue;
    const Pairing pairing(own, blocks, quantized.graph, form);
    if (!pairing.changed().empty()) {
      obstacle = formatted("the weights of '{}' differ from the float model's by more than rounding",
                           pairing.changed().front());
    }
    if (!pairing.fits() || (best && best->layers.size() >= pairing.layers().size())) continue;
    best = {form.model, quantized, pairing.layers()};
    if (pairing.absent().empty()) break;
    best->notes.push_back(formatted("Left out {} that the float model does not have, first '{}'.",
                                    counted(std::ssize(pairing.absent()), "node"), pairing.absent().front()));
  }
  if (best) return *std::move(best);

  const FloatForm itself{own.model, true};
  const Pairing pairing(own, blocks, quantized.graph, itself);
  if (pairing.layers().empty() && std::ranges::any_of(quantized.graph.nodes, is_packed_product)) {
    fail_input(
        "Cannot analyze '{}': its MatMulNBits nodes have no like in a float model. Measure it with `octile eval`.",
        quantized.source);
  }
  if (pairing.layers().empty()) {
    fail_input(
        "Cannot analyze '{}': none of its layers is quantized. Give the float model first, then the quantized one.",
        quantized.source);
  }
  return {own.model,
          quantized,
          pairing.layers(),
          {formatted("The errors of weights are left out, and '{}' is compared with itself in float, because {}. If "
                     "Octile quantized it, give its Plan with --plan.",
                     quantized.source, obstacle)}};
}

}  // namespace octile
