#pragma once

// Second moments of the vectors that a layer multiplies with its weights: rows of a matrix, or a convolution's patches.

#include <vector>

#include "quant/measuring/walk.h"
#include "quant/methods/matrix.h"

namespace octile {

/// Of one group of a layer. x is its input in the quantized model, and `drift` is the float model's result minus what
/// the float weights make of x: the error that the layer inherits. Each is a mean over the vectors.
struct InputMoments {
  Matrix gram;        ///< x xᵀ; only the lower triangle is valid.
  Matrix cross;       ///< drift xᵀ.
  Matrix mean_input;  ///< One row.
  Matrix mean_drift;  ///< One row.
  std::int64_t count = 0;
};

/// `node` is a Conv, or a product with its data on the left, and both walks stand before it. `weights` has a row for
/// each output channel, and `grid` is that of its input.
std::vector<InputMoments> measure_moments(const Algebra& algebra, const Node& node, const Matrix& weights,
                                          const QuantGrid& grid, const Walk& exact, const Walk& rounded);

}  // namespace octile
