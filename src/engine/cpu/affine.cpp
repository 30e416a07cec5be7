// These steps are what ends a convolution, with the input in place of its sums. So they take one pass.

#include "engine/cpu/affine.h"

#include "engine/cpu/epilogue.h"
#include "engine/cpu/tiling.h"

namespace octile::cpu {
namespace {

constexpr std::int64_t kTileColumns = 128;
constexpr std::int64_t kTileElements = 8192;
constexpr std::int64_t kLeastLength = 8;  ///< Of rows and columns.

/// Positions among the output and the inputs; 0 for none.
struct Roles {
  int source = 1;
  int factors = 2;
  int terms = 0;
  int residual = 0;
};

std::optional<Roles> find_roles(const Elementwise& elementwise, const Step& step, const Axis& rows,
                                const Axis& columns) {
  const auto is_fixed = [&](int place) { return rows.strides[place] == 0; };
  const auto streams = [&](int place) { return is_8bit(step.inputs[place - 1].type) && columns.strides[place] == 1; };
  Roles roles;
  if (is_fixed(roles.source)) std::swap(roles.source, roles.factors);
  if (!is_fixed(roles.factors) || columns.strides[roles.factors] == 0) return std::nullopt;
  Activation::Kind before = elementwise.activation.kind;
  for (int place = 3; const Elementwise::Link& link : elementwise.chain) {
    int& role = is_fixed(place) ? roles.terms : roles.residual;
    if (link.op != Elementwise::Op::Add || link.product || before != Activation::Kind::None || role != 0)
      return std::nullopt;
    role = place++;
    before = link.activation.kind;
  }
  const bool whole_floats = step.inputs[roles.source - 1].type == DataType::Float32 &&
                            columns.strides[roles.source] == 1 && columns.length % kMaxLanes == 0;
  const bool fits =
      roles.residual == 0 ? streams(roles.source) || whole_floats : streams(roles.source) && streams(roles.residual);
  return fits ? std::optional(roles) : std::nullopt;
}

struct AffineTiles {
  void operator()(std::int64_t item, Workspace& workspace) const {
    const Tiling::Tile tile = tiling.at(item);
    const auto block = [&](int place) { return tiling.block(tile, place, places[place], workspace); };
    const auto load_row = [&](int place, float* values) {
      Block row = block(place);
      row.rows = 1;
      vectors->load(row, values, tile.columns);
    };
    const Block source = block(roles.source);
    const Block output = block(0);
    Requantization work = constants;
    work.sums = source.data;
    work.sums_type = source.type;
    work.sums_pitch = source.row_stride;
    work.pixels = tile.rows;
    work.channels = static_cast<int>(tile.columns);
    work.scales = workspace.first;
    work.biases = workspace.second;
    work.output = reinterpret_cast<std::uint8_t*>(output.data);
    work.output_pitch = output.row_stride;
    float offset = 0;
    if (roles.residual != 0) {
      const Block residual = block(roles.residual);
      work.residual = reinterpret_cast<const std::uint8_t*>(residual.data);
      work.signed_residual = residual.type == DataType::Int8;
      work.residual_pitch = residual.row_stride;
      work.residual_scale = residual.grid.scale / output.grid.scale;
      offset = work.residual_scale * static_cast<float>(residual.grid.zero_point);
    }
    load_row(roles.factors, workspace.first);
    std::fill_n(workspace.second, tile.columns, 0.0F);
    if (roles.terms != 0) load_row(roles.terms, workspace.second);
    const float ratio = source.grid.scale / output.grid.scale;
    const auto zero_point = static_cast<float>(source.grid.zero_point);
    for (std::int64_t i = 0; i < tile.columns; ++i) {
      workspace.first[i] *= ratio;
      workspace.second[i] = workspace.second[i] / output.grid.scale - workspace.first[i] * zero_point - offset;
    }
    vectors->requantize(work);
  }

  const VectorKernels* vectors;
  Tiling tiling;
  Roles roles;
  Requantization constants;
  std::vector<Place> places;
};

}  // namespace

std::optional<Kernel> affine_kernel(const Elementwise& elementwise, const Step& step, const Machine& machine) {
  const Operand& output = step.outputs[0];
  if (elementwise.op != Elementwise::Op::Mul || !is_8bit(output.type) || !(output.grid.scale > 0)) return std::nullopt;
  const Activation& last = elementwise.chain.empty() ? elementwise.activation : elementwise.chain.back().activation;
  if (!only_clips(last)) return std::nullopt;
  std::vector<Axis> axes = axes_of(step);
  const auto output_stride = [](const Axis& axis) { return axis.strides[0]; };
  Axis columns = take_least(axes, output_stride);
  Axis rows = take_least(axes, output_stride);
  if (columns.strides[0] != 1 || std::min(columns.length, rows.length) < kLeastLength) return std::nullopt;
  const std::optional<Roles> roles = find_roles(elementwise, step, rows, columns);
  if (!roles) return std::nullopt;
  columns.step = std::min(columns.length, piece_length(columns.length, kTileColumns, 2 * kMaxLanes));
  rows.step = piece_length(rows.length, kTileElements / columns.step);
  const Tiling tiling(rows, columns, std::move(axes));
  return kernel_of_items("affine", tiling.count(), rows.step * columns.step,
                         AffineTiles{machine.set.vectors, tiling, *roles, rounding_to(output, last), places_of(step)});
}

}  // namespace octile::cpu
