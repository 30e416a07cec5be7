// Products of two computed tensors. The Attention operator is spelled out, and recognized again like any other
// spelling.

#include <cmath>
#include <limits>

#include "core/tensors.h"
#include "engine/compiler/rules.h"

namespace octile::compiler {
namespace {

using enum Elementwise::Op;

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

Sizes batch_of(const Operand& x) { return {x.shape.begin(), x.shape.end() - 2}; }

/// The matrices of `x`, repeated for `batch`, with two axes that count them.
Operand stacked(Flow& flow, const Operand& x, const Sizes& batch) {
  Sizes shape = batch;
  shape.insert(shape.end(), x.shape.end() - 2, x.shape.end());
  const Size inner = batch.empty() ? 1 : batch.back();
  return flow.reshape(flow.broadcast(x, shape), {element_count(batch) / inner, inner, shape.rbegin()[1], shape.back()});
}

/// An input of Attention as B x H x L x D.
Operand heads_of(Lowering& lowering, std::size_t input, std::string_view attribute) {
  Operand x = lowering.real(input);
  if (x.shape.size() == 4) return x;
  const std::int64_t heads = lowering.node().integer(attribute, 0);
  require(x.shape.size() == 3 && heads > 0 && is_multiple(x.shape[2], heads), "its inputs cannot be split into heads");
  Flow& flow = lowering.flow();
  return flow.permute(flow.reshape(x, {x.shape[0], x.shape[1], heads, x.shape[2] / heads}), {0, 2, 1, 3});
}

/// Repeats each head of keys or values for the queries that share it.
Operand repeat_heads(Flow& flow, const Operand& x, const Size& heads) {
  const Sizes& shape = x.shape;
  require(is_multiple(heads, shape[1]), "its heads cannot be grouped");
  if (heads == shape[1]) return x;
  const Operand groups = flow.reshape(x, {shape[0], shape[1], 1, shape[2], shape[3]});
  return flow.reshape(flow.broadcast(groups, {shape[0], shape[1], heads / shape[1], shape[2], shape[3]}),
                      {shape[0], heads, shape[2], shape[3]});
}

Tensor causal_mask(const Shape& shape) {
  const std::int64_t keys = shape[1];
  std::vector<float> mask(element_count(shape));
  for (std::int64_t i = 0; i < std::ssize(mask); ++i) mask[i] = i % keys > i / keys ? kMinusInfinity : 0;
  return Tensor::from(shape, mask);
}

Operand masked(Lowering& lowering, Operand scores) {
  Flow& flow = lowering.flow();
  const Sizes shape = scores.shape;
  if (lowering.node().has_input(3)) {
    Operand mask = lowering.number(3);
    require(broadcast_shape(mask.shape, shape) == shape && !mask.shape.empty() && mask.shape.back() == shape[3],
            "its mask does not cover the keys");
    if (lowering.input_type(3) == DataType::Bool) {
      mask = flow.choose(mask, flow.scalar(0), flow.scalar(kMinusInfinity), DataType::Float32);
    }
    scores = flow.combine(Add, scores, mask, DataType::Float32);
  }
  if (lowering.node().integer("is_causal", 0) == 0) return scores;
  const Sizes matrix{shape[2], shape[3]};
  return flow.combine(Add, scores, flow.computed(matrix, matrix, causal_mask), DataType::Float32);
}

void lower_attention(Lowering& lowering) {
  const Node& node = lowering.node();
  require(node.inputs.size() <= 4 && node.outputs.size() == 1, "the engine's attention has no cache and one output");
  require(node.attribute("softcap", 0.0F) == 0, "the engine's attention does not cap its scores");
  require(node.integer("left_window_size", -1) < 0 && node.integer("right_window_size", -1) < 0,
          "the engine's attention has no sliding window");
  Flow& flow = lowering.flow();
  const DataType type = lowering.float_type();
  const Operand queries = heads_of(lowering, 0, "q_num_heads");
  const Operand keys = repeat_heads(flow, heads_of(lowering, 1, "kv_num_heads"), queries.shape[1]);
  const Operand values = repeat_heads(flow, heads_of(lowering, 2, "kv_num_heads"), queries.shape[1]);
  const float scale = node.attribute("scale", 1 / std::sqrt(static_cast<float>(queries.shape[3].fixed())));

  const Operand scores = multiply_matrices(flow, queries, flow.permute(keys, {0, 1, 3, 2}), DataType::Float32);
  const Operand logits = masked(lowering, flow.combine(Mul, scores, flow.scalar(scale), DataType::Float32));
  Operand weights = flow.add(Softmax{3}, {logits}, {.type = type, .shape = logits.shape});
  if (node.has_input(3))
    weights = flow.combine(Keep, weights, flow.combine(Equal, weights, weights, DataType::UInt8), type);
  const Operand result = multiply_matrices(flow, weights, values, type);
  if (lowering.output().shape.size() == 4) return lowering.define(result);
  const Sizes& shape = result.shape;
  lowering.define(flow.reshape(flow.permute(result, {0, 2, 1, 3}), {shape[0], shape[2], shape[1] * shape[3]}));
}

constexpr std::array kAttentionRules{Rule{"Attention", lower_attention}};

}  // namespace

Operand multiply_matrices(Flow& flow, const Operand& left, const Operand& right, DataType type) {
  require(left.shape.size() >= 2 && right.shape.size() >= 2, "the engine multiplies vectors only by constant matrices");
  std::optional<Sizes> shape = broadcast_shape(batch_of(left), batch_of(right));
  require(shape && left.shape.back() == right.shape.rbegin()[1], "its inputs {} and {} do not suit each other",
          shape_text(left.shape), shape_text(right.shape));
  const Operand a = stacked(flow, left, shape.value());
  const Operand b = stacked(flow, right, shape.value());
  const Operand product =
      flow.add(MatrixProduct{}, {a, b}, {.type = type, .shape = {a.shape[0], a.shape[1], a.shape[2], b.shape[3]}});
  shape->insert(shape->end(), {a.shape[2], b.shape[3]});
  return flow.reshape(product, shape.value());
}

std::span<const Rule> attention_rules() { return kAttentionRules; }

}  // namespace octile::compiler
