#pragma once

#include "engine/cpu/simd/arithmetic.h"
#include "engine/cpu/simd/blocks.h"
#include "engine/cpu/simd/cached.h"
#include "engine/cpu/simd/cells.h"
#include "engine/cpu/simd/columns.h"
#include "engine/cpu/simd/lines.h"
#include "engine/cpu/simd/multiply.h"
#include "engine/cpu/simd/packed.h"
#include "engine/cpu/simd/packed_operands.h"
#include "engine/cpu/simd/requantize.h"
#include "engine/cpu/simd/winograd.h"

namespace octile::cpu {
namespace {

struct FloatDot {
  static Ints add(Ints sums, Ints inputs, Ints weights) {
    return as<Ints>(multiply_add(as<Floats>(inputs), as<Floats>(weights), as<Floats>(sums)));
  }
};

constexpr VectorKernels vector_kernels() {
  return {.lanes = kLanes,
          .load = load,
          .store = store,
          .store_colours = store_colours,
          .copy_every_other = copy_every_other,
          .interleave = interleave,
          .stage = stage,
          .combine = combine,
          .combine_in_place = combine_in_place,
          .activate = activate,
          .scale_columns = scale_columns,
          .fold_columns = fold_columns,
          .fold_rows = fold_rows,
          .softmax_rows = softmax_rows,
          .softmax_columns = softmax_columns,
          .weigh_scores = weigh_scores,
          .normalize = normalize,
          .dot_rows = dot_rows,
          .weigh_rows = weigh_rows,
          .blend = blend,
          .resample = resample,
          .pool = pool,
          .max_as_stored = max_as_stored,
          .find_moments = find_moments,
          .requantize = requantize,
          .add_sums = add_sums,
          .update_cells = update_cells,
          .stage_levels = stage_levels,
          .to_brain_floats = to_brain_floats,
          .unpack_brain_floats = unpack_brain_floats,
          .multiply_cached = multiply_cached,
          .winograd2 = winograd_transforms<Winograd2>(),
          .winograd4 = winograd_transforms<Winograd4>(),
          .floats = main_multiplier<FloatDot, Element::Float>(2 * kLanes)};
}

}  // namespace
}  // namespace octile::cpu
