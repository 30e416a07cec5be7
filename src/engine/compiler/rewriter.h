#pragma once

// The frame of the passes that replace ops by others.

#include <functional>
#include <optional>
#include <vector>

#include "engine/compiler/flow.h"

namespace octile::compiler {

/// What a pattern sees: the ops as they were before the pass, and the flow to which it adds their replacements.
class Rewriter {
 public:
  /// Returns a tensor with the values, shape and format of the op's result, or nothing to keep the op.
  using Pattern = std::function<std::optional<Operand>(Rewriter&, const Op&)>;

  /// Offers each op that has one result to `pattern`, in order. Then drops the ops whose results nothing reads, and
  /// credits their nodes to the ops that took their place. So a pattern need not ask who else reads what it covers.
  static void run(Flow& flow, const Pattern& pattern);

  /// Shows each op to `look`, in order, and changes nothing.
  static void visit(Flow& flow, const std::function<void(const Rewriter&, const Op&)>& look);

  [[nodiscard]] Flow& flow() const { return flow_; }
  /// Null for an input or a constant.
  [[nodiscard]] const Op* writer(const Operand& x) const;
  [[nodiscard]] bool has_one_reader(const Operand& x) const { return index().uses(x.tensor).size() == 1; }
  /// Null too if anything else reads `x`.
  [[nodiscard]] const Op* private_writer(const Operand& x) const { return has_one_reader(x) ? writer(x) : nullptr; }
  /// `x` before any conversions between float types.
  [[nodiscard]] Operand before_casts(Operand x) const;
  /// The writer of `before_casts(x)`, if it is that arithmetic and has no activation.
  [[nodiscard]] const Op* arithmetic(const Operand& x, Elementwise::Op kind) const;

 private:
  explicit Rewriter(Flow& flow);

  /// Of the old ops. It is made on first use, which in most passes never comes.
  [[nodiscard]] const FlowIndex& index() const;
  /// Returns the positions of the old ops that stay, each with the number of new ops that come before it.
  std::vector<std::pair<std::size_t, std::size_t>> apply(const Pattern& pattern);
  void credit_nodes();

  Flow& flow_;
  Flow old_;  ///< Only its ops.
  mutable std::optional<FlowIndex> index_;
};

/// Adds a copy of `op` that has another result.
Operand add_like(Flow& flow, Op op, const Sizes& shape);

/// Whether `op` is that arithmetic and has no activation.
bool is_arithmetic(const Op& op, Elementwise::Op kind);
/// Whether `op` does nothing but change the format.
bool is_conversion(const Op& op);
/// Whether `op` does nothing but repeat its input by NumPy's rules.
bool is_broadcast(const Op& op);
/// Whether both read the same numbers from the same tensor.
inline bool same_value(const Operand& a, const Operand& b) { return a.tensor == b.tensor && a.grid == b.grid; }

}  // namespace octile::compiler
