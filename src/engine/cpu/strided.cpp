// The steps that take any strides. Each cuts its operands into blocks, converts those to floats in the first-level
// cache, computes there and converts back, so that types, layouts and operations do not multiply each other.

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "engine/cpu/affine.h"
#include "engine/cpu/tiling.h"

namespace octile::cpu {
namespace {

Tiling elementwise_tiling(const Step& step) {
  std::vector<Axis> axes = axes_of(step);
  Axis columns = take_least(axes, vector_rank);
  Axis rows = take_least(axes, [](const Axis& axis) { return std::min(axis.strides[0], axis.strides[1]); });
  // A transposition takes blocks that use whole cache lines on both sides.
  const bool transposes = std::ranges::max(columns.strides) > 1;
  columns.step = std::min(columns.length, kBlockFloats / (transposes ? std::min<std::int64_t>(rows.length, 32) : 1));
  if (columns.step < columns.length) columns.step -= columns.step % kMaxLanes;
  rows.step = std::min(rows.length, kBlockFloats / columns.step);
  return {rows, columns, std::move(axes)};
}

/// Lines along one axis, whole, as the rows of blocks if they are long and contiguous and otherwise as their columns.
struct Lines {
  Lines(const Step& step, int index, std::int64_t lanes) : along{axis_of(step, index)} {
    others = axes_of(step, index);
    across = take_least(others, vector_rank);
    as_rows = across.length < lanes ? along.length > across.length : along.strides[1] == 1 && along.length >= 2 * lanes;
    along.step = along.length;
    const std::int64_t fitting = kBlockFloats / round_up(along.length, as_rows ? lanes : 1);
    across.step = std::min(across.length, as_rows ? std::max<std::int64_t>(fitting, 1)
                                                  : std::max<std::int64_t>(fitting / kMaxLanes, 4) * kMaxLanes);
  }

  [[nodiscard]] Tiling tiling() const {
    return as_rows ? Tiling(across, along, others) : Tiling(along, across, others);
  }

  Axis along;
  Axis across;
  std::vector<Axis> others;
  bool as_rows = false;
};

template <typename Index>
std::int64_t read_index(const std::byte* address) {
  Index index = 0;
  std::memcpy(&index, address, sizeof index);
  return index;
}

auto integer_reader(DataType type) {
  return type == DataType::Int64 ? read_index<std::int64_t> : read_index<std::int32_t>;
}

/// Wide integers make masks, which are too small to deserve vectors.
void load_integers(const Block& block, float* values, std::int64_t pitch) {
  const auto read = integer_reader(block.type);
  const std::int64_t size = element_size(block.type);
  for (std::int64_t row = 0; row < block.rows; ++row) {
    for (std::int64_t i = 0; i < block.columns; ++i) {
      values[row * pitch + i] =
          static_cast<float>(read(block.data + (row * block.row_stride + i * block.column_stride) * size));
    }
  }
}

/// Whether `combine_in_place` takes it as its right operand.
bool combines_in_place(const Block& block, int lanes) {
  return block.type == DataType::Float32 && block.column_stride <= 1 && block.columns % lanes == 0;
}

/// For a copy that takes from two runs in turn, as a channel shuffle does.
std::optional<Kernel> interleaving_kernel(const Step& step, const Machine& machine) {
  if (!is_plain_copy(step) || !same_format(step.inputs[0], step.outputs[0])) return std::nullopt;
  std::vector<Axis> axes = axes_of(step);
  const auto output_stride = [](const Axis& axis) { return axis.strides[0]; };
  const Axis pair = take_least(axes, output_stride);
  Axis columns = take_least(axes, output_stride);
  Axis rows = take_least(axes, output_stride);
  if (pair.length != 2 || pair.strides[0] != 1 || columns.strides[0] != 2 || columns.strides[1] != 1 ||
      !can_shuffle(step.inputs[0].type, columns.length)) {
    return std::nullopt;
  }
  columns.step = columns.length;
  rows.step = std::clamp<std::int64_t>(kBlockFloats / columns.step, 1, rows.length);
  const Tiling tiling(rows, columns, std::move(axes));
  const auto run = [=, vectors = machine.set.vectors, places = places_of(step)](std::int64_t item,
                                                                                Workspace& workspace) {
    const Tiling::Tile tile = tiling.at(item);
    vectors->interleave(tiling.block(tile, 1, places[1], workspace), pair.strides[1],
                        tiling.block(tile, 0, places[0], workspace));
  };
  return kernel_of_items("copy", tiling.count(), rows.step * columns.step, run);
}

}  // namespace

Kernel make_kernel(const Elementwise& elementwise, const Step& step, const Machine& machine) {
  if (std::optional<Kernel> kernel = affine_kernel(elementwise, step, machine)) return std::move(*kernel);
  if (std::optional<Kernel> kernel = interleaving_kernel(step, machine)) return std::move(*kernel);
  const Tiling tiling = elementwise_tiling(step);
  const bool colours = is_8bit(step.outputs[0].type) && tiling.rows().length == 3 && tiling.rows().strides[0] == 1 &&
                       tiling.columns().strides[0] == 4;
  const bool copies = elementwise.op == Elementwise::Op::Copy && elementwise.activation.kind == Activation::Kind::None;
  const bool integers = !is_float(step.inputs[0].type) && !is_8bit(step.inputs[0].type);
  const auto load = integers ? load_integers : machine.set.vectors->load;
  std::vector<Elementwise::Link> links = elementwise.chain;
  links.insert(links.begin(), {elementwise.op, elementwise.activation});
  const std::vector<Place> places = places_of(step);
  const auto run = [=, vectors = machine.set.vectors](std::int64_t item, Workspace& workspace) {
    const Tiling::Tile tile = tiling.at(item);
    const std::int64_t count = tile.rows * tile.columns;
    const auto block = [&](int operand) { return tiling.block(tile, operand, places[operand], workspace); };
    if (copies && !colours && !integers) return copy_block(*vectors, block(1), block(0), workspace);
    const Block output = block(0);
    if (const Block planes = block(1);
        copies && colours && planes.type == DataType::Float32 && planes.column_stride == 1)
      return vectors->store_colours(reinterpret_cast<const float*>(planes.data), planes.row_stride, output);
    const Block working = floats_like(output, workspace.first, tile.columns);
    Block result = block(1);  // So far. It stays where it lies until something must change it.
    const auto fetch_result = [&] {
      if (result.data != working.data) load(std::exchange(result, working), workspace.first, tile.columns);
    };
    if (!has_whole_vectors(result, vectors->lanes)) fetch_result();
    for (int next = 2; const Elementwise::Link& link : links) {
      const auto& [op, activation, product] = link;
      const bool activates = activation.kind != Activation::Kind::None;
      if (op != Elementwise::Op::Copy) {
        Block right = block(next++);
        const bool in_place = op != Elementwise::Op::Pow && tile.columns % vectors->lanes == 0;
        if (product || !in_place || !combines_in_place(right, vectors->lanes))
          vectors->load(std::exchange(right, floats_like(output, workspace.second, tile.columns)), workspace.second,
                        tile.columns);
        if (product) {
          auto* const factors = reinterpret_cast<float*>(workspace.scratch);
          vectors->load(block(next++), factors, tile.columns);
          vectors->combine(Elementwise::Op::Mul, workspace.second, factors, count);
        }
        if (in_place && &link == &links.back() && !activates && has_whole_vectors(output, vectors->lanes))
          return vectors->combine_in_place(op, result, right, output);
        if (in_place) {
          vectors->combine_in_place(op, std::exchange(result, working), right, working);
        } else {
          fetch_result();
          vectors->combine(op, workspace.first, workspace.second, count);
        }
      }
      fetch_result();
      if (activates) vectors->activate(function_of(activation), workspace.first, count);
    }
    (colours ? vectors->store_colours : vectors->store)(workspace.first, tile.columns, output);
  };
  Kernel kernel =
      kernel_of_items(copies ? "copy" : "elementwise", tiling.count(), tiling.rows().step * tiling.columns().step, run);
  if (std::ranges::any_of(links, &Elementwise::Link::product)) kernel.scratch_bytes = kBlockFloats * kWordBytes;
  return kernel;
}

Kernel make_kernel(const Reduction& reduction, const Step& step, const Machine& machine) {
  const Lines lines(step, reduction.axis, machine.set.vectors->lanes);
  const Tiling tiling = lines.tiling();
  const auto run = [=, op = reduction.op, vectors = machine.set.vectors, input = Place(step.inputs[0]),
                    output = Place(step.outputs[0])](std::int64_t item, Workspace& workspace) {
    const Tiling::Tile tile = tiling.at(item);
    const std::int64_t count = lines.as_rows ? tile.rows : tile.columns;
    constexpr float kInfinity = std::numeric_limits<float>::infinity();
    const Fold kind = op == Reduction::Op::Max ? Fold::Max : op == Reduction::Op::Min ? Fold::Min : Fold::Sum;
    std::fill_n(workspace.second, count, kind == Fold::Sum ? 0 : kind == Fold::Max ? -kInfinity : kInfinity);
    for (std::int64_t done = 0; done < lines.along.length; done += kBlockFloats / count) {
      Tiling::Tile part = tile;
      part.offsets[1] += done * lines.along.strides[1];
      (lines.as_rows ? part.columns : part.rows) = std::min(kBlockFloats / count, lines.along.length - done);
      const Block block = tiling.block(part, 1, input, workspace);
      const bool squares = op == Reduction::Op::SumOfSquares;
      const bool dense =
          has_whole_vectors(block, vectors->lanes) && (block.rows == 1 || block.row_stride == block.columns);
      const bool in_place = !squares && (lines.as_rows ? dense : block.column_stride == 1);
      if (!in_place) vectors->load(block, workspace.first, part.columns);
      if (squares) vectors->combine(Elementwise::Op::Mul, workspace.first, workspace.first, part.rows * part.columns);
      const Block values = in_place ? block : floats_like(block, workspace.first, part.columns);
      if (lines.as_rows) {
        vectors->fold_rows(kind, reinterpret_cast<const float*>(values.data), part.rows, part.columns,
                           workspace.second);
      } else {
        vectors->fold_columns(kind, values, workspace.second);
      }
    }
    if (op == Reduction::Op::Mean) {
      std::fill_n(workspace.first, count, static_cast<float>(lines.along.length));
      vectors->combine(Elementwise::Op::Div, workspace.second, workspace.first, count);
    }
    vectors->store(workspace.second, count,
                   output.block(workspace, tile.offsets[0], 1, 0, count, lines.across.strides[0]));
  };
  return kernel_of_items("reduce", tiling.count(), lines.along.length * lines.across.step, run);
}

Kernel make_kernel(const Softmax& softmax, const Step& step, const Machine& machine) {
  const Lines lines(step, softmax.axis, machine.set.vectors->lanes);
  const Tiling tiling = lines.tiling();
  const auto run = [=, as_rows = lines.as_rows, vectors = machine.set.vectors, input = Place(step.inputs[0]),
                    output = Place(step.outputs[0])](std::int64_t item, Workspace& workspace) {
    const Tiling::Tile tile = tiling.at(item);
    const std::int64_t pitch = round_up(tile.columns, vectors->lanes);
    auto* const values = reinterpret_cast<float*>(workspace.scratch);
    vectors->load(tiling.block(tile, 1, input, workspace), values, pitch);
    if (as_rows) {
      vectors->softmax_rows(values, tile.rows, tile.columns, pitch);
    } else {
      vectors->softmax_columns(values, tile.rows, pitch);
    }
    vectors->store(values, pitch, tiling.block(tile, 0, output, workspace));
  };
  Kernel kernel = kernel_of_items("softmax", tiling.count(), 4 * lines.along.length * lines.across.step, run);
  kernel.scratch_bytes = tiling.rows().step * round_up(tiling.columns().step, kMaxLanes) * kWordBytes;
  return kernel;
}

Kernel make_kernel(const Gather& /*gather*/, const Step& step, const Machine& machine) {
  const Operand& table = step.inputs[0];
  const Operand& indices = step.inputs[1];
  const Operand& result = step.outputs[0];
  // The third operand is the list of indices, which takes the place of the table's own middle axis.
  Axis columns{{table.shape[2], {result.strides[2], table.strides[2], 0}}, std::min(table.shape[2], kBlockFloats)};
  Axis rows{{table.shape[0], {result.strides[0], table.strides[0], 0}}};
  rows.step = std::min(rows.length, kBlockFloats / columns.step);
  if (columns.length == 1) std::swap(rows, columns);
  const Tiling tiling(rows, columns, {{{result.shape[1], {result.strides[1], 0, indices.strides[0]}}}});
  const auto read = integer_reader(indices.type);
  const auto run = [=, vectors = machine.set.vectors, length = table.shape[1], stride = table.strides[1],
                    input = Place(table), list = Place(indices),
                    output = Place(result)](std::int64_t item, Workspace& workspace) {
    Tiling::Tile tile = tiling.at(item);
    const std::int64_t index = read(list.address(workspace, tile.offsets[2]));
    tile.offsets[1] += checked_index(index, length, workspace) * stride;
    copy_block(*vectors, tiling.block(tile, 1, input, workspace), tiling.block(tile, 0, output, workspace), workspace);
  };
  return kernel_of_items("gather", tiling.count(), rows.step * columns.step, run);
}

}  // namespace octile::cpu
