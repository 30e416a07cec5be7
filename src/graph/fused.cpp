#include "graph/fused.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>
#include <optional>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/rewriting.h"

namespace octile {
namespace {

using Integers = std::vector<std::int64_t>;
/// What stands for each output of a node, by position. Empty if the node must stay.
using Results = std::vector<std::string>;

std::string input(const Site& site, std::size_t index) {
  return site.node.has_input(index) ? site.node.inputs[index] : "";
}

bool has_inputs_from(const Node& node, std::size_t first) {
  for (std::size_t i = first; i < node.inputs.size(); ++i) {
    if (node.has_input(i)) return true;
  }
  return false;
}

const Node* producer(const Site& site, const std::string& tensor) {
  const int position = site.index.producer(tensor);
  return position < 0 ? nullptr : &site.graph.nodes[position];
}

std::int64_t rank_of(const Site& site, const std::string& tensor) {
  const TensorSpec* spec = site.known.spec(tensor);
  return spec && spec->has_rank ? std::ssize(spec->shape) : -1;
}

std::string number(Site& site, float value) { return site.constant("number", Tensor::from<float>({}, {value})); }
std::string whole(Site& site, std::int64_t value) {
  return site.constant("index", Tensor::from<std::int64_t>({}, {value}));
}
std::string times(Site& site, const std::string& x, float factor) {
  return factor == 1 ? x : site.prepend("Mul", {x, number(site, factor)});
}
std::string plus(Site& site, const std::string& x, const std::string& optional) {
  return optional.empty() ? x : site.prepend("Add", {x, optional});
}
std::string converted(Site& site, const std::string& x, DataType type) {
  return site.prepend("Cast", {x}, {{"to", static_cast<std::int64_t>(type)}});
}
std::string unsqueezed(Site& site, const std::string& x, const Integers& axes) {
  return site.prepend("Unsqueeze", {x, site.list("axes", axes)});
}

Results several(Site& site, const std::string& op, std::vector<std::string> inputs, int outputs,
                Site::Attributes attributes = {}) {
  site.prepend(op, std::move(inputs), std::move(attributes));
  Node& added = site.before.back();
  while (std::ssize(added.outputs) < outputs) added.outputs.push_back(site.names.take(added.name + "_output"));
  return added.outputs;
}

/// 0, 1, 2... along the second axis of `sequences`.
std::string positions(Site& site, const std::string& sequences) {
  const std::string length = site.prepend("Gather", {site.prepend("Shape", {sequences}), whole(site, 1)});
  return site.prepend("Range", {whole(site, 0), length, whole(site, 1)});
}

std::string half_of_gated(Site& site, const std::string& x, const std::string& gate) {
  return times(site, site.prepend("Mul", {x, plus(site, gate, number(site, 1))}), 0.5F);
}

Results gelu(Site& site) {
  const std::string x = plus(site, input(site, 0), input(site, 1));
  const std::string scaled = site.prepend("Div", {x, number(site, std::numbers::sqrt2_v<float>)});
  return {half_of_gated(site, x, site.prepend("Erf", {scaled}))};
}

Results fast_gelu(Site& site) {
  const std::string x = plus(site, input(site, 0), input(site, 1));
  const std::string cubic = plus(site, x, times(site, site.prepend("Pow", {x, number(site, 3)}), 0.044715F));
  return {half_of_gated(site, x, site.prepend("Tanh", {times(site, cubic, std::sqrt(2 / std::numbers::pi_v<float>))}))};
}

Results quick_gelu(Site& site) {
  const std::string x = input(site, 0);
  return {site.prepend("Mul", {x, site.prepend("Sigmoid", {times(site, x, site.node.attribute("alpha", 1.702F))})})};
}

std::string mean(Site& site, const std::string& x) {
  if (site.model.opsets.at("") >= 18) return site.prepend("ReduceMean", {x, site.list("axes", {-1})});
  return site.prepend("ReduceMean", {x}, {{"axes", Integers{-1}}});
}

std::string rms_norm(Site& site, const std::string& x, const std::string& gain, float usual_epsilon) {
  const std::string square = mean(site, site.prepend("Pow", {x, number(site, 2)}));
  const std::string root =
      site.prepend("Sqrt", {plus(site, square, number(site, site.node.attribute("epsilon", usual_epsilon)))});
  return site.prepend("Mul", {site.prepend("Div", {x, root}), gain});
}

std::string layer_norm(Site& site, const std::string& x, const std::string& gain, const std::string& shift) {
  return plus(site, rms_norm(site, site.prepend("Sub", {x, mean(site, x)}), gain, 1e-12F), shift);
}

Results simplified_norm(Site& site) {
  const std::int64_t axis = site.node.integer("axis", -1);
  if (axis != -1 && axis != rank_of(site, input(site, 0)) - 1) return {};
  return {rms_norm(site, input(site, 0), input(site, 1), 1e-5F)};
}

Results skip_norm(Site& site) {
  const std::string sum = plus(site, plus(site, input(site, 0), input(site, 4)), input(site, 1));
  return {layer_norm(site, sum, input(site, 2), input(site, 3)), "", "", sum};
}

Results skip_simplified_norm(Site& site) {
  const std::string sum = plus(site, plus(site, input(site, 0), input(site, 3)), input(site, 1));
  return {rms_norm(site, sum, input(site, 2), 1e-12F), "", "", sum};
}

Results embedding_norm(Site& site) {
  // The quantized form has a scale and a zero point for each of its five constants, and no positions of its own.
  const bool is_quantized = site.node.op != "EmbedLayerNormalization";
  const auto real = [&](const std::string& values, std::size_t index) {
    return is_quantized ? site.prepend("DequantizeLinear", {values, input(site, index + 6), input(site, index + 11)})
                        : values;
  };
  const auto rows = [&](std::size_t table, const std::string& indices) {
    return real(site.prepend("Gather", {input(site, table), indices}), table);
  };
  const std::string places = !is_quantized && site.node.has_input(8) ? input(site, 8) : positions(site, input(site, 0));
  std::string sum = rows(2, input(site, 0));
  sum = plus(site, sum, rows(3, places));
  if (site.node.has_input(1) && site.node.has_input(4)) sum = plus(site, sum, rows(4, input(site, 1)));
  std::string lengths;
  if (site.node.has_input(7)) {
    const std::string is_token =
        site.prepend("Equal", {input(site, 7), site.constant("one", Tensor::from<std::int32_t>({}, {1}))});
    lengths = site.prepend("ReduceSum", {converted(site, is_token, DataType::Int32), site.list("axes", {1})},
                           {{"keepdims", std::int64_t{0}}});
  }
  const std::string gain = real(input(site, 5), 5);
  return {layer_norm(site, sum, gain, real(input(site, 6), 6)), lengths, sum};
}

Results fused_product(Site& site) {
  if (site.node.integer("transBatchA", 0) != 0 || site.node.integer("transBatchB", 0) != 0) return {};
  std::vector<std::string> operands = {input(site, 0), input(site, 1)};
  for (const int side : {0, 1}) {
    if (site.node.integer(side == 0 ? "transA" : "transB", 0) == 0) continue;
    const std::int64_t rank = rank_of(site, operands[side]);
    if (rank < 2) return {};
    Integers order(rank);
    std::iota(order.begin(), order.end(), 0);
    std::swap(order[rank - 1], order[rank - 2]);
    operands[side] = site.prepend("Transpose", {operands[side]}, {{"perm", order}});
  }
  return {times(site, site.prepend("MatMul", operands), site.node.attribute("alpha", 1.0F))};
}

struct Levels {
  std::string values;
  std::string scale;
  std::string zero_point;
};

std::string integer_product(Site& site, const Levels& left, const Levels& right, const std::string& bias) {
  const std::string sums =
      site.prepend("MatMulInteger", {left.values, right.values, left.zero_point, right.zero_point});
  const std::string real = converted(site, sums, DataType::Float32);
  return plus(site, site.prepend("Mul", {real, site.prepend("Mul", {left.scale, right.scale})}), bias);
}

Results dynamic_product(Site& site) {
  const Results data = several(site, "DynamicQuantizeLinear", {input(site, 0)}, 3);
  return {integer_product(site, {data[0], data[1], data[2]}, {input(site, 1), input(site, 2), input(site, 3)},
                          input(site, 4))};
}

Results product_to_float(Site& site) {
  // Only a single scale for the left side means the same in MatMulInteger.
  const Node* source = producer(site, input(site, 2));
  if (rank_of(site, input(site, 2)) != 0 && !(source && source->is("DynamicQuantizeLinear"))) return {};
  return {integer_product(site, {input(site, 0), input(site, 2), input(site, 4)},
                          {input(site, 1), input(site, 3), input(site, 5)}, input(site, 6))};
}

/// What a mask adds to the scores, or "" if its form is not known. A vector may hold starts as well as lengths, unless
/// its producer shows that it does not.
std::string mask_penalty(Site& site, const std::string& mask, const std::string& keys) {
  const Node* source = producer(site, mask);
  const std::int64_t rank = rank_of(site, mask);
  std::string kept;
  if (source && (source->op.ends_with("EmbedLayerNormalization") || (source->is("ReduceSum") && rank == 1))) {
    kept = site.prepend("Less", {converted(site, positions(site, keys), DataType::Int32), unsqueezed(site, mask, {1})});
  } else if (rank == 2 || rank == 3) {
    kept = site.prepend("Greater", {mask, site.constant("zero", Tensor::from<std::int32_t>({}, {0}))});
  } else {
    return "";
  }
  const std::string penalty =
      site.prepend("Where", {kept, number(site, 0), number(site, site.node.attribute("mask_filter_value", -10000.0F))});
  return unsqueezed(site, penalty, rank == 3 ? Integers{1} : Integers{1, 2});
}

/// `parts` are the queries, keys and values, each [batch, tokens, its width].
Results attend(Site& site, const Results& parts, const Integers& widths, const std::string& mask,
               const std::string& bias) {
  const Node& node = site.node;
  const std::int64_t heads = node.integer("num_heads", 0);
  if (heads <= 0 || node.integer("unidirectional", 0) != 0 || node.integer("do_rotary", 0) != 0 ||
      std::ranges::any_of(widths, [&](std::int64_t width) { return width <= 0 || width % heads != 0; }))
    return {};
  const std::string penalty = mask.empty() ? "" : mask_penalty(site, mask, parts[1]);
  if (penalty.empty() != mask.empty()) return {};
  const auto by_head = [&](int part, const Integers& order) {
    const std::string apart =
        site.prepend("Reshape", {parts[part], site.list("shape", {0, 0, heads, widths[part] / heads})});
    return site.prepend("Transpose", {apart}, {{"perm", order}});
  };
  const Integers swap = {0, 2, 1, 3};
  const std::int64_t depth = widths[0] / heads;
  const float given = node.attribute("scale", 0.0F);
  std::string scores = site.prepend("MatMul", {by_head(0, swap), by_head(1, {0, 2, 3, 1})});
  scores = times(site, scores, given != 0 ? given : 1 / std::sqrt(static_cast<float>(depth)));
  const std::string weights =
      site.prepend("Softmax", {plus(site, plus(site, scores, bias), penalty)}, {{"axis", std::int64_t{-1}}});
  const std::string mixed =
      site.prepend("Transpose", {site.prepend("MatMul", {weights, by_head(2, swap)})}, {{"perm", swap}});
  return {site.prepend("Reshape", {mixed, site.list("shape", {0, 0, widths[2]})})};
}

Results attend_to_itself(Site& site, const std::string& projected, const std::string& mask, const std::string& bias) {
  const Tensor* weights = site.known.constant(input(site, 1));
  if (!weights || weights->shape().size() != 2) return {};
  const Integers widths = site.node.integers("qkv_hidden_sizes", Integers(3, weights->shape()[1] / 3));
  if (widths.size() != 3) return {};
  return attend(site, several(site, "Split", {projected, site.list("widths", widths)}, 3, {{"axis", std::int64_t{2}}}),
                widths, mask, bias);
}

Results attention(Site& site) {
  if (site.node.has_input(4) || has_inputs_from(site.node, 6)) return {};
  const std::string projected = plus(site, site.prepend("MatMul", {input(site, 0), input(site, 1)}), input(site, 2));
  return attend_to_itself(site, projected, input(site, 3), input(site, 5));
}

Results quantized_attention(Site& site) {
  if (has_inputs_from(site.node, 8)) return {};
  const std::string projected = integer_product(site, {input(site, 0), input(site, 3), input(site, 6)},
                                                {input(site, 1), input(site, 4), input(site, 7)}, input(site, 2));
  return attend_to_itself(site, projected, input(site, 5), "");
}

/// The last size of a tensor [batch, tokens, width], or 0 if it is not known to be one.
std::int64_t width_of(const Site& site, const std::string& tensor) {
  const std::int64_t rank = rank_of(site, tensor);
  if (rank == 3 && site.known.spec(tensor)->shape[2] > 0) return site.known.spec(tensor)->shape[2];
  const Node* source = producer(site, tensor);
  const Tensor* weights = source && source->is("MatMul") ? site.known.constant(source->inputs[1]) : nullptr;
  return rank <= 3 && weights && weights->shape().size() == 2 ? weights->shape()[1] : 0;
}

Results multi_head_attention(Site& site) {
  if (has_inputs_from(site.node, 6)) return {};
  Results parts = {input(site, 0), input(site, 1), input(site, 2)};
  Integers widths;
  for (const std::string& part : parts) widths.push_back(width_of(site, part));
  if (site.node.has_input(3)) {
    const Results biases = several(site, "Split", {input(site, 3), site.list("widths", widths)}, 3);
    for (std::size_t i = 0; i < parts.size(); ++i) parts[i] = plus(site, parts[i], biases[i]);
  }
  return attend(site, parts, widths, input(site, 4), input(site, 5));
}

/// For positions of each token, as decoders give them.
Results rotary_embedding(Site& site) {
  const Node& node = site.node;
  const Tensor* cosines = site.known.constant(input(site, 2));
  const std::int64_t rank = rank_of(site, input(site, 0));
  if (!cosines || cosines->shape().size() != 2 || rank_of(site, input(site, 1)) != 2 || (rank != 3 && rank != 4) ||
      node.integer("interleaved", 0) != 0 || node.integer("rotary_embedding_dim", 0) != 0 ||
      node.attribute("scale", 1.0F) != 1 || node.integer("is_packed_batching", 0) != 0)
    return {};
  const std::int64_t half = cosines->shape()[1];
  const std::string x =
      rank == 4 ? input(site, 0) : site.prepend("Reshape", {input(site, 0), site.list("shape", {0, 0, -1, 2 * half})});
  const auto angles = [&](std::size_t table) {
    const std::string rows = site.prepend("Gather", {input(site, table), input(site, 1)});
    return unsqueezed(site, site.prepend("Concat", {rows, rows}, {{"axis", std::int64_t{-1}}}), {rank == 4 ? 1 : 2});
  };
  const Results halves =
      several(site, "Split", {x, site.list("halves", {half, half})}, 2, {{"axis", std::int64_t{-1}}});
  const std::string turned =
      site.prepend("Concat", {site.prepend("Neg", {halves[1]}), halves[0]}, {{"axis", std::int64_t{-1}}});
  const std::string straight = site.prepend("Mul", {x, angles(2)});
  const std::string sum = plus(site, straight, site.prepend("Mul", {turned, angles(3)}));
  return {site.prepend("Reshape", {sum, site.prepend("Shape", {input(site, 0)})})};
}

struct Form {
  std::string_view op;
  std::size_t least_inputs;
  Results (*expand)(Site&);
  std::string_view domain = "com.microsoft";
};

constexpr std::array kForms = {
    Form{"Attention", 2, attention},
    Form{"BiasGelu", 2, gelu},
    Form{"DynamicQuantizeMatMul", 3, dynamic_product},
    Form{"EmbedLayerNormalization", 7, embedding_norm},
    Form{"FastGelu", 1, fast_gelu},
    Form{"FusedMatMul", 2, fused_product},
    Form{"Gelu", 1, gelu},
    Form{"MatMulIntegerToFloat", 4, product_to_float},
    Form{"MultiHeadAttention", 3, multi_head_attention},
    Form{"QAttention", 5, quantized_attention},
    Form{"QEmbedLayerNormalization", 18, embedding_norm},
    Form{"QuickGelu", 1, quick_gelu},
    Form{"RotaryEmbedding", 4, rotary_embedding},
    Form{"SimplifiedLayerNormalization", 2, simplified_norm, ""},
    Form{"SkipLayerNormalization", 3, skip_norm},
    Form{"SkipSimplifiedLayerNormalization", 3, skip_simplified_norm},
};

const Form* find_form(const Node& node) {
  const auto* form =
      std::ranges::find_if(kForms, [&](const Form& row) { return row.op == node.op && row.domain == node.domain; });
  return form != kForms.end() && node.inputs.size() >= form->least_inputs && !node.outputs.empty() ? form : nullptr;
}

/// The types that these operators give are often not known, so the whole graph must show that they are FP32.
bool has_other_floats(const Graph& graph) {
  const auto is_other = [&](const std::string& tensor) {
    const TensorSpec* spec = graph.spec(tensor);
    return spec && is_float(spec->type) && spec->type != DataType::Float32;
  };
  return std::ranges::any_of(graph.nodes, [&](const Node& node) { return std::ranges::any_of(node.inputs, is_other); });
}

/// Puts the results in the node's place, unless one that is read is missing.
bool replace(Site& site, const Results& results) {
  std::vector<Node> copies;
  for (std::size_t i = 0; i < site.node.outputs.size(); ++i) {
    const std::string& output = site.node.outputs[i];
    if (output.empty() || (i > 0 && site.index.consumers(output).empty() && !site.index.is_output(output))) continue;
    if (i >= results.size() || results[i].empty()) return false;
    copies.push_back(site.helper("Identity", {results[i]}));
    copies.back().outputs = {output};
  }
  site.before.insert(site.before.end(), copies.begin(), copies.end());
  for (Node& part : site.before) absorb(part, site.node);
  site.node = std::move(site.before.back());
  site.before.pop_back();
  return true;
}

}  // namespace

bool expand_fused_operators(Model& model) {
  if (std::ranges::none_of(model.graph.nodes, find_form)) return false;
  bool changed = false;
  Model expanded = model;
  std::optional<bool> is_fp32;  // Known once the types are inferred.
  rewrite_nodes(expanded, [&](Site& site) {
    const Form* form = find_form(site.node);
    if (!form || &site.graph != &expanded.graph) return;
    if (!is_fp32) is_fp32 = !has_other_floats(site.graph);
    if (!*is_fp32) return;
    if (replace(site, form->expand(site))) {
      changed = true;
    } else {
      site.before.clear();
    }
  });
  if (changed) model = std::move(expanded);
  return changed;
}

}  // namespace octile
