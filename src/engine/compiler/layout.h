#pragma once

// The algebra of strides.

#include <cstdint>
#include <optional>
#include <vector>

#include "engine/compiler/flow.h"

namespace octile::compiler {

constexpr std::int64_t kVectorBytes = 16;

/// Where a tensor lies, in elements.
struct Layout {
  int buffer = -1;
  Size offset;
  Sizes strides;
};

/// Whether every element of a tensor of `shape` has the same address in both.
bool same_place(const Layout& a, const Layout& b, const Sizes& shape);

/// The same elements in row-major order under the shape `to`, if strides can express that.
std::optional<Layout> reshaped(const Layout& layout, const Sizes& from, const Sizes& to);

/// A shape of which both join neighbouring axes, if there is one.
std::optional<Sizes> common_factors(Sizes a, Sizes b);

Layout selected(const Layout& layout, const Select& select);
/// A layout for the input of `select` under which the output, of `shape`, lies at `layout`; nothing if it repeats or
/// skips elements. Only the selected part of it is a valid place.
std::optional<Layout> unselected(const Layout& layout, const Select& select, const Sizes& shape);

/// What a kernel asks of an operand's strides; see program.h.
enum class Need : std::uint8_t {
  Nothing,
  Narrow,       ///< Any strides will do, but four channels to a pixel are fastest.
  Channels,     ///< The channels of a pixel are adjacent.
  Pixels,       ///< Likewise, and pixels are evenly spaced.
  Aligned,      ///< The channels of a pixel are adjacent and start at a multiple of 16 bytes.
  Rows,         ///< The last axis is contiguous.
  AlignedRows,  ///< Likewise, and each row starts at a multiple of `row_alignment`.
};

inline bool needs_rows(Need need) { return need == Need::Rows || need == Need::AlignedRows; }

Need input_need(const Op& op, std::size_t input);
Need output_need(const Op& op);

/// `has_slack` says whether a kernel may read a little beyond the buffer.
bool satisfies(const Layout& layout, const Operand& operand, Need need, bool has_slack);

/// Strides with `pitch` elements from one pixel of an N x C x H x W tensor to the next.
Sizes channels_last_strides(const Sizes& shape, const Size& pitch);
/// Dense strides that order the axes as `model` does.
Sizes strides_in_order_of(const Sizes& shape, const Sizes& model);
/// Whether the channels are the innermost axis of an N x C x H x W tensor.
bool is_channels_last(const Sizes& shape, const Sizes& strides);
/// Gives the axes of length 1 of an N x C x H x W tensor the strides that they would have if they were longer.
Sizes regular_image_strides(const Sizes& shape, Sizes strides);
/// Gives the axes of length 1 strides that suit every need for rows.
Sizes regular_row_strides(const Sizes& shape, Sizes strides);

}  // namespace octile::compiler
