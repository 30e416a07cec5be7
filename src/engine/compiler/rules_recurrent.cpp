// LSTM and GRU: one Convolution projects the whole sequence for all directions, then each direction is a Recurrence.

#include <algorithm>
#include <cmath>

#include "core/hash.h"
#include "core/magnitude.h"
#include "core/tensors.h"
#include "engine/compiler/rules.h"
#include "graph/recurrent.h"

namespace octile::compiler {
namespace {

using Input = RecurrentInput;

struct CellSizes {
  Size length;
  Size samples;
  std::int64_t directions = 0;
  std::int64_t gates = 0;
  std::int64_t units = 0;
  bool samples_first = false;  ///< The node's layout is 1.

  [[nodiscard]] std::int64_t rows() const { return gates * units; }
};

/// Weights of directions x rows x columns as one matrix with a scale for each row.
StoredConstant read_rows(const Lowering& lowering, int input, const CellSizes& sizes, std::int64_t columns) {
  const std::optional<StoredConstant> weights = lowering.weights(input);
  require(weights && weights->is_quantized() && is_8bit(weights->stored.type()), "its weights are not 8-bit constants");
  require(weights->stored.shape() == Shape{sizes.directions, sizes.rows(), columns},
          "its weights {} do not suit its input and directions", shape_text(weights->stored.shape()));
  require(weights->axis < 2, "its weights have scales along their columns instead of their rows");
  StoredConstant matrix{.stored = weights->stored.reshaped({sizes.directions * sizes.rows(), columns})};
  for (std::int64_t row = 0; row < sizes.directions * sizes.rows(); ++row) {
    const std::int64_t index = (weights->axis == 0 ? row / sizes.rows() : row) % std::ssize(weights->scales);
    matrix.scales.push_back(weights->scales[index]);
    matrix.zero_points.push_back(weights->zero_points[index]);
  }
  return matrix;
}

CellSizes read_sizes(const Lowering& lowering, const Operand& x) {
  const Node& node = lowering.node();
  const std::optional<StoredConstant> weights = lowering.weights(Input::kRecurrentWeights);
  require(weights && weights->stored.size() > 0, "its recurrent weights are not constant");
  require(x.shape.size() == 3 && weights->stored.shape().size() == 3, "its input or its weights are not of rank 3");
  const bool samples_first = node.integer("layout", 0) != 0;
  return {.length = x.shape[samples_first ? 1 : 0],
          .samples = x.shape[samples_first ? 0 : 1],
          .directions = node.attribute<std::string>("direction", "") == "bidirectional" ? 2 : 1,
          .gates = node.is("LSTM") ? 4 : 3,
          .units = weights->stored.shape()[2],
          .samples_first = samples_first};
}

/// For each direction, those of the input weights and then those of the recurrent ones.
std::vector<float> read_biases(const Lowering& lowering, const CellSizes& sizes) {
  const std::int64_t count = sizes.directions * 2 * sizes.rows();
  if (!lowering.node().has_input(Input::kBiases)) return std::vector<float>(count);
  const std::optional<StoredConstant> biases = lowering.weights(Input::kBiases);
  require(biases && biases->stored.size() == count, "its biases are not a constant with two values for each row");
  return to_floats(dequantized(*biases));
}

/// Length x samples x directions * rows. It holds every bias but the one that a GRU's reset gate scales.
Operand project(Lowering& lowering, const Operand& x, const CellSizes& sizes, const std::vector<float>& biases) {
  const Operand projections = multiply(lowering, x, read_rows(lowering, Input::kWeights, sizes, x.shape[2].fixed()), 0);
  const std::int64_t rows = sizes.rows();
  const std::int64_t summed_rows = sizes.gates == 4 ? rows : 2 * sizes.units;
  for (std::int64_t i = 0; float& bias : std::get<Convolution>(lowering.flow().ops.back().operation).bias) {
    const std::int64_t first = i / rows * 2 * rows + i % rows;
    bias = biases[first] + (i++ % rows < summed_rows ? biases[first + rows] : 0);
  }
  return sizes.samples_first ? lowering.flow().permute(projections, {1, 0, 2}) : projections;
}

/// The model's, or else one that holds whatever the cell can make out of its first state.
float hidden_scale(Lowering& lowering) {
  if (const std::optional<float> given = find_hidden_scale(lowering.model(), lowering.node().name)) return *given;
  float peak = 1;
  if (lowering.node().has_input(Input::kFirstHidden) && lowering.varying(Input::kFirstHidden)) {
    const auto is_modest = [](const auto& values, const Shape& /*shape*/) { return largest_magnitude(values) <= 1; };
    if (!lowering.flow().is_constant_that(lowering.real(Input::kFirstHidden), is_modest)) throw MustBeFixed{};
  } else if (lowering.node().has_input(Input::kFirstHidden)) {
    const std::optional<StoredConstant> first = lowering.weights(Input::kFirstHidden);
    require(first.has_value(), "its first hidden state could have any size, and the metadata gives no scale for it");
    for (const float value : to_floats(dequantized(*first))) peak = std::max(peak, std::abs(value));
  }
  return peak / 127;
}

std::vector<Recurrence> read_recurrences(Lowering& lowering, const CellSizes& sizes, const std::vector<float>& biases) {
  const StoredConstant weights = read_rows(lowering, Input::kRecurrentWeights, sizes, sizes.units);
  const std::optional<Tensor> levels = centered(weights);
  if (!levels) throw Unsupported{"its weights less their zero point do not fit INT8; quantize them symmetrically"};
  const std::int64_t rows = sizes.rows();
  std::vector<Recurrence> recurrences(sizes.directions);
  for (std::int64_t direction = 0; Recurrence& recurrence : recurrences) {
    const auto own = levels->values<std::int8_t>().subspan(direction * rows * sizes.units, rows * sizes.units);
    const auto scales = weights.scales.begin() + direction * rows;
    const auto biases_end = biases.begin() + (direction + 1) * 2 * rows;
    recurrence.weights = Tensor::copy_of(DataType::Int8, {rows, sizes.units}, std::as_bytes(own));
    recurrence.weights_hash = hash_tensor(recurrence.weights);
    recurrence.weight_scales.assign(scales, scales + rows);
    if (sizes.gates == 3) recurrence.candidate_bias.assign(biases_end - sizes.units, biases_end);
    recurrence.hidden_scale = hidden_scale(lowering);
    recurrence.reverse = direction++ == 1 || lowering.node().attribute<std::string>("direction", "") == "reverse";
  }
  return recurrences;
}

/// Samples x units; zeros if the node has no such input.
Operand first_state(Lowering& lowering, int input, const CellSizes& sizes, std::int64_t direction) {
  Flow& flow = lowering.flow();
  const Sizes shape{sizes.samples, sizes.units};
  if (!lowering.node().has_input(input))
    return flow.computed(shape, shape, [](const Shape& at) { return Tensor(DataType::Float32, at); });
  Operand states = lowering.real(input);
  if (sizes.samples_first && states.shape.size() == 3) states = flow.permute(states, {1, 0, 2});
  require(states.shape == Sizes{sizes.directions, sizes.samples, sizes.units},
          "its first state does not suit its input");
  return flow.reshape(flow.slice(states, {direction, 0, 0}, {1, 1, 1}, {1, sizes.samples, sizes.units}), shape);
}

Operand read_lengths(Lowering& lowering, const CellSizes& sizes) {
  if (!lowering.node().has_input(Input::kLengths)) {
    return lowering.flow().computed({sizes.samples}, {sizes.samples, sizes.length}, [](const Shape& at) {
      return Tensor::from({at[0]}, std::vector(at[0], static_cast<std::int32_t>(at[1])));
    });
  }
  Operand lengths = lowering.indices(Input::kLengths);
  require(lengths.type == DataType::Int32 && lengths.shape[0] == sizes.samples, "its lengths do not suit its input");
  for (const float length : lowering.flow().values(lengths).value_or(std::vector<float>()))
    require(length >= 0 && static_cast<std::int64_t>(length) <= sizes.length, "its length {} is out of range", length);
  return lengths;
}

/// Output 0 is the positions of each Recurrence's result, and outputs 1 and 2 are the two rows after them. Directions
/// are joined along the last axis, because that is where the next layer wants them.
void define_output(Lowering& lowering, int output, const std::vector<Operand>& results, const CellSizes& sizes) {
  Flow& flow = lowering.flow();
  const Size first = output == 0 ? 0 : sizes.length + output - 1;
  const Size count = output == 0 ? sizes.length : 1;
  std::vector<Operand> parts = results;
  for (Operand& part : parts) part = flow.slice(part, {first, 0, 0}, {1, 1, 1}, {count, sizes.samples, sizes.units});
  const Sizes shape{count, sizes.samples, sizes.directions * sizes.units};
  const Operand joined = parts.size() == 1 ? parts[0] : flow.move(Concat{2}, parts, like(parts[0], shape));
  if (output == 0) {
    const Operand split = flow.reshape(joined, {count, sizes.samples, sizes.directions, sizes.units});
    lowering.define(flow.permute(split, sizes.samples_first ? std::vector{1, 0, 2, 3} : std::vector{0, 2, 1, 3}));
  } else {
    const Operand split = flow.reshape(joined, {sizes.samples, sizes.directions, sizes.units});
    lowering.define(sizes.samples_first ? split : flow.permute(split, {1, 0, 2}), output);
  }
}

void lower_recurrent(Lowering& lowering) {
  const std::string oddity = why_not_standard_cell(lowering.node());
  require(oddity.empty(), "{}", oddity);
  const Operand x = lowering.real(0);
  const CellSizes sizes = read_sizes(lowering, x);
  const std::vector<float> biases = read_biases(lowering, sizes);
  std::vector<Recurrence> recurrences = read_recurrences(lowering, sizes, biases);
  require(is_8bit(x.type), "its input '{}' has no 8-bit per-tensor Q/DQ pair", lowering.node().inputs[0]);

  Flow& flow = lowering.flow();
  const Operand projections = project(lowering, x, sizes, biases);
  const Operand lengths = read_lengths(lowering, sizes);
  std::vector<Operand> results;
  for (std::int64_t direction = 0; direction < sizes.directions; ++direction) {
    std::vector<Operand> inputs{flow.slice(projections, {0, 0, direction * sizes.rows()}, {1, 1, 1},
                                           {sizes.length, sizes.samples, sizes.rows()}),
                                first_state(lowering, Input::kFirstHidden, sizes, direction),
                                first_state(lowering, Input::kFirstCell, sizes, direction), lengths};
    results.push_back(
        flow.add(std::move(recurrences[direction]), std::move(inputs),
                 {.type = lowering.float_type(), .shape = {sizes.length + 2, sizes.samples, sizes.units}}));
  }
  for (int output = 0; output < 3; ++output) {
    if (lowering.is_read(output)) define_output(lowering, output, results, sizes);
  }
}

constexpr std::array kRecurrentRules{
    Rule{"GRU", lower_recurrent},
    Rule{"LSTM", lower_recurrent},
};

}  // namespace

std::span<const Rule> recurrent_rules() { return kRecurrentRules; }

}  // namespace octile::compiler
