// Launches of kernels/matrix_product.cu.

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

/// The axis along which matrices have the same right operand, so that their rows may share tiles; -1 if none needs to.
int joined_axis(const Step& step) {
  const Operand& right = step.inputs[1];
  for (const int axis : {1, 0}) {
    if (right.shape[axis] > 1 && right.strides[axis] == 0 && step.inputs[0].shape[2] % kProductTile != 0) return axis;
  }
  return -1;
}

/// `lines` is its axis of rows or of columns.
ProductOperand operand_of(const Operand& x, int lines, int joined, const Memory& memory) {
  const auto stride = [&](int axis) { return axis < 0 || x.shape[axis] == 1 ? 0 : static_cast<int>(x.strides[axis]); };
  ProductOperand operand{.view = view_of(x, memory),
                         .matrix_strides = {stride(0), stride(1)},
                         .joined_stride = stride(joined),
                         .line_stride = stride(lines),
                         .term_stride = stride(5 - lines)};
  for (const int axis : {2, 3}) {
    if (stride(axis) == 1 && (x.shape[axis] | x.offset | stride(0) | stride(1) | stride(5 - axis)) % 4 == 0)
      operand.runs = axis == lines ? ProductOperand::Runs::OfLines : ProductOperand::Runs::OfTerms;
  }
  return operand;
}

/// All but the operands.
ProductArguments tiles_of(const Step& step) {
  Shape shape = step.outputs[0].shape;
  const int joined = joined_axis(step);
  const std::int64_t rows = shape[2] * (joined < 0 ? 1 : std::exchange(shape[joined], 1));
  return {.size = {static_cast<int>(rows), static_cast<int>(shape[3])},
          .depth = static_cast<int>(step.inputs[0].shape[3]),
          .matrix_rows = divisor(shape[2]),
          .column_tiles = divisor(ceil_div(shape[3], kProductTile)),
          .row_tiles = raster(shape[0], shape[1], ceil_div(rows, kProductTile))};
}

std::int64_t count_tiles(const ProductArguments& a) { return std::int64_t{a.row_tiles.count} * a.column_tiles.value; }

/// So many `warps` share a tile.
Launch bind(const Step& step, int warps, bool turing, const Memory& memory) {
  ProductArguments a = tiles_of(step);
  a.output = operand_of(step.outputs[0], 2, joined_axis(step), memory);
  a.left = operand_of(step.inputs[0], 2, joined_axis(step), memory);
  a.right = operand_of(step.inputs[1], 3, -1, memory);
  a.shares_tiles = warps > 1;
  a.turing = turing;
  const std::int64_t tiles = count_tiles(a);
  if (warps == 1) return {a, 0, blocks_for(tiles * 32)};
  return {a, 0, {1, static_cast<int>(tiles)}, warps * 32, warps * kProductTile * kProductTile * 4};
}

}  // namespace

Candidates product_candidates(const Step& step, const Machine& machine) {
  constexpr int kWarpsAtOnce = 16;  // On a multiprocessor.
  const ProductArguments a = tiles_of(step);
  const std::int64_t tiles = count_tiles(a);
  const bool turing = machine.kernels == KernelSet::Turing;
  Candidates candidates;
  for (int warps = 1; warps <= kProductMostWarps; warps *= 2) {
    if (warps > 1 && (warps * kProductSlice > a.depth || tiles * warps > 4 * kWarpsAtOnce * machine.multiprocessors))
      break;
    candidates.push_back({warps == 1 ? "matrix product" : formatted("matrix product /{}", warps),
                          [=, &step](const Memory& memory) { return bind(step, warps, turing, memory); }});
  }
  return candidates;
}

}  // namespace octile::cuda
