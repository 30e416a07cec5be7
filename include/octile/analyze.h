#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "octile/data.h"
#include "octile/engine.h"
#include "octile/error.h"

namespace octile {

struct AnalyzeOptions {
  DataOptions data;            ///< Without `max_samples`, 32 samples are used, evenly spaced.
  EngineOptions engine;        ///< Only its threads and operator libraries count: the analysis runs on the CPU.
  std::filesystem::path plan;  ///< The quantized model's Plan; empty: the one beside it, if there is one.
  std::string pad_mask;        ///< An input that is 0 at padded positions, which then count in no measure.
};

/// What one layer does to the model's outputs when it alone is quantized.
struct LayerEffect {
  double output_sqnr_db = 0;  ///< Of the worst output.
  double share = 0;           ///< Of the sum of all layers' effects.
};

/// An SQNR is infinite where there is no error.
struct LayerAnalysis {
  std::string name;
  std::string op;
  double own_sqnr_db = 0;  ///< Of its result, when it is given the float model's values.
  double own_cosine = 1;
  double weights_sqnr_db = 0;  ///< The same, if only its weights are quantized.
  double total_sqnr_db = 0;    ///< Of its result in the quantized model, with all the error that it inherits.
  double total_cosine = 1;
  std::optional<LayerEffect> effect;
  double clipped_share = 0;                    ///< Of the values of its quantized inputs.
  std::vector<std::int64_t> outlier_channels;  ///< Of its first quantized input; the widest first.
  std::string cause;   ///< Of most of its own error: "weights", "clipping", "outliers" or "rounding".
  std::string remedy;  ///< Flags for `octile quantize`.
};

struct Analysis {
  std::int64_t samples = 0;
  std::int64_t effect_samples = 0;    ///< Those of them on which effects were measured.
  std::vector<LayerAnalysis> layers;  ///< The worst first: by effect, or else by own error.
  std::vector<std::string> notes;     ///< What the analysis leaves out, and why.
};

/// Finds where the Q/DQ model `quantized`, from any tool, departs from the float ONNX model that it was made from.
/// Throws Error on bad input.
Analysis analyze(const std::filesystem::path& float_model, const std::filesystem::path& quantized,
                 const AnalyzeOptions& options);

}  // namespace octile
