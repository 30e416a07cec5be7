// Calibration observes only the tensors that a target might quantize. The magnitudes of the rest are bounded from
// those.

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <set>

#include "core/magnitude.h"
#include "core/tensors.h"
#include "quant/model/layers.h"
#include "targets/half.h"
#include "targets/qdq.h"

namespace octile {
namespace {

constexpr double kUnbounded = std::numeric_limits<double>::infinity();
constexpr double kLargestSafe = 65504.0 / 4;  // Leaves room for samples that calibration did not see.
constexpr double kSmallestSafe = 0x1p-14;     // FP16 loses digits below this, and an epsilon would become 0.

/// How large an operator's result can be.
enum class Growth : std::uint8_t { None, UpToOne, Sum, Product, Quotient, Clipped, Normalized, Weighted, Unknown };

/// Nothing for an operator that stays in FP32 whatever its values are.
std::optional<Growth> growth_of(const Node& node) {
  static const std::map<std::string, Growth, std::less<>> kGrowth = [] {
    std::map<std::string, Growth, std::less<>> table;
    const auto list = [&](Growth growth, std::initializer_list<const char*> operators) {
      for (const char* op : operators) table[op] = growth;
    };
    list(Growth::None, {"Abs", "AveragePool", "Gelu", "GlobalAveragePool", "HardSwish", "LeakyRelu", "Max", "Min",
                        "Mish", "Neg", "Pad", "ReduceMax", "ReduceMean", "Relu", "Resize", "Where"});
    list(Growth::UpToOne, {"Erf", "GRU", "HardSigmoid", "LSTM", "Sigmoid", "Softmax", "Tanh"});
    list(Growth::Sum, {"Add", "Sub"});
    list(Growth::Product, {"Mul"});
    list(Growth::Quotient, {"Div"});
    list(Growth::Clipped, {"Clip"});
    list(Growth::Normalized, {"LayerNormalization"});
    list(Growth::Unknown, {"BatchNormalization", "InstanceNormalization", "PRelu"});
    return table;
  }();
  if (is_weighted(node)) return Growth::Weighted;
  if (commutes_with_quantize(node)) return Growth::None;
  if (node.is("Mul") && node.inputs[0] == node.inputs[1]) return std::nullopt;  // The square in a normalization.
  const auto found = kGrowth.find(node.op);
  return node.domain.empty() && found != kGrowth.end() ? std::optional(found->second) : std::nullopt;
}

/// The largest sum of the magnitudes that share an index along `axis`.
double largest_channel_sum(const Tensor& weights, int axis) {
  if (weights.size() == 0) return 0;
  std::vector<double> sums(weights.shape()[axis]);
  for_each_run(weights.shape(), axis, [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
    for (const float value : weights.values<float>().subspan(first, count)) sums[channel] += std::abs(value);
  });
  return std::ranges::max(sums);
}

class HalfSafety {
 public:
  HalfSafety(const Graph& graph, const Statistics& statistics) : graph_(graph), index_(graph) {
    for (const auto& [name, histogram] : statistics.tensors) {
      if (histogram.min <= histogram.max) bounds_[name] = std::max(-histogram.min, histogram.max);
    }
    for (const auto& [name, value] : graph.constants) {
      if (value.type() == DataType::Float32) bounds_[name] = largest_magnitude(to_floats(value));
    }
    for (const Node& node : graph.nodes) bound_results(node);
    std::for_each(graph.nodes.rbegin(), graph.nodes.rend(), [&](const Node& node) { find_harmless_overflow(node); });
  }

  [[nodiscard]] bool is_safe(const Node& node) const {
    if (is_quantize(node) || is_dequantize(node)) return fits_scales(node);
    if (!growth_of(node) || !std::ranges::any_of(node.outputs, [&](const auto& name) { return is_fp32(name); })) {
      return false;
    }
    for (std::size_t i = 0; i < (node.is("Resize") ? 1 : node.inputs.size()); ++i) {
      const bool is_bias = i == 2 && is_weighted(node);  // A tiny one may vanish.
      if (node.has_input(i) && !(is_bias ? bound(node.inputs[i]) <= kLargestSafe : fits(node.inputs[i]))) return false;
    }
    return std::ranges::all_of(node.outputs, [&](const std::string& name) { return name.empty() || fits(name); });
  }

 private:
  [[nodiscard]] bool is_fp32(const std::string& tensor) const {
    return graph_.spec(tensor) && graph_.spec(tensor)->type == DataType::Float32;
  }

  [[nodiscard]] double bound(const std::string& tensor) const {
    const auto found = bounds_.find(tensor);
    return found == bounds_.end() ? kUnbounded : found->second;
  }

  [[nodiscard]] double input_bound(const Node& node, std::size_t position, double absent) const {
    return node.has_input(position) ? bound(node.inputs[position]) : absent;
  }

  [[nodiscard]] bool fits(const std::string& tensor) const {
    if (!is_fp32(tensor)) return graph_.spec(tensor) != nullptr && !is_float(graph_.spec(tensor)->type);
    const double size = bound(tensor);
    return (size == 0 || size >= kSmallestSafe) && (size <= kLargestSafe || may_overflow_.contains(tensor));
  }

  [[nodiscard]] bool fits_scales(const Node& node) const {
    const std::optional<Grids> grids = grids_of(graph_, node);
    return grids && is_8bit(grids->type) && is_fp32(node.inputs[1]) &&
           std::ranges::min(grids->scales) >= kSmallestHalfScale && grid_bound(*grids) <= kLargestSafe;
  }

  static double grid_bound(const Grids& grids) {
    const QuantGrid grid = grids.first();
    return std::ranges::max(grids.scales) *
           std::max(grid.zero_point - grid.format.lowest(), grid.format.highest() - grid.zero_point);
  }

  [[nodiscard]] double weighted_bound(const Node& node) const {
    std::optional<Tensor> weights;
    if (const Tensor* constant = graph_.constant(node.inputs[1])) weights = *constant;
    if (const Node* dequantize = made_by(graph_, index_, node.inputs[1], "DequantizeLinear")) {
      weights = dequantized_constant(graph_, index_, *dequantize);
    }
    double gain = kUnbounded;
    if (weights && weights->type() == DataType::Float32 && weights->shape().size() >= 2) {
      gain = largest_channel_sum(*weights, output_channel_axis(node, static_cast<int>(weights->shape().size())));
    } else if (const TensorSpec* left = graph_.spec(node.inputs[0]); node.is("MatMul") && left) {
      if (!left->shape.empty() && left->shape.back() > 0) gain = left->shape.back() * bound(node.inputs[1]);
    }
    return std::abs(node.attribute("alpha", 1.0F)) * gain * bound(node.inputs[0]) +
           std::abs(node.attribute("beta", 1.0F)) * input_bound(node, 2, 0);
  }

  [[nodiscard]] double result_bound(const Node& node, Growth growth) const {
    const double first = input_bound(node, 0, 0);
    const Tensor* second = node.has_input(1) ? graph_.constant(node.inputs[1]) : nullptr;
    switch (growth) {
      case Growth::None: {
        double largest = 0;
        for (const std::string& input : node.inputs) largest = std::max(largest, is_fp32(input) ? bound(input) : 0);
        return node.is("Resize") ? first : largest;
      }
      case Growth::UpToOne: return node.attributes.contains("activations") ? kUnbounded : 1;
      case Growth::Sum: return first + bound(node.inputs[1]);
      case Growth::Product: return first * bound(node.inputs[1]);
      case Growth::Quotient:
        return second && second->size() == 1 ? first / largest_magnitude(to_floats(*second)) : kUnbounded;
      case Growth::Clipped: return std::max(input_bound(node, 1, first), input_bound(node, 2, first));
      case Growth::Normalized:
        return second ? std::sqrt(second->size()) * bound(node.inputs[1]) + input_bound(node, 2, 0) : kUnbounded;
      case Growth::Weighted: return weighted_bound(node);
      case Growth::Unknown: break;
    }
    return kUnbounded;
  }

  void bound_results(const Node& node) {
    double size = kUnbounded;
    if (is_dequantize(node)) {
      if (fits_scales(node)) size = grid_bound(*grids_of(graph_, node));
      bounds_[node.outputs[0]] = size;  // What was observed under this name came before the rounding.
    } else if (node.is("Cast")) {
      const TensorSpec* input = graph_.spec(node.inputs[0]);
      size = input && input->type == DataType::Bool ? 1 : bound(node.inputs[0]);
    } else if (const std::optional<Growth> growth = growth_of(node)) {
      size = result_bound(node, *growth);
    }
    if (std::isnan(size)) return;
    for (std::size_t i = 0; i < node.outputs.size(); ++i) {
      const bool is_cell_state = i == 2 && node.is("LSTM");
      if (!is_cell_state) bounds_.try_emplace(node.outputs[i], size);
    }
  }

  /// Whether `reader` gives the same answer, in the end, for an infinity in `tensor` as for a huge number.
  [[nodiscard]] bool saturates(const Node& reader, const std::string& tensor) const {
    if (is_quantize(reader)) return fits_scales(reader);
    if (reader.is("Add")) {
      const std::string& other = reader.inputs[reader.inputs[0] == tensor ? 1 : 0];
      return bound(other) <= kLargestSafe && fits(reader.outputs[0]);
    }
    return (reader.is("Relu") || reader.is("Clip") || reader.is("MaxPool")) && fits(reader.outputs[0]);
  }

  void find_harmless_overflow(const Node& node) {
    for (const std::string& tensor : node.outputs) {
      const auto harmless = [&](int reader) { return saturates(graph_.nodes[reader], tensor); };
      if (!is_dequantize(node) && !index_.is_output(tensor) &&
          std::ranges::all_of(index_.consumers(tensor), harmless)) {
        may_overflow_.insert(tensor);
      }
    }
  }

  const Graph& graph_;
  GraphIndex index_;
  std::map<std::string, double> bounds_;
  std::set<std::string> may_overflow_;
};

}  // namespace

std::vector<bool> safe_in_half(const Graph& graph, const Statistics& statistics) {
  const HalfSafety safety(graph, statistics);
  std::vector<bool> safe;
  safe.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) safe.push_back(safety.is_safe(node));
  return safe;
}

}  // namespace octile
