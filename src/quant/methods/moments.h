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

/// What the layers before one make of its input.
struct Inheritance {
  const Walk* rounded = nullptr;    ///< If null, x is the float model's input, and there is no drift.
  const QuantGrid* grid = nullptr;  ///< Of the input, if it has one.
};

/// `node` is a Conv, or a product with its data on the left, and the walks stand before it. `weights` has a row for
/// each output channel.
std::vector<InputMoments> measure_moments(const Algebra& algebra, const Node& node, const Matrix& weights,
                                          const Walk& exact, const Inheritance& inheritance);

}  // namespace octile
