#include "generation/attention_sites.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "core/hash.h"
#include "core/tensors.h"
#include "engine/ort/ort_session.h"
#include "engine/program.h"
#include "generation/decoder.h"
#include "generation/masks.h"
#include "graph/edit.h"

namespace octile {
namespace {

/// x * cosines + Concat(-second half, first half) * sines.
struct Rotary {
  std::string x, cosines, sines;
};

/// The nodes that bring the keys or values of the cache to a product.
struct Route {
  std::string source;
  std::vector<Node> nodes;
};

class SiteFinder {
 public:
  SiteFinder(const Model& decoder, const Probes& probes)
      : model_(decoder), graph_(decoder.graph), index_(graph_), probes_(probes), probe_(probes.first) {
    const DecoderInputs inputs = read_decoder_inputs(decoder);
    for (const TensorSpec& cache : inputs.caches) caches_.insert(cache.name);
    of_tokens_.insert(inputs.tokens.name);
    for (const Node& node : probe_.graph.nodes) {
      if (std::ranges::any_of(node.inputs, [&](const std::string& input) { return of_tokens_.contains(input); }))
        of_tokens_.insert(node.outputs.begin(), node.outputs.end());
      of_tokens_.erase("");
    }
  }

  std::vector<AttentionSite> find() {
    std::vector<AttentionSite> sites;
    for (const Node& node : graph_.nodes) {
      at_ = &node;
      if (is_fused_attention(node)) {
        sites.push_back(read_fused(node));
      } else if (const Node* softmax = is_product_of_tensors(node) ? softmax_before(node.inputs[0]) : nullptr) {
        sites.push_back(read_spelled(*softmax, node));
      } else {
        continue;
      }
      const AttentionSite& site = sites.back();
      require(site.depth <= kDeepestHead, formatted("has heads of over {} channels", kDeepestHead));
      require(site.scale != 0 && std::isfinite(site.scale) && std::isfinite(site.cap),
              "scales its scores by 0 or infinity");
    }
    if (sites.empty()) fail_generation(model_, "no attention was found in it. Run it with Engine");
    return sites;
  }

 private:
  void require(bool condition, const std::string& fault) const {
    if (!condition)
      fail_generation(model_, formatted("the attention at '{}' {}. Run the model with Engine", at_->name, fault));
  }

  [[nodiscard]] const Node* producer(const std::string& tensor, std::string_view op = "") const {
    const int position = index_.producer(tensor);
    return position >= 0 && (op.empty() || graph_.nodes[position].is(op)) ? &graph_.nodes[position] : nullptr;
  }

  [[nodiscard]] bool is_product_of_tensors(const Node& node) const {
    return node.is("MatMul") && !probe_.value(node.inputs[0]) && !probe_.value(node.inputs[1]) &&
           probe_.shape(node.inputs[1]).size() > 2;
  }

  /// The same at all lengths.
  [[nodiscard]] std::optional<float> scalar(const std::string& tensor) const {
    const Tensor* value = probe_.value(tensor);
    const Tensor* later = probes_.last.value(tensor);
    if (!value || !later || value->size() != 1 || to_floats(*value) != to_floats(*later)) return std::nullopt;
    return to_floats(*value)[0];
  }

  /// By which `node` multiplies its other input.
  [[nodiscard]] std::optional<float> factor_of(const Node& node) const {
    if (node.is("Mul")) return scalar(node.inputs[0]) ? scalar(node.inputs[0]) : scalar(node.inputs[1]);
    const std::optional<float> divisor = node.is("Div") ? scalar(node.inputs[1]) : std::nullopt;
    return divisor ? std::optional(1 / *divisor) : std::nullopt;
  }

  /// Whether it leaves each matrix of its input as it is.
  [[nodiscard]] bool keeps_matrices(const Node& node) const {
    const Shape from = node.has_input(0) ? probe_.shape(node.inputs[0]) : Shape();
    const Shape to = probe_.shape(node.outputs[0]);
    return is_one_of(node, {"Cast", "Identity", "Reshape"}) && from.size() > 2 && to.size() > 2 &&
           std::equal(from.end() - 3, from.end(), to.end() - 3) && is_float(probe_.graph.spec(node.outputs[0])->type);
  }

  [[nodiscard]] const Node* softmax_before(const std::string& weights) const {
    const Node* node = producer(weights);
    if (!node || node->is("Softmax")) return node;
    const bool guards_against_nan = node->is("Where") && producer(node->inputs[0], "IsNaN");
    return guards_against_nan      ? softmax_before(node->inputs[2])
           : keeps_matrices(*node) ? softmax_before(node->inputs[0])
                                   : nullptr;
  }

  /// Returns the product of queries and keys that `scores` comes from.
  const Node& read_scores(const std::string& scores, AttentionSite& site, std::vector<MaskTerm>& terms,
                          int steps = 0) const {
    constexpr int kMostSteps = 32;
    const Node* node = producer(scores);
    require(node && steps < kMostSteps, "does not multiply queries and keys");
    if (is_product_of_tensors(*node)) return *node;
    const std::string inner = probe_.computed_input(*node);
    const auto is_known = [&](const std::string& input) { return probe_.value(input) != nullptr; };
    const std::string fault = formatted("passes its scores through '{}' ({})", node->name, node->op);
    require(std::ranges::count_if(node->inputs, is_known) + 1 == std::ssize(node->inputs), fault);
    const Node& product = read_scores(inner, site, terms, steps + 1);
    const std::string& other = node->inputs[node->inputs[0] == inner ? node->inputs.size() - 1 : 0];
    if (const std::optional<float> factor = factor_of(*node); factor > 0) {
      site.scale *= *factor;
      site.cap *= *factor;
      for (MaskTerm& term : terms) term.factor *= *factor;
    } else if (node->is("Tanh") && terms.empty() && site.cap == 0) {
      site.cap = 1;
    } else if (node->is("Add")) {
      terms.push_back({other});
    } else if (node->is("Where") && node->inputs[0] != inner) {
      const bool shows = node->inputs[1] == inner;
      require(std::ranges::max(to_floats(*probe_.value(node->inputs[shows ? 2 : 1]))) <= kHidingScore, fault);
      terms.push_back({node->inputs[0], shows ? MaskTerm::Kind::ShowsWhereTrue : MaskTerm::Kind::HidesWhereTrue});
    } else {
      require(keeps_matrices(*node) || (node->is("Max") && scalar(other).value_or(0) <= kHidingScore), fault);
    }
    return product;
  }

  /// Without the past that it may begin with.
  [[nodiscard]] std::string newest_of(const std::string& tensor) const {
    const Node* concat = producer(tensor, "Concat");
    return concat && concat->inputs.size() == 2 && caches_.contains(concat->inputs[0]) ? concat->inputs[1] : tensor;
  }

  [[nodiscard]] bool is_cached(const std::string& tensor) const {
    const auto returns_it = [&](int reader) {
      return graph_.nodes[reader].is("Identity") && index_.is_output(graph_.nodes[reader].outputs[0]);
    };
    return newest_of(tensor) != tensor || index_.is_output(tensor) ||
           std::ranges::any_of(index_.consumers(tensor), returns_it);
  }

  /// Exporters join the Transpose that makes keys with the one that turns them, so the product bypasses the cache's.
  [[nodiscard]] std::optional<Node> from_cached_transposition(const std::string& tensor) const {
    for (const int position : index_.consumers(tensor)) {
      const Node& reader = graph_.nodes[position];
      const Shape order = reader.integers("perm");
      if (&reader > at_ || !reader.is("Transpose") || order.empty() || !is_cached(reader.outputs[0])) continue;
      Shape back(order.size());
      for (std::int64_t i = 0; i < std::ssize(order); ++i) back.at(order[i]) = i;
      return Node{.name = reader.name,
                  .op = reader.op,
                  .inputs = reader.outputs,
                  .outputs = {tensor},
                  .attributes = {{"perm", back}}};
    }
    return std::nullopt;
  }

  [[nodiscard]] Route route_to(std::string tensor) const {
    Route route;
    while (!is_cached(tensor)) {
      if (const std::optional<Node> back = from_cached_transposition(tensor)) {
        route.nodes.insert(route.nodes.begin(), *back);
        return {back->inputs[0], route.nodes};
      }
      const Node* node = producer(tensor);
      require(node && (factor_of(*node) || is_one_of(*node, {"Cast", "Expand", "Identity", "Reshape", "Squeeze", "Tile",
                                                             "Transpose", "Unsqueeze"})),
              "does not read its keys and values as they are cached");
      route.nodes.insert(route.nodes.begin(), *node);
      tensor = probe_.computed_input(*node);
    }
    route.source = tensor;
    return route;
  }

  /// By which the route multiplies. It must give each head of queries its own of the cache, `turned` for the keys.
  [[nodiscard]] float gain_of(const Route& route, std::int64_t heads, bool turned) const {
    const Shape shape = probe_.shape(route.source);
    Tensor numbered(DataType::Float32, shape);
    std::iota(numbered.values<float>().begin(), numbered.values<float>().end(), 1.0F);
    Tensor arrived = numbered;
    if (!route.nodes.empty()) {
      const std::string& end = route.nodes.back().outputs[0];
      Model part{.graph = {.nodes = route.nodes, .outputs = {{.name = end, .type = DataType::Float32}}},
                 .opsets = model_.opsets,
                 .source = model_.source};
      for (const Node& node : route.nodes) {
        for (const std::string& input : node.inputs) {
          if (const Tensor* value = probe_.value(input)) part.graph.constants[input] = *value;
        }
      }
      part.graph.constants[route.source] = numbered;
      arrived = evaluate_constants(part).at(end);
    }
    const std::span<const float> values = arrived.values<float>();
    const std::int64_t matrix = shape[2] * shape[3];
    bool in_order = std::ssize(values) == heads * matrix || (shape[1] == 1 && std::ssize(values) == matrix);
    for (std::int64_t i = 0; in_order && i < std::ssize(values); ++i) {
      const std::int64_t within = turned ? i % shape[2] * shape[3] + i % matrix / shape[2] : i % matrix;
      const std::int64_t head = i / matrix / (heads / shape[1]);
      const auto number = static_cast<float>(head * matrix + within + 1);
      in_order = std::abs(values[i] / values[0] - number) <= 1e-6F * number;
    }
    require(in_order, "shares or orders its heads in an unknown way");
    return values[0];
  }

  /// The tensor of whose last axis `part` is so many channels from `first`, or "".
  [[nodiscard]] std::string whole_of(const std::string& part, std::int64_t first, std::int64_t count) const {
    const Node* node = producer(part);
    if (!node || !is_one_of(*node, {"Slice", "Split"}) || probe_.shape(part).size() != 4 ||
        probe_.shape(part)[3] != count)
      return "";
    const auto is = [&](std::size_t input, std::int64_t value) {
      return scalar(node->inputs[input]) == static_cast<float>(value);
    };
    const bool fits =
        node->is("Split")
            ? node->outputs.size() == 2 && part == node->outputs[first > 0 ? 1 : 0] &&
                  (node->integer("axis", 0) + 4) % 4 == 3 && (first == 0 || probe_.shape(node->outputs[0])[3] == first)
            : node->has_input(3) && (is(3, 3) || is(3, -1)) && is(1, first) && (!node->has_input(4) || is(4, 1));
    return fits ? node->inputs[0] : "";
  }

  /// Whether it has a row for each token, whose halves are equal.
  [[nodiscard]] bool has_angles(const std::string& tensor, std::int64_t half) const {
    const Tensor* value = probe_.value(tensor);
    if (!value || last_two(value->shape()) != Shape{probe_.tokens, 2 * half} ||
        value->size() != probe_.tokens * 2 * half)
      return false;
    const std::vector<float> all = to_floats(*value);
    for (std::int64_t i = 0; i < std::ssize(all); ++i) {
      if (all[i] != all[i - i % (2 * half) + i % half]) return false;
    }
    return true;
  }

  static Shape last_two(const Shape& shape) { return shape.size() < 2 ? Shape() : Shape(shape.end() - 2, shape.end()); }

  [[nodiscard]] std::optional<Rotary> match_rotary(const std::string& tensor) const {
    const Shape shape = probe_.shape(tensor);
    if (shape.size() != 4) return std::nullopt;
    if (const Node* concat = producer(tensor, "Concat"); concat && concat->inputs.size() == 2) {
      // Only the first channels turn.
      const std::int64_t turning = probe_.shape(concat->inputs[0]).back();
      std::optional<Rotary> inner = match_rotary(concat->inputs[0]);
      if (!inner) return std::nullopt;
      inner->x = whole_of(inner->x, 0, turning);
      const bool is_whole = !inner->x.empty() && probe_.shape(inner->x) == shape &&
                            inner->x == whole_of(concat->inputs[1], turning, shape[3] - turning);
      return is_whole ? inner : std::nullopt;
    }
    const Node* sum = producer(tensor, "Add");
    const Node* straight = sum ? producer(sum->inputs[0], "Mul") : nullptr;
    const Node* crossed = sum ? producer(sum->inputs[1], "Mul") : nullptr;
    const Node* swapped = crossed ? producer(crossed->inputs[0], "Concat") : nullptr;
    const Node* negated = swapped && swapped->inputs.size() == 2 ? producer(swapped->inputs[0], "Neg") : nullptr;
    if (!straight || !negated) return std::nullopt;
    const Rotary rotary{straight->inputs[0], straight->inputs[1], crossed->inputs[1]};
    const std::int64_t half = shape[3] / 2;
    const bool fits = whole_of(negated->inputs[0], half, half) == rotary.x &&
                      whole_of(swapped->inputs[1], 0, half) == rotary.x && probe_.shape(rotary.x) == shape &&
                      has_angles(rotary.cosines, half) && has_angles(rotary.sines, half);
    return fits ? std::optional(rotary) : std::nullopt;
  }

  void take_rotation(AttentionSite& site) const {
    const std::optional<Rotary> keys = match_rotary(site.keys);
    const std::optional<Rotary> queries = match_rotary(site.queries);
    if (!keys || !queries || keys->cosines != queries->cosines || keys->sines != queries->sines) return;
    std::tie(site.queries, site.keys, site.cosines, site.sines) =
        std::tie(queries->x, keys->x, keys->cosines, keys->sines);
  }

  [[nodiscard]] AttentionSite read_spelled(const Node& softmax, const Node& mixing) const {
    AttentionSite site{.node = mixing.name};
    const Shape scores = probe_.shape(softmax.inputs[0]);
    const std::int64_t axis = softmax.integer("axis", -1);
    require(scores.size() > 2 && (axis == -1 || axis + 1 == std::ssize(scores)),
            "has its keys on another axis than the last");
    std::vector<MaskTerm> terms;
    const Node& product = read_scores(softmax.inputs[0], site, terms);
    const Route keys = route_to(product.inputs[1]);
    const Route values = route_to(mixing.inputs[1]);
    const Shape cached = probe_.shape(keys.source);
    const Shape queries = probe_.shape(product.inputs[0]);
    site.heads = scores.rbegin()[2];
    require(cached.size() == 4 && cached == probe_.shape(values.source) && cached[0] == 1 &&
                cached[2] == scores.back() && site.heads % cached[1] == 0 && queries.size() <= 4 &&
                last_two(queries) == Shape{probe_.tokens, cached[3]} &&
                element_count(queries) == site.heads * probe_.tokens * cached[3],
            "has queries, keys and values of unusual shapes");
    site.keys = newest_of(keys.source);
    site.values = newest_of(values.source);
    site.cached_heads = cached[1];
    site.depth = cached[3];
    site.scale *= gain_of(keys, site.heads, true);
    require(gain_of(values, site.heads, false) == 1, "scales its values");
    site.queries = product.inputs[0];
    for (const Node* node = producer(site.queries); node && factor_of(*node); node = producer(site.queries)) {
      site.scale *= factor_of(*node).value_or(1);
      site.queries = probe_.computed_input(*node);
    }
    site.reads_source = !of_tokens_.contains(site.keys);
    if (site.reads_source) {
      require(masks_nothing(terms, site.heads, cached[2], probe_),
              "tells the encoder's positions apart by a mask or a bias");
      return site;
    }
    const std::optional<CausalMask> mask = read_causal_mask(terms, site.heads, probes_);
    require(mask.has_value(), "is not causal, or has a mask that depends on more than the distance");
    site.window = mask.value().window;
    site.biases = mask.value().biases;
    take_rotation(site);
    return site;
  }

  AttentionSite read_fused(const Node& node) {
    AttentionSite site{
        .node = node.name, .heads = node.integer("num_heads", 0), .cached_heads = node.integer("kv_num_heads", 0)};
    const Shape result = probe_.shape(node.outputs[0]);
    require(result.size() == 3 && site.cached_heads > 0 && site.heads > 0 && site.heads % site.cached_heads == 0 &&
                result[2] % site.heads == 0,
            "has heads that do not suit its input");
    for (std::size_t i = 9; i < node.inputs.size(); ++i)
      require(!node.has_input(i), "has positions, a bias, sinks or scales of its own");
    require(node.integer("smooth_softmax", 0) != 1 && node.integer("causal", 1) == 1, "is not a plain causal Softmax");
    site.depth = result[2] / site.heads;
    site.scale = node.attribute("scale", 0.0F);
    if (site.scale == 0) site.scale = 1 / std::sqrt(static_cast<float>(site.depth));
    site.cap = node.attribute("softcap", 0.0F);
    site.window = std::max<std::int64_t>(node.integer("local_window_size", -1), 0);
    if (node.integer("do_rotary", 0) == 0) return site;
    require(node.has_input(7) && node.has_input(8), "lacks its tables of rotations");
    site.interleaved = node.integer("rotary_interleaved", 0) != 0;
    Tensor& table = rotations_[{node.inputs[7], node.inputs[8]}];
    if (table.size() == 0) {
      const auto steady = [&](const std::string& name) {
        const Tensor* value = probe_.value(name);
        const Tensor* later = probes_.last.value(name);
        require(value && later && value->shape().size() == 2 && hash_tensor(*value) == hash_tensor(*later),
                "turns its heads by other angles in a long sequence, which a shorter context may avoid");
        return *value;
      };
      const Tensor cosines = steady(node.inputs[7]);
      const Tensor sines = steady(node.inputs[8]);
      require(cosines.shape() == sines.shape(), "has unequal tables of rotations");
      table = rotation_table(cosines, sines, probes_.context, cosines.shape()[1]);
    }
    require(table.shape()[1] <= site.depth, "has more angles than channels");
    site.rotation = table;
    return site;
  }

  const Model& model_;
  const Graph& graph_;
  GraphIndex index_;
  const Probes& probes_;
  const Probe& probe_;
  const Node* at_ = nullptr;
  std::set<std::string> caches_;
  std::set<std::string> of_tokens_;  ///< The tensors whose values depend on the tokens.
  std::map<std::pair<std::string, std::string>, Tensor> rotations_;
};

}  // namespace

std::vector<AttentionSite> find_attention_sites(const Model& decoder, const Probes& probes) {
  return SiteFinder(decoder, probes).find();
}

Tensor rotation_table(const Tensor& cosines, const Tensor& sines, std::int64_t rows, std::int64_t angles) {
  Tensor table(DataType::Float32, {rows, 2 * angles});
  const std::int64_t pitch = cosines.shape().back();
  for (std::int64_t row = 0; row < rows; ++row) {
    float* const to = &table.values<float>()[2 * angles * row];
    std::copy_n(&cosines.values<float>()[row * pitch], angles, to);
    std::copy_n(&sines.values<float>()[row * pitch], angles, to + angles);
  }
  return table;
}

}  // namespace octile
