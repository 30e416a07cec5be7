#pragma once

// A Plan with what it was made from, and the ways to get one candidate from another.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "pipeline/quantize/workbench.h"
#include "quant/measuring/probes.h"

namespace octile {

/// The float model after a Plan's equalizations, and the values in it. Many candidates share one.
struct Basis {
  Model model;
  Statistics statistics;
  mutable GridMemo grids;
};

struct Candidate {
  std::shared_ptr<const Basis> basis;
  Choices choices;
  Plan plan;
  std::vector<Comparison> judged;  ///< Of `plan` on each of the judging samples; empty until that is measured.
  double values_per_sample = 0;    ///< That calibration saw, as a measure of what one pass costs.
  Remarks remarks;
  std::optional<BudgetResult> budget;
  std::optional<TuningResult> tuning;
};

/// `float_model` with the candidate's Plan applied, in the target's final form.
Model quantized_model(const Workbench& bench, const Candidate& candidate, const Model& float_model);

/// With the Plan that these choices give. If weights were learned, the layers that stay in INT8 keep them and their
/// grids.
Candidate with_choices(const Workbench& bench, Candidate candidate, Choices choices);
/// With a Plan from elsewhere for the same model, and statistics to go with it.
Candidate with_plan(const Workbench& bench, Candidate candidate, Plan plan);
/// The Plan that the candidate's choices give, but with the grids and the INT8 layers that its own has.
Plan placed_again(const Workbench& bench, const Candidate& candidate);

/// With `Candidate::judged`, which is measured in the engine unless it is known.
Candidate judged(const Workbench& bench, Candidate candidate);

/// What it takes for a change to be kept. One that lowers a layer's own error need only do no harm, because one very
/// sensitive layer can hide the gain of all the others. One that costs speed, or room for values that calibration did
/// not see, must gain by more than chance.
enum class Burden : std::uint8_t {
  AskedFor,
  LittleHarm,  ///< For a poor output. Its layers' mean errors, until they are corrected, move it by a decibel either
               ///< way.
  NoHarm,
  Gain,
};

/// `proposed`, if on the judging samples it bears the burden against `best`. A note says what `title` gained.
Candidate keep_if_better(const std::string& title, Burden burden, const Workbench& bench, Candidate best,
                         Candidate proposed);

/// How many passes of one sample through the model a measurement may take: so many for each of the job's samples, and
/// more for a model so small that they take no time.
std::int64_t affordable_passes(const Workbench& bench, const Candidate& candidate, double per_sample);
/// For probes that together may take `per_sample` passes for each of the job's samples.
ProbeSamples probe_samples(const Workbench& bench, const Candidate& candidate, double per_sample);

/// What the target would quantize with these choices or none, what layers read, what a GPU could store in FP16, and the
/// float inputs. Sorted.
std::vector<std::string> tensors_to_watch(const Graph& graph, const Target& target, const Choices& choices);

}  // namespace octile
