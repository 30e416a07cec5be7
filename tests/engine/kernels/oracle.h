#pragma once

// What each step means, written as plain loops: 64-bit sums, double arithmetic, and no code shared with any kernel.

#include <cstdint>
#include <vector>

#include "engine/program.h"

namespace octile::testing {

/// The bytes of each of a program's buffers.
using Memory = std::vector<std::vector<std::uint8_t>>;

/// Where each element of `operand` lies in its buffer, in elements and in row-major order.
std::vector<std::int64_t> element_positions(const Operand& operand);

/// The elements as they are stored, without their grid, in row-major order.
std::vector<double> read_stored(const Operand& operand, const Memory& memory);
/// Integer types round to nearest even and saturate.
void write_stored(const Operand& operand, const std::vector<double>& values, Memory& memory);

void run_oracle(const Step& step, Memory& memory);
/// Its part for the steps that write to an input. Returns whether `step` is one.
bool run_generation_oracle(const Step& step, Memory& memory);

}  // namespace octile::testing
