// The operators that TensorRT's ONNX parser lacks, whole or in some of their forms.

#include <algorithm>
#include <array>
#include <set>

#include "core/error.h"
#include "graph/edit.h"
#include "graph/operators.h"
#include "targets/tensorrt.h"

namespace octile::tensorrt {
namespace {

bool is_listed(const Node& node) {
  static const std::set<std::string_view> kMissing{"AffineGrid",
                                                   "Bernoulli",
                                                   "BitShift",
                                                   "BitwiseAnd",
                                                   "BitwiseNot",
                                                   "BitwiseOr",
                                                   "BitwiseXor",
                                                   "CenterCropPad",
                                                   "Col2Im",
                                                   "Compress",
                                                   "ConcatFromSequence",
                                                   "DFT",
                                                   "Det",
                                                   "ImageDecoder",
                                                   "MaxRoiPool",
                                                   "MaxUnpool",
                                                   "MelWeightMatrix",
                                                   "Multinomial",
                                                   "NegativeLogLikelihoodLoss",
                                                   "RegexFullMatch",
                                                   "SoftmaxCrossEntropyLoss",
                                                   "SplitToSequence",
                                                   "TfIdfVectorizer",
                                                   "Unique"};
  const bool is_own = node.op.starts_with("TRT_") || node.op.ends_with("_TRT");
  const auto is_of = [&](std::string_view family) { return node.op.starts_with(family); };
  return is_own || (node.domain.empty() && operator_version(node.op, kNewestOpset) > 0 && !kMissing.contains(node.op) &&
                    std::ranges::none_of(std::array{"Optional", "Sequence", "String"}, is_of));
}

bool writes_more_than_one(const Node& node) {
  return std::ranges::count_if(node.outputs, [](const std::string& output) { return !output.empty(); }) > 1;
}

bool has_text(const Node& node, const char* key, std::initializer_list<std::string_view> values) {
  return std::ranges::count(values, node.attribute<std::string>(key, "")) > 0;
}

/// What it is about the node that the parser refuses, or null.
const char* refused_form(const Graph& graph, const Node& node) {
  const auto is_above_one = [](std::int64_t value) { return value > 1; };
  const TensorSpec* data = node.has_input(0) ? graph.spec(node.inputs[0]) : nullptr;
  if (is_one_of(node, {"AveragePool", "LpPool", "MaxPool"}) &&
      std::ranges::any_of(node.integers("dilations"), is_above_one))
    return "dilations";
  if (is_one_of(node, {"Attention", "LayerNormalization", "MaxPool"}) && writes_more_than_one(node))
    return "more than one output";
  if (node.is("Attention") && (node.has_input(4) || node.has_input(6) || node.attribute("softcap", 0.0F) != 0))
    return "a cache, lengths or a soft cap";
  if (node.is("Attention") && data && data->shape.size() == 3) return "three-dimensional inputs";
  if (node.is("GridSample") && data && data->shape.size() > 4) return "volumes";
  if (node.is("Resize") &&
      (node.integer("antialias", 0) != 0 || has_text(node, "keep_aspect_ratio_policy", {"not_larger", "not_smaller"}) ||
       has_text(node, "coordinate_transformation_mode", {"tf_crop_and_resize", "half_pixel_symmetric"})))
    return "antialiasing, an aspect ratio or that transformation";
  if (node.is("ScatterND") && has_text(node, "reduction", {"add", "mul", "max", "min"})) return "a reduction";
  if (is_one_of(node, {"GRU", "LSTM", "RNN"}) &&
      (node.integer("layout", 0) != 0 || node.integer("input_forget", 0) != 0))
    return "the batch first or coupled gates";
  return nullptr;
}

}  // namespace

std::string why_not_parsed(const Graph& graph, const Node& node) {
  if (!is_listed(node)) {
    return formatted(
        "TensorRT's list of operators has no {}{}{}. Export the model without it, or give TensorRT a plug-in.",
        node.domain, node.domain.empty() ? "" : ".", node.op);
  }
  const char* form = refused_form(graph, node);
  return form ? formatted("TensorRT has no {} with {}. Export the model in another form.", node.op, form) : "";
}

}  // namespace octile::tensorrt
