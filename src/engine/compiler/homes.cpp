#include "engine/compiler/homes.h"

#include <algorithm>
#include <ranges>

#include "core/tensors.h"

namespace octile::compiler {
namespace {

constexpr std::int64_t kNarrowChannels = 4;

/// A place from which a reader would not have to copy a tensor.
struct Offer {
  Layout layout;
  bool final = false;  ///< It is part of a Concat or an output, and so nothing else will do for that reader.
  Size elements;       ///< How much of the tensor it is for. The parts of a Split may together cover it all.
};

struct Wishes {
  std::vector<Offer> offers;
  std::vector<Need> needs;
};

/// The axis along which each tensor's elements will probably be neighbours, where a writer's need lets that be
/// foreseen.
class InnermostAxes {
 public:
  explicit InnermostAxes(const Flow& flow) {
    for (const Op& op : flow.ops) {
      for (const Operand& output : op.outputs) axes_[output.tensor] = of_result(op, output);
    }
  }

  /// Axes of length 1 may follow it.
  [[nodiscard]] bool is_last(const Operand& x) const {
    return of(x) >= 0 && std::all_of(x.shape.begin() + of(x) + 1, x.shape.end(), [](const Size& n) { return n == 1; });
  }
  /// -1 if it is not known.
  [[nodiscard]] int of(const Operand& x) const {
    const int* axis = axes_.find(x.tensor);
    return axis ? *axis : -1;
  }

 private:
  /// The axis of `to` that is `axis` of `from` after a Reshape, or its last part; -1 if it is joined.
  static int surviving_axis(const Sizes& from, int axis, const Sizes& to) {
    const Sizes strides = dense_strides(to);
    for (int same = 0; same < std::ssize(to); ++same) {
      if ((to[same] == from[axis] || (to[same] != 1 && is_multiple(from[axis], to[same]))) &&
          strides[same] == dense_strides(from)[axis])
        return same;
    }
    return -1;
  }

  static int last_axis(const Operand& x) { return static_cast<int>(x.shape.size()) - 1; }

  [[nodiscard]] int of_result(const Op& op, const Operand& output) const {
    if (output_need(op) != Need::Nothing) return needs_rows(output_need(op)) ? last_axis(output) : 1;
    if (std::holds_alternative<MatrixProduct>(op.operation)) return last_axis(output);
    // The others may be constants, such as a Concat's padding.
    const auto known = std::ranges::find_if(op.inputs, [&](const Operand& x) { return of(x) >= 0; });
    if (known == op.inputs.end() || (known != op.inputs.begin() && !op.moves())) return -1;
    const Operand& input = *known;
    if (const auto* select = std::get_if<Select>(&op.movement)) {
      const auto axis = std::ranges::find(select->axes, of(input));
      return axis == select->axes.end() ? -1 : static_cast<int>(axis - select->axes.begin());
    }
    const bool keeps_axes = std::holds_alternative<Reshape>(op.movement) ? input.shape == output.shape
                                                                         : input.shape.size() == output.shape.size();
    if (keeps_axes) return of(input);
    if (is_last(input)) return last_axis(output);
    return op.moves() ? surviving_axis(input.shape, of(input), output.shape) : -1;
  }

  NameMap<int> axes_;
};

/// For a Concat whose parts keep their `innermost` axis. A stack comes next, which leaves each part's pixels evenly
/// spaced.
Sizes strides_of_parts(const Op& concat, int innermost) {
  const Sizes& shape = concat.outputs[0].shape;
  const int axis = std::get<Concat>(concat.movement).axis;
  Sizes order;
  for (std::int64_t outer = std::ssize(shape); outer > 0; --outer) order.emplace_back(2 + outer);
  if (shape[axis] == std::ssize(concat.inputs)) order[axis] = 2;
  order[innermost] = 1;
  return strides_in_order_of(shape, order);
}

class HomeFinder {
 public:
  HomeFinder(const Flow& flow, Buffers& buffers) : buffers_(buffers), innermost_(flow) {
    for (int buffer = static_cast<int>(flow.inputs.size()); const Operand& output : flow.outputs) {
      const Size elements = element_count(output.shape);
      offer(output, {{buffer++, 0, dense_strides(output.shape)}, true, elements});
    }
    for (const Op& op : std::views::reverse(flow.ops)) visit(op);
  }

  std::unordered_map<std::string, Layout> take() { return std::move(homes_); }

 private:
  void visit(const Op& op) {
    for (const Operand& output : op.outputs) {
      if (output_need(op) != Need::Nothing) wishes_[output.tensor].needs.push_back(output_need(op));
      const std::optional<Offer> home = choose(output, op);
      if (!home) continue;
      homes_[output.tensor] = home->layout;
      if (op.moves()) pass_back(op, *home);
    }
    for (std::size_t i = 0; i < op.inputs.size(); ++i) {
      if (input_need(op, i) != Need::Nothing) wishes_[op.inputs[i].tensor].needs.push_back(input_need(op, i));
    }
  }

  std::optional<Offer> choose(const Operand& tensor, const Op& writer) {
    Wishes& wishes = wishes_[tensor.tensor];
    const Size elements = element_count(tensor.shape);
    std::ranges::stable_partition(wishes.offers, &Offer::final);
    for (const Offer& offer : wishes.offers) {
      const auto met = [&](Need need) { return buffers_.suits(offer.layout, tensor, need); };
      if (offer.elements == elements && std::ranges::all_of(wishes.needs, met)) return offer;
    }
    if (wishes.needs.empty() && std::holds_alternative<MatrixProduct>(writer.operation) &&
        tensor.shape[3].typical() > 4)
      return Offer{buffers_.add_natural(tensor, Need::AlignedRows), false, elements};
    if (wishes.needs.empty() && !std::holds_alternative<Concat>(writer.movement)) return std::nullopt;
    // What follows joins the heads of each position.
    const bool attends = std::holds_alternative<Attention>(writer.operation) ||
                         std::holds_alternative<CachedAttention>(writer.operation);
    if (attends && wishes.needs.size() == 1)
      return Offer{buffers_.add(tensor, strides_in_order_of(tensor.shape, {4, 2, 3, 1})), false, elements};
    if (wishes.needs.empty() && innermost_.is_last(tensor) && tensor.shape.back() != 1)
      return Offer{buffers_.add_natural(tensor, Need::Rows), false, elements};
    if (wishes.needs.empty() && tensor.shape.size() != 4 && innermost_.of(tensor) >= 0)
      return Offer{buffers_.add(tensor, strides_of_parts(writer, innermost_.of(tensor))), false, elements};
    // The writer's need, if it has one, is the last.
    if (!wishes.needs.empty() && needs_rows(wishes.needs.back()))
      return Offer{buffers_.add_natural(tensor, wishes.needs.back()), false, elements};
    const auto has = [&](Need need) { return std::ranges::find(wishes.needs, need) != wishes.needs.end(); };
    const Need padding = has(Need::Aligned) ? Need::Aligned : has(Need::Narrow) ? Need::Narrow : Need::Nothing;
    return Offer{buffers_.add_natural(tensor, padding), false, elements};
  }

  void pass_back(const Op& op, const Offer& home) {
    const Operand& output = op.outputs[0];
    if (std::holds_alternative<Concat>(op.movement)) {
      for (std::size_t i = 0; const Layout& place : concat_parts(op, home.layout)) {
        const Operand& part = op.inputs[i++];
        if (same_format(part, output)) offer(part, {place, true, element_count(part.shape)});
      }
      return;
    }
    if (!same_format(op.inputs[0], output)) return;
    const auto* select = std::get_if<Select>(&op.movement);
    const std::optional<Layout> layout = select ? unselected(home.layout, *select, output.shape)
                                                : reshaped(home.layout, output.shape, op.inputs[0].shape);
    if (layout) offer(op.inputs[0], {*layout, home.final, home.elements});
  }

  void offer(const Operand& tensor, const Offer& offer) {
    std::vector<Offer>& offers = wishes_[tensor.tensor].offers;
    // Homes do not overlap, so parts that agree on the layout are different parts.
    if (!offers.empty() && same_place(offers.back().layout, offer.layout, tensor.shape)) {
      offers.back().elements += offer.elements;
    } else {
      offers.push_back(offer);
    }
  }

  Buffers& buffers_;
  InnermostAxes innermost_;
  std::unordered_map<std::string, Wishes> wishes_;
  std::unordered_map<std::string, Layout> homes_;
};

}  // namespace

Buffers::Buffers(const Flow& flow) {
  const auto bytes = [](const Operand& tensor) { return element_count(tensor.shape) * element_size(tensor.type); };
  for (const Operand& input : flow.inputs) buffers_.push_back({Buffer::Kind::Input, bytes(input)});
  for (const Operand& output : flow.outputs) buffers_.push_back({Buffer::Kind::Output, bytes(output)});
}

Layout Buffers::add(const Operand& tensor, Sizes strides) {
  Size elements = 1;
  for (std::size_t axis = 0; axis < strides.size(); ++axis)
    elements = larger(elements, tensor.shape[axis] * strides[axis]);
  buffers_.push_back({Buffer::Kind::Scratch, elements * element_size(tensor.type)});
  return {static_cast<int>(buffers_.size()) - 1, 0, std::move(strides)};
}

Layout Buffers::add_natural(const Operand& tensor, Need need) {
  if (need == Need::AlignedRows) {
    Sizes padded = tensor.shape;
    padded.back() = round_up(padded.back(), kVectorBytes / element_size(tensor.type));
    return add(tensor, dense_strides(padded));
  }
  if (tensor.shape.size() != 4 || need == Need::Rows) return add(tensor, dense_strides(tensor.shape));
  Size pitch = tensor.shape[1];
  if (need == Need::Aligned || !pitch.is_fixed() || pitch > kNarrowChannels)
    pitch = round_up(pitch, kVectorBytes / element_size(tensor.type));
  if (need == Need::Narrow) pitch = kNarrowChannels;
  return add(tensor, channels_last_strides(tensor.shape, pitch));
}

int Buffers::add_constant(const Tensor& value) {
  buffers_.push_back({Buffer::Kind::Constant, static_cast<std::int64_t>(value.byte_size()), value});
  return static_cast<int>(buffers_.size()) - 1;
}

bool Buffers::suits(const Layout& layout, const Operand& tensor, Need need) const {
  return satisfies(layout, tensor, need, buffers_[layout.buffer].kind == Buffer::Kind::Scratch);
}

std::vector<Layout> concat_parts(const Op& concat, const Layout& whole) {
  const int axis = std::get<Concat>(concat.movement).axis;
  std::vector<Layout> parts(concat.inputs.size(), whole);
  for (std::size_t i = 1; i < parts.size(); ++i) {
    parts[i].offset = parts[i - 1].offset + concat.inputs[i - 1].shape[axis] * whole.strides[axis];
  }
  return parts;
}

std::unordered_map<std::string, Layout> find_homes(const Flow& flow, Buffers& buffers) {
  return HomeFinder(flow, buffers).take();
}

}  // namespace octile::compiler
