#pragma once

// Every decision of the quantizer, as plain data. All that is written derives from it and the float model.

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "octile/tensor.h"
#include "quant/plan/format.h"

namespace octile {

/// real = scale * (stored - zero_point).
struct QuantGrid {
  Format format;  ///< If it is narrowed, a Clip keeps the stored values within its levels.
  float scale = 1.0F;
  int zero_point = 0;

  bool operator==(const QuantGrid&) const = default;
};

/// An activation that gets one QuantizeLinear and DequantizeLinear pair.
struct TensorPlan {
  std::string name;
  QuantGrid grid;
  /// If set, nothing sees the float values, not even a graph output. Otherwise only `LayerPlan::quantized_inputs` do
  /// not.
  bool for_all_readers = false;
  double clipped_share = 0;  ///< Of the calibration values.
  std::string reason;
};

struct WeightPlan {
  int input = 1;  ///< Which input of the node they are.
  int axis = -1;  ///< The axis with one scale for each index; -1 for a single scale.
  Format format;
  int limit = 127;        ///< Signed weights are clamped to [-limit, limit].
  bool balanced = false;  ///< Rounds so that the errors within each convolution kernel cancel, instead of to nearest.
  std::vector<float> scales;
  std::vector<int> zero_points;  ///< One for each scale; empty if all are 0.

  bool operator==(const WeightPlan&) const = default;
};

/// What an LSTM or a GRU has beyond the weights of its input.
struct RecurrencePlan {
  WeightPlan weights;
  float hidden_scale = 1.0F / 127;  ///< The step of the Int8 grid on which the hidden state meets those weights.
};

/// A node that reads 8-bit values, or one with weights that does not.
struct LayerPlan {
  std::string name;
  std::string op;
  bool int8 = false;  ///< If false, the next three fields are ignored.
  /// The activations that it reads through their Q/DQ pair, by position. None if the user has only set `int8`.
  std::vector<int> quantized_inputs;
  std::optional<WeightPlan> weights;   ///< Only for a layer with constant weights.
  std::vector<float> bias_correction;  ///< Added to each output channel; empty for none.
  std::string reason;
  std::optional<RecurrencePlan> recurrence;
  std::optional<bool>
      fp16;                ///< For a float layer whose input was observed: whether a GPU may round that input to FP16.
  int widened_scales = 0;  ///< Of its weights, so that its bias fits INT32.
  /// It reads and writes 16-bit activations. A tensor beside it that has an 8-bit grid is converted.
  bool wide = false;
  /// A wide layer may instead have no `quantized_inputs`, and leave the tensors beside it in float. It then rounds its
  /// input to Int16 in steps of this size, unless that is 0.
  float input_scale = 0;
  /// A matrix product without `quantized_inputs` that rounds each token of its input to an 8-bit grid of its own.
  bool per_token = false;

  [[nodiscard]] bool is_wide_alone() const { return int8 && wide && quantized_inputs.empty(); }
  /// It is neither in float nor a wide layer between float tensors.
  [[nodiscard]] bool is_on_grids() const { return int8 && !is_wide_alone(); }
};

/// Channel i of `tensor` is multiplied by `factors[i]` in the layer that makes it, and divided in those that read it.
struct Equalization {
  std::string tensor;
  std::vector<float> factors;
  bool in_encoder = false;  ///< As for packed weights.
};

/// New values for constant inputs, by the name of the node and the position of the input. Each is Float32 or, for a
/// layer's weights, the integers that stand for them on the layer's grid.
using LearnedInputs = std::map<std::string, std::map<int, Tensor>>;

/// A constant that is stored in few bits, for layers whose activations stay in float.
struct PackedPlan {
  std::string name;
  int bits = 8;
  int axis = 0;             ///< Along which the blocks run; without blocks, the one with a scale for each index.
  int block = 0;            ///< Weights that share a scale.
  bool is_table = false;    ///< Its rows are looked up.
  std::string tied_to;      ///< The weights whose transposition it is, and whose levels it reads.
  bool in_encoder = false;  ///< Of the encoder that comes with the model.
  // Signed levels as a file has their bytes, and their scales. A Plan's file has only those that were learned.
  Tensor levels;
  Tensor scales;
  bool is_learned = false;
};

struct Plan {
  std::string target;
  std::uint64_t model_hash = 0;             ///< Of the float model as it was read.
  std::vector<Equalization> equalizations;  ///< Applied first; scales refer to the equalized model.
  std::vector<TensorPlan> tensors;          ///< In graph order.
  std::vector<LayerPlan> layers;            ///< In graph order.
  std::vector<std::string> tables;          ///< The Gather nodes that read their embedding table in INT8.
  std::vector<PackedPlan> packed;           ///< If there are any, no activation is quantized.
  LearnedInputs learned;                    ///< From rounding, pruning or training. They refer to the equalized model.

  std::vector<std::string> outputs;             ///< The tensors at which the graph is cut; empty for its own outputs.
  std::vector<std::string> fed_defaults;        ///< Inputs that stay inputs although they have a default value.
  std::map<std::string, std::string> metadata;  ///< What the model records: preprocessing, mask and inputs' ranges.
  /// The largest magnitude that calibration saw in each tensor, for a target that chooses FP16 or FP32 by it.
  std::map<std::string, float> magnitudes;
  std::vector<std::string> fp16_tensors;  ///< Float tensors that a GPU may store in FP16.
};

bool has_learned_values(const Plan& plan);
/// The file beside the Plan at `path` that holds what was learned, if anything was: Q.plan.npz for Q.plan.json.
std::filesystem::path learned_file(std::filesystem::path path);

/// Versioned JSON; docs/formats.md describes it.
void save_plan(const Plan& plan, const std::filesystem::path& path);
Plan load_plan(const std::filesystem::path& path);

/// The content of those two files as arrays, for a file of another kind to hold. `source` names that file.
TensorMap plan_as_arrays(const Plan& plan);
Plan plan_from_arrays(const TensorMap& arrays, const std::string& source);

}  // namespace octile
