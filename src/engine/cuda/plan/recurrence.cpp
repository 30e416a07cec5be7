// Cluster sizes and weights for kernels/recurrence.cu.

#include <algorithm>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

constexpr int kThreadsPerUnit = 4;
constexpr int kMaxUnitsPerBlock = 1024 / kThreadsPerUnit;
constexpr int kSamplesPerCluster = 8;

struct Layout {
  int blocks = 1;
  int units_per_block = 0;
  int steps = 0;
  int held_steps = 0;
  int near_steps = 0;
  int shared_bytes = 0;
};

std::int64_t units_of(const Step& step) { return step.outputs[0].shape[2]; }

Layout lay_out(std::int64_t units, int blocks, const Machine& machine) {
  // The kernel takes steps in pairs, and they must all lie inside the state.
  const std::int64_t padded = round_up(units, 64);
  Layout layout{.blocks = blocks,
                .units_per_block = static_cast<int>(round_up(ceil_div(padded, blocks), 32)),
                .steps = static_cast<int>(padded / 32)};
  for (const int held : kRecurrenceHeldSteps) {
    if (held <= layout.steps && layout.units_per_block * kThreadsPerUnit <= kRecurrenceHoldingThreads)
      layout.held_steps = held;
  }
  const int exchange_bytes = 16 + 2 * blocks * layout.units_per_block * kSamplesPerCluster;
  const int step_bytes = layout.units_per_block / 8 * kRecurrenceStepBytes;
  const int room = std::max(0, machine.shared_bytes_per_block - exchange_bytes) / step_bytes / 2 * 2;
  layout.near_steps = std::min(layout.steps, layout.held_steps + room);
  layout.shared_bytes = exchange_bytes + (layout.near_steps - layout.held_steps) * step_bytes;
  return layout;
}

/// [eight units][step][pair of gates][lane][four words]. A lane's words are, for each half of its eight columns, the
/// two gates.
Bytes pack_gates(const Tensor& weights, std::int64_t padded_units, std::int64_t steps) {
  const std::int64_t units = weights.shape()[1];
  Bytes packed(padded_units / 8 * steps * kRecurrenceStepBytes);
  const auto* weight = static_cast<const std::byte*>(weights.data());
  for (std::int64_t row = 0; row < weights.shape()[0]; ++row) {
    const std::int64_t gate = row / units;
    const std::int64_t unit = row % units;
    for (std::int64_t column = 0; column < units; ++column) {
      const std::int64_t lane = unit % 8 * 4 + column % 32 / 8;
      const std::int64_t word = column % 8 / 4 * 2 + gate % 2;
      packed[(((unit / 8 * steps + column / 32) * 2 + gate / 2) * 32 + lane) * 16 + word * 4 + column % 4] = *weight++;
    }
  }
  return packed;
}

/// [unit][gate]. A GRU has its candidate's bias in the place of the fourth gate.
std::vector<float> scales_by_unit(const Recurrence& recurrence, std::int64_t padded_units) {
  const std::int64_t units = recurrence.weights.shape()[1];
  std::vector<float> scales(padded_units * 4);
  for (std::int64_t row = 0; row < std::ssize(recurrence.weight_scales); ++row) {
    scales[row % units * 4 + row / units] = recurrence.weight_scales[row] * recurrence.hidden_scale;
  }
  for (std::size_t unit = 0; unit < recurrence.candidate_bias.size(); ++unit)
    scales[unit * 4 + 3] = recurrence.candidate_bias[unit];
  return scales;
}

Launch bind(const Step& step, const Layout& layout, const Memory& memory) {
  const auto& recurrence = std::get<Recurrence>(step.operation);
  const Shape& shape = step.inputs[0].shape;
  const int padded_units = layout.blocks * layout.units_per_block;
  const auto pack = [&] { return pack_gates(recurrence.weights, padded_units, layout.steps); };
  const RecurrenceArguments a{.output = strided_of(step.outputs[0], memory),
                              .projections = strided_of(step.inputs[0], memory),
                              .first_hidden = strided_of(step.inputs[1], memory),
                              .first_memory = strided_of(step.inputs[2], memory),
                              .lengths = reinterpret_cast<const std::int32_t*>(view_of(step.inputs[3], memory).data),
                              .lengths_stride = static_cast<int>(step.inputs[3].strides[0]),
                              .bad_index = memory.bad_index,
                              .weights = static_cast<const std::byte*>(
                                  memory.table(formatted("{} gates {}", recurrence.weights_hash, padded_units), pack)),
                              .scales = once({"scales", {padded_units}}, memory,
                                             [&] { return upload(scales_by_unit(recurrence, padded_units), memory); }),
                              .inverse_hidden_scale = 1 / recurrence.hidden_scale,
                              .length = static_cast<int>(shape[0]),
                              .samples = static_cast<int>(shape[1]),
                              .units = static_cast<int>(units_of(step)),
                              .gates = static_cast<int>(shape[2] / units_of(step)),
                              .reverse = recurrence.reverse,
                              .steps = layout.steps,
                              .near_steps = layout.near_steps};
  return {.arguments = a,
          .variant = layout.held_steps,
          .blocks = {static_cast<int>(ceil_div(shape[1], kSamplesPerCluster)), layout.blocks},
          .threads = layout.units_per_block * kThreadsPerUnit,
          .shared_bytes = layout.shared_bytes,
          .cluster = layout.blocks};
}

}  // namespace

std::optional<std::string> recurrence_refusal(const Step& step, const Machine& machine) {
  const int most_units = kMaxUnitsPerBlock * machine.largest_cluster;
  if (!is_float(step.inputs[0].type)) return "its input projections are quantized";
  if (units_of(step) > most_units) return formatted("this GPU's kernel takes at most {} hidden units", most_units);
  if (step.inputs[0].shape[1] > kSamplesPerCluster * 0xFFFF) return "its batch is too large";
  return std::nullopt;
}

Candidates recurrence_candidates(const Step& step, const Machine& machine) {
  Candidates candidates;
  for (int blocks = 1; blocks <= machine.largest_cluster; blocks *= 2) {
    const Layout layout = lay_out(units_of(step), blocks, machine);
    if (layout.units_per_block > kMaxUnitsPerBlock) continue;
    candidates.push_back({formatted("recurrence /{}", blocks),
                          [&step, layout](const Memory& memory) { return bind(step, layout, memory); }});
    if (layout.units_per_block == 32) break;
  }
  return candidates;
}

}  // namespace octile::cuda
