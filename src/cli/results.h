#pragma once

// What each command found, and its two printed forms.

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "analysis/roofline.h"
#include "engine/session.h"
#include "octile/analyze.h"
#include "octile/evaluate.h"
#include "octile/quantize.h"
#include "pipeline/commands/lint.h"

namespace octile::cli {

using Shapes = std::map<std::string, Shape>;

struct BuildReport {
  std::filesystem::path file;
  std::string device;
  std::string precision;
  std::vector<Shapes> tuned_for;
};

struct RunReport {
  std::filesystem::path file;
  RunResult result;
};

struct BenchReport {
  std::string device;
  Shapes inputs;
  std::int64_t batch = 1;
  Timing timing;

  [[nodiscard]] double samples_per_second() const { return 1000 * static_cast<double>(batch) / timing.median_ms; }
};

struct ReplayReport {
  std::string device;
  std::int64_t samples = 0;
  std::int64_t shapes = 0;  ///< Different ones.
  Replay replay;

  [[nodiscard]] double samples_per_second(double pass_ms) const {
    return 1000 * static_cast<double>(samples) / pass_ms;
  }
};

struct InspectReport {
  std::string device;
  Shapes inputs;
  std::vector<LayerReport> layers;
  Roofline roofline;
  bool timed = true;
};

std::string as_text(const QuantizeResult& result);
std::string as_text(const BuildReport& report);
std::string as_text(const RunReport& report);
std::string as_text(const Evaluation& evaluation);
std::string as_text(const BenchReport& report);
std::string as_text(const ReplayReport& report);
std::string as_text(const InspectReport& report);
std::string as_text(const Analysis& analysis);
std::string as_text(const LintResult& result);

std::string as_json(const QuantizeResult& result);
std::string as_json(const BuildReport& report);
std::string as_json(const RunReport& report);
std::string as_json(const Evaluation& evaluation);
std::string as_json(const BenchReport& report);
std::string as_json(const ReplayReport& report);
std::string as_json(const InspectReport& report);
std::string as_json(const Analysis& analysis);
std::string as_json(const LintResult& result);

/// The layers end to end, in the Trace Event format that Perfetto and chrome://tracing open.
std::string as_trace(const InspectReport& report);

/// Writes to standard output, and fails if it cannot.
void print(const std::string& text);

template <typename Report>
void print_report(const Report& report, bool json) {
  print(json ? as_json(report) : as_text(report));
}

}  // namespace octile::cli
