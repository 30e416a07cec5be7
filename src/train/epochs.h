#pragma once

// The training loop: batches, validation, the best epoch and checkpoints.

#include <vector>

#include "data/dataset.h"
#include "octile/train.h"
#include "train/checkpoint.h"
#include "train/model_task.h"
#include "train/trainer.h"

namespace octile::train {

struct TrainingData {
  Dataset training;
  Dataset validation;
  std::vector<TensorSpec> inputs;  ///< The model's.
  int threads = 1;                 ///< That read samples.
};

/// Starts `task` and trains it. Afterwards the trainer holds the epoch that did best on the validation samples.
TrainResult run_epochs(Trainer& trainer, const ModelTask& task, const TrainingData& data, const TrainingRecipe& recipe,
                       Checkpoint& checkpoint);

}  // namespace octile::train
