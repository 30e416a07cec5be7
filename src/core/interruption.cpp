// The handler may run on any thread and at any point, so it never waits. If it finds the process busy, it leaves the
// signal for the thread that is.

#include "core/interruption.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <mutex>
#include <string_view>

#include "core/log.h"

namespace octile {
namespace {

struct StopSignal {
  int number;
  std::string_view line;
};

constexpr std::array kStopSignals{
    StopSignal{SIGINT, "error: Interrupted. No file is left half written.\n"},
    StopSignal{SIGTERM, "error: Stopped by SIGTERM. No file is left half written.\n"},
    StopSignal{SIGHUP, "error: Stopped by SIGHUP. No file is left half written.\n"},
};

std::atomic<int> pending_signal = 0;
std::atomic<bool> is_busy = false;  ///< Held by an Uninterrupted, or for good by the handler.
std::recursive_mutex holders;
int depth = 0;  ///< Of the one thread that holds `holders`.
std::list<std::string> temporary_names;
std::string_view line_start;

void write_error(std::string_view text) {
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, text.data(), text.size());
}

void handle(int number) {
  pending_signal = number;
  if (is_busy.exchange(true)) return;
  for (const std::string& name : temporary_names) ::unlink(name.c_str());
  write_error(line_start);
  write_error(std::ranges::find(kStopSignals, number, &StopSignal::number)->line);
  static_cast<void>(std::signal(number, SIG_DFL));
  static_cast<void>(std::raise(number));
  ::_exit(128 + number);  // The first process of a container survives its own signal.
}

}  // namespace

void stop_cleanly_on_signals() {
  line_start = standard_error_is_terminal() ? "\n" : "";
  for (const StopSignal& signal : kStopSignals) {
    struct sigaction action{};
    if (::sigaction(signal.number, nullptr, &action) != 0 || action.sa_handler == SIG_IGN) continue;
    action.sa_handler = handle;
    action.sa_flags = SA_RESTART | SA_NODEFER;
    ::sigaction(signal.number, &action, nullptr);
  }
}

Uninterrupted::Uninterrupted() {
  holders.lock();
  if (depth++ > 0) return;
  while (is_busy.exchange(true)) ::pause();  // Another thread is ending the process.
}

Uninterrupted::~Uninterrupted() {
  if (--depth == 0) {
    is_busy = false;
    if (pending_signal != 0) handle(pending_signal);
  }
  holders.unlock();
}

TemporaryName::TemporaryName(const std::filesystem::path& path) {
  const Uninterrupted guard;
  entry_ = temporary_names.insert(temporary_names.end(), path.string());
}

TemporaryName::~TemporaryName() {
  const Uninterrupted guard;
  ::unlink(entry_->c_str());
  temporary_names.erase(entry_);
}

}  // namespace octile
