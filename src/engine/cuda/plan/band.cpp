// Tilings for kernels/band_convolution.cu.

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/epilogue.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

/// How a block's warps lie: 2^down along the pixels, 2^across along the filters and 2^split along the channels.
struct Tiling {
  int tile = 0;  ///< In kBandTiles.
  int down = 0;
  int across = 0;
  int split = 0;

  [[nodiscard]] int warps() const { return 1 << (down + across + split); }
  [[nodiscard]] int rows() const { return kBandTiles[tile].stack * 16 << down; }
  [[nodiscard]] int filters() const { return kBandTiles[tile].columns << across; }
};

/// Those that were the fastest for some layer.
constexpr Tiling kTilings[] = {{0, 2, 0, 0}, {0, 1, 1, 0}, {0, 0, 2, 0}, {0, 2, 1, 0}, {0, 1, 1, 1},
                               {0, 0, 1, 1}, {0, 0, 1, 2}, {0, 1, 0, 2}, {1, 2, 0, 0}, {1, 1, 1, 0},
                               {1, 0, 2, 0}, {1, 1, 0, 1}, {1, 0, 1, 1}, {1, 0, 0, 2}, {2, 2, 0, 0},
                               {2, 1, 1, 0}, {2, 1, 1, 1}, {2, 0, 1, 1}, {2, 0, 0, 2}, {2, 0, 0, 3}};

/// A launch that lacks only its addresses.
struct Layout {
  BandConvolution arguments;
  Epilogue::Path path;
  Extent blocks;
  int shared_bytes = 0;
};

std::int64_t reach_in_pixels(const Taps& taps, std::int64_t width, int y, int x) {
  return std::int64_t{y} * taps.dilation.y * width + std::int64_t{x} * taps.dilation.x;
}

std::int64_t halo_pixels(const Step& step) {
  const Taps taps = taps_of(std::get<Convolution>(step.operation).window);
  return reach_in_pixels(taps, step.inputs[0].shape[3], taps.kernel.y - 1, taps.kernel.x - 1);
}

bool suits_bands(const Step& step, const Machine& machine) {
  const auto& convolution = std::get<Convolution>(step.operation);
  const Window& window = convolution.window;
  const Operand& input = step.inputs[0];
  const auto keeps_size = [&](int axis) {
    return window.stride[axis] == 1 && input.shape[2 + axis] == step.outputs[0].shape[2 + axis] &&
           window.pad[axis] <= (window.kernel[axis] - 1) * window.dilation[axis];
  };
  return (machine.kernels == KernelSet::Ampere ||
          (machine.kernels == KernelSet::Hopper && pads_with_zero_point(step))) &&
         !convolution.gate && input.type != DataType::Float32 && keeps_size(0) && keeps_size(1) &&
         window.kernel[0] * window.kernel[1] < kBandMostTaps && pixel_pitch(input) > 0 &&
         halo_pixels(step) * 32 < machine.shared_bytes_per_block;
}

BandConvolution tiled_arguments(const Step& step, const Tiling& tiling) {
  const Operand& input = step.inputs[0];
  const auto element_bytes = static_cast<int>(element_size(input.type));
  BandConvolution a{.pixel_bytes = pixel_pitch(input) * element_bytes,
                    .element_bytes = element_bytes,
                    .channel_bytes = static_cast<int>(input.shape[1]) * element_bytes,
                    .padding = padding_of(input),
                    .multiplier = multiplier_of(input.type),
                    .groups = groups_of(step),
                    .taps = taps_of(std::get<Convolution>(step.operation).window),
                    .positions = raster_of(input),
                    .down_bits = tiling.down,
                    .across_bits = tiling.across,
                    .split_bits = tiling.split,
                    .tile_rows = tiling.rows()};
  const int taps = a.taps.kernel.y * a.taps.kernel.x;
  const int step_bytes = 32 << tiling.split;
  const auto depth = static_cast<int>(ceil_div(channel_span(step, tiling.filters()) * element_bytes, step_bytes));
  a.dilation_y = divisor(a.taps.dilation.y);
  a.dilation_x = divisor(a.taps.dilation.x);
  for (int tap = 0; tap < taps; tap += a.taps.kernel.x) a.first_taps |= 1U << tap;
  a.row_tiles = static_cast<int>(ceil_div(a.positions.count, a.tile_rows));
  a.lead = static_cast<int>(a.taps.pad.y * input.shape[3]) + a.taps.pad.x;
  a.band_pixels = a.tile_rows + static_cast<int>(halo_pixels(step));
  a.steps = static_cast<int>(round_up(depth * taps, 2));
  a.slice_steps = kBandSliceSteps * taps;
  a.slices = static_cast<int>(ceil_div(depth, kBandSliceSteps));
  a.slice_bytes = std::min(depth, kBandSliceSteps) * step_bytes;
  a.piece_bits = static_cast<int>(std::bit_width(a.slice_bytes / 16 - 1U));
  a.row_bytes = a.slice_bytes + 16;  // An odd number of pieces, so that ldmatrix meets no bank conflict.
  a.stage_bytes = static_cast<int>(round_up(std::int64_t{a.band_pixels} * a.row_bytes, 128));
  std::ranges::fill(a.places, kBandMostTaps - 1);
  for (int i = 0; i < std::min(depth, kBandSliceSteps) * taps; ++i) {
    const int tap = i % taps;
    const auto pixel = reach_in_pixels(a.taps, input.shape[3], tap / a.taps.kernel.x, tap % a.taps.kernel.x);
    a.places[i] = static_cast<std::uint32_t>(pixel * a.row_bytes + i / taps * step_bytes) * kBandMostTaps + tap;
  }
  return a;
}

/// With as many blocks to a multiprocessor, and then as many stages, as fit.
std::optional<Layout> lay_out(const Step& step, const Tiling& tiling, const Machine& machine) {
  const BandTile& tile = kBandTiles[tiling.tile];
  Layout layout{tiled_arguments(step, tiling), choose_path(step, tile.columns)};
  BandConvolution& a = layout.arguments;
  const auto filter_tiles = static_cast<int>(ceil_div(step.outputs[0].shape[1], tiling.filters()));
  const int split_bytes = tiling.split == 0 ? 0 : tiling.warps() / 2 * tile.stack * 16 * tile.columns * 4;
  for (int blocks = tile.most_warps / tiling.warps(); blocks > 0; --blocks) {
    const int spread = std::clamp(machine.multiprocessors * blocks / filter_tiles, 1, a.row_tiles);
    layout.blocks = {tiling.split > 0 ? a.row_tiles : spread, filter_tiles};
    const std::int64_t loads = ceil_div(a.row_tiles, layout.blocks.y) * a.slices;
    for (a.stages = kBandDeepStages; a.stages >= 2; --a.stages) {
      a.padding_at = std::max(static_cast<int>(std::min<std::int64_t>(a.stages, loads)) * a.stage_bytes, split_bytes);
      a.residual_at = a.padding_at + 128;
      a.columns_at = a.residual_at + staging_bytes(step, layout.path, tiling.rows() * tiling.filters());
      layout.shared_bytes = a.columns_at + tiling.filters() / 2 * static_cast<int>(sizeof(ColumnPair));
      if (layout.shared_bytes <= shared_bytes_for(machine, blocks)) return layout;
    }
  }
  return std::nullopt;
}

/// Leaves out tilings that cannot win, to keep tuning short.
bool is_promising(const Tiling& tiling, const Layout& layout, const Machine& machine) {
  const BandConvolution& a = layout.arguments;
  const std::int64_t warps = std::int64_t{a.row_tiles} * layout.blocks.x * tiling.warps();
  if (tiling.split == 0) return true;
  return a.steps >= kBandSliceSteps && a.channel_bytes >= 32 << tiling.split && warps <= 32 * machine.multiprocessors;
}

Launch bind(const Step& step, const Tiling& tiling, const Layout& layout, const Memory& memory) {
  const int width = kBandTiles[tiling.tile].columns;
  const Columns columns = columns_of(step, tiling.filters(), run_length(layout.path, width));
  BandConvolution a = layout.arguments;
  const auto pack = [&] { return pack_split_fragments(step, columns, width, a.steps, 1 << tiling.split); };
  a.epilogue = bind_epilogue(step, layout.path, columns, memory, ZeroPoint::InBiases);
  a.stages_residual = a.columns_at > a.residual_at;
  a.input = view_of(step.inputs[0], memory).data;
  a.weights = upload_weights(step, columns, formatted("band {}/{}", width, tiling.split), pack, memory);
  return {a, tiling.tile, layout.blocks, tiling.warps() * 32, layout.shared_bytes};
}

}  // namespace

Candidates band_candidates(const Step& step, const Machine& machine) {
  if (!suits_bands(step, machine)) return {};
  Candidates candidates;
  for (const Tiling& tiling : kTilings) {
    if (is_wasteful(step, tiling.filters())) continue;
    const std::optional<Layout> layout = lay_out(step, tiling, machine);
    if (!layout || !is_promising(tiling, *layout, machine)) continue;
    const BandTile& tile = kBandTiles[tiling.tile];
    candidates.push_back(
        {formatted("band {}x{} *{}x{}x{}", tile.stack * 16, tile.columns, 1 << tiling.down, 1 << tiling.across,
                   1 << tiling.split),
         [&step, tiling, layout](const Memory& memory) { return bind(step, tiling, *layout, memory); }});
  }
  return candidates;
}

}  // namespace octile::cuda
