#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "octile/quantize.h"

namespace octile {

enum class Optimizer : std::uint8_t {
  Auto,  ///< SGD for fresh weights, else Adam.
  Sgd,   ///< With a Nesterov momentum of 0.9.
  Adam,  ///< With decoupled weight decay.
};

/// How the learning rate falls, after it has risen over the first 5% of the steps.
enum class Schedule : std::uint8_t {
  Cosine,
  Step,  ///< To a tenth at half of the steps, and again at three quarters.
  Constant,
};

/// docs/commands.md explains these, and lists what 0 chooses.
struct TrainingRecipe {
  std::int64_t epochs = 0;
  std::int64_t batch = 64;
  Optimizer optimizer = Optimizer::Auto;
  Schedule schedule = Schedule::Cosine;
  double rate = 0;
  std::optional<double> weight_decay;
  double label_smoothing = 0;
  bool flip = false;       ///< Mirrors images left to right, by chance.
  std::int64_t shift = 0;  ///< Moves them by up to so many pixels each way.
  std::uint64_t seed = 0;
  // Only with `TrainOptions::qat`.
  bool distill = false;       ///< Follows the float model's outputs instead of labels, as it does when there are none.
  bool fixed_scales = false;  ///< Keeps the calibrated scales instead of learning them.
};

struct TrainOptions {
  DataOptions data;
  DataOptions validation_data;  ///< Chooses the best epoch. Without it, 5% of `data` and at most 5,000 samples do.
  EngineOptions engine;
  TrainingRecipe recipe;
  bool fresh = false;        ///< Starts from random weights.
  std::int64_t classes = 0;  ///< If not 0, the last layer is replaced by a random one with so many outputs.
  /// Quantizes with these options, on 512 samples of `data`, and trains the quantized model. Their data and engine are
  /// not used. BatchNormalization nodes that are not folded go on gathering statistics.
  std::optional<QuantizeOptions> qat;
  double checkpoint_seconds = 30;
};

struct EpochResult {
  std::optional<double> training_loss;  ///< None before training.
  double validation_loss = 0;
  std::optional<double> validation_top1;  ///< With labels.
};

struct TrainResult {
  std::string device;
  std::int64_t samples = 0;  ///< That were trained on.
  std::int64_t validation_samples = 0;
  std::vector<EpochResult> epochs;  ///< The first is the model before training.
  std::int64_t best_epoch = 0;      ///< The one that was written.
  std::int64_t resumed_steps = 0;   ///< Those that a checkpoint held.
  /// With `qat`. Its outputs compare the written model in the engine with what was trained.
  std::optional<QuantizeResult> quantized;
};

/// Trains the float ONNX file `model` and writes `output`: a float model or, with `qat`, the files of `quantize`. After
/// a kill the same call goes on from its checkpoint. Needs LibTorch. Throws Error on bad input.
TrainResult train_model(const std::filesystem::path& model, const std::filesystem::path& output,
                        const TrainOptions& options);

}  // namespace octile
