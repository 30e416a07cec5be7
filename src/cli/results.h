#pragma once

// What each command found, and its two printed forms.

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/session.h"
#include "octile/evaluate.h"
#include "octile/quantize.h"
#include "pipeline/lint.h"

namespace octile::cli {

using Shapes = std::map<std::string, Shape>;

struct QuantizeReport {
  QuantizeResult result;
  std::optional<Evaluation> evaluation;  ///< On --eval-data.
};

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

struct InspectReport {
  std::string device;
  Shapes inputs;
  std::vector<LayerReport> layers;
};

std::string as_text(const QuantizeReport& report);
std::string as_text(const BuildReport& report);
std::string as_text(const RunReport& report);
std::string as_text(const Evaluation& evaluation);
std::string as_text(const BenchReport& report);
std::string as_text(const InspectReport& report);
std::string as_text(const LintResult& result);

std::string as_json(const QuantizeReport& report);
std::string as_json(const BuildReport& report);
std::string as_json(const RunReport& report);
std::string as_json(const Evaluation& evaluation);
std::string as_json(const BenchReport& report);
std::string as_json(const InspectReport& report);
std::string as_json(const LintResult& result);

/// Writes to standard output, and fails if it cannot.
void print(const std::string& text);

template <typename Report>
void print_report(const Report& report, bool json) {
  print(json ? as_json(report) : as_text(report));
}

}  // namespace octile::cli
