#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/compiler/flow.h"

namespace octile::compiler {

/// What `inspect` says about a step, beyond what the step shows.
struct StepNote {
  std::string reason;        ///< Why it computes in float or is a mere copy.
  std::int64_t weights = 0;  ///< Of a convolution, without the zeros that placement has added.
};

struct SizedBuffer {
  Buffer::Kind kind = Buffer::Kind::Scratch;
  Size bytes;
  Tensor value;
};

/// A Program whose lengths are expressions.
struct PlacedProgram {
  std::vector<SizedBuffer> buffers;
  std::vector<SizedStep> steps;
  std::vector<StepNote> notes;  ///< One for each step.
  std::vector<Refit> refits;    ///< Likewise.
  std::vector<Operand> inputs;  ///< The tensors of the recipes that steps read come last.
  std::vector<Operand> outputs;
  std::map<std::string, Recipe> recipes;  ///< Those that steps or premises read.
  std::vector<Premise> premises;
};

/// Gives every tensor a place in a buffer. A movement becomes a view where strides allow, and a Copy step elsewhere.
PlacedProgram place(Flow flow);

}  // namespace octile::compiler
