// A tensor's own name always stands for its FP32 form. Each FP16 result is cast back under that name, and the casts
// that nobody reads are removed at the end, so outputs and sub-graphs need no special care.

#include "targets/half.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "core/tensors.h"
#include "graph/onnx_io.h"
#include "graph/simplify.h"
#include "quant/model/operator_traits.h"
#include "targets/qdq.h"

namespace octile {
namespace {

constexpr std::int64_t kHalfScaleOpset = 19;

class HalfRewriter {
 public:
  explicit HalfRewriter(Graph& graph) : graph_(graph), names_(graph) {}

  void rewrite(const std::vector<bool>& safe) {
    for (std::size_t i = 0; Node& node : std::exchange(graph_.nodes, {})) {
      if (safe[i++]) {
        add_safe(std::move(node));
      } else {
        add_unchanged(std::move(node));
      }
    }
  }

 private:
  [[nodiscard]] DataType type_of(const std::string& tensor) const {
    return graph_.spec(tensor) ? graph_.spec(tensor)->type : DataType::Unknown;
  }

  void add_cast(const std::string& from, const std::string& to, DataType type) {
    graph_.nodes.push_back({.name = names_.take(to + "_cast"),
                            .op = "Cast",
                            .inputs = {from},
                            .outputs = {to},
                            .attributes = {{"to", static_cast<std::int64_t>(type)}}});
  }

  std::string name_half(const std::string& tensor) { return halves_[tensor] = names_.take(tensor + "_fp16"); }

  std::string half_of(const std::string& tensor) {
    if (type_of(tensor) != DataType::Float32) return tensor;
    if (halves_.contains(tensor)) return halves_.at(tensor);
    std::string half = name_half(tensor);
    if (const Tensor* value = graph_.constant(tensor)) {
      graph_.constants[half] = cast(*value, DataType::Float16);
    } else {
      add_cast(tensor, half, DataType::Float16);
    }
    return half;
  }

  void add_unchanged(Node node) {
    if (node.is("Cast") && type_of(node.inputs[0]) == DataType::Float16 &&
        type_of(node.outputs[0]) == DataType::Float32) {
      halves_[node.outputs[0]] = node.inputs[0];
      made_in_half_.insert(node.outputs[0]);
    } else if ((node.is("Cast") || node.is("Shape")) && made_in_half_.contains(node.inputs[0])) {
      node.inputs[0] = half_of(node.inputs[0]);
    }
    graph_.nodes.push_back(std::move(node));
  }

  void add_safe(Node node) {
    if (is_quantize(node) || is_dequantize(node)) {
      add_conversion(std::move(node));
      return;
    }
    // Resize's other inputs are coordinates.
    for (std::size_t i = 0; i < (node.is("Resize") ? 1 : node.inputs.size()); ++i) {
      node.inputs[i] = half_of(node.inputs[i]);
    }
    std::vector<std::string> results;
    for (std::string& output : node.outputs) {
      if (type_of(output) != DataType::Float32) continue;
      results.push_back(output);
      output = name_half(results.back());
    }
    graph_.nodes.push_back(std::move(node));
    for (const std::string& result : results) {
      made_in_half_.insert(result);
      add_cast(halves_[result], result, DataType::Float32);
    }
  }

  /// A Cast next to a Q or a DQ would stop it from fusing. So a Q takes the type that its input was made in, and a DQ
  /// is written in both types. Their scales have the same values in either.
  void add_conversion(Node node) {
    Tensor& scale = graph_.constants.at(node.inputs[1]);
    scale = cast(cast(scale, DataType::Float16), DataType::Float32);
    if (is_dequantize(node)) {
      Node half = node;
      half.name = names_.take(node.name + "_fp16");
      half.inputs[1] = half_of(node.inputs[1]);
      half.outputs[0] = name_half(node.outputs[0]);
      graph_.nodes.push_back(std::move(half));
    } else if (made_in_half_.contains(node.inputs[0])) {
      node.inputs[0] = half_of(node.inputs[0]);
      node.inputs[1] = half_of(node.inputs[1]);
    }
    graph_.nodes.push_back(std::move(node));
  }

  Graph& graph_;
  NameSource names_;
  std::map<std::string, std::string> halves_;  ///< The FP16 form of each FP32 tensor that has one.
  std::set<std::string> made_in_half_;         ///< Those whose FP32 form is a cast of it.
};

/// TensorRT scales an INT8 convolution in FP32, and warns of FP16 scales. The functions between it and the next Q join
/// its kernel, so their type costs nothing, and a Cast would part them from it.
void spare_int8_convolutions(const Graph& graph, std::vector<bool>& in_half) {
  const GraphIndex index(graph);
  std::vector<bool> leads_to_quantize(graph.nodes.size());
  for (int position = static_cast<int>(graph.nodes.size()); position-- > 0;) {
    const Node& node = graph.nodes[position];
    const auto leads_there = [&](int reader) { return static_cast<bool>(leads_to_quantize[reader]); };
    leads_to_quantize[position] =
        is_quantize(node) || (has_trait(node, Trait::Elementwise) && !index.is_output(node.outputs[0]) &&
                              std::ranges::all_of(index.consumers(node.outputs[0]), leads_there));
  }
  std::set<std::string> spared;
  for (std::size_t position = 0; position < graph.nodes.size(); ++position) {
    const Node& node = graph.nodes[position];
    const bool follows =
        std::ranges::any_of(node.inputs, [&](const std::string& input) { return spared.contains(input); });
    if (!is_int8_convolution(graph, index, node) && !(follows && leads_to_quantize[position] && !is_quantize(node)))
      continue;
    in_half[position] = false;
    spared.insert(node.outputs[0]);
  }
}

}  // namespace

void convert_to_half(Model& model, const Statistics& statistics) {
  upgrade_opset(model, kHalfScaleOpset);
  infer_shapes(model);
  std::vector<bool> in_half = safe_in_half(model.graph, statistics);
  spare_int8_convolutions(model.graph, in_half);
  HalfRewriter(model.graph).rewrite(in_half);
  remove_dead_nodes(model.graph);
  model.graph.specs.clear();
  infer_shapes(model);
}

}  // namespace octile
