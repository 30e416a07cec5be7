// Exporters expand a padding mask to the size of the scores, compute it again for each layer, and concatenate the same
// tensors again and again. These passes do such work once.

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/compiler/passes.h"
#include "engine/compiler/rewriter.h"

namespace octile::compiler {
namespace {

bool is_constant_along(const std::vector<float>& values, const Shape& shape, std::size_t axis) {
  const std::int64_t inner = dense_strides(shape)[axis];
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    if (i / inner % shape[axis] > 0 && values[i] != values[i - inner]) return false;
  }
  return true;
}

class Shrinker {
 public:
  explicit Shrinker(Flow& flow) : flow_(flow) {}

  std::optional<Operand> visit(const Op& op) {
    const Operand& result = op.outputs[0];
    if (const auto* select = std::get_if<Select>(&op.movement)) {
      Sizes& core = cores_[result.tensor];
      for (std::size_t axis = 0; const int source : select->axes) {
        core.push_back(source < 0 || core_of(op.inputs[0])[source] == 1 ? 1 : result.shape[axis]);
        ++axis;
      }
    }
    if (!op.elementwise() && !is_conversion(op)) return std::nullopt;
    const Sizes core = cores_[result.tensor] = core_of_result(op);
    if (core == result.shape) return std::nullopt;

    std::vector<Operand> inputs;
    for (const Operand& input : op.inputs) {
      Sizes shape = input.shape;
      std::transform(shape.rbegin(), shape.rend(), core.rbegin(), shape.rbegin(),
                     [](const Size& own, const Size& needed) { return needed == 1 ? needed : own; });
      inputs.push_back(flow_.slice(input, Sizes(shape.size(), 0), Sizes(shape.size(), 1), shape));
    }
    const Operand small = flow_.add(op.operation, std::move(inputs), like(result, core));
    flow_.ops.back().movement = op.movement;
    return flow_.broadcast(small, result.shape);
  }

 private:
  [[nodiscard]] const Sizes& core_of(const Operand& x) const {
    const auto found = cores_.find(x.tensor);
    return found == cores_.end() ? x.shape : found->second;
  }

  [[nodiscard]] Sizes core_of_result(const Op& op) const {
    const Sizes& shape = op.outputs[0].shape;
    Sizes core(shape.size(), 1);
    // Constants come last, because their values need a look only along the axes that are left.
    for (const bool constants : {false, true}) {
      for (const Operand& input : op.inputs) {
        if (flow_.is_constant(input) != constants) continue;
        const std::size_t missing = shape.size() - input.shape.size();
        for (std::size_t axis = 0; axis < input.shape.size(); ++axis) {
          if (core_of(input)[axis] == 1 || core[missing + axis] != 1) continue;
          const auto repeats = [axis](const auto& values, const Shape& own) {
            return is_constant_along(values, own, axis);
          };
          if (!flow_.is_constant_that(input, repeats)) core[missing + axis] = input.shape[axis];
        }
      }
    }
    return core;
  }

  Flow& flow_;
  std::unordered_map<std::string, Sizes> cores_;  ///< A tensor's shape, with 1 along the axes where it only repeats.
};

std::uint32_t bits(float value) { return std::bit_cast<std::uint32_t>(value); }

std::string describe_sizes(const Sizes& sizes) {
  std::string text;
  for (const Size& size : sizes) text += std::to_string(size.hash()) + ",";
  return text;
}

std::string describe_form(const Operand& x) {
  return formatted("{} {} {} {}\n", type_name(x.type), describe_sizes(x.shape), bits(x.grid.scale), x.grid.zero_point);
}

/// Equal for ops that give the same result; empty for those that are not worth comparing.
std::string fingerprint(const Flow& flow, const Op& op) {
  std::string text;
  if (const Elementwise* step = op.elementwise()) {
    const Activation& activation = step->activation;
    text = formatted("step {} {} {} {}\n", static_cast<int>(step->op), static_cast<int>(activation.kind),
                     bits(activation.alpha), bits(activation.beta));
  } else if (const auto* select = std::get_if<Select>(&op.movement)) {
    text = formatted("select {} {}", describe_sizes(select->steps), describe_sizes(select->starts));
    for (const int axis : select->axes) text += formatted(" {}", axis);
  } else if (!std::holds_alternative<Reshape>(op.movement)) {
    return "";
  }
  for (const Operand& input : op.inputs) {
    const std::optional<float> value = flow.scalar_value(input);
    text += (value ? formatted("={}\n", bits(*value)) : formatted("'{}'\n", input.tensor)) + describe_form(input);
  }
  return text + describe_form(op.outputs[0]);
}

/// Whether `whole` begins with all the parts of `start`, and keeps them in the same format.
bool continues(const Op& whole, const Op& start) {
  return std::get<Concat>(whole.movement).axis == std::get<Concat>(start.movement).axis &&
         same_format(whole.outputs[0], start.outputs[0]) && whole.inputs.size() > start.inputs.size() &&
         std::equal(start.inputs.begin(), start.inputs.end(), whole.inputs.begin(), same_value);
}

}  // namespace

void shrink_broadcasts(Flow& flow) {
  Shrinker shrinker(flow);
  Rewriter::run(flow, [&](const Rewriter& /*rewriter*/, const Op& op) { return shrinker.visit(op); });
}

void cancel_reshapes(Flow& flow) {
  const auto only_reshapes = [](const Op& op) {
    return std::holds_alternative<Reshape>(op.movement) && same_format(op.inputs[0], op.outputs[0]);
  };
  Rewriter::run(flow, [&](const Rewriter& rewriter, const Op& op) -> std::optional<Operand> {
    constexpr int kMostReshapes = 4;
    const Op* first = &op;
    for (int count = 1; count <= kMostReshapes && first && only_reshapes(*first); ++count) {
      const Operand& x = first->inputs[0];
      if (!same_format(x, op.outputs[0])) break;
      if (count > 1 && x.shape == op.outputs[0].shape) return x;
      first = rewriter.writer(x);
    }
    return std::nullopt;
  });
}

void share_equal_ops(Flow& flow) {
  std::unordered_map<std::string, Operand> results;
  Rewriter::run(flow, [&](const Rewriter& /*rewriter*/, const Op& op) -> std::optional<Operand> {
    std::string key = fingerprint(flow, op);
    if (key.empty()) return std::nullopt;
    const auto [known, is_new] = results.try_emplace(std::move(key), op.outputs[0]);
    return is_new ? std::nullopt : std::optional(known->second);
  });
}

void nest_concatenations(Flow& flow) {
  std::unordered_map<std::string, Op*> next;  // By its first part.
  // From the end, so that each is compared with the one before it while that still has all its parts.
  for (Op& op : std::views::reverse(flow.ops)) {
    if (!std::holds_alternative<Concat>(op.movement) || op.inputs.size() < 2) continue;
    Op* later = std::exchange(next[op.inputs[0].tensor], &op);
    if (!later || !continues(*later, op)) continue;
    later->inputs.erase(later->inputs.begin() + 1, later->inputs.begin() + std::ssize(op.inputs));
    later->inputs[0] = op.outputs[0];
  }
}

}  // namespace octile::compiler
