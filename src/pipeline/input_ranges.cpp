#include "pipeline/input_ranges.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"
#include "quant/calibration_set.h"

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

}  // namespace

InputRangeCheck::InputRangeCheck(const Graph& graph, std::string pad_mask) : pad_mask_(std::move(pad_mask)) {
  const GraphIndex index(graph);
  for (const TensorSpec& input : graph.inputs) {
    const Node* node = quantizer_of(input.name, graph, index);
    const Tensor* scale = node && node->has_input(2) ? graph.constant(node->inputs[1]) : nullptr;
    const Tensor* zero_point = scale ? graph.constant(node->inputs[2]) : nullptr;
    if (!zero_point || scale->size() != 1 || zero_point->size() != 1 || !is_8bit(zero_point->type())) continue;
    const float step = to_floats(*scale).front();
    const float lowest = (zero_point->type() == DataType::Int8 ? -128.0F : 0.0F) - to_floats(*zero_point).front();
    watched_.push_back({.input = input.name, .low = lowest * step, .high = (lowest + 255) * step});
  }
}

void InputRangeCheck::add(const TensorMap& feed) {
  for (Watched& watched : watched_) {
    const Tensor floats = cast(without_padding(feed.at(watched.input), feed, pad_mask_), DataType::Float32);
    const float slack = (watched.high - watched.low) / 255;
    Watched seen = watched;
    for (const float value : floats.values<float>()) {
      seen.min = std::min(seen.min, value);
      seen.max = std::max(seen.max, value);
      seen.clipped += static_cast<int>(value < seen.low - slack || value > seen.high + slack);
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
    if (clipped < kTooOftenClipped && used > kTooLittleUsed) continue;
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
