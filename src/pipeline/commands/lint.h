#pragma once

// The lint job: check a Q/DQ model against a target, and place its pairs again if asked to.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "octile/evaluate.h"
#include "targets/finding.h"

namespace octile {

struct LintOptions {
  std::string target = "octile";
  std::filesystem::path output;  ///< Where to write the repaired model; empty: nowhere.
  DataOptions data;              ///< Optional: for the grids that the model lacks, and to compare the two models.
  EngineOptions engine;
};

struct LintResult {
  struct Fix {
    std::filesystem::path file;
    GridCounts grids;
    std::vector<Finding> findings;       ///< Those that remain.
    std::optional<Evaluation> distance;  ///< From the model as it was, if there is data.
  };

  std::string target;
  std::vector<Finding> findings;
  std::optional<Fix> fix;

  /// Whether the target accepts the repaired model, or else the one that was given.
  [[nodiscard]] bool accepted() const;
};

LintResult lint(const std::filesystem::path& model, const LintOptions& options);

}  // namespace octile
