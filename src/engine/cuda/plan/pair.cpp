// When two layers share a launch of kernels/warpgroup_pair.cu, and its layout.

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/epilogue.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

using Path = Epilogue::Path;

/// A launch that lacks only its addresses.
struct Layout {
  WarpgroupPair arguments;
  int tile = 0;              ///< In kPairTiles.
  Path path = Path::Levels;  ///< Of the second layer.
  int warpgroups = 1;
  int blocks = 1;
  int shared_bytes = 0;
};

bool is_pointwise_of_bytes(const Step& step) {
  const auto* convolution = std::get_if<Convolution>(&step.operation);
  if (convolution == nullptr || convolution->groups > 1 || convolution->planes || convolution->row_grids ||
      convolution->gate || is_narrow(step))
    return false;
  const Window& window = convolution->window;
  const Operand& input = step.inputs[0];
  const auto keeps_pixels = [&](int axis) {
    return window.kernel[axis] == 1 && window.stride[axis] == 1 && window.pad[axis] == 0 &&
           input.shape[2 + axis] == step.outputs[0].shape[2 + axis];
  };
  return is_8bit(input.type) && keeps_pixels(0) && keeps_pixels(1) && pixel_pitch(input) >= input.shape[1];
}

bool is_plain(const Step& step) {
  return choose_path(step, kPairChunk) == Path::Levels && step.gains.empty() &&
         !is_curve(std::get<Convolution>(step.operation).activation.kind);
}

bool are_chained(const Step& first, const Step& second) {
  if (!is_pointwise_of_bytes(first) || !is_pointwise_of_bytes(second)) return false;
  const Operand& middle = first.outputs[0];
  if (first.inputs.size() > 1 && !(is_plain(first) && is_plain(second))) return false;
  if (choose_path(first, kPairChunk) != Path::Levels || !is_same_view(middle, second.inputs[0])) return false;
  const Operand* residual = residual_of(second);
  if (residual == nullptr) return true;
  // It is fetched before the first layer has written anything, and may be overwritten while other tiles are read.
  const auto reads_other_rows = [&](const Operand& input) {
    return input.buffer == residual->buffer &&
           (input.offset != residual->offset || pixel_pitch(input) != pixel_pitch(*residual));
  };
  return residual->buffer != middle.buffer && std::ranges::none_of(first.inputs, reads_other_rows);
}

Layout lay_out(const Step& first, const Step& second, int tile, int warpgroups, const Machine& machine) {
  const int columns = kPairTiles[tile].columns;
  const std::int64_t depth = first.inputs[0].shape[1];
  Layout layout{.arguments = {.rows = raster_of(first.inputs[0]).count,
                              .slices = static_cast<int>(ceil_div(depth, kPairSliceBytes)),
                              .step_pairs = static_cast<int>(ceil_div(depth, 64)),
                              .middle = static_cast<int>(round_up(first.outputs[0].shape[1], kPairChunk))},
                .tile = tile,
                .path = choose_path(second, columns),
                .warpgroups = warpgroups};
  WarpgroupPair& a = layout.arguments;
  a.row_tiles = static_cast<int>(ceil_div(a.rows, 64));
  layout.blocks = std::min(a.row_tiles, machine.multiprocessors);
  auto& [inner, outer] = a.layers;
  inner.weight_bytes = a.slices * a.middle * kPairSliceBytes;
  outer.weight_bytes = static_cast<int>(round_up(a.middle, kPairSliceBytes)) * columns;
  inner.weights_at = warpgroups * kPairStages * a.slices * 64 * kPairSliceBytes;
  outer.weights_at = inner.weights_at + inner.weight_bytes;
  a.residual_at = outer.weights_at + outer.weight_bytes;
  a.barriers_at = a.residual_at + staging_bytes(second, layout.path, warpgroups * 64 * columns);
  const auto place_tables = [&](PairLayer& layer, const Step& step, int filters) {
    layer.columns_at = a.barriers_at;
    layer.gains_at = layer.columns_at + filters / 2 * static_cast<int>(sizeof(ColumnPair));
    a.barriers_at = layer.gains_at + (step.gains.empty() ? 0 : filters * static_cast<int>(sizeof(float)));
  };
  place_tables(inner, first, a.middle);
  place_tables(outer, second, columns);
  layout.shared_bytes = a.barriers_at + (warpgroups * kPairStages + 1) * 16;
  return layout;
}

void bind_layer(PairLayer& layer, const Step& step, Path path, int tile, int slices, ChannelOrder order,
                const Memory& memory) {
  const Columns columns = columns_of(step, tile, run_length(path, tile));
  const auto pack = [&] { return pack_slices(step, columns, slices, kPairSliceBytes, order); };
  layer.epilogue = bind_epilogue(step, path, columns, memory, ZeroPoint::InBiases);
  layer.weights = upload_weights(step, columns, order == ChannelOrder::Plain ? "pair" : "pair in runs", pack, memory);
}

Launch bind(const Pair& pair, const Layout& layout, Memory memory) {
  WarpgroupPair a = layout.arguments;
  a.backwards = pair.backwards;
  bind_layer(a.layers[0], *pair.first, Path::Levels, kPairChunk, a.slices, ChannelOrder::Plain, memory);
  a.multiplier = multiplier_of(pair.first->inputs[0].type);
  Step second = *pair.second;
  if (std::exchange(second.inputs[0].type, DataType::UInt8) == DataType::Int8) second.inputs[0].grid.zero_point += 128;
  memory.layer = 1;
  bind_layer(a.layers[1], second, layout.path, kPairTiles[layout.tile].columns,
             static_cast<int>(ceil_div(a.middle, kPairSliceBytes)), ChannelOrder::Runs, memory);
  if (!pair.keeps_middle) a.layers[0].epilogue.outputs[0].view.data = nullptr;
  const Operand& input = pair.first->inputs[0];
  const InputMap map{.data = view_of(input, memory).data,
                     .rank = 2,
                     .lengths = {static_cast<std::uint64_t>(input.shape[1]), static_cast<std::uint64_t>(a.rows)},
                     .byte_strides = {static_cast<std::uint64_t>(round_up(pixel_pitch(input), 16))},
                     .box_channels = kPairSliceBytes,
                     .box_pixels = 64};
  return {a, layout.tile, {1, layout.blocks}, layout.warpgroups * 128, layout.shared_bytes, {map}};
}

}  // namespace

Candidates pair_candidates(const Pair& pair, const Machine& machine) {
  const Step& first = *pair.first;
  const Step& second = *pair.second;
  if (machine.kernels != KernelSet::Hopper || !are_chained(first, second)) return {};
  const std::int64_t filters = second.outputs[0].shape[1];
  const auto* tile = std::ranges::find_if(kPairTiles, [&](const PairTile& t) { return t.columns >= filters; });
  const std::int64_t inner_weights = first.inputs[0].shape[1] * first.outputs[0].shape[1];
  if (tile == std::end(kPairTiles) || inner_weights > machine.shared_bytes_per_block) return {};
  if (const Path path = choose_path(second, tile->columns); path != Path::Levels && path != Path::Halves) return {};
  // A tile's chunks follow each other, so with few tiles two launches that spread the filters are quicker.
  constexpr int kLeastTiles = 2;  // To a multiprocessor.
  const bool has_many_tiles = raster_of(first.inputs[0]).count >= 64 * kLeastTiles * machine.multiprocessors;
  if (!has_many_tiles && first.outputs[0].shape[1] > kPairChunk) return {};
  Candidates candidates;
  for (int warpgroups = 2; warpgroups <= tile->max_warpgroups; ++warpgroups) {
    const Layout layout = lay_out(first, second, static_cast<int>(tile - kPairTiles), warpgroups, machine);
    if (layout.shared_bytes > machine.shared_bytes_per_block) break;
    candidates.push_back({formatted("wgmma pair {}x64x{}", warpgroups, tile->columns),
                          [pair, layout](const Memory& memory) { return bind(pair, layout, memory); }});
  }
  return candidates;
}

}  // namespace octile::cuda
