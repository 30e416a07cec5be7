// Tilings for kernels/warp_convolution.cu.

#include <algorithm>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/epilogue.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

struct Layout {
  int tile = 0;  ///< In kWarpTiles.
  int rows = 0;
  int filters = 0;
  int pieces_per_tap = 0;
  int steps = 0;
  int slices = 0;
  int stages = 0;
  Epilogue::Path path = Epilogue::Path::General;
  int shared_bytes = 0;
};

Layout lay_out(const Step& step, int index, int stages) {
  const WarpTile& tile = kWarpTiles[index];
  const Window& window = std::get<Convolution>(step.operation).window;
  Layout layout{.tile = index,
                .rows = 4 / tile.across * tile.stack * 16,
                .filters = tile.across * tile.columns,
                .path = choose_path(step, tile.columns)};
  layout.pieces_per_tap = static_cast<int>(ceil_div(channel_span(step, layout.filters), groups_of(step).alignment));
  layout.steps =
      static_cast<int>(ceil_div(std::int64_t{window.kernel[0]} * window.kernel[1] * layout.pieces_per_tap, 2));
  layout.slices = static_cast<int>(ceil_div(layout.steps, kWarpSliceBytes / 32));
  layout.stages = stages;
  layout.shared_bytes = std::min(layout.slices, layout.stages) * (layout.rows + layout.filters) * kWarpSliceBytes +
                        layout.filters / 2 * static_cast<int>(sizeof(ColumnPair)) +
                        staging_bytes(step, layout.path, layout.rows * layout.filters);
  return layout;
}

const std::byte* upload_padding(const Operand& input, const Memory& memory) {
  const auto level = static_cast<std::byte>(input.grid.zero_point);
  return once({"padding"}, memory, [&] { return upload(Bytes(kPaddingBytes, level), memory); });
}

Launch bind(const Step& step, const Layout& layout, const Machine& machine, const Memory& memory) {
  const Operand& input = step.inputs[0];
  const Columns columns = columns_of(step, layout.filters, run_length(layout.path, kWarpTiles[layout.tile].columns));
  const Taps taps = taps_of(std::get<Convolution>(step.operation).window);
  const auto pack = [&] {
    return pack_rows(step, columns, layout.pieces_per_tap * 16, layout.slices * kWarpSliceBytes);
  };
  const WarpConvolution a{.epilogue = bind_epilogue(step, layout.path, columns, memory),
                          .input = image_of(input, memory),
                          .weights = upload_weights(step, columns, "rows", pack, memory),
                          .initial_sums = upload_initial_sums(step, columns, memory),
                          .padding = upload_padding(input, memory),
                          .multiplier = multiplier_of(input.type),
                          .turing = machine.kernels == KernelSet::Turing,
                          .splits_floats = machine.splits_floats,
                          .groups = groups_of(step),
                          .taps = taps,
                          .kernel_width = divisor(taps.kernel.x),
                          .pieces_per_tap = divisor(layout.pieces_per_tap),
                          .filter_tiles = divisor(columns.count / columns.tile),
                          .positions = raster_of(step.outputs[0]),
                          .steps = layout.steps,
                          .slices = layout.slices,
                          .stages = layout.stages};
  const auto blocks = static_cast<int>(ceil_div(a.positions.count, layout.rows) * a.filter_tiles.value);
  return {a, layout.tile, {1, blocks}, kWarpTileThreads, layout.shared_bytes};
}

}  // namespace

Candidates warp_candidates(const Step& step, const Machine& machine) {
  const bool floats = step.inputs[0].type == DataType::Float32;
  const bool turing = machine.kernels == KernelSet::Turing;
  Candidates candidates;
  for (int index = 0; index < std::ssize(kWarpTiles); ++index) {
    for (const int stages : {kWarpStages, kWarpDeepStages}) {
      const Layout layout = lay_out(step, index, turing ? 2 : stages);
      if (is_wasteful(step, layout.filters) || layout.shared_bytes > machine.shared_bytes_per_block) continue;
      if (!suits_gate(step, kWarpTiles[index].columns)) continue;
      if (floats && kWarpTiles[index].stack > kWarpFloatStack) continue;
      // More stages leave room for fewer blocks, which only pays where there are few.
      const bool deep = stages > kWarpStages;
      const std::int64_t blocks =
          ceil_div(raster_of(step.outputs[0]).count, layout.rows) * ceil_div(columns_needed(step), layout.filters);
      if (deep && (turing || layout.slices < stages || blocks > 2 * machine.multiprocessors)) continue;
      candidates.push_back(
          {formatted("{} {}x{}{}", floats && !machine.splits_floats ? "fma" : "mma", layout.rows, layout.filters,
                     deep ? " deep" : ""),
           [&step, layout, machine](const Memory& memory) { return bind(step, layout, machine, memory); }});
    }
  }
  return candidates;
}

}  // namespace octile::cuda
