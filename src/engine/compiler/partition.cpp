#include "engine/compiler/partition.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <unordered_set>

namespace octile::compiler {
namespace {

class Partitioner {
 public:
  Partitioner(const Model& model, const Fallbacks& fallbacks)
      : model_(model), graph_(model.graph), index_(graph_), fallbacks_(fallbacks) {}

  std::vector<Part> run() {
    std::vector<Part> parts;
    for (const auto& [stage, members] : assign_stages()) parts.push_back(make_part(stage % 2 == 0, members));
    std::unordered_set<std::string> wanted;
    for (const TensorSpec& output : graph_.outputs) wanted.insert(output.name);
    // From the last part back, so that a tensor is an output only of a part before one that reads it.
    for (Part& part : std::views::reverse(parts)) {
      const std::unordered_set<std::string> members(part.members.begin(), part.members.end());
      Graph& graph = part.model.graph;
      for (const Node& node : graph.nodes) {
        for (const std::string& tensor : node.outputs) {
          if (wanted.contains(tensor) && members.contains(node.name)) graph.outputs.push_back(spec_of(tensor));
        }
      }
      for (const TensorSpec& input : graph.inputs) wanted.insert(input.name);
    }
    return parts;
  }

 private:
  [[nodiscard]] bool is_repeated(int position) const {
    return position >= 0 && graph_.nodes[position].is("DequantizeLinear") &&
           !fallbacks_.contains(graph_.nodes[position].name);
  }

  [[nodiscard]] TensorSpec spec_of(const std::string& tensor) const {
    const TensorSpec* spec = graph_.spec(tensor);
    return spec ? *spec : TensorSpec{.name = tensor};
  }

  /// Even stages are native. Each node takes the earliest stage of its kind that its inputs allow.
  [[nodiscard]] std::map<int, std::vector<int>> assign_stages() const {
    std::map<int, std::vector<int>> stages;
    std::vector<int> ready(graph_.nodes.size());
    for (int position = 0; position < std::ssize(graph_.nodes); ++position) {
      const Node& node = graph_.nodes[position];
      int stage = 0;
      for (const std::string& tensor : tensors_read(node)) {
        if (const int producer = index_.producer(tensor); producer >= 0) stage = std::max(stage, ready[producer]);
      }
      ready[position] = stage;
      if (is_repeated(position) && !index_.is_output(node.outputs[0])) continue;
      if ((stage % 2 == 1) != fallbacks_.contains(node.name)) ++stage;
      if (!is_repeated(position)) ready[position] = stage;
      stages[stage].push_back(position);
    }
    return stages;
  }

  [[nodiscard]] Part make_part(bool native, const std::vector<int>& members) const {
    Part part{.native = native,
              .model = {.graph = {.name = graph_.name},
                        .opsets = model_.opsets,
                        .ir_version = model_.ir_version,
                        .metadata = model_.metadata,
                        .source = model_.source}};
    std::set<int> positions(members.begin(), members.end());
    for (const int position : members) {
      part.members.push_back(graph_.nodes[position].name);
      for (const std::string& tensor : tensors_read(graph_.nodes[position])) {
        if (is_repeated(index_.producer(tensor))) positions.insert(index_.producer(tensor));
      }
    }
    Graph& graph = part.model.graph;
    std::unordered_set<std::string> known;
    for (const int position : positions) {
      const Node& node = graph.nodes.emplace_back(graph_.nodes[position]);
      for (const std::string& tensor : tensors_read(node)) {
        if (!known.insert(tensor).second) continue;
        const Tensor* constant = graph_.constant(tensor);
        if (constant) graph.constants[tensor] = *constant;
        if (!constant) graph.inputs.push_back(spec_of(tensor));
      }
      known.insert(node.outputs.begin(), node.outputs.end());
    }
    for (const std::string& tensor : known) {
      if (const TensorSpec* spec = graph_.spec(tensor)) graph.specs[tensor] = *spec;
      if (const auto type = graph_.other_types.find(tensor); type != graph_.other_types.end())
        graph.other_types.insert(*type);
    }
    return part;
  }

  const Model& model_;
  const Graph& graph_;
  GraphIndex index_;
  const Fallbacks& fallbacks_;
};

}  // namespace

std::vector<Part> partition(const Model& model, const Fallbacks& fallbacks) {
  return Partitioner(model, fallbacks).run();
}

}  // namespace octile::compiler
