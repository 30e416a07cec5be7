#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "octile/budget.h"
#include "octile/data.h"
#include "octile/engine.h"
#include "octile/error.h"
#include "octile/evaluate.h"
#include "octile/refinement.h"

namespace octile {

/// How much work goes into accuracy. Every level checks the written model and repairs a collapsed output.
enum class Effort : std::uint8_t {
  Fast,     ///< Runs each sample once; "auto" chooses ranges from the statistics alone.
  Default,  ///< Also measures effects on the outputs, to refine ranges, weights and the choice of float layers.
  Max,      ///< Measures on four times as many samples, and chooses each weight's rounding by its effect.
};

/// docs/quantization.md explains calibrators and rules.
struct QuantizeOptions {
  DataOptions data;  ///< Calibration samples, of which a few are kept out. Without any, only weights are quantized.
  DataOptions eval_data;  ///< Optional: other samples, on which the written model is measured and nothing is chosen.
  EngineOptions engine;   ///< Where calibration and the check run.
  std::string target = "octile";
  std::string calibrator = "auto";  ///< Or "minmax", "percentile", "percentile:99.9", "entropy", "mse", "octav".
  Effort effort = Effort::Default;
  RefinementOptions refinement;
  /// Nodes to leave in float: a name, a pattern with * and ?, "op:TYPE", or a region "FIRST..LAST".
  std::vector<std::string> keep_float;
  /// "RULE=SETTING", where SETTING is "float", "int8", "int16", "per-token", "per-tensor", "range:LOW:HIGH" or a
  /// calibrator.
  std::vector<std::string> overrides;
  std::filesystem::path config;      ///< A text file with one such override on each line.
  std::filesystem::path plan;        ///< A Plan to apply as it is, instead of calibrating.
  std::filesystem::path from_cache;  ///< A TensorRT calibration cache, whose scales are used instead of calibrating.
  std::filesystem::path statistics;  ///< Where statistics are saved and reused; empty: beside the output.
  std::vector<std::string> outputs;  ///< Cuts the graph at these tensors; empty: the model's own outputs.
  std::string pad_mask;    ///< An input that is 0 at padded positions, which then count in no statistic or measure.
  std::int64_t batch = 0;  ///< Samples in one run on the GPU; 0 chooses. The CPU runs one on each thread.
  bool fold_batch_norm = true;
  std::optional<Budget> budget;  ///< Keeps as few layers in float as meet it. `eval_data`, if any, confirms them.
  std::string tune_for;          ///< A device on which INT8 is timed against float; what is slower stays in float.
  bool report = true;            ///< Whether to write Q.report.html.
};

/// How closely one output of the quantized model follows the float model.
struct OutputQuality {
  std::string name;
  double cosine = 1;
  double sqnr_db = 0;       ///< Infinite if they are equal.
  std::string worst_slice;  ///< Such as "index 4 of axis 1"; empty if the output has no slices to compare.
  double worst_slice_sqnr_db = 0;
  bool collapsed = false;
  /// Where the SQNR on many more samples of the same kind is expected. Unbounded if only one was checked.
  double lowest_sqnr_db = -std::numeric_limits<double>::infinity();
  double highest_sqnr_db = std::numeric_limits<double>::infinity();
};

/// What becomes of the task's result, where the form of the outputs shows the task.
struct TaskResult {
  std::string kind;  ///< "classes", "tokens", "boxes" or "embeddings".
  std::string output;
  std::int64_t count = 0;          ///< Of those things in the samples of the check.
  double agreement = 1;            ///< The share of them that is as in the float model; of embeddings, the mean cosine.
  std::int64_t clear_changes = 0;  ///< Classes, tokens or boxes that changed although they had not been close.
  double score_drift = 0;          ///< Of matched boxes: the root mean square of the changes in their scores.
  std::string summary;             ///< That in words.
  // Of a decoder that was given tokens or its encoder's inputs; else 0.
  double kl_divergence = 0;  ///< The mean, from the float model's probabilities.
  double perplexity = 0;
  double float_perplexity = 0;
};

struct FloatLayer {
  std::string name;
  std::string reason;
};

struct QuantizeResult {
  /// False if an output is still collapsed, the budget was missed, or no layer could run in INT8. The files are written
  /// all the same (as Q.rejected.onnx if a good Q.onnx exists), `warnings` says why, and the program exits with 1.
  bool passed = true;
  std::int64_t samples = 0;        ///< All that were read from `data`.
  std::int64_t check_samples = 0;  ///< Those on which `outputs` was measured.
  std::string checked_on;          ///< "kept-out samples", "evaluation samples" or "calibration samples".
  std::vector<OutputQuality> outputs;
  double int8_mac_share = 0;  ///< The share of multiply-adds that the engine runs in INT8.
  std::int64_t int8_layers = 0;
  std::vector<FloatLayer> float_layers;  ///< Layers with weights or multiply-adds that stay in float.
  std::int64_t float_bytes = 0;          ///< The size of the model that was read,
  std::int64_t quantized_bytes = 0;      ///< and of the one that was written.
  std::optional<Evaluation> evaluation;  ///< Of the written model against the float one, on all of `eval_data`.
  std::optional<BudgetResult> budget;
  std::optional<TuningResult> tuning;
  std::vector<std::filesystem::path> files;
  std::vector<std::string> notes;  ///< Sentences for the summary: input ranges, the effect of each rule and method.
  std::vector<std::string> warnings;
  std::vector<TaskResult> tasks;  ///< On the same samples as `outputs`.
  /// Lines for a shell, each of which finishes the job in one toolchain of the target. One without a command is a
  /// comment.
  std::vector<std::string> next_steps;
  bool weights_only = false;  ///< Activations stay in float, and `int8_layers` counts the tensors of weights.
  /// Layers with 8-bit weights and 16-bit activations. They count as neither INT8 nor float.
  std::vector<FloatLayer> wide_layers;
  bool float8 = false;  ///< The layers that count as INT8 are FP8.
};

/// Quantizes the float ONNX file `model`, or the decoder in that folder, and writes the Q/DQ model `output`, with its
/// Plan (Q.plan.json for Q.onnx) and statistics (Q.stats) beside it. On the CPU the files depend only on the set of
/// samples, not on their order or the number of threads. Throws Error on bad input.
QuantizeResult quantize(const std::filesystem::path& model, const std::filesystem::path& output,
                        const QuantizeOptions& options);

}  // namespace octile
