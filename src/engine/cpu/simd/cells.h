#pragma once

// The gates of an LSTM or a GRU. They need only a small absolute error, so their functions are cheaper than those of
// arithmetic.h.

#include "engine/cpu/simd/arithmetic.h"

namespace octile::cpu {
namespace {

/// 1 / (1 + 2^x), within 2e-7.
inline Floats falling_step(Floats x) {
  const Floats bounded = clamped(x, -60, 60);
  const Ints whole = round_to_ints(bounded);
  // The series of 2^f, with the coefficients ln(2)^n / n!.
  const Floats fraction = polynomial(bounded - to_floats(whole), 1, 0.693147181F, 0.240226507F, 0.0555041087F,
                                     0.00961812911F, 0.00133335581F, 0.000154035304F);
  return 1.0F / multiply_add(fraction, as<Floats>((whole + 127) << 23), splat(1));
}

inline Floats logistic(Floats x) { return falling_step(x * -1.44269504F); }
inline Floats squashed(Floats x) { return multiply_add(falling_step(x * 2.88539008F), splat(-2), splat(1)); }

/// Several passes, because a processor overlaps short chains of dependent instructions better than long ones.
[[gnu::flatten]] inline void update_cells(const CellUpdate& work) {
  const CellUpdate update = work;  // A copy that the stores cannot alias.
  const auto recurrent = [&](int gate, std::int64_t unit) {
    const std::int64_t at = gate * update.pitch + unit;
    return to_floats(read<Ints>(update.sums + at)) * read<Floats>(update.scales + at);
  };
  const auto gate_at = [&](int gate, std::int64_t unit) {
    return read<Floats>(update.gates + gate * update.pitch + unit);
  };
  const bool is_lstm = update.candidate_bias == nullptr;
  for (std::int64_t at = 0; at < (is_lstm ? 3 : 2) * update.pitch; at += kLanes) {
    write(update.gates + at, logistic(gate_at(0, at) + recurrent(0, at)));
  }
  if (!is_lstm) {
    for (std::int64_t unit = 0; unit < update.pitch; unit += kLanes) {
      const Floats remembered = recurrent(2, unit) + read<Floats>(update.candidate_bias + unit);
      const Floats candidate = squashed(multiply_add(gate_at(1, unit), remembered, gate_at(2, unit)));
      write(update.hidden + unit,
            multiply_add(gate_at(0, unit), read<Floats>(update.hidden + unit) - candidate, candidate));
    }
    return;
  }
  for (std::int64_t unit = 0; unit < update.pitch; unit += kLanes) {
    const Floats added = gate_at(0, unit) * squashed(gate_at(3, unit) + recurrent(3, unit));
    write(update.cell + unit, multiply_add(gate_at(2, unit), read<Floats>(update.cell + unit), added));
  }
  for (std::int64_t unit = 0; unit < update.pitch; unit += kLanes) {
    write(update.hidden + unit, gate_at(1, unit) * squashed(read<Floats>(update.cell + unit)));
  }
}

}  // namespace
}  // namespace octile::cpu
