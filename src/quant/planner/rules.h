#pragma once

// The user's choices for single nodes: --keep-float, --override and --config.

#include <filesystem>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "quant/planner/planner.h"

namespace octile {

struct Rule {
  std::string selector;  ///< A name, a pattern with * and ?, "op:TYPE", or a region "FIRST..LAST".
  std::string setting;   ///< A precision, "per-tensor", or what `parse_calibrator` reads.
};

/// Reads "SELECTOR=SETTING".
Rule parse_rule(const std::string& text);
/// One rule on each line; blank lines and lines that start with # are skipped.
std::vector<Rule> read_rules(const std::filesystem::path& config);

/// Adds the rules to `choices`; a later one wins. `original` is the graph before simplification, whose names the user
/// knows. Returns a sentence on the effect of each rule, and throws if one matches nothing.
std::vector<std::string> apply_rules(const std::vector<Rule>& rules, const Graph& original, const Graph& graph,
                                     const Target& target, Choices& choices);
/// The same where only weights are quantized.
std::vector<std::string> apply_packing_rules(const std::vector<Rule>& rules, const Graph& original, const Graph& graph,
                                             Choices& choices);

}  // namespace octile
