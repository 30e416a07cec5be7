#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/compiler/flow.h"

namespace octile::compiler {

/// What `inspect` says about a step, beyond what the step shows.
struct StepNote {
  std::string reason;  ///< Why it computes in float or is a mere copy.
  std::int64_t multiply_adds = 0;
};

struct PlacedProgram {
  Program program;
  std::vector<StepNote> notes;  ///< One for each step.
};

/// Gives every tensor a place in a buffer. A movement becomes a view where strides allow, and a Copy step elsewhere.
PlacedProgram place(const Flow& flow);

}  // namespace octile::compiler
