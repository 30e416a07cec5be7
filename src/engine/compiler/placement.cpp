#include "engine/compiler/placement.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "core/error.h"
#include "core/hash.h"
#include "core/tensors.h"
#include "engine/compiler/homes.h"

namespace octile::compiler {
namespace {

/// About as many INT8 multiply-adds take the time of copying one element to another layout.
constexpr std::int64_t kMultiplyAddsPerCopy = 128;

Operand at(Operand operand, const Layout& layout) {
  operand.buffer = layout.buffer;
  operand.offset = layout.offset;
  operand.strides = layout.strides;
  if (operand.shape.empty()) operand.shape = operand.strides = {1};
  return operand;
}

Operand with_shape(Operand operand, Sizes shape) {
  operand.shape = std::move(shape);
  return operand;
}

/// Repeats `operand` to `shape` by NumPy's rules.
void broadcast_to(Operand& operand, const Sizes& shape) {
  const std::size_t missing = shape.size() - operand.shape.size();
  operand.shape.insert(operand.shape.begin(), missing, 1);
  operand.strides.insert(operand.strides.begin(), missing, 0);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (operand.shape[axis] != shape[axis]) operand.strides[axis] = 0;
  }
  operand.shape = shape;
}

std::string conversion_reason(const Operand& from, const Operand& to, bool is_input) {
  const std::string name = model_name(from);
  if (is_8bit(from.type) && is_8bit(to.type)) {
    return formatted("requantizes '{}' from scale {:g} and zero point {} to {:g} and {}; one grid would save this step",
                     name, from.grid.scale, from.grid.zero_point, to.grid.scale, to.grid.zero_point);
  }
  if (is_8bit(from.type)) return formatted("dequantizes '{}' for an output or a float layer", name);
  return formatted("converts '{}' to {}, because {}", name, type_name(to.type),
                   is_input ? "the caller or a fallback gives it in float" : "it is also read in another format");
}

/// Inserts zero weights for `lead` channels before the first and for `stride` - 1 between neighbours.
Tensor spaced_weights(const Tensor& weights, std::int64_t channels, std::int64_t lead, std::int64_t stride) {
  const Shape& shape = weights.shape();
  Tensor spaced(weights.type(), {shape[0], channels, shape[2], shape[3]});
  const std::int64_t bytes = shape[2] * shape[3] * element_size(weights.type());
  for (std::int64_t i = 0; i < shape[0] * shape[1]; ++i) {
    const std::int64_t place = i / shape[1] * channels + lead + i % shape[1] * stride;
    std::copy_n(static_cast<const std::byte*>(weights.data()) + i * bytes, bytes,
                static_cast<std::byte*>(spaced.data()) + place * bytes);
  }
  return spaced;
}

void mark_own_gaps(PlacedProgram& program) {
  std::vector<int> writes(program.buffers.size());
  for (const SizedStep& step : program.steps) {
    for (const Operand& output : step.outputs) ++writes[output.buffer];
  }
  for (SizedStep& step : program.steps) {
    for (Operand& output : step.outputs)
      output.owns_gaps = writes[output.buffer] == 1 && program.buffers[output.buffer].kind == Buffer::Kind::Scratch;
  }
}

class Placer {
 public:
  explicit Placer(const Flow& flow) : flow_(flow), buffers_(flow), homes_(find_homes(flow, buffers_)) {
    for (int buffer = 0; const Operand& input : flow.inputs) dense_buffers_[input.tensor] = buffer++;
  }

  PlacedProgram run() {
    for (const Op& op : flow_.ops) {
      if (std::holds_alternative<Concat>(op.movement)) {
        place_concat(op);
      } else if (op.moves()) {
        place_view(op);
      } else {
        place_step(op);
      }
    }
    result_.buffers = buffers_.take();
    mark_own_gaps(result_);
    return std::move(result_);
  }

 private:
  Layout layout_of(const Operand& tensor) {
    if (const auto found = layouts_.find(tensor.tensor); found != layouts_.end()) return found->second;
    const auto [dense, is_new] = dense_buffers_.try_emplace(tensor.tensor);
    if (is_new) dense->second = buffers_.add_constant(flow_.constants.at(tensor.tensor));
    return {dense->second, 0, dense_strides(tensor.shape)};
  }

  /// The tensor's home, or else a new place that orders the axes as `model` does.
  Layout home_of(const Operand& tensor, const Operand* model) {
    if (const auto found = homes_.find(tensor.tensor); found != homes_.end()) return found->second;
    if (!model || is_channels_last(model->shape, model->strides)) return buffers_.add_natural(tensor, Need::Nothing);
    return buffers_.add(tensor, strides_in_order_of(tensor.shape, model->strides));
  }

  void add_step(SizedStep step, StepNote note, Refit refit = {}) {
    for (const Operand& input : step.inputs) {
      const std::vector<std::string> nodes = std::exchange(unclaimed_nodes_[input.buffer], {});
      step.nodes.insert(step.nodes.begin(), nodes.begin(), nodes.end());
    }
    for (const Operand& output : step.outputs) last_writers_[output.buffer] = result_.steps.size();
    result_.steps.push_back(std::move(step));
    result_.notes.push_back(std::move(note));
    result_.refits.push_back(std::move(refit));
  }

  /// Credits a movement that needs no step to the step that wrote its data, or else to the first that reads it.
  void credit(const Op& op, int buffer) {
    const auto writer = last_writers_.find(buffer);
    auto& nodes = writer == last_writers_.end() ? unclaimed_nodes_[buffer] : result_.steps[writer->second].nodes;
    nodes.insert(nodes.end(), op.nodes.begin(), op.nodes.end());
  }

  void copy(const Op& op, Operand from, Operand to, const std::string& reason) {
    // No kernel but a product's reads FP8, so it moves as plain bytes.
    if (from.type == DataType::Float8E4M3) {
      from.type = to.type = DataType::UInt8;
      from.grid = to.grid = {};
    }
    const bool is_input = from.buffer < std::ssize(flow_.inputs);
    add_step({op.name,
              op.moves() ? op.nodes : std::vector<std::string>(),
              is_wide_integer(to.type) ? Operation(Integers{}) : Elementwise{},
              {from},
              {to}},
             {same_format(from, to) ? reason : conversion_reason(from, to, is_input)});
  }

  void place_concat(const Op& op) {
    const Operand& output = op.outputs[0];
    const Layout whole = layouts_[output.tensor] = homes_.at(output.tensor);
    for (std::size_t i = 0; const Layout& place : concat_parts(op, whole)) {
      const Operand& part = op.inputs[i++];
      const Layout source = layout_of(part);
      if (same_format(part, output) && same_place(source, place, part.shape)) continue;
      copy(op, at(part, source), at(with_shape(output, part.shape), place),
           op.inputs.size() == 1 ? formatted("puts '{}' in row-major order for the caller or a fallback", output.tensor)
                                 : formatted("'{}' cannot be written straight into the concatenation '{}'",
                                             model_name(part), model_name(output)));
    }
    credit(op, whole.buffer);
  }

  void place_view(const Op& op) {
    const Operand& input = op.inputs[0];
    const Operand& output = op.outputs[0];
    const Layout source = layout_of(input);
    const auto* select = std::get_if<Select>(&op.movement);
    const std::optional<Layout> view = select ? selected(source, *select) : reshaped(source, input.shape, output.shape);
    if (!view) return place_reordering(op, source);
    if (same_format(input, output)) {
      layouts_[output.tensor] = *view;
      viewed_[output.tensor] = viewed_.contains(input.tensor) ? viewed_.at(input.tensor) : at(input, source);
      return credit(op, view->buffer);
    }
    const Operand from = at(with_shape(input, output.shape), *view);
    copy(op, from, at(output, layouts_[output.tensor] = home_of(output, &from)), "");
  }

  /// A Reshape that strides cannot express copies in the shape of its input, or in one that has the axes of both.
  void place_reordering(const Op& op, const Layout& source) {
    const Operand& input = op.inputs[0];
    const Operand& output = op.outputs[0];
    // Rows stay rows, or a tensor of rank 4 would be taken for an image and transposed.
    const bool keeps_rows = !homes_.contains(output.tensor) && input.shape.back() != 1 && source.strides.back() == 1;
    Layout home = keeps_rows ? buffers_.add_natural(output, Need::Rows) : home_of(output, nullptr);
    Sizes shape = input.shape;
    if (!reshaped(home, output.shape, shape)) {
      const std::optional<Sizes> finer = common_factors(input.shape, output.shape);
      if (finer && reshaped(home, output.shape, *finer) && reshaped(source, input.shape, *finer)) {
        shape = *finer;
      } else {
        home = buffers_.add(output, dense_strides(output.shape));
      }
    }
    layouts_[output.tensor] = home;
    const auto view = [&](const Operand& x, const Layout& layout) {
      return at(with_shape(x, shape), shape == x.shape ? layout : reshaped(layout, x.shape, shape).value());
    };
    copy(op, view(input, source), view(output, home),
         formatted("reorders '{}', because no strides give it the shape {}", model_name(input),
                   shape_text(output.shape)));
  }

  /// Whether all of `wide` lies in the tensor of which its name is a view, so that it holds numbers.
  [[nodiscard]] bool is_all_written(const Operand& wide) const {
    const auto found = viewed_.find(wide.tensor);
    if (found == viewed_.end() || found->second.shape.size() != wide.shape.size()) return false;
    Operand whole = found->second;
    if (whole.shape[1] < wide.shape[1]) return false;
    whole.shape[1] = wide.shape[1];
    return whole.shape == wide.shape && same_place({whole.buffer, whole.offset, whole.strides},
                                                   {wide.buffer, wide.offset, wide.strides}, wide.shape);
  }

  /// Lets an INT8 or FP16 convolution whose input channels are offset or spaced out read all the channels around them,
  /// with weights of zero for the others, where that is cheaper than a copy.
  bool read_through_gaps(SizedStep& step, const Layout& layout) const {
    auto& convolution = std::get<Convolution>(step.operation);
    const Operand& input = step.inputs[0];
    const Size misalignment = layout.offset % (kVectorBytes / element_size(input.type));
    const bool is_half = input.type == DataType::Float16;
    if ((!is_8bit(input.type) && !is_half) || convolution.groups != 1 || convolution.planes || layout.strides[1] == 0 ||
        !is_fixed({layout.strides[1], misalignment})) {
      return false;
    }
    const std::int64_t stride = layout.strides[1].fixed();
    const std::int64_t lead = misalignment.fixed();
    Operand wide = input;
    wide.shape[1] = lead + (input.shape[1] - 1) * stride + 1;
    Layout place{layout.buffer, layout.offset - lead, layout.strides};
    place.strides[1] = 1;
    const Size extra = (wide.shape[1] - input.shape[1]) * convolution.weights.size() / input.shape[1];
    if (extra > kMultiplyAddsPerCopy * input.shape[1] || !buffers_.suits(place, wide, Need::Aligned)) return false;
    if (is_half && !is_all_written(at(wide, place))) return false;  // Zero times a stray NaN is not zero.
    convolution.weights = spaced_weights(convolution.weights, wide.shape[1].fixed(), lead, stride);
    convolution.weights_hash = hash_tensor(convolution.weights);
    step.inputs[0] = at(wide, place);
    return true;
  }

  void place_input(const Op& op, SizedStep& step, std::size_t i) {
    const Operand& input = op.inputs[i];
    const Need need = input_need(op, i);
    Layout layout = layout_of(input);
    if (!buffers_.suits(layout, input, need)) {
      if (need == Need::Aligned && read_through_gaps(step, layout)) return;
      const Layout source = std::exchange(layout, buffers_.add_natural(input, need));
      layouts_[input.tensor] = layout;
      copy(op, at(input, source), at(input, layout),
           formatted("puts the channels of '{}' last and aligns them", model_name(input)));
    }
    step.inputs[i] = at(input, layout);
  }

  /// The input whose order of axes a result should follow: the largest that is not a constant.
  [[nodiscard]] const Operand* leading_input(const SizedStep& step) const {
    const auto weight = [&](const Operand& input) {
      return flow_.is_constant(input) ? 0 : element_count(input.shape).typical();
    };
    const Operand& input = std::holds_alternative<Gather>(step.operation)
                               ? step.inputs[0]
                               : *std::ranges::max_element(step.inputs, {}, weight);
    return input.shape.size() == step.outputs[0].shape.size() ? &input : nullptr;
  }

  [[nodiscard]] std::string float_reason(const Op& op) const {
    if (std::holds_alternative<Convolution>(op.operation)) return op.reason;
    if (std::holds_alternative<Recurrence>(op.operation) || std::holds_alternative<PackedProduct>(op.operation))
      return "";
    const auto is_float_tensor = [&](const Operand& input) {
      return is_float(input.type) && !flow_.is_constant(input);
    };
    const auto input = std::ranges::find_if(op.inputs, is_float_tensor);
    return input == op.inputs.end() ? "" : formatted("its input '{}' is not quantized", model_name(*input));
  }

  void place_step(const Op& op) {
    SizedStep step = static_cast<const SizedStep&>(op);
    for (std::size_t i = 0; i < op.inputs.size(); ++i) place_input(op, step, i);
    const Operand* model = leading_input(step);
    for (Operand& output : step.outputs) output = at(output, layouts_[output.tensor] = home_of(output, model));
    for (auto* operands : {&step.inputs, &step.outputs}) {
      for (Operand& operand : *operands) {
        if (op.elementwise()) broadcast_to(operand, step.outputs[0].shape);
        const bool is_grid = std::holds_alternative<GridSample>(op.operation) && &operand == &step.inputs[1];
        if (output_need(op) == Need::Nothing || is_grid) continue;
        operand.strides =
            (needs_rows(output_need(op)) ? regular_row_strides : regular_image_strides)(operand.shape, operand.strides);
      }
    }
    const auto* convolution = std::get_if<Convolution>(&op.operation);
    add_step(std::move(step), {float_reason(op), convolution ? convolution->weights.size() : 0}, op.refit);
  }

  const Flow& flow_;
  Buffers buffers_;
  std::unordered_map<std::string, Layout> homes_;
  std::unordered_map<std::string, Layout> layouts_;
  std::unordered_map<std::string, Operand> viewed_;     ///< For each view, the tensor that was written there.
  std::unordered_map<std::string, int> dense_buffers_;  ///< Of inputs and constants.
  std::unordered_map<int, std::size_t> last_writers_;   ///< By buffer.
  std::unordered_map<int, std::vector<std::string>> unclaimed_nodes_;
  PlacedProgram result_;
};

}  // namespace

PlacedProgram place(Flow flow) {
  const FlowIndex index(flow);
  std::erase_if(flow.recipes, [&](const auto& entry) {
    return index.uses(entry.first).empty() && std::ranges::count(flow.premises, entry.first, &Premise::tensor) == 0;
  });
  for (const auto& [tensor, recipe] : flow.recipes) {
    for (const FlowIndex::Use& use : index.uses(tensor) | std::views::take(1))
      flow.inputs.push_back(flow.ops[use.op].inputs[use.input]);
  }
  PlacedProgram placed = Placer(flow).run();
  placed.inputs = std::move(flow.inputs);
  placed.outputs = std::move(flow.outputs);
  placed.recipes = std::move(flow.recipes);
  placed.premises = std::move(flow.premises);
  return placed;
}

}  // namespace octile::compiler
