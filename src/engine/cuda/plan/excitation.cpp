// Which steps kernels/excitation.cu can do at once, and its launches.

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/epilogue.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

constexpr int kLargestCluster = 8;
/// Each block goes through all the weights, so a multiprocessor's share of the images times those must be small.
constexpr std::int64_t kMostWeightBytes = 256 << 10;
/// One multiprocessor reads as much in the time of two launches.
constexpr std::int64_t kMostPooledBytes = 192 << 10;

struct Excitation {
  const Step* pooling = nullptr;
  std::span<const Step> layers;
  const Step* gating = nullptr;
  const Operand* image = nullptr;

  [[nodiscard]] std::int64_t runs() const { return ceil_div(image->shape[1], kByteRun); }
  [[nodiscard]] std::int64_t pixels() const { return image->shape[2] * image->shape[3]; }
};

/// Whether both hold the same number for each image and channel, and no others.
bool is_same_matrix(const Operand& written, const Operand& read) {
  const auto agrees = [&](int axis) {
    return written.shape[axis] == read.shape[axis] &&
           (read.shape[axis] == 1 || written.strides[axis] == read.strides[axis]);
  };
  return written.buffer == read.buffer && written.offset == read.offset && written.type == read.type &&
         written.grid == read.grid && agrees(0) && agrees(1) &&
         distinct_elements(read) == read.shape[0] * read.shape[1];
}

bool is_small_product(const Step& step) {
  const auto* product = std::get_if<Convolution>(&step.operation);
  const auto is_matrix = [](const Operand& x) { return x.shape[2] * x.shape[3] == 1; };
  return product && step.inputs.size() == 1 && step.outputs.size() == 1 && step.gains.empty() && !product->planes &&
         is_8bit(step.inputs[0].type) && is_matrix(step.inputs[0]) && is_matrix(step.outputs[0]) &&
         product->weights.size() == step.inputs[0].shape[1] * step.outputs[0].shape[1] && product->groups == 1 &&
         product->window.pad == std::array{0, 0} && product->activation.kind != Activation::Kind::PRelu;
}

/// The last piece of a lone pixel could end past a caller's buffer.
bool has_byte_pieces(const Operand& x) {
  return is_8bit(x.type) && x.strides[1] == 1 && x.shape[2] * x.shape[3] > 1 && pixel_pitch(x) > 0 &&
         pixel_pitch(x) % kByteRun == 0 && x.offset % kByteRun == 0;
}

/// The image, if the step multiplies it by `gates`, and then at most adds a residual and clips.
const Operand* gated_image(const Step& step, const Operand& gates) {
  const auto* gating = std::get_if<Elementwise>(&step.operation);
  const Operand& output = step.outputs[0];
  if (!gating || gating->op != Elementwise::Op::Mul || output.shape.size() != 4 || step.inputs.size() > 3)
    return nullptr;
  const bool adds = !gating->chain.empty();
  if (adds && (gating->activation.kind != Activation::Kind::None || gating->chain[0].op != Elementwise::Op::Add ||
               !has_byte_pieces(step.inputs[2])))
    return nullptr;
  const Activation::Kind last = (adds ? gating->chain[0].activation : gating->activation).kind;
  const int side = step.inputs[0].buffer == gates.buffer ? 1 : 0;
  const bool suits = (last == Activation::Kind::None || last == Activation::Kind::Clip) &&
                     is_same_matrix(gates, step.inputs[1 - side]) && has_byte_pieces(step.inputs[side]) &&
                     has_byte_pieces(output) && (output.shape[1] % kByteRun == 0 || output.owns_gaps);
  return suits ? &step.inputs[side] : nullptr;
}

bool is_mean_of(const Step& step, const Operand& image, const Operand& means) {
  const auto* pooling = std::get_if<Pooling>(&step.operation);
  return pooling && pooling->kind == Pooling::Kind::Average && pooling->window.pad == std::array{0, 0} &&
         pooling->window.kernel[0] == image.shape[2] && pooling->window.kernel[1] == image.shape[3] &&
         pooling->window.dilation == std::array{1, 1} && is_same_view(step.inputs[0], image) &&
         is_same_view(step.outputs[0], means);
}

std::optional<Excitation> recognize(std::span<const Step> steps) {
  Excitation found{steps.size() == 4 ? steps.data() : nullptr, steps.last(3).first(2), &steps.back()};
  const Operand& hidden = found.layers[0].outputs[0];
  if (!std::ranges::all_of(found.layers, is_small_product) || !is_same_matrix(hidden, found.layers[1].inputs[0]))
    return std::nullopt;
  found.image = gated_image(*found.gating, found.layers[1].outputs[0]);
  const Operand& means = found.layers[0].inputs[0];
  if (!found.image || means.shape[1] != found.image->shape[1] || hidden.shape[1] > means.shape[1]) return std::nullopt;
  return !found.pooling || is_mean_of(*found.pooling, *found.image, means) ? std::optional(found) : std::nullopt;
}

/// Without the weights.
int own_shared_bytes(const Excitation& found) {
  const std::int64_t pieces = 2 + kExcitationAhead * (std::ssize(found.gating->inputs) - 1);
  return static_cast<int>((kExcitationThreads * pieces + found.runs() * (3 * 4 + 1)) * kByteRun);
}

SmallProduct bind_product(const Step& step, int layer, Memory memory) {
  memory.layer = layer;
  const Columns columns = columns_of(step, 2, 0);
  const auto filters = static_cast<int>(step.outputs[0].shape[1]);
  const auto pieces = static_cast<int>(ceil_div(step.inputs[0].shape[1], 16));
  const auto pack = [&] {
    const Bytes rows = pack_rows(step, columns, pieces * 16, pieces * 16);
    Bytes packed(std::size_t{16} * pieces * filters);
    for (std::size_t i = 0; i < packed.size() / 16; ++i)
      std::memcpy(&packed[i * 16], &rows[(i % filters * pieces + i / filters) * 16], 16);
    return packed;
  };
  const Epilogue epilogue = bind_epilogue(step, Epilogue::Path::General, columns, memory);
  return {.weights = upload_weights(step, columns, "pieces", pack, memory),
          .initial_sums = upload_corrections(step, columns, static_cast<int>(format_of(step.inputs[0]).zero), memory),
          .columns = epilogue.columns,
          .activation = epilogue.activation,
          .output = format_of(step.outputs[0]),
          .filters = divisor(filters),
          .pieces = pieces};
}

Launch bind(const Excitation& found, int blocks, bool clustered, int room, const Memory& memory) {
  const Step& gating = *found.gating;
  const auto& arithmetic = std::get<Elementwise>(gating.operation);
  const Operand& means = found.layers[0].inputs[0];
  const auto padded = static_cast<int>(found.runs() * kByteRun);
  ExcitationArguments a{
      .input = pixels_of(*found.image, memory),
      .output = pixels_of(gating.outputs[0], memory),
      .means = found.pooling ? Pixels{format_of(means)} : pixels_of(means, memory),
      .layers = {bind_product(found.layers[0], 0, memory), bind_product(found.layers[1], 1, memory)},
      .activation = function_of(arithmetic.chain.empty() ? arithmetic.activation : arithmetic.chain[0].activation),
      .runs = divisor(found.runs()),
      .channels = static_cast<int>(means.shape[1]),
      .pixels = static_cast<int>(found.pixels()),
      .block_pixels = static_cast<int>(ceil_div(found.pixels(), blocks)),
      .clustered = clustered,
      .totals_at = kExcitationThreads * 2 * kByteRun};
  a.activation = in_levels(a.activation, a.output.view);
  if (!arithmetic.chain.empty()) a.residual = pixels_of(gating.inputs[2], memory);
  a.residual.view.scale *= a.output.view.inverse_scale;
  a.sums_at = a.totals_at + padded * 4;
  a.levels_at = a.sums_at + 2 * padded * 4;
  a.pixels_at = a.levels_at + padded;
  int shared_bytes = own_shared_bytes(found);
  for (SmallProduct& layer : a.layers) {
    const int bytes = layer.pieces * static_cast<int>(layer.filters.value) * 16;
    if (shared_bytes + bytes <= room) layer.staged_at = std::exchange(shared_bytes, shared_bytes + bytes);
  }
  return {
      a, 0, {static_cast<int>(means.shape[0]), blocks}, kExcitationThreads, shared_bytes, {}, clustered ? blocks : 1};
}

}  // namespace

Candidates excitation_candidates(std::span<const Step> steps, const Machine& machine) {
  constexpr std::int64_t kMostImages = 65535;
  const std::optional<Excitation> found = recognize(steps);
  if (!found) return {};
  const Shape& shape = found->image->shape;
  const std::int64_t weights = 2 * shape[1] * found->layers[0].outputs[0].shape[1];
  if (own_shared_bytes(*found) > machine.shared_bytes_per_block || found->runs() > kExcitationThreads ||
      shape[0] > kMostImages || weights * ceil_div(shape[0], machine.multiprocessors) > kMostWeightBytes)
    return {};
  const std::int64_t lanes = kExcitationThreads / found->runs();
  Candidates candidates;
  for (int blocks = 1;
       blocks == 1 || (blocks * shape[0] <= 4 * machine.multiprocessors && blocks * lanes < 2 * found->pixels());
       blocks *= 2) {
    for (const bool clustered : {false, true}) {
      if (clustered && (!found->pooling || blocks == 1 || blocks > std::min(kLargestCluster, machine.largest_cluster)))
        continue;
      const std::int64_t pooled = found->pooling ? ceil_div(found->pixels(), clustered ? blocks : 1) : 0;
      const bool fills_card = (clustered ? blocks : 1) * shape[0] * 2 > machine.multiprocessors;
      if ((pooled * shape[1] > kMostPooledBytes && !fills_card) || ceil_div(pooled, lanes) > kByteMeanMostTaps)
        continue;
      const int room =
          shared_bytes_for(machine, blocks * shape[0] * (clustered ? 2 : 1) > machine.multiprocessors ? 2 : 1);
      candidates.push_back({formatted("excitation /{}{}", blocks, clustered ? " cluster" : ""),
                            [=](const Memory& memory) { return bind(*found, blocks, clustered, room, memory); }});
    }
  }
  return candidates;
}

}  // namespace octile::cuda
