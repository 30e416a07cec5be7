#pragma once

// The first half of placement looks from the outputs back to the inputs and finds each tensor's home: the place to
// write it so that it is already where a Concat, an output or a convolution wants it.

#include <string>
#include <unordered_map>
#include <vector>

#include "engine/compiler/flow.h"
#include "engine/compiler/layout.h"
#include "engine/compiler/placement.h"

namespace octile::compiler {

/// A program's buffers, as they are added.
class Buffers {
 public:
  /// Starts with the flow's inputs and outputs.
  explicit Buffers(const Flow& flow);

  /// A scratch buffer that holds `tensor` at `strides`.
  Layout add(const Operand& tensor, Sizes strides);
  /// The same in the order that kernels like best: channels last for rank 4, and padded as `need` asks.
  Layout add_natural(const Operand& tensor, Need need);
  int add_constant(const Tensor& value);

  [[nodiscard]] bool suits(const Layout& layout, const Operand& tensor, Need need) const;
  std::vector<SizedBuffer> take() { return std::move(buffers_); }

 private:
  std::vector<SizedBuffer> buffers_;
};

/// Where each input of a Concat lies within its output.
std::vector<Layout> concat_parts(const Op& concat, const Layout& whole);

/// Every output of a Concat, convolution, pooling or resampling has a home. No two homes overlap, except those of a
/// tensor and of its views.
std::unordered_map<std::string, Layout> find_homes(const Flow& flow, Buffers& buffers);

}  // namespace octile::compiler
