#include "core/text.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <memory>

#include "core/error.h"

namespace octile {
namespace {

template <typename T>
std::optional<T> parse_whole_text(std::string_view text) {
  T value{};
  const char* const first = std::to_address(text.begin());
  const char* const last = first + text.size();
  const auto [end, error] = std::from_chars(first, last, value);
  return error == std::errc() && end == last ? std::optional(value) : std::nullopt;
}

}  // namespace

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char character : text) {
    if (character == separator) {
      parts.emplace_back();
    } else {
      parts.back() += character;
    }
  }
  return parts;
}

std::string joined(const std::vector<std::string>& parts, std::string_view separator) {
  std::string text;
  for (const std::string& part : parts) text.append(&part == parts.data() ? "" : separator).append(part);
  return text;
}

std::string_view trimmed(std::string_view text, std::string_view characters) {
  const std::size_t first = text.find_first_not_of(characters);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(characters) + 1 - first);
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& character : lower) {
    if (character >= 'A' && character <= 'Z') character += 'a' - 'A';
  }
  return lower;
}

std::optional<std::int64_t> parse_integer(std::string_view text) { return parse_whole_text<std::int64_t>(text); }

std::optional<double> parse_number(std::string_view text) {
  const std::optional<double> value = parse_whole_text<double>(text);
  return value && std::isfinite(*value) ? value : std::nullopt;
}

std::vector<std::vector<std::size_t>> like_names(const std::vector<std::string>& names) {
  constexpr std::size_t kFewestInGroup = 4;
  std::map<std::string, std::vector<std::size_t>> by_pattern;
  for (std::size_t position = 0; std::string pattern : names) {
    std::erase_if(pattern, [](char c) { return c >= '0' && c <= '9'; });
    by_pattern[pattern].push_back(position++);
  }
  std::vector<std::vector<std::size_t>> groups;
  for (const auto& [pattern, members] : by_pattern) {
    if (members.size() >= kFewestInGroup) groups.push_back(members);
    for (std::size_t i = 0; members.size() < kFewestInGroup && i < members.size(); ++i) groups.push_back({members[i]});
  }
  std::ranges::sort(groups);
  return groups;
}

std::string name_of_group(const std::string& name, std::size_t members) {
  return "'" + name + "'" + (members > 1 ? " (and " + std::to_string(members - 1) + " like it)" : "");
}

std::string counted(std::int64_t count, std::string_view noun) {
  return formatted("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace octile
