#pragma once

#include <gtest/gtest.h>

#include "pipeline/job.h"
#include "train/trainer.h"

#define SKIP_WITHOUT_TRAINER() \
  if (train::find_trainer().empty()) GTEST_SKIP() << "LibTorch is not installed; 'make plugins' adds it"

namespace octile::testing {

inline const EngineOptions kOneCore{.device = "cpu", .threads = 1};
constexpr std::int64_t kClasses = 4;

/// From "x" to class scores: a stem, a residual block, a strided one with a layer on its skip, an average and a Gemm.
Model residual_network(std::int64_t batch = -1, bool has_batch_norm = false);

/// Smooth 1x3x8x8 images, as correlated as real ones. Sample n is of class n % kClasses, which tints it.
TensorMap smooth_image(std::uint32_t number);

/// The integers of each layer's weights in a Q/DQ model, in order.
std::vector<Tensor> stored_weights(const Model& model);

}  // namespace octile::testing
