#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace octile {

/// The parts between separators, empty ones included.
std::vector<std::string> split(std::string_view text, char separator);
std::string joined(const std::vector<std::string>& parts, std::string_view separator = ", ");
/// Without any of `characters` at either end.
std::string_view trimmed(std::string_view text, std::string_view characters = " \t\r\n");
/// ASCII letters only.
std::string lower_case(std::string_view text);

/// Nothing unless all of `text` is the number. Independent of the locale.
std::optional<std::int64_t> parse_integer(std::string_view text);
/// The same for a finite real number.
std::optional<double> parse_number(std::string_view text);

/// The positions of `names`, in groups. Four or more that differ only in their numbers share one.
std::vector<std::vector<std::size_t>> like_names(const std::vector<std::string>& names);
/// "'x'", or "'x' (and 59 like it)" for the one that stands for a group of 60.
std::string name_of_group(const std::string& name, std::size_t members);

/// "1 sample", "2 samples".
std::string counted(std::int64_t count, std::string_view noun);

}  // namespace octile
