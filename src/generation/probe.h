#pragma once

// Exporters spell masks and positions in many ways, none of which depends on the tokens. So they are not matched but
// computed, for a few lengths, and held to the forms that the engine's attention has.

#include <cstdint>
#include <string>

#include "graph/graph.h"

namespace octile {

/// A decoder for one sequence of so many tokens, after so many earlier ones.
struct Probe {
  std::int64_t tokens = 0;
  std::int64_t past = 0;
  Graph graph;  ///< It has the shape of every tensor, and the value of every one that follows from the sizes.

  [[nodiscard]] const Tensor* value(const std::string& tensor) const { return graph.constant(tensor); }
  /// Empty if it is not known.
  [[nodiscard]] Shape shape(const std::string& tensor) const;
  /// The first input of `node` that has no value, or "".
  [[nodiscard]] std::string computed_input(const Node& node) const;
};

/// No other axis of a model is likely to have this length.
constexpr std::int64_t kProbedTokens = 13;

struct Probes {
  std::int64_t context = 0;
  Probe first;   ///< Of kProbedTokens.
  Probe middle;  ///< As many, later in the context if the decoder has a past.
  Probe last;    ///< It ends with the context, and has another number of tokens.
};

/// `asked` is the user's context and `configured` the export's; either may be 0.
Probes probe_decoder(const Model& decoder, std::int64_t asked, std::int64_t configured);

}  // namespace octile
