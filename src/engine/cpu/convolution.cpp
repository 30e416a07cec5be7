#include "engine/cpu/convolution.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace octile::cpu {
namespace {

const Multiplier& fastest_multiplier(const Layer& layer) {
  const KernelSet& set = layer.machine.set;
  if (layer.convolution.weights.type() == DataType::Float32) return set.vectors->floats;
  if (set.bytes == nullptr) return *set.shorts;
  const bool tiles = set.tiles != nullptr && direct_cycles(layer, *set.tiles) < direct_cycles(layer, *set.bytes);
  return tiles ? *set.tiles : *set.bytes;
}

int tile_side(Algorithm winograd) { return winograd == Algorithm::Winograd2 ? 2 : 4; }

std::optional<double> cycles_of(Algorithm algorithm, const Layer& layer) {
  if (algorithm == Algorithm::Chained) return chained_cycles(layer);
  return algorithm == Algorithm::InputChains ? matrix_cycles(layer) : winograd_cycles(layer, tile_side(algorithm));
}

}  // namespace

Kernel make_kernel(const Convolution& convolution, const Step& step, const Machine& machine, StepCache& cache) {
  const Layer layer{convolution, step, machine, cache};
  if (convolution.input_step != 0) return direct_kernel(layer, *machine.set.shorts);
  if (suits_depthwise(layer)) return depthwise_kernel(layer);

  const Multiplier& multiplier = fastest_multiplier(layer);
  double least = direct_cycles(layer, multiplier);
  Algorithm best = Algorithm::Direct;
  for (const Algorithm algorithm :
       {Algorithm::Chained, Algorithm::InputChains, Algorithm::Winograd2, Algorithm::Winograd4}) {
    const bool forced = machine.algorithm == algorithm;
    if (!forced && machine.algorithm != Algorithm::Fastest) continue;
    const std::optional<double> cycles = cycles_of(algorithm, layer);
    if (cycles && (forced || *cycles < least)) {
      least = *cycles;
      best = algorithm;
    }
  }
  if (best == Algorithm::Direct) return direct_kernel(layer, multiplier);
  if (best == Algorithm::InputChains) return matrix_kernel(layer);
  return best == Algorithm::Chained ? chained_kernel(layer) : winograd_kernel(layer, tile_side(best));
}

bool is_matrix_product(const Layer& layer) {
  const Window& window = layer.convolution.window;
  const Operand& input = layer.step.inputs[0];
  const Shape& output = layer.step.outputs[0].shape;
  return window.kernel == std::array{1, 1} && window.stride == std::array{1, 1} && window.pad == std::array{0, 0} &&
         output[2] == input.shape[2] && output[3] == input.shape[3] && pixel_pitch(input) != 0;
}

int zero_byte(const Layer& layer, Element element) {
  const Operand& input = layer.step.inputs[0];
  return element == Element::Byte ? input.grid.zero_point + (input.type == DataType::Int8 ? 128 : 0) : 0;
}

std::shared_ptr<const std::vector<std::int32_t>> initial_sums(const Layer& layer, Element element) {
  const int zero = zero_byte(layer, element);
  return layer.cache.keep(zero != 0 ? "byte sums" : "no sums", [&] {
    std::vector<std::int32_t> terms(layer.convolution.weights.shape()[0] + 2 * kMaxLanes);
    if (zero != 0) {
      std::ranges::transform(weight_sums(layer.convolution), terms.begin(),
                             [&](std::int64_t sum) { return static_cast<std::int32_t>(-zero * sum); });
    }
    return terms;
  });
}

double overlapped_cycles(double multiply_cycles, double weight_bytes) {
  constexpr double kBytesPerCycle = 4;
  return std::hypot(multiply_cycles, weight_bytes / kBytesPerCycle);
}

int useful_threads(const Layer& layer) {
  // Loading a weight or finishing an output takes about as long as this many multiply-adds.
  constexpr std::int64_t kMoveCost = 8;
  constexpr std::int64_t kLeastWork = 200'000;
  const std::int64_t moved = layer.convolution.weights.size() + element_count(layer.step.outputs[0].shape);
  return multiply_adds(layer.step) + kMoveCost * moved < kLeastWork ? 1 : layer.machine.threads;
}

std::int64_t filters_per_task(std::int64_t filters, std::int64_t unit, std::int64_t pieces, int threads) {
  constexpr std::int64_t kTasksPerThread = 8;
  const std::int64_t parts = threads == 1 ? 1 : ceil_div(kTasksPerThread * threads, pieces);
  return round_up(ceil_div(filters, parts), unit);
}

void stage_row(const Image& input, const RowPiece& piece, const Staging& staging, const Workspace& workspace,
               std::byte* staged) {
  const std::int64_t pixel_bytes = staging.pitch * static_cast<int>(staging.element);
  const auto pixels_before = [&](std::int64_t column) {
    const std::int64_t distance = column - piece.x;
    return std::clamp<std::int64_t>(piece.step == 1 ? distance : ceil_div(distance, piece.step), 0, piece.count);
  };
  const bool inside = piece.y >= 0 && piece.y < input.height;
  const std::int64_t begin = inside ? pixels_before(0) : 0;
  const std::int64_t end = inside ? pixels_before(input.width) : 0;
  if (begin > 0) std::memset(staged, staging.zero_byte, begin * pixel_bytes);
  if (begin < end) {
    const std::int64_t first =
        input.pixel(piece.image, piece.y, piece.x + begin * piece.step) + piece.first_channel * input.channel_stride;
    staging.vectors->stage(input.block(workspace, first, end - begin, piece.step * input.pixel_stride, piece.channels,
                                       input.channel_stride),
                           staging.element, staged + begin * pixel_bytes, staging.pitch);
  }
  if (end < piece.count) std::memset(staged + end * pixel_bytes, staging.zero_byte, (piece.count - end) * pixel_bytes);
}

}  // namespace octile::cpu
