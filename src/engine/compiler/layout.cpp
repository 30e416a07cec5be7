#include "engine/compiler/layout.h"

#include <algorithm>
#include <numeric>

#include "core/tensors.h"

namespace octile::compiler {
namespace {

/// Whether images, rows and pixels follow each other in that order without overlap.
bool is_nested(const Sizes& shape, const Sizes& strides) {
  Size extent = shape[1];
  for (const int axis : {3, 2, 0}) {
    if (strides[axis] < extent) return false;
    extent += (shape[axis] - 1) * strides[axis];
  }
  return true;
}

}  // namespace

bool same_place(const Layout& a, const Layout& b, const Sizes& shape) {
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return a.buffer == b.buffer && a.offset == b.offset;
}

std::optional<Layout> reshaped(const Layout& layout, const Sizes& from, const Sizes& to) {
  Layout result{layout.buffer, layout.offset, Sizes(to.size(), 1)};
  // From the innermost axis outwards, `length` elements at `stride` are what is left of a run of evenly spaced ones.
  Size length = 1;
  Size stride = 1;
  std::size_t source = from.size();
  for (std::size_t axis = to.size(); axis-- > 0;) {
    while (!is_multiple(length, to[axis])) {
      if (from[--source] == 1) continue;
      if (length == 1) stride = layout.strides[source];
      if (layout.strides[source] != stride * length) return std::nullopt;
      length *= from[source];
    }
    result.strides[axis] = stride;
    stride *= to[axis];
    length /= to[axis];
  }
  return result;
}

std::optional<Sizes> common_factors(Sizes a, Sizes b) {
  for (Sizes* shape : {&a, &b}) std::erase(*shape, 1);
  Sizes factors;
  for (auto left = a.begin(), right = b.begin(); left != a.end() && right != b.end();) {
    const Size factor = is_multiple(*left, *right) ? *right : *left;
    if (!is_multiple(*right, factor) || factors.size() == kMaxRank) return std::nullopt;
    factors.push_back(factor);
    *left /= factor;
    *right /= factor;
    if (*left == 1) ++left;
    if (*right == 1) ++right;
  }
  return factors;
}

Layout selected(const Layout& layout, const Select& select) {
  Layout result{layout.buffer,
                std::inner_product(select.starts.begin(), select.starts.end(), layout.strides.begin(), layout.offset)};
  for (std::size_t axis = 0; axis < select.axes.size(); ++axis) {
    result.strides.push_back(select.axes[axis] < 0 ? 0 : layout.strides[select.axes[axis]] * select.steps[axis]);
  }
  return result;
}

std::optional<Layout> unselected(const Layout& layout, const Select& select, const Sizes& shape) {
  Layout result{layout.buffer, layout.offset, Sizes(select.starts.size(), 0)};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const int source = select.axes[axis];
    if (shape[axis] != 1 && (source < 0 || select.steps[axis] != 1)) return std::nullopt;
    if (source < 0) continue;
    if (std::ranges::count(select.axes, source) > 1) return std::nullopt;
    result.strides[source] = layout.strides[axis];
    result.offset -= select.starts[source] * layout.strides[axis];
  }
  return result;
}

Need input_need(const Op& op, std::size_t input) {
  if (std::holds_alternative<Attention>(op.operation)) return input < 3 ? Need::AlignedRows : Need::Nothing;
  if (std::holds_alternative<Moments>(op.operation)) return Need::Pixels;
  if (input == 0 && op.generates()) return Need::Nothing;  // Positions.
  if (input == 1 && std::holds_alternative<GridSample>(op.operation)) return Need::Nothing;
  if (!std::holds_alternative<Convolution>(op.operation)) return output_need(op);
  if (input > 0) return Need::Pixels;
  return is_narrow(op) ? Need::Narrow : Need::Aligned;
}

Need output_need(const Op& op) {
  if (std::holds_alternative<Attention>(op.operation) || op.works_on_rows() ||
      std::holds_alternative<Moments>(op.operation) || std::holds_alternative<GroupFactors>(op.operation) ||
      op.generates())
    return Need::Rows;
  if (std::holds_alternative<Convolution>(op.operation)) return Need::Pixels;
  const bool image = std::holds_alternative<Pooling>(op.operation) || std::holds_alternative<Resample>(op.operation) ||
                     std::holds_alternative<GridSample>(op.operation);
  return image ? Need::Channels : Need::Nothing;
}

bool satisfies(const Layout& layout, const Operand& operand, Need need, bool has_slack) {
  if (need == Need::Nothing || need == Need::Narrow) return true;
  const Sizes& shape = operand.shape;
  const std::int64_t alignment =
      need == Need::AlignedRows ? row_alignment(shape.back().sample() * element_size(operand.type)) : kVectorBytes;
  const auto aligned = [&](const Size& elements) {
    return is_multiple(elements * element_size(operand.type), alignment);
  };
  if (needs_rows(need)) {
    const Sizes rows = regular_row_strides(shape, layout.strides);
    return rows.back() == 1 &&
           (need == Need::Rows || (aligned(layout.offset) && std::all_of(rows.begin(), rows.end() - 1, aligned)));
  }
  const Sizes strides = regular_image_strides(shape, layout.strides);
  if (strides[1] != 1 || !is_nested(shape, strides)) return false;
  if (need == Need::Pixels) return pixel_pitch(Operand{.shape = shape, .strides = strides}) != 0;
  return need == Need::Channels || (aligned(layout.offset) && aligned(strides[0]) && aligned(strides[2]) &&
                                    aligned(strides[3]) && (has_slack || aligned(shape[1])));
}

Sizes channels_last_strides(const Sizes& shape, const Size& pitch) {
  return {shape[2] * shape[3] * pitch, 1, shape[3] * pitch, pitch};
}

Sizes strides_in_order_of(const Sizes& shape, const Sizes& model) {
  std::vector<int> inner_first(shape.size());
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  std::ranges::stable_sort(inner_first, {},
                           [&](int axis) { return std::pair(model[axis] == 0, model[axis].typical()); });
  Sizes strides(shape.size());
  for (Size stride = 1; const int axis : inner_first) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return strides;
}

bool is_channels_last(const Sizes& shape, const Sizes& strides) {
  if (shape.size() != 4 || shape[1] == 1 || strides[1] == 0) return false;
  return std::ranges::all_of(std::array{0, 2, 3}, [&](int axis) {
    return shape[axis] == 1 || strides[axis].typical() > strides[1].typical();
  });
}

Sizes regular_image_strides(const Sizes& shape, Sizes strides) {
  if (shape[1] == 1) strides[1] = 1;
  if (shape[3] == 1)
    strides[3] = shape[2] != 1 ? strides[2] : shape[0] != 1 ? strides[0] : round_up(shape[1], kVectorBytes);
  if (shape[2] == 1) strides[2] = shape[3] * strides[3];
  if (shape[0] == 1) strides[0] = shape[2] * strides[2];
  return strides;
}

Sizes regular_row_strides(const Sizes& shape, Sizes strides) {
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) strides[axis] = axis + 1 == shape.size() ? 1 : 0;
  }
  return strides;
}

}  // namespace octile::compiler
