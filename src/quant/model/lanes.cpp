#include "quant/model/lanes.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <span>

#include "engine/ort/ort_session.h"
#include "graph/edit.h"
#include "graph/parts.h"
#include "graph/recurrent.h"
#include "quant/model/disjoint_sets.h"
#include "quant/model/layers.h"
#include "quant/model/operator_traits.h"
#include "quant/model/recurrent.h"

namespace octile {
namespace {

using Role = LaneConstant::Role;

constexpr int kLastAxis = -1;
// Attention splits the last axis into heads: batch x length x head x depth, and then batch x head x length x depth.
constexpr int kHeadsInside = -2;
constexpr int kHeadsOutside = -3;
constexpr std::int64_t kMostElementsTraced = 1 << 24;

struct Labels {
  std::vector<int> lanes;  ///< By index along `axis`; or, if there are `elements`, all that occur in them.
  int axis = 1;            ///< 1, or one of the constants above.
  std::optional<Tensor> elements;
};

std::optional<WeightLayout> plain_layout(const Graph& graph, const Node& node) {
  const auto layout = weight_layout(graph, node);
  if (!layout || layout->input != 1 || layout->axis < 0 || node.is("ConvTranspose") || node.integer("transA", 0) != 0)
    return {};
  const Tensor& weights = *constant_input(graph, node, 1);
  return weights.type() == DataType::Float32 && weights.size() > 0 ? layout : std::nullopt;
}

/// The weights of a layer that can undo a factor for each channel of its input, with those channels as lanes.
std::optional<LaneConstant> as_reader(const Graph& graph, int position) {
  const Node& node = graph.nodes[position];
  const auto layout = plain_layout(graph, node);
  if (!layout && !(is_recurrent(node) && recurrent_obstacle(graph, node).empty())) return std::nullopt;
  LaneConstant weights{Role::Reads, position, 1, layout ? 1 - layout->axis : 2, node.integer("group", 1)};
  weights.lanes.resize(constant_input(graph, node, 1)->shape()[weights.axis] * weights.groups);
  std::iota(weights.lanes.begin(), weights.lanes.end(), 0);
  return weights;
}

class Tracer {
 public:
  Tracer(const Model& model, bool passes_gates)
      : model_(model), graph_(model.graph), index_(graph_), passes_gates_(passes_gates) {}

  Lanes run() && {
    for (position_ = 0; position_ < std::ssize(graph_.nodes); ++position_) {
      const Node& node = graph_.nodes[position_];
      if (node.outputs.empty() || !(read(node) || pass_on(node))) {
        for (const std::string& tensor : tensors_read(node)) fix(tensor);
        if (!node.outputs.empty()) make(node);
      }
    }
    for (const TensorSpec& output : graph_.outputs) fix(output.name);

    const auto resolve = [&](std::vector<int> lanes) {
      for (int& lane : lanes) lane = sets_.find(lane);
      return lanes;
    };
    Lanes result{.fixed = std::vector<bool>(sets_.size()), .constants = std::move(constants_)};
    for (const int lane : resolve(fixed_)) result.fixed[lane] = true;
    for (LaneConstant& constant : result.constants) constant.lanes = resolve(constant.lanes);
    for (const auto& [tensor, labels] : labels_)
      (labels.elements ? result.shuffled : result.tensors)[tensor] = resolve(labels.lanes);
    return result;
  }

 private:
  void fix(const std::string& tensor) {
    const auto found = labels_.find(tensor);
    if (found != labels_.end()) fixed_.insert(fixed_.end(), found->second.lanes.begin(), found->second.lanes.end());
  }

  std::vector<int> new_lanes(std::int64_t count) {
    std::vector<int> lanes(count);
    for (int& lane : lanes) lane = sets_.add();
    return lanes;
  }

  [[nodiscard]] Shape shape_of(const std::string& tensor) const {
    const TensorSpec* spec = graph_.spec(tensor);
    return spec ? spec->shape : Shape{};
  }

  /// The lanes of a tensor whose channels lie along `axis`, or null.
  [[nodiscard]] const std::vector<int>* lanes_along(const std::string& tensor, int axis) const {
    const auto found = labels_.find(tensor);
    if (found == labels_.end() || found->second.elements) return nullptr;
    return found->second.axis == axis || shape_of(tensor).size() == 2 ? &found->second.lanes : nullptr;
  }

  /// The number of elements of a float constant that has them all in its last axis, or 0.
  [[nodiscard]] std::int64_t vector_length(const Node& node, int input) const {
    const Tensor* vector = constant_input(graph_, node, input);
    if (!vector || vector->type() != DataType::Float32 || vector->shape().empty()) return 0;
    return vector->shape().back() == vector->size() ? vector->size() : 0;
  }

  void add_vector(Role role, int input, const std::vector<int>& lanes) {
    const Shape& shape = constant_input(graph_, graph_.nodes[position_], input)->shape();
    constants_.push_back({role, position_, input, static_cast<int>(shape.size()) - 1, 1, lanes});
  }

  /// Starts lanes at a node that can scale each channel of its result.
  void make(const Node& node) {
    const auto layout = plain_layout(graph_, node);
    const bool has_gains = is_one_of(node, {"BatchNormalization", "LayerNormalization", "Mul"}) ||
                           (passes_gates_ && is_one_of(node, {"RMSNormalization", "SimplifiedLayerNormalization"}));
    if (!layout && !has_gains) return;
    const int gain = node.is("Mul") && !constant_input(graph_, node, 1) ? 0 : 1;
    const std::int64_t channels =
        layout ? constant_input(graph_, node, 1)->shape()[layout->axis] : vector_length(node, gain);
    if (channels < 2 || (node.has_input(2) && vector_length(node, 2) != channels)) return;
    const std::vector<int> lanes = new_lanes(channels);
    if (layout) {
      constants_.push_back({Role::Makes, position_, 1, layout->axis, 1, lanes});
    } else {
      add_vector(Role::Makes, gain, lanes);
    }
    if (node.has_input(2)) add_vector(Role::Shifts, 2, lanes);
    labels_[node.outputs[0]] = {lanes, is_one_of(node, {"Conv", "BatchNormalization"}) ? 1 : kLastAxis};
  }

  /// Ends lanes at a layer that can undo a factor for each channel of its input.
  bool read(const Node& node) {
    std::optional<LaneConstant> weights = as_reader(graph_, position_);
    const std::vector<int>* lanes = weights ? lanes_along(node.inputs[0], node.is("Conv") ? 1 : kLastAxis) : nullptr;
    if (!lanes || lanes->size() != weights->lanes.size()) return false;
    weights->lanes = *lanes;
    constants_.push_back(std::move(*weights));
    for (const std::string& other : std::span(node.inputs).subspan(2)) fix(other);
    make(node);
    return true;
  }

  bool pass_on(const Node& node) {
    if (has_trait(node, Trait::ReadsOnlyShape)) return true;
    if (node.is("Add")) return add(node);
    if (node.is("Concat")) return concatenate(node);
    if (attend(node) || (passes_gates_ && (gate(node) || flatten_tokens(node)))) return true;
    if (node.inputs.empty() || !labels_.contains(node.inputs[0])) return false;
    if (labels_.at(node.inputs[0]).axis < kLastAxis) return move_heads(node);
    if (split_heads(node)) return true;
    if (has_trait(node, Trait::MovesData)) return rearrange(node);

    const Labels labels = labels_.at(node.inputs[0]);
    const Shape result = shape_of(node.outputs[0]);
    const bool resizes = node.is("Resize") && node.attribute("extrapolation_value", 0.0F) == 0 && result.size() > 2 &&
                         result[1] == std::ssize(labels.lanes);
    const bool is_spatial = resizes || has_trait(node, Trait::Pools);
    const bool rectifies = has_trait(node, Trait::Rectifies) || (node.is("PRelu") && constant_input(graph_, node, 1));
    if (!rectifies && !(is_spatial && lanes_along(node.inputs[0], 1))) return false;
    labels_[node.outputs[0]] = labels;
    return true;
  }

  /// A product takes the factors of one operand. The other, as a rule, has been through an activation.
  bool gate(const Node& node) {
    if (!node.is("Mul")) return false;
    for (const int input : {0, 1}) {
      const std::vector<int>* lanes = lanes_along(node.inputs[input], kLastAxis);
      if (!lanes || index_.sole_consumer(node.inputs[input]) != position_ || vector_length(node, 1 - input) > 1)
        continue;
      fix(node.inputs[1 - input]);
      labels_[node.outputs[0]] = {*lanes, kLastAxis};
      return true;
    }
    return false;
  }

  /// The Gemm checks that its rows are still as long as there are lanes.
  bool flatten_tokens(const Node& node) {
    const std::vector<int>* lanes = node.is("Reshape") ? lanes_along(node.inputs[0], kLastAxis) : nullptr;
    const int reader = index_.sole_consumer(node.outputs[0]);
    if (!lanes || reader < 0 || !graph_.nodes[reader].is("Gemm")) return false;
    labels_[node.outputs[0]] = {*lanes, kLastAxis};
    return true;
  }

  bool split_heads(const Node& node) {
    const std::vector<int>* lanes = node.is("Reshape") ? lanes_along(node.inputs[0], kLastAxis) : nullptr;
    const Shape result = shape_of(node.outputs[0]);
    if (!lanes || shape_of(node.inputs[0]).size() != 3 || result.size() != 4 || result[3] <= 0) return false;
    // Exporters leave the number of heads to the Reshape. The layer that reads the merged heads confirms it.
    const std::int64_t heads = result[2] < 0 ? std::ssize(*lanes) / result[3] : result[2];
    if (heads * result[3] != std::ssize(*lanes)) return false;
    labels_[node.outputs[0]] = {*lanes, kHeadsInside};
    return true;
  }

  bool move_heads(const Node& node) {
    Labels labels = labels_.at(node.inputs[0]);
    const Shape result = shape_of(node.outputs[0]);
    if (node.is("Transpose") && node.integers("perm") == Shape{0, 2, 1, 3}) {
      labels.axis = labels.axis == kHeadsInside ? kHeadsOutside : kHeadsInside;
    } else if (node.is("Reshape") && labels.axis == kHeadsInside && result.size() == 3 &&
               (result[2] < 0 || result[2] == std::ssize(labels.lanes))) {
      labels.axis = kLastAxis;  // What reads them checks their number.
    } else {
      return false;
    }
    labels_[node.outputs[0]] = std::move(labels);
    return true;
  }

  /// A weighted sum of the values of each head keeps their channels.
  bool attend(const Node& node) {
    const bool is_plain_attention = node.is("Attention") && node.outputs.size() == 1 && !node.has_input(5);
    if (!is_plain_attention && !node.is("MatMul")) return false;
    const std::size_t values = is_plain_attention ? 2 : 1;
    const std::vector<int>* lanes = lanes_along(node.inputs[values], kHeadsOutside);
    if (!lanes || shape_of(node.inputs[values]).size() != 4 || shape_of(node.outputs[0]).size() != 4) return false;
    for (std::size_t input = 0; input < node.inputs.size(); ++input) {
      if (input != values) fix(node.inputs[input]);
    }
    labels_[node.outputs[0]] = {*lanes, kHeadsOutside};
    return true;
  }

  bool add(const Node& node) {
    for (const int input : {0, 1}) {
      const std::vector<int>* lanes = lanes_along(node.inputs[input], kLastAxis);
      if (!lanes || vector_length(node, 1 - input) != std::ssize(*lanes)) continue;
      add_vector(Role::Shifts, 1 - input, *lanes);
      labels_[node.outputs[0]] = {*lanes, kLastAxis};
      return true;
    }
    for (const int axis : {1, kLastAxis}) {
      const std::vector<int>* left = lanes_along(node.inputs[0], axis);
      const std::vector<int>* right = lanes_along(node.inputs[1], axis);
      if (!left || !right || left->size() != right->size()) continue;
      if (shape_of(node.inputs[0]).size() != shape_of(node.inputs[1]).size()) continue;
      for (std::size_t channel = 0; channel < left->size(); ++channel) sets_.join((*left)[channel], (*right)[channel]);
      labels_[node.outputs[0]] = {*left, axis};
      return true;
    }
    return false;
  }

  bool concatenate(const Node& node) {
    if (node.integer("axis", 0) != 1) return false;
    Labels joined;
    for (const std::string& input : node.inputs) {
      const Shape shape = shape_of(input);
      const std::vector<int>* known = lanes_along(input, 1);
      if (!known && (labels_.contains(input) || shape.size() < 2 || shape[1] < 0)) return false;
      const std::vector<int> lanes = known ? *known : new_lanes(shape[1]);
      if (!known) fixed_.insert(fixed_.end(), lanes.begin(), lanes.end());
      joined.lanes.insert(joined.lanes.end(), lanes.begin(), lanes.end());
    }
    labels_[node.outputs[0]] = std::move(joined);
    return true;
  }

  /// The shape, if all of it is known but the batch. A batch of 1 is taken to stand for any.
  [[nodiscard]] std::optional<Shape> traced_shape(const std::string& tensor) const {
    Shape shape = shape_of(tensor);
    if (shape.size() < 2) return std::nullopt;
    if (shape[0] < 0) shape[0] = 1;
    const bool known = std::ranges::all_of(shape, [](std::int64_t length) { return length > 0; });
    return known && element_count(shape) <= kMostElementsTraced ? std::optional(shape) : std::nullopt;
  }

  /// Runs the node on a tensor that holds the lane of each element.
  bool rearrange(const Node& node) {
    const Labels labels = labels_.at(node.inputs[0]);
    const auto shape = traced_shape(node.inputs[0]);
    const auto result = traced_shape(node.outputs[0]);
    if (!shape || !result) return false;
    Tensor elements = labels.elements.value_or(Tensor(DataType::Float32, *shape));
    if (!labels.elements) {
      const int axis = labels.axis == 1 ? 1 : static_cast<int>(shape->size()) - 1;
      if ((*shape)[axis] != std::ssize(labels.lanes)) return false;
      float* const values = elements.values<float>().data();
      for_each_run(*shape, axis, [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
        std::fill_n(values + first, count, static_cast<float>(labels.lanes[channel]));
      });
    }

    TensorMap outputs;
    if (has_trait(node, Trait::Reshapes)) {
      if (element_count(*result) != elements.size()) return false;
      outputs[node.outputs[0]] = elements.reshaped(*result);
    } else {
      Model part = part_of(model_, position_, position_ + 1, node.outputs);
      if (part.graph.inputs.size() != 1) return false;
      part.graph.inputs.clear();
      part.graph.constants[node.inputs[0]] = elements;
      outputs = evaluate_constants(part);
      const auto is_as_inferred = [&](const auto& output) {
        return traced_shape(output.first) == output.second.shape();
      };
      if (!std::ranges::all_of(outputs, is_as_inferred)) return false;
    }
    for (const auto& [tensor, moved] : outputs)
      labels_[tensor] = by_channel(moved).value_or(Labels{labels.lanes, 1, moved});
    return true;
  }

  /// Nothing unless the lane of each element follows from its index along axis 1.
  static std::optional<Labels> by_channel(const Tensor& elements) {
    Labels labels{std::vector<int>(elements.shape()[1], -1)};
    const float* const values = elements.values<float>().data();
    bool uniform = true;
    for_each_run(elements.shape(), 1, [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
      int& lane = labels.lanes[channel];
      if (lane < 0) lane = static_cast<int>(values[first]);
      uniform = uniform && std::count(values + first, values + first + count, static_cast<float>(lane)) == count;
    });
    return uniform ? std::optional(std::move(labels)) : std::nullopt;
  }

  const Model& model_;
  const Graph& graph_;
  GraphIndex index_;
  bool passes_gates_;
  int position_ = 0;
  DisjointSets sets_;
  std::vector<int> fixed_;
  std::vector<LaneConstant> constants_;
  std::map<std::string, Labels> labels_;
};

}  // namespace

Lanes trace_lanes(const Model& model) { return Tracer(model, false).run(); }

Lanes trace_lanes_through_gates(Model model) {
  model.graph.specs.clear();
  return Tracer(model, true).run();
}

std::vector<LaneConstant> channel_readers(const Graph& graph, const GraphIndex& index, const std::string& tensor) {
  std::vector<LaneConstant> readers;
  for (const int position : index.consumers(tensor)) {
    const Node& node = graph.nodes[position];
    std::optional<LaneConstant> reader = as_reader(graph, position);
    if (!reader || node.inputs[0] != tensor) continue;
    const bool is_like_the_first = readers.empty() || (node.is("Conv") == graph.nodes[readers[0].node].is("Conv") &&
                                                       reader->lanes == readers[0].lanes);
    if (is_like_the_first) readers.push_back(std::move(*reader));
  }
  return readers;
}

}  // namespace octile
