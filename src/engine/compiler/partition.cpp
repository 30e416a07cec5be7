#include "engine/compiler/partition.h"

#include <algorithm>
#include <limits>
#include <ranges>

#include "core/tensors.h"

namespace octile::compiler {
namespace {

constexpr int kNoStage = std::numeric_limits<int>::max();

class Partitioner {
 public:
  Partitioner(const Model& model, const Fallbacks& fallbacks)
      : model_(model), graph_(model.graph), index_(graph_), fallbacks_(fallbacks) {}

  std::vector<Part> run() {
    std::vector<Part> parts;
    for (const auto& [stage, members] : assign_stages()) parts.push_back(make_part(stage % 2 == 0, members));
    NameTable wanted;
    for (const TensorSpec& output : graph_.outputs) wanted.add(output.name);
    // From the last part back, so that a tensor is an output only of a part before one that reads it.
    for (Part& part : std::views::reverse(parts)) {
      NameTable members;
      for (const std::string& member : part.members) members.add(member);
      Graph& graph = part.model.graph;
      for (const Node& node : graph.nodes) {
        for (const std::string& tensor : node.outputs) {
          if (wanted.contains(tensor) && members.contains(node.name)) graph.outputs.push_back(spec_of(tensor));
        }
      }
      for (const TensorSpec& input : graph.inputs) wanted.add(input.name);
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

  void copy_type(const std::string& tensor, Graph& part) const {
    if (const TensorSpec* spec = graph_.spec(tensor)) part.specs[tensor] = *spec;
    if (const auto type = graph_.other_types.find(tensor); type != graph_.other_types.end())
      part.other_types.insert(*type);
  }

  /// Even stages are native. Each node takes the earliest stage of its kind that its inputs allow.
  [[nodiscard]] std::map<int, std::vector<int>> assign_stages() const {
    std::vector<int> ready(graph_.nodes.size());
    std::vector<int> chosen(graph_.nodes.size(), kNoStage);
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
      chosen[position] = stage;
    }
    if (!fallbacks_.empty()) delay_side_branches(chosen);
    std::map<int, std::vector<int>> stages;
    for (int position = 0; position < std::ssize(chosen); ++position) {
      if (chosen[position] != kNoStage) stages[chosen[position]].push_back(position);
    }
    return stages;
  }

  /// Whether each node, with the nodes that only it reads, needs nothing but the model's inputs and constants.
  [[nodiscard]] std::vector<bool> find_side_branches() const {
    std::vector<bool> is_branch(graph_.nodes.size());
    for (int position = 0; position < std::ssize(graph_.nodes); ++position) {
      const auto comes_along = [&](const std::string& tensor) {
        const int producer = index_.producer(tensor);
        return producer < 0 || (is_branch[producer] && index_.consumers(tensor).size() == 1);
      };
      const Node& node = graph_.nodes[position];
      is_branch[position] = !fallbacks_.contains(node.name) && node.outputs.size() == 1 &&
                            !index_.is_output(node.outputs[0]) && std::ranges::all_of(tensors_read(node), comes_along);
    }
    return is_branch;
  }

  /// Moves them to the first stage that reads them, if that is native. Their results, such as the embeddings beside
  /// positions that a fallback computes, then need not cross.
  void delay_side_branches(std::vector<int>& stages) const {
    const std::vector<bool> is_branch = find_side_branches();
    std::vector<int> needed = stages;  // Also for the repeated nodes.
    for (int position = static_cast<int>(stages.size()); position-- > 0;) {
      if (!is_branch[position] && stages[position] != kNoStage) continue;
      int first = kNoStage;
      for (const int reader : index_.consumers(graph_.nodes[position].outputs[0]))
        first = std::min(first, needed[reader]);
      if (stages[position] == kNoStage) {
        needed[position] = first;
      } else if (first != kNoStage && first % 2 == 0) {
        needed[position] = stages[position] = first;
      }
    }
  }

  [[nodiscard]] Part make_part(bool native, const std::vector<int>& members) const {
    Part part{.native = native,
              .model = {.graph = {.name = graph_.name},
                        .opsets = model_.opsets,
                        .ir_version = model_.ir_version,
                        .metadata = model_.metadata,
                        .source = model_.source}};
    std::vector<int> positions = members;
    for (const int position : members) {
      part.members.push_back(graph_.nodes[position].name);
      for (const std::string& tensor : tensors_read(graph_.nodes[position])) {
        if (is_repeated(index_.producer(tensor))) positions.push_back(index_.producer(tensor));
      }
    }
    std::ranges::sort(positions);
    positions.erase(std::ranges::unique(positions).begin(), positions.end());
    Graph& graph = part.model.graph;
    graph.nodes.reserve(positions.size());
    NameTable known;
    for (const int position : positions) {
      const Node& node = graph.nodes.emplace_back(graph_.nodes[position]);
      for (const std::string& tensor : tensors_read(node)) {
        if (!known.insert(tensor)) continue;
        copy_type(tensor, graph);
        const Tensor* constant = graph_.constant(tensor);
        if (constant) graph.constants[tensor] = *constant;
        if (!constant) graph.inputs.push_back(spec_of(tensor));
      }
      for (const std::string& tensor : node.outputs) {
        if (known.insert(tensor)) copy_type(tensor, graph);
      }
    }
    return part;
  }

  const Model& model_;
  const Graph& graph_;
  GraphIndex index_;
  const Fallbacks& fallbacks_;
};

}  // namespace

bool can_cross_between_parts(const TensorSpec& tensor) { return element_bits(tensor.type) >= 8; }

std::vector<Part> partition(const Model& model, const Fallbacks& fallbacks) {
  return Partitioner(model, fallbacks).run();
}

}  // namespace octile::compiler
