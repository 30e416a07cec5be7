#pragma once

// Lowering turns nodes into ops. DequantizeLinear makes no op: its readers take the 8-bit tensor and its grid.

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <unordered_set>
#include <vector>

#include "core/error.h"
#include "engine/compiler/constants.h"
#include "engine/compiler/flow.h"
#include "graph/generalize.h"
#include "octile/engine.h"

namespace octile::compiler {

/// Thrown by a rule for a node that has to run in ONNX Runtime.
struct Unsupported {
  std::string reason;
};

template <typename... Arguments>
void require(bool condition, std::format_string<const Arguments&...> reason, const Arguments&... arguments) {
  if (!condition) throw Unsupported{formatted(reason, arguments...)};
}

struct SizedSpec {
  std::string name;
  DataType type = DataType::Unknown;
  Sizes shape;
};

/// A tensor that a QuantizeLinear rounds to 16 bits or FP8. Only a Convolution can take such levels.
struct Unrounded {
  Operand source;
  DataType type = DataType::Unknown;
  Grid grid;
};

/// What a rule sees: one node of a graph whose shapes follow from its inputs', and the flow so far. Inputs and outputs
/// are by position.
class Lowering {
 public:
  /// With `precision` Auto, float tensors keep the types that the graph gives them.
  /// `model` is a part of `whole`.
  Lowering(const Model& model, const GeneralModel& whole, FloatPrecision precision, bool is_exact,
           const Backend& backend, WeightCache& weight_cache);

  void begin(const Node& node);
  /// Adds the ops that write the graph's outputs.
  Flow finish();

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] const Node& node() const { return *node_; }
  [[nodiscard]] const Backend& backend() const { return backend_; }
  Flow& flow() { return flow_; }
  WeightCache& weight_cache() { return weight_cache_; }

  /// Any input that can be moved. The grid of one that the graph types as an 8-bit integer is arbitrary. Truth values
  /// are UInt8.
  Operand stored(std::size_t input);
  /// The same, with integers that stand for themselves. Int32 and Int64 are rounded to Float32.
  Operand number(std::size_t input);
  /// An input that the graph types as a float.
  Operand real(std::size_t input);
  [[nodiscard]] bool is_real(std::size_t input) const;
  [[nodiscard]] DataType input_type(std::size_t input) const { return static_spec(input_name(input)).type; }
  [[nodiscard]] const Sizes& input_shape(std::size_t input) const { return static_spec(input_name(input)).shape; }
  /// An input of Int32, Int64 or truth values.
  Operand integer(std::size_t input);
  /// An Int32 or Int64 input, flattened.
  Operand indices(std::size_t input);
  /// Throws MustBeFixed if it varies.
  [[nodiscard]] const Tensor& constant(std::size_t input) const;
  /// The elements of a constant that may vary, such as a shape or the bounds of a slice.
  [[nodiscard]] Sizes sizes(std::size_t input) const;
  /// Null unless the input is a constant that varies.
  [[nodiscard]] const VaryingConstant* varying(std::size_t input) const;
  /// What `make` gives for a constant input, which may vary, and for `sizes`.
  Operand derived(std::size_t input, const Sizes& shape, const Sizes& sizes,
                  const std::function<Tensor(const Tensor&, const Shape& sizes)>& make);
  /// For an input that decides the output's shape, of which the graph's word alone is only a promise.
  void require_constant(std::size_t input) const {
    if (!varying(input)) static_cast<void>(constant(input));
  }
  [[nodiscard]] std::optional<StoredConstant> weights(std::size_t input) const;

  [[nodiscard]] const SizedSpec& output(std::size_t index = 0) const;
  /// Whether the node has that output, and a node or the caller reads it.
  [[nodiscard]] bool is_read(std::size_t output) const;
  /// Whether nothing but a Cast to Float32 reads the output, which may then be defined as that.
  [[nodiscard]] bool is_only_cast_to_float() const;
  [[nodiscard]] bool is_only_dequantized() const;
  /// Whether calibration has shown that a GPU may hold the input in FP16.
  [[nodiscard]] bool fits_halves(std::size_t input) const;
  /// Notes that the node's output is that rounding, or stands for it.
  void note_rounding(Unrounded rounding) { roundings_[output().name] = std::move(rounding); }
  /// Null unless one was noted for the input.
  [[nodiscard]] const Unrounded* rounding_of(std::size_t input) const { return roundings_.find(input_name(input)); }
  /// The float tensor that the input is, but for the rounding of graph/token_rounding.h.
  std::optional<Operand> before_token_rounding(std::size_t input);
  /// The type in which to store a float result.
  [[nodiscard]] DataType float_type() const;
  /// Whether the user has asked for FP32, so that no kernel may round the input of packed weights.
  [[nodiscard]] bool is_exact() const { return is_exact_; }
  /// `x` in another format. Equal conversions are shared.
  Operand converted(const Operand& x, DataType type, Grid grid = {});
  void define(const Operand& result, std::size_t index = 0);
  /// If the node's output is a quantized constant, leaves it for each reader to take in the form it needs.
  bool define_lazily();

  /// Marks a Float32 result that might overflow Float16, such as a square. Sums of such tensors stay in Float32 too.
  void mark_large(const Operand& x) { large_.insert(x.tensor); }
  [[nodiscard]] bool is_large(const Operand& x) const { return large_.contains(x.tensor) || exceeds_half(x); }
  /// Whether `x` is a scalar constant beyond the range of Float16, such as the one that masks a score.
  [[nodiscard]] bool exceeds_half(const Operand& x) const;

 private:
  struct Value {
    Operand operand;
    std::vector<std::string> unclaimed_nodes;  ///< Nodes that made no op; the first reader reports them as its own.
  };

  [[nodiscard]] const std::string& input_name(std::size_t input) const;
  [[nodiscard]] const SizedSpec& static_spec(const std::string& tensor) const;
  [[nodiscard]] std::optional<Sizes> shape_of(const std::string& tensor) const;
  [[nodiscard]] Operand boundary_operand(const TensorSpec& spec) const;
  Operand derived_from(const std::string& tensor, const Sizes& shape, const Sizes& sizes,
                       const std::function<Tensor(const Tensor&, const Shape&)>& make);
  Operand operand_of(const std::string& tensor);
  Operand first_operand_of(const std::string& tensor);
  std::vector<std::string> claim_nodes(const std::vector<std::string>& tensors);

  const Model& model_;
  const Graph& graph_;
  const GeneralModel& whole_;
  mutable NameMap<SizedSpec> specs_;
  GraphIndex index_;
  FloatPrecision precision_;
  bool is_exact_;
  const Backend& backend_;
  WeightCache& weight_cache_;
  Flow flow_;
  const Node* node_ = nullptr;
  std::vector<std::string> nodes_;
  std::size_t first_op_ = 0;
  NameMap<Value> values_;
  NameMap<Unrounded> roundings_;
  std::map<std::tuple<std::string, float, int, DataType, float, int>, Operand> conversions_;
  std::unordered_set<std::string> large_;
};

/// An axis attribute as an index from the front.
int checked_axis(std::int64_t axis, std::size_t rank);

}  // namespace octile::compiler
