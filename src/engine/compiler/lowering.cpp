#include "engine/compiler/lowering.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/fp16_verdicts.h"
#include "graph/token_rounding.h"

namespace octile::compiler {
namespace {

bool is_engine_float(DataType type) { return type == DataType::Float32 || type == DataType::Float16; }

/// A recurrent layer may omit its first outputs.
const std::string& first_output(const Node& node) {
  const auto named = std::ranges::find_if_not(node.outputs, &std::string::empty);
  return named == node.outputs.end() ? node.name : *named;
}

}  // namespace

Lowering::Lowering(const Model& model, const GeneralModel& whole, FloatPrecision precision, bool is_exact,
                   const Backend& backend, WeightCache& weight_cache)
    : model_(model),
      graph_(model.graph),
      whole_(whole),
      index_(graph_),
      precision_(precision),
      is_exact_(is_exact),
      backend_(backend),
      weight_cache_(weight_cache) {
  flow_.sample = whole.sample;
  for (const TensorSpec& input : graph_.inputs) {
    if (!whole.varying.contains(input.name)) flow_.inputs.push_back(boundary_operand(input));
  }
  for (const TensorSpec& output : graph_.outputs) flow_.outputs.push_back(boundary_operand(output));
  for (const Operand& input : flow_.inputs) flow_.take_name(input.tensor);
  for (const Operand& output : flow_.outputs) flow_.take_name(output.tensor);
}

void Lowering::begin(const Node& node) {
  for (const std::string& input : node.inputs) {
    // Even an input that the rule ignores becomes a buffer of the program.
    if (!input.empty() && !graph_.constant(input) && !whole_.varying.contains(input))
      static_cast<void>(static_spec(input));
  }
  node_ = &node;
  first_op_ = flow_.ops.size();
  nodes_ = claim_nodes(node.inputs);
  nodes_.push_back(node.name);
  nodes_.insert(nodes_.end(), node.absorbed.begin(), node.absorbed.end());
  flow_.attribute_to(node.name, nodes_, first_output(node));
}

Flow Lowering::finish() {
  for (Operand output : flow_.outputs) {
    flow_.attribute_to(output.tensor, claim_nodes({output.tensor}), output.tensor);
    const Operand value = operand_of(output.tensor);
    if (is_8bit(output.type)) output.grid = value.grid;
    flow_.move(Concat{}, {value}, output);
  }
  return std::move(flow_);
}

Operand Lowering::stored(std::size_t input) {
  const SizedSpec& spec = static_spec(input_name(input));
  require(is_engine_float(spec.type) || is_8bit(spec.type) || is_wide_integer(spec.type) || spec.type == DataType::Bool,
          "the engine has no {} kernels", type_name(spec.type));
  return operand_of(spec.name);
}

Operand Lowering::number(std::size_t input) {
  Operand operand = stored(input);
  if (!is_real(input)) operand.grid = {};
  if (!is_wide_integer(operand.type)) return operand;
  if (!graph_.constant(input_name(input)) && !varying(input)) return flow_.activate(operand, {}, DataType::Float32);
  return derived(input, operand.shape, {},
                 [](const Tensor& value, const Shape&) { return cast(value, DataType::Float32); });
}

Operand Lowering::real(std::size_t input) {
  Operand operand = stored(input);
  require(is_real(input), "the engine has no kernels for arithmetic on plain integers");
  return operand;
}

bool Lowering::is_real(std::size_t input) const { return is_engine_float(input_type(input)); }

Operand Lowering::integer(std::size_t input) {
  const DataType type = input_type(input);
  require(is_wide_integer(type) || type == DataType::Bool, "the engine has no kernels for arithmetic on {}",
          type_name(type));
  return stored(input);
}

Operand Lowering::indices(std::size_t input) {
  require(is_wide_integer(input_type(input)), "its indices are {}", type_name(input_type(input)));
  const Size count = element_count(input_shape(input));
  if (!graph_.constant(input_name(input)) && !varying(input)) return flow_.reshape(stored(input), {count});
  return derived(input, {count}, {}, [](const Tensor& value, const Shape&) { return value.reshaped({value.size()}); });
}

const Tensor& Lowering::constant(std::size_t input) const {
  if (const VaryingConstant* open = varying(input)) throw MustBeFixed{open->elements.value_or(Sizes())};
  const Tensor* value = graph_.constant(input_name(input));
  require(value != nullptr, "its input '{}' is not a constant", input_name(input));
  return *value;
}

Sizes Lowering::sizes(std::size_t input) const {
  const VaryingConstant* open = varying(input);
  return open && open->elements ? *open->elements : sizes_of(to_integers(constant(input)));
}

const VaryingConstant* Lowering::varying(std::size_t input) const {
  const auto found = whole_.varying.find(input_name(input));
  return found == whole_.varying.end() ? nullptr : &found->second;
}

Operand Lowering::derived(std::size_t input, const Sizes& shape, const Sizes& sizes,
                          const std::function<Tensor(const Tensor&, const Shape&)>& make) {
  require_constant(input);
  return derived_from(input_name(input), shape, sizes, make);
}

Operand Lowering::derived_from(const std::string& tensor, const Sizes& shape, const Sizes& sizes,
                               const std::function<Tensor(const Tensor&, const Shape&)>& make) {
  if (const Tensor* value = graph_.constant(tensor))
    return flow_.computed(shape, sizes, [make, value = *value](const Shape& numbers) { return make(value, numbers); });
  const auto remake = [=](const Tensor& source, Variables variables) {
    return make(source, shape_at(sizes, variables));
  };
  Tensor sample = remake(whole_.varying.at(tensor).sample, flow_.sample);
  return flow_.add_recipe({tensor, remake, std::move(sample)}, shape);
}

std::optional<StoredConstant> Lowering::weights(std::size_t input) const {
  return find_constant(graph_, index_, input_name(input));
}

const SizedSpec& Lowering::output(std::size_t index) const {
  require(index < node_->outputs.size(), "it lacks an output");
  return static_spec(node_->outputs[index]);
}

std::optional<Operand> Lowering::before_token_rounding(std::size_t input) {
  const std::string source = token_rounding_source(graph_, index_, input_name(input));
  return source.empty() ? std::nullopt : std::optional(converted(operand_of(source), float_type()));
}

bool Lowering::is_read(std::size_t output) const {
  if (output >= node_->outputs.size() || node_->outputs[output].empty()) return false;
  return index_.is_output(node_->outputs[output]) || !index_.consumers(node_->outputs[output]).empty();
}

DataType Lowering::float_type() const {
  if (node_->is("MatMulInteger")) return DataType::Float32;
  const DataType declared = static_spec(first_output(*node_)).type;
  require(is_engine_float(declared), "the engine has no {} kernels", type_name(declared));
  if (precision_ == FloatPrecision::Auto) return declared;
  return precision_ == FloatPrecision::Fp16 ? DataType::Float16 : DataType::Float32;
}

Operand Lowering::converted(const Operand& x, DataType type, Grid grid) {
  if (x.type == type && x.grid == grid) return x;
  Operand& result = conversions_[{x.tensor, x.grid.scale, x.grid.zero_point, type, grid.scale, grid.zero_point}];
  if (result.tensor.empty()) result = flow_.move(Reshape{}, {x}, {.type = type, .shape = x.shape, .grid = grid});
  return result;
}

void Lowering::define(const Operand& result, std::size_t index) {
  const SizedSpec& spec = output(index);
  require(result.shape == spec.shape, "its output should be {} but is declared as {}", shape_text(result.shape),
          shape_text(spec.shape));
  for (const Op& op : std::span(flow_.ops).subspan(first_op_)) {
    if (op.moves() && op.outputs[0].type == DataType::Float32 && is_large(op.inputs[0])) mark_large(op.outputs[0]);
  }
  const bool made_ops = flow_.ops.size() > first_op_;
  values_[spec.name] = {result, made_ops ? std::vector<std::string>() : nodes_};
}

bool Lowering::define_lazily() {
  if (!is_engine_float(output().type) || !find_constant(graph_, index_, output().name)) return false;
  values_[output().name].unclaimed_nodes = nodes_;
  return true;
}

bool Lowering::exceeds_half(const Operand& x) const {
  constexpr float kLargestHalf = 65504;
  return std::abs(flow_.scalar_value(x).value_or(0)) > kLargestHalf;
}

bool Lowering::is_only_cast_to_float() const {
  const int reader = index_.sole_consumer(node_->outputs.at(0));
  return reader >= 0 && graph_.nodes[reader].is("Cast") &&
         graph_.nodes[reader].integer("to", 0) == static_cast<int>(DataType::Float32);
}

bool Lowering::is_only_dequantized() const {
  const auto dequantizes = [&](int reader) { return graph_.nodes[reader].is("DequantizeLinear"); };
  return !index_.is_output(output().name) && std::ranges::all_of(index_.consumers(output().name), dequantizes);
}

bool Lowering::fits_halves(std::size_t input) const {
  return !backend_.uses_host_memory() && !is_exact_ && allows_fp16_storage(whole_.model, input_name(input));
}

const std::string& Lowering::input_name(std::size_t input) const {
  require(node_->has_input(input), "it lacks input {}", input + 1);
  return node_->inputs[input];
}

std::optional<Sizes> Lowering::shape_of(const std::string& tensor) const {
  if (const Sizes* shape = whole_.shapes.find(tensor)) return *shape;
  const TensorSpec* spec = graph_.spec(tensor);
  return spec && is_static(*spec) ? std::optional(sizes_of(spec->shape)) : std::nullopt;
}

const SizedSpec& Lowering::static_spec(const std::string& tensor) const {
  if (const SizedSpec* known = specs_.find(tensor)) return *known;
  std::optional<Sizes> shape = shape_of(tensor);
  if (!shape) throw Unsupported{formatted("the shape of '{}' is not known before the model runs", tensor)};
  require(std::ranges::count(*shape, 0) == 0, "'{}' is empty", tensor);
  require(shape->size() <= kMaxRank, "'{}' has more than {} dimensions", tensor, kMaxRank);
  return specs_[tensor] = {tensor, graph_.spec(tensor)->type, *std::move(shape)};
}

Operand Lowering::boundary_operand(const TensorSpec& spec) const {
  return {.tensor = spec.name,
          .type = spec.type == DataType::Bool ? DataType::UInt8 : spec.type,
          .shape = shape_of(spec.name).value_or(Sizes())};
}

Operand Lowering::operand_of(const std::string& tensor) {
  Operand& operand = values_[tensor].operand;
  if (operand.tensor.empty()) operand = first_operand_of(tensor);
  return operand;
}

/// For a tensor that no op writes.
Operand Lowering::first_operand_of(const std::string& tensor) {
  if (const std::optional<StoredConstant> constant = find_constant(graph_, index_, tensor)) {
    if (constant->stored.type() == DataType::Bool) return flow_.constant(cast(constant->stored, DataType::UInt8));
    if (!is_float(constant->stored.type()) && !constant->is_quantized()) return flow_.constant(constant->stored);
    if (is_8bit(constant->stored.type()) && constant->scales.size() == 1 && constant->scales[0] > 0) {
      return flow_.constant(constant->stored, {constant->scales[0], static_cast<int>(constant->zero_points[0])});
    }
    return flow_.constant(dequantized(*constant));
  }
  const SizedSpec& spec = static_spec(tensor);
  if (whole_.varying.contains(tensor)) {
    const DataType type = spec.type == DataType::Bool ? DataType::UInt8
                          : is_float(spec.type)       ? DataType::Float32
                                                      : spec.type;
    return derived_from(tensor, spec.shape, {},
                        [type](const Tensor& value, const Shape&) { return cast(value, type); });
  }
  const Operand input = boundary_operand(*graph_.spec(tensor));
  const bool widen = input.type == DataType::Float16 && precision_ == FloatPrecision::Fp32;
  return widen ? converted(input, DataType::Float32) : input;
}

std::vector<std::string> Lowering::claim_nodes(const std::vector<std::string>& tensors) {
  std::vector<std::string> nodes;
  for (const std::string& tensor : tensors) {
    if (values_.find(tensor))
      std::ranges::move(std::exchange(values_[tensor].unclaimed_nodes, {}), std::back_inserter(nodes));
  }
  return nodes;
}

int checked_axis(std::int64_t axis, std::size_t rank) {
  const auto count = static_cast<std::int64_t>(rank);
  require(axis >= -count && axis < count, "its axis {} is out of range", axis);
  return static_cast<int>(axis < 0 ? axis + count : axis);
}

}  // namespace octile::compiler
