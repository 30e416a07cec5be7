#include "pipeline/class_scores.h"

#include <algorithm>
#include <initializer_list>

#include "core/tensors.h"
#include "core/text.h"
#include "data/recipe.h"
#include "graph/edit.h"
#include "quant/model/preparation.h"

namespace octile {
namespace {

bool has_word(const std::string& name, std::initializer_list<const char*> words) {
  return std::ranges::any_of(
      words, [lower = lower_case(name)](const char* word) { return lower.find(word) != std::string::npos; });
}

/// The constant that `tensor` is, however it is stored.
const Tensor* stored_constant(const Graph& graph, const GraphIndex& index, std::string tensor) {
  while (index.producer(tensor) >= 0) {
    const Node& node = graph.nodes[index.producer(tensor)];
    if (!is_one_of(node, {"QuantizeLinear", "DequantizeLinear", "Cast", "Transpose", "Identity"})) return nullptr;
    tensor = node.inputs[0];
  }
  return graph.constant(tensor);
}

bool is_layer_of_any_form(const Node& node) { return has_word(node.op, {"conv", "gemm", "matmul", "einsum"}); }

/// Follows the output back to the last layer. Scores come from one with a row of weights for each class, and nothing
/// squashes or normalizes them on the way.
ScoresClasses judge_nodes(const Graph& graph, std::string tensor, std::int64_t classes) {
  const GraphIndex index(graph);
  const auto is_computed = [&](const std::string& name) {
    return !name.empty() && !stored_constant(graph, index, name);
  };
  const auto counts_classes = [&](const std::string& name) {
    const Tensor* weights = stored_constant(graph, index, name);
    return weights && std::ranges::count(weights->shape(), classes) > 0;
  };
  while (index.producer(tensor) >= 0) {
    const Node& node = graph.nodes[index.producer(tensor)];
    if (node.op.ends_with("Softmax") || node.op.ends_with("Classifier")) return ScoresClasses::Yes;
    const bool normalizes = is_one_of(node, {"Tanh", "LpNormalization", "LayerNormalization", "LSTM", "GRU", "RNN"}) ||
                            (node.is("Div") && is_computed(node.inputs[1]));
    if (normalizes) return ScoresClasses::No;
    if (is_layer_of_any_form(node))
      return std::ranges::any_of(node.inputs, counts_classes) ? ScoresClasses::Perhaps : ScoresClasses::No;
    const auto next = std::ranges::find_if(node.inputs, is_computed);
    if (has_body(node) || next == node.inputs.end()) return ScoresClasses::Perhaps;
    tensor = *next;
  }
  return ScoresClasses::No;
}

bool takes_images_or_tokens(const Model& model) {
  return model.metadata.contains(kRecipeKey) || std::ranges::any_of(model.graph.inputs, [](const TensorSpec& input) {
           return input.shape.size() >= 4 || (input.shape.size() >= 2 && !is_float(input.type));
         });
}

}  // namespace

ScoresClasses scores_classes(const Model& model, const std::string& output, std::int64_t classes) {
  if (has_word(output, {"logit", "class", "prob"})) return ScoresClasses::Yes;
  const ScoresClasses verdict = judge_nodes(model.graph, output, classes);
  if (verdict != ScoresClasses::Perhaps) return verdict;
  if (has_word(output, {"embed", "feat", "hidden", "latent", "state", "regress", "forecast", "wav", "audio", "box",
                        "coord", "landmark", "keypoint", "pose", "angle", "action"})) {
    return ScoresClasses::No;
  }
  // A last linear layer over images or tokens is nearly always a classifier; over measurements it is as often not.
  return takes_images_or_tokens(model) || has_word(output, {"score"}) ? ScoresClasses::Yes : ScoresClasses::Perhaps;
}

bool is_embedding(const Model& model, const std::string& output) {
  const Node* source = source_of(model.graph, GraphIndex(model.graph), output);
  return has_word(output, {"embed", "feat", "hidden", "pool"}) ||
         (source && is_one_of(*source, {"LpNormalization", "LayerNormalization", "RMSNormalization"}));
}

}  // namespace octile
