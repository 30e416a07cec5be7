#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "octile/quantize.h"
#include "pipeline/outputs.h"
#include "quant/planner/rules.h"
#include "targets/calibration_cache.h"

namespace octile {

/// Sentences for the user.
struct Remarks {
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
  std::vector<std::string> repairs;  ///< Notes that are told only if the check finds no collapse.
};

inline void append(std::vector<std::string>& to, const std::vector<std::string>& sentences) {
  to.insert(to.end(), sentences.begin(), sentences.end());
}

/// Stored checkpoints hold these numbers.
enum class Method : std::uint8_t { BalancedRounding, Equalization, Smoothing, Ranges, BiasCorrection, ZeroPoints };
static_assert(static_cast<int>(Method::BiasCorrection) == 4 && static_cast<int>(Method::ZeroPoints) == 5);

/// What a front end that imitates another tool does in that tool's way.
struct Imitation {
  std::filesystem::path folder;  ///< For the target's own files, which are then not named after the output.
  std::vector<std::filesystem::path> other_outputs;  ///< That the front end will write.
  std::set<Method> methods;                          ///< Only these refine the grids. Calibration sees every sample.
};

/// What the user asked for, checked as far as that needs neither the model nor the samples.
struct Request {
  std::filesystem::path source;
  std::filesystem::path output;
  std::filesystem::path statistics_file;
  QuantizeOptions options;
  std::optional<Imitation> imitation;
  Target target;
  std::vector<Rule> rules;
  Choices choices;                        ///< Before the rules.
  std::optional<Plan> plan;               ///< To follow,
  std::optional<CalibrationCache> cache;  ///< or to take the scales from.
  bool packs = false;                     ///< Only weights are quantized.
  std::filesystem::path encoder;          ///< That comes with the source, and is quantized with it.

  [[nodiscard]] bool calibrates() const { return !plan && !cache && !packs; }
  [[nodiscard]] bool prunes() const { return options.refinement.sparsity > 0 || options.refinement.two_of_four; }
  [[nodiscard]] bool asks_to_learn() const { return options.refinement.rounding >= Rounding::AdaRound; }
  [[nodiscard]] bool may_learn() const;

  [[nodiscard]] std::filesystem::path plan_file() const;
  [[nodiscard]] std::filesystem::path report_file() const;
  /// Not the checkpoint of training, which may follow and must find its own again after a kill.
  [[nodiscard]] std::filesystem::path rounding_checkpoint() const;
  /// Comes before the name of each of the target's own files.
  [[nodiscard]] std::string file_prefix() const;
  /// Whether the Plan that was given already is where the output's belongs.
  [[nodiscard]] bool keeps_plan() const;
};

/// Refuses the options that need grids for activations, and outputs that cannot be written.
Request for_weights_alone(Request request);

/// Every file that the job may write or remove.
std::vector<std::filesystem::path> outputs_of(const Request& request);
JobInputs inputs_of(const Request& request);

}  // namespace octile
