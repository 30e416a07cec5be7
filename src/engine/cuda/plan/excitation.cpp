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
  int run = kRun;

  [[nodiscard]] std::int64_t runs() const { return ceil_div(image->shape[1], run); }
  [[nodiscard]] std::vector<const Operand*> images() const {
    std::vector<const Operand*> all{image, gating->outputs.data()};
    if (gating->inputs.size() > 2) all.push_back(&gating->inputs[2]);
    if (pooling) all.push_back(pooling->inputs.data());
    return all;
  }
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

bool is_levels_or_halves(const Operand& x) { return is_8bit(x.type) || x.type == DataType::Float16; }

bool is_small_product(const Step& step) {
  const auto* product = std::get_if<Convolution>(&step.operation);
  const auto is_matrix = [](const Operand& x) { return x.shape[2] * x.shape[3] == 1; };
  return product && step.inputs.size() == 1 && step.outputs.size() == 1 && step.gains.empty() && !product->planes &&
         is_levels_or_halves(step.inputs[0]) && is_matrix(step.inputs[0]) && is_matrix(step.outputs[0]) &&
         product->weights.size() == step.inputs[0].shape[1] * step.outputs[0].shape[1] && product->groups == 1 &&
         product->window.pad == std::array{0, 0} && product->activation.kind != Activation::Kind::PRelu;
}

/// The last run of a lone pixel could end past a caller's buffer.
bool has_runs(const Operand& x, int run) {
  return is_levels_or_halves(x) && x.strides[1] == 1 && x.shape[2] * x.shape[3] > 1 && pixel_pitch(x) > 0 &&
         pixel_pitch(x) % run == 0 && x.offset % run == 0;
}

const Activation& last_activation(const Step& gating) {
  const auto& arithmetic = std::get<Elementwise>(gating.operation);
  return arithmetic.chain.empty() ? arithmetic.activation : arithmetic.chain[0].activation;
}

/// The image, if the step multiplies it by `gates`, and then at most adds a residual and activates.
const Operand* gated_image(const Step& step, const Operand& gates) {
  const auto* gating = std::get_if<Elementwise>(&step.operation);
  if (!gating || gating->op != Elementwise::Op::Mul || step.outputs[0].shape.size() != 4 || step.inputs.size() > 3)
    return nullptr;
  if (!gating->chain.empty() &&
      (gating->activation.kind != Activation::Kind::None || gating->chain[0].op != Elementwise::Op::Add))
    return nullptr;
  const int side = step.inputs[0].buffer == gates.buffer ? 1 : 0;
  return is_same_matrix(gates, step.inputs[1 - side]) ? &step.inputs[side] : nullptr;
}

bool is_mean_of(const Step& step, const Shape& image, const Operand& means) {
  const auto* pooling = std::get_if<Pooling>(&step.operation);
  return pooling && pooling->kind == Pooling::Kind::Average && pooling->window.pad == std::array{0, 0} &&
         pooling->window.kernel[0] == image[2] && pooling->window.kernel[1] == image[3] &&
         pooling->window.dilation == std::array{1, 1} && step.inputs[0].shape == image &&
         is_same_view(step.outputs[0], means);
}

bool stays_in_levels(const Excitation& found) {
  const Operand& output = found.gating->outputs[0];
  const Activation::Kind last = last_activation(*found.gating).kind;
  return std::ranges::all_of(found.images(),
                             [](const auto* x) { return is_8bit(x->type) && has_runs(*x, kByteRun); }) &&
         std::ranges::all_of(found.layers, [](const Step& layer) { return is_8bit(layer.inputs[0].type); }) &&
         (last == Activation::Kind::None || last == Activation::Kind::Clip) &&
         (output.shape[1] % kByteRun == 0 || output.owns_gaps);
}

std::optional<Excitation> recognize(std::span<const Step> steps) {
  Excitation found{steps.size() == 4 ? steps.data() : nullptr, steps.last(3).first(2), &steps.back()};
  const Operand& hidden = found.layers[0].outputs[0];
  if (!std::ranges::all_of(found.layers, is_small_product) || !is_same_matrix(hidden, found.layers[1].inputs[0]))
    return std::nullopt;
  found.image = gated_image(*found.gating, found.layers[1].outputs[0]);
  const Operand& means = found.layers[0].inputs[0];
  if (!found.image || means.shape[1] != found.image->shape[1] || hidden.shape[1] > means.shape[1] ||
      (found.pooling && !is_mean_of(*found.pooling, found.image->shape, means)) ||
      !std::ranges::all_of(found.images(), [](const Operand* x) { return has_runs(*x, kRun); }))
    return std::nullopt;
  if (stays_in_levels(found)) found.run = kByteRun;
  return found;
}

int pieces_of(const Step& layer) {
  return static_cast<int>(ceil_div(layer.inputs[0].shape[1] * element_size(layer.inputs[0].type), 16));
}

/// Gives all but the weights their places in shared memory, and returns the bytes that they take.
int lay_out(const Excitation& found, ExcitationArguments& a) {
  const auto padded = static_cast<int>(found.runs() * found.run);
  a.totals_at = kExcitationThreads * 2 * kByteRun;
  a.sums_at = a.totals_at + padded * 4;
  a.gates_at = a.sums_at + std::max(padded, kExcitationThreads) * 4;
  a.layers[0].input_at = a.gates_at + padded * 4;
  a.layers[1].input_at = a.layers[0].input_at + pieces_of(found.layers[0]) * 16;
  a.pixels_at = a.layers[1].input_at + pieces_of(found.layers[1]) * 16;
  return a.pixels_at + kExcitationThreads * kExcitationAhead * static_cast<int>(found.gating->inputs.size() - 1) * 16;
}

SmallProduct bind_product(const Step& step, int layer, Memory memory) {
  memory.layer = layer;
  const Columns columns = columns_of(step, 2, 0);
  const auto filters = static_cast<int>(step.outputs[0].shape[1]);
  const int pieces = pieces_of(step);
  const View input = format_of(step.inputs[0]);
  const auto pack = [&] {
    const Bytes rows = pack_rows(step, columns, pieces * 16, pieces * 16);
    Bytes packed(std::size_t{16} * pieces * filters);
    for (std::size_t i = 0; i < packed.size() / 16; ++i)
      std::memcpy(&packed[i * 16], &rows[(i % filters * pieces + i / filters) * 16], 16);
    return packed;
  };
  const Epilogue epilogue = bind_epilogue(step, Epilogue::Path::General, columns, memory);
  return {.weights = upload_weights(step, columns, "pieces", pack, memory),
          .initial_sums =
              epilogue.integer_sums ? upload_corrections(step, columns, static_cast<int>(input.zero), memory) : nullptr,
          .columns = epilogue.columns,
          .activation = epilogue.activation,
          .input = input,
          .filters = divisor(filters),
          .pieces = pieces};
}

Launch bind(const Excitation& found, int blocks, bool clustered, int room, const Memory& memory) {
  const Step& gating = *found.gating;
  const Operand& means = found.layers[0].inputs[0];
  ExcitationArguments a{.input = pixels_of(*found.image, memory),
                        .output = pixels_of(gating.outputs[0], memory),
                        .pooled = pixels_of(found.pooling ? found.pooling->inputs[0] : means, memory),
                        .has_means = !found.pooling,
                        .layers = {bind_product(found.layers[0], 0, memory), bind_product(found.layers[1], 1, memory)},
                        .gates = format_of(found.layers[1].outputs[0]),
                        .activation = function_of(last_activation(gating)),
                        .runs = divisor(found.runs()),
                        .channels = static_cast<int>(means.shape[1]),
                        .pixels = static_cast<int>(found.pixels()),
                        .block_pixels = static_cast<int>(ceil_div(found.pixels(), blocks)),
                        .clustered = clustered};
  if (gating.inputs.size() > 2) a.residual = pixels_of(gating.inputs[2], memory);
  if (found.run == kByteRun) {
    a.activation = in_levels(a.activation, a.output.view);
    a.residual.view.scale *= a.output.view.inverse_scale;
  }
  int shared_bytes = lay_out(found, a);
  for (SmallProduct& layer : a.layers) {
    const int bytes = layer.pieces * static_cast<int>(layer.filters.value) * 16;
    if (shared_bytes + bytes <= room) layer.staged_at = std::exchange(shared_bytes, shared_bytes + bytes);
  }
  return {a,
          found.run,
          {static_cast<int>(means.shape[0]), blocks},
          kExcitationThreads,
          shared_bytes,
          {},
          clustered ? blocks : 1};
}

}  // namespace

Candidates excitation_candidates(std::span<const Step> steps, const Machine& machine) {
  constexpr std::int64_t kMostImages = 65535;
  const std::optional<Excitation> found = recognize(steps);
  if (!found) return {};
  const Shape& shape = found->image->shape;
  std::int64_t weights = 0;
  for (const Step& layer : found->layers) weights += layer.outputs[0].shape[1] * pieces_of(layer) * 16;
  const std::int64_t pixel_bytes = shape[1] * element_size(steps[0].inputs[0].type);
  if (ExcitationArguments places; lay_out(*found, places) > machine.shared_bytes_per_block ||
                                  found->runs() > kExcitationThreads || shape[0] > kMostImages ||
                                  weights * ceil_div(shape[0], machine.multiprocessors) > kMostWeightBytes)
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
      if ((pooled * pixel_bytes > kMostPooledBytes && !fills_card) || ceil_div(pooled, lanes) > kByteMeanMostTaps)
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
