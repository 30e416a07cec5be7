#include "quant/planner/sharing.h"

#include <algorithm>
#include <limits>
#include <map>
#include <unordered_map>

#include "quant/model/disjoint_sets.h"
#include "quant/model/layers.h"
#include "quant/planner/saturation.h"
#include "quant/statistics/calibrators.h"

namespace octile {
namespace {

constexpr float kLargestCoarsening = 1.5F;

class Groups {
 public:
  Groups(std::vector<std::string> tensors, const Statistics& statistics, ActivationFormat format)
      : tensors_(std::move(tensors)),
        statistics_(statistics),
        format_(format),
        entries_(tensors_.size()),
        sets_(tensors_.size()) {
    for (int id = 0; id < std::ssize(tensors_); ++id) ids_[tensors_[id]] = id;
  }

  [[nodiscard]] bool contains(const std::string& tensor) const { return ids_.contains(tensor); }

  void add_sink(const std::string& tensor) {
    entries_[ids_.at(tensor)].is_sink = true;
    const auto found = statistics_.tensors.find(tensor);
    if (found == statistics_.tensors.end() || !has_range(found->second)) return;
    const Range range{found->second.min, found->second.max};
    Need& need = entries_[root(tensor)].need;
    need = combined(need, {range, grid_for(range, format_).scale});
  }

  /// An input that stays apart is converted by the node, which makes it a sink.
  void join_or_separate(const std::string& input, const std::string& output, bool only_if_cheap) {
    const int from = root(input);
    const int to = root(output);
    if (from != to && only_if_cheap && !is_cheap_to_join(entries_[from].need, entries_[to].need)) {
      add_sink(input);
      return;
    }
    entries_[to].need = combined(entries_[to].need, entries_[from].need);
    sets_.join(from, to);
  }

  std::vector<GridGroup> finish() {
    std::vector<GridGroup> groups;
    std::map<int, std::size_t> positions;
    for (const std::string& tensor : tensors_) {
      const auto [found, is_new] = positions.emplace(root(tensor), groups.size());
      GridGroup& group = is_new ? groups.emplace_back() : groups[found->second];
      group.members.push_back(tensor);
      if (entries_[ids_.at(tensor)].is_sink) group.sinks.push_back(tensor);
    }
    return groups;
  }

 private:
  /// What a group's sinks ask of its grid.
  struct Need {
    Range range;
    float finest_step = std::numeric_limits<float>::infinity();
  };
  struct Entry {
    bool is_sink = false;
    Need need;
  };

  static Need combined(const Need& a, const Need& b) {
    return {{std::min(a.range.low, b.range.low), std::max(a.range.high, b.range.high)},
            std::min(a.finest_step, b.finest_step)};
  }

  [[nodiscard]] bool is_cheap_to_join(const Need& a, const Need& b) const {
    const float step = grid_for(combined(a, b).range, format_).scale;
    const auto accepts = [&](const Need& need) {
      return step <= std::max(kLargestCoarsening * need.finest_step, grid_for(need.range, format_).scale);
    };
    return accepts(a) && accepts(b);
  }

  int root(const std::string& tensor) { return sets_.find(ids_.at(tensor)); }

  std::vector<std::string> tensors_;
  const Statistics& statistics_;
  ActivationFormat format_;
  std::vector<Entry> entries_;
  DisjointSets sets_;
  std::unordered_map<std::string, int> ids_;
};

}  // namespace

std::vector<GridGroup> share_grids(const Graph& graph, const Placement& placement, const Statistics& statistics,
                                   ActivationFormat format) {
  const GraphIndex index(graph);
  const std::vector<std::string> tensors = quantized_tensors(graph, placement);
  Groups groups(tensors, statistics, format);
  const auto passes_grid_on = [&](int position) {
    const auto has_grid = [&](const std::string& output) {
      return groups.contains(output) || (index.consumers(output).empty() && !index.is_output(output));
    };
    return (placement.nodes[position].moves_data || placement.nodes[position].forces_one_grid) &&
           std::ranges::all_of(graph.nodes[position].outputs, has_grid);
  };

  for (const std::string& tensor : tensors) {
    const bool for_all = placement.for_all_readers.contains(tensor);
    const auto computes = [&](int reader) {
      const bool only_moves = passes_grid_on(reader) && placement.nodes[reader].moves_data;
      return !only_moves && (for_all || !placement.nodes[reader].quantized_inputs.empty());
    };
    if ((for_all && index.is_output(tensor)) || std::ranges::any_of(index.consumers(tensor), computes)) {
      groups.add_sink(tensor);
    }
  }

  // Concats come last, when it is known what each of their inputs is tied to.
  for (const bool concats : {false, true}) {
    for (int position = static_cast<int>(graph.nodes.size()) - 1; position >= 0; --position) {
      const Node& node = graph.nodes[position];
      if (node.is("Concat") != concats || !passes_grid_on(position)) continue;
      const bool only_if_cheap = concats && !placement.nodes[position].forces_one_grid;
      for (const int input : placement.nodes[position].quantized_inputs) {
        for (const std::string& output : node.outputs) {
          if (groups.contains(output)) groups.join_or_separate(node.inputs[input], output, only_if_cheap);
        }
      }
    }
  }
  const auto pads = [&](int reader) {
    return !placement.nodes[reader].quantized_inputs.empty() && pads_densely(graph, graph.nodes[reader]);
  };
  std::vector<GridGroup> finished = groups.finish();
  for (GridGroup& group : finished) {
    for (const std::string& sink : group.sinks) {
      const Range own = distinct_range(graph, index, sink);
      group.distinct = {std::min(group.distinct.low, own.low), std::max(group.distinct.high, own.high)};
      group.is_padded = group.is_padded || std::ranges::any_of(index.consumers(sink), pads);
    }
  }
  return finished;
}

Histogram histogram_of(const GridGroup& group, const Statistics& statistics) {
  Histogram merged;
  for (const std::string& sink : group.sinks) {
    const auto found = statistics.tensors.find(sink);
    if (found == statistics.tensors.end()) return {};
    merge_histograms(merged, found->second);
  }
  return clamped(std::move(merged), group.distinct);
}

}  // namespace octile
