// The shapes that ONNX Runtime's own operators give, which the ONNX library does not know. They are those that its
// optimizer and its exporters write into models.

#include <algorithm>
#include <array>
#include <string_view>

#include "core/tensors.h"
#include "graph/engine_operators.h"
#include "graph/inference.h"
#include "graph/packed.h"

namespace octile {
namespace {

/// A node whose first input has a static shape.
struct Call {
  const Node& node;
  const Inference& known;
  Graph& graph;
  TensorSpec first;

  /// Empty unless it is static.
  [[nodiscard]] Shape shape(std::size_t input) const {
    const TensorSpec* spec = node.has_input(input) ? known.spec(node.inputs[input]) : nullptr;
    return spec && is_static(*spec) ? spec->shape : Shape{};
  }

  void define(std::size_t output, DataType type, const Shape& sizes) const {
    if (output >= node.outputs.size() || node.outputs[output].empty()) return;
    graph.specs[node.outputs[output]] = {.name = node.outputs[output], .type = type, .has_rank = true, .shape = sizes};
  }

  /// The first output is the first input with another last dimension, if that is positive.
  void define_width(std::int64_t width, DataType type) const {
    Shape sizes = first.shape;
    if (sizes.empty() || width <= 0) return;
    sizes.back() = width;
    define(0, type, sizes);
  }
};

void same(const Call& call) { call.define(0, call.first.type, call.first.shape); }

/// Also returns the sum of its inputs, at `kSum`.
template <std::size_t kSum>
void same_with_sum(const Call& call) {
  same(call);
  call.define(kSum, call.first.type, call.first.shape);
}

void like_standard(const Call& call) {
  Node standard = call.node;
  standard.domain.clear();
  standard.op.erase(0, std::string_view("Fused").size());
  if (!apply_onnx_rule(standard, call.known, call.graph).empty()) call.graph.specs.erase(standard.outputs[0]);
}

void fused_product(const Call& call) {
  const Node& node = call.node;
  Shape left = call.first.shape;
  Shape right = call.shape(1);
  if (left.size() < 2 || right.size() < 2 || node.integer("transBatchA", 0) != 0 || node.integer("transBatchB", 0) != 0)
    return;
  Shape result(std::max(left.size(), right.size()), 1);
  left.insert(left.begin(), result.size() - left.size(), 1);
  right.insert(right.begin(), result.size() - right.size(), 1);
  std::ranges::transform(left, right, result.begin(), [](std::int64_t a, std::int64_t b) { return a == 1 ? b : a; });
  result.rbegin()[1] = left.rbegin()[node.integer("transA", 0) != 0 ? 0 : 1];
  result.back() = right.rbegin()[node.integer("transB", 0) != 0 ? 1 : 0];
  call.define(0, call.first.type, result);
}

void packed_product(const Call& call) { call.define_width(call.node.integer("N", 0), call.first.type); }

void integer_product(const Call& call) {
  const TensorSpec* scale = call.node.has_input(2) ? call.known.spec(call.node.inputs[2]) : nullptr;
  if (scale && call.shape(1).size() == 2) call.define_width(call.shape(1)[1], scale->type);
}

void projecting_attention(const Call& call) {
  const Shape weights = call.shape(1);
  const Shape widths = call.node.integers("qkv_hidden_sizes");
  if (weights.size() == 2) call.define_width(widths.size() == 3 ? widths[2] : weights[1] / 3, call.first.type);
}

void multi_head_attention(const Call& call) {
  const Shape values = call.shape(2);
  if (call.first.shape.size() == 3 && values.size() == 3) call.define_width(values[2], call.first.type);
}

/// Of a GroupQueryAttention, whose first input may hold the keys and the values too. -1 if it is not known.
std::int64_t attended_width(const Node& node, std::int64_t given) {
  const std::int64_t heads = node.integer("num_heads", 0);
  const std::int64_t shared = node.integer("kv_num_heads", 0);
  if (given < 0 || node.has_input(1)) return given;
  return std::in_range<std::uint16_t>(heads) && shared >= 1 && shared <= heads ? given / (heads + 2 * shared) * heads
                                                                               : -1;
}

void embeddings(const Call& call) {
  Shape sizes = call.first.shape;
  if (sizes.size() != 2 || call.shape(2).size() != 2) return;
  sizes.push_back(call.shape(2)[1]);
  for (const std::size_t output : {0, 2}) call.define(output, call.known.spec(call.node.inputs[2])->type, sizes);
  call.define(1, DataType::Int32, {sizes[0]});
}

void halved(const Call& call) {
  if (!call.first.shape.empty()) call.define_width(call.first.shape.back() / 2, call.first.type);
}

struct Rule {
  std::string_view op;
  void (*infer)(const Call&);
};

constexpr std::array kShapeRules{
    Rule{"Attention", projecting_attention},
    Rule{"BiasAdd", same},
    Rule{"BiasGelu", same},
    Rule{"BiasSoftmax", same},
    Rule{"BiasSplitGelu", halved},
    Rule{"DynamicQuantizeMatMul", integer_product},
    Rule{"EmbedLayerNormalization", embeddings},
    Rule{"FastGelu", same},
    Rule{"FusedConv", like_standard},
    Rule{"FusedGemm", like_standard},
    Rule{"FusedMatMul", fused_product},
    Rule{"Gelu", same},
    Rule{"GroupNorm", same},
    Rule{"Inverse", same},
    Rule{"MatMulBnb4", packed_product},
    Rule{"MatMulIntegerToFloat", integer_product},
    Rule{"MoE", same},
    Rule{"MultiHeadAttention", multi_head_attention},
    Rule{"QMoE", same},
    Rule{"QuickGelu", same},
    Rule{"RotaryEmbedding", same},
    Rule{"SimplifiedLayerNormalization", same},
    Rule{"SkipGroupNorm", same_with_sum<1>},
    Rule{"SkipLayerNormalization", same_with_sum<3>},
    Rule{"SkipSimplifiedLayerNormalization", same_with_sum<3>},
    Rule{"Trilu", same},
};

}  // namespace

void infer_native_shapes(const Node& node, const Inference& known, Graph& graph) {
  const auto define_like = [&](std::size_t input, std::size_t output = 0) -> TensorSpec* {
    const TensorSpec* like = node.has_input(input) ? known.spec(node.inputs[input]) : nullptr;
    if (!like || output >= node.outputs.size()) return nullptr;
    TensorSpec spec = *like;
    spec.name = node.outputs[output];
    return &(graph.specs[node.outputs[output]] = spec);
  };
  if (is_packed_product(node) || (node.op == "GroupQueryAttention" && node.domain == "com.microsoft")) {
    TensorSpec* result = define_like(0);
    if (!result || result->shape.empty()) return;
    const std::int64_t width =
        is_packed_product(node) ? node.integer("N", -1) : attended_width(node, result->shape.back());
    result->shape.back() = std::max<std::int64_t>(width, -1);
    if (!result->dim_names.empty()) result->dim_names.back().clear();
  } else if (node.domain == kEngineDomain) {
    TensorSpec* result = define_like(node.op == kCachedAttention ? 2 : 0);
    if (result && node.op == kSample) result->type = DataType::Int64;
    define_like(0, 1);
  }
}

void infer_foreign_shapes(const Node& node, const Inference& known, Graph& graph) {
  if (node.domain != "com.microsoft" && !node.is("SimplifiedLayerNormalization")) return;
  const auto* rule = std::ranges::find(kShapeRules, node.op, &Rule::op);
  const TensorSpec* first = node.has_input(0) ? known.spec(node.inputs[0]) : nullptr;
  if (rule != kShapeRules.end() && first && is_static(*first) && !node.outputs.empty())
    rule->infer({node, known, graph, *first});
}

}  // namespace octile
