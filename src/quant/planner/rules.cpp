#include "quant/planner/rules.h"

#include <algorithm>
#include <set>
#include <string_view>

#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "core/text_files.h"
#include "graph/edit.h"
#include "quant/plan/tables.h"

namespace octile {
namespace {

using Names = std::set<std::string>;

bool matches(std::string_view pattern, std::string_view text) {
  std::size_t p = 0;
  std::size_t t = 0;
  std::size_t star = std::string_view::npos;
  std::size_t resume = 0;
  while (t < text.size()) {
    if (p < pattern.size() && pattern[p] == '*') {
      star = p++;
      resume = t;
    } else if (p < pattern.size() && (pattern[p] == '?' || pattern[p] == text[t])) {
      ++p;
      ++t;
    } else if (star != std::string_view::npos) {
      p = star + 1;
      t = ++resume;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', p) == std::string_view::npos;
}

Names select_nodes(const Graph& graph, const std::string& selector);

/// The nodes on the paths from `first` to `last`. An empty end stands for the inputs or the outputs.
Names select_region(const Graph& graph, const std::string& first, const std::string& last) {
  const GraphIndex index(graph);
  Names after = select_nodes(graph, first.empty() ? "*" : first);
  Names before = select_nodes(graph, last.empty() ? "*" : last);
  for (const Node& node : graph.nodes) {
    if (!after.contains(node.name)) continue;
    for (const std::string& output : node.outputs) {
      for (const int reader : index.consumers(output)) after.insert(graph.nodes[reader].name);
    }
  }
  Names region;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (!before.contains(node->name) || !after.contains(node->name)) continue;
    region.insert(node->name);
    for (const std::string& input : tensors_read(*node)) {
      if (index.producer(input) >= 0) before.insert(graph.nodes[index.producer(input)].name);
    }
  }
  return region;
}

Names select_nodes(const Graph& graph, const std::string& selector) {
  Names names;
  for_each_node(graph, [&](const Node& node) {
    if (matches(selector, node.name) || selector == "op:" + node.op) names.insert(node.name);
  });
  const std::size_t dots = selector.find("..");
  if (!names.empty() || dots == std::string::npos) return names;
  return select_region(graph, selector.substr(0, dots), selector.substr(dots + 2));
}

bool is_precision(const std::string& setting) {
  return setting == "float" || setting == "int8" || setting == "int16" || setting == "per-token";
}

void apply_setting(const Rule& rule, const std::string& node, Choices& choices) {
  if (is_precision(rule.setting)) {
    choices.wide_nodes.erase(node);
    choices.token_nodes.erase(node);
  }
  if (rule.setting == "float") {
    choices.int8_nodes.erase(node);
    choices.float_nodes[node] = formatted("the rule '{}' keeps it in float", rule.selector);
  } else if (is_precision(rule.setting)) {
    choices.float_nodes.erase(node);
    choices.int8_nodes.insert(node);
    if (rule.setting == "int16") choices.wide_nodes.insert(node);
    if (rule.setting == "per-token") choices.token_nodes.insert(node);
  } else if (rule.setting == "per-tensor") {
    choices.per_tensor_nodes.insert(node);
  } else {
    choices.input_calibrators[node] = parse_calibrator(rule.setting).value();
  }
}

Names matched_nodes(const Rule& rule, const Graph& original, const Graph& graph) {
  Names names = select_nodes(original, rule.selector);
  if (names.empty()) names = select_nodes(graph, rule.selector);
  if (names.empty()) {
    fail_input(
        "The rule '{}' matches no node. Give a name from the model or the Plan, a pattern with * and ?, op:TYPE or "
        "FIRST..LAST; and repeat the flag for several.",
        rule.selector);
  }
  return names;
}

/// Returns the positions of the nodes that have one of the names, or have taken one in.
std::vector<int> apply_to_nodes(const Rule& rule, const Names& names, const Graph& graph, Choices& choices) {
  const auto is_selected = [&](const std::string& name) { return names.contains(name); };
  std::vector<int> positions;
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    const Node& node = graph.nodes[position];
    if (!is_selected(node.name) && std::ranges::none_of(node.absorbed, is_selected)) continue;
    positions.push_back(position);
    apply_setting(rule, node.name, choices);
  }
  return positions;
}

std::int64_t count_int8(const Placement& placement, const std::vector<int>& positions) {
  return std::ranges::count_if(positions, [&](int node) { return !placement.nodes[node].quantized_inputs.empty(); });
}

}  // namespace

Rule parse_rule(const std::string& text) {
  constexpr std::string_view kSpacesAndQuotes = " \t\r\n\"'";
  const std::size_t equals = text.rfind('=');
  if (equals != std::string::npos) {
    Rule rule{std::string(trimmed(text.substr(0, equals), kSpacesAndQuotes)),
              lower_case(trimmed(text.substr(equals + 1), kSpacesAndQuotes))};
    const std::string& setting = rule.setting;
    if (is_precision(setting) || setting == "per-tensor" || parse_calibrator(setting)) return rule;
  }
  fail_input(
      "Cannot read the rule '{}'. Write NODES=SETTING, with float, int8, int16, per-token, per-tensor, range:LOW:HIGH "
      "or a calibrator.",
      text);
}

std::vector<Rule> read_rules(const std::filesystem::path& config) {
  std::vector<Rule> rules;
  for (int number = 1; const std::string& line : split(load_text(config, "configuration"), '\n')) {
    // A name may hold a # itself, so a comment starts only after the setting.
    const std::string text(trimmed(std::string_view(line).substr(0, line.find('#', line.find('=')))));
    try {
      if (!text.empty() && text[0] != '#') rules.push_back(parse_rule(text));
    } catch (const Error& error) {
      fail_input("Line {} of '{}': {}", number, config.string(), error.what());
    }
    ++number;
  }
  if (rules.empty()) warn("The configuration '{}' holds no rule.", config.string());
  return rules;
}

std::vector<std::string> apply_rules(const std::vector<Rule>& rules, const Graph& original, const Graph& graph,
                                     const Target& target, Choices& choices) {
  std::vector<std::string> lookups;
  if (target.quantizes_tables && !rules.empty()) {
    for (const Table& table : find_tables(graph))
      lookups.insert(lookups.end(), table.lookups.begin(), table.lookups.end());
  }
  std::vector<std::string> effects;
  for (const Rule& rule : rules) {
    const Names names = matched_nodes(rule, original, graph);
    const Placement before = place_chosen(graph, target, choices);
    const auto is_selected = [&](const std::string& name) { return names.contains(name); };
    const std::vector<int> positions = apply_to_nodes(rule, names, graph, choices);
    const auto int8_before = count_int8(before, positions);
    const auto int8_after = count_int8(place_chosen(graph, target, choices), positions);
    const auto tables = std::ranges::count_if(lookups, is_selected);
    std::string effect =
        formatted("The rule '{}={}' matches {}, of which {} would be INT8 without it and {} with it.", rule.selector,
                  rule.setting, counted(std::ssize(names), "node"), int8_before, int8_after);
    if (tables > 0 && (rule.setting == "float" || rule.setting == "int8")) {
      effect += formatted(" It also decides the table of {}.", counted(tables, "lookup"));
    } else if (int8_before == 0 && int8_after == 0) {
      effect += formatted(" It changes nothing: none of them is INT8 for the target {}.", target.name);
    }
    effects.push_back(std::move(effect));
  }
  return effects;
}

std::vector<std::string> apply_packing_rules(const std::vector<Rule>& rules, const Graph& original, const Graph& graph,
                                             Choices& choices) {
  std::vector<std::string> effects;
  for (const Rule& rule : rules) {
    const Names names = matched_nodes(rule, original, graph);
    apply_to_nodes(rule, names, graph, choices);
    effects.push_back(
        formatted("The rule '{}={}' matches {}.", rule.selector, rule.setting, counted(std::ssize(names), "node")));
  }
  return effects;
}

}  // namespace octile
