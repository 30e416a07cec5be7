#pragma once

// Messages for the user, on standard error. The library is silent until a front end raises the verbosity.

#include <cstdint>
#include <string_view>

#include "core/error.h"

namespace octile {

enum class Verbosity : std::uint8_t { Silent, Warnings, Notes };

void set_verbosity(Verbosity verbosity);
[[nodiscard]] Verbosity verbosity();
[[nodiscard]] bool standard_error_is_terminal();

/// Writes one whole line, over any progress bar, if the verbosity is at least `needed`. Thread-safe.
void log_line(Verbosity needed, std::string_view line);

/// Says what is being done or was decided.
template <typename... Arguments>
void note(std::format_string<const Arguments&...> pattern, const Arguments&... arguments) {
  log_line(Verbosity::Notes, formatted(pattern, arguments...));
}

/// Says that the result may not be what the user wants, and what to do about it.
template <typename... Arguments>
void warn(std::format_string<const Arguments&...> pattern, const Arguments&... arguments) {
  log_line(Verbosity::Warnings, "warning: " + formatted(pattern, arguments...));
}

}  // namespace octile
