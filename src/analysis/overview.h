#pragma once

// The top of the report: whether the model is fit to use, and what to do next.

#include <string>
#include <vector>

#include "analysis/report.h"

namespace octile {

struct Overview {
  struct Figure {
    std::string title;
    std::string value;
    std::string detail;
  };
  struct Step {
    std::string text;
    std::string command;  ///< A whole one, or flags to add; may be empty.
  };

  std::string grade;  ///< "good", "check" or "bad".
  std::string headline;
  std::vector<Figure> figures;
  std::vector<Step> steps;
};

Overview overview_of(const ReportContents& contents);

}  // namespace octile
