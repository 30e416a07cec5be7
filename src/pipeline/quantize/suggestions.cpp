#include "pipeline/quantize/suggestions.h"

#include <algorithm>
#include <cstdlib>

#include "analysis/metric.h"
#include "analysis/wording.h"
#include "core/error.h"
#include "core/text.h"

namespace octile {
namespace {

namespace fs = std::filesystem;

/// The Python package writes what it is given in memory to a folder that goes with the job.
bool lasts(const fs::path& path) {
  const char* scratch = std::getenv("OCTILE_SCRATCH");
  return !path.empty() && (!scratch || *scratch == 0 || path.parent_path() != scratch);
}

std::string path_word(const fs::path& path) { return shell_word(path.string().starts_with('-') ? "." / path : path); }

std::string flag(std::string_view name, const std::string& value) {
  return value.empty() ? "" : formatted(" {}{}{}", name, value.starts_with('-') ? '=' : ' ', shell_word(value));
}

/// The preprocessing is not among them, since the model remembers it.
std::string input_flags(const DataOptions& data, const EngineOptions& engine) {
  std::string flags = flag("--data", data.path) + flag("--labels", data.labels);
  if (data.label_offset != 0) flags += flag("--label-offset", std::to_string(data.label_offset));
  for (const auto& [name, shape] : data.shapes) {
    std::vector<std::string> sizes;
    for (const std::int64_t size : shape) sizes.push_back(std::to_string(size));
    if (std::ranges::count(shape, -1) == 0)
      flags += flag("--shape", (name.empty() ? "" : name + ':') + joined(sizes, "x"));
  }
  for (const auto& [name, size] : data.dims) flags += size < 0 ? "" : flag("--dim", formatted("{}={}", name, size));
  for (const std::string& state : data.states) flags += flag("--state", state);
  for (const fs::path& library : engine.operator_libraries) flags += flag("--operator-library", library);
  return flags;
}

bool classifies(const Workbench& bench) {
  const References& references = bench.examination.references;
  for (std::size_t i = 0; i < references.batches.size(); ++i) {
    const TensorMap& results = references.results[i];
    const auto has_scores = [&](const TensorSpec& output) {
      return results.contains(output.name) && holds_class_scores(results.at(output.name), references.batches[i].rows);
    };
    if (std::ranges::none_of(bench.model.graph.outputs, has_scores)) return false;
  }
  return true;
}

}  // namespace

Suggestions suggestions_for(const Request& request, const Workbench& bench, const Candidate& candidate, bool can_run) {
  const QuantizeOptions& options = request.options;
  Suggestions suggestions{.takes_rules = !request.plan && !request.cache};
  if (request.calibrates()) suggestions.budget = classifies(bench) ? "--max-drop 1" : "--metric sqnr --max-drop 30";
  const DataOptions& data = lasts(options.eval_data.path) ? options.eval_data : options.data;
  if (!can_run || (!data.path.empty() && !lasts(data.path))) return suggestions;

  const std::string inputs = input_flags(data, options.engine);
  const std::string output = path_word(request.output);
  const std::string precision = candidate.tuning ? candidate.tuning->flags : "";
  suggestions.bench = formatted("octile bench {}{}{}{}", output, inputs, precision.empty() ? "" : " ", precision);
  if (data.path.empty() || !lasts(request.source)) return suggestions;
  const std::string measured = inputs + flag("--pad-mask", bench.testbed.pad_mask);
  suggestions.analyze = formatted("octile analyze {} {}{}", path_word(request.source), output, measured);
  suggestions.eval = formatted("octile eval {}{}{}", output, flag("--reference", request.source), measured);
  if (data.max_samples > 0) suggestions.eval += flag("--samples", std::to_string(data.max_samples));
  if (data.seed) suggestions.eval += flag("--seed", std::to_string(*data.seed));
  return suggestions;
}

}  // namespace octile
