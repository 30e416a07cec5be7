#pragma once

// A command's flags as a table. Only flags.cpp sees the parser library, which is slow to compile.

#include <functional>
#include <string>
#include <vector>

namespace octile::cli {

struct Flag {
  std::string names;  ///< "-o,--output", or "MODEL" for a positional argument.
  std::string value;  ///< What the help calls its value; empty for a switch.
  std::string help;
  /// Takes each value ("" for a switch), and throws BadValue to reject one. Flags are set in the order of the table.
  std::function<void(const std::string&)> set;
  bool required = false;
  bool repeats = false;
};

/// Thrown by `Flag::set`.
struct BadValue {
  std::string expected;  ///< Completes "give ...".
};

struct FlagGroup {
  std::string title;
  std::vector<Flag> flags;
};

struct Invocation {
  std::string command;
  std::string summary;
  std::vector<std::string> arguments;  ///< Those after the command.
};

/// Sets the flags. Returns false if it printed the help instead, and throws Error on wrong usage.
[[nodiscard]] bool parse_flags(const Invocation& invocation, const std::vector<FlagGroup>& groups);

}  // namespace octile::cli
