#pragma once

// The gates of an LSTM or a GRU.

#include "engine/cpu/simd/arithmetic.h"

namespace octile::cpu {
namespace {

inline Floats logistic(Floats x) { return 1.0F / (1.0F + exponential(-x)); }

[[gnu::flatten]] inline void update_cells(const CellUpdate& work) {
  const CellUpdate update = work;  // A copy that the stores cannot alias.
  for (std::int64_t unit = 0; unit < update.pitch; unit += kLanes) {
    const auto recurrent = [&](int gate) {
      const std::int64_t at = gate * update.pitch + unit;
      return to_floats(read<Ints>(update.sums + at)) * read<Floats>(update.scales + at);
    };
    const auto projected = [&](int gate) { return read<Floats>(update.projections + gate * update.pitch + unit); };
    const auto opening = [&](int gate) { return logistic(projected(gate) + recurrent(gate)); };
    if (update.candidate_bias == nullptr) {
      const Floats added = opening(0) * hyperbolic_tangent(projected(3) + recurrent(3));
      const Floats cell = multiply_add(opening(2), read<Floats>(update.cell + unit), added);
      write(update.cell + unit, cell);
      write(update.hidden + unit, opening(1) * hyperbolic_tangent(cell));
    } else {
      const Floats remembered = recurrent(2) + read<Floats>(update.candidate_bias + unit);
      const Floats candidate = hyperbolic_tangent(multiply_add(opening(1), remembered, projected(2)));
      write(update.hidden + unit, multiply_add(opening(0), read<Floats>(update.hidden + unit) - candidate, candidate));
    }
  }
}

}  // namespace
}  // namespace octile::cpu
