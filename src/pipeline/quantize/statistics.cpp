// The calibration pass of the quantize job, and the reuse of saved statistics.

#include <set>

#include "core/collective.h"
#include "core/error.h"
#include "core/hash.h"
#include "core/tensors.h"
#include "core/text.h"
#include "graph/recurrent.h"
#include "pipeline/quantize/job.h"
#include "quant/model/recurrent.h"
#include "targets/deployment.h"
#include "targets/targets.h"

namespace octile {
namespace {

namespace fs = std::filesystem;

std::string what_changed(const StatisticsKey& before, const StatisticsKey& now) {
  if (before.model != now.model) return "the model has";
  return before.preprocessing != now.preprocessing ? "the preprocessing has" : "the samples have";
}

/// Only the first process looks for the file, which the others may not see, or see half-way through its replacement.
Statistics saved_statistics(const fs::path& file, const StatisticsKey& key) {
  Statistics saved = is_first_rank() && fs::exists(file) ? load_statistics(file) : Statistics{.key = key};
  if (world().size() == 1) return saved;
  return parse_statistics(world().all_gather(statistics_bytes(saved)).front(), file.string());
}

}  // namespace

std::vector<std::string> tensors_to_watch(const Graph& graph, const Target& target, const Choices& choices) {
  std::set<std::string> tensors;
  const auto add = [&](const Placement& placement) {
    for (const std::string& tensor : quantized_tensors(graph, placement)) tensors.insert(tensor);
  };
  add(place_chosen(graph, target, choices));
  for (const Target& other : all_targets()) add(place(graph, other));
  if (target.takes_ranges) {
    for (const std::string& tensor : float_activations(graph)) tensors.insert(tensor);
  }
  for (const Node& node : graph.nodes) {
    if (!is_recurrent(node) || !recurrent_obstacle(graph, node).empty()) continue;
    for (const std::string& tensor : hidden_state_tensors(graph, node)) tensors.insert(tensor);
  }
  for (const TensorSpec& input : graph.inputs) {
    if (is_float(input.type)) tensors.insert(input.name);
  }
  return {tensors.begin(), tensors.end()};
}

Statistics obtain_statistics(QuantizeJob& job) {
  // Of the model as given: folded constants may differ in their last bits from one build or CPU to the next.
  StatisticsKey key{.model = hash_text(joined(job.options.outputs, "\n"), job.model_hash),
                    .preprocessing = hash_text(job.options.pad_mask),
                    .samples = job.samples->hash};
  for (const auto& [name, value] : job.samples->dataset.metadata)
    key.preprocessing = hash_text(name + value, key.preprocessing);
  std::vector<std::int64_t> positions = job.samples->calibration;
  if (job.calibrates_on_all_samples) {
    positions.insert(positions.end(), job.samples->kept_out.begin(), job.samples->kept_out.end());
    key.samples = hash_text("none kept out", key.samples);
  }
  require_agreement(key.model ^ key.preprocessing ^ hash_text(job.target.name), "their model, preprocessing or target");
  Statistics saved = saved_statistics(job.statistics_file, key);
  if (saved.key != key) {
    job.result.notes.push_back(formatted("The statistics in '{}' were gathered again, because {} changed.",
                                         job.statistics_file.string(), what_changed(saved.key, key)));
    saved = {.key = key};
  }
  std::vector<std::string> missing = tensors_to_watch(job.measurable.graph, job.target, job.candidate.choices);
  std::erase_if(missing, [&](const std::string& tensor) { return saved.tensors.contains(tensor); });
  if (missing.empty() && !saved.tensors.empty()) {
    job.result.notes.push_back(formatted("The statistics in '{}' were reused.", job.statistics_file.string()));
    return saved;
  }
  saved.tensors.merge(gather_together(job.measurable, missing, subset_of(job.samples->dataset, positions), job.gather));
  if (is_first_rank()) save_statistics(saved, job.statistics_file);
  return saved;
}

}  // namespace octile
