// Rewrites of the matrix products that transformers have.

#include <algorithm>
#include <cstring>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/compiler/passes.h"
#include "engine/compiler/rewriter.h"

namespace octile::compiler {
namespace {

/// Smaller windows are served by the kernels for images.
constexpr int kLeastPatchSide = 8;

/// A product with constant weights that has one input and one output.
bool is_projection(const Op& op) { return op.form.matrix && op.inputs.size() == 1 && op.outputs.size() == 1; }

/// The same for a convolution too, if each of its filters reads all the channels of an image that is not narrow.
bool is_dense_layer(const Op& op) {
  const auto* convolution = std::get_if<Convolution>(&op.operation);
  return convolution && op.inputs.size() == 1 && op.outputs.size() == 1 && convolution->groups == 1 &&
         !convolution->gate && !op.refit && op.form.block_size() == 1 && convolution->weights.shape()[1] > 4 &&
         (op.form.matrix || op.inputs[0].shape.size() < 5);
}

Activation::Kind activation_kind(const Op& op) { return std::get<Convolution>(op.operation).activation.kind; }

/// Whether two convolutions differ only in their filters and what they do with their sums.
bool read_alike(const Op& a, const Op& b) {
  const auto& first = std::get<Convolution>(a.operation);
  const auto& second = std::get<Convolution>(b.operation);
  return same_value(a.inputs[0], b.inputs[0]) && a.form.matrix == b.form.matrix && first.window == second.window &&
         first.input_step == second.input_step && first.row_grids == second.row_grids;
}

bool can_merge(const Op& a, const Op& b) {
  const auto rows = [](const Op& op) { return Sizes(op.outputs[0].shape.begin(), op.outputs[0].shape.end() - 1); };
  return read_alike(a, b) && same_format(a.outputs[0], b.outputs[0]) && rows(a) == rows(b) &&
         activation_kind(a) == Activation::Kind::None && activation_kind(b) == Activation::Kind::None;
}

/// One convolution whose filters are those of `parts`, in that order.
Op merged(const std::vector<Op>& parts, WeightCache& cache) {
  Op op = parts[0];
  auto& whole = std::get<Convolution>(op.operation);
  Shape shape = whole.weights.shape();
  std::vector<Tensor> sources{whole.weights};
  for (const Op& part : std::span(parts).subspan(1)) {
    const auto& convolution = std::get<Convolution>(part.operation);
    sources.push_back(convolution.weights);
    shape[0] += convolution.weights.shape()[0];
    std::ranges::copy(convolution.weight_scales, std::back_inserter(whole.weight_scales));
    std::ranges::copy(convolution.bias, std::back_inserter(whole.bias));
  }
  whole.weights = cache.derive(op.name + " merged", sources, [&] {
    Tensor joined(sources[0].type(), shape);
    for (auto* next = static_cast<std::byte*>(joined.data()); const Tensor& weights : sources) {
      std::memcpy(next, weights.data(), weights.byte_size());
      next += weights.byte_size();
    }
    return joined;
  });
  op.outputs[0].shape[channel_axis(op)] = shape[0];
  return op;
}

/// One of the two halves of a layer's channels, and what lies between that layer and the reader of the half.
struct Half {
  const Op* layer = nullptr;  ///< Null if it is no such half.
  std::int64_t index = 0;
  std::vector<const Op*> functions;  ///< Conversions and activations, the last first.
};

/// The half of the channels that `op` selects, if it keeps all else.
std::optional<std::int64_t> selected_half(const Op& op, int axis) {
  const auto& select = std::get<Select>(op.movement);
  Sizes shape = op.outputs[0].shape;
  if (shape.size() != op.inputs[0].shape.size() || !same_format(op.inputs[0], op.outputs[0])) return std::nullopt;
  const Size channels = std::exchange(shape[axis], 2 * shape[axis]);
  for (int i = 0; i < std::ssize(shape); ++i) {
    if (select.axes[i] != i || select.steps[i] != 1) return std::nullopt;
  }
  const bool is_half = shape == op.inputs[0].shape && (select.starts[axis] == 0 || select.starts[axis] == channels);
  return is_half ? std::optional(select.starts[axis] == 0 ? 0 : 1) : std::nullopt;
}

Half half_behind(const Rewriter& rewriter, const Operand& x) {
  constexpr std::size_t kMostFunctions = 4;
  Half half;
  const Op* slice = nullptr;
  const Op* op = rewriter.writer(x);
  for (; op && half.functions.size() <= kMostFunctions; op = rewriter.writer(op->inputs[0])) {
    if (!slice && std::holds_alternative<Select>(op->movement)) {
      slice = op;
    } else if (is_conversion(*op) || op->lone_activation()) {
      half.functions.push_back(op);
    } else {
      break;
    }
  }
  if (!slice || !op || !is_dense_layer(*op)) return {};
  const std::optional<std::int64_t> index = selected_half(*slice, channel_axis(*op));
  return index ? Half{op, *index, std::move(half.functions)} : Half{};
}

/// Adds a layer for that half alone, and its functions.
Operand add_half(Flow& flow, const Half& half, WeightCache& cache) {
  Op op = *half.layer;
  auto& convolution = std::get<Convolution>(op.operation);
  Shape shape = convolution.weights.shape();
  shape[0] /= 2;
  convolution.weights = cache.derive(formatted("{} half {}", op.name, half.index), {convolution.weights}, [&] {
    const std::size_t size = convolution.weights.byte_size() / 2;
    return Tensor::copy_of(
        convolution.weights.type(), shape,
        std::span(static_cast<const std::byte*>(convolution.weights.data()) + half.index * size, size));
  });
  for (std::vector<float>* values : {&convolution.weight_scales, &convolution.bias})
    *values = std::vector(values->begin() + half.index * shape[0], values->begin() + (half.index + 1) * shape[0]);
  Sizes sizes = op.outputs[0].shape;
  sizes[channel_axis(op)] = shape[0];
  flow.attribute_to(half.layer->name, {}, op.outputs[0].tensor);
  Operand x = add_like(flow, std::move(op), sizes);
  for (const Op* function : std::views::reverse(half.functions)) {
    x.grid = function->inputs[0].grid;
    flow.attribute_to(function->name, {}, function->outputs[0].tensor);
    x = flow.add(function->operation, {x}, like(function->outputs[0], sizes));
    flow.ops.back().movement = function->movement;
  }
  return x;
}

/// Projections of one tensor that feed one Attention.
struct Siblings {
  std::vector<Op> parts;
  std::optional<Operand> whole;  ///< Their merged result, once it is in the flow.
};

std::vector<Siblings> find_siblings(const Flow& flow) {
  const FlowIndex index(flow);
  std::unordered_set<int> taken;
  std::vector<Siblings> all;
  for (const Op& attention : flow.ops) {
    if (!std::holds_alternative<Attention>(attention.operation)) continue;
    const std::ptrdiff_t first = std::ssize(all);
    for (const Operand& input : std::span(attention.inputs).first(3)) {
      int writer = index.writer(input.tensor);
      while (writer >= 0 && (flow.ops[writer].moves() || flow.ops[writer].elementwise())) {
        // Of rotary positions' operands, the heads are the largest.
        const auto elements = [](const Operand& x) { return element_count(x.shape).typical(); };
        writer = index.writer(std::ranges::max_element(flow.ops[writer].inputs, {}, elements)->tensor);
      }
      if (writer < 0 || !is_projection(flow.ops[writer]) || flow.ops[writer].works_on_rows() ||
          !taken.insert(writer).second)
        continue;
      const Op& op = flow.ops[writer];
      const auto group =
          std::find_if(all.begin() + first, all.end(), [&](const Siblings& s) { return can_merge(s.parts[0], op); });
      (group == all.end() ? all.emplace_back() : *group).parts.push_back(op);
    }
  }
  std::erase_if(all, [](const Siblings& siblings) { return siblings.parts.size() < 2; });
  return all;
}

bool is_patch_embedding(const Op& op) {
  const auto* convolution = std::get_if<Convolution>(&op.operation);
  if (!convolution || op.form.matrix || op.form.block_size() > 1 || op.inputs[0].shape.size() != 4) return false;
  const auto& [kernel, stride, dilation, pad] = convolution->window;
  const auto tiles = [&](int i) {
    return kernel[i] >= kLeastPatchSide && stride[i] == kernel[i] && dilation[i] == 1 && pad[i] == 0 &&
           op.outputs[0].shape[2 + i] * kernel[i] == op.inputs[0].shape[2 + i];
  };
  return !op.refit && is_narrow(op) && tiles(0) && tiles(1);
}

}  // namespace

void absorb_reshapes(Flow& flow) {
  Rewriter::run(flow, [&](const Rewriter& rewriter, const Op& op) -> std::optional<Operand> {
    const Operand& x = op.inputs[0];
    const Operand& result = op.outputs[0];
    const Op* writer = std::holds_alternative<Reshape>(op.movement) ? rewriter.private_writer(x) : nullptr;
    if (!writer || !is_projection(*writer) || !same_format(x, result) || result.shape.empty() ||
        result.shape.back() != x.shape.back()) {
      return std::nullopt;
    }
    flow.attribute_to(writer->name, {}, result.tensor);
    return add_like(flow, *writer, result.shape);
  });
}

void merge_projections(Flow& flow, const Backend& backend, WeightCache& cache) {
  std::vector<Siblings> all = find_siblings(flow);
  std::unordered_map<std::string, std::pair<Siblings*, Size>> first_channels;
  for (Siblings& siblings : all) {
    for (Size first = 0; const Op& part : siblings.parts) {
      first_channels[part.outputs[0].tensor] = {&siblings, first};
      first += part.outputs[0].shape.back();
    }
  }
  Rewriter::run(flow, [&](const Rewriter& /*rewriter*/, const Op& op) -> std::optional<Operand> {
    const auto found = first_channels.find(op.outputs[0].tensor);
    if (found == first_channels.end()) return std::nullopt;
    const auto [siblings, first] = found->second;
    if (!siblings->whole) {
      const Op whole = merged(siblings->parts, cache);
      if (backend.refusal(as_step(whole))) return std::nullopt;
      siblings->whole = add_like(flow, whole, whole.outputs[0].shape);
    }
    const Sizes& shape = op.outputs[0].shape;
    Sizes starts(shape.size(), 0);
    starts.back() = first;
    return flow.slice(*siblings->whole, starts, Sizes(shape.size(), 1), shape);
  });
}

void split_gates(Flow& flow, WeightCache& cache) {
  Rewriter::run(flow, [&](const Rewriter& rewriter, const Op& op) -> std::optional<Operand> {
    if (!is_arithmetic(op, Elementwise::Op::Mul)) return std::nullopt;
    const std::array halves{half_behind(rewriter, op.inputs[0]), half_behind(rewriter, op.inputs[1])};
    if (!halves[0].layer || halves[0].layer != halves[1].layer || halves[0].index == halves[1].index)
      return std::nullopt;
    Op product = op;
    for (const int side : {0, 1}) product.inputs[side].tensor = add_half(flow, halves[side], cache).tensor;
    flow.attribute_to(op.name, {}, op.outputs[0].tensor);
    return add_like(flow, std::move(product), op.outputs[0].shape);
  });
}

void merge_gates(Flow& flow, const Backend& backend, WeightCache& cache) {
  Rewriter::run(flow, [&](const Rewriter& rewriter, const Op& op) -> std::optional<Operand> {
    if (!is_arithmetic(op, Elementwise::Op::Mul) || op.outputs[0].type == DataType::Float8E4M3) return std::nullopt;
    std::vector<Op> parts;
    for (const Operand& x : op.inputs) {
      const Op* layer = rewriter.private_writer(x);
      if (!layer || !is_dense_layer(*layer) || x.shape != op.outputs[0].shape || !same_format(x, layer->outputs[0]) ||
          layer->inputs[0].type == DataType::Float8E4M3)
        return std::nullopt;
      parts.push_back(*layer);
    }
    if (activation_kind(parts[0]) == Activation::Kind::None) std::swap(parts[0], parts[1]);
    if (!read_alike(parts[0], parts[1]) || activation_kind(parts[0]) == Activation::Kind::PRelu ||
        activation_kind(parts[1]) != Activation::Kind::None)
      return std::nullopt;
    const auto format = [&](int i) { return InnerFormat{parts[i].outputs[0].type, parts[i].outputs[0].grid}; };
    std::get<Convolution>(parts[0].operation).gate = {format(0), format(1)};
    if (backend.refusal(as_step(parts[0]))) return std::nullopt;  // Before the weights are copied.
    Op gated = merged(parts, cache);
    gated.outputs = op.outputs;
    flow.attribute_to(gated.name, {}, op.outputs[0].tensor);
    return add_like(flow, std::move(gated), op.outputs[0].shape);
  });
}

void unfold_patches(Flow& flow) {
  Rewriter::run(flow, [&](const Rewriter& rewriter, const Op& op) -> std::optional<Operand> {
    if (!is_patch_embedding(op)) return std::nullopt;
    // The copy that gathers the patches also converts them.
    const Op* writer = rewriter.writer(op.inputs[0]);
    const bool converts = writer && is_conversion(*writer) && same_format(writer->outputs[0], op.inputs[0]);
    const Operand& image = converts ? writer->inputs[0] : op.inputs[0];
    const Sizes& shape = op.outputs[0].shape;
    Op product = op;
    auto& convolution = std::get<Convolution>(product.operation);
    const auto [height, width] = convolution.window.kernel;
    const std::int64_t depth = image.shape[1].fixed() * height * width;
    const Operand patches = flow.reshape(image, {shape[0], image.shape[1], shape[2], height, shape[3], width});
    product.inputs[0] = flow.move(Reshape{}, {flow.permute(patches, {0, 1, 3, 5, 2, 4})},
                                  like(op.inputs[0], {shape[0], depth, shape[2], shape[3]}));
    convolution.window = {};
    convolution.weights = convolution.weights.reshaped({shape[1].fixed(), depth, 1, 1});
    return add_like(flow, std::move(product), shape);
  });
}

}  // namespace octile::compiler
