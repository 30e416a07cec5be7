#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace octile {

/// Shows how far a long step has come: a bar on a terminal, a plain line every few seconds elsewhere, and nothing
/// below Verbosity::Notes.
class Progress {
 public:
  /// `label` names the step: "Calibrating".
  Progress(std::string label, std::int64_t total);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  /// Leaves one line with the count reached and the time taken, unless an error is on its way up.
  ~Progress();

  /// Thread-safe.
  void advance(std::int64_t steps = 1);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace octile
