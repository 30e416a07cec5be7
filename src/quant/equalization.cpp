#include "quant/equalization.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <span>

#include "core/error.h"
#include "graph/edit.h"
#include "quant/layers.h"

namespace octile {
namespace {

/// A constant input whose elements each belong to one of the tensor's channels.
struct Holder {
  int node = 0;
  int input = 1;
  int axis = 0;
  std::int64_t groups = 1;  ///< Of a convolution that reads the tensor: axis 1 then counts within the group.
};

struct Site {
  std::int64_t channels = 0;
  std::vector<Holder> makers;  ///< The last one multiplies; the others are biases.
  std::vector<Holder> readers;
  std::vector<std::string> tensors;  ///< All that lie between them.
};

template <typename Visit>
void for_each_channel_run(const Shape& shape, const Holder& holder, const Visit& visit) {
  const std::int64_t group_size = element_count(shape) / holder.groups;
  for_each_run(shape, holder.axis, [&](std::int64_t index, std::int64_t first, std::int64_t count) {
    visit(first / group_size * shape[holder.axis] + index, first, count);
  });
}

class SiteFinder {
 public:
  explicit SiteFinder(const Graph& graph) : graph_(graph), index_(graph) {}

  /// Nothing unless only layers read `tensor` and only operators that commute with scaling lead to it from a layer.
  std::optional<Site> find(std::string tensor) {
    site_ = {};
    if (index_.is_output(tensor) || index_.consumers(tensor).empty()) return std::nullopt;
    channels_first_ = graph_.nodes[index_.consumers(tensor)[0]].is("Conv");
    for (const int reader : index_.consumers(tensor)) {
      if (!add_reader(reader, tensor)) return std::nullopt;
    }
    for (int position = index_.producer(tensor); position >= 0; position = index_.producer(tensor)) {
      site_.tensors.push_back(tensor);
      if (ends_at(position, tensor)) return site_;
      tensor = input_to_follow(position);
      if (index_.sole_consumer(tensor) != position) break;
    }
    return std::nullopt;
  }

 private:
  [[nodiscard]] const Tensor* real_constant(const Node& node, int input) const {
    const Tensor* constant = constant_input(graph_, node, input);
    return constant && constant->type() == DataType::Float32 && constant->size() > 0 ? constant : nullptr;
  }

  bool add_reader(int position, const std::string& tensor) {
    const Node& node = graph_.nodes[position];
    const auto layout = weight_layout(graph_, node);
    if (!layout || layout->input != 1 || layout->axis < 0 || !real_constant(node, 1)) return false;
    if (node.is("ConvTranspose") || node.is("Conv") != channels_first_ || node.integer("transA", 0) != 0) return false;
    const Holder holder{position, 1, 1 - layout->axis, node.integer("group", 1)};
    site_.channels = real_constant(node, 1)->shape()[holder.axis] * holder.groups;
    site_.readers.push_back(holder);
    return std::ranges::count(node.inputs, tensor) == 1;
  }

  /// Adds a constant with one element for each channel, in its last axis.
  bool add_vector(int position, int input) {
    const Tensor* vector = real_constant(graph_.nodes[position], input);
    if (!vector || vector->size() != site_.channels || vector->shape().empty()) return false;
    site_.makers.push_back({position, input, static_cast<int>(vector->shape().size()) - 1});
    return vector->shape().back() == site_.channels;
  }

  /// Whether the node can scale its result's channels by itself.
  bool ends_at(int position, const std::string& tensor) {
    const Node& node = graph_.nodes[position];
    if (node.outputs[0] != tensor) return false;
    if (node.is("Mul")) return !channels_first_ && add_vector(position, real_constant(node, 1) ? 1 : 0);
    const bool normalizes = node.is(channels_first_ ? "BatchNormalization" : "LayerNormalization");
    if (!normalizes && !(channels_first_ ? node.is("Conv") : is_one_of(node, {"Gemm", "MatMul"}))) return false;
    if (node.has_input(2) && !add_vector(position, 2)) return false;
    if (normalizes) return add_vector(position, 1);
    const auto layout = weight_layout(graph_, node);
    if (!layout || layout->input != 1 || layout->axis < 0 || !real_constant(node, 1)) return false;
    site_.makers.push_back({position, 1, layout->axis});
    return real_constant(node, 1)->shape()[layout->axis] == site_.channels;
  }

  /// The input through which the scaling passes, or "".
  std::string input_to_follow(int position) {
    const Node& node = graph_.nodes[position];
    if (is_one_of(node, {"Relu", "LeakyRelu", "PRelu"})) return node.inputs[0];
    if (channels_first_) return is_one_of(node, {"MaxPool", "AveragePool", "GlobalAveragePool"}) ? node.inputs[0] : "";
    const int bias = real_constant(node, 1) ? 1 : 0;
    return node.is("Add") && add_vector(position, bias) ? node.inputs[1 - bias] : "";
  }

  const Graph& graph_;
  GraphIndex index_;
  Site site_;
  bool channels_first_ = true;
};

/// The largest magnitude that the holders have in each channel.
std::vector<float> channel_peaks(const Graph& graph, std::span<const Holder> holders, std::int64_t channels) {
  std::vector<float> peaks(channels);
  for (const Holder& holder : holders) {
    const Tensor& constant = *constant_input(graph, graph.nodes[holder.node], holder.input);
    const std::span<const float> values = constant.values<float>();
    for_each_channel_run(constant.shape(), holder, [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
      for (const float value : values.subspan(first, count)) peaks[channel] = std::max(peaks[channel], std::abs(value));
    });
  }
  return peaks;
}

/// Evens out `ranges`. A depthwise layer with a scale for each channel absorbs any factor, and still a quarter of each
/// gap (in the logarithm) is left as room for larger values than calibration saw. Other layers' weights would suffer
/// what the tensor gains, so the two meet half way (Xiao et al., arXiv 2211.10438).
std::vector<float> factors_for(const std::vector<float>& ranges, const std::vector<float>& weights,
                               bool readers_absorb) {
  constexpr float kNarrowest = 1.0F / 256;
  const float widest_range = std::ranges::max(ranges);
  const float widest_weight = std::ranges::max(weights);
  std::vector<float> factors;
  for (std::size_t channel = 0; channel < ranges.size(); ++channel) {
    const float range = ranges[channel] > 0 ? std::max(ranges[channel] / widest_range, kNarrowest) : 1.0F;
    const float weight = weights[channel] > 0 ? std::max(weights[channel] / widest_weight, kNarrowest) : kNarrowest;
    factors.push_back(readers_absorb ? std::pow(range, -0.75F) : std::sqrt(weight / range));
  }
  return factors;
}

bool differ_widely(std::vector<float> ranges) {
  std::ranges::sort(ranges);
  return std::isfinite(ranges.back()) && ranges.back() > 2 * ranges[ranges.size() / 4];
}

}  // namespace

std::vector<Equalization> plan_equalizations(const Graph& graph, const Statistics& statistics,
                                             bool per_channel_weights) {
  SiteFinder finder(graph);
  std::vector<Equalization> equalizations;
  for (const auto& [tensor, histogram] : statistics.tensors) {
    const std::optional<Site> site = finder.find(tensor);
    if (!site || std::ssize(histogram.channel_max) != site->channels) continue;
    std::vector<float> ranges = channel_peaks(graph, std::span(site->makers).last(1), site->channels);
    for (std::size_t channel = 0; per_channel_weights && channel < ranges.size(); ++channel) {
      ranges[channel] = std::max({0.0F, -histogram.channel_min[channel], histogram.channel_max[channel]});
    }
    const std::vector<float> weights = channel_peaks(graph, site->readers, site->channels);
    if (!differ_widely(ranges) || !std::isfinite(std::ranges::max(weights))) continue;
    const auto is_depthwise = [&](const Holder& reader) { return reader.groups == site->channels; };
    const bool absorb = per_channel_weights && std::ranges::all_of(site->readers, is_depthwise);
    equalizations.push_back({tensor, factors_for(ranges, weights, absorb)});
  }
  return equalizations;
}

std::map<std::string, const Equalization*> equalize(Graph& graph, const std::vector<Equalization>& equalizations) {
  std::map<std::string, const Equalization*> changed;
  if (equalizations.empty()) return changed;
  SiteFinder finder(graph);
  const GraphIndex index(graph);
  NameSource names(graph);
  const auto rescale = [&](const Holder& holder, const std::vector<float>& factors, bool divide) {
    std::string& name = graph.nodes[holder.node].inputs[holder.input];
    Tensor scaled = graph.constant(name)->clone();
    const std::span<float> values = scaled.values<float>();
    for_each_channel_run(scaled.shape(), holder, [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
      for (float& value : values.subspan(first, count)) value *= divide ? 1 / factors[channel] : factors[channel];
    });
    if (index.sole_consumer(name) != holder.node) name = names.take(name + "_equalized");
    graph.specs[name] = {.name = name, .type = scaled.type(), .has_rank = true, .shape = scaled.shape()};
    graph.constants[name] = std::move(scaled);
  };
  for (const Equalization& equalization : equalizations) {
    const std::optional<Site> site = finder.find(equalization.tensor);
    if (!site || site->channels != std::ssize(equalization.factors)) {
      fail_input("Cannot apply the Plan's equalization of '{}': it does not fit the model. Quantize without --plan.",
                 equalization.tensor);
    }
    for (const Holder& maker : site->makers) rescale(maker, equalization.factors, false);
    for (const Holder& reader : site->readers) rescale(reader, equalization.factors, true);
    for (const std::string& tensor : site->tensors) changed[tensor] = &equalization;
  }
  return changed;
}

}  // namespace octile
