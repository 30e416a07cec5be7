#pragma once

// The compiler's own form of a graph: steps over named tensors that have no place in memory yet, and the data movement
// between them. Like a step, a movement reads real numbers and writes its output's format, so it can also convert.

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "core/name_table.h"
#include "core/size.h"
#include "engine/backend.h"
#include "engine/program.h"

namespace octile::compiler {

using Operand = BasicOperand<Size>;
using SizedStep = BasicStep<Size>;

/// Brings what an operation holds about its operands' sizes, such as a window or taps, up to date.
using Refit = std::function<void(Operation&, Variables)>;

/// A constant that depends on the sizes. It is made on the host for each shape, and the program takes it as an input.
struct Recipe {
  std::string source;  ///< The model's varying constant that it is made from, if any.
  std::function<Tensor(const Tensor& source, Variables)> make;
  Tensor sample;
};

/// What the compiler has taken for granted about the values of a Recipe's tensor.
struct Premise {
  std::string tensor;
  std::function<bool(const std::vector<float>& values, const Shape& shape)> holds;
};

/// The same elements in row-major order. Between equal shapes it only converts.
struct Reshape {};

/// Transposes, slices and broadcasts. Two output axes that walk along the same input axis make sliding windows.
struct Select {
  std::vector<int> axes;  ///< For each output axis, the input axis that it walks along, or -1 for none.
  Sizes steps;            ///< For each output axis; positive.
  Sizes starts;           ///< For each input axis.
};

struct Concat {
  int axis = 0;
};

using Movement = std::variant<std::monostate, Reshape, Select, Concat>;

/// How a convolution stands for its node. Until `expand_convolutions` its operands keep the node's shapes, so that
/// fusion sees it next to its neighbours. In a volume, N x C x D x H x W, each plane counts as an image.
struct ConvolutionForm {
  bool matrix = false;  ///< The channels are the last axis, and every other axis counts pixels.
  /// A transposed convolution yields a block of this depth, height and width for each pixel, as channels in the order
  /// group, plane, row, column, channel of the group.
  std::array<int, 3> block{1, 1, 1};
  std::array<int, 3> crop{0, 0, 0};  ///< Planes, rows and columns to drop from the start of those blocks.

  /// The volume that `unfold_depth` made the input from, and its window. Only until `read_planes_in_place`.
  std::optional<std::pair<Operand, Window>> unfolded;

  [[nodiscard]] int block_size() const { return block[0] * block[1] * block[2]; }
};

/// A step or, with `movement` set, data movement. The inputs of an Elementwise step broadcast to its output.
struct Op : SizedStep {
  Movement movement;
  ConvolutionForm form;
  std::string reason;  ///< Why a convolution multiplies in float.
  Refit refit;         ///< Empty if the operation is the same at all sizes.

  [[nodiscard]] bool moves() const { return !std::holds_alternative<std::monostate>(movement); }
  [[nodiscard]] bool removed() const { return outputs.empty(); }
  /// Whether its operands have any rank until `expand_convolutions` makes matrices of them.
  [[nodiscard]] bool works_on_rows() const {
    return std::holds_alternative<Normalization>(operation) || std::holds_alternative<PackedProduct>(operation);
  }
  /// Whether it is one of the steps that only the engine has.
  [[nodiscard]] bool generates() const {
    return std::holds_alternative<CacheWrite>(operation) || std::holds_alternative<CachedAttention>(operation) ||
           std::holds_alternative<Sampling>(operation);
  }
  /// Null for other ops.
  [[nodiscard]] const Elementwise* elementwise() const {
    return moves() ? nullptr : std::get_if<Elementwise>(&operation);
  }
  /// The function of an op that does nothing but apply one; else null.
  [[nodiscard]] const Activation* lone_activation() const;
};

class Flow {
 public:
  std::vector<Op> ops;  ///< In topological order.
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;  ///< Each is written by a Concat of one input, and read by no op.
  std::unordered_map<std::string, Tensor> constants;
  std::map<std::string, Recipe> recipes;
  std::vector<Premise> premises;
  std::vector<std::int64_t> sample;  ///< The variables of the shapes that are being compiled.

  /// A tensor name that is not taken yet.
  std::string take_name(const std::string& wanted);
  /// Gives its name and nodes to the ops that are added from now on, and `tensor` to their results.
  void attribute_to(std::string name, std::vector<std::string> nodes, std::string tensor);

  // Each of these appends an op and returns its result.
  Operand add(Operation operation, std::vector<Operand> operands, Operand result);
  /// For an operation that `refit` completes from `sizes`, which it must have captured.
  Operand add_fitted(Operation operation, const Sizes& sizes, Refit refit, std::vector<Operand> operands,
                     Operand result);
  Operand move(Movement movement, std::vector<Operand> operands, Operand result);
  Operand reshape(const Operand& x, const Sizes& shape);
  Operand permute(const Operand& x, const std::vector<int>& order);
  Operand slice(const Operand& x, const Sizes& starts, const Sizes& steps, const Sizes& shape);
  Operand broadcast(const Operand& x, const Sizes& shape);
  Operand activate(const Operand& x, Activation activation, DataType type);
  /// The shapes must broadcast.
  Operand combine(Elementwise::Op op, const Operand& a, const Operand& b, DataType type);
  /// The shapes must broadcast.
  Operand integers(Integers::Op op, std::vector<Operand> operands, DataType type);
  /// x < 0 ? slopes * x : x, out of steps that every back end has.
  Operand leak(const Operand& x, const Operand& slopes, DataType type);
  /// 1 where `x` is 0, and 0 elsewhere.
  Operand negate(const Operand& x);
  /// condition != 0 ? chosen : otherwise. The shapes must broadcast.
  Operand choose(const Operand& condition, const Operand& chosen, const Operand& otherwise, DataType type);

  Operand constant(Tensor value, Grid grid = {});
  Operand scalar(float value) { return constant(Tensor::from<float>({}, {value})); }
  /// A constant that `make` works out from `sizes`. It is a Recipe's if any of those, or `shape`, varies.
  Operand computed(const Sizes& shape, const Sizes& sizes, const std::function<Tensor(const Shape& sizes)>& make);
  Operand add_recipe(Recipe recipe, const Sizes& shape);
  [[nodiscard]] bool is_constant(const Operand& x) const {
    return constants.contains(x.tensor) || recipes.contains(x.tensor);
  }
  /// Whether `x` is a constant whose real numbers pass `test`. If it varies and its sample passes, the program serves
  /// only the shapes for which it does too.
  bool is_constant_that(const Operand& x, const decltype(Premise::holds)& test);
  /// The real numbers of a constant operand that does not vary.
  [[nodiscard]] std::optional<std::vector<float>> values(const Operand& operand) const;
  /// The same for a constant of one element.
  [[nodiscard]] std::optional<float> scalar_value(const Operand& operand) const;

  /// Null for an input or a constant. It searches from the end, and is for lowering, which has no index.
  [[nodiscard]] const Op* recent_writer(const Operand& x) const;
  void drop_removed_ops();

 private:
  NameTable names_;
  std::string op_name_;
  std::vector<std::string> op_nodes_;
  std::string tensor_name_ = "constant";
};

/// Who writes and who reads each tensor, as positions in `Flow::ops`.
class FlowIndex {
 public:
  struct Use {
    int op = 0;
    int input = 0;
  };

  explicit FlowIndex(const Flow& flow);

  /// -1 for an input or a constant.
  [[nodiscard]] int writer(const std::string& tensor) const;
  [[nodiscard]] std::span<const Use> uses(const std::string& tensor) const { return uses_[tensors_.find(tensor)]; }

 private:
  NameTable tensors_;
  ListsByNumber<int> writers_;
  ListsByNumber<Use> uses_;
};

/// A nameless operand in the format of `x`.
inline Operand like(const Operand& x, Sizes shape) {
  return {.type = x.type, .shape = std::move(shape), .grid = x.grid};
}
/// The nameless levels and grids that rounding each row of `x` gives.
inline std::pair<Operand, Operand> rounded_rows_like(const Operand& x) {
  Operand grids{.shape = x.shape};
  grids.shape.back() = 2;
  return {{.type = DataType::UInt8, .shape = x.shape}, grids};
}
/// For messages: the name of the model's tensor that `x` stands for or leads to.
std::string model_name(const Operand& x);
/// The shape that NumPy's rules give, if any.
std::optional<Sizes> broadcast_shape(const Sizes& a, const Sizes& b);
/// Those of the Select that broadcasts.
std::vector<int> broadcast_axes(const Sizes& from, const Sizes& to);

/// The axis of a convolution's operands that counts channels.
int channel_axis(const Op& convolution);
/// The values of `operand` for each index along `axis` of `shape`, if it is a constant that varies along no other axis.
std::optional<std::vector<float>> channel_values(const Flow& flow, const Operand& operand, const Sizes& shape,
                                                 int axis);
/// Repeats values for the node's output channels into values for those of its convolution.
std::vector<float> spread_over_blocks(const Op& convolution, const std::vector<float>& values);

/// `op` with the shapes that a back end will see. A movement becomes a Copy.
SizedStep as_sized_step(const Op& op);
Step at_sample(SizedStep step);
inline Step as_step(const Op& op) { return at_sample(as_sized_step(op)); }

}  // namespace octile::compiler
