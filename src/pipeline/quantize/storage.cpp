// Which embedding tables, and which weights of float layers, are stored in 8 bits. That makes the file smaller but no
// layer faster, so it must cost next to nothing.

#include <algorithm>
#include <cmath>

#include "core/log.h"
#include "core/text.h"
#include "pipeline/quantize/stages.h"
#include "quant/model/layers.h"
#include "quant/plan/tables.h"
#include "quant/thresholds.h"

namespace octile {
namespace {

Candidate with_tables(Candidate candidate, std::span<const Table> tables) {
  for (const Table& table : tables) append(candidate.plan.tables, table.lookups);
  if (!tables.empty()) candidate.judged.clear();
  return candidate;
}

bool does_no_harm(std::string_view what, const Candidate& before, const Candidate& after) {
  constexpr double kUnnoticedDb = 0.3;
  constexpr double kSlightDb = 1;
  const auto [db, chance] = loss_change(before.judged, after.judged);
  note("{} change the error by {:+.1f} ± {:.1f} dB", what, db, chance);
  const double left_db = -10 * std::log10(merged(after.judged).loss());
  return left_db >= kAmpleDb || db <= chance + (left_db >= kAimDb ? kSlightDb : kUnnoticedDb);
}

Candidate choose_tables(const Request& request, const Workbench& bench, Candidate candidate) {
  const Choices& rules = bench.choices;
  std::vector<Table> demanded;
  std::vector<Table> open;
  for (Table& table : find_tables(candidate.basis->model.graph)) {
    if (std::ranges::any_of(table.lookups, [&](const std::string& node) { return rules.float_nodes.contains(node); }))
      continue;
    const bool is_demanded =
        std::ranges::any_of(table.lookups, [&](const std::string& node) { return rules.int8_nodes.contains(node); });
    (is_demanded ? demanded : open).push_back(std::move(table));
  }
  candidate = with_tables(std::move(candidate), demanded);
  // A budget can move only layers to float, so a table must not use it up.
  if (open.empty() || request.options.budget) return candidate;

  candidate = judged(bench, std::move(candidate));
  // All of them, or else the largest alone.
  for (std::size_t count = open.size();; count = 1) {
    Candidate proposed = judged(bench, with_tables(candidate, std::span(open).first(count)));
    if (does_no_harm("INT8 embedding tables", candidate, proposed)) {
      proposed.remarks.notes.push_back(formatted("{} of {} went to INT8, with a scale for each row.", count,
                                                 counted(std::ssize(open), "embedding table")));
      return proposed;
    }
    if (count == 1) break;
  }
  candidate.remarks.notes.emplace_back("The embedding tables stay in float: in INT8 they would raise the error.");
  return candidate;
}

/// The layers that went to float for accuracy and whose weights take some room, the largest first.
std::vector<std::string> bulky_float_layers(const Workbench& bench, const Candidate& candidate) {
  constexpr std::int64_t kLeastWeights = 4096;
  const Graph& graph = candidate.basis->model.graph;
  std::multimap<std::int64_t, std::string, std::greater<>> by_size;
  for (const Node& node : graph.nodes) {
    const std::optional<WeightLayout> layout = weight_layout(graph, node);
    if (!layout || !candidate.choices.float_nodes.contains(node.name) || bench.choices.float_nodes.contains(node.name))
      continue;
    const std::int64_t size = graph.constant(node.inputs[layout->input])->size();
    if (size >= kLeastWeights) by_size.emplace(size, node.name);
  }
  std::vector<std::string> names;
  for (const auto& [size, name] : by_size) names.push_back(name);
  return names;
}

Candidate narrow_float_weights(const Workbench& bench, Candidate candidate) {
  const std::vector<std::string> layers = bulky_float_layers(bench, candidate);
  for (std::size_t count = layers.size(); count > 0; count /= 2) {
    candidate = judged(bench, std::move(candidate));
    Choices choices = candidate.choices;
    choices.narrow_weights.insert(layers.begin(), layers.begin() + static_cast<std::ptrdiff_t>(count));
    Candidate proposed = judged(bench, with_choices(bench, candidate, std::move(choices)));
    if (!does_no_harm("8-bit weights in float layers", candidate, proposed)) continue;
    proposed.remarks.notes.push_back(
        formatted("The weights of {} are stored in 8 bits.", counted(static_cast<std::int64_t>(count), "float layer")));
    return proposed;
  }
  return candidate;
}

}  // namespace

Candidate choose_storage(const Request& request, const Workbench& bench, Candidate candidate) {
  if (!request.calibrates() || !bench.target.quantizes_tables) return candidate;
  if (bench.target.mixes_formats && !request.options.budget)
    candidate = narrow_float_weights(bench, std::move(candidate));
  return choose_tables(request, bench, std::move(candidate));
}

}  // namespace octile
