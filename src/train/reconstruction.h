#pragma once

// AdaRound, BRECQ (Li et al., arXiv 2102.05426) and QDrop (Wei et al., arXiv 2203.05740): block after block, learns
// the roundings with which the quantized model's inputs give the float model's results.

#include <cstdint>
#include <string>
#include <vector>

#include "octile/refinement.h"
#include "quant/measuring/walk.h"
#include "train/checkpoint.h"
#include "train/trainer.h"

namespace octile::train {

struct ReconstructionOptions {
  Rounding method = Rounding::Brecq;
  std::int64_t steps = 0;  ///< For each block.
  std::uint64_t seed = 0;
  bool learns_scales = true;
  std::int64_t cache_bytes = 0;  ///< The most that a trainer on the CPU may hold.
};

struct Reconstruction {
  std::int64_t blocks = 0;           ///< That were learned,
  std::int64_t resumed_blocks = 0;   ///< of which these came from the checkpoint.
  std::vector<std::string> skipped;  ///< Why each of the others kept its rounding.
};

/// Sets the learned weights and biases of `plan`, and scales. `start` is before the first node.
Reconstruction reconstruct(Trainer& trainer, Walk start, const ReconstructionOptions& options, Checkpoint& checkpoint,
                           Plan& plan);

}  // namespace octile::train
