// Which embedding tables are stored in 8 bits. That makes the file smaller but no layer faster, so it must cost
// next to nothing.

#include <algorithm>
#include <cmath>

#include "core/log.h"
#include "core/text.h"
#include "pipeline/quantize/stages.h"
#include "quant/plan/tables.h"
#include "quant/thresholds.h"

namespace octile {
namespace {

Candidate with_tables(Candidate candidate, std::span<const Table> tables) {
  for (const Table& table : tables) append(candidate.plan.tables, table.lookups);
  if (!tables.empty()) candidate.judged.clear();
  return candidate;
}

bool does_no_harm(const Candidate& before, const Candidate& after) {
  constexpr double kUnnoticedDb = 0.3;
  constexpr double kSlightDb = 1;
  const auto [db, chance] = loss_change(before.judged, after.judged);
  note("INT8 embedding tables change the error by {:+.1f} ± {:.1f} dB", db, chance);
  const double left_db = -10 * std::log10(merged(after.judged).loss());
  return left_db >= kAmpleDb || db <= chance + (left_db >= kAimDb ? kSlightDb : kUnnoticedDb);
}

}  // namespace

Candidate choose_tables(const Request& request, const Workbench& bench, Candidate candidate) {
  if (!request.calibrates() || !bench.target.quantizes_tables) return candidate;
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
    if (does_no_harm(candidate, proposed)) {
      proposed.remarks.notes.push_back(formatted("{} of {} went to INT8, with a scale for each row.", count,
                                                 counted(std::ssize(open), "embedding table")));
      return proposed;
    }
    if (count == 1) break;
  }
  candidate.remarks.notes.emplace_back("The embedding tables stay in float: in INT8 they would raise the error.");
  return candidate;
}

}  // namespace octile
