#pragma once

// The compare job: one model in every precision and by every method, measured alike.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "engine/session.h"
#include "octile/evaluate.h"
#include "octile/train.h"

namespace octile {

struct CompareOptions {
  DataOptions data;  ///< To calibrate on a part of, and to train on.
  DataOptions eval_data;
  EngineOptions engine;
  RefinementOptions refinement;
  Effort effort = Effort::Default;
  TrainingRecipe recipe;
  bool trains = true;            ///< Whether to make the QAT rows.
  std::int64_t batch = 0;        ///< That is timed; 0 takes the model's, or 1.
  double seconds = 1;            ///< For which each is timed.
  std::filesystem::path folder;  ///< Keeps the models.
};

struct ComparedModel {
  std::string method;                    ///< "FP32", "FP16", "Implicit INT8", "PTQ" or "QAT".
  std::optional<bool> folds_batch_norm;  ///< Only where it is a choice.
  std::filesystem::path file;
  Evaluation evaluation;  ///< Against the float model.
  Timing timing;
  std::int64_t batch = 1;

  [[nodiscard]] double samples_per_second() const { return 1000 * static_cast<double>(batch) / timing.median_ms; }
};

struct CompareResult {
  std::string device;
  std::vector<ComparedModel> models;
  std::vector<std::string> notes;  ///< Why a row is missing, and each model's warnings.
};

CompareResult compare(const std::filesystem::path& model, const CompareOptions& options);

}  // namespace octile
