#pragma once

// What the stages of the quantize job share. `quantize` puts them in order.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/session.h"
#include "octile/quantize.h"
#include "pipeline/outputs.h"
#include "quant/methods/search.h"
#include "quant/planner/rules.h"
#include "targets/calibration_cache.h"

namespace octile {

struct QuantizeJob {
  std::filesystem::path source;
  std::filesystem::path output;
  std::filesystem::path statistics_file;
  QuantizeOptions options;
  std::vector<Rule> rules;
  GatherOptions gather;
  Target target;
  std::optional<std::string> file_prefix;  ///< Of the target's own files, if they are not named after the output.
  std::vector<std::filesystem::path> other_outputs;  ///< That the caller will write.
  std::vector<std::filesystem::path> checkpoints;    ///< They go when the files are written.
  bool calibrates_on_all_samples = false;            ///< Even those of the check.
  std::optional<CalibrationCache> cache;

  Model original;    ///< As it was read.
  Model model;       ///< Cut and simplified: what the Plan refers to.
  Model measurable;  ///< The part of it that can be run and compared.
  std::uint64_t model_hash = 0;
  std::vector<std::string> fed_defaults;  ///< As in the Plan.

  std::optional<CalibrationSet> samples;
  std::optional<Dataset> evaluation;
  Testbed testbed;
  References references;  ///< The samples of the check.

  Candidate candidate;
  Plan plan;
  std::vector<OutputQuality> collapsed;
  std::vector<std::string> repairs;            ///< Notes that hold unless an output is collapsed in the end.
  std::vector<LayerReport> kernels;            ///< What the engine ran in the last check.
  std::map<std::string, Decisions> decisions;  ///< Of the last check, by output.
  QuantizeResult result;
};

inline void append(std::vector<std::string>& to, const std::vector<std::string>& sentences) {
  to.insert(to.end(), sentences.begin(), sentences.end());
}

// quantize.cpp

QuantizeJob new_job(const std::filesystem::path& model, const std::filesystem::path& output,
                    const QuantizeOptions& options);
/// Every stage but the writing. Of several processes each does them all, and returns only when all have.
void decide(QuantizeJob& job);
/// Every file that the job may write or remove.
std::vector<std::filesystem::path> outputs_of(const QuantizeJob& job);
JobInputs inputs_of(const QuantizeJob& job);
/// Has a job that failed its check write to `output`, and leave the earlier model as it is.
void divert(QuantizeJob& job, const std::filesystem::path& output);
/// The files, and those that `write_more` adds when it is given the quantized model, replace the earlier ones together.
void write_files(QuantizeJob& job, const std::function<void(const Model&)>& write_more = {});

// quantize_inputs.cpp

/// Sets the rules, the calibrator and the target, and reads a given Plan.
void read_options(QuantizeJob& job);
void prepare_model(QuantizeJob& job);
void prepare_samples(QuantizeJob& job);

// quantize_statistics.cpp

/// What this and any other target would quantize, so that a change of target needs no new pass. Also the float inputs.
std::vector<std::string> tensors_to_watch(const Graph& graph, const Target& target, const Choices& choices);
/// Reuses what is saved and still valid, and gathers the rest.
Statistics obtain_statistics(QuantizeJob& job);

// quantize_plan.cpp

/// Makes `job.plan` from `job.candidate`, and checks it.
void adopt_candidate(QuantizeJob& job);
/// Makes `job.plan` from `refined` and the candidate's choice of float nodes. Grids, and layers that stay in INT8, are
/// kept.
void place_again(QuantizeJob& job, const Plan& refined);
void find_plan(QuantizeJob& job);
void follow_plan(QuantizeJob& job);
/// Goes on from `plan`, which another search made for the same model, in place of what this one found.
void replace_plan(QuantizeJob& job, Plan plan);
/// Has the model and its Plan remember all else that shapes the file or tells how to use it.
void complete_records(QuantizeJob& job);

// quantize_cache.cpp

/// Makes `job.plan` from the calibration cache, and follows it.
void plan_from_cache(QuantizeJob& job);

// quantize_target.cpp

/// Refuses the options that the target's own files cannot express.
void check_target(const QuantizeJob& job);
std::string file_prefix(const QuantizeJob& job);
TargetExport export_of(const QuantizeJob& job, const Model& float_model, const Model& quantized);
void write_target_files(QuantizeJob& job, const Model& quantized);

// quantize_check.cpp

/// `float_model` with `job.plan` applied, in the target's final form.
Model quantized_model(const QuantizeJob& job, const Model& float_model);
/// Runs the model that will be written in the engine, on `job.references`.
void check_plan(QuantizeJob& job);
void check_on_evaluation_samples(QuantizeJob& job);
void warn_of_poor_outputs(QuantizeJob& job);

}  // namespace octile
