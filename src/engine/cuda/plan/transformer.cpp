// Launches of kernels/rows.cu.

#include <algorithm>
#include <ranges>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/operands.h"
#include "graph/token_rounding.h"

namespace octile::cuda {
namespace {

/// `lanes` and `warps` are 0 for a block to each row.
Launch bind_normalization(const Step& step, int runs, int lanes, int warps, const Memory& memory) {
  const auto& normalization = std::get<Normalization>(step.operation);
  const Shape& shape = step.inputs[0].shape;
  const auto threads = static_cast<int>(round_up(ceil_div(shape[1], std::int64_t{runs} * kRun), 32));
  const auto padded = [&](const char* purpose, const std::vector<float>& values) {
    return upload_padded(purpose, values, threads * runs * kRun, memory);
  };
  NormalizationArguments a{
      .input = rows_of(step.inputs[0], memory),
      .scales = padded("scales", normalization.scales),
      .biases = padded("biases", normalization.biases),
      .gains = step.gains.empty() ? nullptr : padded("gains", step.gains),
      .length = static_cast<int>(shape[1]),
      .inverse_length = 1 / static_cast<float>(shape[1]),
      .epsilon = normalization.epsilon,
      .center = normalization.center,
      .whole_runs = shape[1] % kRun == 0 && step.inputs[0].offset % kRun == 0 && step.inputs[0].strides[0] % kRun == 0,
      .lanes = lanes,
      .rows = static_cast<int>(shape[0])};
  a.normalizes = normalization.normalizes;
  a.least_peak = kLeastTokenPeak;
  if (normalization.rounds_rows) a.row_grids = rows_of(step.outputs.back(), memory);
  for (const Operand& output :
       step.outputs | std::views::take(step.outputs.size() - (normalization.rounds_rows ? 1 : 0)))
    a.outputs[a.output_count++] = rows_of(output, memory);
  return {a, runs, {1, lanes > 0 ? std::min(warps, static_cast<int>(ceil_div(a.rows, 32 / lanes))) : a.rows}, threads};
}

}  // namespace

std::optional<std::string> transformer_refusal(const Step& step, const Machine& machine) {
  constexpr int kLongestRow = kNormalizationMaxThreads * kNormalizationMaxRuns * kRun;
  const Shape& shape = step.inputs[0].shape;
  if (std::holds_alternative<Normalization>(step.operation) && shape[1] > kLongestRow) {
    return formatted("it normalizes over more than {} values", kLongestRow);
  }
  return std::holds_alternative<Attention>(step.operation) ? attention_refusal(step, machine) : std::nullopt;
}

Candidates normalization_candidates(const Step& step, const Machine& machine) {
  Candidates candidates;
  for (const int runs : {1, kNormalizationMaxRuns}) {
    if (step.inputs[0].shape[1] > std::int64_t{kNormalizationMaxThreads} * runs * kRun) continue;
    candidates.push_back({formatted("normalization *{}", runs), [&step, runs](const Memory& memory) {
                            return bind_normalization(step, runs, 0, 0, memory);
                          }});
  }
  for (const int lanes : {32, 16, 8, 4}) {
    const auto needed = static_cast<int>(ceil_div(step.inputs[0].shape[1], std::int64_t{lanes} * kRun));
    const int runs = std::max(needed, 2);
    if (runs > kNormalizationMaxWarpRuns || (needed < runs && lanes > 4)) continue;
    for (const int each : {kNormalizationWarps, 16, 24}) {
      const int warps = each * machine.multiprocessors;
      candidates.push_back(
          {formatted("normalization warps *{}{}", each, lanes < 32 ? formatted(" /{}", lanes) : ""),
           [=, &step](const Memory& memory) { return bind_normalization(step, runs, lanes, warps, memory); }});
    }
  }
  return candidates;
}

}  // namespace octile::cuda
