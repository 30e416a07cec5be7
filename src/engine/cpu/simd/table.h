#pragma once

#include "engine/cpu/simd/arithmetic.h"
#include "engine/cpu/simd/blocks.h"
#include "engine/cpu/simd/cached.h"
#include "engine/cpu/simd/cells.h"
#include "engine/cpu/simd/depthwise.h"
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
          .stage = stage,
          .combine = combine,
          .combine_in_place = combine_in_place,
          .activate = activate,
          .scale_columns = scale_columns,
          .fold_columns = fold_columns,
          .fold_rows = fold_rows,
          .softmax_rows = softmax_rows,
          .softmax_columns = softmax_columns,
          .normalize = normalize,
          .dot_rows = dot_rows,
          .weigh_rows = weigh_rows,
          .blend = blend,
          .max_of_rows = max_of_rows,
          .requantize = requantize,
          .rescale = rescale,
          .add_sums = add_sums,
          .depthwise = depthwise,
          .update_cells = update_cells,
          .stage_levels = stage_levels,
          .to_brain_floats = to_brain_floats,
          .unpack_brain_floats = unpack_brain_floats,
          .multiply_cached = multiply_cached,
          .winograd2 = {transform_input<Winograd2>, transform_output<Winograd2>},
          .winograd4 = {transform_input<Winograd4>, transform_output<Winograd4>},
          .floats = multiplier<FloatDot>(Element::Float, 2 * kLanes)};
}

}  // namespace
}  // namespace octile::cpu
