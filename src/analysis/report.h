#pragma once

// The page that `quantize` writes beside the model. Its style and script are in report/.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "engine/session.h"
#include "octile/analyze.h"
#include "octile/quantize.h"
#include "quant/plan.h"
#include "quant/statistics.h"

namespace octile {

struct ReportContents {
  std::filesystem::path source;
  std::filesystem::path output;
  const QuantizeResult& result;
  const Graph& graph;  ///< The float model, whose names the Plan uses.
  const Plan& plan;
  const Statistics& statistics;
  const std::vector<LayerReport>& kernels;  ///< One row for each.
  std::string device;                       ///< Where they were timed.
  std::string float_engine;                 ///< Empty if the float model was not timed there.
  double float_ms = 0;
  std::optional<Analysis> analysis;  ///< Without it, each row shows the error of its inputs, from the statistics.
};

/// One HTML file that loads nothing else. Names from the model appear only as text.
std::string render_report(const ReportContents& contents);

}  // namespace octile
