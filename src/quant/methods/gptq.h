#pragma once

// Rounding and pruning in closed form (Frantar et al., arXiv 2210.17323). The weights of an output channel are rounded
// one by one, and those still to come make up for each error.

#include <cstdint>

#include "quant/methods/moments.h"
#include "quant/plan/grids.h"

namespace octile {

/// Applies to the inner layers that read more than one channel in a group.
struct Pruning {
  double share = 0;  ///< Of each output channel's weights.
  bool two_of_four =
      false;  ///< Instead, of every four input channels. A layer whose channels do not divide stays dense.

  [[nodiscard]] bool is_wanted() const { return share > 0 || two_of_four; }
};

/// The moments of a longer row would take over a gigabyte.
constexpr std::int64_t kLongestGptqRow = 16384;

/// One group of a layer.
struct RowsToRound {
  Matrix weights;        ///< A row for each output channel.
  InputMoments moments;  ///< Without `cross`, the layer inherits no error.
  Matrix scales;         ///< For each row, one for each `block` of weights.
  std::int64_t block = 1;
  std::vector<Range> limits;  ///< For each row, in multiples of a scale.
  std::vector<bool> pruned;   ///< Like `weights`; empty if none is.
  Format format;
};

/// Returns weights on the grid.
Matrix round_rows(const Algebra& algebra, const RowsToRound& problem);

struct GptqCounts {
  std::int64_t layers = 0;
  std::int64_t pruned_layers = 0;
};

struct GptqOptions {
  Pruning pruning;
  /// Each layer also makes up for the error that it inherits. At 8 bits that fits more noise than error, and without it
  /// a layer's weights stay right when the layers before it change their precision.
  bool inherits = true;
  bool moves_scales = false;  ///< Short filters get the scales on which they round best.
};

/// Sets the learned weights and biases of each quantized Conv, Gemm and MatMul of `plan`. Unless it `inherits`, it sets
/// only weights, and only where there are none. `start` is before the first node.
GptqCounts round_by_gptq(Walk start, const GptqOptions& options, Plan& plan);

}  // namespace octile
