// Fusions and tilings for kernels/stem.cu and kernels/warpgroup_stem.cu.

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/epilogue.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

bool has_planar_floats(const Operand& source) {
  const auto aligned = [&](int axis) { return source.shape[axis] == 1 || source.strides[axis] % 4 == 0; };
  return source.type == DataType::Float32 && source.shape[1] <= 3 && source.strides[3] == 1 &&
         source.shape[3] % 4 == 0 && source.offset % 4 == 0 && aligned(0) && aligned(1) && aligned(2);
}

struct Layout {
  StemConvolution arguments;
  int columns = 0;
  int strips = 0;
  int shared_bytes = 0;
};

const Operand& source_of(const Stem& stem) {
  return (stem.conversion != nullptr ? stem.conversion : stem.convolution)->inputs[0];
}

/// The convolution with the outputs of the whole stem.
Step fused_step(const Stem& stem) {
  Step step = *stem.convolution;
  if (stem.pooling != nullptr) step.outputs = stem.pooling->outputs;
  if (stem.rounding != nullptr) step.outputs.push_back(stem.rounding->outputs[0]);
  return step;
}

Layout lay_out(const Stem& stem, int columns, int strips, int rows) {
  const Step& step = *stem.convolution;
  const bool pooled = stem.pooling != nullptr;
  const Operand& output = (pooled ? stem.pooling : stem.convolution)->outputs[0];
  StemConvolution a{.patch = format_of(step.inputs[0]),
                    .multiplier = multiplier_of(step.inputs[0].type),
                    .taps = taps_of(std::get<Convolution>(step.operation).window),
                    .features = extent_of(step.outputs[0]),
                    .output = extent_of(output),
                    .block_rows = rows};
  const int pixel_bytes = 4 * static_cast<int>(a.patch.storage);
  const int width = strips * (pooled ? kStemPooledStripWidth : kStemStripWidth);
  const Extent convolved = pooled ? Extent{2 * rows + 1, 2 * width + 2} : Extent{rows, width};
  a.steps = static_cast<int>(ceil_div(a.taps.kernel.y * a.taps.kernel.x * pixel_bytes, 32));
  a.kernel_width = divisor(a.taps.kernel.x);
  a.filter_tiles = divisor(ceil_div(output.shape[1], columns));
  a.blocks = raster(output.shape[0], ceil_div(a.output.y, rows), ceil_div(a.output.x, width));
  a.patch_rows = (convolved.y - 1) * a.taps.stride.y + (a.taps.kernel.y - 1) * a.taps.dilation.y + 1;
  // The patch starts up to three pixels early, at a multiple of four.
  const int patch_width = (convolved.x - 1) * a.taps.stride.x + (a.taps.kernel.x - 1) * a.taps.dilation.x + 1 + 3;
  a.patch_quads = divisor(ceil_div(patch_width, 4));
  constexpr std::int64_t kFarTooLarge = 1 << 24;
  a.weights_at =
      static_cast<int>(std::min(std::int64_t{a.patch_rows} * a.patch_quads.value * 4 * pixel_bytes, kFarTooLarge));
  a.offsets_at = a.weights_at + a.steps * columns * 32;
  a.columns_at = a.offsets_at + (a.steps + 1) * 32;  // The kernel reads one step ahead.
  return {a, columns, strips, a.columns_at + columns / 2 * static_cast<int>(sizeof(ColumnPair))};
}

Launch bind(const Stem& stem, const Layout& layout, const Memory& memory) {
  const Step step = fused_step(stem);
  // The kernel has no room to stage a residual.
  const Epilogue::Path path = step.inputs.size() > 1 ? Epilogue::Path::General : choose_path(step, layout.columns);
  const Columns columns = columns_of(step, layout.columns, run_length(path, layout.columns));
  const Operand& source = source_of(stem);
  StemConvolution a = layout.arguments;
  a.epilogue = bind_epilogue(step, path, columns, memory);
  a.source = image_of(source, memory);
  a.planar_floats = has_planar_floats(source);
  const auto pack = [&] { return pack_fragments(step, columns, a.steps); };
  a.weights = upload_weights(step, columns, formatted("fragments {}", columns.tile), pack, memory);
  a.initial_sums = upload_initial_sums(step, columns, memory);
  return {a,
          (layout.columns == 64 ? 1 : 0) + (stem.pooling != nullptr ? 2 : 0),
          {1, a.blocks.count * static_cast<int>(a.filter_tiles.value)},
          layout.strips * 32,
          layout.shared_bytes};
}

/// Numbers of strips that divide a row evenly among blocks.
std::set<int> strip_counts(const Stem& stem) {
  const std::int64_t all = stem.pooling != nullptr ? ceil_div(stem.pooling->outputs[0].shape[3], kStemPooledStripWidth)
                                                   : ceil_div(stem.convolution->outputs[0].shape[3], kStemStripWidth);
  std::set<int> counts;
  for (const int most : {kStemMaxStrips, kStemMaxStrips / 2})
    counts.insert(static_cast<int>(ceil_div(all, ceil_div(all, most))));
  return counts;
}

bool suits_warpgroups(const Stem& stem, const Machine& machine) {
  const Taps taps = taps_of(std::get<Convolution>(stem.convolution->operation).window);
  return machine.kernels == KernelSet::Hopper && stem.pooling != nullptr && is_8bit(stem.convolution->inputs[0].type) &&
         has_planar_floats(source_of(stem)) && taps.stride.y == 2 && taps.stride.x == 2 &&
         taps.dilation.y * taps.dilation.x == 1 && taps.kernel.x + taps.pad.x % 2 <= kStemWindowPixels &&
         taps.kernel.y + 3 <= kStemRingRows;
}

Launch bind_warpgroups(const Stem& stem, int width, int rows, const Memory& memory) {
  const Step step = fused_step(stem);
  const Epilogue::Path path = choose_path(step, width);
  const Columns columns = columns_of(step, width, run_length(path, width));
  const Taps taps = taps_of(std::get<Convolution>(step.operation).window);
  const Shape& output = step.outputs[0].shape;
  const int lead = taps.pad.x % 2;
  const auto pack = [&] { return pack_window_rows(step, columns, lead); };
  WarpgroupStem a{.epilogue = bind_epilogue(step, path, columns, memory, ZeroPoint::InBiases),
                  .source = image_of(source_of(stem), memory),
                  .patch = format_of(step.inputs[0]),
                  .weights = upload_weights(step, columns, formatted("kernel rows {}+{}", width, lead), pack, memory),
                  .multiplier = multiplier_of(step.inputs[0].type),
                  .kernel_height = taps.kernel.y,
                  .pad = {taps.pad.y, taps.pad.x + lead},
                  .features = extent_of(stem.convolution->outputs[0]),
                  .output = extent_of(step.outputs[0]),
                  .block_rows = rows,
                  .filter_tiles = divisor(columns.count / width),
                  .blocks = raster(output[0], ceil_div(output[2], rows), ceil_div(output[3], kStemWarpgroupWidth)),
                  .patch_at = taps.kernel.y * width * 32 + 16};  // A row's first pixels may lie before its start.
  a.columns_at = a.patch_at + kStemRingRows * 2 * kStemRowBytes;
  return {a,
          width,
          {1, a.blocks.count * columns.count / width},
          128,
          a.columns_at + width / 2 * static_cast<int>(sizeof(ColumnPair))};
}

/// Numbers of rows to a block with which the blocks fill the card a few whole times.
std::set<int> warpgroup_row_counts(const Stem& stem, int width, const Machine& machine) {
  const Shape& output = stem.pooling->outputs[0].shape;
  const std::int64_t strips = output[0] * ceil_div(output[1], width) * ceil_div(output[3], kStemWarpgroupWidth);
  std::set<int> counts;
  for (const int waves : {1, 2, 4, 8}) {
    const std::int64_t parts = std::int64_t{machine.multiprocessors} * kStemWarpgroups * waves / strips;
    counts.insert(static_cast<int>(ceil_div(output[2], std::max<std::int64_t>(parts, 1))));
  }
  return counts;
}

}  // namespace

bool is_stem_conversion(const Step& step, const Step& convolution) {
  return is_plain_copy(step) && is_same_view(step.outputs[0], convolution.inputs[0]);
}

bool is_stem_rounding(const Step& step, const Step& pooling) {
  const Operand& output = step.outputs[0];
  return is_plain_copy(step) && is_same_view(step.inputs[0], pooling.outputs[0]) && !is_8bit(step.inputs[0].type) &&
         is_8bit(output.type) && output.strides[1] == 1 && pixel_pitch(output) > 0;
}

bool is_stem_pooling(const Step& step, const Step& convolution) {
  const auto* pooling = std::get_if<Pooling>(&step.operation);
  if (pooling == nullptr || pooling->kind != Pooling::Kind::Max) return false;
  const Window& window = pooling->window;
  const Operand& features = convolution.outputs[0];
  const Operand& output = step.outputs[0];
  for (const int axis : {0, 1}) {
    if (window.kernel[axis] != 3 || window.stride[axis] != 2 || window.dilation[axis] != 1 || window.pad[axis] != 1 ||
        2 * output.shape[2 + axis] - 3 >= features.shape[2 + axis]) {
      return false;
    }
  }
  // The maximum is taken first, so all that follows the sum must keep the order, and round no more than once.
  const auto& operation = std::get<Convolution>(convolution.operation);
  const Activation::Kind kind = operation.activation.kind;
  const bool keeps_order = (kind == Activation::Kind::None || kind == Activation::Kind::Clip) &&
                           convolution.inputs.size() == 1 && convolution.inputs[0].grid.scale > 0 &&
                           std::ranges::min(operation.weight_scales) >= 0;
  const bool rounds_once =
      features.type == DataType::Float32 || (features.type == output.type && features.grid == output.grid);
  return keeps_order && rounds_once && convolution.outputs.size() == 1 && is_same_view(features, step.inputs[0]) &&
         pixel_pitch(output) > 0;
}

Candidates stem_candidates(const Stem& stem, const Machine& machine) {
  // A block takes pixels of one image, and a matrix has an image for each row.
  const Shape& shape = stem.convolution->outputs[0].shape;
  if (stem.convolution->inputs[0].type == DataType::Float32 || shape[2] * shape[3] == 1) return {};
  const bool pooled = stem.pooling != nullptr;
  Candidates candidates;
  for (const int columns : {32, 64}) {
    if (is_wasteful(*stem.convolution, columns)) continue;
    for (const int strips : strip_counts(stem)) {
      for (const int turns : {1, 2, 4, 7, 14}) {
        Layout layout = lay_out(stem, columns, strips, pooled ? turns : 2 * turns);
        if (layout.shared_bytes > machine.shared_bytes_per_block) break;
        layout.arguments.turing = machine.kernels == KernelSet::Turing;
        candidates.push_back(
            {formatted("stem{} {}x{}x{}", pooled ? "+pool" : "", layout.arguments.block_rows, strips, columns),
             [stem, layout](const Memory& memory) { return bind(stem, layout, memory); }});
        if (layout.arguments.blocks.height.value == 1) break;
      }
    }
    if (!suits_warpgroups(stem, machine)) continue;
    for (const int rows : warpgroup_row_counts(stem, columns, machine)) {
      candidates.push_back({formatted("stem+pool wgmma {}x{}", columns, rows),
                            [=](const Memory& memory) { return bind_warpgroups(stem, columns, rows, memory); }});
    }
  }
  return candidates;
}

}  // namespace octile::cuda
