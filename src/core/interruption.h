#pragma once

// What happens when a signal asks the process to stop.

#include <filesystem>
#include <list>
#include <string>

namespace octile {

/// For a front end. SIGINT, SIGTERM and SIGHUP, unless they are ignored already, then remove every TemporaryName, print
/// one line and end the process by that signal.
void stop_cleanly_on_signals();

/// Makes those signals wait while it lives. It also excludes every other thread that holds one, so keep it short.
class Uninterrupted {
 public:
  Uninterrupted();
  Uninterrupted(const Uninterrupted&) = delete;
  Uninterrupted& operator=(const Uninterrupted&) = delete;
  ~Uninterrupted();
};

/// Whatever file has this path is removed when the object goes, or when one of those signals ends the process.
class TemporaryName {
 public:
  explicit TemporaryName(const std::filesystem::path& path);
  TemporaryName(const TemporaryName&) = delete;
  TemporaryName& operator=(const TemporaryName&) = delete;
  ~TemporaryName();

  [[nodiscard]] const std::string& path() const { return *entry_; }

 private:
  std::list<std::string>::iterator entry_;
};

}  // namespace octile
