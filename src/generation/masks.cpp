#include "generation/masks.h"

#include <algorithm>
#include <cmath>

#include "core/tensors.h"

namespace octile {
namespace {

constexpr float kHidden = -1e30F;

/// Heads, queries and keys.
Shape last_three(const Tensor& term) {
  Shape shape = term.shape();
  shape.insert(shape.begin(), 3, 1);
  return {shape.end() - 3, shape.end()};
}

/// What the terms add for one head and one query, less what they add for the key `own`. Empty if a term is not known.
std::vector<float> added_to_row(const std::vector<MaskTerm>& terms, const Probe& probe, std::int64_t head,
                                std::int64_t query, std::int64_t keys, std::int64_t own) {
  std::vector<float> row(keys);
  for (const MaskTerm& term : terms) {
    const Tensor* value = probe.value(term.tensor);
    if (!value) return {};
    const Shape shape = last_three(*value);
    const std::int64_t first = (head % shape[0] * shape[1] + query % shape[1]) * shape[2];
    const auto* bytes = static_cast<const std::byte*>(value->data()) + first * element_size(value->type());
    const std::vector<float> line = to_floats(Tensor::copy_of(
        value->type(), {shape[2]}, {bytes, static_cast<std::size_t>(shape[2] * element_size(value->type()))}));
    for (std::int64_t key = 0; key < keys; ++key) {
      const float x = line[shape[2] == 1 ? 0 : key];
      if (term.kind == MaskTerm::Kind::Adds) {
        row[key] += term.factor * x;
      } else if ((x != 0) == (term.kind == MaskTerm::Kind::HidesWhereTrue)) {
        row[key] = kHidden;
      }
    }
  }
  const float base = row[own];
  for (float& added : row) added = added - base > kHidingScore / 2 ? added - base : kHidden;
  return row;
}

std::int64_t distinct_heads(const std::vector<MaskTerm>& terms, std::int64_t heads, const Probe& probe) {
  const auto has_heads = [&](const MaskTerm& term) { return last_three(*probe.value(term.tensor))[0] > 1; };
  return std::ranges::any_of(terms, has_heads) ? heads : 1;
}

/// Biases that grow with the position lose digits.
bool is_close(float a, float b) { return std::abs(a - b) <= 0.01F + 0.001F * std::abs(a); }

bool follows_distances(const std::vector<MaskTerm>& terms, const Probe& probe, std::int64_t head,
                       std::span<const float> by_distance) {
  for (std::int64_t query = 0; query < probe.tokens; ++query) {
    const std::int64_t own = probe.past + query;
    const std::vector<float> row = added_to_row(terms, probe, head, query, probe.past + probe.tokens, own);
    for (std::int64_t key = 0; key < std::ssize(row); ++key) {
      if (!is_close(row[key], key > own ? kHidden : by_distance[own - key])) return false;
    }
    if (row.empty()) return false;
  }
  return true;
}

}  // namespace

std::optional<CausalMask> read_causal_mask(const std::vector<MaskTerm>& terms, std::int64_t heads,
                                           const Probes& probes) {
  const std::int64_t context = probes.context;
  const std::int64_t distinct = distinct_heads(terms, heads, probes.first);
  std::vector<float> biases;
  std::int64_t window = 1;
  for (std::int64_t head = 0; head < distinct; ++head) {
    std::vector<float> row = added_to_row(terms, probes.last, head, probes.last.tokens - 1, context, context - 1);
    if (row.empty()) return std::nullopt;
    window = std::max(window, row.end() - std::ranges::find_if(row, [](float added) { return added != kHidden; }));
    std::ranges::reverse(row);
    if (!follows_distances(terms, probes.first, head, row) || !follows_distances(terms, probes.middle, head, row))
      return std::nullopt;
    biases.insert(biases.end(), row.begin(), row.end());
  }
  CausalMask mask{.window = window < context ? window : 0};
  if (std::ranges::count(biases, 0.0F) == distinct * window) return mask;
  mask.biases = Tensor(DataType::Float32, {heads, context});
  for (std::int64_t head = 0; head < heads; head += distinct)
    std::ranges::copy(biases, &mask.biases.values<float>()[head * context]);
  return mask;
}

bool masks_nothing(const std::vector<MaskTerm>& terms, std::int64_t heads, std::int64_t keys, const Probe& probe) {
  for (std::int64_t i = 0; i < distinct_heads(terms, heads, probe) * probe.tokens; ++i) {
    if (std::ranges::count(added_to_row(terms, probe, i / probe.tokens, i % probe.tokens, keys, 0), 0.0F) != keys)
      return false;
  }
  return true;
}

}  // namespace octile
