#pragma once

#include <cstdint>

#include "graph/graph.h"

namespace octile::testing {

enum class Numbers : std::uint8_t {
  Float,
  Quantized,  ///< With Q/DQ at arbitrary places, of either 8-bit type and with any zero point, as other tools write it.
};

/// A small convolutional network with odd sizes, branches, a dynamic batch and one to three outputs. Values stay
/// near 1 in magnitude for inputs in [-1, 1].
Model random_graph(std::uint32_t seed, Numbers numbers = Numbers::Float);

}  // namespace octile::testing
