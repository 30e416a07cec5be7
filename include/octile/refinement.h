#pragma once

#include <cstdint>

namespace octile {

/// How each weight gets its level. docs/training.md compares them.
enum class Rounding : std::uint8_t {
  Auto,     ///< By the effort and the bits. A method is kept only if the error on the kept-out samples falls.
  Nearest,  ///< Also the balanced rounding of the default effort.
  Gptq,     ///< Closed form: the weights that are still to be rounded make up for each error.
  // These need LibTorch.
  AdaRound,  ///< Learns to round up or down, one layer at a time.
  Brecq,     ///< The same for a residual or transformer block at a time.
  QDrop,     ///< Brecq, with each activation quantized only half of the time.
};

/// What is done to the weights once ranges are chosen.
struct RefinementOptions {
  /// 2 to 8 each. The first and last layers, and those that an "int8" rule selects, keep 8 bits. Activations may also
  /// have 16. With 32 only the weights are quantized, in blocks of 4 or 8 bits.
  int weight_bits = 8;
  int activation_bits = 8;
  Rounding rounding = Rounding::Auto;
  std::int64_t steps = 0;    ///< Of learned rounding, for each block; 0 chooses by the device.
  double sparsity = 0;       ///< The share of each inner layer's weights, the smallest, that become zero.
  bool two_of_four = false;  ///< Instead, two of every four consecutive input channels do.
  /// Corrects the statistics of BatchNormalization nodes that were not folded, whether or not that is seen to help.
  bool reestimate_batch_norm = false;
  std::int64_t cache_mb = 2048;  ///< Cached activations beyond this go to temporary files.
  bool float8 = false;           ///< Weights and activations are FP8 (E4M3) in place of INT8.
};

}  // namespace octile
