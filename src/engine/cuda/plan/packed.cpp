// Launches of kernels/packed.cu and packed_row.cu. Timing a kernel alone would find its weights in L2, so there is
// one candidate.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "core/error.h"
#include "core/magnitude.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/operands.h"
#include "engine/packed_weights.h"

namespace octile::cuda {
namespace {

/// Scales are halves up to this, so that small ones stay normal and no weight overflows.
constexpr float kLargestScale = 128;
constexpr int kMostFewRows = 32;

/// Whether packed_row.cu has the product.
bool is_short_row(const PackedArguments& a) {
  constexpr int kLeastSharedBytes = 60 << 10;  // Of any GPU.
  return a.rows == 1 && a.depth % kRun == 0 && a.steps * kPackedRowStepBytes <= kLeastSharedBytes;
}

PackedArguments lay_out(const Step& step, const Machine& machine) {
  const auto& product = std::get<PackedProduct>(step.operation);
  PackedArguments a{.epsilon = product.normalization ? product.normalization->epsilon : 0,
                    .center = product.normalization && product.normalization->center,
                    .gated = product.gated,
                    .turing = machine.kernels == KernelSet::Turing,
                    .activation = function_of(product.activation),
                    .bits = product.bits,
                    .rows = static_cast<int>(step.inputs[0].shape[0]),
                    .depth = static_cast<int>(step.inputs[0].shape[1]),
                    .outputs = static_cast<int>(step.outputs[0].shape[1])};
  a.tiles = static_cast<int>(ceil_div(a.outputs, a.gated ? kPackedTile / 2 : kPackedTile));
  a.steps = static_cast<int>(ceil_div(a.depth, kPackedStep));
  a.blocks = static_cast<int>(ceil_div(std::int64_t{a.steps} * kPackedStep, product.block));
  a.block_shift = std::countr_zero(static_cast<unsigned>(product.block));
  const int rows =
      a.rows > kMostFewRows ? 8 * kPackedRowTiles : static_cast<int>(std::bit_ceil(std::min<unsigned>(a.rows, 8)));
  a.row_bits = std::countr_zero(static_cast<unsigned>(rows));
  const int room = kPackedStagedBytes / (rows * kPackedStep * 2);
  a.staged_steps = std::min(room, a.steps);
  // A block's steps come in whole rounds of those that it has under way.
  const int most_splits = std::min({kPackedWarps, a.steps, room / packed_steps_ahead(std::max(rows / 8, 1))});
  const std::int64_t warps = a.tiles * ceil_div(a.rows, rows);
  while (2 << a.split_bits <= most_splits &&
         warps << a.split_bits < std::int64_t{kPackedWarps} * machine.multiprocessors)
    ++a.split_bits;
  return a;
}

/// Calls `visit(tile, place in it, column)` for each column of the product.
void for_each_column(const PackedArguments& a, const auto& visit) {
  const int width = a.gated ? kPackedTile / 2 : kPackedTile;
  for (int half = 0; half < kPackedTile / width; ++half) {
    for (int output = 0; output < a.outputs; ++output)
      visit(std::int64_t{output / width}, half * width + output % width, std::int64_t{half} * a.outputs + output);
  }
}

/// From eight levels in their order to the even ones in the low half of a word, and the odd ones in the high half.
std::uint32_t with_neighbours_apart(std::uint32_t word) {
  const auto squeezed = [](std::uint32_t every_other) {
    every_other = (every_other | every_other >> 4) & 0x00FF00FF;
    return (every_other | every_other >> 8) & 0xFFFF;
  };
  return squeezed(word & 0x0F0F0F0F) | squeezed(word >> 4 & 0x0F0F0F0F) << 16;
}

Bytes pack_levels(const PackedProduct& product, const PackedArguments& a) {
  const std::int64_t step_bytes = std::int64_t{a.bits} * 128;
  const int words = a.bits / 2;  // Of one column in a lane.
  Bytes packed(step_bytes * a.tiles * a.steps);
  for_each_column(a, [&](std::int64_t tile, int place, std::int64_t column) {
    const std::span<const std::uint8_t> levels = packed_row(product, column).levels;
    std::byte* const start =
        &packed[tile * a.steps * step_bytes + place % 8 * 64 + place / 8 * (a.bits == 8 ? 512 : 8)];
    for (std::int64_t piece = 0; piece < ceil_div(a.depth, 16); ++piece) {
      for (int i = 0; i < words; ++i) {
        std::uint32_t word = 0;
        std::memcpy(&word, &levels[(piece * words + i) * 4], 4);
        if (a.bits == 4) word = with_neighbours_apart(word);
        std::memcpy(start + piece / 4 * step_bytes + piece % 4 * 16 + i * 4, &word, 4);
      }
    }
  });
  return packed;
}

/// `half_of(row)` gives a function from a block to its half.
Bytes pack_by_block(const PackedProduct& product, const PackedArguments& a, const auto& half_of) {
  Bytes packed(std::int64_t{a.tiles} * a.blocks * kPackedTile * 2);
  for_each_column(a, [&](std::int64_t tile, int place, std::int64_t column) {
    const PackedRow row = packed_row(product, column);
    const auto half = half_of(row);
    for (std::int64_t block = 0; block < std::ssize(row.scales); ++block) {
      const std::uint16_t bits = half(block);
      std::memcpy(&packed[((tile * a.blocks + block) * 8 + place % 8) * 4 + place / 8 * 2], &bits, 2);
    }
  });
  return packed;
}

/// The power of two that brings all that a normalization can give within the range of halves.
float headroom_factor(const PackedProduct& product) {
  if (!product.normalization) return 1;
  const Normalization& normalization = *product.normalization;
  const float bound =
      std::sqrt(static_cast<float>(normalization.scales.size())) * largest_magnitude(normalization.scales) +
      largest_magnitude(normalization.biases);
  return std::isnormal(bound) ? std::ldexp(1.0F, std::min(14 - std::ilogb(bound), 100)) : 1;
}

Launch bind(const Step& step, PackedArguments a, const Memory& memory) {
  const auto& product = std::get<PackedProduct>(step.operation);
  const auto table = [&](const char* purpose, const std::function<Bytes()>& make) {
    return once({purpose}, memory,
                [&] { return memory.table(formatted("{} {} {}", weights_key(product), a.depth, purpose), make); });
  };
  const auto by_column = [&](const char* purpose, const auto& value_of) {
    return once({purpose}, memory, [&] {
      std::vector<float> values(std::int64_t{a.tiles} * kPackedTile);
      for_each_column(a, [&](std::int64_t tile, int place, std::int64_t column) {
        values[tile * kPackedTile + place] = value_of(column);
      });
      return upload(values, memory);
    });
  };
  const auto by_input = [&](const char* purpose, const std::vector<float>& given) {
    return once({purpose}, memory, [&] {
      std::vector<float> values(std::int64_t{a.steps} * kPackedStep);
      std::ranges::transform(given, values.begin(),
                             [factor = headroom_factor(product)](float value) { return value * factor; });
      return upload(values, memory);
    });
  };
  a.input = rows_of(step.inputs[0], memory);
  a.output = rows_of(step.outputs[0], memory);
  if (step.inputs.size() > 1) a.residual = rows_of(step.inputs[1], memory);
  a.levels = static_cast<const std::byte*>(table("levels", [&] { return pack_levels(product, a); }));
  a.scales = static_cast<const std::uint32_t*>(table("scales", [&] {
    return pack_by_block(product, a, [](const PackedRow& row) {
      return [&row, unit = row.unit()](std::int64_t block) {
        return float_to_half(unit > 0 ? row.scales[block] / unit * kLargestScale : 0);
      };
    });
  }));
  if (has_zero_points(product)) {
    a.zero_points = static_cast<const std::uint32_t*>(table("zero points", [&] {
      return pack_by_block(product, a, [](const PackedRow& row) {
        return [&row](std::int64_t block) { return float_to_half(static_cast<float>(1024 + row.zero_point(block))); };
      });
    }));
  }
  float undone = 0;
  a.factors = by_column("factors", [&](std::int64_t column) {
    if (undone == 0) undone = 1 / (kLargestScale * headroom_factor(product));
    return product.factors[column] * packed_row(product, column).unit() * undone;
  });
  a.biases = by_column("biases", [&](std::int64_t column) { return product.bias[column]; });
  if (product.normalization) {
    a.gains = by_input("gains", product.normalization->scales);
    if (a.center || largest_magnitude(product.normalization->biases) != 0)
      a.shifts = by_input("shifts", product.normalization->biases);
  }
  const int rows = 1 << a.row_bits;
  const int row_tiles = std::max(rows / 8, 1);
  const Extent blocks{static_cast<int>(ceil_div(a.rows, rows)),
                      static_cast<int>(ceil_div(a.tiles, kPackedWarps >> a.split_bits))};
  if (is_short_row(a)) return {a, 0, blocks, 32 * kPackedWarps, a.steps * kPackedRowStepBytes};
  const int shares_bytes = kPackedWarps * row_tiles * 4 * 32 * 4;
  return {a, row_tiles, blocks, 32 * kPackedWarps,
          std::max(rows * (a.staged_steps * kPackedStep * 2 + 16), shares_bytes)};
}

}  // namespace

std::optional<std::string> packed_refusal(const Step& step) {
  constexpr std::int64_t kMostRows = 65535 * 8 * kPackedRowTiles;
  if (step.inputs[0].shape[0] > kMostRows) return formatted("it has over {} rows", kMostRows);
  return std::nullopt;
}

Candidates packed_candidates(const Step& step, const Machine& machine) {
  const PackedArguments a = lay_out(step, machine);
  return {{formatted("packed int{} {} /{}", a.bits, 1 << a.row_bits, 1 << a.split_bits),
           [&step, a](const Memory& memory) { return bind(step, a, memory); }}};
}

}  // namespace octile::cuda
