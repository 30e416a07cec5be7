#include "engine/compiler/flow.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/tensors.h"

namespace octile::compiler {
namespace {

/// Comes before the number that makes a name unique.
constexpr const char* kCopyMark = "##";

/// The N x C x H x W shape of a convolution's operand.
Sizes image_shape(const Op& convolution, const Sizes& shape) {
  if (convolution.form.matrix) return {element_count(shape) / shape.back(), shape.back(), 1, 1};
  if (shape.size() == 5) return {shape[0] * shape[2], shape[1], shape[3], shape[4]};
  return shape.size() == 3 ? Sizes{shape[0], shape[1], 1, shape[2]} : shape;
}

}  // namespace

const Activation* Op::lone_activation() const {
  const Elementwise* step = elementwise();
  return step && step->op == Elementwise::Op::Copy ? &step->activation : nullptr;
}

std::string Flow::take_name(const std::string& wanted) {
  std::string name = wanted;
  for (std::size_t number = names_.size(); !names_.insert(name); ++number) {
    name = wanted + kCopyMark + std::to_string(number);
  }
  return name;
}

void Flow::attribute_to(std::string name, std::vector<std::string> nodes, std::string tensor) {
  op_name_ = std::move(name);
  op_nodes_ = std::move(nodes);
  tensor_name_ = std::move(tensor);
}

Operand Flow::add(Operation operation, std::vector<Operand> operands, Operand result) {
  if (result.tensor.empty()) result.tensor = take_name(tensor_name_);
  ops.push_back({SizedStep{op_name_, op_nodes_, std::move(operation), std::move(operands), {result}}});
  return result;
}

Operand Flow::add_fitted(Operation operation, const Sizes& sizes, Refit refit, std::vector<Operand> operands,
                         Operand result) {
  refit(operation, sample);
  result = add(std::move(operation), std::move(operands), std::move(result));
  if (!is_fixed(sizes)) ops.back().refit = std::move(refit);
  return result;
}

Operand Flow::move(Movement movement, std::vector<Operand> operands, Operand result) {
  result = add(Elementwise{}, std::move(operands), std::move(result));
  ops.back().movement = std::move(movement);
  return result;
}

Operand Flow::reshape(const Operand& x, const Sizes& shape) {
  return shape == x.shape ? x : move(Reshape{}, {x}, like(x, shape));
}

Operand Flow::permute(const Operand& x, const std::vector<int>& order) {
  Sizes shape;
  for (const int axis : order) shape.push_back(x.shape[axis]);
  return move(Select{order, Sizes(order.size(), 1), Sizes(order.size(), 0)}, {x}, like(x, shape));
}

Operand Flow::slice(const Operand& x, const Sizes& starts, const Sizes& steps, const Sizes& shape) {
  if (shape == x.shape) return x;
  std::vector<int> axes(shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  return move(Select{axes, steps, starts}, {x}, like(x, shape));
}

Operand Flow::broadcast(const Operand& x, const Sizes& shape) {
  if (shape == x.shape) return x;
  const Select select{broadcast_axes(x.shape, shape), Sizes(shape.size(), 1), Sizes(x.shape.size(), 0)};
  return move(select, {x}, like(x, shape));
}

Operand Flow::activate(const Operand& x, Activation activation, DataType type) {
  return add(Elementwise{.activation = std::move(activation)}, {x}, {.type = type, .shape = x.shape});
}

Operand Flow::combine(Elementwise::Op op, const Operand& a, const Operand& b, DataType type) {
  return add(Elementwise{.op = op}, {a, b}, {.type = type, .shape = broadcast_shape(a.shape, b.shape).value()});
}

Operand Flow::integers(Integers::Op op, std::vector<Operand> operands, DataType type) {
  Sizes shape;
  for (const Operand& x : operands) shape = broadcast_shape(shape, x.shape).value();
  for (Operand& x : operands) x = broadcast(x, shape);
  return add(Integers{op}, std::move(operands), {.type = type, .shape = shape});
}

Operand Flow::leak(const Operand& x, const Operand& slopes, DataType type) {
  using enum Elementwise::Op;
  const auto known = values(slopes);
  if (known && std::ranges::max(*known) <= 1) return combine(Max, x, combine(Mul, x, slopes, type), type);
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const Operand below = combine(Mul, activate(x, {Activation::Kind::Clip, -kInfinity, 0}, type), slopes, type);
  return combine(Add, activate(x, {Activation::Kind::Clip, 0, kInfinity}, type), below, type);
}

Operand Flow::negate(const Operand& x) { return combine(Elementwise::Op::Equal, x, scalar(0), DataType::UInt8); }

Operand Flow::choose(const Operand& condition, const Operand& chosen, const Operand& otherwise, DataType type) {
  using enum Elementwise::Op;
  if (scalar_value(otherwise) == 0 && otherwise.shape.size() <= condition.shape.size()) {
    return combine(Keep, chosen, condition, type);
  }
  Operand rest = combine(Keep, otherwise, negate(condition), type);
  if (scalar_value(chosen) == 0 && chosen.shape.size() <= rest.shape.size()) return rest;
  return combine(Add, combine(Keep, chosen, condition, type), rest, type);
}

Operand Flow::constant(Tensor value, Grid grid) {
  Operand operand{
      .tensor = take_name("constant"), .type = value.type(), .shape = sizes_of(value.shape()), .grid = grid};
  constants.emplace(operand.tensor, std::move(value));
  return operand;
}

Operand Flow::computed(const Sizes& shape, const Sizes& sizes, const std::function<Tensor(const Shape&)>& make) {
  Tensor value = make(sample_shape(sizes));
  if (is_fixed(shape) && is_fixed(sizes)) return constant(std::move(value));
  const auto remake = [=](const Tensor& /*source*/, Variables variables) { return make(shape_at(sizes, variables)); };
  return add_recipe({"", remake, std::move(value)}, shape);
}

Operand Flow::add_recipe(Recipe recipe, const Sizes& shape) {
  // The ops' name makes it unique among the parts of a model too.
  Operand operand{.tensor = take_name(op_name_ + kCopyMark + "sizes"), .type = recipe.sample.type(), .shape = shape};
  recipes.emplace(operand.tensor, std::move(recipe));
  return operand;
}

bool Flow::is_constant_that(const Operand& x, const decltype(Premise::holds)& test) {
  if (const auto numbers = values(x)) return test(*numbers, sample_shape(x.shape));
  const auto recipe = recipes.find(x.tensor);
  if (recipe == recipes.end() || x.grid != Grid{}) return false;
  const bool passes = test(to_floats(recipe->second.sample), recipe->second.sample.shape());
  if (passes) premises.push_back({x.tensor, test});
  return passes;
}

std::optional<std::vector<float>> Flow::values(const Operand& operand) const {
  const auto found = constants.find(operand.tensor);
  if (found == constants.end()) return std::nullopt;
  std::vector<float> numbers = to_floats(found->second);
  for (float& number : numbers) number = operand.grid.scale * (number - static_cast<float>(operand.grid.zero_point));
  return numbers;
}

std::optional<float> Flow::scalar_value(const Operand& operand) const {
  const auto numbers = element_count(operand.shape) == 1 ? values(operand) : std::nullopt;
  return numbers ? std::optional(numbers->front()) : std::nullopt;
}

const Op* Flow::recent_writer(const Operand& x) const {
  const auto writer =
      std::find_if(ops.rbegin(), ops.rend(), [&](const Op& op) { return op.outputs[0].tensor == x.tensor; });
  return writer == ops.rend() ? nullptr : &*writer;
}

void Flow::drop_removed_ops() {
  std::erase_if(ops, [](const Op& op) { return op.removed(); });
}

FlowIndex::FlowIndex(const Flow& flow) {
  std::vector<std::pair<int, int>> writes;
  std::vector<std::pair<int, Use>> reads;
  for (int position = 0; const Op& op : flow.ops) {
    for (int input = 0; input < std::ssize(op.inputs); ++input) {
      reads.emplace_back(tensors_.add(op.inputs[input].tensor), Use{position, input});
    }
    for (const Operand& output : op.outputs) writes.emplace_back(tensors_.add(output.tensor), position);
    ++position;
  }
  writers_ = {tensors_.size(), writes};
  uses_ = {tensors_.size(), reads};
}

int FlowIndex::writer(const std::string& tensor) const {
  const std::span<const int> positions = writers_[tensors_.find(tensor)];
  return positions.empty() ? -1 : positions.back();
}

std::string model_name(const Operand& x) { return x.tensor.substr(0, x.tensor.find(kCopyMark)); }

std::optional<Sizes> broadcast_shape(const Sizes& a, const Sizes& b) {
  if (a.size() < b.size()) return broadcast_shape(b, a);
  Sizes shape = a;
  for (std::size_t axis = a.size() - b.size(); const Size& length : b) {
    if (shape[axis] == 1) shape[axis] = length;
    if (length != 1 && length != shape[axis]) return std::nullopt;
    ++axis;
  }
  return shape;
}

std::vector<int> broadcast_axes(const Sizes& from, const Sizes& to) {
  std::vector<int> axes;
  for (int axis = static_cast<int>(from.size() - to.size()); axis < std::ssize(from); ++axis)
    axes.push_back(axis >= 0 && from[axis] != 1 ? axis : -1);
  return axes;
}

int channel_axis(const Op& convolution) {
  return convolution.form.matrix ? static_cast<int>(convolution.outputs[0].shape.size()) - 1 : 1;
}

std::optional<std::vector<float>> channel_values(const Flow& flow, const Operand& operand, const Sizes& shape,
                                                 int axis) {
  const Size count = element_count(operand.shape);
  const std::int64_t own_axis = axis - (std::ssize(shape) - std::ssize(operand.shape));
  if (operand.shape.size() > shape.size() || !shape[axis].is_fixed()) return std::nullopt;
  if (count != 1 && (count != shape[axis] || own_axis < 0 || operand.shape[own_axis] != count)) return std::nullopt;
  std::optional<std::vector<float>> values = flow.values(operand);
  if (values) values->resize(shape[axis].fixed(), float{values->front()});
  return values;
}

std::vector<float> spread_over_blocks(const Op& convolution, const std::vector<float>& values) {
  const std::int64_t group_size = std::ssize(values) / std::get<Convolution>(convolution.operation).groups;
  std::vector<float> spread;
  for (auto group = values.begin(); group != values.end(); group += group_size) {
    for (int i = 0; i < convolution.form.block_size(); ++i) spread.insert(spread.end(), group, group + group_size);
  }
  return spread;
}

SizedStep as_sized_step(const Op& op) {
  SizedStep step = static_cast<const SizedStep&>(op);
  if (op.moves()) step.inputs.resize(1);
  if (std::holds_alternative<Elementwise>(step.operation)) {
    if (step.outputs[0].shape.empty()) step.outputs[0].shape = {1};
    for (Operand& input : step.inputs) input.shape = step.outputs[0].shape;
  } else if (op.works_on_rows()) {
    for (auto* operands : {&step.inputs, &step.outputs}) {
      for (Operand& x : *operands) x.shape = {element_count(x.shape) / x.shape.back(), x.shape.back()};
    }
  } else if (const auto* convolution = std::get_if<Convolution>(&step.operation)) {
    if (convolution->row_grids && is_float(op.inputs[0].type)) {
      step.inputs.emplace_back();
      std::tie(step.inputs.front(), step.inputs.back()) = rounded_rows_like(op.inputs[0]);
    }
    for (Operand& input : step.inputs) input.shape = image_shape(op, input.shape);
    for (Operand& output : step.outputs) {
      if (output.shape.size() == 5 && !op.form.matrix)
        output.shape[2] = ceil_div(output.shape[2] + op.form.crop[0], op.form.block[0]);
      output.shape = image_shape(op, output.shape);
      output.shape[1] *= op.form.block_size();
      for (const int i : {1, 2})
        output.shape[1 + i] = ceil_div(output.shape[1 + i] + op.form.crop[i], op.form.block[i]);
    }
  }
  return step;
}

Step at_sample(SizedStep step) {
  const auto sampled = [](std::vector<Operand>& operands) {
    std::vector<octile::Operand> numbers;
    numbers.reserve(operands.size());
    for (Operand& x : operands) {
      numbers.push_back({std::move(x.tensor), x.type, sample_shape(x.shape), x.grid, x.buffer, x.offset.sample(),
                         sample_shape(x.strides), x.owns_gaps});
    }
    return numbers;
  };
  return {std::move(step.name), std::move(step.nodes), std::move(step.operation),
          sampled(step.inputs), sampled(step.outputs), std::move(step.gains)};
}

}  // namespace octile::compiler
