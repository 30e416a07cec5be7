#pragma once

// What lint and repair report.

#include <cstdint>
#include <string>

namespace octile {

enum class Severity : std::uint8_t {
  Warning,  ///< The target runs the model, but slower or less accurately than it could.
  Error,    ///< The target rejects the model.
};

inline const char* severity_name(Severity severity) { return severity == Severity::Error ? "error" : "warning"; }

struct Finding {
  std::string rule;  ///< A name from the table in docs/targets.md.
  Severity severity = Severity::Warning;
  std::string node;     ///< Empty if it is about the whole model.
  std::string message;  ///< The fault, its consequence and the remedy.
};

/// The quantized activations of a repaired model, by where their grids came from.
struct GridCounts {
  int kept = 0;        ///< The same levels as before, their own or a neighbour's.
  int converted = 0;   ///< The same range, in the target's format.
  int calibrated = 0;  ///< From the statistics.
};

}  // namespace octile
