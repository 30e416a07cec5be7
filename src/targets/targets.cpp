#include "targets/targets.h"

#include <array>
#include <string_view>

#include "core/error.h"
#include "targets/rows.h"

namespace octile {
namespace {

struct Row {
  std::string_view name;
  Target (*make)(const std::string& variant);
};

constexpr std::array kRows{
    Row{"octile", octile_target},
};

}  // namespace

Target find_target(const std::string& name) {
  const std::size_t colon = name.find(':');
  std::string known;
  for (const Row& row : kRows) {
    if (row.name == name.substr(0, colon)) return row.make(colon == std::string::npos ? "" : name.substr(colon + 1));
    known += formatted("{}{}", known.empty() ? "" : ", ", row.name);
  }
  fail_input("There is no target '{}'. Choose one of: {}.", name, known);
}

std::vector<Target> all_targets() {
  std::vector<Target> targets;
  targets.reserve(kRows.size());
  for (const Row& row : kRows) targets.push_back(row.make(""));
  return targets;
}

}  // namespace octile
