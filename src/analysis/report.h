#pragma once

// The page that `quantize` writes beside the model. Its style and script are in report/.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "analysis/speed.h"
#include "engine/session.h"
#include "octile/analyze.h"
#include "octile/quantize.h"
#include "quant/plan.h"
#include "quant/statistics/statistics.h"

namespace octile {

/// Of the written model and the float one, in the runtime of the target.
struct MeasuredSpeed {
  std::string runtime;
  std::string device;
  SampleTime quantized;
  std::string float_engine;  ///< Empty if the float model was not timed.
  SampleTime reference;
};

/// What the report may suggest. Each works as it stands for this job, or is empty.
struct Suggestions {
  std::string eval;
  std::string analyze;
  std::string bench;
  std::string budget;        ///< Flags to add. Empty for a job that calibrates nothing.
  bool takes_rules = false;  ///< Not if its scales come from a file.
};

struct ReportContents {
  std::filesystem::path source;
  std::filesystem::path output;
  const QuantizeResult& result;
  const Graph& graph;  ///< The float model, whose names the Plan uses.
  const Plan& plan;
  const Statistics& statistics;
  const std::vector<LayerReport>& kernels;  ///< One row for each.
  std::string device;                       ///< Where they were timed; empty if their times say nothing of the target.
  std::optional<MeasuredSpeed> speed;
  Suggestions suggestions;
  std::optional<Analysis> analysis;  ///< Without it, each row shows the error of its inputs, from the statistics.
};

/// One HTML file that loads nothing else. Names from the model appear only as text.
std::string render_report(const ReportContents& contents);

}  // namespace octile
