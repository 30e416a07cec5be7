#include "core/log.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <string>

namespace octile {
namespace {

std::atomic<Verbosity> current_verbosity = Verbosity::Silent;

}  // namespace

void set_verbosity(Verbosity verbosity) { current_verbosity = verbosity; }

Verbosity verbosity() { return current_verbosity; }

bool standard_error_is_terminal() { return ::isatty(STDERR_FILENO) == 1; }

void log_line(Verbosity needed, std::string_view line) {
  if (verbosity() < needed) return;
  constexpr std::string_view kEraseLine = "\r\033[K";
  // One write, so that lines from several threads do not mix.
  const std::string text = formatted("{}{}\n", standard_error_is_terminal() ? kEraseLine : "", line);
  static_cast<void>(std::fwrite(text.data(), 1, text.size(), stderr));
}

}  // namespace octile
