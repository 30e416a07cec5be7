#include "generation/position_tables.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>
#include <set>

#include "core/tensors.h"
#include "engine/ort/ort_session.h"
#include "generation/decoder.h"
#include "generation/node_list.h"
#include "generation/stepping.h"
#include "graph/engine_operators.h"
#include "graph/generalize.h"
#include "graph/recurrent.h"

namespace octile {
namespace {

[[noreturn]] void fail_for_mixing(const Model& step, const Node& node) {
  fail_generation(
      step,
      formatted(
          "its node '{}' ({}) mixes tokens, or depends on their number, outside attention. Run the model with Engine",
          node.name, node.op));
}

/// Whether it counts the tokens that are not padding, as fairseq's models do to find their positions.
bool counts_tokens(const Graph& graph, const GraphIndex& index, const Node& node, const Probe& probe) {
  if (!node.is("CumSum") || probe.shape(node.outputs[0]) != Shape{1, probe.tokens}) return false;
  bool is_negated = false;
  for (int at = index.producer(node.inputs[0]); at >= 0; at = index.producer(graph.nodes[at].inputs[0])) {
    if (!is_one_of(graph.nodes[at], {"Cast", "Not"})) return is_negated && graph.nodes[at].is("Equal");
    is_negated ^= graph.nodes[at].is("Not");
  }
  return false;
}

/// A node that treats each token alone has a result in proportion to them, or one such as a scale for all.
bool may_mix_tokens(const Node& node, const Probes& probes) {
  if (is_one_of(node, {"CumSum", "Conv", "Trilu"}) || is_recurrent(node) || has_body(node)) return true;
  const std::string& result = node.outputs[0];
  const TensorSpec* spec = probes.first.graph.spec(result);
  if (!spec || !is_static(*spec)) return true;
  const std::int64_t few = element_count(spec->shape);
  const std::int64_t other = element_count(probes.last.shape(result));
  if (few * probes.last.tokens == other * probes.first.tokens) return false;
  const auto keeps_size = [&](const std::string& input) {
    return probes.first.value(input) || probes.first.shape(input) == probes.last.shape(input);
  };
  return few != other || !std::ranges::all_of(node.inputs, keeps_size);
}

bool are_close(std::span<const float> a, std::span<const float> b) {
  return std::ranges::equal(
      a, b, [](float x, float y) { return x == y || std::abs(x - y) <= 1e-5F * std::max(1.0F, std::abs(x)); });
}

class PositionTables {
 public:
  PositionTables(Model& step, const Probes& probes) : step_(step), probes_(probes), added_(step.graph) {}

  void run(std::vector<AttentionSite>& sites) {
    Graph& graph = step_.graph;
    std::set<std::string> wanted;
    for (const AttentionSite& site : sites) wanted.insert({site.cosines, site.sines});
    const std::set<std::string> needed = computed_for_tokens();
    for (const Node& node : graph.nodes) {
      if (!needed.contains(node.name)) continue;
      for (const std::string& input : node.inputs) {
        if (varies_with_position(node, input)) wanted.insert(input);
      }
    }
    wanted.erase("");
    compute_tables({wanted.begin(), wanted.end()});
    std::map<std::pair<const void*, const void*>, Tensor> rotations;
    for (AttentionSite& site : sites) {
      if (site.cosines.empty()) continue;
      const Tensor& cosines = tables_.at(site.cosines);
      const Tensor& sines = tables_.at(site.sines);
      Tensor& table = rotations[{cosines.data(), sines.data()}];
      if (table.size() == 0) table = rotation_table(cosines, sines, probes_.context, cosines.shape().back() / 2);
      site.rotation = table;
    }
    rewrite(needed);
  }

 private:
  /// The nodes whose results depend on the tokens, and lead to an output by more than their shape.
  [[nodiscard]] std::set<std::string> computed_for_tokens() const {
    std::set<std::string> tensors;
    std::set<std::string> nodes;
    for (const TensorSpec& output : step_.graph.outputs) tensors.insert(output.name);
    for (const Node& node : std::views::reverse(step_.graph.nodes)) {
      const auto is_needed = [&](const std::string& output) {
        return tensors.contains(output) && !probes_.first.value(output);
      };
      if (node.is("Shape") || std::ranges::none_of(node.outputs, is_needed)) continue;
      nodes.insert(node.name);
      tensors.insert(node.inputs.begin(), node.inputs.end());
      tensors.erase("");
    }
    return nodes;
  }

  [[nodiscard]] bool varies_with_position(const Node& reader, const std::string& input) const {
    const Tensor* first = step_.graph.constant(input) ? nullptr : probes_.first.value(input);
    if (!first) return false;
    const Tensor* middle = probes_.middle.value(input);
    const Tensor* last = probes_.last.value(input);
    if (!middle || !last) fail_for_mixing(step_, reader);
    if (first->shape() != last->shape()) return true;
    // Whole numbers may be the number of tokens, in a shape.
    if (!are_close(to_floats(*first), to_floats(is_float(first->type()) ? *last : *middle)))
      fail_for_mixing(step_, reader);
    return false;
  }

  void compute_tables(const std::vector<std::string>& tensors) {
    if (tensors.empty()) return;
    Model part = step_;
    cut_at_outputs(part, tensors);
    std::map<std::string, Shape> shapes;
    for (const TensorSpec& input : part.graph.inputs) {
      std::ranges::replace(shapes[input.name] = input.shape, -1, 1);
      if (input.name == kTokensInput || input.name == kPositionsInput) shapes[input.name][1] = probes_.context;
    }
    const Graph folded = sample_model(std::move(part), shapes, evaluate_constants).folded.graph;
    std::set<const void*> checked;
    for (const std::string& tensor : tensors) {
      const Tensor* table = folded.constant(tensor);
      if (!table || (checked.insert(table->data()).second && !agrees_with_probes(tensor, *table))) {
        fail_generation(step_, formatted("its tensor '{}' depends on more than each token's position. Ask for a "
                                         "shorter context, or run the model with Engine",
                                         tensor));
      }
      tables_[tensor] = *table;
    }
  }

  [[nodiscard]] bool agrees_with_probes(const std::string& tensor, const Tensor& table) const {
    const auto axis = std::ranges::find_if(table.shape(), [](std::int64_t length) { return length != 1; });
    if (axis == table.shape().end() || *axis != probes_.context) return false;
    const std::vector<float> all = to_floats(table);
    const std::size_t width = all.size() / probes_.context;
    return std::ranges::all_of(std::array{&probes_.first, &probes_.middle, &probes_.last}, [&](const Probe* probe) {
      const Tensor* part = probe->value(tensor);
      return part && are_close(to_floats(*part), std::span(all).subspan(probe->past * width, probe->tokens * width));
    });
  }

  /// With an axis for the sequences first, where `reader` has it.
  std::string looked_up(const std::string& tensor, const Node& reader) {
    const Tensor& table = tables_.at(tensor);
    const Shape row(std::ranges::find(table.shape(), probes_.context), table.shape().end());
    Shape result = probes_.first.shape(reader.outputs[0]);
    if (!is_one_of(reader, {"Add", "Div", "Mul", "Sub", "Where"})) result = table.shape();
    if (result.size() <= row.size() || result[0] != 1) fail_for_mixing(step_, reader);
    std::string& known = lookups_[{table.data(), row, result.size()}];
    if (!known.empty()) return known;
    known = added_.add("Gather", {added_.constant(table.reshaped(row)), kPositionsInput});
    Shape axes(result.size() - row.size() - 1);
    std::iota(axes.begin(), axes.end(), 1);
    if (!axes.empty()) known = added_.add("Unsqueeze", {known, added_.list(axes)});
    return known;
  }

  void rewrite(const std::set<std::string>& needed) {
    Graph& graph = step_.graph;
    const GraphIndex index(graph);
    for (Node node : graph.nodes) {
      const bool is_own = node.name.starts_with(kAddedPrefix) || node.domain == kEngineDomain;
      if (needed.contains(node.name) && counts_tokens(graph, index, node, probes_.first)) {
        const std::string count =
            added_.add("Add", {kPositionsInput, added_.constant(Tensor::from<std::int32_t>({}, {1}))});
        added_.converted(count, probes_.first.graph.spec(node.outputs[0])->type, node.outputs[0]);
        continue;
      }
      if (needed.contains(node.name)) {
        if (!is_own && may_mix_tokens(node, probes_)) fail_for_mixing(step_, node);
        for (std::string& input : node.inputs) {
          if (tables_.contains(input)) input = looked_up(input, node);
        }
      }
      added_.nodes.push_back(std::move(node));
    }
    graph.nodes = std::move(added_.nodes);
  }

  Model& step_;
  const Probes& probes_;
  NodeList added_;
  TensorMap tables_;
  std::map<std::tuple<const void*, Shape, std::size_t>, std::string> lookups_;
};

}  // namespace

void look_up_positions(Model& step, std::vector<AttentionSite>& sites, const Probes& probes) {
  PositionTables(step, probes).run(sites);
}

}  // namespace octile
