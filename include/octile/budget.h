#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

namespace octile {

/// A search chooses on one set of samples, and what it chose is confirmed on another.
enum class BudgetPhase : std::uint8_t { Search, Confirm };

/// How much accuracy `quantize` may lose. docs/troubleshooting.md explains the metrics and the search.
struct Budget {
  /// The largest loss, in the metric's unit. For "sqnr", whose float score is infinite, the lowest SQNR in dB.
  double max_drop = 0;
  /// "top1", "agreement", "sqnr", "cosine" or "boxes[:THRESHOLD]". Empty: "top1" with labels, and else "agreement".
  std::string metric;
  /// Replaces `metric`: scores an ONNX file, the float model or a candidate, on the phase's samples. Higher is better.
  std::function<double(const std::filesystem::path& model, BudgetPhase phase)> score;
};

struct BudgetResult {
  bool met = false;
  std::string metric;  ///< "custom" for `Budget::score`.
  double max_drop = 0;
  double drop = 0;               ///< Of the written model, where it was confirmed. In the unit of `max_drop`.
  std::int64_t samples = 0;      ///< That it was confirmed on; 0 for `Budget::score`.
  std::int64_t evaluations = 0;  ///< Of candidates, in both phases.
  std::string summary;           ///< All of that in a sentence.
};

/// What timing INT8 against float found. Times are milliseconds for one run.
struct TuningResult {
  std::string device;
  std::string float_engine;  ///< The fastest way to run the float model, such as "FP16".
  double float_ms = 0;
  double int8_ms = 0;    ///< With every layer in INT8 that could be.
  double chosen_ms = 0;  ///< Of the written model.
  std::string flags;     ///< What `bench`, `build` and `run` need to reach that time, such as "--float fp16".
  std::string summary;   ///< What was kept, and why.
};

}  // namespace octile
