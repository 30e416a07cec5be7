// Tilings and pipelines for kernels/warpgroup_convolution.cu.

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/epilogue.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

// Limits of TMA's im2col mode.
constexpr int kMaxLoadPixels = 1024;
constexpr int kMaxCorner = 127;
constexpr int kMaxVolumeCorner = 15;
constexpr int kMaxStep = 8;

/// The positions that a kernel numbers in each image.
struct Canvas {
  bool halo = false;
  Extent size;
  int halo_pixels = 0;
};

struct Tiling {
  int tile = 0;  ///< In kWarpgroupTiles.
  int warpgroups = 1;
  int blocks_per_multiprocessor = 1;
  bool resident = false;
  bool turns = false;
};

/// A launch that lacks only its addresses.
struct Layout {
  WarpgroupConvolution arguments;
  Epilogue::Path path;
  Extent blocks;
  int shared_bytes = 0;
};

int reach(const Window& window, int axis) { return (window.kernel[axis] - 1) * window.dilation[axis]; }

/// The far padding of one row or image is the near padding of the next, so only the larger takes room.
int padded_length(const Step& step, const Window& window, int axis) {
  const auto input = static_cast<int>(step.inputs[0].shape[2 + axis]);
  const auto output = static_cast<int>(step.outputs[0].shape[2 + axis]);
  const int read = output + reach(window, axis);
  return std::min(read, std::max({input + window.pad[axis], read - window.pad[axis], output}));
}

InputMap input_map_of(const Step& step, const Canvas& canvas) {
  const Operand& input = step.inputs[0];
  const auto& convolution = std::get<Convolution>(step.operation);
  const Taps taps = taps_of(convolution.window);
  const Extent size = extent_of(input);
  InputMap map{.element_bytes = static_cast<int>(element_size(input.type)),
               .windows = true,
               .lengths = {static_cast<std::uint64_t>(input.shape[1])},
               .lower_corner = {-taps.pad.x, -taps.pad.y},
               .upper_corner = {(canvas.size.x - 1) * taps.stride.x - taps.pad.x - (size.x - 1),
                                (canvas.size.y - 1) * taps.stride.y - taps.pad.y - (size.y - 1)},
               .step = {taps.stride.x, taps.stride.y, 1}};
  std::int64_t dense = round_up(input.shape[1] * map.element_bytes, 16);
  for (int depth = 0; const int axis : {3, 2, 0}) {
    map.byte_strides[depth] =
        input.shape[axis] == 1 || input.strides.empty() ? dense : input.strides[axis] * map.element_bytes;
    dense = static_cast<std::int64_t>(map.byte_strides[depth]) * input.shape[axis];
    map.lengths[++depth] = input.shape[axis];
  }
  if (const std::optional<Planes>& planes = convolution.planes) {
    map.rank = 5;
    map.lengths[4] = std::exchange(map.lengths[3], planes->inputs) / planes->inputs;
    map.byte_strides[3] = map.byte_strides[2] * planes->inputs;
    map.lower_corner[2] = -planes->pad;
    map.upper_corner[2] = static_cast<int>((planes->outputs - 1) * planes->stride - planes->pad - (planes->inputs - 1));
    map.step[2] = planes->stride;
  } else if (taps.kernel.y * taps.kernel.x * taps.stride.y * taps.stride.x == 1 && taps.pad.y + taps.pad.x == 0 &&
             canvas.size.y == size.y && canvas.size.x == size.x && pixel_pitch(input) > 0) {
    map.rank = 2;
    map.windows = false;
    map.lengths[1] = raster_of(input).count;
    map.byte_strides[0] = pixel_pitch(input) * map.element_bytes;
  }
  return map;
}

/// With so much `room` before the corners reach their limit.
bool is_loadable(const Step& step, const Canvas& canvas, int room = 0) {
  const InputMap map = input_map_of(step, canvas);
  if (map.byte_strides[0] < map.lengths[0] * map.element_bytes) return false;
  if (!map.windows) return true;
  const auto& convolution = std::get<Convolution>(step.operation);
  const Planes planes = convolution.planes.value_or(Planes{});
  int farthest =
      std::max({reach(convolution.window, 0), reach(convolution.window, 1), (planes.kernel - 1) * planes.dilation});
  for (int axis = 0; axis < 3; ++axis)
    farthest = std::max({farthest, -map.lower_corner[axis], std::abs(map.upper_corner[axis])});
  const std::int64_t positions = step.outputs[0].shape[0] * canvas.size.y * canvas.size.x;
  return farthest + room <= (convolution.planes ? kMaxVolumeCorner : kMaxCorner) &&
         std::ranges::max(map.step) <= kMaxStep &&
         std::ranges::is_sorted(std::span(map.byte_strides).first(map.rank - 1)) &&
         positions < std::numeric_limits<int>::max() - kMaxLoadPixels;
}

std::vector<Canvas> canvases_of(const Step& step) {
  const Window& window = std::get<Convolution>(step.operation).window;
  std::vector<Canvas> canvases{{.size = extent_of(step.outputs[0])}};
  const int taps = window.kernel[0] * window.kernel[1];
  if (taps > 1 && taps <= kMaxHaloTaps && window.stride[0] * window.stride[1] == 1) {
    const Extent size{padded_length(step, window, 0), padded_length(step, window, 1)};
    canvases.push_back({true, size, reach(window, 0) * size.x + reach(window, 1)});
  }
  std::erase_if(canvases, [&](const Canvas& canvas) { return !is_loadable(step, canvas); });
  return canvases;
}

std::int64_t pixel_bytes(const Step& step) { return step.inputs[0].shape[1] * element_size(step.inputs[0].type); }

/// The widest slice that does not multiply too many zeros, nor reach into the next plane.
int slice_bytes_for(const Step& step, std::int64_t channel_bytes) {
  int slice = 128;
  if (std::get<Convolution>(step.operation).planes) return static_cast<int>(std::gcd(pixel_bytes(step), slice));
  while (3 * round_up(channel_bytes, slice) > 4 * round_up(channel_bytes, 32)) slice /= 2;
  return slice;
}

WarpgroupConvolution tiled_arguments(const Step& step, const Canvas& canvas, int tile_rows, int columns) {
  const Operand& input = step.inputs[0];
  WarpgroupConvolution a{.multiplier = multiplier_of(input.type),
                         .groups = groups_of(step),
                         .taps = taps_of(std::get<Convolution>(step.operation).window),
                         .positions = raster(step.outputs[0].shape[0], canvas.size.y, canvas.size.x),
                         .output = extent_of(step.outputs[0]),
                         .halo = canvas.halo};
  if (const std::optional<Planes>& planes = std::get<Convolution>(step.operation).planes) {
    a.output_planes = divisor(planes->outputs);
    a.plane_taps = planes->kernel;
    a.plane_stride = planes->stride;
    a.plane_dilation = planes->dilation;
    a.plane_pad = planes->pad;
  }
  const std::int64_t channel_bytes = channel_span(step, columns) * element_size(input.type);
  const int taps = a.taps.kernel.y * a.taps.kernel.x;
  a.slice_bytes = slice_bytes_for(step, channel_bytes);
  a.slice_channels = a.slice_bytes / static_cast<int>(element_size(input.type));
  a.slices = static_cast<int>(ceil_div(channel_bytes, a.slice_bytes));
  a.row_tiles = static_cast<int>(ceil_div(a.positions.count, tile_rows));
  a.taps_per_load = canvas.halo ? taps : 1;
  a.loads_per_tile = a.slices * taps / a.taps_per_load;
  for (int tap = 0; tap < a.taps_per_load; ++tap) {
    const int pixel =
        tap / a.taps.kernel.x * a.taps.dilation.y * canvas.size.x + tap % a.taps.kernel.x * a.taps.dilation.x;
    a.tap_offsets[tap] = pixel * a.slice_bytes / 16;
  }
  a.input_load_bytes = (tile_rows + canvas.halo_pixels) * a.slice_bytes;
  a.input_stage_bytes = static_cast<int>(round_up(a.input_load_bytes, 1024));
  return a;
}

/// Divides `room` between the two rings, and returns the bytes that the weights take, or nothing if they do not fit.
std::optional<int> size_rings(WarpgroupConvolution& a, int columns, int tiles_per_block, int room) {
  const int loads =
      static_cast<int>(std::min<std::int64_t>(std::int64_t{a.loads_per_tile} * tiles_per_block, kMaxStages));
  const int weight_stage = columns * a.slice_bytes;
  const std::int64_t all_weights = std::int64_t{a.loads_per_tile} * a.taps_per_load * weight_stage;
  if (a.resident) {
    if (all_weights > room) return std::nullopt;
    a.weight_stages = 1;
    a.input_stages = std::min(loads, (room - static_cast<int>(all_weights)) / a.input_stage_bytes);
    return a.input_stages >= std::min(loads, a.halo ? 2 : 3) ? std::optional<int>(all_weights) : std::nullopt;
  }
  a.input_stages = std::min(loads, a.halo ? 2 : room / (a.input_stage_bytes + weight_stage));
  a.weight_stages = std::min(kMaxStages, (room - a.input_stages * a.input_stage_bytes) / weight_stage);
  // Streaming is pointless where all the weights would fit.
  if (a.input_stages < std::min(loads, 2) || a.weight_stages < 3 || a.weight_stages * weight_stage >= all_weights) {
    return std::nullopt;
  }
  return a.weight_stages * weight_stage;
}

/// Leaves out tilings that cannot win, to keep tuning short.
bool is_promising(const Tiling& tiling, const Layout& layout, const Machine& machine) {
  const int filter_tiles = layout.blocks.x;
  const std::int64_t tiles = std::int64_t{layout.arguments.row_tiles} * filter_tiles;
  const WarpgroupTile& tile = kWarpgroupTiles[tiling.tile];
  if (tiling.turns)
    return layout.arguments.row_tiles > layout.blocks.y * (tiling.warpgroups - 1) &&
           (tile.columns > 32 || filter_tiles == 1);
  const int area = tile.stack * tiling.warpgroups * tile.columns;
  const int groups_at_once = tiling.warpgroups * tiling.blocks_per_multiprocessor;
  if (tiles <= std::int64_t{machine.multiprocessors} * (tiling.blocks_per_multiprocessor - 1)) return false;
  if (tiles * 4 < machine.multiprocessors && area > 64) return false;
  if (tiles > machine.multiprocessors * 4 && groups_at_once == 1) return false;
  return tiles <= machine.multiprocessors * 16 || tile.columns > 32 || filter_tiles == 1 || tile.stack > 1;
}

std::optional<Layout> lay_out(const Step& step, const Canvas& canvas, const Tiling& tiling, const Machine& machine) {
  const WarpgroupTile& tile = kWarpgroupTiles[tiling.tile];
  const int tile_rows = (tiling.turns ? 1 : tiling.warpgroups) * tile.stack * 64;
  if (tile_rows + canvas.halo_pixels > kMaxLoadPixels || !suits_gate(step, tile.columns)) return std::nullopt;
  Layout layout{tiled_arguments(step, canvas, tile_rows, tile.columns), choose_path(step, tile.columns)};
  WarpgroupConvolution& a = layout.arguments;
  a.resident = tiling.resident;
  a.turns = tiling.turns;
  const auto filter_tiles = static_cast<int>(ceil_div(columns_needed(step), tile.columns));
  const int slots = machine.multiprocessors * tiling.blocks_per_multiprocessor;
  layout.blocks = {std::clamp(slots / filter_tiles, 1, a.row_tiles), filter_tiles};
  const auto tiles_per_block = static_cast<int>(ceil_div(a.row_tiles, layout.blocks.y));

  const int staging = staging_bytes(step, layout.path, tiling.warpgroups * tile.stack * 64 * tile.columns);
  const int table =
      tile.columns / 2 * static_cast<int>(sizeof(ColumnPair) + (step.gains.empty() ? 0 : 2 * sizeof(float)));
  const int room = shared_bytes_for(machine, tiling.blocks_per_multiprocessor) - staging - table - kBarrierBytes;
  const std::optional<int> weights = room > 0 ? size_rings(a, tile.columns, tiles_per_block, room) : std::nullopt;
  if (!weights) return std::nullopt;
  a.weights_at = a.input_stages * a.input_stage_bytes;
  a.residual_at = a.weights_at + *weights;
  a.columns_at = a.residual_at + staging;
  a.barriers_at = a.columns_at + table;
  layout.shared_bytes = a.barriers_at + kBarrierBytes;
  // Long-running blocks start wherever the previous kernel frees room first. Were there room for one more, some
  // multiprocessors would get twice the work and others none.
  if (tiles_per_block > 1) {
    layout.shared_bytes =
        std::max(layout.shared_bytes, shared_bytes_for(machine, tiling.blocks_per_multiprocessor + 1) + 128);
  }
  return layout;
}

Launch bind(const Step& step, const Canvas& canvas, const Tiling& tiling, const Layout& layout, const Memory& memory) {
  const WarpgroupTile& tile = kWarpgroupTiles[tiling.tile];
  const Columns columns = columns_of(step, tile.columns, run_length(layout.path, tile.columns));
  WarpgroupConvolution a = layout.arguments;
  a.epilogue = bind_epilogue(step, layout.path, columns, memory, ZeroPoint::InBiases);
  const auto pack = [&] { return pack_slices(step, columns, a.slices, a.slice_bytes); };
  a.weights = upload_weights(step, columns, "slices", pack, memory);
  a.weight_block_pitch = columns.count * a.slice_bytes;
  InputMap map = input_map_of(step, canvas);
  a.matrix = !map.windows;
  map.data = view_of(step.inputs[0], memory).data;
  map.box_channels = a.slice_channels;
  map.box_pixels = a.matrix ? tile.stack * 64 : a.input_load_bytes / a.slice_bytes;
  return {a, tiling.tile, layout.blocks, tiling.warpgroups * 128 + tile.loader_threads, layout.shared_bytes, {map}};
}

std::vector<Tiling> all_tilings() {
  std::vector<Tiling> tilings;
  for (int index = 0; index < std::ssize(kWarpgroupTiles); ++index) {
    const WarpgroupTile& tile = kWarpgroupTiles[index];
    const std::int64_t most_threads = round_up(tile.max_warpgroups * 128 + tile.loader_threads, 128);
    for (int warpgroups = 1; warpgroups <= tile.max_warpgroups; ++warpgroups) {
      for (int blocks = 1; blocks * (warpgroups * 128 + tile.loader_threads) <= most_threads; ++blocks) {
        for (const bool resident : {true, false}) tilings.push_back({index, warpgroups, blocks, resident});
        if (warpgroups == tile.max_warpgroups) tilings.push_back({index, warpgroups, blocks, true, true});
      }
    }
  }
  return tilings;
}

std::string name_of(const Tiling& tiling, bool halo) {
  const WarpgroupTile& tile = kWarpgroupTiles[tiling.tile];
  return formatted("wgmma {}x{}x{} *{}{}{}{}", tiling.warpgroups, tile.stack * 64, tile.columns,
                   tiling.blocks_per_multiprocessor, halo ? " halo" : "", tiling.resident ? " resident" : "",
                   tiling.turns ? " turns" : "");
}

bool suits_warpgroups(const Step& step, const Machine& machine) {
  return machine.kernels == KernelSet::Hopper && step.inputs[0].type != DataType::Float32 &&
         !pads_with_zero_point(step);
}

Candidate candidate_of(std::string name, const Step& step, const Canvas& canvas, const Tiling& tiling, Layout layout,
                       bool backwards) {
  layout.arguments.backwards = backwards;
  return {std::move(name), [=, &step](const Memory& memory) { return bind(step, canvas, tiling, layout, memory); }};
}

}  // namespace

std::optional<std::string> planes_refusal(const Step& step, const Machine& machine) {
  if (!std::get<Convolution>(step.operation).planes) return std::nullopt;
  // At other sizes the far corners move by less than a stride.
  const bool loads = suits_warpgroups(step, machine) && pixel_bytes(step) % 32 == 0 &&
                     is_loadable(step, {.size = extent_of(step.outputs[0])}, kMaxStep);
  return loads ? std::nullopt
               : std::optional<std::string>(
                     "only wgmma reads volumes, in pixels of a multiple of 32 bytes and with small windows");
}

Candidates warpgroup_candidates(const Step& step, const Machine& machine, bool backwards) {
  if (!suits_warpgroups(step, machine)) return {};
  Candidates candidates;
  for (const Canvas& canvas : canvases_of(step)) {
    for (const Tiling& tiling : all_tilings()) {
      if (is_wasteful(step, kWarpgroupTiles[tiling.tile].columns)) continue;
      const std::optional<Layout> layout = lay_out(step, canvas, tiling, machine);
      if (layout && is_promising(tiling, *layout, machine))
        candidates.push_back(candidate_of(name_of(tiling, canvas.halo), step, canvas, tiling, *layout, backwards));
    }
  }
  return candidates;
}

std::optional<Candidate> named_warpgroup_candidate(const Step& step, const Machine& machine, bool backwards,
                                                   std::string_view name) {
  static const auto kByName = [] {
    std::map<std::string, std::pair<Tiling, bool>, std::less<>> all;
    for (const Tiling& tiling : all_tilings()) {
      for (const bool halo : {false, true}) all[name_of(tiling, halo)] = {tiling, halo};
    }
    return all;
  }();
  const auto named = kByName.find(name);
  if (named == kByName.end() || !suits_warpgroups(step, machine)) return std::nullopt;
  const auto& [tiling, halo] = named->second;
  for (const Canvas& canvas : canvases_of(step)) {
    if (const auto layout = canvas.halo == halo ? lay_out(step, canvas, tiling, machine) : std::nullopt)
      return candidate_of(named->first, step, canvas, tiling, *layout, backwards);
  }
  return std::nullopt;
}

}  // namespace octile::cuda
