// The calibration pass of the quantize job, and the reuse of saved statistics.

#include <algorithm>
#include <numeric>

#include "core/collective.h"
#include "core/error.h"
#include "core/hash.h"
#include "core/text.h"
#include "pipeline/quantize/origins.h"
#include "quant/statistics/diagnosis.h"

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

/// The samples that statistics cover, and the key that says so.
struct Coverage {
  StatisticsKey key;
  std::vector<std::int64_t> positions;
};

/// The one to gather comes first. The other, which also has the judging samples, is that of release 0.1.0's files.
std::vector<Coverage> usable_coverages(const Request& request, const Workbench& bench) {
  const SampleSets& samples = bench.samples.value();
  // Of the model as given: folded constants may differ in their last bits from one build or CPU to the next.
  StatisticsKey key{.model = hash_text(joined(request.options.outputs, "\n"), bench.model_hash),
                    .preprocessing = hash_text(bench.testbed.pad_mask),
                    .samples = samples.hash};
  for (const auto& [name, value] : samples.dataset.metadata)
    key.preprocessing = hash_text(name + value, key.preprocessing);
  Coverage wider{key, samples.fitting};
  if (samples.keeps_any_out()) std::ranges::copy(samples.judging, std::back_inserter(wider.positions));
  if (request.imitation) {
    if (samples.keeps_any_out()) std::ranges::copy(samples.certifying, std::back_inserter(wider.positions));
    wider.key.samples = hash_text("none kept out", key.samples);
    return {wider};
  }
  key.samples = hash_text("only those to fit", key.samples);
  return {{key, samples.fitting}, wider};
}

/// In the tensors that `plan` quantizes.
double values_in(const Statistics& statistics, const Plan& plan) {
  std::uint64_t values = 0;
  for (const TensorPlan& tensor : plan.tensors) {
    const Histogram& histogram = statistics.tensors.at(tensor.name);
    values += histogram.zeros;
    for (const auto& [key, page] : histogram.pages) values = std::reduce(page.begin(), page.end(), values);
  }
  return static_cast<double>(values);
}

std::vector<std::string> warnings_of_dead_tensors(const Workbench& bench, const Statistics& statistics) {
  const std::vector<std::string> dead =
      arrange(bench.measurable.graph, bench.target, statistics, bench.choices).dead_tensors;
  std::vector<std::string> warnings;
  for (const std::vector<std::size_t>& group : like_names(dead)) {
    warnings.push_back(formatted(
        "The tensor {} was zero or empty in every sample, so its readers stay in float. Add samples that reach it.",
        name_of_group(dead[group[0]], group.size())));
  }
  return warnings;
}

}  // namespace

Candidate from_statistics(const Request& request, const Workbench& bench) {
  const std::string file = request.statistics_file.string();
  const std::vector<Coverage> usable = usable_coverages(request, bench);
  const StatisticsKey& key = usable.front().key;
  require_agreement(key.model ^ key.preprocessing ^ hash_text(bench.target.name),
                    "their model, preprocessing or target");
  Candidate candidate;
  Remarks& remarks = candidate.remarks;
  Statistics statistics = saved_statistics(file, key);
  auto coverage = std::ranges::find(usable, statistics.key, &Coverage::key);
  if (coverage == usable.end()) {
    remarks.notes.push_back(formatted("The statistics in '{}' were gathered again, because {} changed.", file,
                                      what_changed(statistics.key, key)));
    statistics = {.key = key};
    coverage = usable.begin();
  }
  const std::vector<std::string> watched = tensors_to_watch(bench.measurable.graph, bench.target, bench.choices);
  std::vector<std::string> missing = watched;
  std::erase_if(missing, [&](const std::string& tensor) { return statistics.tensors.contains(tensor); });
  if (!statistics.tensors.empty()) {
    const std::string more =
        missing.empty() ? "" : formatted(", and {} added to them", counted(std::ssize(missing), "tensor"));
    remarks.notes.push_back(formatted("The statistics in '{}' were reused{}.", file, more));
  }
  if (!missing.empty() || statistics.tensors.empty()) {
    const Dataset samples = subset_of(bench.samples.value().dataset, coverage->positions);
    statistics.tensors.merge(gather_together(bench.measurable, missing, samples, bench.gather));
    if (is_first_rank()) save_statistics(statistics, file);
  }
  // The result must not depend on what earlier jobs have left in the file.
  std::erase_if(statistics.tensors,
                [&](const auto& entry) { return !std::ranges::binary_search(watched, entry.first); });
  append(remarks.notes, describe_inputs(bench.model.graph, statistics));
  append(remarks.warnings, find_non_finite(bench.measurable.graph, statistics));
  append(remarks.warnings, warnings_of_dead_tensors(bench, statistics));

  candidate.basis = std::make_shared<const Basis>(bench.measurable, std::move(statistics));
  candidate = with_choices(bench, std::move(candidate), bench.choices);
  candidate.values_per_sample =
      values_in(candidate.basis->statistics, candidate.plan) / static_cast<double>(coverage->positions.size());
  return candidate;
}

}  // namespace octile
