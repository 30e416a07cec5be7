#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "octile/data.h"
#include "octile/engine.h"
#include "octile/error.h"

namespace octile {

struct RunOptions {
  DataOptions data;
  EngineOptions engine;
  std::int64_t batch = 0;  ///< Samples in one run; 0 chooses. A model that cannot take that many gets what it can.
};

struct RunResult {
  std::int64_t samples = 0;
  std::map<std::string, Shape> arrays;  ///< What the file holds.
};

/// Runs an ONNX model or an engine file on every sample and writes its outputs, by name, to the .npz file `output`.
/// docs/commands.md says how samples are joined. Throws Error on bad input.
RunResult run_model(const std::filesystem::path& model, const std::filesystem::path& output, const RunOptions& options);

struct EvaluateOptions : RunOptions {
  std::filesystem::path reference;  ///< Optional: a model to compare with, usually the float one.
  std::string pad_mask;             ///< An input that is 0 at padded positions, which then count in no distance.
};

/// Fractions of the labelled samples.
struct ClassAccuracy {
  double top1 = 0;
  double top5 = 0;
};

/// A measured value and its 95% confidence interval.
struct Estimate {
  double value = 0;
  double low = 0;
  double high = 0;
};

struct OutputDistance {
  std::string name;
  double cosine = 1;
  double sqnr_db = 0;  ///< Infinite if the output equals the reference's.
};

struct Evaluation {
  std::int64_t samples = 0;
  std::optional<ClassAccuracy> accuracy;            ///< With labels.
  std::optional<ClassAccuracy> reference_accuracy;  ///< With labels and a reference.
  std::optional<Estimate> top1_difference;          ///< The model's minus the reference's, paired by sample.
  std::optional<double> agreement;      ///< With a reference and class scores: how often both pick the same class.
  std::vector<OutputDistance> outputs;  ///< With a reference.
};

/// Measures an ONNX model or an engine file against the data's labels, a reference, or both. Throws Error on bad
/// input, and if there is neither.
Evaluation evaluate(const std::filesystem::path& model, const EvaluateOptions& options);

}  // namespace octile
