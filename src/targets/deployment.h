#pragma once

// A float model with the ranges of its tensors: the one table from which every vendor's files are written, so that they
// agree with each other and with the Q/DQ model. Only when asked to does it have ranges that that model lacks.

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "quant/plan/grids.h"

namespace octile {

struct RangedTensor {
  std::string name;
  /// A tool that derives a grid from it by the target's formula arrives at `grid`.
  Range range;
  QuantGrid grid;
  bool simulated = false;  ///< The Q/DQ model has a pair for it.
  std::string maker;       ///< The node that writes it; for a model input, its own name.
  int output = 0;          ///< Which of that node's outputs it is.
};

/// The constants of a Conv, ConvTranspose, Gemm, MatMul, PRelu or BatchNormalization.
struct RangedWeights {
  std::string name;
  Tensor values;
  Range range;  ///< Of all the values, likewise.
  WeightPlan plan;
  std::string data;                   ///< The activation that they multiply.
  std::optional<float> largest_bias;  ///< By magnitude.
  /// Their rounding was refined, but a tool that takes the grid from their extremes would round them anew.
  bool needs_grid = false;
  bool simulated = false;  ///< The Q/DQ model has them as integers.
};

struct Deployment {
  /// Equalized, with corrected biases. Weights that were not rounded to nearest lie on their grid already.
  Model model;
  std::vector<RangedTensor> tensors;             ///< Inputs and node outputs, in graph order.
  std::map<std::string, RangedWeights> weights;  ///< By node.
  std::vector<Node> float_layers;                ///< The target could quantize them, but the Plan does not.
  std::vector<std::string> without_range;        ///< The other float tensors.
  std::vector<std::string> made_in_float;        ///< With a range or without.
  std::map<std::string, QuantGrid> operands;     ///< The constants of integer arithmetic.

  std::map<std::string, std::size_t> positions;  ///< In `tensors`.
  [[nodiscard]] const RangedTensor* find(const std::string& tensor) const;
};

Deployment deployment_of(const TargetExport& exported, const Target& target);

/// Gives the input of each of these activation functions the range of its result, if nothing else reads it and the
/// Q/DQ model has no grid for it.
void merge_activations(Deployment& deployment, std::initializer_list<std::string_view> ops);

/// The float tensors that are no constants, in graph order. `graph.specs` must be filled.
std::vector<std::string> float_activations(const Graph& graph);

inline float magnitude_of(Range range) { return std::max(-range.low, range.high); }
inline Range with_zero(Range range) { return {std::min(range.low, 0.0F), std::max(range.high, 0.0F)}; }
/// Whether it is not null, and holds at least one FP32 value and only finite ones.
bool is_finite_constant(const Tensor* constant);
/// The extremes of such a tensor.
Range extremes_of(const Tensor& values);

}  // namespace octile
