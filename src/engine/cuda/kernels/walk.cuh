#pragma once

// Finds an element in operands of any strides.

#include "engine/cuda/kernels/basics.cuh"

namespace octile::cuda {

template <int Operands>
struct Place {
  int offsets[Operands] = {};
  int along = 0;  ///< The index along the axis that was asked for.
};

template <int Operands = 3>
OCTILE_DEVICE Place<Operands> find_place(const Walk& walk, int index, int wanted_axis) {
  Place<Operands> place;
#pragma unroll 1
  for (int axis = 0; axis < walk.rank; ++axis) {
    const int along = split_off(index, walk.lengths[axis]);
    if (axis == wanted_axis) place.along = along;
#pragma unroll
    for (int operand = 0; operand < Operands; ++operand) place.offsets[operand] += along * walk.strides[operand][axis];
  }
  return place;
}

OCTILE_DEVICE std::int64_t load_integer(const std::byte* data, int bytes, int offset) {
  return bytes == 8 ? reinterpret_cast<const std::int64_t*>(data)[offset]
                    : reinterpret_cast<const std::int32_t*>(data)[offset];
}

}  // namespace octile::cuda
