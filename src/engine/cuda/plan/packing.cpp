#include "engine/cuda/plan/packing.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

const Convolution& operation_of(const Step& step) { return std::get<Convolution>(step.operation); }

int filters_of(const Step& step) { return static_cast<int>(operation_of(step).weights.shape()[0]); }

int tap_count(const Step& step) { return operation_of(step).window.kernel[0] * operation_of(step).window.kernel[1]; }

int group_start(const Groups& groups, int filter) {
  return filter / static_cast<int>(groups.filters.value) * groups.depth;
}

int tile_start(const Groups& groups, int first_filter) { return group_start(groups, first_filter) & -groups.alignment; }

template <typename To, typename From, typename Convert>
void fill_rows(const Step& step, const Columns& columns, int tap_bytes, Bytes& rows, const Convert& convert) {
  const Groups groups = groups_of(step);
  const std::int64_t taps = tap_count(step);
  const auto* weights = static_cast<const From*>(operation_of(step).weights.data());
  for (int column = 0; column < columns.count; ++column) {
    const int filter = filter_in(columns, column);
    if (filter >= filters_of(step)) continue;
    const int lead = group_start(groups, filter) - tile_start(groups, column / columns.tile * columns.tile);
    const From* source = weights + filter * taps * groups.depth;
    for (std::int64_t tap = 0; tap < taps; ++tap) {
      To* target = reinterpret_cast<To*>(&rows[rows.size() / columns.count * column + tap * tap_bytes]) + lead;
      for (int channel = 0; channel < groups.depth; ++channel) target[channel] = convert(source[channel * taps + tap]);
    }
  }
}

/// Where wgmma looks for a byte of a matrix with rows of that length.
std::size_t swizzled(std::size_t at, std::size_t row_bytes) { return at ^ (at / 128 % (row_bytes / 16) * 16); }

/// Takes every 64 bytes as four rows of four words.
void transpose_squares_of_words(Bytes& bytes) {
  for (std::size_t word = 0; word < bytes.size() / 4; ++word) {
    const std::size_t other = word / 16 * 16 + word % 4 * 4 + word / 4 % 4;
    if (other > word) std::swap_ranges(&bytes[word * 4], &bytes[word * 4 + 4], &bytes[other * 4]);
  }
}

/// [tile][step][16 columns][lane][four words]. `place` says where a step's 32 bytes lie in a row.
Bytes as_fragments(const Bytes& rows, const Columns& columns, int width, int steps,
                   const std::function<int(int step)>& place) {
  Bytes packed(std::size_t{32} * steps * columns.count);
  const std::size_t row_bytes = rows.size() / columns.count;
  std::byte* next = packed.data();
  for (std::size_t tile = 0; tile < rows.size(); tile += width * row_bytes) {
    for (int step = 0; step < steps; ++step) {
      const std::byte* source = &rows[tile + place(step)];
      for (std::size_t word = 0; word < std::size_t{8} * width; ++word, next += 4) {
        const std::size_t lane = word / 4 % 32;
        const std::size_t column = word / 128 * 16 + word % 4 / 2 * 8 + lane / 4;
        std::memcpy(next, source + column * row_bytes + word % 2 * 16 + lane % 4 * 4, 4);
      }
    }
  }
  return packed;
}

}  // namespace

int columns_needed(const Step& convolution) {
  return static_cast<int>(round_up(filters_of(convolution), operation_of(convolution).gate ? kGatedColumns : 1));
}

Columns columns_of(const Step& convolution, int tile, int run) {
  return {tile, static_cast<int>(round_up(columns_needed(convolution), tile)), run,
          operation_of(convolution).gate ? filters_of(convolution) / 2 : 0};
}

int filter_in(const Columns& columns, int column) {
  if (columns.run == 0) return column;
  // Of every eight columns, thread t of a quad holds 2t and 2t + 1.
  const int within = column % (4 * columns.run);
  const int filter = column - within + within % 8 / 2 * columns.run + within / 8 * 2 + within % 2;
  if (columns.gated == 0) return filter;
  constexpr int kHalf = kGatedColumns / 2;
  const int channel = filter / kGatedColumns * kHalf + filter % kHalf;
  return channel < columns.gated ? channel + filter / kHalf % 2 * columns.gated : 2 * columns.gated;
}

Groups groups_of(const Step& convolution) {
  const Convolution& operation = operation_of(convolution);
  return {.filters = divisor(filters_of(convolution) / operation.groups),
          .depth = static_cast<int>(operation.weights.shape()[1]),
          .alignment = static_cast<int>(16 / element_size(convolution.inputs[0].type))};
}

int channel_span(const Step& convolution, int tile) {
  const Groups groups = groups_of(convolution);
  if (operation_of(convolution).groups == 1) return groups.depth;
  const int filters = filters_of(convolution);
  int span = 0;
  for (int first = 0; first < filters; first += tile) {
    const int end = group_start(groups, std::min(first + tile, filters) - 1) + groups.depth;
    span = std::max(span, end - tile_start(groups, first));
  }
  return span;
}

bool is_wasteful(const Step& convolution, int tile) {
  constexpr int kNarrowest = 32;
  const auto work = [&](int width) {
    return round_up(columns_needed(convolution), width) * channel_span(convolution, width);
  };
  return 3 * work(tile) > 4 * work(kNarrowest);
}

Bytes pack_rows(const Step& convolution, const Columns& columns, int tap_bytes, int row_bytes) {
  Bytes rows(static_cast<std::size_t>(columns.count) * row_bytes);
  const DataType type = convolution.inputs[0].type;
  if (has_levels(type)) {
    fill_rows<std::int8_t, std::int8_t>(convolution, columns, tap_bytes, rows, std::identity());
  } else if (type == DataType::Float16) {
    fill_rows<std::uint16_t, float>(convolution, columns, tap_bytes, rows, float_to_half);
  } else {
    fill_rows<float, float>(convolution, columns, tap_bytes, rows, std::identity());
  }
  return rows;
}

Bytes pack_slices(const Step& convolution, const Columns& columns, int slices, int slice_bytes, ChannelOrder order) {
  const std::size_t taps = tap_count(convolution);
  Bytes rows = pack_rows(convolution, columns, slices * slice_bytes, static_cast<int>(taps) * slices * slice_bytes);
  if (order == ChannelOrder::Runs) transpose_squares_of_words(rows);
  Bytes packed(rows.size());
  std::size_t at = 0;
  for (std::size_t block = 0; block < slices * taps; ++block) {
    for (int column = 0; column < columns.count; ++column) {
      const std::byte* source = &rows[((column * taps + block % taps) * slices + block / taps) * slice_bytes];
      for (int byte = 0; byte < slice_bytes; byte += 16, at += 16) {
        std::memcpy(&packed[swizzled(at, slice_bytes)], source + byte, 16);
      }
    }
  }
  return packed;
}

Bytes pack_window_rows(const Step& convolution, const Columns& columns, int lead) {
  const std::size_t height = operation_of(convolution).window.kernel[0];
  const std::size_t width = operation_of(convolution).window.kernel[1];
  const Bytes rows = pack_rows(convolution, columns, 4, 4 * tap_count(convolution));
  Bytes packed(height * columns.count * kStemWindowPixels * 4);
  for (std::size_t word = 0; word < rows.size() / 4; ++word) {
    const std::size_t column = word / width / height;
    const std::size_t row =
        (column / columns.tile * height + word / width % height) * columns.tile + column % columns.tile;
    std::memcpy(&packed[swizzled((row * kStemWindowPixels + lead + word % width) * 4, 32)], &rows[word * 4], 4);
  }
  return packed;
}

Bytes pack_fragments(const Step& convolution, const Columns& columns, int steps) {
  const auto tap_bytes = static_cast<int>(4 * element_size(convolution.inputs[0].type));
  return as_fragments(pack_rows(convolution, columns, tap_bytes, steps * 32), columns, columns.tile, steps,
                      [](int step) { return step * 32; });
}

Bytes pack_split_fragments(const Step& convolution, const Columns& columns, int width, int steps, int splits) {
  const int taps = tap_count(convolution);
  // A step past the last takes channels past the last, whose weights are zeros.
  const int tap_bytes = static_cast<int>(ceil_div(steps, taps)) * splits * 32;
  Bytes packed = as_fragments(
      pack_rows(convolution, columns, tap_bytes, taps * tap_bytes), columns, width, steps * splits,
      [&](int step) { return step % steps % taps * tap_bytes + (step % steps / taps * splits + step / steps) * 32; });
  packed.resize(packed.size() + std::size_t{32} * kBandSliceSteps * width);  // The kernel starts by reading so many.
  return packed;
}

const std::byte* upload_weights(const Step& convolution, const Columns& columns, const std::string& layout,
                                const std::function<Bytes()>& pack, const Memory& memory) {
  const Convolution& operation = operation_of(convolution);
  return once({layout, {columns.count, columns.run, columns.tile}}, memory, [&] {
    const std::string key =
        formatted("{} {} {} {} {} {} {} {} {}", operation.weights_hash, shape_text(operation.weights.shape()),
                  element_size(convolution.inputs[0].type), operation.groups, operation.groups > 1 ? columns.tile : 0,
                  columns.count, columns.run, columns.gated, layout);
    return static_cast<const std::byte*>(memory.table(key, pack));
  });
}

std::vector<std::int32_t> zero_point_corrections(const Step& convolution, const Columns& columns, int zero_point) {
  const std::vector<std::int64_t> sums = weight_sums(operation_of(convolution));
  std::vector<std::int32_t> corrections(columns.count);
  for (int column = 0; column < columns.count; ++column) {
    const int filter = filter_in(columns, column);
    if (filter >= filters_of(convolution)) continue;
    // It may wrap; so does the sum that it is added to.
    corrections[column] = static_cast<std::int32_t>(-zero_point * sums[filter]);
  }
  return corrections;
}

const std::int32_t* upload_corrections(const Step& convolution, const Columns& columns, int zero_point,
                                       const Memory& memory) {
  return once({"corrections", {columns.count, columns.run, zero_point}}, memory,
              [&] { return upload(zero_point_corrections(convolution, columns, zero_point), memory); });
}

const std::int32_t* upload_initial_sums(const Step& convolution, const Columns& columns, const Memory& memory) {
  const int zero_point = convolution.inputs[0].grid.zero_point;
  return zero_point == 0 ? nullptr : upload_corrections(convolution, columns, zero_point, memory);
}

}  // namespace octile::cuda
