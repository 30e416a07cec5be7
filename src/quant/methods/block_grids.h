#pragma once

// Grids for weights in blocks. They are symmetric, so that no zero point takes room.

#include <cstdint>
#include <span>
#include <vector>

#include "quant/methods/matrix.h"
#include "quant/plan.h"

namespace octile {

/// The weights that `plan` names, with a row for each run of blocks.
Matrix rows_of_blocks(const Tensor& weights, const PackedPlan& plan);

/// Each of `powers` over their mean. Those that are 0 still count a little, and all the same if the mean is unusable.
std::vector<float> importance_of(std::span<const double> powers);

/// A scale for each block of each row, as a file can hold it. With 4 bits, the one with the least error by the
/// `importance` of each column, which may be empty. It may be negative, so that the extreme weight gets the level -8.
Matrix block_scales(const Matrix& rows, const PackedPlan& plan, std::span<const float> importance, int threads);

/// Stores in `plan` those scales and the nearest levels.
void set_levels(PackedPlan& plan, const Matrix& rows, const Matrix& scales, int threads);

/// All of that, unless `plan` has levels. Also for a plan with one scale for each channel.
void round_to_nearest(PackedPlan& plan, const Tensor& weights, int threads);

}  // namespace octile
