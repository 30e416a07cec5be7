#pragma once

// What a runtime or an accelerator accepts and fuses. Placement and lint read the same rows, which are in targets/.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "quant/plan.h"
#include "quant/statistics/statistics.h"

namespace octile {

/// Activations always have one grid for the whole tensor.
struct ActivationFormat {
  enum class Kind : std::uint8_t {
    Signed,            ///< int8, zero point 0.
    SignedOrUnsigned,  ///< Zero point 0: uint8 where the tensor cannot be negative, else int8.
    Asymmetric,        ///< uint8 with any zero point.
    Float8,
  };
  Kind kind = Kind::SignedOrUnsigned;
  bool power_of_two = false;     ///< Scales are rounded up to one.
  int bits = 8;                  ///< The planner lowers it for single tensors.
  bool shifts_lopsided = false;  ///< SignedOrUnsigned: a range that lies mostly on one side gets a zero point.
};

struct WeightFormat {
  bool per_channel = true;
  bool symmetric = true;  ///< int8 with zero point 0; otherwise uint8 with any zero point.
  bool power_of_two = false;
  int limit = 127;  ///< Symmetric weights lie in [-limit, limit]. 64 keeps x86's 16-bit pair sums from saturating.
  bool stored_as_float = false;  ///< Written as float -> Q -> DQ instead of integers -> DQ.
  /// int8 weights are written as uint8 around 128. They mean the same, but no x86 runtime saturates on them.
  bool stored_unsigned = false;
  bool int32_bias = false;  ///< The bias is INT32 behind a DequantizeLinear, instead of float.
  /// Arithmetic with a constant runs on integers too. The constant gets one asymmetric grid, between its extremes.
  bool quantizes_operands = false;
  bool float8 = false;  ///< In place of integers.
};

/// How a target runs an operator on 8-bit tensors.
struct OperatorRule {
  enum class Role : std::uint8_t {
    Weighted,    ///< Conv, ConvTranspose, Gemm, MatMul, LSTM, GRU: always quantized, data and weights.
    Arithmetic,  ///< Add, AveragePool...: quantized between quantized layers; the result has a grid of its own.
    Movement,    ///< MaxPool, Concat, Reshape...: likewise, but on one grid. A Resize that interpolates is Arithmetic.
  };
  Role role = Role::Arithmetic;
  /// The integer kernel exists only if the result, after fused activations, goes to a QuantizeLinear and nowhere else.
  bool needs_quantized_result = false;
  bool per_tensor_weights =
      false;  ///< Weighted: one scale, though the target's other layers have one for each channel.
  /// Inputs and result have one grid, whatever that costs: for a Concat, and for an average, whose input then counts.
  bool forces_one_grid = false;
  bool needs_wide = false;  ///< It is quantized only if it can have 16 bits.
};

/// Where the listed operators without weights are quantized.
enum class Spread : std::uint8_t {
  BetweenLayers,  ///< Where integers come in and are wanted.
  BeforeLayers,   ///< Wherever any reader wants integers. For a tool that would guess the missing grids.
  Everywhere,
};

struct CalibrationCache;

/// What a target's own writer is given.
struct TargetExport {
  const Model& float_model;  ///< The simplified model whose names the Plan uses.
  const Model& quantized_model;
  const Plan& plan;
  const Statistics& statistics;       ///< Empty when a Plan was applied without saved statistics.
  std::filesystem::path output;       ///< Where the Q/DQ model is written.
  std::string prefix;                 ///< Comes before the name of each of the target's files: "out/Q." for out/Q.onnx.
  std::string calibrator = "minmax";  ///< For the tensors that have no grid in the Plan.
  const CalibrationCache* cache = nullptr;        ///< What the Plan was made from, if not from samples.
  std::map<std::string, Shape> sample_shapes;     ///< Of the inputs in one sample; empty without samples.
  std::function<std::vector<TensorMap>()> feeds;  ///< Some of the calibration samples; empty without any.
  bool as_dipoorlet = false;                      ///< In its formats, and without scripts.
};

struct TargetFiles {
  std::vector<std::filesystem::path> files;
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
  std::vector<std::string> next_steps;  ///< As in QuantizeResult.
};

struct Target {
  std::string name;  ///< As given to --target, with its version if it has one: "tensorrt:10".
  ActivationFormat activations;
  WeightFormat weights;
  float smallest_scale = 1e-30F;  ///< No scale is smaller. Raise it if scales are stored in FP16.

  std::map<std::string, OperatorRule, std::less<>> operators;
  std::optional<OperatorRule> other_operators;  ///< Without it, whatever is not listed stays in float.
  /// Operators that join the kernel before them when they are a function of its result and of constants alone, and so
  /// get no Q/DQ on their inputs. With Add, Mul and Div this covers biases and decomposed SiLU, HardSwish and GELU.
  std::set<std::string, std::less<>> fused_functions;
  bool fuses_biases = false;            ///< So does the Add of a MatMul's bias, whatever that list says.
  bool fuses_residual = false;          ///< An Add joins the weighted layer before it; only the skip input has Q/DQ.
  bool fuses_channel_gains = false;     ///< A convolution multiplies each channel after its activation at no cost.
  bool multiplies_activations = false;  ///< A MatMul or Gemm of two activations has an integer kernel.
  Spread spread = Spread::BetweenLayers;
  bool quantizes_tables = false;      ///< Weights and tables that alone are quantized run as they are written.
  bool has_wide_activations = false;  ///< A node can run on 16-bit activations instead, all of them or none.
  bool has_float8 = false;            ///< Its layers can multiply FP8; see `in_float8`.
  /// A zero point costs no speed, except in a convolution that `pads_densely`. A layer between float tensors can have
  /// 8-bit weights and a 16-bit input.
  bool mixes_formats = false;
  bool is_simulated = false;        ///< Octile's engine gives its results, but says nothing of its kernels.
  bool types_by_magnitude = false;  ///< `finish` and `write` read of the statistics only how large each tensor is.
  /// It is given a float model and a range for each tensor, so calibration watches them all.
  bool takes_ranges = false;
  bool ranges_every_tensor = false;     ///< Its files also have ranges that the Q/DQ model does not apply.
  bool grids_bind_all_readers = false;  ///< Even a float node sees a quantized tensor's rounded values.
  bool avoids_float = false;            ///< No layer goes to float just to gain accuracy, unless a budget asks for it.
  bool integer_only = false;            ///< Its files cannot even ask for a float layer.

  // The hooks are optional.

  /// Rewrites the simplified float model, before anything is measured, in forms that suit the target better.
  std::function<void(Model& model)> adapt;
  /// Why a listed node should stay in float after all ("it has under 16 channels"), or "". `graph.specs` is filled.
  std::function<std::string(const Graph& graph, const Node& node)> declines;
  /// Rewrites the FP32 Q/DQ model before it is checked and written: to FP16, or to QLinear operators. Tensors of the
  /// float model that are outputs must keep their names and types.
  std::function<void(Model& quantized, const Statistics& statistics)> finish;
  /// Writes the target's own files, and says what to do next.
  std::function<TargetFiles(const TargetExport&)> write;
};

}  // namespace octile
