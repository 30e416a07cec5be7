#include "pipeline/input_ranges.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"
#include "pipeline/records.h"
#include "quant/statistics/sample_sets.h"

namespace octile {
namespace {

constexpr double kTooOftenClipped = 0.1;
constexpr double kTooLittleUsed = 1.0 / 16;

/// The QuantizeLinear that `tensor` reaches through nodes that only move or widen it.
const Node* quantizer_of(const std::string& tensor, const Graph& graph, const GraphIndex& index) {
  for (const int consumer : index.consumers(tensor)) {
    const Node& node = graph.nodes[consumer];
    if (node.inputs.empty() || node.inputs.front() != tensor) continue;
    if (node.is("QuantizeLinear")) return &node;
    const bool moves = node.is("Transpose") || node.is("Reshape") || node.is("Unsqueeze") || node.is("Cast");
    if (const Node* found = moves ? quantizer_of(node.outputs.front(), graph, index) : nullptr) return found;
  }
  return nullptr;
}

/// What the quantizer of `input` can represent.
std::optional<std::pair<float, float>> quantized_range(const std::string& input, const Graph& graph,
                                                       const GraphIndex& index) {
  const Node* node = quantizer_of(input, graph, index);
  const Tensor* scale = node && node->has_input(2) ? graph.constant(node->inputs[1]) : nullptr;
  const Tensor* zero_point = scale ? graph.constant(node->inputs[2]) : nullptr;
  if (!zero_point || scale->size() != 1 || zero_point->size() != 1 || !is_8bit(zero_point->type())) return std::nullopt;
  const float step = to_floats(*scale).front();
  const float lowest = (zero_point->type() == DataType::Int8 ? -128.0F : 0.0F) - to_floats(*zero_point).front();
  return std::pair(lowest * step, (lowest + 255) * step);
}

}  // namespace

InputRangeCheck::InputRangeCheck(const Model& model, std::string pad_mask) : pad_mask_(std::move(pad_mask)) {
  const GraphIndex index(model.graph);
  for (const TensorSpec& input : model.graph.inputs) {
    if (input.type == DataType::String) continue;
    const auto quantized = quantized_range(input.name, model.graph, index);
    const auto range = quantized ? quantized : recorded_range(model, input.name);
    if (!range || range->first >= range->second) continue;
    // A layer in float takes values a little outside; it is the quantizers after it that clip.
    const float slack = (range->second - range->first) / (quantized ? 255 : 8);
    watched_.push_back({.input = input.name, .low = range->first, .high = range->second, .slack = slack});
  }
}

void InputRangeCheck::add(const TensorMap& feed) {
  for (Watched& watched : watched_) {
    const Tensor floats = cast(without_padding(feed.at(watched.input), feed, pad_mask_), DataType::Float32);
    Watched seen = watched;
    for (const float value : floats.values<float>()) {
      if (!std::isfinite(value)) continue;
      seen.min = std::min(seen.min, value);
      seen.max = std::max(seen.max, value);
      seen.clipped += static_cast<int>(value < seen.low - seen.slack || value > seen.high + seen.slack);
    }
    seen.values += floats.size();
    watched = seen;
  }
}

std::vector<std::string> InputRangeCheck::warnings() const {
  std::vector<std::string> sentences;
  for (const Watched& seen : watched_) {
    if (seen.values == 0) continue;
    const double clipped = static_cast<double>(seen.clipped) / static_cast<double>(seen.values);
    const double used = (seen.max - seen.min) / (seen.high - seen.low);
    // A constant, such as a mask or a first state, uses no range however it was prepared.
    if (clipped < kTooOftenClipped && (used > kTooLittleUsed || seen.min >= seen.max)) continue;
    sentences.push_back(formatted(
        "The input '{}' was calibrated for {:.4g} to {:.4g}, but this data runs from {:.4g} to {:.4g}: {}. Prepare the "
        "calibration data and this data in the same way.",
        seen.input, seen.low, seen.high, seen.min, seen.max,
        clipped < kTooOftenClipped ? formatted("it uses {:.1f}% of the range", 100 * used)
                                   : formatted("{:.0f}% of its values are clipped", 100 * clipped)));
  }
  return sentences;
}

}  // namespace octile
