#include "engine/compiler/constants.h"

#include <algorithm>

#include "core/tensors.h"

namespace octile::compiler {
namespace {

bool has_whole_bytes(DataType type) {
  return has_levels(type) || type == DataType::Int16 || type == DataType::UInt16 || type == DataType::Int32;
}

std::optional<StoredConstant> read_dequantize(const Graph& graph, const Node& node) {
  if (!node.is("DequantizeLinear") || node.inputs.size() < 2 || node.integer("block_size", 0) != 0) return std::nullopt;
  const Tensor* stored = graph.constant(node.inputs[0]);
  const Tensor* scales = graph.constant(node.inputs[1]);
  const Tensor* zero_points = node.has_input(2) ? graph.constant(node.inputs[2]) : nullptr;
  if (!stored || !scales || !has_whole_bytes(stored->type()) || !is_float(scales->type())) return std::nullopt;
  if (node.has_input(2) && (!zero_points || zero_points->size() != scales->size())) return std::nullopt;
  if (zero_points && zero_points->type() != stored->type()) return std::nullopt;
  const bool has_fractions = zero_points && stored->type() == DataType::Float8E4M3;
  if (has_fractions && std::ranges::count(to_floats(*zero_points), 0.0F) < zero_points->size()) return std::nullopt;

  StoredConstant constant{.stored = *stored, .scales = to_floats(*scales)};
  constant.zero_points = zero_points ? to_integers(*zero_points) : std::vector<std::int64_t>(constant.scales.size());
  if (constant.scales.size() == 1) return constant;
  const std::int64_t rank = std::ssize(stored->shape());
  const std::int64_t axis = node.integer("axis", 1) + (node.integer("axis", 1) < 0 ? rank : 0);
  if (axis < 0 || axis >= rank || stored->shape()[axis] != scales->size() || scales->size() == 0) return std::nullopt;
  constant.axis = static_cast<int>(axis);
  return constant;
}

/// Calls `visit(first, last, i)` for each run of elements that share the i-th scale and zero point.
template <typename Visit>
void for_each_run(const StoredConstant& constant, Visit visit) {
  const std::int64_t size = constant.stored.size();
  const std::int64_t run = constant.scales.size() == 1 ? size : dense_strides(constant.stored.shape())[constant.axis];
  std::size_t channel = 0;
  for (std::int64_t first = 0; first < size; first += run) {
    visit(first, first + run, channel);
    if (++channel == constant.scales.size()) channel = 0;
  }
}

template <typename Level>
std::optional<Tensor> centered_levels(const StoredConstant& constant) {
  const std::span<const Level> levels = constant.stored.values<Level>();
  Tensor result(DataType::Int8, constant.stored.shape());
  const std::span<std::int8_t> shifted = result.values<std::int8_t>();
  bool fits = true;
  for_each_run(constant, [&](std::int64_t first, std::int64_t last, std::size_t channel) {
    for (std::int64_t i = first; i < last; ++i) {
      const std::int64_t level = levels[i] - constant.zero_points[channel];
      shifted[i] = static_cast<std::int8_t>(level);
      fits &= shifted[i] == level;
    }
  });
  return fits ? std::optional(result) : std::nullopt;
}

}  // namespace

std::optional<StoredConstant> find_constant(const Graph& graph, const GraphIndex& index, const std::string& tensor) {
  if (const Tensor* plain = graph.constant(tensor)) return StoredConstant{.stored = *plain};
  const int producer = index.producer(tensor);
  return producer < 0 ? std::nullopt : read_dequantize(graph, graph.nodes[producer]);
}

Tensor dequantized(const StoredConstant& constant) {
  Tensor result = cast(constant.stored, DataType::Float32);
  if (!constant.is_quantized()) return result;
  const std::span<float> values = result.values<float>();
  for_each_run(constant, [&](std::int64_t first, std::int64_t last, std::size_t channel) {
    const auto zero_point = static_cast<float>(constant.zero_points[channel]);
    for (std::int64_t i = first; i < last; ++i) values[i] = constant.scales[channel] * (values[i] - zero_point);
  });
  return result;
}

std::optional<Tensor> centered(const StoredConstant& constant) {
  if (constant.stored.type() == DataType::UInt8) return centered_levels<std::uint8_t>(constant);
  if (!has_levels(constant.stored.type())) return std::nullopt;
  const bool symmetric = std::ranges::all_of(constant.zero_points, [](std::int64_t level) { return level == 0; });
  return symmetric ? constant.stored : centered_levels<std::int8_t>(constant);
}

Tensor WeightCache::get(const std::string& key, const StoredConstant& weights, bool int8,
                        const std::function<Tensor()>& prepare) {
  Entry& entry = entries_[key];
  const StoredConstant& known = entry.source;
  // The entry keeps its source alive, so an equal address means equal elements.
  const bool same = known.stored.data() == weights.stored.data() && known.stored.shape() == weights.stored.shape() &&
                    known.scales == weights.scales && known.zero_points == weights.zero_points && entry.int8 == int8;
  if (!same) entry = {weights, int8, prepare()};
  return entry.prepared;
}

Tensor WeightCache::derive(const std::string& key, const std::vector<Tensor>& sources,
                           const std::function<Tensor()>& make) {
  const auto same = [](const Tensor& a, const Tensor& b) { return a.data() == b.data() && a.shape() == b.shape(); };
  auto& entry = derived_[key];
  if (!std::ranges::equal(entry.first, sources, same)) entry = {sources, make()};
  return entry.second;
}

}  // namespace octile::compiler
