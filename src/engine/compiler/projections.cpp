// Rewrites of the matrix products that transformers have.

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "core/tensors.h"
#include "engine/compiler/passes.h"
#include "engine/compiler/rewriter.h"

namespace octile::compiler {
namespace {

/// Smaller windows are served by the kernels for images.
constexpr int kLeastPatchSide = 8;

/// A product with constant weights that has one input and one output.
bool is_projection(const Op& op) { return op.form.matrix && op.inputs.size() == 1 && op.outputs.size() == 1; }

bool can_merge(const Op& a, const Op& b) {
  const auto& first = std::get<Convolution>(a.operation);
  const auto& second = std::get<Convolution>(b.operation);
  const auto rows = [](const Op& op) { return Sizes(op.outputs[0].shape.begin(), op.outputs[0].shape.end() - 1); };
  return same_value(a.inputs[0], b.inputs[0]) && same_format(a.outputs[0], b.outputs[0]) && rows(a) == rows(b) &&
         first.activation.kind == Activation::Kind::None && second.activation.kind == Activation::Kind::None &&
         first.input_step == second.input_step && first.row_grids == second.row_grids;
}

/// One projection whose output channels are those of `parts`, in that order.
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
  op.outputs[0].shape.back() = shape[0];
  return op;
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
    const Op* writer = std::holds_alternative<Reshape>(op.movement) ? rewriter.writer(x) : nullptr;
    if (!writer || !is_projection(*writer) || !rewriter.has_one_reader(x) || !same_format(x, result) ||
        result.shape.empty() || result.shape.back() != x.shape.back()) {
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
