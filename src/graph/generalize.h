#pragma once

// A model's shapes as expressions of its inputs' dimensions.

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/size.h"
#include "graph/graph.h"
#include "graph/simplify.h"

namespace octile {

/// The shapes that a model's inputs may have, in terms of variables.
class InputSizes {
 public:
  /// Each dynamic dimension is a variable, unless the sample has 0 or 1 there: those sizes allow other programs.
  InputSizes(const std::vector<TensorSpec>& inputs, const std::map<std::string, Shape>& sample);

  [[nodiscard]] const std::map<std::string, Sizes>& shapes() const { return shapes_; }
  [[nodiscard]] bool vary() const;
  /// The variables that give these shapes, if there are any and all that was assumed of them holds.
  [[nodiscard]] std::optional<std::vector<std::int64_t>> bind(const std::map<std::string, Shape>& shapes) const;
  [[nodiscard]] std::vector<std::int64_t> sample() const;
  /// For the sample's shapes alone.
  [[nodiscard]] InputSizes at_sample() const;

  // Each of these narrows the shapes, and forgets what was assumed. Sizes from before must be worked out again.
  void fix(const MustBeFixed& demand);
  /// For sizes that are equal in the sample.
  void equate(const Size& a, const Size& b);

 private:
  /// A variable is a dimension of an input, divided and rounded down.
  struct Source {
    std::string input;
    std::size_t axis = 0;
    std::int64_t divisor = 1;
    Size variable;
  };

  InputSizes() = default;
  Size add_variable(Source source, std::int64_t sample);
  void replace(int variable, const Size& replacement);
  void start_afresh();

  std::shared_ptr<Assumptions> assumptions_ = std::make_shared<Assumptions>();
  std::vector<Source> sources_;
  std::map<std::string, Sizes> shapes_;
};

/// A model that was specialized for a sample, but with all that folding has replaced.
struct SampledModel {
  Model folded;             ///< It has the spec of every tensor, and the value of every one that is known.
  std::vector<Node> nodes;  ///< All that folding has met. An If without outputs stands where its branch was inlined.
};

SampledModel sample_model(Model model, const std::map<std::string, Shape>& input_shapes, const Evaluator& evaluate);

/// A tensor whose value follows from the sizes alone, such as a shape, a range of positions or a causal mask.
struct VaryingConstant {
  Tensor sample;
  std::optional<Sizes> elements;  ///< If there are few, and each is a whole number with an expression.
};

struct GeneralModel {
  Model model;            ///< Its specs have -1 for sizes that vary. The varying constants are its last inputs.
  NameMap<Sizes> shapes;  ///< Of the tensors that have such sizes, unless these depend on the data.
  std::map<std::string, VaryingConstant> varying;
  std::vector<std::int64_t> sample;  ///< The variables.
  Model preamble;  ///< Computes the varying constants that have no `elements`. It declares no inputs or outputs.

  /// Whether its shape is known only once the model has computed it.
  [[nodiscard]] bool has_late_shape(const std::string& tensor) const;
};

/// Removes the nodes whose results are known, as `specialize` does, but keeps the sizes open as far as it can: it
/// narrows `inputs` until every shape that the sample knows has an expression.
GeneralModel generalize(const SampledModel& sampled, InputSizes& inputs);

/// The positions that a Slice takes along one axis.
struct SliceRange {
  Size first;
  std::int64_t step = 1;
  Size count;
};

/// Clamps the bounds as ONNX does. `step` is not 0.
SliceRange slice_range(const Size& start, const Size& end, std::int64_t step, const Size& length);

}  // namespace octile
